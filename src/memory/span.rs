//! Ranges of memory that someone else owns.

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
    pub fn fill_from(self, bytes: &[u8]) -> usize {
        self.copy(bytes.as_ptr(), bytes.len())
    }

    /// As [`Self::fill_from`].
    #[inline]
    pub fn fill_from_span(self, source: Self) -> usize {
        self.copy(source.address as *const u8, source.length as usize)
    }

    #[inline]
    fn copy(self, source: *const u8, available: usize) -> usize {
        let count = available.min(self.length as usize);
        if count > 0 {
            // SAFETY: both ranges are valid for `count` bytes, by `new` or by being a slice.
            unsafe { std::ptr::copy(source, self.address as *mut u8, count) };
        }
        count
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
