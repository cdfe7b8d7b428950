//! Real NCCL over braid. `make test` runs the quick cases, and `make test-nccl` all of them.

use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use braid_real_nccl::{Ground, Job, Log, Plan};

/// Makes a module of tests for each case, one for each release. A case is a function of the release,
/// and may be given further arguments. By default `quick` ones run on two releases, and `newest` ones on one.
macro_rules! matrix {
    ($($pace:ident $name:ident $(= $case:ident($($argument:expr),*))?;)*) => {$(
        mod $name {
            use super::*;

            fn case(release: &str) -> anyhow::Result<()> {
                matrix!(@call release, $($case, $($argument),*;)? $name,;)
            }

            matrix!(@test full nccl_2_18 "2.18.3");
            matrix!(@test full nccl_2_19 "2.19.3");
            matrix!(@older $pace nccl_2_21 "2.21.5");
            matrix!(@test full nccl_2_25 "2.25.1");
            matrix!(@test full nccl_2_26 "2.26.2");
            matrix!(@test full nccl_2_27 "2.27.7");
            matrix!(@test full nccl_2_29 "2.29.7");
            matrix!(@test $pace nccl_2_32 "2.32.3");
        }
    )*};
    (@call $release:ident, $case:ident, $($argument:expr),*; $($fallback:tt)*) => {
        $case($release, $($argument),*)
    };
    (@older newest $($rest:tt)*) => { matrix!(@test full $($rest)*); };
    (@older $($rest:tt)*) => { matrix!(@test $($rest)*); };
    (@test newest $($rest:tt)*) => { matrix!(@test quick $($rest)*); };
    (@test quick $($rest:tt)*) => { matrix!(@define $($rest)*); };
    (@test full $($rest:tt)*) => { matrix!(@define #[ignore = "make test-nccl runs it"] $($rest)*); };
    (@define $(#[$mark:meta])? $name:ident $release:literal) => {
        #[test]
        $(#[$mark])?
        fn $name() {
            crate::alone(|| case($release));
        }
    };
}

mod collectives;
mod communicators;
mod faults;
mod machines;
mod memory;
mod shapes;
mod standby;
mod why;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Every rank has a thread that spins, so jobs side by side would only starve each other.
fn alone(case: impl FnOnce() -> Result<()>) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Err(error) = case() {
        panic!("{error:#}");
    }
}

/// Four paths that take no time.
fn verbs() -> Ground {
    Ground::verbs("unlimited,unlimited,unlimited,unlimited").unwrap()
}

fn tcp() -> Ground {
    Ground::Loopback
}

/// Says so if it cannot.
fn can_run(plan: &Plan) -> bool {
    plan.obstacle().map(braid_skip::lacking).is_none()
}

/// Runs a job from its start to its end. `None` if it is skipped.
fn play(plan: &Plan, script: impl FnOnce(&mut Job) -> Result<()>) -> Result<Option<Log>> {
    if !can_run(plan) {
        return Ok(None);
    }
    let mut job = plan.start()?;
    script(&mut job)?;
    job.end().map(Some)
}

fn is_at_least(release: &str, minor: u32) -> bool {
    release.split('.').nth(1).unwrap().parse::<u32>().unwrap() >= minor
}
