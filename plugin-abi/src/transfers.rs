//! The host's calls on the data path.
//!
//! Each first tries the usual case, with nothing else in the function to take up registers. If
//! anything is out of the ordinary, a wrong argument too, its twin starts afresh.
//!
//! # Safety
//! As in [`crate::calls`].

use std::ffi::c_int;
use std::ptr::{NonNull, null_mut};

use arrayvec::ArrayVec;
use braid::{Glance, MAX_GROUP, Result, Transfer};
use braid_abi::Status;

use crate::calls::Size;
use crate::guard::{guard, guard_usual, invalid, output};
use crate::handles::{Comm, Opaque, region};

#[inline(always)]
fn transfer(data: Opaque, size: impl Size, tag: c_int, mhandle: Opaque) -> Result<Transfer> {
    Ok(Transfer {
        address: data.expose_provenance() as u64,
        length: size.bytes()?,
        tag,
        region: region(mhandle),
    })
}

/// A size that is out of range stays so, and is left to the twin.
#[inline(always)]
fn unchecked(data: Opaque, size: impl Size, tag: c_int, mhandle: Opaque) -> Transfer {
    Transfer {
        address: data.expose_provenance() as u64,
        length: size.widened(),
        tag,
        region: region(mhandle),
    }
}

/// Each `SINCE`, the first version with the signature, has its own copy, or the compiler would keep
/// the guarded part out of line.
#[inline(always)]
pub unsafe extern "C" fn send<const SINCE: u8, S: Size>(
    comm: Opaque,
    data: Opaque,
    size: S,
    tag: c_int,
    mhandle: Opaque,
    request: *mut Opaque,
) -> Status {
    let usual = guard_usual(
        #[inline(always)]
        || {
            let comm = Comm::new(comm);
            // SAFETY: see the module.
            let (out, connection) = unsafe { (NonNull::new(request)?, comm.find()?) };
            let started = match connection.send_usual(unchecked(data, size, tag, mhandle)) {
                Glance::Only(started) => comm.request(Some(started)),
                Glance::Nothing => null_mut(),
                Glance::Unsure => return None,
            };
            // SAFETY: see the module.
            unsafe { out.write(started) };
            Some(())
        },
        // SAFETY: see the module.
        || drop(unsafe { output(request, null_mut()) }),
    );
    // SAFETY: see the module.
    usual.unwrap_or_else(|| unsafe { send_any(comm, data, size, tag, mhandle, request) })
}

#[inline(never)]
unsafe extern "C" fn send_any<S: Size>(
    comm: Opaque,
    data: Opaque,
    size: S,
    tag: c_int,
    mhandle: Opaque,
    request: *mut Opaque,
) -> Status {
    guard(|| {
        let comm = Comm::new(comm);
        // SAFETY: see the module.
        let (request, connection) = unsafe { (output(request, null_mut())?, comm.get()?) };
        *request = comm.request(connection.send_any(transfer(data, size, tag, mhandle)?)?);
        Ok(())
    })
}

#[inline(always)]
fn group(
    count: c_int,
    buffer: impl Fn(usize) -> Result<Transfer>,
) -> Result<ArrayVec<Transfer, MAX_GROUP>> {
    if !(1..=MAX_GROUP as c_int).contains(&count) {
        return Err(invalid(format_args!(
            "a receive has 1 to {MAX_GROUP} buffers, not {count}"
        )));
    }
    let mut buffers = ArrayVec::new();
    for at in 0..count as usize {
        buffers.push(buffer(at)?);
    }
    Ok(buffers)
}

/// `SINCE` is as for [`send`].
#[inline(always)]
pub unsafe extern "C" fn receive<const SINCE: u8, S: Size>(
    comm: Opaque,
    count: c_int,
    data: *mut Opaque,
    sizes: *mut S,
    tags: *mut c_int,
    mhandles: *mut Opaque,
    request: *mut Opaque,
) -> Status {
    let usual = guard_usual(
        #[inline(always)]
        || {
            // A process's stack and heap lie high enough for their addresses to have a bit in common.
            let common_bits =
                data.addr() & sizes.addr() & tags.addr() & mhandles.addr() & request.addr();
            if count != 1 || common_bits == 0 {
                return None;
            }
            let comm = Comm::new(comm);
            // SAFETY: see the module. No pointer is null, and each array has an entry.
            unsafe {
                let started = comm
                    .find()?
                    .receive_usual(unchecked(*data, *sizes, *tags, *mhandles))?;
                request.write(comm.request(Some(started)));
            }
            Some(())
        },
        // SAFETY: see the module.
        || drop(unsafe { output(request, null_mut()) }),
    );
    // SAFETY: see the module.
    usual.unwrap_or_else(|| unsafe {
        receive_any(comm, count, data, sizes, tags, mhandles, request)
    })
}

#[inline(never)]
unsafe extern "C" fn receive_any<S: Size>(
    comm: Opaque,
    count: c_int,
    data: *mut Opaque,
    sizes: *mut S,
    tags: *mut c_int,
    mhandles: *mut Opaque,
    request: *mut Opaque,
) -> Status {
    guard(|| {
        let comm = Comm::new(comm);
        // SAFETY: see the module.
        let (request, connection) = unsafe { (output(request, null_mut())?, comm.get()?) };
        if data.is_null() || sizes.is_null() || tags.is_null() || mhandles.is_null() {
            return Err(invalid("one of a receive's arrays is null"));
        }
        // SAFETY: each array has `count` entries.
        let buffer = move |at: usize| unsafe {
            transfer(
                *data.add(at),
                *sizes.add(at),
                *tags.add(at),
                *mhandles.add(at),
            )
        };
        *request = comm.request(connection.receive_any(&group(count, buffer)?)?);
        Ok(())
    })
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
        let buffer = |at| unsafe { transfer(*data.add(at), *sizes.add(at), 0, *mhandles.add(at)) };
        *request = comm.request(connection.flush(&group(count, buffer)?)?);
        Ok(())
    })
}

/// A test's arguments, waiting on the stack. Most tests find nothing and never need them again, and
/// keeping them in registers across the poll would cost each a save and a restore.
struct Parked {
    request: Opaque,
    done: *mut c_int,
    sizes: *mut c_int,
}

#[inline(always)]
fn fetch<T: Copy>(parked: &T) -> T {
    // SAFETY: it is a reference.
    unsafe { std::ptr::read_volatile(parked) }
}

/// # Safety
/// `sizes` is null, or has room for each of the request's buffers.
#[inline(always)]
unsafe fn report(sizes: *mut c_int, buffer: usize, size: u32) {
    if !sizes.is_null() {
        // SAFETY: the caller's promise.
        unsafe { sizes.add(buffer).write(size as c_int) };
    }
}

pub unsafe extern "C" fn test(request: Opaque, done: *mut c_int, sizes: *mut c_int) -> Status {
    let parked = &Parked {
        request,
        done,
        sizes,
    };
    let usual = guard_usual(
        #[inline(always)]
        || {
            // SAFETY: see the module.
            unsafe {
                NonNull::new(done)?.write(0);
                let (connection, request) = Comm::find_request(request)?;

                let moved = move |buffer, size| {
                    report(fetch(&parked.sizes), buffer, size);
                    fetch(&parked.done).write(1);
                };
                let glance = connection.test_usual(request, moved);
                (!matches!(glance, Glance::Unsure)).then_some(())
            }
        },
        || (),
    );
    // SAFETY: see the module.
    usual.unwrap_or_else(|| unsafe {
        test_any(
            fetch(&parked.request),
            fetch(&parked.done),
            fetch(&parked.sizes),
        )
    })
}

#[inline(never)]
unsafe extern "C" fn test_any(request: Opaque, done: *mut c_int, sizes: *mut c_int) -> Status {
    guard(|| {
        // SAFETY: see the module.
        let (done, (connection, request)) =
            unsafe { (output(done, 0)?, Comm::get_request(request)?) };
        // SAFETY: see the module.
        let moved = move |buffer, size| unsafe { report(sizes, buffer, size) };
        if connection.test_any(request, moved)? {
            *done = 1;
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::handles::opaque;

    #[derive(Clone, Copy)]
    #[repr(transparent)]
    struct Panicking(usize);

    impl Size for Panicking {
        fn bytes(self) -> Result<usize> {
            Ok(self.0)
        }

        fn widened(self) -> usize {
            panic!("on purpose")
        }
    }

    #[test]
    fn a_usual_call_that_panics_leaves_a_null_request() {
        let (mut null, mut size, mut tag) = (null_mut(), Panicking(0), 0);
        let [mut sent, mut received] = [opaque(1); 2];
        // SAFETY: each pointer is null or a local's.
        let statuses = unsafe {
            let (comm, list) = (null, &raw mut null);
            [
                send::<0, _>(comm, null, size, tag, null, &mut sent),
                receive::<0, _>(comm, 1, list, &mut size, &mut tag, list, &mut received),
            ]
        };
        assert_eq!(statuses, [Status::INTERNAL_ERROR; 2]);
        assert_eq!([sent, received], [null_mut(); 2]);
    }
}
