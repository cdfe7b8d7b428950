//! Streams, events and launches.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::anyhow;

use super::{Status, give};
use crate::ptx::Launch;
use crate::streams::{self, Mark, Stream, Task};
use crate::{attach, die, lock};

type Event = usize;

/// An event that was never recorded counts as passed.
static EVENTS: Mutex<BTreeMap<Event, Mark>> = Mutex::new(BTreeMap::new());

/// NCCL's grids have one dimension.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Dimensions {
    x: c_uint,
    _y: c_uint,
    _z: c_uint,
}

/// The start of `cudaLaunchConfig_t`, and of `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig {
    grid: Dimensions,
    block: Dimensions,
    _shared_bytes: c_uint,
    stream: Stream,
}

/// The form of `cuLaunchKernelEx`'s `extra` list that NCCL uses.
#[repr(C)]
pub struct PackedArguments<'a> {
    _bytes_key: usize,
    bytes: *const u8,
    _size_key: usize,
    size: &'a usize,
}

pub extern "C" fn new_handle(out: &mut usize) -> Status {
    // Lower numbers name the default streams.
    static NEXT: AtomicUsize = AtomicUsize::new(3);
    give(out, NEXT.fetch_add(1, Ordering::Relaxed))
}

fn readiness(mark: Option<Mark>) -> Status {
    match mark.is_none_or(Mark::is_passed) {
        true => Status::Success,
        false => Status::NotReady,
    }
}

pub extern "C" fn query_stream(stream: Stream) -> Status {
    readiness(Some(stream.mark()))
}

pub extern "C" fn await_stream(stream: Stream) -> Status {
    stream.mark().wait();
    Status::Success
}

pub extern "C" fn await_device() -> Status {
    streams::wait_for_all();
    Status::Success
}

/// There are no graphs.
pub extern "C" fn capture_status(_: Stream, out: &mut c_int) -> Status {
    give(out, 0)
}

pub extern "C" fn stream_id(stream: Stream, out: &mut usize) -> Status {
    give(out, stream.0)
}

fn recorded(event: Event) -> Option<Mark> {
    lock(&EVENTS).get(&event).copied()
}

pub extern "C" fn record_event(event: Event, stream: Stream) -> Status {
    lock(&EVENTS).insert(event, stream.mark());
    Status::Success
}

pub extern "C" fn query_event(event: Event) -> Status {
    readiness(recorded(event))
}

pub extern "C" fn await_event(event: Event) -> Status {
    if let Some(mark) = recorded(event) {
        mark.wait();
    }
    Status::Success
}

pub extern "C" fn follow_event(stream: Stream, event: Event) -> Status {
    if let Some(mark) = recorded(event).filter(|mark| !mark.is_passed()) {
        stream.push(Task::Await(mark));
    }
    Status::Success
}

pub extern "C" fn destroy_event(event: Event) -> Status {
    lock(&EVENTS).remove(&event);
    Status::Success
}

pub extern "C" fn call_host(stream: Stream, function: extern "C" fn(usize), data: usize) -> Status {
    stream.push(Task::Call(Box::new(move || function(data))));
    Status::Success
}

/// Not CUDA's: a program calls it when a kernel seems stuck.
pub extern "C" fn describe_kernels() -> Status {
    let mut stream = Stream(0);
    new_handle(&mut stream.0);
    stream.push(Task::Describe);
    await_stream(stream)
}

pub unsafe extern "C" fn launch(
    function: usize,
    grid: Dimensions,
    block: Dimensions,
    arguments: *const *const u8,
    _shared_bytes: usize,
    stream: Stream,
) -> Status {
    let config = LaunchConfig {
        grid,
        block,
        _shared_bytes: 0,
        stream,
    };
    // SAFETY: the caller's arguments.
    unsafe { launch_by_config(&config, function, arguments) }
}

pub unsafe extern "C" fn launch_by_config(
    config: &LaunchConfig,
    function: usize,
    arguments: *const *const u8,
) -> Status {
    // SAFETY: the caller's arguments.
    unsafe { launch_by_driver(config, function, arguments, None) }
}

pub unsafe extern "C" fn launch_by_driver(
    config: &LaunchConfig,
    function: usize,
    arguments: *const *const u8,
    packed: Option<&PackedArguments>,
) -> Status {
    let kernel = attach::kernel_at(function).and_then(|name| attach::library().kernel(name));
    let kernel = kernel.unwrap_or_else(|| die(anyhow!("there is no kernel at {function:#x}")));
    let mut bytes = vec![0; kernel.parameter_bytes()];
    // SAFETY: the caller passes a pointer for each parameter, or else the parameters packed.
    unsafe {
        if let Some(packed) = packed {
            let packed = std::slice::from_raw_parts(packed.bytes, *packed.size);
            bytes[..packed.len()].copy_from_slice(packed);
        } else {
            for (index, (_, place)) in kernel.parameters.iter().enumerate() {
                let argument = std::slice::from_raw_parts(*arguments.add(index), place.len());
                bytes[place.clone()].copy_from_slice(argument);
            }
        }
    }
    config.stream.push(Task::Kernel(Launch {
        kernel: &kernel.name,
        blocks: config.grid.x,
        threads: config.block.x,
        arguments: bytes,
    }));
    Status::Success
}
