//! What libmlx5 has for Data Direct. The library goes by that name too.

use std::ffi::{c_char, c_int};

use braid_soft_fabric::data_direct_path;
use braid_soft_fabric::shared::MAX_OBJECTS;
use braid_verbs::sys::*;

use super::device::{Context, DeviceObject};
use super::objects::{ibv_reg_dmabuf_mr, owner};
use super::{export, set_errno};
use crate::driver::Driver;

export!(
    mlx5dv_is_supported,
    mlx5dv_get_data_direct_sysfs_path,
    mlx5dv_reg_dmabuf_mr,
);

extern "C" fn mlx5dv_is_supported(device: &DeviceObject) -> bool {
    let devices = &Driver::get().site.shared.devices;
    devices[device.index].has_data_direct.get() != 0
}

unsafe extern "C" fn mlx5dv_get_data_direct_sysfs_path(
    context: &Context,
    out: *mut c_char,
    room: usize,
) -> c_int {
    let path = data_direct_path(context.index()) + "\0";
    if context.device().has_data_direct.get() == 0 {
        return libc::EOPNOTSUPP;
    } else if path.len() > room {
        return libc::ENOSPC;
    }
    // SAFETY: the caller's buffer, of that size.
    unsafe { out.copy_from(path.as_ptr().cast(), path.len()) };
    0
}

unsafe extern "C" fn mlx5dv_reg_dmabuf_mr(
    pd: *mut ibv_pd,
    offset: u64,
    length: usize,
    iova: u64,
    fd: c_int,
    access: u32,
    mlx5_access: c_int,
) -> *mut ibv_mr {
    // SAFETY: the caller's object, and then the new one.
    unsafe {
        if owner((*pd).context).device().has_data_direct.get() == 0 {
            set_errno(libc::EOPNOTSUPP);
            return std::ptr::null_mut();
        }
        let made = ibv_reg_dmabuf_mr(pd, offset, length, iova, fd, access);
        if let Some(mr) = made.as_ref() {
            let slot = &Driver::get().site.me.mrs[mr.lkey as usize % MAX_OBJECTS];
            slot.is_direct.set(mlx5_access as u32 & 1);
        }
        made
    }
}
