//! Where a buffer's bytes live.

use std::alloc::{Layout, alloc_zeroed, dealloc, handle_alloc_error};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::ptr::null_mut;

pub(crate) enum Backing {
    Heap(*mut u8, Layout),
    /// The plugin is given `fence`, where any access faults; the bytes are in `view`.
    DmaBuf {
        file: File,
        view: Mapping,
        fence: Mapping,
    },
    Foreign {
        address: *mut u8,
        _owner: Box<dyn Send + Sync>,
    },
}

// SAFETY: the memory holds plain bytes, and `Buffer` locks each access to them.
unsafe impl Send for Backing {}
// SAFETY: as above.
unsafe impl Sync for Backing {}

pub(crate) fn page_size() -> usize {
    // SAFETY: takes only an integer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

impl Backing {
    pub fn heap(len: usize) -> Self {
        let layout =
            Layout::from_size_align(len.max(1), page_size()).expect("a buffer fits in memory");
        // SAFETY: the size is not zero.
        let start = unsafe { alloc_zeroed(layout) };
        if start.is_null() {
            handle_alloc_error(layout);
        }
        Self::Heap(start, layout)
    }

    /// `fence` is reused if given, and must then be as long as the new memory.
    pub fn dma_buf(len: usize, fence: Option<Mapping>) -> io::Result<Self> {
        let len = len.max(1).next_multiple_of(page_size());
        // SAFETY: the name is a C string, and the descriptor is owned only if it is new.
        let file = unsafe {
            match libc::memfd_create(c"dma-buf".as_ptr(), libc::MFD_CLOEXEC) {
                -1 => return Err(io::Error::last_os_error()),
                fd => File::from_raw_fd(fd),
            }
        };
        file.set_len(len as u64)?;
        let view = Mapping::new(
            len,
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_SHARED,
            file.as_raw_fd(),
        )?;
        let fence = match fence {
            Some(fence) => fence,
            None => Mapping::new(
                len,
                libc::PROT_NONE,
                libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
                -1,
            )?,
        };
        Ok(Self::DmaBuf { file, view, fence })
    }

    /// What the plugin is given.
    pub fn address(&self) -> *mut u8 {
        match self {
            Self::Heap(address, _) | Self::Foreign { address, .. } => *address,
            Self::DmaBuf { fence, .. } => fence.0.start,
        }
    }

    /// Where the CPU reaches the bytes.
    pub fn view(&self) -> *mut u8 {
        match self {
            Self::Heap(start, _) => *start,
            Self::DmaBuf { view, .. } => view.0.start,
            Self::Foreign { .. } => panic!("foreign memory is read and written through its owner"),
        }
    }
}

impl Drop for Backing {
    fn drop(&mut self) {
        if let Self::Heap(start, layout) = *self {
            // SAFETY: it was allocated with this layout.
            unsafe { dealloc(start, layout) }
        }
    }
}

/// Unmapped when its last clone goes.
#[derive(Clone)]
pub(crate) struct Mapping(std::sync::Arc<Pages>);

struct Pages {
    start: *mut u8,
    len: usize,
}

// SAFETY: as for `Backing`.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Mapping {
    fn new(len: usize, protection: i32, flags: i32, fd: i32) -> io::Result<Self> {
        // SAFETY: a new mapping, at a place of the kernel's choosing.
        match unsafe { libc::mmap(null_mut(), len, protection, flags, fd, 0) } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            start => Ok(Self(
                Pages {
                    start: start.cast(),
                    len,
                }
                .into(),
            )),
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing points into it any more.
        unsafe { libc::munmap(self.start.cast(), self.len) };
    }
}
