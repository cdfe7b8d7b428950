//! The messages of a connection, which each end works out for itself from the seed.

use std::ops::Range;

use braid_host::{MAX_GROUP, Pattern};
use rand::{RngExt, SeedableRng};

use super::plan::SeededRng;
use super::protocol::Spec;

/// The memory of one half.
pub const ARENA: usize = 8 << 20;

/// Twice the requests that a half can have open.
const MOST_SLOTS: usize = 512;

#[derive(Clone, Debug)]
pub struct Message {
    pub tag: i32,
    pub pattern: Pattern,
    /// Where it lies in the arena.
    pub bytes: Range<usize>,
    /// The end of its receive buffer, which may be longer.
    pub room_end: usize,
}

impl Message {
    pub fn room(&self) -> Range<usize> {
        self.bytes.start..self.room_end
    }
}

pub struct Script {
    rng: SeededRng,
    largest: usize,
    messages: usize,
}

impl Script {
    pub fn new(spec: &Spec) -> Self {
        Self {
            rng: SeededRng::seed_from_u64(spec.seed),
            largest: spec.largest,
            messages: 0,
        }
    }

    fn slots(&self) -> usize {
        (ARENA / self.largest).min(MOST_SLOTS)
    }

    /// The messages that may be unfinished. It is half the slots, so that each rests before its
    /// next use and a late write shows.
    pub fn window(&self) -> usize {
        self.slots() / 2
    }

    pub fn next_round(&mut self) -> Vec<Message> {
        let count = match self.rng.random_ratio(1, 5) {
            true => self.rng.random_range(1..=MAX_GROUP.min(self.window())),
            false => 1,
        };
        (0..count).map(|tag| self.message(tag as i32)).collect()
    }

    fn message(&mut self, tag: i32) -> Message {
        let slot = self.messages % self.slots() * self.largest;
        self.messages += 1;
        let ceiling = self.largest >> self.rng.random_range(0..10);
        let size = match self.rng.random_range(0..8) {
            0 => ceiling,
            1 => self.rng.random_range(0..=16),
            _ => self.rng.random_range(0..=ceiling),
        };
        let start = slot + self.rng.random_range(0..=(self.largest - size).min(127));
        let slack = self.rng.random_range(0..=200);
        Message {
            tag,
            pattern: Pattern(self.rng.random()),
            bytes: start..start + size,
            room_end: (start + size + slack).min(slot + self.largest),
        }
    }
}
