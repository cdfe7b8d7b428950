//! Listing, opening and querying devices.

use std::ffi::{CStr, c_int};
use std::io;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::sync::Arc;

use crate::library::{Library, check, created};
use crate::sys::*;

/// A device that libibverbs lists, and the result of opening it.
pub struct Listed {
    pub name: String,
    pub context: io::Result<Arc<Context>>,
}

/// Opens every device. A kernel without RDMA support has none, which is no error.
pub fn list_devices() -> io::Result<Vec<Listed>> {
    let library = Library::get()?;
    let mut count = 0;
    // SAFETY: `count` is a valid place for the result.
    let list = match created(unsafe { (library.ibv_get_device_list)(&mut count) }) {
        Ok(list) => list,
        Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => return Ok(Vec::new()),
        Err(error) => return Err(error),
    };
    // SAFETY: the list holds `count` devices with NUL-terminated names until it is freed, and
    // opened devices outlive it.
    unsafe {
        let devices = std::slice::from_raw_parts(list.as_ptr(), count.max(0) as usize);
        let listed = devices.iter().map(|&device| {
            let text = |field| CStr::from_ptr(field).to_string_lossy().into_owned();
            let sysfs = PathBuf::from(text((*device).ibdev_path.as_ptr()));
            let context = created((library.ibv_open_device)(device)).and_then(|raw| {
                Context {
                    library,
                    raw,
                    sysfs,
                }
                .with_polled_events()
            });
            Listed {
                name: text((*device).name.as_ptr()),
                context: context.map(Arc::new),
            }
        });
        let listed = listed.collect();
        (library.ibv_free_device_list)(list.as_ptr());
        Ok(listed)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GidType {
    InfiniBand,
    RoceV1,
    RoceV2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GidEntry {
    pub index: u8,
    pub gid: [u8; 16],
    /// `None` where neither the library nor sysfs says.
    pub kind: Option<GidType>,
}

/// An asynchronous event, already acknowledged.
#[derive(Clone, Copy, Debug)]
pub struct Event {
    /// One of `IBV_EVENT_*`.
    pub kind: u32,
    pub port: Option<u8>,
}

/// An open device.
pub struct Context {
    pub(crate) library: &'static Library,
    pub(crate) raw: NonNull<ibv_context>,
    sysfs: PathBuf,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    fn with_polled_events(self) -> io::Result<Self> {
        let fd = self.fields().async_fd;
        // SAFETY: the descriptor belongs to this context.
        check(unsafe {
            libc::fcntl(
                fd,
                libc::F_SETFL,
                libc::fcntl(fd, libc::F_GETFL) | libc::O_NONBLOCK,
            )
        })?;
        Ok(self)
    }

    pub(crate) fn fields(&self) -> &ibv_context {
        // SAFETY: the context is open, and the fields that we read never change.
        unsafe { self.raw.as_ref() }
    }

    pub fn is_iwarp(&self) -> bool {
        // SAFETY: an open context keeps its device.
        unsafe { (*self.fields().device).transport_type == IBV_TRANSPORT_IWARP }
    }

    /// The device's directory in sysfs, which need not exist.
    pub fn sysfs(&self) -> &Path {
        &self.sysfs
    }

    pub fn attributes(&self) -> io::Result<ibv_device_attr> {
        let mut attributes = ibv_device_attr::default();
        // SAFETY: the context is open and the output is of the right type.
        check(unsafe { (self.library.ibv_query_device)(self.raw.as_ptr(), &mut attributes) })?;
        Ok(attributes)
    }

    /// The kernel answers `EIO` to every call on such a device.
    pub fn is_removed(&self) -> bool {
        (self.attributes()).is_err_and(|cause| cause.raw_os_error() == Some(libc::EIO))
    }

    /// Judges the outcome of destroying something. A device that has been removed holds nothing any
    /// more, but a failed command can give `EIO` too.
    pub(crate) fn check_release(&self, code: c_int) -> io::Result<()> {
        match check(code) {
            Err(cause) if cause.raw_os_error() == Some(libc::EIO) && self.is_removed() => Ok(()),
            outcome => outcome,
        }
    }

    pub fn port(&self, port: u8) -> io::Result<ibv_port_attr> {
        // Zeroed first: the exported function fills only the old, shorter struct.
        let mut attributes = ibv_port_attr::default();
        // SAFETY: the context is open and the output is of the right type.
        check(unsafe { (self.library.ibv_query_port)(self.raw.as_ptr(), port, &mut attributes) })?;
        Ok(attributes)
    }

    /// `None` for a slot that is empty, unreadable or another network namespace's.
    pub fn gid(&self, port: u8, index: u8) -> Option<GidEntry> {
        let mut entry = ibv_gid_entry::default();
        let raw = self.raw.as_ptr();
        let type_in_sysfs = || {
            std::fs::read_to_string(
                self.sysfs
                    .join(format!("ports/{port}/gid_attrs/types/{index}")),
            )
        };
        let kind = if let Some(query) = self.library._ibv_query_gid_ex {
            let size = size_of::<ibv_gid_entry>();
            // SAFETY: the context is open and `size` is the output's.
            check(unsafe { query(raw, port.into(), index.into(), &mut entry, 0, size) }).ok()?;
            Some(match entry.gid_type {
                IBV_GID_TYPE_ROCE_V2 => GidType::RoceV2,
                IBV_GID_TYPE_ROCE_V1 => GidType::RoceV1,
                _ => GidType::InfiniBand,
            })
        } else {
            let query = self.library.ibv_query_gid;
            // SAFETY: the context is open and the output is of the right type.
            check(unsafe { query(raw, port, c_int::from(index), &mut entry.gid) }).ok()?;
            type_in_sysfs().ok().map(|text| {
                if text.contains("v2") {
                    GidType::RoceV2
                } else {
                    GidType::RoceV1
                }
            })
        };
        let gid = entry.gid.raw;
        // An unused slot may keep its subnet prefix.
        let unused = gid[8..] == [0; 8] && (gid[..8] == [0; 8] || gid[..2] == [0xfe, 0x80]);
        // OFED answers queries for every network namespace, and only sysfs hides the others' entries.
        let is_foreign = || {
            kind != Some(GidType::InfiniBand)
                && type_in_sysfs().is_err_and(|cause| cause.raw_os_error() == Some(libc::EINVAL))
        };
        (!unused && !is_foreign()).then_some(GidEntry { index, gid, kind })
    }

    /// Readable while [`Self::next_event`] has something.
    pub fn event_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor lives as long as the context.
        unsafe { BorrowedFd::borrow_raw(self.fields().async_fd) }
    }

    /// Never blocks.
    pub fn next_event(&self) -> Option<Event> {
        let mut event = ibv_async_event::default();
        // SAFETY: the context is open, and port events hold a port number in the union.
        unsafe {
            check((self.library.ibv_get_async_event)(
                self.raw.as_ptr(),
                &mut event,
            ))
            .ok()?;
            let about_port = matches!(
                event.event_type,
                IBV_EVENT_PORT_ACTIVE
                    | IBV_EVENT_PORT_ERR
                    | IBV_EVENT_LID_CHANGE
                    | IBV_EVENT_PKEY_CHANGE
                    | IBV_EVENT_GID_CHANGE
            );
            let port = if about_port {
                Some(event.element.port_num as u8)
            } else {
                None
            };
            // At once: destroying the object that it names would wait for this.
            (self.library.ibv_ack_async_event)(&mut event);
            Some(Event {
                kind: event.event_type,
                port,
            })
        }
    }

    /// The descriptor that keeps the device's queue pairs alive. A stand-in library may have none.
    pub fn command_fd(&self) -> Option<BorrowedFd<'_>> {
        let fd = self.fields().cmd_fd;
        // SAFETY: the descriptor lives as long as the context.
        (fd > 2).then(|| unsafe { BorrowedFd::borrow_raw(fd) })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: everything made from the context holds it, so nothing is left.
        unsafe { (self.library.ibv_close_device)(self.raw.as_ptr()) };
    }
}
