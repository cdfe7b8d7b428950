//! The library's functions, looked up by name and version as NCCL does.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::PathBuf;
use std::sync::LazyLock;

use braid_verbs::sys::*;

pub fn path() -> PathBuf {
    std::env::current_exe()
        .unwrap()
        .with_file_name("libsoft_fabric.so")
}

fn find(name: &str, version: &str) -> *mut c_void {
    let version = format!("IBVERBS_{version}");
    let [file, symbol, c_version] =
        [path().to_str().unwrap(), name, &version].map(|text| CString::new(text).unwrap());
    // SAFETY: the library is ours, and the strings outlive the calls.
    let address = unsafe {
        let library = libc::dlopen(file.as_ptr(), libc::RTLD_NOW);
        assert!(!library.is_null(), "cannot load {file:?}");
        libc::dlvsym(library, symbol.as_ptr(), c_version.as_ptr())
    };
    assert!(!address.is_null(), "{name} is not exported at {version}");
    address
}

macro_rules! functions {
    ($($version:literal $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        $(pub fn $name($($argument: $type),*) -> $result {
            static ADDRESS: LazyLock<usize> = LazyLock::new(|| find(stringify!($name), $version) as usize);
            // SAFETY: the signature is the header's, and tests pass only live objects.
            unsafe { std::mem::transmute::<usize, unsafe extern "C" fn($($type),*) -> $result>(*ADDRESS)($($argument),*) }
        })*
    };
}

functions! {
    "1.1" ibv_get_device_list(count: &mut c_int) -> *mut *mut ibv_device;
    "1.1" ibv_get_device_name(device: *mut ibv_device) -> *const c_char;
    "1.1" ibv_get_device_guid(device: *mut ibv_device) -> u64;
    "1.1" ibv_open_device(device: *mut ibv_device) -> *mut ibv_context;
    "1.1" ibv_close_device(context: *mut ibv_context) -> c_int;
    "1.1" ibv_query_device(context: *mut ibv_context, out: &mut ibv_device_attr) -> c_int;
    "1.1" ibv_query_port(context: *mut ibv_context, port: u8, out: &mut ibv_port_attr) -> c_int;
    "1.1" ibv_query_gid(context: *mut ibv_context, port: u8, index: c_int, out: &mut ibv_gid) -> c_int;
    "1.11" _ibv_query_gid_ex(context: *mut ibv_context, port: u32, index: u32, out: &mut ibv_gid_entry, flags: u32, size: usize) -> c_int;
    "1.1" ibv_query_pkey(context: *mut ibv_context, port: u8, index: c_int, out: &mut u16) -> c_int;
    "1.1" ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd;
    "1.1" ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int;
    "1.8" ibv_reg_mr_iova2(pd: *mut ibv_pd, address: *mut c_void, length: usize, iova: u64, access: u32) -> *mut ibv_mr;
    "1.12" ibv_reg_dmabuf_mr(pd: *mut ibv_pd, offset: u64, length: usize, iova: u64, fd: c_int, access: u32) -> *mut ibv_mr;
    "1.10" ibv_query_ece(qp: *mut ibv_qp, out: &mut ibv_ece) -> c_int;
    "1.10" ibv_set_ece(qp: *mut ibv_qp, ece: &mut ibv_ece) -> c_int;
    "1.1" ibv_dereg_mr(mr: *mut ibv_mr) -> c_int;
    "1.0" ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel;
    "1.0" ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int;
    "1.1" ibv_create_cq(context: *mut ibv_context, entries: c_int, tag: usize, channel: *mut ibv_comp_channel, vector: c_int) -> *mut ibv_cq;
    "1.1" ibv_destroy_cq(cq: *mut ibv_cq) -> c_int;
    "1.1" ibv_get_cq_event(channel: *mut ibv_comp_channel, cq: &mut *mut ibv_cq, tag: &mut usize) -> c_int;
    "1.1" ibv_ack_cq_events(cq: *mut ibv_cq, count: u32) -> ();
    "1.1" ibv_create_srq(pd: *mut ibv_pd, wanted: &mut ibv_srq_init_attr) -> *mut ibv_srq;
    "1.1" ibv_destroy_srq(srq: *mut ibv_srq) -> c_int;
    "1.1" ibv_create_qp(pd: *mut ibv_pd, wanted: &mut ibv_qp_init_attr) -> *mut ibv_qp;
    "1.1" ibv_modify_qp(qp: *mut ibv_qp, attributes: &ibv_qp_attr, mask: u32) -> c_int;
    "1.1" ibv_query_qp(qp: *mut ibv_qp, out: &mut ibv_qp_attr, mask: u32, created: &mut ibv_qp_init_attr) -> c_int;
    "1.1" ibv_destroy_qp(qp: *mut ibv_qp) -> c_int;
    "1.1" ibv_get_async_event(context: *mut ibv_context, out: &mut ibv_async_event) -> c_int;
    "1.1" ibv_ack_async_event(event: &ibv_async_event) -> ();
}

#[test]
fn every_listed_symbol_is_exported_at_its_version() {
    let mut version = "";
    for line in include_str!("../../versions.map").lines() {
        if let Some(heading) = line.strip_prefix("IBVERBS_") {
            version = heading.trim_end_matches(" {");
        } else if line.contains("ibv_") {
            find(line.trim().trim_end_matches(';'), version);
        }
    }
    assert_eq!(version, "1.12");
}
