//! What any host may rely on, whatever the transport, lane count and policy.

/// Makes a case of `fn name(rank, lanes)` for each transport, lane count and listed policy, and for
/// the defaults, under which it starts with one lane.
macro_rules! cases {
    (every policy: $($name:ident),+) => {
        cases!([Adaptive, Cast, CastSplit, Even, EvenSplit]: $($name),+);
    };
    ($policies:tt: $($name:ident),+) => {
        $(cases!(@one $policies $name);)+
    };
    (@one [$($policy:ident),+] $name:ident) => {
        mod $name {
            use braid_tests_mpi::{Env, Ground, Ground::*, Policy, Policy::*, on_ranks};

            #[rstest::rstest]
            fn on(
                #[values(Verbs, Tcp)] ground: Ground,
                #[values(1, 2, 4, 128)] lanes: usize,
                #[values($($policy),+)] policy: Policy,
            ) {
                let env = Env::default().lanes(lanes).policy(policy);
                on_ranks(2, ground, env, |rank| super::$name(rank, lanes));
            }

            #[rstest::rstest]
            fn on_demand(#[values(Verbs, Tcp)] ground: Ground) {
                on_ranks(2, ground, Env::default(), |rank| super::$name(rank, 1));
            }
        }
    };
}

mod arguments;
pub mod closing;
pub mod connections;
mod groups;
pub mod memory;
pub mod requests;
pub mod sizes;
pub mod tables;

use std::thread;
use std::time::Duration;

use braid_host::{Code, Request};
use braid_tests_mpi::{MpiLink, until_some};

/// Long enough for the monitor thread to visit an idle connection.
pub fn linger() {
    thread::sleep(Duration::from_millis(250));
}

/// The error that the request must end in.
#[track_caller]
pub fn failure(link: &MpiLink, request: &mut Request) -> Code {
    let error = until_some("an error", || match link.test(request) {
        Ok(done) => {
            assert!(!done, "the request succeeded");
            None
        }
        Err(error) => Some(error),
    });
    error.code().expect("a result code")
}
