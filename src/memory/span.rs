//! Ranges of memory that someone else owns.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64};

/// A range that stays valid while a transfer uses it. It is not a slice, because a NIC or a GPU
/// may touch it at any time.
///
/// It has no lifetime, since a transfer outlasts the call that starts it. Instead, safe code cannot
/// make one that is not empty: whoever makes one answers for how long it is used.
#[derive(Clone, Copy, Debug, Default)]
pub struct Span {
    address: u64,
    length: u32,
    kind: Kind,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    /// Nothing else writes it during a transfer.
    #[default]
    Plain,
    /// Other threads may write it with atomics.
    Shared,
    /// Only a NIC may touch it.
    Gpu,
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
            kind: Kind::Plain,
        }
    }

    /// # Safety
    /// As for `new`. `kind` is true of the range.
    #[inline]
    pub unsafe fn placed(address: u64, length: u32, kind: Kind) -> Self {
        Self {
            address,
            length,
            kind,
        }
    }

    #[inline]
    pub fn is_on_gpu(self) -> bool {
        self.kind == Kind::Gpu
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
        let (from, to) = (source.address as *mut u8, self.address as *mut u8);
        // SAFETY: both ranges are valid for `count` bytes, by `new`, and each word is aligned.
        unsafe {
            match source.kind {
                _ if count == 0 => {}
                Kind::Shared => {
                    let mut at = 0;
                    while at < count {
                        if count - at >= 8 && from.add(at).addr().is_multiple_of(8) {
                            let word = AtomicU64::from_ptr(from.add(at).cast()).load(Relaxed);
                            to.add(at).cast::<u64>().write_unaligned(word);
                            at += 8;
                        } else {
                            to.add(at)
                                .write(AtomicU8::from_ptr(from.add(at)).load(Relaxed));
                            at += 1;
                        }
                    }
                }
                _ => std::ptr::copy(from, to, count),
            }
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

/// Zeroed pages of our own that lanes may read and write. They cost nothing until touched, and last
/// as long as any clone.
#[derive(Clone)]
pub struct Arena {
    span: Span,
    _pages: Arc<memmap2::MmapRaw>,
}

impl Arena {
    pub fn new(bytes: usize) -> std::io::Result<Self> {
        let pages = memmap2::MmapRaw::from(memmap2::MmapMut::map_anon(bytes)?);
        let span = Span {
            address: pages.as_mut_ptr() as u64,
            length: pages.len() as u32,
            kind: Kind::Plain,
        };
        let _pages = Arc::new(pages);
        Ok(Self { span, _pages })
    }

    pub fn address(&self) -> u64 {
        self.span.address
    }

    pub fn len(&self) -> usize {
        self.span.length as usize
    }

    #[inline]
    pub fn words(&self) -> &[AtomicU64] {
        let (start, count) = (self.span.address as *const _, self.span.length as usize / 8);
        // SAFETY: the pages are aligned and zeroed, and no span of them is in use meanwhile.
        unsafe { std::slice::from_raw_parts(start, count) }
    }

    /// # Safety
    /// Neither the span nor a part of it is used after the arena is dropped, or beside `words`.
    pub unsafe fn span(&self) -> Span {
        self.span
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

    #[test]
    fn shared_memory_is_copied_whole_at_any_alignment() {
        let source = Vec::from_iter(1..=48u8);
        for (offset, length) in
            (0..8).flat_map(|offset| (0..40).map(move |length| (offset, length)))
        {
            let mut copy = [0u8; 40];
            // SAFETY: both ranges lie within arrays that outlive the copy.
            unsafe {
                let from = Span::placed(source[offset..].as_ptr() as u64, length, Kind::Shared);
                Span::new(copy.as_mut_ptr() as u64, 40).fill_from(from);
            }
            let (copied, rest) = copy.split_at(length as usize);
            assert_eq!(copied, &source[offset..][..copied.len()]);
            assert!(rest.iter().all(|&byte| byte == 0));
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
