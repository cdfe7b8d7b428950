//! Whole NICs that die, and the standbys that take over.

use std::net::Ipv4Addr;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use braid_faults::Cable;
use braid_real_nccl::Death::{self, Fatal, PortDown, Removed, Silent};
use braid_real_nccl::Operation::{AllToAll, Allreduce};
use braid_real_nccl::{Failure, GpuDirect, Ground, Job, Plan, Work};
use braid_soft_fabric::{Gid, GidType, GpuRoute, LinkLayer, Rate};

use crate::{MIB, play, verbs};

matrix! {
    newest any_death_of_two_cards = any_death(2, "LL128");
    full any_death_of_four_cards = any_death(4, "Simple");
    full any_death_under_ll = any_death(2, "LL");
    full peer_memory;
    newest standbys_carry_nothing_until_needed;
    newest it_is_told_once_and_goes_back = goes_back(PortDown);
    full silence_is_told_once_and_goes_back = goes_back(Silent);
    full flapping_is_damped;
    full a_pause_draws_no_warning;
    newest nics_die_one_after_another;
    newest rails_without_a_route;
    full dead_before_any_connection;
    newest writes_to_the_gpu_are_ordered_and_flushed;
    newest another_switch_writes_only_without_ll128;
    newest a_standby_that_cannot_reach_the_gpu_is_not_used;
    full a_nic_that_is_left_out_is_not_used;
    newest tcp_outlives_an_interface = tcp_interface(Cable::Unplugged);
    full tcp_outlives_a_silent_interface = tcp_interface(Cable::Cut);
}

const WORK: Work = Allreduce.of(2 * MIB);

fn machines(release: &str, cards: usize) -> Plan {
    let mut plan = Plan::new(release, verbs()).separate_cards(cards);
    // Slow enough that a death falls in the middle of an operation.
    plan.furnish = |fabric, _| {
        let devices = 0..fabric.counters().port_bytes.len();
        devices.for_each(|it| fabric.set_port_rate(it, Rate::megabytes_per_second(40.0)));
        Ok(())
    };
    plan.channels(2 * cards)
}

/// NCCL uses only the first card.
fn one_in_use(release: &str) -> Plan {
    machines(release, 2).channels(1)
}

/// The bytes that each device's port carries for one operation.
fn traffic(job: &mut Job) -> Result<Vec<u64>> {
    let before = job.fabric().counters().port_bytes;
    job.run(WORK)?;
    let after = job.fabric().counters().port_bytes;
    Ok(after.iter().zip(before).map(|(a, b)| a - b).collect())
}

fn is_used(bytes: &u64) -> bool {
    *bytes > WORK.bytes as u64 / 32
}

fn outlive(job: &mut Job, death: Death, devices: &[usize]) -> Result<()> {
    job.begin_midway(WORK)?;
    devices
        .iter()
        .for_each(|&it| death.strike(job.fabric(), it));
    job.finish()?;
    job.run(WORK).map(drop)
}

/// It has a deadline, but is not timed.
fn run_until(job: &mut Job, what: &str, is_so: impl Fn(&mut Job) -> Result<bool>) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !is_so(job)? {
        ensure!(Instant::now() < deadline, "never {what}: {:?}", job.news(0));
        job.run(WORK)?;
    }
    Ok(())
}

fn has_said(job: &Job, process: usize, words: &str) -> bool {
    job.log(process).0.contains(words)
}

fn any_death(release: &str, cards: usize, protocol: &str) -> Result<()> {
    for (turn, death) in [PortDown, Silent, Fatal, Removed].into_iter().enumerate() {
        play(&machines(release, cards).protocol(protocol), |job| {
            let victim = turn % (2 * cards);
            job.warm_up(WORK)?;
            ensure!(is_used(&traffic(job)?[victim]), "NCCL does not use it");
            outlive(job, death, &[victim])?;
            // These connections are made, and their memory is registered, after the death.
            job.run(AllToAll.of(MIB)).map(drop)
        })?;
    }
    Ok(())
}

fn peer_memory(release: &str) -> Result<()> {
    let plan = machines(release, 2).gpu_direct(GpuDirect::PeerMemory);
    play(&plan, |job| {
        job.register(2 * WORK.bytes)?;
        job.warm_up(WORK)?;
        outlive(job, Fatal, &[0])
    })
    .map(drop)
}

fn standbys_carry_nothing_until_needed(release: &str) -> Result<()> {
    play(&one_in_use(release), |job| {
        job.warm_up(WORK)?;
        let bytes = job.fabric().counters().port_bytes;
        ensure!(bytes[1] + bytes[3] == 0, "{bytes:?}");
        let mut queue_pairs = job.fabric().queue_pairs();
        queue_pairs.retain(|it| it.device == 1);
        // The one that tried its reach is joined to itself.
        ensure!(
            queue_pairs.len() == 1 && queue_pairs[0].path.is_none(),
            "{queue_pairs:?}"
        );
        Ok(())
    })
    .map(drop)
}

fn goes_back(release: &str, death: Death) -> Result<()> {
    play(&machines(release, 4), |job| {
        job.warm_up(WORK)?;
        job.news(0);
        outlive(job, death, &[1])?;
        run_until(job, "told", |job| Ok(has_said(job, 0, "standing in")))?;
        run_until(job, "spread, with only the broken end moved", |job| {
            let bytes = traffic(job)?;
            let has_more = |&it: &usize| bytes[it] > bytes[4 + it] + bytes[5] / 10;
            Ok([0, 2, 3].iter().all(has_more) && is_used(&bytes[5]))
        })?;
        Death::mend(job.fabric(), 1);
        run_until(job, "back", |job| {
            let bytes = traffic(job)?;
            Ok(has_said(job, 0, "is back") && bytes[1] > bytes[5] * 19 / 20)
        })?;
        let mut news = job.news(0);
        news.retain(|line| !line.contains("stays slow"));
        let [warning, relief] = &news[..] else {
            anyhow::bail!("{news:#?}");
        };
        let names = ["/soft1 ", "soft0", "soft2", "soft3"];
        ensure!(names.iter().all(|it| warning.contains(it)), "{warning}");
        ensure!(relief.contains("/soft1 is back"), "{relief}");
        Ok(())
    })
    .map(drop)
}

fn flapping_is_damped(release: &str) -> Result<()> {
    for death in [PortDown, Silent] {
        play(&one_in_use(release), |job| {
            job.warm_up(WORK)?;
            let _ = [job.news(0), job.news(1)];
            for _ in 0..5 {
                outlive(job, death, &[0])?;
                Death::mend(job.fabric(), 0);
                let end = Instant::now() + Duration::from_millis(600);
                while Instant::now() < end {
                    ensure!(!is_used(&traffic(job)?[0]), "it went back too soon");
                }
            }
            let news = [job.news(0), job.news(1)].concat();
            ensure!(news.len() <= 2, "{news:#?}");
            Ok(())
        })?;
    }
    Ok(())
}

fn a_pause_draws_no_warning(release: &str) -> Result<()> {
    play(&one_in_use(release), |job| {
        job.warm_up(WORK)?;
        job.begin_midway(WORK)?;
        job.fabric().pause_port(0, Duration::from_millis(400));
        job.finish()?;
        ensure!(
            is_used(&job.fabric().counters().port_bytes[1]),
            "nothing moved"
        );
        run_until(job, "back", |job| Ok(!is_used(&traffic(job)?[1])))?;
        let log = job.log(0);
        ensure!(log.warnings().is_empty(), "{:?}", log.warnings());
        Ok(())
    })
    .map(drop)
}

/// Both ends' at once, then a standby in the middle of a failover, until each end has one.
fn nics_die_one_after_another(release: &str) -> Result<()> {
    play(&machines(release, 4), |job| {
        job.warm_up(WORK)?;
        outlive(job, PortDown, &[0, 4])?;
        job.begin_midway(WORK)?;
        for (death, device) in [(Silent, 1), (Fatal, 2), (Silent, 5), (Removed, 6)] {
            death.strike(job.fabric(), device);
            thread::sleep(Duration::from_millis(45));
        }
        job.finish()?;
        job.run(WORK).map(drop)
    })
    .map(drop)
}

/// The second machine lists its rails in another order, so only subnets can pair them.
fn rails_without_a_route(release: &str) -> Result<()> {
    let mut plan = machines(release, 3).channels(1);
    plan.furnish = |fabric, _| {
        for (device, rail) in [0, 1, 2, 0, 2, 1].into_iter().enumerate() {
            let gid = Gid {
                address: Ipv4Addr::new(10, 0, rail, 1 + device as u8).to_ipv6_mapped(),
                kind: GidType::RoceV2,
                interface: 1,
            };
            fabric.set_link_layer(device, LinkLayer::Roce);
            fabric.set_gid(device, 3, Some(gid));
            fabric.set_rail(device, rail.into());
            fabric.set_port_rate(device, Rate::megabytes_per_second(40.0));
        }
        Ok(())
    };
    for death in [PortDown, Silent] {
        play(&plan, |job| {
            job.warm_up(WORK)?;
            outlive(job, death, &[0])?;
            run_until(job, "on both other rails", |job| {
                let used = Vec::from_iter(traffic(job)?.iter().map(is_used));
                Ok(used == [false, true, true, false, true, true])
            })
        })?;
    }
    Ok(())
}

fn dead_before_any_connection(release: &str) -> Result<()> {
    for death in [PortDown, Silent, Removed] {
        play(&machines(release, 2), |job| {
            job.destroy()?;
            death.strike(job.fabric(), 0);
            job.init()?;
            job.run(WORK).map(drop)
        })?;
    }
    Ok(())
}

/// Without braid's flush Simple reads stale data, and under relaxed ordering so does LL128.
fn writes_to_the_gpu_are_ordered_and_flushed(release: &str) -> Result<()> {
    for protocol in ["Simple", "LL128"] {
        let plan = one_in_use(release).protocol(protocol);
        play(&plan.set("NCCL_NET_FORCE_FLUSH", 0), |job| {
            job.fabric().set_gpu_route(1, GpuRoute::Delayed);
            job.warm_up(WORK)?;
            outlive(job, PortDown, &[0])?;
            job.warm_up(WORK)
        })?;
    }
    Ok(())
}

/// The job stands still, the first rank's log says why, and it goes on when the port is back.
fn waits(job: &mut Job, why: &str) -> Result<()> {
    job.warm_up(WORK)?;
    job.begin_midway(WORK)?;
    PortDown.strike(job.fabric(), 0);
    let deadline = Instant::now() + Duration::from_secs(20);
    while !has_said(job, 0, "went down") && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(20));
    }
    thread::sleep(Duration::from_millis(300));
    Death::mend(job.fabric(), 0);
    job.finish()?;
    let log = job.log(0);
    let is_told = log
        .warnings()
        .iter()
        .any(|it| it.contains("has no standby") && it.contains(why));
    ensure!(is_told, "{:?}", log.warnings());
    Ok(())
}

fn another_switch_writes_only_without_ll128(release: &str) -> Result<()> {
    let mut plan = one_in_use(release);
    plan.has_switch_each = true;
    play(&plan.clone().protocol("LL128"), |job| {
        job.fabric().set_gpu_route(1, GpuRoute::Tearing);
        waits(job, "NCCL_PROTO=^LL128")
    })?;
    play(&plan.protocol("^LL128"), |job| {
        job.fabric().set_gpu_route(1, GpuRoute::Tearing);
        job.warm_up(WORK)?;
        outlive(job, PortDown, &[0])
    })
    .map(drop)
}

fn a_standby_that_cannot_reach_the_gpu_is_not_used(release: &str) -> Result<()> {
    let mut plan = one_in_use(release).protocol("Simple");
    plan.furnish = |fabric, _| {
        fabric.set_port_rate(0, Rate::megabytes_per_second(40.0));
        fabric.set_gpu_route(1, GpuRoute::Blocked);
        Ok(())
    };
    play(&plan, |job| waits(job, "soft1 cannot reach the memory")).map(drop)
}

fn a_nic_that_is_left_out_is_not_used(release: &str) -> Result<()> {
    let left_out = one_in_use(release).set("NCCL_IB_HCA", "=soft0");
    let turned_off = one_in_use(release).set("NCCL_BRAID_STANDBY", "off");
    for (plan, why) in [
        (&left_out, "no other NIC"),
        (&turned_off, "NCCL_BRAID_STANDBY"),
    ] {
        play(plan, |job| {
            waits(job, why)?;
            let regions = job.fabric().memory_regions();
            ensure!(regions.iter().all(|it| it.device != 1), "{regions:?}");
            Ok(())
        })?;
    }
    if crate::is_at_least(release, 29) && crate::can_run(&turned_off) {
        let mut job = turned_off.start()?;
        job.warm_up(WORK)?;
        job.begin_midway(WORK)?;
        Fatal.strike(job.fabric(), 0);
        let failures = job.failures();
        ensure!(
            matches!(failures[0], Some(Failure::Code(..))),
            "{failures:?}"
        );
    }
    Ok(())
}

/// It is the interface that the set-up socket was opened on.
fn tcp_interface(release: &str, cable: Cable) -> Result<()> {
    play(&Plan::new(release, Ground::TwoNetworks), |job| {
        let work = Allreduce.of(8 * MIB);
        job.cluster().set_cable(0, Cable::Slow(20.0))?;
        job.run(work)?;
        job.begin(work)?;
        job.cluster().set_cable(0, cable)?;
        job.finish()?;
        run_until(job, "told", |job| {
            Ok(has_said(job, 0, "standing in for it: management"))
        })?;
        job.cluster().set_cable(0, Cable::Sound)?;
        run_until(job, "back", |job| Ok(has_said(job, 0, "is back, and")))
    })
    .map(drop)
}
