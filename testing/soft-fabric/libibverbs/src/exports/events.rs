//! Completion channels and asynchronous events.

use std::ffi::{c_int, c_void};

use braid_verbs::sys::*;

use super::device::Context;
use super::{create, destroy, export, status_of};
use crate::driver::Driver;
use crate::nic::{About, Nic, Result};

export!(
    ibv_create_comp_channel,
    ibv_destroy_comp_channel,
    ibv_get_cq_event,
    ibv_ack_cq_events,
    ibv_get_async_event,
    ibv_ack_async_event,
);

#[repr(C)]
#[derive(Default)]
pub struct Channel {
    raw: ibv_comp_channel,
    pub handle: u32,
}

/// Takes an event, waiting for one as a read of `descriptor` would.
fn wait<T>(descriptor: c_int, take: impl Fn(&mut Nic) -> Option<T>) -> Result<T> {
    loop {
        if let Some(event) = Driver::get().with(&take) {
            return Ok(event);
        }
        // SAFETY: takes only integers.
        match unsafe { libc::fcntl(descriptor, libc::F_GETFL) } {
            -1 => return Err(libc::EBADF),
            flags if flags & libc::O_NONBLOCK != 0 => return Err(libc::EAGAIN),
            _ => {}
        }
        let mut readable = libc::pollfd {
            fd: descriptor,
            events: libc::POLLIN,
            revents: 0,
        };
        // SAFETY: one live entry.
        unsafe { libc::poll(&mut readable, 1, -1) };
    }
}

unsafe extern "C" fn ibv_create_comp_channel(context: *mut Context) -> *mut Channel {
    // SAFETY: the caller's object.
    let handle = unsafe { (*context).handle };
    create(|channel: &mut Channel, _| {
        (channel.handle, channel.raw.fd) = Driver::get().with(|nic| nic.create_channel(handle))?;
        channel.raw.context = context.cast();
        Ok(())
    })
}

unsafe extern "C" fn ibv_destroy_comp_channel(channel: *mut Channel) -> c_int {
    // SAFETY: the caller's object.
    unsafe {
        destroy(
            channel,
            Driver::get().with(|nic| nic.destroy_channel((*channel).handle)),
        )
    }
}

unsafe extern "C" fn ibv_get_cq_event(
    channel: *mut Channel,
    cq: *mut *mut ibv_cq,
    cq_context: *mut *mut c_void,
) -> c_int {
    // SAFETY: the caller's pointers. The queue lives until the event is acknowledged.
    unsafe {
        let handle = (*channel).handle;
        status_of(
            wait((*channel).raw.fd, |nic| nic.take_cq_event(handle)).map(|object| {
                cq.write(object as *mut ibv_cq);
                cq_context.write((**cq).cq_context);
            }),
        )
    }
}

extern "C" fn ibv_ack_cq_events(cq: &ibv_cq, count: u32) {
    Driver::get().with(|nic| nic.acknowledge(About::Cq(cq.handle), count));
}

unsafe extern "C" fn ibv_get_async_event(
    context: *mut Context,
    out: *mut ibv_async_event,
) -> c_int {
    // SAFETY: the caller's object, read before the wait, during which it may be closed.
    let (handle, descriptor) =
        unsafe { ((*context).handle, (*context.cast::<ibv_context>()).async_fd) };
    status_of(wait(descriptor, |nic| nic.take_async_event(handle)).map(
        |(event_type, about, object)| {
            let mut event = ibv_async_event {
                event_type,
                ..Default::default()
            };
            match about {
                About::Port => event.element.port_num = 1,
                About::Qp(_) => event.element.qp = object as *mut ibv_qp,
                About::Cq(_) => event.element.cq = object as *mut ibv_cq,
            }
            // SAFETY: the caller's pointer.
            unsafe { out.write(event) };
        },
    ))
}

unsafe extern "C" fn ibv_ack_async_event(event: &ibv_async_event) {
    // SAFETY: the type says which field holds, and the object lives until this call.
    let about = unsafe {
        match event.event_type {
            IBV_EVENT_PORT_ACTIVE | IBV_EVENT_PORT_ERR | IBV_EVENT_GID_CHANGE => About::Port,
            IBV_EVENT_DEVICE_FATAL => About::Port,
            IBV_EVENT_CQ_ERR => About::Cq((*event.element.cq).handle),
            _ => About::Qp((*event.element.qp).handle),
        }
    };
    Driver::get().with(|nic| nic.acknowledge(about, 1));
}
