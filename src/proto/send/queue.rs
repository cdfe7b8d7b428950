//! One lane's pieces, in the order in which it delivers them.

use crate::clock::Nanos;
use crate::schedule::Timing;

#[derive(Clone, Copy, Default)]
pub struct Piece {
    pub send: u16,
    pub offset: u32,
    pub length: u32,
    pub timing: Timing,
    /// 0 unless it is timed.
    pub queued_at: Nanos,
}

/// The counts run over one life of the lane, so they are also what a fence compares.
pub struct Queue {
    /// Its length is a power of two, and grows into its capacity.
    ring: Vec<Piece>,
    pub delivered: u64,
    pub posted: u64,
    /// Those beyond `posted` wait for room on the lane.
    queued: u64,
}

impl Queue {
    pub fn new(capacity: usize) -> Self {
        let mut ring = Vec::with_capacity(capacity.next_power_of_two());
        ring.push(Piece::default());
        Self {
            ring,
            delivered: 0,
            posted: 0,
            queued: 0,
        }
    }

    #[inline]
    fn place(&self, number: u64) -> usize {
        number as usize & self.ring.len().wrapping_sub(1)
    }

    #[inline]
    pub fn len(&self) -> usize {
        (self.queued - self.delivered) as usize
    }

    /// Returns whether it is the next to be posted.
    #[inline]
    pub fn push(&mut self, piece: Piece) -> bool {
        if self.len() == self.ring.len() {
            self.grow();
        }
        let place = self.place(self.queued);
        self.ring[place] = piece;
        self.queued += 1;
        self.queued == self.posted + 1
    }

    pub fn next_to_post(&self) -> Option<Piece> {
        (self.posted < self.queued).then(|| self.ring[self.place(self.posted)])
    }

    /// Takes the oldest, which has arrived.
    #[inline]
    pub fn deliver(&mut self) -> Piece {
        assert!(
            self.delivered < self.posted,
            "a lane delivers only what was posted"
        );
        self.delivered += 1;
        self.ring[self.place(self.delivered - 1)]
    }

    /// Those that have not been delivered, oldest first.
    pub fn pieces(&self) -> impl Iterator<Item = Piece> {
        (self.delivered..self.queued).map(|number| self.ring[self.place(number)])
    }

    #[cold]
    fn grow(&mut self) {
        self.ring.extend_from_within(..);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_keep_their_order_when_the_ring_grows_after_wrapping() {
        let mut queue = Queue::new(4);
        for send in 0..14 {
            assert!(queue.push(Piece {
                send,
                ..Piece::default()
            }));
            queue.posted += 1;
            if send < 3 {
                assert_eq!(queue.deliver().send, send);
            }
        }
        assert!(queue.pieces().map(|piece| piece.send).eq(3..14));
        (3..14).for_each(|_| _ = queue.deliver());
        assert_eq!((queue.ring.len(), queue.delivered), (16, 14));
    }
}
