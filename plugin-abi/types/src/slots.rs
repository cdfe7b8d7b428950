//! The functions in a table. A type with a version in its name has that form from that version on.

use std::ffi::{c_int, c_void};

use crate::{Logger, Status};

pub type Opaque = *mut c_void;

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Config {
    /// -1 if unset.
    pub traffic_class: c_int,
}

/// The members of a fused device.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Members<const MOST: usize> {
    pub count: c_int,
    pub devices: [c_int; MOST],
}

macro_rules! functions {
    ($($name:ident $(<$generic:ident>)? ($($argument:ident: $type:ty),*);)*) => {
        $(pub type $name$(<$generic>)? = unsafe extern "C" fn($($argument: $type),*) -> Status;)*
    };
}

functions! {
    Profiler(event: *mut Opaque, kind: c_int, profiler_handle: Opaque, plugin_id: i64, data: Opaque);

    Init(logger: Option<Logger>);
    InitV10(logger: Option<Logger>, profiler: Option<Profiler>);
    InitV11(context: *mut Opaque, communicator_id: u64, config: *mut Config,
        logger: Option<Logger>, profiler: Option<Profiler>);
    Devices(count: *mut c_int);
    GetProperties<P>(device: c_int, out: *mut P);

    Listen(device: c_int, handle: Opaque, out: *mut Opaque);
    ListenV11(context: Opaque, device: c_int, handle: Opaque, out: *mut Opaque);
    ConnectV6(device: c_int, handle: Opaque, out: *mut Opaque);
    ConnectV7(device: c_int, handle: Opaque, out: *mut Opaque, device_comm: *mut Opaque);
    ConnectV10(device: c_int, config: *mut Config, handle: Opaque, out: *mut Opaque,
        device_comm: *mut Opaque);
    ConnectV11(context: Opaque, device: c_int, handle: Opaque, out: *mut Opaque,
        device_comm: *mut Opaque);
    AcceptV6(listener: Opaque, out: *mut Opaque);
    AcceptV7(listener: Opaque, out: *mut Opaque, device_comm: *mut Opaque);

    RegMr<Size>(comm: Opaque, data: Opaque, size: Size, kind: c_int, mhandle: *mut Opaque);
    RegMrDmaBuf(comm: Opaque, data: Opaque, size: usize, kind: c_int, offset: u64, fd: c_int,
        mhandle: *mut Opaque);
    DeregMr(comm: Opaque, mhandle: Opaque);

    Isend<Size>(comm: Opaque, data: Opaque, size: Size, tag: c_int, mhandle: Opaque,
        request: *mut Opaque);
    IsendV10(comm: Opaque, data: Opaque, size: usize, tag: c_int, mhandle: Opaque,
        profiler_handle: Opaque, request: *mut Opaque);
    Irecv<Size>(comm: Opaque, count: c_int, data: *mut Opaque, sizes: *mut Size, tags: *mut c_int,
        mhandles: *mut Opaque, request: *mut Opaque);
    IrecvV10(comm: Opaque, count: c_int, data: *mut Opaque, sizes: *mut usize, tags: *mut c_int,
        mhandles: *mut Opaque, profiler_handles: *mut Opaque, request: *mut Opaque);
    Iflush(comm: Opaque, count: c_int, data: *mut Opaque, sizes: *mut c_int, mhandles: *mut Opaque,
        request: *mut Opaque);
    Test(request: Opaque, done: *mut c_int, sizes: *mut c_int);
    Close(object: Opaque);

    GetDeviceMr(comm: Opaque, mhandle: Opaque, out: *mut Opaque);
    IrecvConsumed(comm: Opaque, count: c_int, request: Opaque);
    MakeVDevice<M>(device: *mut c_int, members: *mut M);
    SetNetAttr(context: Opaque, attributes: Opaque);
}

/// Declares a version's `Table`: its name, then these slots.
macro_rules! table {
    ($bytes:literal bytes: $($slot:ident: $type:ty,)*) => {
        #[derive(Clone, Copy)]
        #[repr(C)]
        pub struct Table {
            pub name: *const std::ffi::c_char,
            $(pub $slot: $type,)*
        }

        // SAFETY: a table is never written, and its one data pointer names a constant string.
        unsafe impl Sync for Table {}
        // SAFETY: as above.
        unsafe impl Send for Table {}

        const _: () = assert!(size_of::<Table>() == $bytes);
    };
}
pub(crate) use table;
