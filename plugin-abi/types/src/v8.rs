//! `ncclNetPlugin_v8`: NCCL 2.20 to 2.23, ROCm 6.2 to 6.4.

use std::ffi::{c_char, c_int};

pub use crate::slots::RegMrDmaBuf;
use crate::slots::*;

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Properties {
    pub name: *const c_char,
    pub pci_path: *const c_char,
    pub guid: u64,
    pub ptr_support: c_int,
    pub reg_is_global: c_int,
    /// Mbit/s.
    pub speed: c_int,
    pub port: c_int,
    /// Microseconds.
    pub latency: f32,
    pub max_comms: c_int,
    pub max_recvs: c_int,
    pub net_device_type: c_int,
    pub net_device_version: c_int,
}

table! {
    152 bytes:
    init: Init,
    devices: Devices,
    get_properties: GetProperties<Properties>,
    listen: Listen,
    connect: ConnectV7,
    accept: AcceptV7,
    reg_mr: RegMr<usize>,
    reg_mr_dma_buf: Option<RegMrDmaBuf>,
    dereg_mr: DeregMr,
    isend: Isend<c_int>,
    irecv: Irecv<c_int>,
    iflush: Iflush,
    test: Test,
    close_send: Close,
    close_recv: Close,
    close_listen: Close,
    get_device_mr: Option<GetDeviceMr>,
    irecv_consumed: Option<IrecvConsumed>,
}
