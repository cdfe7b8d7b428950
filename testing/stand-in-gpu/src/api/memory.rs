//! Allocating, copying and describing memory.

use std::ffi::{c_int, c_void};
use std::os::fd::IntoRawFd;

use super::{Status, give};
use crate::die;
use crate::memory::{self, Kind, holder, reach};
use crate::streams::Stream;

/// `cudaPointerAttributes`.
#[repr(C)]
pub struct Attributes {
    kind: c_int,
    device: c_int,
    device_address: usize,
    host_address: usize,
}

/// The runtime and the driver agree on these.
fn kind_code(kind: Kind) -> c_int {
    match kind {
        Kind::Pinned => 1,
        Kind::Device => 2,
    }
}

fn allocate(out: &mut usize, size: usize, kind: Kind) -> Status {
    memory::allocate(size, kind).map_or(Status::OutOfMemory, |start| give(out, start))
}

pub extern "C" fn allocate_on_device(out: &mut usize, size: usize) -> Status {
    allocate(out, size, Kind::Device)
}

pub extern "C" fn allocate_pinned(out: &mut usize, size: usize) -> Status {
    allocate(out, size, Kind::Pinned)
}

pub extern "C" fn free(start: usize) -> Status {
    match start == 0 || memory::free(start).is_ok() {
        true => Status::Success,
        false => Status::InvalidValue,
    }
}

pub extern "C" fn free_in_turn(start: usize, stream: Stream) -> Status {
    stream.then(move || _ = free(start));
    Status::Success
}

pub unsafe extern "C" fn copy(to: usize, from: usize, size: usize) -> Status {
    // SAFETY: the caller's ranges.
    unsafe { reach(to).copy_from(reach(from), size) };
    Status::Success
}

pub unsafe extern "C" fn copy_in_turn(
    to: usize,
    from: usize,
    size: usize,
    _direction: c_int,
    stream: Stream,
) -> Status {
    // SAFETY: the caller's ranges, which it keeps until the copy is done. The exception is a
    // source in plain memory, which CUDA has read by the time that it returns.
    unsafe {
        if holder(from).is_some() {
            stream.then(move || _ = copy(to, from, size));
        } else {
            let staged = std::slice::from_raw_parts(reach(from), size).to_vec();
            stream.then(move || reach(to).copy_from(staged.as_ptr(), size));
        }
    }
    Status::Success
}

pub unsafe extern "C" fn fill(to: usize, byte: c_int, size: usize) -> Status {
    // SAFETY: the caller's range.
    unsafe { reach(to).write_bytes(byte as u8, size) };
    Status::Success
}

pub unsafe extern "C" fn fill_in_turn(
    to: usize,
    byte: c_int,
    size: usize,
    stream: Stream,
) -> Status {
    // SAFETY: the caller's range, which it keeps until this is done.
    stream.then(move || _ = unsafe { fill(to, byte, size) });
    Status::Success
}

pub extern "C" fn attributes(out: &mut Attributes, address: usize) -> Status {
    let kind = holder(address).map(|allocation| allocation.kind);
    let is_on_device = kind == Some(Kind::Device);
    let attributes = Attributes {
        kind: kind.map_or(0, kind_code),
        device: 0,
        device_address: address,
        host_address: if is_on_device { 0 } else { address },
    };
    give(out, attributes)
}

pub unsafe extern "C" fn attribute(out: *mut c_void, which: c_int, address: usize) -> Status {
    const MEMORY_TYPE: c_int = 2;
    const BUFFER_ID: c_int = 7;
    const RANGE_START: c_int = 11;
    const RANGE_SIZE: c_int = 12;
    let Some(allocation) = holder(address) else {
        return Status::InvalidValue;
    };
    // SAFETY: the caller has room for the attribute's type.
    unsafe {
        match which {
            MEMORY_TYPE => give(&mut *out.cast(), kind_code(allocation.kind)),
            BUFFER_ID => give(&mut *out.cast(), allocation.id),
            RANGE_START => give(&mut *out.cast(), allocation.start),
            RANGE_SIZE => give(&mut *out.cast(), allocation.size),
            _ => give::<c_int>(&mut *out.cast(), 0),
        }
    }
}

pub extern "C" fn range(start: Option<&mut usize>, size: Option<&mut usize>, at: usize) -> Status {
    holder(at).map_or(Status::InvalidValue, |allocation| {
        start.map(|out| give(out, allocation.start));
        size.map_or(Status::Success, |out| give(out, allocation.size))
    })
}

/// NCCL would fall back quietly, and a test of GPUDirect would then show nothing.
pub extern "C" fn dma_buf(out: &mut c_int, start: usize, size: usize) -> Status {
    let file = memory::export(start, size).unwrap_or_else(|error| die(error));
    give(out, file.into_raw_fd())
}

/// No memory here comes from `cuMemCreate`.
pub extern "C" fn no_handle() -> Status {
    Status::InvalidValue
}
