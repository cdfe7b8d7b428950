//! The tables, v6 to v12. Each function here only converts its arguments.
//!
//! A `device_comm` argument is never touched: some hosts point it at something else. Profiler
//! handles are ignored, and so is the hint that a receive's completion is optional, since a fence
//! needs every piece counted.
#![allow(non_upper_case_globals)]

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ptr::null_mut;

use braid::Inherited;
use braid_abi::slots::{Config, Members, Opaque, Profiler};
use braid_abi::{Logger, Status, v6, v7, v8, v9, v10, v11, v12};

use crate::devices::{self, Numbering};
use crate::guard::{guard, output};
use crate::handles::{new_id, opaque};
use crate::host::Host;
use crate::{calls, transfers};

/// The slots that never changed, then the given ones.
macro_rules! table {
    ($symbol:ident: $module:ident = $version:literal { $($slots:tt)* }) => {
        #[unsafe(no_mangle)]
        pub static $symbol: $module::Table = $module::Table {
            name: c"braid".as_ptr(),
            devices: devices::count::<$version>,
            get_properties: get_properties::<$version, _>,
            reg_mr: calls::register,
            reg_mr_dma_buf: Some(calls::register_dma_buf),
            dereg_mr: calls::deregister,
            iflush: transfers::flush,
            test: transfers::test,
            close_send: calls::close::<true>,
            close_recv: calls::close::<false>,
            close_listen: calls::close_listener,
            $($slots)*
        };
    };
}

table!(ncclNetPlugin_v6: v6 = 6 {
    init: init::<6>, listen: listen::<6>, connect: connect_v6, accept: calls::accept,
    isend: transfers::send_v6, irecv: transfers::receive_v6,
});
table!(ncclNetPlugin_v7: v7 = 7 {
    init: init::<7>, listen: listen::<7>, connect: connect_v7::<7>, accept: accept_v7,
    isend: transfers::send_v6, irecv: transfers::receive_v6,
    get_device_mr: None, irecv_consumed: None,
});
table!(ncclNetPlugin_v8: v8 = 8 {
    init: init::<8>, listen: listen::<8>, connect: connect_v7::<8>, accept: accept_v7,
    isend: transfers::send_v6, irecv: transfers::receive_v6,
    get_device_mr: None, irecv_consumed: None,
});
table!(ncclNetPlugin_v9: v9 = 9 {
    init: init::<9>, listen: listen::<9>, connect: connect_v7::<9>, accept: accept_v7,
    isend: transfers::send, irecv: transfers::receive,
    get_device_mr: None, irecv_consumed: None,
    make_v_device: Some(devices::fuse),
});
table!(ncclNetPlugin_v10: v10 = 10 {
    init: init_v10::<10>, listen: listen::<10>, connect: connect_v10, accept: accept_v7,
    isend: send_v10, irecv: receive_v10, get_device_mr: None, irecv_consumed: None,
    make_v_device: Some(devices::fuse),
});
table!(ncclNetPlugin_v11: v11 = 11 {
    init: init_v11, listen: listen_v11, connect: connect_v11, accept: accept_v7,
    isend: send_v10, irecv: receive_v10, get_device_mr: None, irecv_consumed: None,
    make_v_device: Some(devices::fuse), finalize, set_net_attr: Some(set_net_attr),
});
table!(ncclNetPlugin_v12: v12 = 12 {
    init: init_v11, listen: listen_v11, connect: connect_v11, accept: accept_v7,
    isend: send_v10, irecv: receive_v10, get_device_mr: None, irecv_consumed: None,
    make_v_device: Some(devices::fuse), finalize, set_net_attr: Some(set_net_attr),
});

trait FromNewest {
    fn from_newest(all: v12::Properties) -> Self;
}

/// Copies the fields that every version has and those named; the rest follow.
macro_rules! properties {
    ($module:ident, $all:ident: $($field:ident)* $(, $($rest:tt)*)?) => {
        impl FromNewest for $module::Properties {
            fn from_newest($all: v12::Properties) -> Self {
                let v12::Properties {
                    name, pci_path, guid, ptr_support, speed, port, latency, max_comms, max_recvs,
                    $($field,)* ..
                } = $all;
                Self {
                    name, pci_path, guid, ptr_support, speed, port, latency, max_comms, max_recvs,
                    $($field,)* $($($rest)*)?
                }
            }
        }
    };
}

properties!(v6, all:);
properties!(v7, all: net_device_type net_device_version);
properties!(v8, all: net_device_type net_device_version reg_is_global);
properties!(v9, all: net_device_type net_device_version reg_is_global force_flush max_p2p_bytes
    max_coll_bytes, members: first_four(all.members));
properties!(v11, all: net_device_type net_device_version reg_is_global force_flush max_p2p_bytes
    max_coll_bytes max_multi_request_size, members: first_four(all.members));

impl FromNewest for v12::Properties {
    fn from_newest(all: Self) -> Self {
        all
    }
}

fn first_four(members: Members<8>) -> Members<4> {
    Members {
        count: members.count,
        devices: std::array::from_fn(|index| members.devices[index]),
    }
}

unsafe extern "C" fn get_properties<const VERSION: u8, P: FromNewest>(
    device: c_int,
    out: *mut P,
) -> Status {
    guard(|| {
        let properties = P::from_newest(devices::describe(VERSION, device)?);
        // SAFETY: the host passes a place for its version's properties, or null.
        unsafe { output(out, properties) }.map(drop)
    })
}

/// The traffic class of each communicator that has called `init` and not `finalize`.
static CONTEXTS: Inherited<BTreeMap<u64, Option<u8>>> = Inherited::new(BTreeMap::new());

/// # Safety
/// `config` is null or valid.
unsafe fn traffic_class(config: *mut Config) -> Option<u8> {
    // SAFETY: the caller's promise.
    unsafe { config.as_ref() }.and_then(|config| config.traffic_class.try_into().ok())
}

extern "C" fn init<const VERSION: u8>(logger: Option<Logger>) -> Status {
    init_v10::<VERSION>(logger, None)
}

/// Up to v10 it runs for the first communicator, and perhaps again once all have gone.
extern "C" fn init_v10<const VERSION: u8>(
    logger: Option<Logger>,
    profiler: Option<Profiler>,
) -> Status {
    let host = Host::identify(VERSION, logger, profiler);
    devices::open(host, logger, || CONTEXTS.lock().is_empty());
    Status::SUCCESS
}

unsafe extern "C" fn init_v11(
    context: *mut Opaque,
    _: u64,
    config: *mut Config,
    logger: Option<Logger>,
    profiler: Option<Profiler>,
) -> Status {
    guard(|| {
        let host = Host::identify(11, logger, profiler);
        let id = new_id();
        // SAFETY: the host passes a place for the context and its configuration, or null.
        let class = unsafe { output(context, opaque(id)).map(|_| traffic_class(config)) }?;
        devices::open(host, logger, || {
            let mut contexts = CONTEXTS.lock();
            contexts.insert(id, class);
            contexts.len() == 1
        });
        Ok(())
    })
}

/// Some hosts also call it for a context that they never got.
unsafe extern "C" fn finalize(context: Opaque) -> Status {
    guard(|| {
        if CONTEXTS.lock().remove(&(context.addr() as u64)).is_some() {
            calls::abandon_setups(context);
        }
        Ok(())
    })
}

/// Lanes are sized by the devices' limits, so the hints change nothing.
unsafe extern "C" fn set_net_attr(_: Opaque, _: Opaque) -> Status {
    Status::SUCCESS
}

macro_rules! adapters {
    ($($name:ident $(<const $version:ident>)? ($($argument:tt: $type:ty),*) => $call:expr;)*) => {$(
        unsafe extern "C" fn $name$(<const $version: u8>)?($($argument: $type),*) -> Status {
            // SAFETY: the host's arguments, unchanged.
            unsafe { $call }
        }
    )*};
}

adapters! {
    listen<const V>(device: c_int, handle: Opaque, out: *mut Opaque)
        => calls::listen(null_mut(), Numbering::of(V), device, handle, out);
    listen_v11(context: Opaque, device: c_int, handle: Opaque, out: *mut Opaque)
        => calls::listen(context, Numbering::Ports, device, handle, out);

    connect_v6(device: c_int, handle: Opaque, out: *mut Opaque)
        => calls::connect(null_mut(), Numbering::of(6), device, None, handle, out);
    connect_v7<const V>(device: c_int, handle: Opaque, out: *mut Opaque, _: *mut Opaque)
        => calls::connect(null_mut(), Numbering::of(V), device, None, handle, out);
    connect_v10(device: c_int, config: *mut Config, handle: Opaque, out: *mut Opaque, _: *mut Opaque)
        => calls::connect(null_mut(), Numbering::Ports, device, traffic_class(config), handle, out);
    connect_v11(context: Opaque, device: c_int, handle: Opaque, out: *mut Opaque, _: *mut Opaque)
        => calls::connect(context, Numbering::Ports, device, class_of(context), handle, out);

    accept_v7(listener: Opaque, out: *mut Opaque, _: *mut Opaque) => calls::accept(listener, out);

    send_v10(comm: Opaque, data: Opaque, size: usize, tag: c_int, mhandle: Opaque, _: Opaque,
            request: *mut Opaque)
        => transfers::send(comm, data, size, tag, mhandle, request);
    receive_v10(comm: Opaque, count: c_int, data: *mut Opaque, sizes: *mut usize, tags: *mut c_int,
            mhandles: *mut Opaque, _: *mut Opaque, request: *mut Opaque)
        => transfers::receive(comm, count, data, sizes, tags, mhandles, request);
}

fn class_of(context: Opaque) -> Option<u8> {
    *CONTEXTS.lock().get(&(context.addr() as u64))?
}
