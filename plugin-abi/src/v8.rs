//! The v8 table.

use std::ffi::c_int;

use braid::{MAX_GROUP, Transport};
use braid_abi::v8::{Properties, Table};
use braid_abi::{Status, memory};

use crate::calls;
use crate::guard::{guard, output};
use crate::handles::{MAX_COMMS, Opaque};

#[unsafe(no_mangle)]
#[allow(non_upper_case_globals)]
pub static ncclNetPlugin_v8: Table = Table {
    name: c"braid".as_ptr(),
    init: calls::init,
    devices: calls::devices,
    get_properties,
    listen: calls::listen,
    connect,
    accept,
    reg_mr: calls::register,
    reg_mr_dma_buf: None,
    dereg_mr: calls::deregister,
    isend: calls::send::<c_int>,
    irecv: calls::receive::<c_int>,
    iflush: calls::flush,
    test: calls::test,
    close_send: calls::close::<true>,
    close_recv: calls::close::<false>,
    close_listen: calls::close_listener,
    get_device_mr: None,
    irecv_consumed: None,
};

unsafe extern "C" fn get_properties(device: c_int, out: *mut Properties) -> Status {
    guard(|| {
        let description = calls::describe(device)?;
        let properties = Properties {
            name: description.name.as_ptr(),
            pci_path: description
                .pci_path
                .as_ref()
                .map_or(std::ptr::null(), |path| path.as_ptr()),
            guid: description.properties.guid,
            ptr_support: memory::HOST,
            reg_is_global: (calls::network()?.transport() == Transport::Verbs).into(),
            speed: description.properties.megabits as c_int,
            port: description.properties.port as c_int,
            latency: 0.0,
            max_comms: MAX_COMMS as c_int,
            max_recvs: MAX_GROUP as c_int,
            net_device_type: 0,
            net_device_version: 0,
        };
        // SAFETY: the host passes a place for its version's properties, or null.
        unsafe { output(out, properties) }.map(drop)
    })
}

// The last argument of these two is never touched: some hosts point it at something else.

unsafe extern "C" fn connect(
    device: c_int,
    handle: Opaque,
    comm: *mut Opaque,
    _: *mut Opaque,
) -> Status {
    // SAFETY: the host's arguments, unchanged.
    unsafe { calls::connect(device, handle, comm) }
}

unsafe extern "C" fn accept(listener: Opaque, comm: *mut Opaque, _: *mut Opaque) -> Status {
    // SAFETY: the host's arguments, unchanged.
    unsafe { calls::accept(listener, comm) }
}
