//! `ncclNetPlugin_v9`: NCCL 2.24 and 2.25.

use std::ffi::{c_char, c_int};

use crate::slots::*;

pub type Members = crate::slots::Members<4>;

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
}

table! {
    160 bytes:
    init: Init,
    devices: Devices,
    get_properties: GetProperties<Properties>,
    listen: Listen,
    connect: ConnectV7,
    accept: AcceptV7,
    reg_mr: RegMr<usize>,
    reg_mr_dma_buf: Option<RegMrDmaBuf>,
    dereg_mr: DeregMr,
    isend: Isend<usize>,
    irecv: Irecv<usize>,
    iflush: Iflush,
    test: Test,
    close_send: Close,
    close_recv: Close,
    close_listen: Close,
    get_device_mr: Option<GetDeviceMr>,
    irecv_consumed: Option<IrecvConsumed>,
    make_v_device: Option<MakeVDevice<Members>>,
}
