//! Hosts that stop calling while a half is holding something back for their next call.

use std::collections::VecDeque;

use braid_tests_mpi::{Ground::Tcp, *};
use rstest::rstest;

const DEPTH: usize = 8;

/// Starts `count` messages, finishing the oldest whenever `DEPTH` are open. Returns the last of them.
fn stream(link: &MpiLink, region: &braid_host::Region, count: usize, size: usize) -> Vec<Transfer> {
    let mut open = VecDeque::new();
    for number in 0..count {
        if open.len() == DEPTH {
            link.finish(open.pop_front().unwrap());
        }
        let start = number % DEPTH * size;
        open.push_back(link.start(region, start..start + size));
    }
    open.into()
}

#[rstest]
fn the_end_of_a_stream_leaves_while_the_sender_is_elsewhere(#[values(64, 3000)] size: usize) {
    on_ranks(2, Tcp, Env::default(), |rank| {
        let link = rank.link();
        let region = link.register(DEPTH * size);
        for count in [DEPTH + 1, DEPTH + 5, 1003] {
            let open = stream(&link, &region, count, size);
            if link.sends() {
                rank.barrier();
            }
            link.finish_all(open);
            if !link.sends() {
                rank.barrier();
            }
        }
    });
}

/// Not even the sender's monitor runs, so only what has reached its kernel can arrive.
#[test]
fn a_send_that_is_done_needs_nothing_more_of_its_process() {
    if std::env::var_os("BRAID_TEST_HOSTFILE").is_some() {
        return braid_skip::inapplicable("one rank signals the other");
    }
    on_ranks(2, Tcp, Env::default(), |rank| {
        let link = rank.link();
        let region = link.register(DEPTH * 64);
        let sender = rank.share(SENDER, std::process::id());
        let signal = |signal| {
            // SAFETY: no memory is involved.
            assert_eq!(unsafe { libc::kill(sender as libc::pid_t, signal) }, 0);
        };
        // A tick may happen to write what is gathered, most of all just after set-up.
        for _ in 0..10 {
            rank.barrier();
            if !link.sends() {
                until("the sender to stop", || {
                    let status = std::fs::read_to_string(format!("/proc/{sender}/status")).unwrap();
                    status.contains("State:\tT")
                });
            }
            let mut done = stream(&link, &region, DEPTH + 4, 64);
            let open = done.split_off(DEPTH - 1);
            link.finish_all(done);
            signal([libc::SIGCONT, libc::SIGSTOP][usize::from(link.sends())]);
            link.finish_all(open);
        }
    });
}

#[rstest]
fn a_receiver_with_open_receives_acknowledges_those_that_are_done(
    #[values(false, true)] exits: bool,
) {
    const SIZE: usize = 20 * KIB;
    on_ranks(2, Tcp, Env::default(), |rank| {
        let link = rank.link();
        let region = link.register(DEPTH * SIZE);
        let receives = (!link.sends()).then(|| link.start_batch(&region, 0, DEPTH, SIZE));
        rank.barrier();
        if exits {
            rank.leave_mpi();
        }
        let mut transfers = receives.unwrap_or_else(|| {
            // So that the receiver's host reads them, and not its monitor.
            crate::conformance::linger();
            link.start_batch(&region, 0, 2, SIZE)
        });
        link.finish_all(transfers.drain(..2));
        if exits {
            rank.exit_through_handlers();
        }
        rank.barrier();
        rank.take_warnings();
    });
}
