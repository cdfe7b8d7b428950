//! The measurements notice a plugin that delivers the wrong thing.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::Duration;

use braid_cli::measure::{Amount, ConnectionPair, Role, Work};
use braid_host::abi::{Status, v8};
use braid_host::{Inspect, Plugin, Table};
use braid_plugin::ncclNetPlugin_v8 as BRAID;

const PATIENCE: Duration = Duration::from_secs(60);
const SIZE: usize = 1001;
const WINDOW: usize = 8;
const WARM_UP: u32 = 2;
const DAMAGED: u32 = 11;

/// Given a message, returns what is sent in its place.
type Fault = fn(&'static mut [u8]) -> &'static mut [u8];

static FAULT: Mutex<Fault> = Mutex::new(|message| message);
static SENT: AtomicU32 = AtomicU32::new(0);

unsafe extern "C" fn faulty_isend(
    comm: *mut c_void,
    data: *mut c_void,
    size: c_int,
    tag: c_int,
    mhandle: *mut c_void,
    request: *mut *mut c_void,
) -> Status {
    // SAFETY: the arguments are those of a valid isend, and nothing else uses the message yet.
    unsafe {
        let mut message = std::slice::from_raw_parts_mut(data.cast(), size as usize);
        // End marks and the follower's signal are shorter.
        let is_payload = size as usize == SIZE;
        if is_payload && SENT.load(Ordering::Relaxed) == WARM_UP + DAMAGED {
            message = FAULT.lock().unwrap()(message);
        }
        let (data, len) = (message.as_mut_ptr().cast(), message.len() as c_int);
        let status = (BRAID.isend)(comm, data, len, tag, mhandle, request);
        SENT.fetch_add(
            u32::from(is_payload && !(*request).is_null()),
            Ordering::Relaxed,
        );
        status
    }
}

/// What the receiver of a checked flood says.
fn verdict(plugin: Plugin, fault: Fault) -> Result<u64, String> {
    *FAULT.lock().unwrap() = fault;
    SENT.store(0, Ordering::Relaxed);
    let (out, incoming) = plugin.pair(0, PATIENCE).unwrap();
    let (back, returning) = plugin.pair(0, PATIENCE).unwrap();
    let work = Work {
        size: SIZE,
        in_flight: WINDOW,
        warm_up: Amount::Messages(WARM_UP.into()),
        amount: Amount::Messages(20),
        check: true,
    };
    let (report, reports) = mpsc::channel();
    let leader =
        thread::spawn(move || drop(ConnectionPair::new(Role::Leader, out, returning).flood(&work)));
    thread::spawn(move || {
        report.send(ConnectionPair::new(Role::Follower, back, incoming).flood(&work))
    });
    let outcome = reports.recv_timeout(PATIENCE).unwrap();
    let ended = || Ok(leader.is_finished().then_some(()));
    braid_host::retry("the sender", PATIENCE, ended).unwrap();
    outcome
        .map(|flood| flood.messages)
        .map_err(|error| format!("{error:#}"))
}

#[test]
fn wrong_short_empty_and_repeated_messages_are_caught() {
    // SAFETY: this is the only test in its process, and the table keeps the contract.
    let plugin = unsafe {
        std::env::set_var("NCCL_SOCKET_IFNAME", "lo");
        std::env::set_var("NCCL_BRAID_TRANSPORT", "tcp");
        let table = Box::leak(Box::new(v8::Table {
            isend: faulty_isend,
            ..BRAID
        }));
        Plugin::new(Table::V8(table), Inspect::default()).unwrap()
    };
    assert_eq!(verdict(plugin, |message| message), Ok(20));

    let faults: [(Fault, &str); 4] = [
        (
            |message| {
                message[SIZE - 1] = 0;
                message
            },
            "message 11 arrived damaged: byte 1000 is 0x00",
        ),
        (
            // SAFETY: the slot before this one is in the same region, and holds message 10.
            |message| unsafe {
                let previous = message.as_mut_ptr().sub(SIZE.next_multiple_of(128));
                std::slice::from_raw_parts_mut(previous, SIZE)
            },
            "message 11 arrived damaged: byte 0",
        ),
        (
            |message| &mut message[..SIZE - 1],
            "message 11 arrived with 1000 bytes instead of 1001",
        ),
        (|message| &mut message[..0], "message 11 arrived short"),
    ];
    for (fault, words) in faults {
        let error = verdict(plugin, fault).unwrap_err();
        assert!(error.starts_with(words), "{error}");
    }
}
