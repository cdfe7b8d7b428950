//! The host's calls off the data path, as every version of the table shares them.
//!
//! # Safety
//! Each pointer is null or valid as NCCL's headers describe it, and the host closes nothing that
//! another of its threads is using.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;

use braid::{Error, Handle, Listener, Memory, Result, lock};
use braid_abi::{HANDLE_BYTES, Status, memory};

use crate::attempts;
use crate::devices::Numbering;
use crate::guard::{guard, invalid, output};
use crate::handles::{Comm, Opaque, Registry, opaque, region};

static LISTENERS: Registry<Listener> = Registry::new();

/// The host's 128 bytes. Every retry of `connect` gets the same copy, so it remembers the attempt.
#[repr(C)]
struct HostHandle {
    handle: [u8; Handle::BYTES],
    unused: [u8; HANDLE_BYTES - Handle::BYTES - 8],
    attempt: [u8; 8],
}

pub unsafe fn listen(
    context: Opaque,
    numbering: Numbering,
    device: c_int,
    handle: Opaque,
    listener: *mut Opaque,
) -> Status {
    guard(|| {
        let blank = HostHandle {
            handle: [0; _],
            unused: [0; _],
            attempt: [0; _],
        };
        // SAFETY: see the module. A handle is 128 bytes, and `HostHandle` needs no alignment.
        let (out, handle) =
            unsafe { (output(listener, null_mut())?, output(handle.cast(), blank)?) };
        let (network, device) = numbering.carrier(device)?;
        let (listener, address) = network.listen(device)?;
        handle.handle = address.to_bytes();
        *out = opaque(LISTENERS.insert(context, listener));
        Ok(())
    })
}

pub unsafe fn connect(
    context: Opaque,
    numbering: Numbering,
    device: c_int,
    traffic_class: Option<u8>,
    handle: Opaque,
    comm: *mut Opaque,
) -> Status {
    guard(|| {
        // SAFETY: as in `listen`.
        let (comm, handle) = unsafe {
            (
                output(comm, null_mut())?,
                handle.cast::<HostHandle>().as_mut(),
            )
        };
        let handle = handle.ok_or_else(|| invalid("the handle is null"))?;
        let address = Handle::from_bytes(handle.handle)?;
        let mut id = u64::from_ne_bytes(std::mem::take(&mut handle.attempt));
        if id == 0 {
            let (network, device) = numbering.carrier(device)?;
            id = attempts::begin(context, network.connect(device, address, traffic_class)?);
        }
        match attempts::poll(id)? {
            Some(connection) => *comm = Comm::insert(connection)?,
            None => handle.attempt = id.to_ne_bytes(),
        }
        Ok(())
    })
}

/// A host that aborts during set-up closes neither listeners nor half-made comms.
pub fn abandon_setups(context: Opaque) {
    LISTENERS.remove_all_of(context);
    attempts::abandon(context);
}

fn unknown_listener() -> Error {
    invalid("the listener is null, closed or not braid's")
}

pub unsafe extern "C" fn accept(listener: Opaque, comm: *mut Opaque) -> Status {
    guard(|| {
        // SAFETY: see the module.
        let comm = unsafe { output(comm, null_mut()) }?;
        let listener = LISTENERS
            .get(listener.addr() as u64, "listener")?
            .ok_or_else(unknown_listener)?;
        if let Some(connection) = lock(&listener).accept()? {
            *comm = Comm::insert(connection)?;
        }
        Ok(())
    })
}

unsafe fn register_as(
    comm: Opaque,
    data: Opaque,
    size: impl Size,
    memory: Option<Memory>,
    mhandle: *mut Opaque,
) -> Status {
    guard(|| {
        // SAFETY: see the module.
        let (mhandle, connection) =
            unsafe { (output(mhandle, null_mut())?, Comm::new(comm).get()?) };
        let memory = memory.ok_or_else(|| {
            invalid("the type of memory is neither host nor GPU, or its descriptor is negative")
        })?;
        // SAFETY: the host keeps the range until it deregisters it.
        let region =
            unsafe { connection.register(data.expose_provenance() as u64, size.bytes()?, memory) }?;
        *mhandle = opaque(region.0.get());
        Ok(())
    })
}

fn by_address(kind: c_int) -> Option<Memory<'static>> {
    match kind {
        memory::HOST => Some(Memory::Host),
        memory::GPU => Some(Memory::Gpu),
        _ => None,
    }
}

pub unsafe extern "C" fn register<S: Size>(
    comm: Opaque,
    data: Opaque,
    size: S,
    kind: c_int,
    mhandle: *mut Opaque,
) -> Status {
    // SAFETY: see the module.
    unsafe { register_as(comm, data, size, by_address(kind), mhandle) }
}

pub unsafe extern "C" fn register_dma_buf(
    comm: Opaque,
    data: Opaque,
    size: usize,
    kind: c_int,
    offset: u64,
    fd: c_int,
    mhandle: *mut Opaque,
) -> Status {
    let memory = match fd {
        0.. => Some(Memory::DmaBuf {
            // SAFETY: the host closes the descriptor only after the call.
            fd: unsafe { BorrowedFd::borrow_raw(fd) },
            offset,
        }),
        // As in net_ib.
        -1 => by_address(kind),
        _ => None,
    };
    // SAFETY: see the module.
    unsafe { register_as(comm, data, size, memory, mhandle) }
}

pub unsafe extern "C" fn deregister(comm: Opaque, mhandle: Opaque) -> Status {
    // After a failed registration, hosts deregister what they never got.
    let Some(region) = region(mhandle) else {
        return Status::SUCCESS;
    };
    // SAFETY: see the module.
    guard(|| unsafe { Comm::new(comm).get() }?.deregister(region))
}

/// The type in which a version passes sizes.
pub trait Size: Copy {
    fn bytes(self) -> Result<usize>;
}

impl Size for c_int {
    #[inline]
    fn bytes(self) -> Result<usize> {
        usize::try_from(self).map_err(|_| invalid("a size is negative"))
    }
}

impl Size for usize {
    #[inline]
    fn bytes(self) -> Result<usize> {
        Ok(self)
    }
}

/// After a failed set-up, hosts close what they never got.
pub unsafe extern "C" fn close<const SEND_HALF: bool>(comm: Opaque) -> Status {
    guard(|| {
        if comm.is_null() {
            return Ok(());
        }
        let comm = Comm::new(comm);
        // SAFETY: see the module.
        if unsafe { comm.get() }?.is_send_half() != SEND_HALF {
            return Err(invalid(
                "closeSend is for a send half, and closeRecv for a receive half",
            ));
        }
        // SAFETY: see the module.
        unsafe { comm.remove() }.map_or(Ok(()), |connection| connection.close())
    })
}

pub unsafe extern "C" fn close_listener(listener: Opaque) -> Status {
    guard(|| match listener.addr() as u64 {
        0 => Ok(()),
        id => LISTENERS
            .remove(id)
            .then_some(())
            .ok_or_else(unknown_listener),
    })
}
