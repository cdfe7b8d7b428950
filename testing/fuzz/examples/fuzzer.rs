//! All targets in one libFuzzer program, which `ci/fuzz` builds. `BRAID_FUZZ_TARGET` names the one
//! to run; without it, they are listed. Its seeds are written to `BRAID_FUZZ_SEEDS`, if that is set.

#![no_main]
#![cfg_attr(not(feature = "libfuzzer"), allow(dead_code))]

use std::alloc::{GlobalAlloc, Layout, System};
use std::path::Path;
use std::sync::LazyLock;

use braid_fuzz::Target;

/// No input is nearly as long, so only a length that was believed unchecked asks for more.
const LARGEST_ALLOCATION: usize = 64 << 20;

/// libFuzzer's own limit needs a sanitizer, and pages that are never touched escape its count.
struct Bounded;

// SAFETY: it is the system's allocator, except that it may fail.
unsafe impl GlobalAlloc for Bounded {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.size() > LARGEST_ALLOCATION {
            return std::ptr::null_mut();
        }
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Bounded = Bounded;

static CHOSEN: LazyLock<Target> = LazyLock::new(|| {
    let mut all = (braid::fuzzing::TARGETS.into_iter()).chain([braid_cli::fuzzing::FILES]);
    let Ok(name) = std::env::var("BRAID_FUZZ_TARGET") else {
        all.for_each(|target| println!("{}", target.name));
        std::process::exit(0);
    };
    all.find(|target| target.name == name).unwrap_or_else(|| {
        eprintln!("there is no target {name:?}");
        std::process::exit(2)
    })
});

fn write_seeds(target: &Target) {
    if let Some(folder) = std::env::var_os("BRAID_FUZZ_SEEDS") {
        for (index, seed) in (target.seeds)().iter().enumerate() {
            let path = Path::new(&folder).join(format!("seed-{index}"));
            std::fs::write(&path, seed).unwrap_or_else(|cause| panic!("{path:?}: {cause}"));
        }
    }
}

#[cfg(feature = "libfuzzer")]
libfuzzer_sys::fuzz_target!(init: write_seeds(&CHOSEN), |input: &[u8]| {
    (CHOSEN.body)(input);
});
