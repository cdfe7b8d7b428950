//! NCCL's own loader and transports, as hosts and as peers.

use std::cell::Cell;
use std::path::Path;
use std::ptr::null_mut;
use std::sync::{LazyLock, Mutex};

use braid_host::abi::slots::{Config, Opaque, Profiler};
use braid_host::abi::{Logger, Status, v12};
use braid_host::{Inspect, Plugin, Table, log};
use braid_nccl_internals::Nccl;
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::library;

const NCCL: &str = "../build/peers/2.32.3/nvidia/nccl/lib/libnccl.so.2";

static LOADED: LazyLock<Nccl> = LazyLock::new(|| {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(NCCL);
    assert!(
        path.exists(),
        "{} is missing: run ci/install-peers",
        path.display()
    );
    // SAFETY: it is NVIDIA's library.
    unsafe { Nccl::load(&path) }.unwrap()
});

fn address_of(name: &str) -> *mut u8 {
    LOADED.symbol(name).unwrap().address
}

/// What one `init` gives a host: a table in the newest form, and a context.
pub struct Communicator {
    pub plugin: Plugin,
    pub table: &'static v12::Table,
    pub context: Opaque,
}

impl Communicator {
    /// On the plugin under test, whose table of this version NCCL adapts.
    pub fn new(version: u8, traffic_class: Option<u8>) -> Self {
        assert!((6..=12).contains(&version), "there is no table v{version}");
        let loader = format!("getNcclNet_v{version}");
        let loader = address_of(&format!("_Z{}{loader}Pv", loader.len()));
        // SAFETY: the loader takes a `dlopen` handle, which is never closed, and gives a table or
        // null. The inspect functions have the declared types.
        unsafe {
            let loader: unsafe extern "C" fn(Opaque) -> *const v12::Table =
                std::mem::transmute(loader);
            let plugin = Library::open(Some(library()), RTLD_NOW | RTLD_LOCAL).unwrap();
            let inspect = Inspect {
                get_sched_state: Some(*plugin.get("ncclIbCastGetSchedState").unwrap()),
                set_tokens: Some(*plugin.get("ncclIbCastSetTokens").unwrap()),
                set_sched_parms: Some(*plugin.get("ncclIbCastSetSchedParms").unwrap()),
                get_lane_count: Some(*plugin.get("braidGetLaneCount").unwrap()),
                get_lane_stats: Some(*plugin.get("braidGetLaneStats").unwrap()),
            };
            let table = loader(plugin.into_raw());
            assert!(!table.is_null(), "NCCL finds no table v{version}");
            Self::init(table, traffic_class, inspect)
        }
    }

    /// On NCCL's built-in verbs transport.
    pub fn of_net_ib() -> Self {
        // SAFETY: in this release it is a v12 table.
        unsafe { Self::init(address_of("ncclNetIb").cast(), None, Inspect::default()) }
    }

    /// On NCCL's built-in socket transport.
    #[cfg(target_arch = "x86_64")]
    pub fn of_socket() -> Self {
        let table = address_of(braid_nccl_internals::SOCKET_TABLE);
        // SAFETY: NCCL has no thread yet, and in this release the table is a v12 one.
        unsafe {
            LOADED.pretend_to_have_a_gpu().unwrap();
            Self::init(table.cast(), None, Inspect::default())
        }
    }

    /// # Safety
    /// `table` must have its `init`, which may fill in the other slots.
    unsafe fn init(table: *const v12::Table, traffic_class: Option<u8>, inspect: Inspect) -> Self {
        let traffic_class = traffic_class.map_or(-1, i32::from);
        let config = keep(Config { traffic_class });
        let mut context = null_mut();
        // SAFETY: the caller's promise; the table is read whole only after `init`.
        unsafe {
            let status = ((*table).init)(&mut context, 1, config, Some(log::logger()), None);
            assert_eq!(status, Status::SUCCESS, "init");
            CONTEXT.set(context);
            let initialised = keep(v12::Table {
                init: hand_over_context,
                ..*table
            });
            Self {
                plugin: Plugin::new(Table::V12(initialised), inspect).unwrap(),
                table: &*table,
                context,
            }
        }
    }

    pub fn finalize(self) {
        // SAFETY: the context is this table's.
        let status = unsafe { (self.table.finalize)(self.context) };
        assert_eq!(status, Status::SUCCESS, "finalize");
    }
}

/// Leaks `value`, but keeps its address where valgrind's search finds it.
fn keep<T>(value: T) -> &'static mut T {
    static KEPT: Mutex<Vec<usize>> = Mutex::new(Vec::new());
    let kept = Box::leak(Box::new(value));
    KEPT.lock().unwrap().push(std::ptr::from_mut(kept).addr());
    kept
}

thread_local!(static CONTEXT: Cell<Opaque> = const { Cell::new(null_mut()) });

/// Stands in for an `init` that has already run, so that the plugin sees only one.
unsafe extern "C" fn hand_over_context(
    context: *mut Opaque,
    _: u64,
    _: *mut Config,
    _: Option<Logger>,
    _: Option<Profiler>,
) -> Status {
    // SAFETY: `Plugin::new` passes a place for it.
    unsafe { context.write(CONTEXT.get()) };
    Status::SUCCESS
}
