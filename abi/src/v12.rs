//! `ncclNetPlugin_v12`: NCCL 2.30 and later.

use std::ffi::{c_char, c_int, c_void};

use crate::v8::RegMrDmaBuf;
use crate::{Logger, Status};

type Opaque = *mut c_void;

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Config {
    /// -1 if unset.
    pub traffic_class: c_int,
}

/// The members of a fused device.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Members {
    pub count: c_int,
    pub devices: [c_int; 8],
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Properties {
    pub name: *const c_char,
    pub pci_path: *const c_char,
    pub guid: u64,
    pub ptr_support: c_int,
    pub reg_is_global: c_int,
    pub force_flush: c_int,
    /// Mbit/s.
    pub speed: c_int,
    pub port: c_int,
    /// Microseconds.
    pub latency: f32,
    pub max_comms: c_int,
    pub max_recvs: c_int,
    pub net_device_type: c_int,
    pub net_device_version: c_int,
    pub members: Members,
    pub max_p2p_bytes: usize,
    pub max_coll_bytes: usize,
    pub max_multi_request_size: c_int,
    pub rail_id: i16,
    pub plane_id: i16,
}

pub type Profiler = unsafe extern "C" fn(
    event: *mut Opaque,
    kind: c_int,
    profiler_handle: Opaque,
    plugin_id: i64,
    data: Opaque,
) -> Status;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Table {
    pub name: *const c_char,
    pub init: unsafe extern "C" fn(
        context: *mut Opaque,
        communicator_id: u64,
        config: *mut Config,
        logger: Option<Logger>,
        profiler: Option<Profiler>,
    ) -> Status,
    pub devices: unsafe extern "C" fn(count: *mut c_int) -> Status,
    pub get_properties: unsafe extern "C" fn(device: c_int, out: *mut Properties) -> Status,
    pub listen: unsafe extern "C" fn(
        context: Opaque,
        device: c_int,
        handle: Opaque,
        out: *mut Opaque,
    ) -> Status,
    pub connect: unsafe extern "C" fn(
        context: Opaque,
        device: c_int,
        handle: Opaque,
        out: *mut Opaque,
        device_comm: *mut Opaque,
    ) -> Status,
    pub accept: unsafe extern "C" fn(
        listener: Opaque,
        out: *mut Opaque,
        device_comm: *mut Opaque,
    ) -> Status,
    pub reg_mr: unsafe extern "C" fn(
        comm: Opaque,
        data: Opaque,
        size: usize,
        kind: c_int,
        mhandle: *mut Opaque,
    ) -> Status,
    pub reg_mr_dma_buf: Option<RegMrDmaBuf>,
    pub dereg_mr: unsafe extern "C" fn(comm: Opaque, mhandle: Opaque) -> Status,
    pub isend: unsafe extern "C" fn(
        comm: Opaque,
        data: Opaque,
        size: usize,
        tag: c_int,
        mhandle: Opaque,
        profiler_handle: Opaque,
        request: *mut Opaque,
    ) -> Status,
    pub irecv: unsafe extern "C" fn(
        comm: Opaque,
        count: c_int,
        data: *mut Opaque,
        sizes: *mut usize,
        tags: *mut c_int,
        mhandles: *mut Opaque,
        profiler_handles: *mut Opaque,
        request: *mut Opaque,
    ) -> Status,
    pub iflush: unsafe extern "C" fn(
        comm: Opaque,
        count: c_int,
        data: *mut Opaque,
        sizes: *mut c_int,
        mhandles: *mut Opaque,
        request: *mut Opaque,
    ) -> Status,
    pub test: unsafe extern "C" fn(request: Opaque, done: *mut c_int, sizes: *mut c_int) -> Status,
    pub close_send: unsafe extern "C" fn(comm: Opaque) -> Status,
    pub close_recv: unsafe extern "C" fn(comm: Opaque) -> Status,
    pub close_listen: unsafe extern "C" fn(listener: Opaque) -> Status,
    pub get_device_mr:
        Option<unsafe extern "C" fn(comm: Opaque, mhandle: Opaque, out: *mut Opaque) -> Status>,
    pub irecv_consumed:
        Option<unsafe extern "C" fn(comm: Opaque, count: c_int, request: Opaque) -> Status>,
    pub make_v_device:
        Option<unsafe extern "C" fn(device: *mut c_int, members: *mut Members) -> Status>,
    pub finalize: unsafe extern "C" fn(context: Opaque) -> Status,
    pub set_net_attr: Option<unsafe extern "C" fn(context: Opaque, attributes: Opaque) -> Status>,
}

// SAFETY: a table is never written, and its one data pointer names a constant string.
unsafe impl Sync for Table {}
// SAFETY: as above.
unsafe impl Send for Table {}

const _: () = assert!(size_of::<Properties>() == 128 && size_of::<Table>() == 176);
