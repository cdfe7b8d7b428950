use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use braid::group::{Group, Reduction};
use braid_tests_mpi::{Env, Ground, on_ranks};

use super::{LONG, done, join};

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static COUNTING: Counting = Counting;

// SAFETY: it hands every call to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    /// Unlike the provided one, it leaves fresh pages untouched.
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}

/// Queues may still grow now and then, so one clean stretch is enough.
#[test]
fn small_collectives_allocate_nothing_once_warm() {
    on_ranks(3, Ground::Tcp, Env::default(), |rank| {
        let mut job = join(rank);
        let stretch = |_| {
            let before = ALLOCATIONS.get();
            for _ in 0..20 {
                done(job.barrier(Group::ALL, None));
                done(job.allreduce(Group::ALL, Reduction::Sum, &mut [1.0; 16], LONG));
            }
            ALLOCATIONS.get() - before
        };
        let counts: Vec<_> = (0..10).map(stretch).collect();
        assert!(counts.contains(&0), "{counts:?}");
    });
}
