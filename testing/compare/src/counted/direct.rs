//! Receive, send, test, test, with as little of a host as there can be: straight through the
//! table's pointers, checking only each status.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use anyhow::{Result, ensure};
use braid_host::abi::Status;
use braid_host::{Buffer, Comm, Pattern, Plugin, Region, Table};

use super::connection::{ROUND_TRIP_NANOS, SMALL_MESSAGES, connect};
use super::tally::Tally;
use super::{callgrind, clock};

type Test = unsafe extern "C" fn(*mut c_void, *mut c_int, *mut c_int) -> Status;

/// The comm, the data and the memory handle.
fn raw(comm: &Comm, region: &Region) -> [*mut c_void; 3] {
    [comm.raw(), region.buffer().as_ptr().cast(), region.raw()]
}

pub(super) fn count(plugin: &Plugin, size: usize) -> Result<Tally> {
    let (sender, receiver) = connect(plugin)?;
    let source = sender.register(&Buffer::new(size))?;
    let target = receiver.register(&Buffer::new(size))?;
    let [from, data, key] = raw(&sender, &source);
    let [to, mut buffer, mut buffer_key] = raw(&receiver, &target);
    let (mut short_size, mut long_size) = (c_int::try_from(size)?, size);
    let (mut tag, mut profiler) = (0, null_mut());
    // SAFETY: the comms are open, the buffers are registered, and each array has one entry.
    let mut run = || unsafe {
        let (buffer, buffer_key) = (&raw mut buffer, &raw mut buffer_key);
        let (tag, profiler) = (&raw mut tag, &raw mut profiler);
        match plugin.table() {
            Table::V8(table) => {
                let (size, sizes) = (short_size, &raw mut short_size);
                repeat(
                    |out| (table.irecv)(to, 1, buffer, sizes, tag, buffer_key, out),
                    |out| (table.isend)(from, data, size, 0, key, out),
                    table.test,
                )
            }
            Table::V12(table) => {
                let sizes = &raw mut long_size;
                repeat(
                    |out| (table.irecv)(to, 1, buffer, sizes, tag, buffer_key, profiler, out),
                    |out| (table.isend)(from, data, size, 0, key, null_mut(), out),
                    table.test,
                )
            }
        }
    };
    run()?;
    source.buffer().fill(.., Pattern(1));
    callgrind::section(run)?;
    target.buffer().check(.., Pattern(1))?;
    Ok(Tally {
        operations: SMALL_MESSAGES,
        ..Tally::default()
    })
}

/// # Safety
/// `test` must take the requests that `receive` and `send` make.
#[inline(never)]
unsafe fn repeat(
    receive: impl Fn(*mut *mut c_void) -> Status,
    send: impl Fn(*mut *mut c_void) -> Status,
    test: Test,
) -> Result<()> {
    let (mut receiving, mut sending) = (null_mut(), null_mut());
    let (mut done, mut size) = (0, 0);
    let mut finish = |request| loop {
        // SAFETY: the request is unfinished, and has one buffer.
        let status = unsafe { test(request, &mut done, &mut size) };
        if status != Status::SUCCESS || done != 0 {
            return status == Status::SUCCESS;
        }
    };
    for _ in 0..SMALL_MESSAGES {
        ensure!(post(&receive, &mut receiving), "irecv failed");
        ensure!(post(&send, &mut sending), "isend failed");
        clock::advance(ROUND_TRIP_NANOS);
        ensure!(finish(sending) && finish(receiving), "test failed");
    }
    Ok(())
}

#[inline(always)]
fn post(call: impl Fn(*mut *mut c_void) -> Status, request: &mut *mut c_void) -> bool {
    loop {
        let status = call(request);
        if status != Status::SUCCESS || !request.is_null() {
            return status == Status::SUCCESS;
        }
    }
}
