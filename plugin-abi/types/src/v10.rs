//! `ncclNetPlugin_v10`: NCCL 2.26 and 2.27, ROCm 7.0 to 7.2.

use crate::slots::*;
pub use crate::v9::{Members, Properties};

table! {
    160 bytes:
    init: InitV10,
    devices: Devices,
    get_properties: GetProperties<Properties>,
    listen: Listen,
    connect: ConnectV10,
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
}
