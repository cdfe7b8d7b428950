//! The threads that `NCCL_SOCKET_NTHREADS` asks for.

use std::fs;
use std::path::{Path, PathBuf};

use braid_host::{Code, Pattern};
use braid_tests_mpi::{Ground::Tcp, Policy::*, *};
use rstest::rstest;

use crate::conformance::connections::loop_back;
use crate::conformance::{closing, failure, linger, memory, requests, sizes};

fn with_workers(threads: usize, sockets: usize) -> Env {
    let env = Env::default().set("NCCL_SOCKET_NTHREADS", threads);
    env.set("NCCL_NSOCKS_PERTHREAD", sockets)
}

fn workers() -> Vec<PathBuf> {
    let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
    let is_worker = |task: &PathBuf| {
        fs::read_to_string(task.join("comm")).is_ok_and(|name| name.trim() == "braid worker")
    };
    tasks.map(|task| task.path()).filter(is_worker).collect()
}

/// In clock ticks.
fn processor_time(task: &Path) -> u64 {
    let stat = fs::read_to_string(task.join("stat")).unwrap();
    let fields = stat.rsplit_once(')').unwrap().1.split_whitespace();
    let times = fields.skip(11).take(2);
    times.map(|time| time.parse::<u64>().unwrap()).sum()
}

#[rstest]
fn every_size_arrives(
    #[values((1, 2), (3, 2))] shape: (usize, usize),
    #[values(Adaptive, EvenSplit)] policy: Policy,
) {
    let (env, lanes) = (with_workers(shape.0, shape.1), shape.0 * shape.1);
    on_ranks(2, Tcp, env.policy(policy), |rank| {
        sizes::every_size_arrives_between_intact_guards(rank, lanes);
        requests::full_queues_and_long_streams(rank, lanes);
        // More than a worker can be given at once.
        let link = rank.link();
        link.batch(&link.register(16 * MIB), 0, 256, 64 * KIB);
    });
}

#[rstest]
#[case::closing(closing::closing_abandons_requests_in_flight)]
#[case::leaving(closing::data_outlives_a_sender_that_closes)]
#[case::deregistering(memory::deregistering_stops_a_receive_in_flight)]
fn endings_are_as_without_them(#[case] case: fn(&Rank, usize)) {
    on_ranks(2, Tcp, with_workers(2, 2), |rank| case(rank, 4));
}

#[rstest]
fn there_are_none_unless_asked_for_or_needed(#[values(None, Some(0))] threads: Option<usize>) {
    let env = threads.map_or(Env::default(), |threads| with_workers(threads, 4));
    on_ranks(2, Tcp, env.lanes(4), |rank| {
        let link = rank.link();
        link.one(&link.register(MIB), MIB);
        assert_eq!(workers().len(), 0);
    });
}

#[test]
fn halves_share_them_rather_than_outnumber_the_cores() {
    on_ranks(2, Tcp, with_workers(1, 2), |rank| {
        let cores = std::thread::available_parallelism().unwrap().get();
        let links = Vec::from_iter((0..cores + 2).map(|_| rank.link()));
        links
            .iter()
            .for_each(|link| link.one(&link.register(MIB), MIB));
        assert_eq!(workers().len(), cores);
    });
}

#[test]
fn they_do_the_copying_then_sleep_and_end_with_their_connection() {
    on_ranks(2, Tcp, with_workers(3, 2).policy(EvenSplit), |rank| {
        let link = rank.link();
        let region = link.register(8 * MIB);
        let times = || Vec::from_iter(workers().iter().map(|task| processor_time(task)));
        until("every worker to have worked", || {
            link.one(&region, 8 * MIB);
            let have_worked = times().iter().filter(|&&time| time > 0).count() == 3;
            rank.share(SENDER, have_worked) & rank.share(RECEIVER, have_worked)
        });
        until("the workers to sleep", || {
            let before = times();
            linger();
            times() == before
        });
        assert_eq!(workers().len(), 3);
        rank.barrier();
        region.deregister().unwrap();
        link.close();
        until("the workers to end", || workers().is_empty());
    });
}

/// A child has its parent's connections, but none of the threads that serve them.
#[test]
fn a_forked_child_has_its_own_and_leaves_its_parents_alone() {
    on_ranks(2, Tcp, with_workers(2, 2).policy(EvenSplit), |rank| {
        let (plugin, mut link) = (rank.plugin(), Some(rank.link()));
        let exercise = |link: &MpiLink| link.batch(&link.register(8 * MIB), 0, 8, MIB);
        link.iter().for_each(exercise);
        rank.barrier();
        let child = Forked::start(|| {
            link.take().unwrap().close();
            let _own = plugin.pair(0, PATIENCE).unwrap();
            until("workers of its own", || workers().len() >= 2);
            loop_back(plugin);
            true
        });
        child.expect_success();

        let link = link.unwrap();
        exercise(&link);
        assert_eq!(
            (workers().len(), link.total(|lane| lane.fences.into())),
            (2, 0)
        );
        rank.barrier();
    });
}

#[rstest]
fn lanes_fail_over_under_them(#[values(Adaptive, EvenSplit)] policy: Policy) {
    on_ranks(2, Tcp, with_workers(2, 2).policy(policy), |rank| {
        let link = rank.link();
        let region = link.register(16 * MIB);
        let mut round = 0;
        until("eight fences", || {
            round += 1;
            let mut transfers = link.start_batch(&region, 0, 8, 2 * MIB).into_iter();
            link.finish(transfers.next().unwrap());
            let lanes = link.lane_stats().unwrap();
            if round % 2 == rank.index {
                // It may still be down from an earlier round.
                let _ = link.kill_lane((round / 2 % 4) as i32);
            }
            link.finish_all(transfers);
            rank.share(
                SENDER,
                lanes.iter().map(|lane| lane.fences).sum::<u32>() >= 8,
            )
        });
        assert_eq!(workers().len(), 2);
        rank.take_warnings();
    });
}

/// The message is far longer than the sockets' buffers, and the other rank is elsewhere. Its monitor
/// goes on, so a worker is in the middle of the message when its memory is deregistered.
#[rstest]
fn deregistering_takes_the_memory_from_them(#[values(SENDER, RECEIVER)] aborting: usize) {
    const SIZE: usize = 64 * MIB;
    let env = with_workers(1, 1)
        .lanes(1)
        .set("NCCL_SOCKET_RCVBUF", 64 * KIB);
    on_ranks(2, Tcp, env.set("NCCL_SOCKET_SNDBUF", 64 * KIB), |rank| {
        // Only the aborting end has a worker, which would finish the message by itself.
        rank.set("NCCL_SOCKET_NTHREADS", u8::from(rank.index == aborting));
        let link = rank.link();
        let region = link.register(SIZE);
        let buffer = region.buffer().clone();
        let mut request = link.start(&region, 0..SIZE).request;
        rank.barrier();
        if rank.index == RECEIVER {
            until("the message to begin", || {
                assert!(!link.test(&mut request).unwrap());
                buffer.check(..40 * KIB, Pattern(0)).is_ok()
            });
        }
        rank.barrier();
        if rank.index == aborting {
            region.deregister().unwrap();
            buffer.set(.., 0x77);
        }
        rank.barrier();
        let code = failure(&link, &mut request);
        assert_eq!(code == Code::Remote, rank.index != aborting);
        rank.barrier();
        match (rank.index, aborting) {
            (RECEIVER, RECEIVER) => assert_eq!(buffer.check_set(.., 0x77), Ok(())),
            (RECEIVER, _) => assert!(!buffer.read(..).chunks(16).any(|bytes| bytes == [0x77; 16])),
            _ => {}
        }
        rank.take_warnings();
    });
}
