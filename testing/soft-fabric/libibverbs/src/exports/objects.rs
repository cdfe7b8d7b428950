//! Protection domains, registrations, completion queues, shared receive queues and queue pairs.

use std::ffi::{c_int, c_void};

use braid_soft_fabric::pages_of_dma_buf;
use braid_soft_fabric::shared::{Device, MrSlot};
use braid_verbs::sys::*;

use super::device::Context;
use super::events::Channel;
use super::ops::Cq;
use super::{create, destroy, errno_of, export};
use crate::driver::Driver;
use crate::firmware;
use crate::nic::{DmaBuf, QpRequest, Result};

export!(
    ibv_alloc_pd,
    ibv_dealloc_pd,
    ibv_reg_mr,
    ibv_reg_mr_iova2,
    ibv_reg_dmabuf_mr,
    ibv_dereg_mr,
    ibv_create_cq,
    ibv_destroy_cq,
    ibv_create_srq,
    ibv_destroy_srq,
    ibv_create_qp,
    ibv_modify_qp,
    ibv_query_qp,
    ibv_destroy_qp,
    ibv_query_ece,
    ibv_set_ece,
    soft_fabric_thread_commands,
);

/// The whole of the context that an object points to.
pub unsafe fn owner<'a>(context: *mut ibv_context) -> &'a Context {
    // SAFETY: every `ibv_context` is the head of a `Context`, which outlives its objects.
    unsafe { &*context.cast() }
}

extern "C" fn soft_fabric_thread_commands() -> u64 {
    firmware::thread_commands()
}

unsafe extern "C" fn ibv_alloc_pd(context: *mut Context) -> *mut ibv_pd {
    // SAFETY: the caller's object.
    let owner = unsafe { (*context).handle };
    create(|pd, _| {
        *pd = ibv_pd {
            context: context.cast(),
            handle: Driver::get().with(|nic| nic.alloc_pd(owner))?,
        };
        Ok(())
    })
}

unsafe extern "C" fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int {
    // SAFETY: the caller's object.
    unsafe { destroy(pd, Driver::get().with(|nic| nic.dealloc_pd((*pd).handle))) }
}

unsafe extern "C" fn ibv_reg_mr(
    pd: *mut ibv_pd,
    address: *mut c_void,
    length: usize,
    access: u32,
) -> *mut ibv_mr {
    // SAFETY: the caller's object. The old entry point knows no optional flags.
    unsafe {
        ibv_reg_mr_iova2(
            pd,
            address,
            length,
            address as u64,
            access & !IBV_ACCESS_OPTIONAL_RANGE,
        )
    }
}

unsafe extern "C" fn ibv_reg_mr_iova2(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    access: u32,
) -> *mut ibv_mr {
    // SAFETY: the caller's object.
    unsafe { register(pd, addr, length, iova, access, || Ok(None)) }
}

pub unsafe extern "C" fn ibv_reg_dmabuf_mr(
    pd: *mut ibv_pd,
    offset: u64,
    length: usize,
    iova: u64,
    fd: c_int,
    access: u32,
) -> *mut ibv_mr {
    // SAFETY: the caller's object.
    let handle = unsafe { (*pd).handle };
    let attach = || {
        if !Driver::get().with(|nic| nic.has_dma_buf(handle)) {
            return Err(libc::EOPNOTSUPP);
        }
        DmaBuf::attach(pages_of_dma_buf(fd), offset, length, iova).map(Some)
    };
    // SAFETY: as above. libibverbs too leaves the offset in `addr`.
    unsafe { register(pd, offset as *mut c_void, length, iova, access, attach) }
}

unsafe fn register(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    access: u32,
    attach: impl FnOnce() -> Result<Option<DmaBuf>>,
) -> *mut ibv_mr {
    let driver = Driver::get();
    // SAFETY: the caller's object.
    let ibv_pd { context, handle } = unsafe { *pd };
    create(|mr, _| {
        // SAFETY: as above.
        unsafe { owner(context) }.refuse_if(Device::DEAD)?;
        let dma_buf = attach()?;
        let address = dma_buf
            .as_ref()
            .map_or_else(|| driver.site.locate(addr.addr()), DmaBuf::address);
        driver
            .site
            .check_registration(address, length as u64, access)?;
        let lkey = driver
            .with(|nic| nic.register(handle, address, length as u64, iova, access, dma_buf))?;
        *mr = ibv_mr {
            context,
            pd,
            addr,
            length,
            handle: lkey,
            lkey,
            rkey: lkey | MrSlot::REMOTE,
        };
        Ok(())
    })
}

unsafe extern "C" fn ibv_dereg_mr(mr: *mut ibv_mr) -> c_int {
    let driver = Driver::get();
    // SAFETY: the caller's object.
    let (lkey, context) = unsafe { ((*mr).handle, owner((*mr).context)) };
    if let failure @ Err(_) = firmware::injected(&context.device().firmware.dereg_mr_errno) {
        return errno_of(failure);
    }
    driver.with(|nic| nic.withdraw_mr(lkey));
    driver
        .site
        .wait_untouched(|process| &process.touching_mr, lkey);
    driver.site.release_writes(context.device());
    driver.with(|nic| nic.free_mr(lkey));
    // SAFETY: as above.
    unsafe { destroy(mr, context.refuse_if(Device::REMOVED)) }
}

unsafe extern "C" fn ibv_create_cq(
    context: *mut Context,
    cqe: c_int,
    cq_context: *mut c_void,
    channel: *mut Channel,
    vector: c_int,
) -> *mut Cq {
    // SAFETY: the caller's objects.
    let (owner, events) = unsafe { (&*context, channel.as_ref().map(|channel| channel.handle)) };
    create(|cq: &mut Cq, object| {
        if vector != 0 {
            return Err(libc::EINVAL);
        }
        owner.refuse_if(Device::DEAD)?;
        owner.command();
        let handle = Driver::get()
            .with(|nic| nic.create_cq(owner.handle, cqe, events, object, cq.ready.clone()))?;
        cq.raw = ibv_cq {
            context: context.cast(),
            channel: channel.cast(),
            cq_context,
            handle,
            cqe,
            ..cq.raw
        };
        Ok(())
    })
}

unsafe extern "C" fn ibv_destroy_cq(cq: *mut Cq) -> c_int {
    // SAFETY: the caller's object.
    unsafe {
        let context = owner((*cq).raw.context);
        context.command();
        let result = Driver::get().with(|nic| nic.destroy_cq((*cq).raw.handle));
        destroy(cq, result.and(context.refuse_if(Device::REMOVED)))
    }
}

unsafe extern "C" fn ibv_create_srq(pd: *mut ibv_pd, wanted: &ibv_srq_init_attr) -> *mut ibv_srq {
    // SAFETY: the caller's object.
    let ibv_pd { context, handle } = unsafe { *pd };
    create(|srq, _| {
        let handle = Driver::get().with(|nic| nic.create_srq(handle, wanted.attr))?;
        *srq = ibv_srq {
            context,
            srq_context: wanted.srq_context,
            pd,
            handle,
            ..Default::default()
        };
        Ok(())
    })
}

unsafe extern "C" fn ibv_destroy_srq(srq: *mut ibv_srq) -> c_int {
    // SAFETY: the caller's object.
    unsafe {
        destroy(
            srq,
            Driver::get().with(|nic| nic.destroy_srq((*srq).handle)),
        )
    }
}

unsafe extern "C" fn ibv_create_qp(pd: *mut ibv_pd, wanted: &mut ibv_qp_init_attr) -> *mut ibv_qp {
    let driver = Driver::get();
    if !wanted.srq.is_null() {
        (wanted.cap.max_recv_wr, wanted.cap.max_recv_sge) = (0, 0);
    }
    let ibv_qp_init_attr {
        qp_context,
        send_cq,
        recv_cq,
        srq,
        cap,
        qp_type,
        sq_sig_all,
    } = *wanted;
    // SAFETY: the caller's objects.
    let (domain, cqs, shared_queue) =
        unsafe { (*pd, send_cq.as_ref().zip(recv_cq.as_ref()), srq.as_ref()) };
    create(|qp, object| {
        if qp_type != IBV_QPT_RC {
            return Err(libc::EOPNOTSUPP);
        }
        let Some((sends, receives)) = cqs else {
            return driver
                .site
                .refuse(libc::EINVAL, "ibv_create_qp: a completion queue is null");
        };
        let request = QpRequest {
            pd: domain.handle,
            send_cq: sends.handle,
            receive_cq: receives.handle,
            srq: shared_queue.map(|srq| srq.handle),
            cap,
            signal_all: sq_sig_all != 0,
            object,
        };
        // SAFETY: the caller's object.
        let owner = unsafe { owner(domain.context) };
        owner.refuse_if(Device::DEAD)?;
        owner.command();
        let (handle, qp_num) = driver.with(|nic| nic.create_qp(request))?;
        let context = domain.context;
        *qp = ibv_qp {
            context,
            qp_context,
            pd,
            send_cq,
            recv_cq,
            srq,
            handle,
            qp_num,
            qp_type,
            ..Default::default()
        };
        Ok(())
    })
}

unsafe extern "C" fn ibv_modify_qp(qp: *mut ibv_qp, attributes: &ibv_qp_attr, mask: u32) -> c_int {
    let driver = Driver::get();
    // SAFETY: the caller's object.
    let (handle, number, context) = unsafe { ((*qp).handle, (*qp).qp_num, owner((*qp).context)) };
    if let failure @ Err(_) = context.refuse_if(Device::DEAD) {
        return errno_of(failure);
    }
    if mask & IBV_QP_AV != 0
        && attributes.dest_qp_num != number
        && let failure @ Err(_) = firmware::resolve(driver.site.shared, &attributes.ah_attr)
    {
        return errno_of(failure);
    }
    context.command();
    errno_of(
        driver
            .with(|nic| nic.modify_qp(handle, attributes, mask))
            .map(|state| {
                if state == IBV_QPS_RESET {
                    driver
                        .site
                        .wait_untouched(|process| &process.touching_qp, number);
                    driver.with(|nic| nic.reset_qp(handle));
                }
                // SAFETY: as above.
                unsafe { (*qp).state = state };
            }),
    )
}

unsafe extern "C" fn ibv_query_qp(
    qp: *mut ibv_qp,
    out: *mut ibv_qp_attr,
    _mask: u32,
    created: *mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: the caller's pointers.
    unsafe {
        let ibv_qp {
            handle,
            qp_context,
            send_cq,
            recv_cq,
            srq,
            qp_type,
            ..
        } = *qp;
        let (attributes, signal_all) = Driver::get().with(|nic| nic.query_qp(handle));
        let (cap, sq_sig_all) = (attributes.cap, signal_all.into());
        out.write(attributes);
        created.write(ibv_qp_init_attr {
            qp_context,
            send_cq,
            recv_cq,
            srq,
            cap,
            qp_type,
            sq_sig_all,
        });
        (*qp).state = attributes.qp_state;
    }
    0
}

unsafe extern "C" fn ibv_destroy_qp(qp: *mut ibv_qp) -> c_int {
    let driver = Driver::get();
    // SAFETY: the caller's object.
    let (handle, number, context) = unsafe { ((*qp).handle, (*qp).qp_num, owner((*qp).context)) };
    // The first command stops the queue pair, which works until then. The second frees it.
    context.command();
    if let failure @ Err(_) = firmware::injected(&context.device().firmware.destroy_qp_errno) {
        return errno_of(failure);
    }
    let result = driver.with(|nic| nic.condemn_qp(handle)).map(|()| {
        driver
            .site
            .wait_untouched(|process| &process.touching_qp, number);
        driver.site.release_writes(context.device());
        driver.with(|nic| nic.destroy_qp(handle));
        context.command();
    });
    // SAFETY: as above.
    unsafe { destroy(qp, result.and(context.refuse_if(Device::REMOVED))) }
}

/// Above 24 bits, so that it is nobody's real one.
const ECE_VENDOR: u32 = 0x0100_50f7;

unsafe extern "C" fn ibv_query_ece(qp: *mut ibv_qp, out: *mut ibv_ece) -> c_int {
    // SAFETY: the caller's pointers.
    unsafe {
        let options = Driver::get().with(|nic| nic.query_ece((*qp).handle));
        errno_of(options.map(|options| {
            out.write(ibv_ece {
                vendor_id: ECE_VENDOR,
                options,
                comp_mask: 0,
            })
        }))
    }
}

unsafe extern "C" fn ibv_set_ece(qp: *mut ibv_qp, ece: &mut ibv_ece) -> c_int {
    // SAFETY: the caller's object.
    let handle = unsafe { (*qp).handle };
    errno_of(Driver::get().with(|nic| {
        nic.query_ece(handle)?;
        if (ece.vendor_id, ece.comp_mask) != (ECE_VENDOR, 0) {
            return Err(libc::EINVAL);
        }
        ece.options = nic.set_ece(handle, ece.options)?;
        Ok(())
    }))
}
