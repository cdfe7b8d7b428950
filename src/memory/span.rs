//! Ranges of memory that someone else owns.

use std::sync::atomic::Ordering::Release;
use std::sync::atomic::{AtomicU8, AtomicU64};

/// A range that stays valid while a transfer uses it. It is not a slice, because a NIC or a GPU
/// may touch it at any time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Span {
    address: u64,
    length: u32,
    on_gpu: bool,
}

impl Span {
    /// # Safety
    /// The range is valid, and no Rust reference to it is in use, whenever the span is copied to
    /// or from or is given to a lane.
    #[inline]
    pub unsafe fn new(address: u64, length: u32) -> Self {
        Self {
            address,
            length,
            on_gpu: false,
        }
    }

    #[inline]
    pub fn placed(self, on_gpu: bool) -> Self {
        Self { on_gpu, ..self }
    }

    /// If so, only a NIC may touch it.
    #[inline]
    pub fn is_on_gpu(self) -> bool {
        self.on_gpu
    }

    #[inline]
    pub fn address(self) -> u64 {
        self.address
    }

    #[inline]
    pub fn len(self) -> u32 {
        self.length
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.length == 0
    }

    /// At most the first `length` bytes.
    #[inline]
    pub fn prefix(self, length: u32) -> Self {
        Self {
            length: self.length.min(length),
            ..self
        }
    }

    /// `None` if it would reach beyond the span.
    #[inline]
    pub fn part(self, offset: u32, length: u32) -> Option<Self> {
        let fits = u64::from(offset) + u64::from(length) <= u64::from(self.length);
        fits.then(|| Self {
            address: self.address + u64::from(offset),
            length,
            ..self
        })
    }

    /// What follows the first `count` bytes.
    #[inline]
    pub fn after(self, count: usize) -> Self {
        let count = count.min(self.length as usize) as u32;
        Self {
            address: self.address + u64::from(count),
            length: self.length - count,
            ..self
        }
    }

    /// Copies as much as fits, and returns how much that was. Host memory only.
    #[inline]
    pub fn fill_from(self, source: Self) -> usize {
        let count = source.length.min(self.length) as usize;
        if count > 0 {
            // SAFETY: both ranges are valid for `count` bytes, by `new`.
            unsafe { std::ptr::copy(source.address as *const u8, self.address as *mut u8, count) };
        }
        count
    }

    /// As [`Self::fill_from`], for a receive's buffer: no byte is visible before those below it.
    ///
    /// Under NCCL's LL and LL128 protocols the GPU polls the buffer, and takes a flag to vouch for
    /// the data below it. `memcpy` promises no order, and glibc's stores the first bytes last.
    #[inline]
    pub fn deliver(self, bytes: &[u8]) -> usize {
        let bytes = &bytes[..bytes.len().min(self.length as usize)];
        let unaligned = self.address.wrapping_neg() as usize % size_of::<u64>();
        let (head, rest) = bytes.split_at(unaligned.min(bytes.len()));
        let (words, tail) = rest.as_chunks();
        let mut to = self.address as *mut u8;
        // SAFETY: the span is valid for all of `bytes`, by `new`, and each word is aligned.
        unsafe {
            let store_bytes = |to: *mut u8, bytes: &[u8]| {
                for (at, &byte) in bytes.iter().enumerate() {
                    AtomicU8::from_ptr(to.add(at)).store(byte, Release);
                }
                to.add(bytes.len())
            };
            to = store_bytes(to, head);
            for &word in words {
                AtomicU64::from_ptr(to.cast()).store(u64::from_ne_bytes(word), Release);
                to = to.add(word.len());
            }
            store_bytes(to, tail);
        }
        bytes.len()
    }

    /// As [`Self::deliver`], from memory of our own that nothing is writing.
    #[inline]
    pub fn deliver_span(self, source: Self) {
        let (start, length) = (source.address as *const u8, source.length as usize);
        if length > 0 {
            // SAFETY: the range is valid, by `new`.
            self.deliver(unsafe { std::slice::from_raw_parts(start, length) });
        }
    }
}

/// Zeroed pages of our own that lanes may read and write. They cost nothing until touched.
pub struct Arena(memmap2::MmapRaw);

impl Arena {
    pub fn new(bytes: usize) -> std::io::Result<Self> {
        Ok(Self(memmap2::MmapMut::map_anon(bytes)?.into()))
    }

    /// The owner stops its lanes before it drops the arena.
    #[inline]
    pub fn span(&self) -> Span {
        Span {
            address: self.0.as_mut_ptr() as u64,
            length: self.0.len() as u32,
            on_gpu: false,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::Acquire;
    use std::time::{Duration, Instant};

    use super::*;

    #[test]
    fn a_delivery_writes_what_fits_and_nothing_else_at_any_alignment() {
        let source = Vec::from_iter(1..=40u8);
        for (offset, room) in (0..8).flat_map(|offset| (0..48).map(move |room| (offset, room))) {
            let mut memory = [0u8; 64];
            // SAFETY: the range lies within `memory`, which outlives the delivery.
            let span = unsafe { Span::new(memory.as_mut_ptr() as u64 + offset as u64, room) };
            let count = span.deliver(&source);
            assert_eq!(count, source.len().min(room as usize));
            let mut expected = [0; 64];
            expected[offset..][..count].copy_from_slice(&source[..count]);
            assert_eq!(memory, expected);
        }
    }

    /// As a GPU under LL128, whose flag is the last word of 16.
    #[test]
    fn a_reader_that_sees_a_flag_sees_the_data_below_it() {
        const WORDS: usize = 200;
        let memory = [const { AtomicU64::new(0) }; WORDS];
        // SAFETY: it is all atomic, and outlives both threads.
        let span = unsafe { Span::new(memory.as_ptr() as u64, size_of_val(&memory) as u32) };
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                let end = Instant::now() + Duration::from_millis(300);
                for step in (1u64..).take_while(|_| Instant::now() < end) {
                    span.deliver([step.to_ne_bytes(); WORDS].as_flattened());
                }
            });
            while !writer.is_finished() {
                let flag = memory[15].load(Acquire);
                assert!(memory[0].load(Acquire) >= flag);
            }
        });
    }
}
