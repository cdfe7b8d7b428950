//! Whatever starts on NCCL's own transport starts on braid, and NCCL sees the same machine.

use anyhow::{Result, ensure};
use braid_faults::Cluster;
use braid_real_nccl::Operation::{Allreduce, SendRecv};
use braid_real_nccl::{Ground, Job, Net, Plan};
use braid_soft_fabric::Config;

use crate::faults::outlive;
use crate::{KIB, MIB, is_at_least, play};

const ONE_CARD: &[&str] = &["e1:00.0"];
const DUAL_PORT: &[&str] = &["e1:00.0", "e1:00.1"];
const TWO_CARDS: &[&str] = &["e1:00.0", "e2:00.0"];
const UNLIKE_CARDS: &[&str] = &["e1:00.0", "e1:00.1", "e2:00.0"];
const NO_PARENT: &[&str] = &[];

matrix! {
    quick one_card = same_machine(rdma(1), ONE_CARD);
    quick dual_port_card = same_machine(rdma(2), DUAL_PORT);
    full two_cards = same_machine(rdma(2), TWO_CARDS);
    full dual_port_card_and_another = same_machine(rdma(3), UNLIKE_CARDS);
    full rdma_device_without_parent = same_machine(rdma(1), NO_PARENT);
    quick two_virtual_interfaces = same_machine(Ground::TwoNetworks, NO_PARENT);
    full two_ethernet_cards = same_machine(Ground::TwoNetworks, TWO_CARDS);
    full ethernet_card_and_virtual_interface = same_machine(Ground::TwoNetworks, ONE_CARD);
    quick two_rdma_devices_without_parent;
    full fusing_switched_off;
    full virtual_interfaces_that_the_user_wants_fused;
    full nccl_that_is_linked_statically;
    quick dual_port_card_outlives_either_port;
    full dual_port_ethernet_card_is_fused;
}

fn rdma(devices: usize) -> Ground {
    let config: Config = "30,30,30,30".parse().unwrap();
    Ground::Verbs(Config { devices, ..config })
}

fn exercise(job: &mut Job) -> Result<()> {
    job.run(Allreduce.of(64 * KIB))?;
    job.run(SendRecv.of(64 * KIB)).map(drop)
}

/// Of a first communicator, and of one that starts after it has gone. Empty if skipped.
fn view(plan: &Plan) -> Result<Vec<String>> {
    let log = play(plan, |job| {
        exercise(job)?;
        job.destroy()?;
        job.init()?;
        exercise(job)
    })?;
    let Some(log) = log else {
        return Ok(Vec::new());
    };
    let warnings = log.warnings();
    let is_quiet = !warnings.iter().any(|line| line.contains("braid"));
    ensure!(is_quiet, "{warnings:#?}");
    let view = log.view_of_machine();
    for part in ["+ NET[", "Pattern ", " coll channels", " via NET/"] {
        ensure!(view.iter().any(|line| line.contains(part)), "no {part}");
    }
    Ok(view)
}

fn compare(plan: Plan) -> Result<()> {
    let (ours, own) = (view(&plan)?, view(&plan.over(Net::Own))?);
    let (ours, own) = (ours.join("\n"), own.join("\n"));
    ensure!(
        ours == own,
        "under braid:\n{ours}\n\nunder NCCL's own:\n{own}"
    );
    Ok(())
}

fn same_machine(release: &str, ground: Ground, cards: &'static [&str]) -> Result<()> {
    compare(Plan::new(release, ground).cards(cards))
}

/// The number of devices that NCCL has in its first communicator.
fn devices(view: &[String]) -> usize {
    let first = view.iter().take_while(|line| !line.contains("Pattern "));
    first.filter(|line| line.contains("] - NET/")).count()
}

fn expect_devices(count: usize, plan: &Plan) -> Result<()> {
    let view = view(plan)?;
    ensure!(view.is_empty() || devices(&view) == count, "{view:#?}");
    Ok(())
}

/// net_ib crashes on them, so there is nothing to compare with.
fn two_rdma_devices_without_parent(release: &str) -> Result<()> {
    expect_devices(2, &Plan::new(release, rdma(2)))
}

/// net_ib fails to start so under NCCL 2.25, and loses its first port under 2.26.
fn fusing_switched_off(release: &str) -> Result<()> {
    let plan = |ground, cards| {
        let plan = Plan::new(release, ground).cards(cards);
        plan.set("NCCL_IB_MERGE_NICS", 0)
    };
    compare(plan(Ground::TwoNetworks, DUAL_PORT))?;
    expect_devices(2, &plan(rdma(2), DUAL_PORT))
}

/// The socket transport ignores that setting.
fn virtual_interfaces_that_the_user_wants_fused(release: &str) -> Result<()> {
    let plan = Plan::new(release, Ground::TwoNetworks);
    let plan = plan.set("NCCL_NET_FORCE_MERGE", Cluster::INTERFACES.join(","));
    let Some(log) = play(&plan, exercise)? else {
        return Ok(());
    };
    let has_said_why = log.0.contains("no PCI parent");
    ensure!(
        has_said_why == is_at_least(release, 24),
        "{}",
        log.remarks()
    );
    ensure!(devices(&log.view_of_machine()) == 2);
    Ok(())
}

/// v10 alone does not say whether the host is 2.26 or 2.27, which want different things.
fn nccl_that_is_linked_statically(release: &str) -> Result<()> {
    let plan = |ground, cards| Plan {
        hides_release: true,
        ..Plan::new(release, ground).cards(cards)
    };
    expect_devices(2, &plan(Ground::TwoNetworks, NO_PARENT))?;
    let apart = plan(Ground::TwoNetworks, DUAL_PORT).set("NCCL_IB_MERGE_NICS", 0);
    expect_devices(2, &apart)?;
    let cards = if is_at_least(release, 20) { 2 } else { 3 };
    expect_devices(cards, &plan(rdma(3), UNLIKE_CARDS))
}

fn dual_port_card_outlives_either_port(release: &str) -> Result<()> {
    for port in 0..2 {
        play(&Plan::new(release, rdma(2)).cards(DUAL_PORT), |job| {
            job.run(Allreduce.of(MIB))?;
            outlive(job, Allreduce, |fabric| fabric.set_port_silent(port, true))
        })?;
    }
    Ok(())
}

/// The one difference that is meant: NCCL's socket transport cannot fuse.
fn dual_port_ethernet_card_is_fused(release: &str) -> Result<()> {
    let plan = Plan::new(release, Ground::TwoNetworks).cards(DUAL_PORT);
    expect_devices(if is_at_least(release, 24) { 1 } else { 2 }, &plan)
}
