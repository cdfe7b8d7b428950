//! `ncclNetPlugin_v11`: NCCL 2.28 and 2.29, ROCm 7.11.

use std::ffi::{c_char, c_int};

use crate::slots::*;
pub use crate::v9::Members;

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
}

table! {
    176 bytes:
    init: InitV11,
    devices: Devices,
    get_properties: GetProperties<Properties>,
    listen: ListenV11,
    connect: ConnectV11,
    accept: AcceptV7,
    reg_mr: RegMr<usize>,
    reg_mr_dma_buf: Option<RegMrDmaBuf>,
    dereg_mr: DeregMr,
    isend: IsendV10,
    irecv: IrecvV10,
    iflush: Iflush,
    test: Test,
    close_send: Close,
    close_recv: Close,
    close_listen: Close,
    get_device_mr: Option<GetDeviceMr>,
    irecv_consumed: Option<IrecvConsumed>,
    make_v_device: Option<MakeVDevice<Members>>,
    finalize: Close,
    set_net_attr: Option<SetNetAttr>,
}
