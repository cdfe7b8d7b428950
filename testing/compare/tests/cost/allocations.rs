//! A host's calls on a healthy connection allocate nothing.
//!
//! The plugin is linked in, so that it uses this program's allocator. The soft fabric has its own.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use braid_host::{
    Buffer, Inspect, MAX_GROUP, Pattern, Plugin, RecvComm, Region, Request, SendComm, Table, retry,
};
use braid_soft_fabric::Fabric;
use rstest::rstest;

use crate::built;

/// Set in the process that runs a case: settings are read once, and libraries found at the start.
const MARKER: &str = "BRAID_COST_CASE";

const PATIENCE: Duration = Duration::from_secs(60);

/// Longer than the period of any timer, so that each kind of tick falls within it.
const STRETCH: Duration = Duration::from_millis(1200);

/// A stalled machine can get a lane replaced, which does allocate. The data path would do so in all.
const ATTEMPTS: usize = 8;

const LARGEST: usize = 256 << 10;
const IN_FLIGHT: usize = 4;

/// The size of each message, and the messages for each receive.
const SHAPES: [(usize, usize); 7] = [
    (0, 1),
    (64, 1),
    (4096, 1),
    (40_000, 1),
    (LARGEST, 1),
    (64, MAX_GROUP),
    (LARGEST / MAX_GROUP, MAX_GROUP),
];

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does the work. Zeroing and growing come through `alloc`.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(memory, layout) }
    }
}

/// How many allocations this thread makes during `work`.
fn allocations(work: impl FnOnce()) -> u64 {
    let before = ALLOCATIONS.get();
    work();
    ALLOCATIONS.get() - before
}

struct BothHalves {
    source: Region,
    target: Region,
    sender: SendComm,
    receiver: RecvComm,
    sends: Vec<Request>,
    receives: Vec<Request>,
}

impl BothHalves {
    fn new(plugin: &Plugin) -> Self {
        let (sender, receiver) = plugin.pair(0, PATIENCE).unwrap();
        let buffer = || Buffer::new(IN_FLIGHT * LARGEST);
        Self {
            source: sender.register(&buffer()).unwrap(),
            target: receiver.register(&buffer()).unwrap(),
            sender,
            receiver,
            sends: Vec::with_capacity(IN_FLIGHT * MAX_GROUP),
            receives: Vec::with_capacity(IN_FLIGHT),
        }
    }

    /// A window of messages. If `early`, the first is offered before there is a receive.
    fn burst(&mut self, size: usize, group: usize, early: bool) -> braid_host::Result<()> {
        let place = |message: usize| message * size..(message + 1) * size;
        let mut may_receive = !early;
        retry("a burst", PATIENCE, || {
            if std::mem::replace(&mut may_receive, true) && self.receives.len() < IN_FLIGHT {
                let first = self.receives.len() * group;
                let buffers: [_; MAX_GROUP] = std::array::from_fn(|tag| {
                    (self.target.span(place(first + tag % group)), tag as i32)
                });
                let request = self.receiver.irecv_group(&buffers[..group])?;
                self.receives.extend(request);
            }
            let next = self.sends.len();
            if next < IN_FLIGHT * group {
                let span = self.source.span(place(next));
                let request = self.sender.isend(span, (next % group) as i32)?;
                self.sends.extend(request);
            }
            let mut finished = 0;
            for request in &mut self.sends {
                finished += usize::from(self.sender.test(request)?);
            }
            for request in &mut self.receives {
                finished += usize::from(self.receiver.test(request)?);
            }
            Ok((finished == IN_FLIGHT * (group + 1)).then_some(()))
        })?;
        self.receiver.iflush(&[self.target.span(place(0))])?;
        self.sends.clear();
        self.receives.clear();
        Ok(())
    }

    fn stream(&mut self, time: Duration) {
        let start = Instant::now();
        while start.elapsed() < time {
            for early in [false, true] {
                for (size, group) in SHAPES {
                    self.burst(size, group, early).unwrap();
                }
            }
        }
    }
}

fn run_case() {
    let table = Table::V12(&braid_plugin::ncclNetPlugin_v12);
    // SAFETY: the table is braid's.
    let plugin = unsafe { Plugin::new(table, Inspect::default()) }.unwrap();
    let seen = allocations(|| drop(plugin.listen(0).unwrap()));
    assert!(seen > 0, "the plugin's allocations are not being counted");

    let mut halves = BothHalves::new(&plugin);
    halves.stream(STRETCH / 8);
    halves.source.buffer().fill(.., Pattern(1));
    let mut counts = Vec::new();
    while counts.last() != Some(&0) {
        assert!(
            counts.len() < ATTEMPTS,
            "allocations in each stretch: {counts:?}"
        );
        counts.push(allocations(|| halves.stream(STRETCH)));
    }
    halves.target.buffer().check(.., Pattern(1)).unwrap();
}

#[rstest]
fn the_data_path_allocates_nothing(
    #[values(("verbs", "0"), ("tcp", "0"), ("tcp", "2"))] ground: (&str, &str),
    #[values("adaptive", "cast", "even")] policy: &str,
) {
    if std::env::var_os(MARKER).is_some() {
        return run_case();
    }
    let (transport, workers) = ground;
    let fabric = Fabric::create(&"1000,1000,1000,1000".parse().unwrap()).unwrap();
    let mut case = Command::new(std::env::current_exe().unwrap());
    case.args(["--exact", thread::current().name().unwrap()]);
    for (name, _) in std::env::vars_os() {
        if matches!(name.as_encoded_bytes(), [b'N' | b'R', b'C', b'C', b'L', ..]) {
            case.env_remove(name);
        }
    }
    let output = case
        .envs(fabric.env(built("soft-fabric")))
        .envs([
            (MARKER, "1"),
            ("NCCL_SOCKET_IFNAME", "lo"),
            ("NCCL_BRAID_TRANSPORT", transport),
            ("NCCL_BRAID_POLICY", policy),
            ("NCCL_BRAID_LANES", "4"),
            ("NCCL_SOCKET_NTHREADS", workers),
            ("NCCL_IB_SPLIT_DATA_ON_QPS", "1"),
        ])
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    // A filter that matches nothing succeeds too.
    assert!(
        output.status.success() && report.contains("1 passed"),
        "{report}{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let used_fabric = fabric.counters().work_requests > 0;
    assert_eq!(used_fabric, transport == "verbs");
}
