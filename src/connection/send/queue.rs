//! A lane's pieces, in its order, from queueing to delivery.

use crate::clock::Nanos;
use crate::schedule::Timing;

#[derive(Clone, Copy, Default)]
pub struct Piece {
    /// When it was queued, if it is timed.
    pub queued_at: Nanos,
    pub offset: u32,
    pub length: u32,
    pub send: u16,
    pub timing: Timing,
}

/// The three counts run over one life of the lane, so they are also what a fence compares.
pub struct Queue {
    /// Its length is a power of two.
    ring: Box<[Piece]>,
    delivered: u64,
    posted: u64,
    queued: u64,
}

impl Queue {
    pub fn new(capacity: usize) -> Self {
        Self {
            ring: vec![Piece::default(); capacity.next_power_of_two()].into(),
            delivered: 0,
            posted: 0,
            queued: 0,
        }
    }

    #[inline(always)]
    fn index(&self, number: u64) -> usize {
        number as usize & (self.ring.len() - 1)
    }

    #[inline(always)]
    fn get(&self, number: u64) -> Piece {
        self.ring[self.index(number)]
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        (self.queued - self.delivered) as usize
    }

    /// The pieces that have been delivered, and those that have been posted.
    pub fn counts(&self) -> [u64; 2] {
        [self.delivered, self.posted]
    }

    #[inline(always)]
    pub fn push(&mut self, piece: Piece) {
        if self.len() == self.ring.len() {
            self.grow();
        }
        self.ring[self.index(self.queued)] = piece;
        self.queued += 1;
    }

    /// Only after a fence can one lane hold several pieces of every message.
    #[cold]
    fn grow(&mut self) {
        self.ring = self.ring.repeat(2).into();
    }

    /// Whether no piece waits for room on the lane.
    #[inline(always)]
    pub fn is_posted(&self) -> bool {
        self.posted == self.queued
    }

    pub fn next_to_post(&self) -> Option<Piece> {
        (!self.is_posted()).then(|| self.get(self.posted))
    }

    #[inline(always)]
    pub fn on_posted(&mut self) {
        self.posted += 1;
    }

    #[inline(always)]
    pub fn on_delivered(&mut self) -> Piece {
        assert!(
            self.delivered < self.posted,
            "a lane delivers only what was posted"
        );
        self.delivered += 1;
        self.get(self.delivered - 1)
    }

    /// Those that have not been delivered, oldest first.
    pub fn pieces(&self) -> impl Iterator<Item = Piece> {
        (self.delivered..self.queued).map(|number| self.get(number))
    }

    pub fn clear(&mut self) {
        (self.delivered, self.posted, self.queued) = (0, 0, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_keep_their_order_when_the_ring_grows_after_wrapping() {
        let mut queue = Queue::new(4);
        for send in 0..14 {
            queue.push(Piece {
                send,
                ..Piece::default()
            });
            if send < 3 {
                queue.on_posted();
                assert_eq!(queue.on_delivered().send, send);
            }
        }
        assert!(queue.pieces().map(|piece| piece.send).eq(3..14));
    }
}
