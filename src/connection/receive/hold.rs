//! Early messages that have arrived and have no buffer yet.

use std::collections::VecDeque;

use crate::error::{Result, error};
use crate::memory::{Arena, Span};
use crate::transport::{Early, WINDOW_BYTES, WINDOW_MESSAGES};

#[derive(Clone, Copy)]
pub struct Held {
    pub early: Early,
    pub bytes: Span,
}

pub struct Hold {
    arena: Arena,
    /// Those that overtook an earlier one on another lane, by number.
    ahead: Box<[Option<Held>]>,
    next: u32,
    /// Those whose turn has come, in order.
    waiting: VecDeque<Held>,
}

impl Hold {
    pub fn new() -> std::io::Result<Self> {
        Ok(Self {
            arena: Arena::new(WINDOW_BYTES as usize)?,
            ahead: vec![None; WINDOW_MESSAGES].into(),
            next: 0,
            waiting: VecDeque::with_capacity(WINDOW_MESSAGES),
        })
    }

    pub fn locate(&self, early: Early, length: u32) -> Result<Span> {
        let fits = early.number.wrapping_sub(self.next) as usize + self.waiting.len()
            < WINDOW_MESSAGES
            && self.ahead[early.number as usize % WINDOW_MESSAGES].is_none();
        let bytes = self
            .arena
            .span()
            .part(early.offset, length)
            .filter(|_| fits);
        bytes.ok_or_else(|| {
            error!(
                Remote,
                "the peer sent {length} bytes beyond its window: {early:?}"
            )
        })
    }

    pub fn arrive(&mut self, early: Early, length: u32) -> Result<()> {
        let bytes = self.locate(early, length)?;
        self.ahead[early.number as usize % WINDOW_MESSAGES] = Some(Held { early, bytes });
        Ok(())
    }

    /// The next in the sender's order, which then gets a buffer or goes to `wait`.
    pub fn next_in_turn(&mut self) -> Option<Held> {
        let held = self.ahead[self.next as usize % WINDOW_MESSAGES].take()?;
        self.next = self.next.wrapping_add(1);
        Some(held)
    }

    pub fn wait(&mut self, held: Held) {
        self.waiting.push_back(held);
    }

    pub fn take(&mut self, tag: i32) -> Option<Held> {
        self.waiting
            .remove(self.waiting.iter().position(|held| held.early.tag == tag)?)
    }
}
