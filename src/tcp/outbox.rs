//! What a stream has yet to write: small frames by value, and pieces by reference.

use std::io;
use std::os::fd::BorrowedFd;

use arrayvec::ArrayVec;
use zerocopy::IntoBytes;

use super::frame::{HEADER_BYTES, Header};
use super::socket;
use crate::memory::Span;

/// Beyond this many unsent bytes the peer is not reading, and nothing more is queued.
const QUEUE_LIMIT: usize = 64 << 10;

/// Pieces of one write.
const PIECES: usize = 16;

/// A shorter piece is cheaper to copy beside its header than to describe to the kernel.
const INLINE_LIMIT: u32 = 128;

/// What pieces, headers and credits may fill, so that they never make the queue grow.
const CAPACITY: usize = 2048;

/// Kept beyond that, for the acknowledgements of every lane.
const REPLY_BYTES: usize = 3 << 10;

pub struct Outbox {
    bytes: Vec<u8>,
    /// Each with the number of `bytes` between it and the piece before.
    pieces: ArrayVec<(usize, Span), PIECES>,
    /// The `bytes` that come before the last piece.
    placed: usize,
}

impl Outbox {
    pub fn new() -> Self {
        Self {
            bytes: Vec::with_capacity(CAPACITY + REPLY_BYTES),
            pieces: ArrayVec::new(),
            placed: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty() && self.pieces.is_empty()
    }

    /// `false` if there is no room.
    pub fn push_frame(&mut self, header: Header, body: &[u8]) -> bool {
        let has_room = self.bytes.len() < QUEUE_LIMIT;
        if has_room {
            self.bytes.extend_from_slice(header.as_bytes());
            self.bytes.extend_from_slice(body);
        }
        has_room
    }

    pub fn has_room_for_piece(&self) -> bool {
        !self.pieces.is_full()
            && self.bytes.len() + HEADER_BYTES + INLINE_LIMIT as usize <= CAPACITY
    }

    /// There is room for it.
    pub fn push_piece(&mut self, header: Header, piece: Span) {
        self.bytes.extend_from_slice(header.as_bytes());
        let end = self.bytes.len();
        if piece.len() <= INLINE_LIMIT {
            self.bytes.resize(end + piece.len() as usize, 0);
            // SAFETY: the bytes are ours, and nothing else refers to them during the copy.
            unsafe { Span::new(self.bytes.as_mut_ptr().add(end) as u64, piece.len()) }
                .fill_from(piece);
        } else {
            self.pieces.push((end - self.placed, piece));
            self.placed = end;
        }
    }

    /// One system call, which writes what the kernel will take.
    pub fn write(&mut self, socket: BorrowedFd) -> io::Result<()> {
        let mut parts = socket::Parts::<{ 2 * PIECES + 1 }>::new();
        let mut rest = &self.bytes[..];
        for &(before, piece) in &self.pieces {
            let (head, tail) = rest.split_at(before);
            parts.push_bytes(head);
            parts.push_span(piece);
            rest = tail;
        }
        parts.push_bytes(rest);
        let written = parts.write(socket)?;
        self.consume(written);
        Ok(())
    }

    fn consume(&mut self, mut written: usize) {
        let mut of_bytes = 0;
        self.pieces.retain(|(before, piece)| {
            let of_head = written.min(*before);
            let of_piece = (written - of_head).min(piece.len() as usize);
            (*before, *piece) = (*before - of_head, piece.after(of_piece));
            (of_bytes, written) = (of_bytes + of_head, written - of_head - of_piece);
            !piece.is_empty()
        });
        self.placed -= of_bytes;
        self.bytes.drain(..of_bytes + written);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// What the next write would offer.
    fn unwritten(outbox: &Outbox, memory: &[u8]) -> Vec<u8> {
        let (mut all, mut rest) = (Vec::new(), &outbox.bytes[..]);
        for &(before, piece) in &outbox.pieces {
            all.extend(rest.split_off(..before).unwrap());
            let start = piece.address() as usize - memory.as_ptr() as usize;
            all.extend(&memory[start..][..piece.len() as usize]);
        }
        [&all, rest].concat()
    }

    proptest! {
        #[test]
        fn a_write_can_end_at_any_byte(
            steps in prop::collection::vec((0..3u8, 0..400usize), 1..200),
        ) {
            let memory: Vec<u8> = (0..600).map(|index| (index % 251) as u8).collect();
            let (mut outbox, mut expected) = (Outbox::new(), Vec::new());
            for (index, (step, length)) in steps.into_iter().enumerate() {
                let (header, body) = (Header::new(step, length), &memory[index..][..length]);
                match step {
                    0 => {
                        let written = length.min(expected.len());
                        outbox.consume(written);
                        expected.drain(..written);
                    }
                    1 if outbox.has_room_for_piece() => {
                        // SAFETY: `memory` outlives the outbox, and is only read.
                        let piece = unsafe { Span::new(body.as_ptr() as u64, length as u32) };
                        outbox.push_piece(header, piece);
                        expected.extend([header.as_bytes(), body].concat());
                    }
                    _ => {
                        prop_assert!(outbox.push_frame(header, &body[..length / 16]));
                        expected.extend([header.as_bytes(), &body[..length / 16]].concat());
                    }
                }
                prop_assert_eq!(&unwritten(&outbox, &memory), &expected);
                prop_assert_eq!(outbox.is_empty(), expected.is_empty());
            }
        }
    }
}
