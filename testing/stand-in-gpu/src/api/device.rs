//! What the GPU says of itself: a process sees one of its machine's GPUs, and none has NVLink.

use std::ffi::{CStr, CString, c_char, c_int};

use zerocopy::FromZeros;

use super::{Status, give};
use crate::attach::library;

const NAME: &CStr = c"stand-in";
const MULTIPROCESSORS: c_int = 132;

/// The start of CUDA 12's `cudaDeviceProp`.
#[derive(FromZeros)]
#[repr(C)]
pub struct Properties {
    name: [u8; 256],
    _identity: [u8; 32],
    memory: usize,
    _limits: [u8; 64],
    capability: [c_int; 2],
    _textures: [u8; 20],
    multiprocessors: c_int,
    _rest: [u8; 336],
}

/// That for which the library's PTX was made.
fn capability() -> [c_int; 2] {
    let architecture = library().architecture as c_int;
    [architecture / 10, architecture % 10]
}

pub extern "C" fn attribute(out: &mut c_int, which: c_int) -> Status {
    const MULTIPROCESSOR_COUNT: c_int = 16;
    const CAPABILITY_MAJOR: c_int = 75;
    const CAPABILITY_MINOR: c_int = 76;
    const MAX_SHARED_MEMORY_OPT_IN: c_int = 97;
    const GPU_DIRECT_RDMA: c_int = 116;
    const DMA_BUF: c_int = 124;
    let value = match which {
        MULTIPROCESSOR_COUNT => MULTIPROCESSORS,
        CAPABILITY_MAJOR => capability()[0],
        CAPABILITY_MINOR => capability()[1],
        MAX_SHARED_MEMORY_OPT_IN => crate::ptx::DYNAMIC_SHARED as c_int,
        GPU_DIRECT_RDMA => 1,
        DMA_BUF => std::env::var_os("STAND_IN_GPU_DMA_BUF").is_some().into(),
        _ => 0,
    };
    give(out, value)
}

pub extern "C" fn properties(out: &mut Properties) -> Status {
    out.zero();
    out.name[..NAME.count_bytes()].copy_from_slice(NAME.to_bytes());
    out.memory = 80 << 30;
    out.capability = capability();
    out.multiprocessors = MULTIPROCESSORS;
    Status::Success
}

/// # Safety
/// `out` has room for `room` bytes.
unsafe fn give_text(out: *mut c_char, room: c_int, text: &CStr) -> Status {
    if text.count_bytes() >= room.max(0) as usize {
        return Status::InvalidValue;
    }
    // SAFETY: the text and its NUL fit.
    unsafe { out.copy_from(text.as_ptr(), text.count_bytes() + 1) };
    Status::Success
}

pub unsafe extern "C" fn bus_id(out: *mut c_char, room: c_int) -> Status {
    // A job's topology file must have a GPU there.
    let slot = std::env::var("STAND_IN_GPU_SLOT").unwrap_or("0".into());
    let bus_id = CString::new(format!("0000:f{slot}:00.0")).unwrap_or_default();
    // SAFETY: the caller's buffer.
    unsafe { give_text(out, room, &bus_id) }
}

pub extern "C" fn uuid(out: &mut [u8; 16]) -> Status {
    give(out, u128::from(std::process::id()).to_le_bytes())
}

/// A kernel here needs no stack and no static shared memory.
pub extern "C" fn function_attributes(out: &mut [u8; 56]) -> Status {
    give(out, [0; 56])
}

/// A handle is one more than its slot.
pub extern "C" fn nvml_handle(slot: u32, out: &mut usize) -> Status {
    give(out, slot as usize + 1)
}

pub unsafe extern "C" fn nvml_handle_at(bus_id: *const c_char, out: &mut usize) -> Status {
    // SAFETY: the caller's string.
    let bus_id = unsafe { CStr::from_ptr(bus_id) }.to_string_lossy();
    let slot = bus_id
        .rsplit(':')
        .nth(1)
        .and_then(|bus| bus.get(1..)?.parse().ok());
    slot.map_or(Status::InvalidValue, |slot| nvml_handle(slot, out))
}

pub extern "C" fn nvml_index(device: usize, out: &mut c_int) -> Status {
    give(out, device as c_int - 1)
}

pub unsafe extern "C" fn nvml_name(_device: usize, out: *mut c_char, room: c_int) -> Status {
    // SAFETY: the caller's buffer.
    unsafe { give_text(out, room, NAME) }
}

pub unsafe extern "C" fn nvml_driver_version(out: *mut c_char, room: c_int) -> Status {
    // SAFETY: the caller's buffer.
    unsafe { give_text(out, room, c"575.00") }
}

pub extern "C" fn nvml_capability(_device: usize, major: &mut c_int, minor: &mut c_int) -> Status {
    [*major, *minor] = capability();
    Status::Success
}

pub extern "C" fn nvml_peer_status(_: usize, _: usize, _kind: c_int, out: &mut c_int) -> Status {
    give(out, 0)
}

/// NVML has its own code for that.
pub extern "C" fn nvml_not_supported() -> c_int {
    3
}
