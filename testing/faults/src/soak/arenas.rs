//! A worker's arenas. They outlive their connections, so that a write after a close shows.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};
use braid_host::Buffer;

use super::script::ARENA;
use crate::End;

#[derive(Default)]
pub struct ArenaPool {
    idle: [Mutex<VecDeque<Buffer>>; 2],
    arenas: AtomicUsize,
}

impl ArenaPool {
    pub fn take(&self, end: End) -> Result<Buffer> {
        let oldest = self.idle[end as usize].lock().unwrap().pop_front();
        let Some(arena) = oldest else {
            self.arenas.fetch_add(1, Ordering::Relaxed);
            let arena = Buffer::new(ARENA);
            arena.set(.., end.filler());
            return Ok(arena);
        };
        check(end, &arena)?;
        Ok(arena)
    }

    pub fn check_idle(&self) -> Result<()> {
        [End::Sender, End::Receiver]
            .into_iter()
            .try_for_each(|end| {
                let idle = std::mem::take(&mut *self.idle[end as usize].lock().unwrap());
                idle.into_iter().try_for_each(|arena| {
                    check(end, &arena)?;
                    self.put_back(end, arena);
                    Ok(())
                })
            })
    }

    /// The arena must hold nothing but its filler.
    pub fn put_back(&self, end: End, arena: Buffer) {
        self.idle[end as usize].lock().unwrap().push_back(arena);
    }

    /// Of all arenas, idle or not. Every page is resident.
    pub fn bytes(&self) -> usize {
        self.arenas.load(Ordering::Relaxed) * ARENA
    }
}

fn check(end: End, arena: &Buffer) -> Result<()> {
    let rested = arena.check_set(.., end.filler());
    rested.context("a write outside any receive, or after a close")
}
