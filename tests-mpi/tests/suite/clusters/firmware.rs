//! Firmware that is slow, stalled or failing, and neighbours that cannot be resolved.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use braid_host::{Buffer, Code};
use braid_soft_fabric::thread_firmware_commands;
use braid_tests_mpi::{Ground::*, *};
use rstest::rstest;

use super::*;

/// Long enough for a call that did not wait to have returned.
const A_WHILE: Duration = Duration::from_millis(200);

/// The fences of lanes that are up again.
fn recoveries(link: &MpiLink) -> u64 {
    link.total(|lane| (lane.fences * lane.up).into())
}

/// Kills a lane of each connection under traffic, and goes on until all are replaced.
fn fail_over(rank: &Rank, links: &[MpiLink], regions: &[braid_host::Region], killer: usize) {
    let before: Vec<_> = links.iter().map(recoveries).collect();
    let mut victim = (rank.index == killer).then_some(killer as i32);
    until("the replacements", || {
        let start = |(link, region)| MpiLink::start_batch(link, region, 0, 4, 16 * KIB);
        let batches: Vec<_> = links.iter().zip(regions).map(start).collect();
        if let Some(lane) = victim.take() {
            links.iter().for_each(|link| link.kill_lane(lane).unwrap());
        }
        (links.iter().zip(batches)).for_each(|(link, batch)| link.finish_all(batch));
        let mut counts = links.iter().map(recoveries).zip(&before);
        rank.share(SENDER, counts.all(|(now, before)| now > *before))
    });
}

#[rstest]
fn the_hosts_thread_issues_no_command_while_lanes_are_replaced(
    #[values(SENDER, RECEIVER)] killer: usize,
) {
    on_ranks(2, SoftRoce, four_lanes(), |rank| {
        let (links, fabric) = (rank.links(16), rank.fabric());
        let regions: Vec<_> = links.iter().map(|link| link.register(64 * KIB)).collect();
        rank.arrange(|fabric| fabric.set_firmware_time(Duration::from_millis(2)));
        let before = (
            thread_firmware_commands().unwrap(),
            fabric.firmware_commands(0),
        );
        rank.barrier();
        fail_over(rank, &links, &regions, killer);
        assert_eq!(thread_firmware_commands(), Some(before.0));
        // Each end of each lane was destroyed, created and moved through three states.
        assert!(fabric.firmware_commands(0) >= before.1 + 16 * 2 * 5);
        rank.arrange(|fabric| fabric.set_firmware_time(Duration::ZERO));
        rank.take_warnings();
    });
}

/// No call could return if it waited for a command, whichever thread had issued it.
#[test]
fn traffic_flows_on_other_lanes_and_devices_while_firmware_is_stalled() {
    on_ranks(2, SoftRoce, four_lanes().devices(2), |rank| {
        let links = [0, 1].map(|device| rank.link_on(device));
        let regions = links.each_ref().map(|link| link.register(64 * KIB));
        rank.arrange(|fabric| fabric.set_firmware_stalled(0, true));
        if rank.index == SENDER {
            links.iter().for_each(|link| link.kill_lane(1).unwrap());
            // Nobody calls the plugin, so only the monitors can do this.
            until("the other device's lane", || recoveries(&links[1]) > 0);
        }
        rank.barrier();
        (0..20).for_each(|_| links[0].batch(&regions[0], 0, 4, 16 * KIB));
        assert_eq!(
            links[0].total(|lane| lane.fences.into()),
            0,
            "before the stop"
        );
        rank.arrange(|fabric| fabric.set_firmware_stalled(0, false));
        until("the stalled lane", || recoveries(&links[0]) > 0);
        rank.barrier();
        rank.take_warnings();
    });
}

#[test]
fn a_dead_neighbour_holds_up_only_its_own_lanes() {
    on_ranks(2, SoftRoce, four_lanes().devices(2), |rank| {
        let stuck: Vec<_> = (0..16).map(|_| rank.link_on(0)).collect();
        let free = [rank.link_on(1)];
        let regions = [free[0].register(64 * KIB)];
        rank.arrange(|fabric| fabric.set_unresolvable(0, Some(4 * PATIENCE)));
        for link in stuck.iter().filter(|link| link.sends()) {
            (1..4).for_each(|lane| link.kill_lane(lane).unwrap());
            until("the fences", || link.total(|lane| lane.fences.into()) == 3);
        }
        thread::sleep(A_WHILE);
        rank.barrier();
        fail_over(rank, &free, &regions, SENDER);
        stuck.iter().for_each(exercise);
        assert_eq!(stuck.iter().map(recoveries).sum::<u64>(), 0);
        rank.barrier();
        rank.take_warnings();
    });
}

/// Each attempt would hold a builder for as long as the kernel looks for the neighbour.
#[test]
fn many_connections_to_a_dead_neighbour_wait_for_it_one_at_a_time() {
    on_ranks(2, SoftRoce, four_lanes().devices(2), |rank| {
        let links: Vec<_> = (0..8).map(|_| rank.link_on(0)).collect();
        let (fabric, waits) = (rank.fabric(), Duration::from_millis(300));
        rank.arrange(|fabric| fabric.set_unresolvable(0, Some(waits)));
        if rank.index == SENDER {
            links.iter().for_each(|link| link.kill_lane(1).unwrap());
            until("the first timeouts", || fabric.unresolved_waits(0) >= 8);
            thread::sleep(2 * waits);
            let (before, start) = (fabric.unresolved_waits(0), std::time::Instant::now());
            thread::sleep(6 * waits);
            let since = fabric.unresolved_waits(0) - before;
            let in_turn = start.elapsed().div_duration_f64(waits) as u64 + 2;
            assert!(since <= in_turn, "{since} waits, not {in_turn}");
        }
        rank.arrange(|fabric| fabric.set_unresolvable(0, None));
        for link in &links {
            exercise_until(rank, link, "the replacement", || lanes_up(link) == 4);
        }
        rank.barrier();
        rank.take_warnings();
    });
}

#[test]
fn an_outage_ends_in_an_error_while_the_neighbour_does_not_resolve() {
    let env = (Env::default().set("NCCL_BRAID_OUTAGE_TIMEOUT", 2)).set("NCCL_IB_TIMEOUT", 14);
    on_ranks(2, SoftRoce, env, |rank| {
        let link = rank.link();
        let region = link.register(KIB);
        rank.arrange(|fabric| fabric.set_unresolvable(0, Some(A_WHILE)));
        let mut awaited = link.receiver().map(|_| link.post(&region, 0..KIB, 1));
        rank.barrier();
        if link.sends() {
            link.kill_lane(0).unwrap();
        }
        until_some("the error", || match (link.sender(), &mut awaited) {
            // No receive has this tag.
            (Some(comm), _) => comm.isend(region.span(..), 2).err(),
            (None, request) => link.test(request.as_mut().unwrap()).err(),
        });
        let warnings = rank.take_warnings();
        let explains = |line: &String| line.contains("timed out");
        assert!(
            !link.sends() || warnings.iter().any(explains),
            "{warnings:?}"
        );
        rank.leave_mpi();
        rank.take_warnings();
        rank.exit();
    });
}

#[test]
fn deregistering_under_a_receive_waits_until_the_lanes_have_stopped() {
    on_ranks(1, SoftInfiniBand, four_lanes(), |rank| {
        let (fabric, is_stalled) = (rank.fabric(), AtomicBool::new(true));
        let (_sender, receiver) = rank.plugin().pair(0, PATIENCE).unwrap();
        // The second keeps the registration alive, so that ending the first is no command itself.
        let buffer = Buffer::new(KIB);
        let [region, _same] = [0, 1].map(|_| receiver.register(&buffer).unwrap());
        let _request = receiver.irecv(region.span(..), 0).unwrap();
        let before = fabric.queue_pairs().len();
        fabric.set_firmware_stalled(0, true);
        thread::scope(|scope| {
            scope.spawn(|| {
                thread::sleep(A_WHILE);
                is_stalled.store(false, Ordering::SeqCst);
                fabric.set_firmware_stalled(0, false);
            });
            region.deregister().unwrap();
            assert!(!is_stalled.load(Ordering::SeqCst), "it did not wait");
            assert!(fabric.queue_pairs().len() <= before / 2);
        });
        thread::sleep(A_WHILE);
        rank.take_warnings();
        rank.leave_mpi();
        rank.exit();
    });
}

#[test]
fn closing_an_idle_connection_does_not_wait_for_its_lanes() {
    on_ranks(1, SoftInfiniBand, four_lanes(), |rank| {
        let (sender, receiver) = rank.plugin().pair(0, PATIENCE).unwrap();
        let fabric = rank.fabric();
        let before = fabric.firmware_commands(0);
        fabric.set_firmware_stalled(0, true);
        sender.close().unwrap();
        until("the stops to begin", || {
            fabric.firmware_commands(0) >= before + 4
        });
        thread::scope(|scope| {
            let (closed, wait) = mpsc::channel();
            let fabric = &fabric;
            let timer = scope.spawn(move || {
                let outcome = wait.recv_timeout(PATIENCE);
                fabric.set_firmware_stalled(0, false);
                outcome
            });
            receiver.close().unwrap();
            let _ = closed.send(());
            assert_eq!(timer.join().unwrap(), Ok(()), "it waited");
        });
    });
}

#[rstest]
fn a_lane_that_cannot_be_stopped_fails_its_connection(#[values(SENDER, RECEIVER)] broken: usize) {
    on_ranks(2, SoftRoce, four_lanes().devices(2), |rank| {
        let link = rank.link_on(rank.index as i32);
        let region = link.register(KIB);
        rank.arrange(|fabric| fabric.set_destroy_qp_error(broken, Some(libc::EBUSY)));
        let mut awaited = link.receiver().map(|_| link.post(&region, 0..KIB, 1));
        rank.barrier();
        if link.sends() {
            link.kill_lane(0).unwrap();
        }
        let error = until_some("the error", || match (link.sender(), &mut awaited) {
            // No receive has this tag.
            (Some(comm), _) => comm.isend(region.span(..), 2).err(),
            (None, request) => link.test(request.as_mut().unwrap()).err(),
        });
        assert_eq!(link.total(|lane| lane.fences.into()), 0, "it was counted");
        let warnings = rank.take_warnings();
        if rank.index == broken {
            assert_eq!(error.code(), Some(Code::System));
            let explains = |line: &String| line.contains("lane 0 cannot be stopped");
            assert!(warnings.iter().any(explains), "{warnings:?}");
            // Only the receiver has an unfinished request there.
            assert_eq!(region.deregister().is_err(), !link.sends());
        }
        rank.leave_mpi();
        rank.take_warnings();
        rank.exit();
    });
}

#[test]
fn a_failed_deregistration_is_an_error_and_fails_its_connection() {
    on_ranks(1, SoftInfiniBand, four_lanes(), |rank| {
        let (_sender, receiver) = rank.plugin().pair(0, PATIENCE).unwrap();
        let [first, second] = [0, 1].map(|_| receiver.register(&Buffer::new(KIB)).unwrap());
        rank.fabric().set_dereg_mr_error(0, Some(libc::EBUSY));
        assert_eq!(first.deregister().unwrap_err().code(), Some(Code::System));
        let warnings = rank.take_warnings();
        assert!(warnings[0].contains("do not use it again"), "{warnings:?}");
        assert!(receiver.irecv(second.span(..), 0).is_err());
        thread::sleep(A_WHILE);
        rank.leave_mpi();
        rank.take_warnings();
        rank.exit();
    });
}
