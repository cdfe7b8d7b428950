//! The data path, called through `context->ops`. The entry points keep their names, so that a
//! profiler can leave them out with the pattern `soft_fabric_op_*`.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use braid_verbs::sys::*;

use super::errno_of;
use super::objects::owner;
use crate::driver::Driver;
use crate::nic::{MAX_SGE, Nic, Payload, Request, Result, Site, may_have_completions};

#[repr(C)]
#[derive(Default)]
pub struct Cq {
    pub raw: ibv_cq,
    pub ready: Arc<AtomicBool>,
}

pub fn table() -> ibv_context_ops {
    ibv_context_ops {
        poll_cq: Some(soft_fabric_op_poll_cq),
        req_notify_cq: Some(soft_fabric_op_req_notify_cq),
        post_send: Some(soft_fabric_op_post_send),
        post_recv: Some(soft_fabric_op_post_recv),
        post_srq_recv: Some(soft_fabric_op_post_srq_recv),
        ..Default::default()
    }
}

/// Posts each request of a chain, up to the first that fails. `post` also returns the next.
unsafe fn post_chain<T>(
    mut request: *mut T,
    bad: *mut *mut T,
    mut post: impl FnMut(&mut Nic, &T) -> Result<*mut T>,
) -> c_int {
    let driver = Driver::get();
    driver.site.me.totals.doorbells.add(1);
    let result = driver.with(|nic| {
        // SAFETY: the caller's chain.
        while let Some(current) = unsafe { request.as_ref() } {
            request = post(nic, current)?;
        }
        Ok(())
    });
    if result.is_err() {
        // SAFETY: the caller's pointer.
        unsafe { bad.write(request) };
    }
    driver.drive();
    errno_of(result)
}

unsafe fn sges<'a>(list: *const ibv_sge, count: c_int) -> Result<&'a [ibv_sge]> {
    match count as usize {
        0 => Ok(&[]),
        count @ ..=MAX_SGE if !list.is_null() => {
            // SAFETY: the caller's list, of that length.
            Ok(unsafe { std::slice::from_raw_parts(list, count) })
        }
        _ => Driver::get().site.refuse(
            libc::EINVAL,
            format_args!(
                "num_sge is {count} and sg_list {list:?}; the device takes 0 to {MAX_SGE}"
            ),
        ),
    }
}

unsafe fn read_request(site: &Site, raw: &ibv_send_wr) -> Result<Request> {
    let refuse = |why| {
        site.refuse(
            libc::EINVAL,
            format_args!("ibv_post_send with opcode {}: {why}", raw.opcode),
        )
    };
    // SAFETY: the caller's list.
    let list = unsafe { sges(raw.sg_list, raw.num_sge) }?;
    let length = list.iter().map(|sge| u64::from(sge.length)).sum();
    let is_inline = raw.send_flags & IBV_SEND_INLINE != 0;
    let is_atomic = raw.opcode > IBV_WR_RDMA_READ;
    if raw.opcode > IBV_WR_ATOMIC_FETCH_AND_ADD {
        return refuse("the device has no such operation");
    }
    if is_inline && raw.opcode >= IBV_WR_RDMA_READ {
        return refuse("reads and atomics cannot be inline");
    }
    if is_atomic && (list.len(), length) != (1, 8) {
        return refuse("an atomic takes one SGE of 8 bytes");
    }
    if list.iter().any(|sge| sge.length == 0) {
        site.violation(
            "a send request has an SGE of length 0, which mlx5 reads as 2 GiB; use num_sge 0",
        );
    }
    let payload = if is_inline {
        let mut bytes = Vec::new();
        for sge in list.iter().filter(|sge| sge.length != 0) {
            // SAFETY: inline data is the caller's to vouch for; no key is checked.
            bytes.extend_from_slice(unsafe {
                std::slice::from_raw_parts(sge.addr as *const u8, sge.length as usize)
            });
        }
        Payload::Inline(bytes)
    } else {
        Payload::Registered(std::array::from_fn(|index| {
            list.get(index).copied().unwrap_or_default()
        }))
    };
    let atomic = if is_atomic {
        *raw.atomic()
    } else {
        ibv_send_wr_atomic::default()
    };
    Ok(Request {
        wr_id: raw.wr_id,
        opcode: raw.opcode,
        signalled: raw.send_flags & IBV_SEND_SIGNALED != 0,
        solicited: raw.send_flags & IBV_SEND_SOLICITED != 0,
        immediate: raw.imm_data,
        payload,
        sge_count: list.len() as u32,
        length,
        remote_address: raw.remote_addr,
        rkey: if is_atomic { atomic.rkey } else { raw.rkey },
        compare_add: atomic.compare_add,
        swap: atomic.swap,
    })
}

#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn soft_fabric_op_post_send(
    qp: *mut ibv_qp,
    chain: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the caller's object and chain.
    unsafe {
        post_chain(chain, bad, |nic, raw| {
            nic.post_send((*qp).handle, read_request(&Driver::get().site, raw)?)
                .map(|()| raw.next)
        })
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn soft_fabric_op_post_recv(
    qp: *mut ibv_qp,
    chain: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the caller's object and chain.
    unsafe {
        post_chain(chain, bad, |nic, raw| {
            nic.post_receive((*qp).handle, raw.wr_id, sges(raw.sg_list, raw.num_sge)?)
                .map(|()| raw.next)
        })
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn soft_fabric_op_post_srq_recv(
    srq: *mut ibv_srq,
    chain: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the caller's object and chain.
    unsafe {
        post_chain(chain, bad, |nic, raw| {
            nic.post_to_queue((*srq).handle, raw.wr_id, sges(raw.sg_list, raw.num_sge)?)
                .map(|()| raw.next)
        })
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn soft_fabric_op_poll_cq(
    cq: *mut ibv_cq,
    most: c_int,
    out: *mut ibv_wc,
) -> c_int {
    let driver = Driver::get();
    // SAFETY: the caller's object, which `ibv_create_cq` made as a `Cq`.
    let cq = unsafe { &*cq.cast::<Cq>() };
    driver.drive();
    // SAFETY: as above.
    if unsafe { owner(cq.raw.context) }
        .device()
        .failing_polls
        .take_one()
    {
        return -libc::EIO;
    }
    if !may_have_completions(&driver.site, &cq.ready) {
        return 0;
    }
    // SAFETY: the caller has room for `most` entries.
    let take = |index, completion| unsafe { out.add(index).write(completion) };
    driver
        .with(|nic| nic.poll(cq.raw.handle, most.max(0) as usize, take))
        .map_or(-1, |count| count as c_int)
}

#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn soft_fabric_op_req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    // SAFETY: the caller's object.
    let handle = unsafe { (*cq).handle };
    errno_of(Driver::get().with(|nic| nic.arm(handle, solicited_only != 0)))
}
