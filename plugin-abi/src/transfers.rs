//! The host's calls on the data path. Every table shares one copy of each.
//!
//! # Safety
//! As in [`crate::calls`].

use std::ffi::c_int;
use std::ptr::null_mut;

use arrayvec::ArrayVec;
use braid::{MAX_GROUP, Result, Transfer};
use braid_abi::Status;

use crate::calls::Size;
use crate::guard::{guard, invalid, output};
use crate::handles::{Comm, Opaque, region};

#[inline]
fn transfer(data: Opaque, length: usize, tag: c_int, mhandle: Opaque) -> Transfer {
    Transfer {
        address: data.expose_provenance() as u64,
        length,
        tag,
        region: region(mhandle),
    }
}

#[inline]
fn group(count: c_int) -> Result<std::ops::Range<usize>> {
    match usize::try_from(count) {
        Ok(count @ 1..=MAX_GROUP) => Ok(0..count),
        _ => Err(invalid(format_args!(
            "a receive has 1 to {MAX_GROUP} buffers, not {count}"
        ))),
    }
}

#[inline(never)]
pub unsafe extern "C" fn send(
    comm: Opaque,
    data: Opaque,
    size: usize,
    tag: c_int,
    mhandle: Opaque,
    request: *mut Opaque,
) -> Status {
    guard(|| {
        let comm = Comm::new(comm);
        // SAFETY: see the module.
        let (request, connection) = unsafe { (output(request, null_mut())?, comm.get()?) };
        *request = comm.request(connection.send(transfer(data, size, tag, mhandle))?);
        Ok(())
    })
}

#[inline(never)]
pub unsafe extern "C" fn receive(
    comm: Opaque,
    count: c_int,
    data: *mut Opaque,
    sizes: *mut usize,
    tags: *mut c_int,
    mhandles: *mut Opaque,
    request: *mut Opaque,
) -> Status {
    guard(|| {
        let comm = Comm::new(comm);
        // SAFETY: see the module.
        let (request, connection) = unsafe { (output(request, null_mut())?, comm.get()?) };
        let buffers = group(count)?;
        if data.is_null() || sizes.is_null() || tags.is_null() || mhandles.is_null() {
            return Err(invalid("one of a receive's arrays is null"));
        }
        // SAFETY: each array has `count` entries.
        let buffer = move |at| unsafe {
            transfer(
                *data.add(at),
                *sizes.add(at),
                *tags.add(at),
                *mhandles.add(at),
            )
        };
        *request = comm.request(connection.receive_each(buffers.map(buffer))?);
        Ok(())
    })
}

/// Up to v8, sizes are `int`s.
pub unsafe extern "C" fn send_v6(
    comm: Opaque,
    data: Opaque,
    size: c_int,
    tag: c_int,
    mhandle: Opaque,
    request: *mut Opaque,
) -> Status {
    // SAFETY: see the module.
    unsafe { send(comm, data, widen(size), tag, mhandle, request) }
}

pub unsafe extern "C" fn receive_v6(
    comm: Opaque,
    count: c_int,
    data: *mut Opaque,
    sizes: *mut c_int,
    tags: *mut c_int,
    mhandles: *mut Opaque,
    request: *mut Opaque,
) -> Status {
    let (mut wide, mut list) = ([0; MAX_GROUP], null_mut());
    if !sizes.is_null() && group(count).is_ok() {
        // SAFETY: the array has `count` entries.
        (0..count as usize).for_each(|at| wide[at] = widen(unsafe { *sizes.add(at) }));
        list = wide.as_mut_ptr();
    }
    // SAFETY: see the module.
    unsafe { receive(comm, count, data, list, tags, mhandles, request) }
}

/// A negative size becomes one that is refused as too large.
fn widen(size: c_int) -> usize {
    size as isize as usize
}

/// A null request says that the flush is finished.
pub unsafe extern "C" fn flush(
    comm: Opaque,
    count: c_int,
    data: *mut Opaque,
    sizes: *mut c_int,
    mhandles: *mut Opaque,
    request: *mut Opaque,
) -> Status {
    guard(|| {
        let comm = Comm::new(comm);
        // SAFETY: see the module.
        let (request, connection) = unsafe { (output(request, null_mut())?, comm.get()?) };
        if data.is_null() || sizes.is_null() || mhandles.is_null() {
            return Err(invalid("one of a flush's arrays is null"));
        }
        // SAFETY: each array has `count` entries.
        let buffer = |at| unsafe {
            Ok(transfer(
                *data.add(at),
                (*sizes.add(at)).bytes()?,
                0,
                *mhandles.add(at),
            ))
        };
        let buffers: ArrayVec<_, MAX_GROUP> = group(count)?.map(buffer).collect::<Result<_>>()?;
        *request = comm.request(connection.flush(&buffers)?);
        Ok(())
    })
}

pub unsafe extern "C" fn test(request: Opaque, done: *mut c_int, sizes: *mut c_int) -> Status {
    guard(|| {
        // SAFETY: see the module.
        let (done, (connection, request)) =
            unsafe { (output(done, 0)?, Comm::get_request(request)?) };
        let moved = move |buffer, size: u32| {
            if !sizes.is_null() {
                // SAFETY: it has room for each of the request's buffers.
                unsafe { sizes.add(buffer).write(size as c_int) };
            }
        };
        if connection.test(request, moved)? {
            *done = 1;
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::handles::opaque;

    #[test]
    fn a_call_that_fails_leaves_a_null_request() {
        let (mut null, mut size, mut tag) = (null_mut(), 0usize, 0);
        let [mut sent, mut received] = [opaque(1); 2];
        // SAFETY: each pointer is null or a local's.
        let statuses = unsafe {
            let (comm, list) = (null, &raw mut null);
            [
                send(comm, null, size, tag, null, &mut sent),
                receive(comm, 1, list, &mut size, &mut tag, list, &mut received),
            ]
        };
        assert_eq!(statuses, [Status::INVALID_ARGUMENT; 2]);
        assert_eq!([sent, received], [null_mut(); 2]);
    }
}
