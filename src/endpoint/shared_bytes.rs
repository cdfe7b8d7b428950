//! Host memory that several threads and a NIC may read and write at once.
//!
//! Atomics of different sizes must not race on one byte. So each byte belongs to one *cell*, the
//! widest aligned 8, 4 or 1 bytes around it that lie within the memory, and is reached only by an
//! atomic on that whole cell.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::Ordering::{self, Relaxed, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use zerocopy::{FromBytes, Immutable, IntoBytes};

const WORD: usize = size_of::<u64>();

/// Methods panic if a range is not within it.
#[derive(Clone, Copy)]
pub struct SharedBytes<'a> {
    start: *mut u8,
    length: usize,
    _memory: PhantomData<&'a [AtomicU8]>,
}

impl<'a> SharedBytes<'a> {
    /// # Safety
    /// The range stays valid and writable for `'a`, and no Rust code touches it meanwhile except
    /// through a `SharedBytes` of the same range.
    pub unsafe fn new(start: *mut u8, length: usize) -> Self {
        Self {
            start,
            length,
            _memory: PhantomData,
        }
    }

    pub fn write(self, offset: usize, bytes: &[u8]) {
        let (skipped, words) = self.words_within(offset, bytes.len());
        let (head, rest) = bytes.split_at(skipped);
        let (body, tail) = rest.split_at(size_of_val(words));
        self.write_by_cells(offset, head);
        for (word, value) in words.iter().zip(body.as_chunks().0) {
            word.store(u64::from_ne_bytes(*value), Relaxed);
        }
        self.write_by_cells(offset + skipped + body.len(), tail);
    }

    pub fn read(self, offset: usize, bytes: &mut [u8]) {
        let (skipped, words) = self.words_within(offset, bytes.len());
        let (head, rest) = bytes.split_at_mut(skipped);
        let (body, tail) = rest.split_at_mut(size_of_val(words));
        self.read_by_cells(offset, head);
        for (word, value) in words.iter().zip(body.as_chunks_mut().0) {
            *value = word.load(Relaxed).to_ne_bytes();
        }
        self.read_by_cells(offset + skipped + body.len(), tail);
    }

    /// Atomically replaces an aligned value of 4 or 8 bytes by what `change` gives, if anything,
    /// and returns the old one.
    pub fn update<T>(self, offset: usize, change: impl Fn(T) -> Option<T>) -> T
    where
        T: FromBytes + IntoBytes + Immutable,
    {
        let mut old = T::new_zeroed();
        self.visit(offset, size_of::<T>(), SeqCst, |bytes| {
            old.as_mut_bytes().copy_from_slice(bytes);
            let new = T::read_from_bytes(bytes).ok().and_then(&change);
            new.map(|new| bytes.copy_from_slice(new.as_bytes()))
                .is_some()
        });
        old
    }

    /// The whole words of a range, and how many of its bytes come before them.
    fn words_within(self, offset: usize, length: usize) -> (usize, &'a [AtomicU64]) {
        assert!(offset <= self.length && length <= self.length - offset);
        let first = self.start.wrapping_add(offset);
        let skipped = first.addr().wrapping_neg() % WORD;
        let Some(rest) = length.checked_sub(skipped) else {
            return (length, &[]);
        };
        // SAFETY: they are aligned and within the memory, so each is a cell.
        let words = unsafe { std::slice::from_raw_parts(first.add(skipped).cast(), rest / WORD) };
        (skipped, words)
    }

    fn write_by_cells(self, mut offset: usize, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let (now, later) = bytes.split_at(bytes.len().min(self.cell(offset).end - offset));
            self.visit(offset, now.len(), Relaxed, |part| {
                part.copy_from_slice(now);
                true
            });
            (offset, bytes) = (offset + now.len(), later);
        }
    }

    fn read_by_cells(self, mut offset: usize, mut bytes: &mut [u8]) {
        while !bytes.is_empty() {
            let (now, later) = bytes.split_at_mut(bytes.len().min(self.cell(offset).end - offset));
            self.visit(offset, now.len(), Relaxed, |part| {
                now.copy_from_slice(part);
                false
            });
            (offset, bytes) = (offset + now.len(), later);
        }
    }

    /// The offsets of the cell that holds a byte.
    fn cell(self, offset: usize) -> Range<usize> {
        assert!(offset < self.length);
        let around = |width: usize| {
            let start = offset.checked_sub((self.start.addr() + offset) % width)?;
            (start + width <= self.length).then_some(start..start + width)
        };
        around(WORD)
            .or_else(|| around(4))
            .unwrap_or(offset..offset + 1)
    }

    /// Shows `change` a copy of part of one cell, and stores it if that returns `true`. It is
    /// called again if any of the cell has changed meanwhile, so the other bytes lose nothing.
    fn visit(
        self,
        offset: usize,
        length: usize,
        order: Ordering,
        mut change: impl FnMut(&mut [u8]) -> bool,
    ) {
        let cell = self.cell(offset);
        let (address, skipped) = (self.start.wrapping_add(cell.start), offset - cell.start);
        macro_rules! visit_as {
            ($atomic:ty) => {{
                // SAFETY: the cell is aligned and within the memory, and always has this type.
                let cell = unsafe { <$atomic>::from_ptr(address.cast()) };
                let _ = cell.fetch_update(order, order, |mut value| {
                    change(&mut value.as_mut_bytes()[skipped..][..length]).then_some(value)
                });
            }};
        }
        match cell.len() {
            WORD => visit_as!(AtomicU64),
            4 => visit_as!(AtomicU32),
            _ => visit_as!(AtomicU8),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn part_of<const N: usize>(words: &[AtomicU64; N], range: Range<usize>) -> SharedBytes<'_> {
        assert!(range.end <= N * WORD);
        let start = words.as_ptr().cast::<u8>().cast_mut();
        // SAFETY: it is within the words, which each test reaches through one range at a time.
        unsafe { SharedBytes::new(start.add(range.start), range.len()) }
    }

    #[test]
    fn copies_move_just_their_bytes_at_every_alignment() {
        let pattern: Vec<u8> = (1..=40).collect();
        for (start, end) in (0..8).flat_map(|start| (start..=40).map(move |end| (start, end))) {
            for (from, to) in (start..=end).flat_map(|from| (from..=end).map(move |to| (from, to)))
            {
                let words = [const { AtomicU64::new(0) }; 5];
                let (shared, mut back) = (part_of(&words, start..end), vec![0; to - from]);
                shared.write(from - start, &pattern[from..to]);
                shared.read(from - start, &mut back);
                assert_eq!(back, pattern[from..to]);
                let mut expected = [0; 40];
                expected[from..to].copy_from_slice(&back);
                assert_eq!(words.map(AtomicU64::into_inner).as_bytes(), expected);
            }
        }
    }

    #[test]
    fn a_value_at_a_ragged_edge_is_one_cell() {
        let words = [const { AtomicU64::new(0) }; 3];
        let shared = part_of(&words, 3..21);
        let cells = [0, 1, 5, 13, 17].map(|offset| shared.cell(offset));
        assert_eq!(cells, [0..1, 1..5, 5..13, 13..17, 17..18]);
        for offset in [1, 5, 9, 13] {
            assert_eq!(shared.update(offset, |old: u32| Some(old + 7)), 0);
            assert_eq!(shared.update(offset, |_: u32| None), 7);
        }
    }

    #[test]
    fn a_write_to_part_of_a_word_survives_an_update_of_the_rest() {
        let words = [AtomicU64::new(0)];
        let shared = part_of(&words, 0..8);
        shared.update(0, |old: u32| {
            shared.write(5, &[9]);
            Some(old + 1)
        });
        let mut bytes = [0; 4];
        shared.read(4, &mut bytes);
        assert_eq!((shared.update(0, |_: u32| None), bytes), (1, [0, 9, 0, 0]));
    }
}
