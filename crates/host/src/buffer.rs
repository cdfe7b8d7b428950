//! Memory for messages, and the byte patterns that fill it.

use std::fs::File;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::backing::Backing;

const WORD: usize = size_of::<u64>();

/// An endless run of bytes, fixed by a seed. A shifted copy, or another seed's, does not match.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern(pub u64);

impl Pattern {
    fn words(self) -> impl Iterator<Item = [u8; WORD]> {
        const STEP: u64 = 0x9e37_79b9_7f4a_7c15;
        let mut state = self.0.wrapping_add(1).wrapping_mul(0xd6e8_feb8_6659_fd93);
        std::iter::repeat_with(move || {
            state = state.wrapping_add(STEP);
            (state ^ (state >> 32)).to_le_bytes()
        })
    }

    pub fn bytes(self, len: usize) -> Vec<u8> {
        self.words().flatten().take(len).collect()
    }
}

/// The first wrong byte. The offset counts from the start of the range that was checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("byte {offset} is {found:#04x}, expected {expected:#04x}")]
pub struct Mismatch {
    pub offset: usize,
    pub expected: u8,
    pub found: u8,
}

/// Zeroed, page-aligned memory. Clones share it.
///
/// Threads take turns: each read, write or check holds the buffer's lock. A NIC takes no lock, so
/// the memory is only ever copied in and out, never borrowed, and bytes that a transfer is writing
/// have no defined value. Ranges out of bounds panic.
#[derive(Clone)]
pub struct Buffer(Arc<Allocation>);

struct Allocation {
    address: usize,
    len: usize,
    backing: Backing,
    /// Held for every access through [`Backing::view`].
    access: Mutex<()>,
}

impl Buffer {
    pub fn new(len: usize) -> Self {
        Self::on(Backing::heap(len), len)
    }

    /// Stands in for GPU memory on the soft fabric. It is registered as a dma-buf, and any access
    /// through [`Buffer::as_ptr`] faults; the other methods work as usual.
    pub fn dma_buf(len: usize) -> Self {
        Self::on(Backing::dma_buf(len, None).expect("making a memfd"), len)
    }

    /// Another dma-buf at this one's address, as when GPU memory is freed and allocated again.
    pub fn dma_buf_at_same_address(&self) -> Self {
        let Backing::DmaBuf { fence, .. } = &self.0.backing else {
            panic!("the buffer is not a dma-buf");
        };
        let backing = Backing::dma_buf(self.len(), Some(fence.clone()));
        Self::on(backing.expect("making a memfd"), self.len())
    }

    /// Memory that is only registered and sent, such as a GPU's. Reading or writing it here panics.
    ///
    /// # Safety
    /// The range must stay allocated, and fit for a plugin to write, while `owner` lives.
    pub unsafe fn foreign(address: *mut u8, len: usize, owner: impl Send + Sync + 'static) -> Self {
        Self::on(
            Backing::Foreign {
                address,
                _owner: Box::new(owner),
            },
            len,
        )
    }

    fn on(backing: Backing, len: usize) -> Self {
        let address = backing.address() as usize;
        Self(Arc::new(Allocation {
            address,
            len,
            backing,
            access: Mutex::new(()),
        }))
    }

    pub(crate) fn file(&self) -> Option<&File> {
        match &self.0.backing {
            Backing::DmaBuf { file, .. } => Some(file),
            _ => None,
        }
    }

    pub fn len(&self) -> usize {
        self.0.len
    }

    pub fn is_empty(&self) -> bool {
        self.0.len == 0
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.address as *mut u8
    }

    pub fn read(&self, range: impl RangeBounds<usize>) -> Vec<u8> {
        let (_guard, start, len) = self.lock(range);
        let mut bytes = vec![0; len];
        // SAFETY: the range is in bounds, and locked.
        unsafe { start.copy_to_nonoverlapping(bytes.as_mut_ptr(), len) };
        bytes
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        let (_guard, start, len) = self.lock(offset..offset + bytes.len());
        // SAFETY: the range is in bounds, and locked.
        unsafe { start.copy_from(bytes.as_ptr(), len) };
    }

    /// Sets every byte to one value, as for guard bytes.
    pub fn set(&self, range: impl RangeBounds<usize>, byte: u8) {
        let (_guard, start, len) = self.lock(range);
        // SAFETY: the range is in bounds, and locked.
        unsafe { start.write_bytes(byte, len) };
    }

    /// Checks what [`Buffer::set`] wrote.
    pub fn check_set(&self, range: impl RangeBounds<usize>, byte: u8) -> Result<(), Mismatch> {
        self.compare(range, std::iter::repeat([byte; WORD]))
    }

    /// Writes the pattern, beginning at the start of the range.
    pub fn fill(&self, range: impl RangeBounds<usize>, pattern: Pattern) {
        let (_guard, start, len) = self.lock(range);
        let mut words = pattern.words();
        let whole = len / WORD;
        for (index, word) in (0..whole).zip(&mut words) {
            // SAFETY: the word is within the locked range.
            unsafe { start.cast::<[u8; WORD]>().add(index).write(word) };
        }
        let last = words.next().unwrap_or_default();
        // SAFETY: these are the locked range's last bytes.
        unsafe { start.add(whole * WORD).copy_from(last.as_ptr(), len % WORD) };
    }

    /// Checks what [`Buffer::fill`] wrote.
    pub fn check(&self, range: impl RangeBounds<usize>, pattern: Pattern) -> Result<(), Mismatch> {
        self.compare(range, pattern.words())
    }

    fn compare(
        &self,
        range: impl RangeBounds<usize>,
        words: impl Iterator<Item = [u8; WORD]>,
    ) -> Result<(), Mismatch> {
        let (_guard, start, len) = self.lock(range);
        for (at, word) in (0..len).step_by(WORD).zip(words) {
            // SAFETY: the word is read only if all of it is within the locked range.
            if at + WORD <= len && unsafe { start.add(at).cast::<[u8; WORD]>().read() } == word {
                continue;
            }
            for (offset, expected) in (at..len).zip(word) {
                // SAFETY: the offset is within the locked range.
                let found = unsafe { start.add(offset).read() };
                if found != expected {
                    return Err(Mismatch {
                        offset,
                        expected,
                        found,
                    });
                }
            }
        }
        Ok(())
    }

    pub(crate) fn resolve(&self, range: impl RangeBounds<usize>) -> Range<usize> {
        within(range, 0..self.len())
    }

    /// The range's start and length, which are this thread's for as long as the guard lives.
    fn lock(&self, range: impl RangeBounds<usize>) -> (MutexGuard<'_, ()>, *mut u8, usize) {
        let range = self.resolve(range);
        let start = self.0.backing.view().wrapping_add(range.start);
        let guard = self.0.access.lock().unwrap_or_else(PoisonError::into_inner);
        (guard, start, range.len())
    }
}

#[inline]
pub(crate) fn within(range: impl RangeBounds<usize>, limits: Range<usize>) -> Range<usize> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => limits.start,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => limits.end,
    };
    assert!(
        limits.start <= start && start <= end && end <= limits.end,
        "{start}..{end} is outside {limits:?}"
    );
    start..end
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

    use super::*;

    #[test]
    fn a_fill_touches_its_range_only_and_any_changed_byte_is_found() {
        for len in 0..40 {
            let buffer = Buffer::new(64);
            buffer.set(.., 0xee);
            buffer.fill(3..3 + len, Pattern(9));
            let bytes = Pattern(9).bytes(len);
            assert_eq!(buffer.read(3..3 + len), bytes);
            assert_eq!(buffer.check_set(..3, 0xee), Ok(()));
            assert_eq!(buffer.check_set(3 + len.., 0xee), Ok(()));
            assert_eq!(buffer.check(3..3 + len, Pattern(9)), Ok(()));
            for (offset, &expected) in bytes.iter().enumerate().rev() {
                let found = !expected;
                buffer.write(3 + offset, &[found]);
                let mismatch = Mismatch {
                    offset,
                    expected,
                    found,
                };
                assert_eq!(buffer.check(3..3 + len, Pattern(9)), Err(mismatch));
            }
        }
    }

    #[test]
    fn other_seeds_and_shifted_copies_do_not_match() {
        let buffer = Buffer::new(1 << 16);
        buffer.fill(.., Pattern(0));
        for seed in 1..512 {
            assert!(buffer.check(..8, Pattern(seed)).is_err());
            let shift = seed as usize * 128;
            assert!(buffer.check(shift..shift + 8, Pattern(0)).is_err());
        }
    }

    #[test]
    fn a_thread_never_sees_half_of_another_threads_write() {
        let buffer = Buffer::new(1 << 20);
        let is_reading = AtomicBool::new(true);
        let torn = std::thread::scope(|scope| {
            scope.spawn(|| {
                let bytes = (0..=255).cycle().take_while(|_| is_reading.load(Relaxed));
                bytes.for_each(|byte| buffer.set(.., byte));
            });
            let copies = std::iter::repeat_with(|| buffer.read(..)).take(500);
            let torn = copies.filter(|copy| copy.first() != copy.last()).count();
            is_reading.store(false, Relaxed);
            torn
        });
        assert_eq!(torn, 0);
    }

    #[test]
    #[should_panic(expected = "8..17 is outside 0..16")]
    fn a_range_past_the_end_is_refused() {
        Buffer::new(16).set(8..17, 0);
    }
}
