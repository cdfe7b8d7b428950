//! What the plugin leaves in its host's process: after reloads, many connections, and forks.

use std::fs;
use std::process::Command;

use braid_host::abi::{v8, v12};
use braid_host::{Code, Comm, Inspect, Plugin, Table};
use braid_tests_mpi::nccl::Communicator;
use braid_tests_mpi::{Ground::*, *};
use libloading::Library;
use rstest::rstest;

use super::*;
use crate::conformance::connections::loop_back;
use crate::conformance::failure;

/// Descriptors, threads, and on a soft fabric queue pairs, completion queues and regions.
fn resources(rank: &Rank) -> [usize; 5] {
    let live = if rank.ground.is_tcp() {
        Default::default()
    } else {
        rank.fabric().counters()
    };
    [
        descriptors(),
        threads().len(),
        live.live_qps,
        live.live_cqs,
        live.live_mrs,
    ]
}

#[track_caller]
fn expect_return(rank: &Rank, first: [usize; 5]) {
    let returned = || {
        resources(rank)
            .iter()
            .zip(first)
            .all(|(&now, first)| now <= first)
    };
    // One look decides: the telemetry thread opens its files again for its last snapshot.
    let outcome = braid_host::retry("", PATIENCE / 2, || Ok(returned().then_some(())));
    assert!(
        outcome.is_ok(),
        "{:?}, from {first:?}: {:?}",
        resources(rank),
        threads()
    );
}

#[rstest]
fn reloading_works_every_time_and_leaks_nothing(#[values(SoftInfiniBand, Tcp)] ground: Ground) {
    on_ranks(1, ground, Env::default(), |rank| {
        // SAFETY: the symbols are tables, and are not used after the library is closed.
        let cycle = |old: bool| unsafe {
            let library = Library::new(library()).unwrap();
            let table = match old {
                true => Table::V8(*library.get::<&v8::Table>("ncclNetPlugin_v8").unwrap()),
                false => Table::V12(*library.get::<&v12::Table>("ncclNetPlugin_v12").unwrap()),
            };
            loop_back(Plugin::new(table, Inspect::default()).unwrap());
            library.close().unwrap();
        };
        cycle(true);
        let first = resources(rank);
        (0..10).for_each(|round| cycle(round % 2 == 0));
        expect_return(rank, first);
    });
}

fn allow_descriptors(count: u64) {
    let limit = libc::rlimit {
        rlim_cur: count,
        rlim_max: count,
    };
    // SAFETY: the pointer is to a live `rlimit`.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
}

/// A host cannot cancel a `connect`. It only stops calling, and the listener is closed.
#[rstest]
fn a_thousand_cycles_fit_in_256_descriptors(#[values(SoftInfiniBand, Tcp)] ground: Ground) {
    on_ranks(1, ground, Env::default(), |rank| {
        let host = Communicator::new(12, None);
        let (plugin, first) = (host.plugin, resources(rank));
        allow_descriptors(256);
        for cycle in 0..1000 {
            if cycle % 2 == 0 {
                let (sender, receiver) = plugin.pair(0, PATIENCE).unwrap();
                let links = [MpiLink::from(sender), MpiLink::from(receiver)];
                drop(links.each_ref().map(|link| link.register(4096)));
                continue;
            }
            let (listener, mut handle) = plugin.listen(0).unwrap();
            let (mut sender, mut receiver) = (None, None);
            for step in 0..cycle / 2 % 6 {
                if step % 2 == 0 {
                    sender = sender.or_else(|| plugin.connect(0, &mut handle).unwrap());
                } else {
                    receiver = receiver.or_else(|| listener.accept().unwrap());
                }
            }
        }
        host.finalize();
        expect_return(rank, first);
        rank.take_warnings();
    });
}

/// As when a communicator is aborted while its peer is slow to accept.
#[test]
fn finalize_ends_the_attempts_that_its_communicator_abandoned() {
    on_ranks(1, SoftInfiniBand, Env::default(), |rank| {
        let (listener, handle) = rank.plugin().listen(0).unwrap();
        let first = resources(rank);
        let aborted = Communicator::new(12, None);
        for _ in 0..20 {
            assert!(
                aborted
                    .plugin
                    .connect(0, &mut handle.clone())
                    .unwrap()
                    .is_none()
            );
        }
        aborted.finalize();
        until("the attempts to end", || {
            let _ = listener.accept();
            descriptors() <= first[0]
        });
        rank.take_warnings();
    });
}

#[rstest]
fn forked_workers_are_unharmed_and_hold_nothing_open(
    #[values(SoftInfiniBand, Tcp)] ground: Ground,
) {
    on_ranks(2, ground, Env::default(), |rank| {
        let inherited = || {
            let listing = Command::new("ls").arg("/proc/self/fd").output().unwrap();
            String::from_utf8(listing.stdout).unwrap().lines().count()
        };
        let before = inherited();
        for closer in [SENDER, RECEIVER] {
            let link = rank.link();
            let region = link.register(MIB);
            assert_eq!(inherited(), before, "descriptors survive exec");
            let child = Forked::start(|| region.buffer().check_set(.., BLANK).is_ok());
            link.batch(&region, 0, 4, 256 * KIB);
            rank.barrier();
            if rank.index == closer {
                region.deregister().unwrap();
                link.close();
            } else {
                expect_the_peer_gone(&link, &region);
            }
            rank.barrier();
            child.expect_success();
            rank.take_warnings();
        }
    });
}

/// The monitor and the traffic take the connection's locks, so some forks find them held.
#[rstest]
fn a_forked_child_is_refused_its_parents_connection(#[values(SoftInfiniBand, Tcp)] ground: Ground) {
    on_ranks(2, ground, Env::default(), |rank| {
        let link = rank.link();
        let region = link.register(MIB);
        for _ in 0..20 {
            let mut transfer = link.start(&region, 0..MIB);
            let is_refused = |error: braid_host::Error| error.code() == Some(Code::InvalidUsage);
            let child = Forked::start(|| {
                link.test(&mut transfer.request).is_err_and(is_refused)
                    && Comm::register(&link, region.buffer()).is_err_and(is_refused)
            });
            link.finish(transfer);
            child.expect_success();
        }
        rank.barrier();
    });
}

fn expect_the_peer_gone(link: &MpiLink, region: &braid_host::Region) {
    let post = || match link.sender() {
        Some(sender) => sender.isend(region.span(..), 0),
        None => link.receiver().unwrap().irecv(region.span(..), 0),
    };
    let code = match until_some("a request or an error", || post().transpose()) {
        Ok(mut request) => failure(link, &mut request),
        Err(error) => error.code().unwrap(),
    };
    assert_eq!(code, Code::Remote);
}

#[rstest]
fn a_worker_that_outlives_its_parent_does_not_hide_its_death(
    #[values(SoftInfiniBand, Tcp)] ground: Ground,
) {
    on_ranks(2, ground, Env::default(), |rank| {
        let link = rank.link();
        let region = link.register(MIB);
        link.one(&region, MIB);
        let receiver = format!("/proc/{}", rank.share(RECEIVER, std::process::id()));
        rank.leave_mpi();
        if link.sends() {
            let _child = Forked::start(|| {
                // SAFETY: it takes no pointer. In a session of its own, mpirun leaves it alone.
                unsafe { libc::setsid() };
                while fs::exists(&receiver).unwrap_or(false) {
                    std::thread::sleep(std::time::Duration::from_millis(10));
                }
                true
            });
            rank.exit();
        }
        expect_the_peer_gone(&link, &region);
        rank.take_warnings();
    });
}
