//! What a stream has yet to write: small frames by value, and one piece by reference.

use std::io;
use std::os::fd::BorrowedFd;

use zerocopy::IntoBytes;

use super::frame::Header;
use super::socket;
use crate::memory::Span;

/// Beyond this many unsent bytes the peer is not reading, and nothing more is queued.
const QUEUE_LIMIT: usize = 64 << 10;

/// A shorter piece is cheaper to copy beside its header than to describe to the kernel.
const INLINE_LIMIT: u32 = 128;

/// What credits may fill, so that they never make the queue grow.
const CAPACITY: usize = 2048;

/// Kept beyond that, for the acknowledgements of every lane.
const REPLY_BYTES: usize = 3 << 10;

pub struct Outbox {
    bytes: Vec<u8>,
    /// It comes after the first `before` of the bytes.
    piece: Span,
    before: usize,
}

impl Outbox {
    pub fn new() -> Self {
        Self {
            bytes: Vec::with_capacity(CAPACITY + REPLY_BYTES),
            piece: Span::default(),
            before: 0,
        }
    }

    pub fn push_bytes(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty() && self.piece.is_empty()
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

    pub fn is_nearly_full(&self) -> bool {
        self.bytes.len() + INLINE_LIMIT as usize > CAPACITY
    }

    pub fn push_piece(&mut self, header: Header, piece: Span) {
        assert!(self.piece.is_empty(), "a blocked stream is given no piece");
        self.bytes.extend_from_slice(header.as_bytes());
        let end = self.bytes.len();
        if piece.len() <= INLINE_LIMIT {
            self.bytes.resize(end + piece.len() as usize, 0);
            // SAFETY: the bytes are ours, and nothing else refers to them during the copy.
            unsafe { Span::new(self.bytes.as_mut_ptr().add(end) as u64, piece.len()) }
                .fill_from(piece);
        } else {
            (self.piece, self.before) = (piece, end);
        }
    }

    /// One system call, which writes what the kernel will take.
    pub fn write(&mut self, socket: BorrowedFd) -> io::Result<()> {
        let mut parts = socket::Parts::new();
        let (head, tail) = self.bytes.split_at(self.before);
        parts.push_bytes(head);
        parts.push_span(self.piece);
        parts.push_bytes(tail);
        let written = parts.write(socket)?;
        self.consume(written);
        Ok(())
    }

    fn consume(&mut self, written: usize) {
        let of_head = written.min(self.before);
        let of_piece = (written - of_head).min(self.piece.len() as usize);
        (self.before, self.piece) = (self.before - of_head, self.piece.after(of_piece));
        self.bytes.drain(..written - of_piece);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// What the next write would offer.
    fn unwritten(outbox: &Outbox, memory: &[u8]) -> Vec<u8> {
        let (head, tail) = outbox.bytes.split_at(outbox.before);
        let start = (outbox.piece.address() as usize).saturating_sub(memory.as_ptr() as usize);
        [head, &memory[start..][..outbox.piece.len() as usize], tail].concat()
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
                    1 if outbox.piece.is_empty() => {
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
