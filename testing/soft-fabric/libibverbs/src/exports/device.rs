//! Listing, opening and querying devices.

use std::ffi::{c_char, c_int};
use std::sync::OnceLock;

use braid_soft_fabric::shared::{Device, GID_TABLE_LEN, MAX_DEVICES, MAX_OBJECTS};
use braid_verbs::sys::*;

use super::{create, destroy, errno_of, export, ops, set_errno, status_of};
use crate::driver::Driver;
use crate::firmware;
use crate::nic::{MAX_MESSAGE, MAX_READS, MAX_SGE, PKEYS, Result, Site};

export!(
    ibv_fork_init,
    ibv_get_device_list,
    ibv_free_device_list,
    ibv_get_device_name,
    ibv_get_device_guid,
    ibv_open_device,
    ibv_close_device,
    ibv_query_device,
    ibv_query_port,
    ibv_query_gid,
    _ibv_query_gid_ex,
    ibv_query_pkey,
);

#[repr(C)]
pub struct DeviceObject {
    raw: ibv_device,
    pub index: usize,
}

#[repr(C)]
#[derive(Default)]
pub struct Context {
    raw: ibv_context,
    pub handle: u32,
    device: usize,
}

type DeviceList = [*const DeviceObject; MAX_DEVICES + 1];

fn c_text<const N: usize>(text: &str) -> [c_char; N] {
    std::array::from_fn(|index| text.as_bytes().get(index).map_or(0, |&byte| byte as c_char))
}

fn device_object(index: usize) -> DeviceObject {
    let raw = ibv_device {
        node_type: IBV_NODE_CA,
        transport_type: IBV_TRANSPORT_IB,
        name: c_text(&format!("soft{index}")),
        dev_name: c_text(&format!("uverbs{index}")),
        // Nothing is there, unless a test has mounted something.
        ibdev_path: c_text(&format!("/sys/class/infiniband/soft{index}")),
        ..Default::default()
    };
    DeviceObject { raw, index }
}

impl Context {
    pub fn index(&self) -> usize {
        self.device
    }

    pub fn device(&self) -> &'static Device {
        &Driver::get().site.shared.devices[self.device]
    }

    /// Issues a firmware command and sleeps until it ends.
    pub fn command(&self) {
        firmware::command(Driver::get().site.shared, self.device());
    }

    /// Fails if the device has this trouble.
    pub fn refuse_if(&self, trouble: u32) -> Result<()> {
        match self.device().has(trouble) {
            true => Err(libc::EIO),
            false => Ok(()),
        }
    }

    fn is_roce(&self) -> bool {
        self.device().is_roce.get() != 0
    }

    fn pkeys(&self) -> &'static [u16] {
        if self.is_roce() { &PKEYS[..1] } else { &PKEYS }
    }

    fn port(&self, port: u32) -> Result<&'static Device> {
        self.refuse_if(Device::DEAD)?;
        if port == 1 {
            Ok(&Driver::get().site.shared.devices[self.device])
        } else {
            Err(libc::EINVAL)
        }
    }

    fn gid(&self, port: u32, index: u32) -> Result<ibv_gid_entry> {
        let device = self.port(port)?;
        if index as usize >= GID_TABLE_LEN {
            return Err(libc::EINVAL);
        }
        let gid = device.gid(index as usize).ok_or(libc::ENODATA)?;
        Ok(ibv_gid_entry {
            gid: ibv_gid {
                raw: gid.address.octets(),
            },
            gid_index: index,
            port_num: port,
            gid_type: gid.kind as u32,
            ndev_ifindex: gid.interface,
        })
    }
}

extern "C" fn ibv_fork_init() -> c_int {
    0
}

unsafe extern "C" fn ibv_get_device_list(count: *mut c_int) -> *mut DeviceList {
    static DEVICES: OnceLock<[DeviceObject; MAX_DEVICES]> = OnceLock::new();
    let driver = Driver::join().inspect_err(|error| Site::say(error));
    let found = driver
        .as_ref()
        .map_or(0, |driver| driver.site.shared.devices().len());
    if !count.is_null() {
        // SAFETY: the caller's pointer.
        unsafe { count.write(found as c_int) };
    }
    if driver.is_err() {
        set_errno(libc::ENOSYS);
        return std::ptr::null_mut();
    }
    let devices = &DEVICES.get_or_init(|| std::array::from_fn(device_object))[..found];
    let list = std::array::from_fn(|index| {
        devices
            .get(index)
            .map_or(std::ptr::null(), std::ptr::from_ref)
    });
    Box::into_raw(Box::new(list))
}

unsafe extern "C" fn ibv_free_device_list(list: *mut DeviceList) {
    if !list.is_null() {
        // SAFETY: it came from `ibv_get_device_list`.
        drop(unsafe { Box::from_raw(list) });
    }
}

extern "C" fn ibv_get_device_name(device: &DeviceObject) -> *const c_char {
    device.raw.name.as_ptr()
}

extern "C" fn ibv_get_device_guid(device: &DeviceObject) -> u64 {
    Device::guid(device.index).to_be()
}

extern "C" fn ibv_open_device(device: &DeviceObject) -> *mut Context {
    create(|context: &mut Context, _| {
        (context.handle, context.raw.async_fd) =
            Driver::get().with(|nic| nic.open_device(device.index))?;
        context.device = device.index;
        context.raw.device = std::ptr::from_ref(device).cast_mut().cast();
        context.raw.ops = ops::table();
        context.raw.cmd_fd = -1;
        context.raw.num_comp_vectors = 1;
        Ok(())
    })
}

unsafe extern "C" fn ibv_close_device(context: *mut Context) -> c_int {
    // SAFETY: the caller's object.
    let errno = unsafe {
        destroy(
            context,
            Driver::get().with(|nic| nic.close_device((*context).handle)),
        )
    };
    if errno == 0 { 0 } else { -1 }
}

unsafe extern "C" fn ibv_query_device(context: &Context, out: *mut ibv_device_attr) -> c_int {
    if let failure @ Err(_) = context.refuse_if(Device::DEAD) {
        return errno_of(failure);
    }
    let shared = &Driver::get().site.shared;
    let limits = shared.limits();
    let attributes = ibv_device_attr {
        fw_ver: c_text(env!("CARGO_PKG_VERSION")),
        node_guid: Device::guid(context.device).to_be(),
        sys_image_guid: shared.devices[context.device].system_image.get().to_be(),
        max_mr_size: u64::MAX,
        page_size_cap: !0xfff,
        vendor_id: shared.devices[context.device].vendor.get(),
        max_qp: limits.max_qp as c_int,
        max_qp_wr: limits.max_qp_wr as c_int,
        max_sge: MAX_SGE as c_int,
        max_sge_rd: MAX_SGE as c_int,
        max_cq: MAX_OBJECTS as c_int,
        max_cqe: limits.max_cqe as c_int,
        max_mr: limits.max_mr as c_int,
        max_pd: MAX_OBJECTS as c_int,
        max_qp_rd_atom: MAX_READS.into(),
        max_qp_init_rd_atom: MAX_READS.into(),
        max_res_rd_atom: c_int::from(MAX_READS) * MAX_OBJECTS as c_int,
        atomic_cap: IBV_ATOMIC_HCA,
        max_srq: limits.max_srq as c_int,
        max_srq_wr: if limits.max_srq == 0 {
            0
        } else {
            limits.max_srq_wr as c_int
        },
        max_srq_sge: if limits.max_srq == 0 {
            0
        } else {
            MAX_SGE as c_int
        },
        max_pkeys: context.pkeys().len() as u16,
        phys_port_cnt: 1,
        ..Default::default()
    };
    // SAFETY: the caller's pointer.
    unsafe { out.write(attributes) };
    0
}

unsafe extern "C" fn ibv_query_port(context: &Context, port: u8, out: *mut ibv_port_attr) -> c_int {
    const WIDTH_4X: u8 = 2;
    const SPEED_EDR: u8 = 32;
    const DISABLED: u8 = 3;
    const LINK_UP: u8 = 5;
    errno_of(context.port(port.into()).map(|device| {
        let is_up = !device.is_down();
        let attributes = ibv_port_attr {
            state: if is_up {
                IBV_PORT_ACTIVE
            } else {
                IBV_PORT_DOWN
            },
            phys_state: if is_up { LINK_UP } else { DISABLED },
            max_mtu: IBV_MTU_4096,
            active_mtu: device.mtu.get(),
            gid_tbl_len: GID_TABLE_LEN as c_int,
            max_msg_sz: MAX_MESSAGE,
            pkey_tbl_len: context.pkeys().len() as u16,
            lid: if context.is_roce() {
                0
            } else {
                Device::lid(context.device)
            },
            active_width: WIDTH_4X,
            active_speed: SPEED_EDR,
            link_layer: if context.is_roce() {
                IBV_LINK_LAYER_ETHERNET
            } else {
                IBV_LINK_LAYER_INFINIBAND
            },
            flags: if context.is_roce() {
                IBV_QPF_GRH_REQUIRED
            } else {
                0
            },
            ..Default::default()
        };
        // The exported function fills only the old, shorter struct.
        let old_size = std::mem::offset_of!(ibv_port_attr, port_cap_flags2);
        // SAFETY: the caller's pointer, to a struct at least that long.
        unsafe {
            out.cast::<u8>()
                .copy_from((&raw const attributes).cast(), old_size)
        };
    }))
}

unsafe extern "C" fn ibv_query_gid(
    context: &Context,
    port: u8,
    index: c_int,
    out: *mut ibv_gid,
) -> c_int {
    let gid = match context.gid(port.into(), index as u32) {
        Err(libc::ENODATA) => Ok(ibv_gid::default()),
        result => result.map(|entry| entry.gid),
    };
    // SAFETY: the caller's pointer.
    status_of(gid.map(|gid| unsafe { out.write_unaligned(gid) }))
}

unsafe extern "C" fn _ibv_query_gid_ex(
    context: &Context,
    port: u32,
    index: u32,
    out: *mut ibv_gid_entry,
    flags: u32,
    size: usize,
) -> c_int {
    if flags != 0 || size < size_of::<ibv_gid_entry>() {
        return libc::EINVAL;
    }
    // SAFETY: the caller's pointer.
    errno_of(
        context
            .gid(port, index)
            .map(|entry| unsafe { out.write(entry) }),
    )
}

unsafe extern "C" fn ibv_query_pkey(
    context: &Context,
    port: u8,
    index: c_int,
    out: *mut u16,
) -> c_int {
    let pkey = context
        .port(port.into())
        .and(context.pkeys().get(index as usize).ok_or(libc::EINVAL));
    // SAFETY: the caller's pointer.
    status_of(pkey.map(|pkey| unsafe { out.write(pkey.to_be()) }))
}
