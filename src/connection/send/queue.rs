//! A lane's pieces, in its order, from queueing to delivery.

use crate::clock::Nanos;
use crate::schedule::Timing;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Piece {
    pub length: u32,
    pub offset: u32,
    pub send: u16,
    pub timing: Timing,
    /// When it was queued, if it is timed.
    pub queued_at: Nanos,
}

/// A piece's place among all of a connection's: its number on its lane, above the lane's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Ticket(u64);

impl Ticket {
    pub const NONE: Self = Self(u64::MAX);
    const STEP: u64 = 1 << 8;

    #[inline(always)]
    fn number(self) -> u64 {
        self.0 / Self::STEP
    }
}

impl Default for Ticket {
    fn default() -> Self {
        Self::NONE
    }
}

/// The counts run over one life of the lane, so they are also what a fence compares.
pub struct Queue {
    /// Its length is a power of two.
    ring: Box<[Piece]>,
    /// Those of the next piece to be delivered, and to be posted.
    oldest: Ticket,
    next: Ticket,
    /// So many from `next` on wait for room on the lane.
    unposted: u64,
}

impl Queue {
    pub fn new(lane: usize, capacity: usize) -> Self {
        Self {
            ring: vec![Piece::default(); capacity.next_power_of_two()].into(),
            oldest: Ticket(lane as u64),
            next: Ticket(lane as u64),
            unposted: 0,
        }
    }

    #[inline(always)]
    fn index(&self, number: u64) -> usize {
        number as usize & self.ring.len().wrapping_sub(1)
    }

    #[inline(always)]
    fn get(&self, number: u64) -> Piece {
        self.ring[self.index(number)]
    }

    /// The number of the next piece to be queued.
    #[inline(always)]
    fn end(&self) -> u64 {
        self.next.number() + self.unposted
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        (self.end() - self.oldest.number()) as usize
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        !self.has_in_flight() && self.is_posted()
    }

    /// Whether a piece has been posted and not delivered.
    #[inline(always)]
    pub fn has_in_flight(&self) -> bool {
        self.next != self.oldest
    }

    /// The pieces that have been delivered, and those that have been posted.
    pub fn counts(&self) -> [u64; 2] {
        [self.oldest.number(), self.next.number()]
    }

    /// There is room, and no piece waits. This one counts as posted, unless `hold_back` follows.
    #[inline(always)]
    pub fn push(&mut self, piece: Piece) -> Ticket {
        debug_assert!(self.is_posted() && self.len() < self.ring.len());
        let ticket = self.next;
        let place = &mut self.ring[self.index(ticket.number())];
        (place.length, place.offset) = (piece.length, piece.offset);
        (place.send, place.timing) = (piece.send, piece.timing);
        if piece.timing != Timing::None {
            place.queued_at = piece.queued_at;
        }
        self.next.0 = ticket.0 + Ticket::STEP;
        ticket
    }

    /// There is room, and earlier pieces wait.
    #[cold]
    pub fn push_waiting(&mut self, piece: Piece) {
        debug_assert!(!self.is_posted() && self.len() < self.ring.len());
        self.ring[self.index(self.end())] = piece;
        self.unposted += 1;
    }

    pub fn hold_back(&mut self) {
        self.next.0 -= Ticket::STEP;
        self.unposted += 1;
    }

    pub fn reserve(&mut self, pieces: usize) {
        while self.len() + pieces > self.ring.len() {
            self.ring = self.ring.repeat(2).into();
        }
    }

    /// Gives back what `reserve` added, if the queue is empty. Returns whether it was.
    pub fn trim(&mut self, capacity: usize) -> bool {
        if self.is_empty() {
            self.ring = self.ring[..capacity.next_power_of_two()].into();
        }
        self.is_empty()
    }

    /// Whether no piece waits for room on the lane.
    #[inline(always)]
    pub fn is_posted(&self) -> bool {
        self.unposted == 0
    }

    pub fn next_to_post(&self) -> Option<Piece> {
        (!self.is_posted()).then(|| self.get(self.next.number()))
    }

    pub fn on_posted(&mut self) {
        self.next.0 += Ticket::STEP;
        self.unposted -= 1;
    }

    #[inline(always)]
    pub fn is_oldest(&self, ticket: Ticket) -> bool {
        self.oldest == ticket
    }

    /// There is one.
    #[inline(always)]
    pub fn oldest(&self) -> &Piece {
        &self.ring[self.index(self.oldest.number())]
    }

    #[inline(always)]
    pub fn on_delivered(&mut self) {
        self.oldest.0 += Ticket::STEP;
    }

    /// Those that have not been delivered, oldest first.
    pub fn pieces(&self) -> impl Iterator<Item = Piece> {
        (self.oldest.number()..self.end()).map(|number| self.get(number))
    }

    pub fn for_each_mut(&mut self, mut change: impl FnMut(&mut Piece)) {
        for number in self.oldest.number()..self.end() {
            change(&mut self.ring[self.index(number)]);
        }
    }

    pub fn clear(&mut self) {
        let first = Ticket(self.next.0 % Ticket::STEP);
        (self.oldest, self.next, self.unposted) = (first, first, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_keep_their_order_when_the_ring_grows_after_wrapping() {
        let mut queue = Queue::new(3, 4);
        for send in 0..14 {
            queue.reserve(1);
            queue.push(Piece {
                send,
                ..Piece::default()
            });
            if send < 3 {
                assert_eq!(queue.oldest().send, send);
                queue.on_delivered();
            }
        }
        assert!(!queue.trim(4));
        assert!(queue.pieces().map(|piece| piece.send).eq(3..14));
        (3..14).for_each(|_| queue.on_delivered());
        assert!(queue.trim(4));
        assert_eq!((queue.ring.len(), queue.counts()), (4, [14, 14]));
    }
}
