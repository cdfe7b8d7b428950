//! Whatever starts on NCCL's own transport starts on braid, and NCCL sees the same machine.

use std::fs;
use std::net::Ipv4Addr;
use std::os::unix::fs::symlink;

use anyhow::{Result, ensure};
use braid_faults::Cluster;
use braid_real_nccl::Operation::{Allreduce, SendRecv};
use braid_real_nccl::{GpuDirect, Ground, Job, Log, Net, Plan};
use braid_soft_fabric::{Config, Gid, GidType, LinkLayer, PEER_MEMORY};

use crate::faults::outlive;
use crate::{KIB, MIB, is_at_least, play};

const ONE_CARD: &[&str] = &["e1:00.0"];
const DUAL_PORT: &[&str] = &["e1:00.0", "e1:00.1"];
const TWO_CARDS: &[&str] = &["e1:00.0", "e2:00.0"];
const UNLIKE_CARDS: &[&str] = &["e1:00.0", "e1:00.1", "e2:00.0"];
const NO_PARENT: &[&str] = &[];

matrix! {
    newest one_card = same_machine(rdma(1), ONE_CARD);
    newest dual_port_card = same_machine(rdma(2), DUAL_PORT);
    full two_cards = same_machine(rdma(2), TWO_CARDS);
    full dual_port_card_and_another = same_machine(rdma(3), UNLIKE_CARDS);
    full rdma_device_without_parent = same_machine(rdma(1), NO_PARENT);
    newest two_virtual_interfaces = same_machine(Ground::TwoNetworks, NO_PARENT);
    full two_ethernet_cards = same_machine(Ground::TwoNetworks, TWO_CARDS);
    full ethernet_card_and_virtual_interface = same_machine(Ground::TwoNetworks, ONE_CARD);
    newest two_rdma_devices_without_parent;
    full fusing_switched_off;
    full virtual_interfaces_that_the_user_wants_fused;
    full nccl_that_is_linked_statically;
    newest dual_port_card_outlives_either_port;
    full dual_port_ethernet_card_is_fused;
    newest cards_that_are_not_listed_in_pci_order;
    newest data_direct = with_data_direct(1);
    full data_direct_beside_the_usual_path = with_data_direct(2);
    full data_direct_switched_off = with_data_direct(0);
    newest container_that_is_shown_other_gids;
    newest port_without_a_gid_keeps_its_number = without_a_gid(TWO_CARDS);
    full port_without_a_gid_on_a_dual_port_card = without_a_gid(DUAL_PORT);
    newest doctor_predicts_the_devices;
    newest sharp_is_not_lost_in_silence;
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

/// Each device with its number, from the line in which braid or net_ib lists them.
fn numbered(log: &Log) -> Vec<String> {
    let mut lines = log.0.lines();
    let line = lines.find(|line| line.contains("NET/IB : Using") || line.contains(", policy "));
    let names = line
        .unwrap_or_default()
        .split(|c: char| !c.is_alphanumeric() && c != '_');
    Vec::from_iter(
        names
            .filter(|word| word.starts_with("soft"))
            .map(Into::into),
    )
}

fn compare_numbers(plan: &Plan, script: impl Fn(&mut Job) -> Result<()>) -> Result<()> {
    let own = play(&plan.clone().over(Net::Own), &script)?;
    let Some((ours, own)) = play(plan, &script)?.zip(own) else {
        return Ok(());
    };
    let names = [&ours, &own].map(numbered);
    ensure!(!names[0].is_empty() && names[0] == names[1], "{names:?}");
    let [ours, own] = [ours, own].map(|log| log.view_of_machine().join("\n"));
    ensure!(ours == own, "under braid:\n{ours}\n\nunder net_ib:\n{own}");
    Ok(())
}

/// net_ib sorts them from 2.29.7 on.
fn cards_that_are_not_listed_in_pci_order(release: &str) -> Result<()> {
    let plan = Plan::new(release, rdma(2)).cards(&["e2:00.0", "e1:00.0"]);
    compare_numbers(&plan, exercise)
}

fn with_data_direct(release: &str, setting: u8) -> Result<()> {
    let mut plan = (Plan::new(release, rdma(2))
        .cards(TWO_CARDS)
        .protocol("Simple"))
    .gpu_direct(GpuDirect::DmaBuf)
    // net_ib 2.32 leaves the flush to NCCL's view of the topology, while braid always asks for it.
    .set("NCCL_NET_FORCE_FLUSH", u8::from(is_at_least(release, 32)));
    plan.data_direct = true;
    if setting != 1 {
        plan = plan.set("NCCL_IB_DATA_DIRECT", setting);
    }
    compare_numbers(&plan, |job| {
        exercise(job)?;
        let mut regions = job.fabric().memory_regions();
        regions.retain(|region| PEER_MEMORY.contains(&(region.address as usize)));
        let direct = regions.iter().filter(|region| region.is_direct).count();
        let is_flushed = job.fabric().counters().reads.iter().any(|&reads| reads > 0);
        let is_right = match setting * u8::from(is_at_least(release, 27)) {
            0 => direct == 0,
            1 => direct == regions.len() && is_flushed,
            // NCCL chooses among both ways, and its view of them is compared.
            _ => true,
        };
        ensure!(!regions.is_empty() && is_right, "{is_flushed}, {regions:?}");
        Ok(())
    })
}

/// The machine's own address comes first in the table.
fn container_that_is_shown_other_gids(release: &str) -> Result<()> {
    let mut plan = Plan::new(release, rdma(1)).cards(ONE_CARD);
    plan.furnish = |fabric, sysfs| {
        fabric.set_link_layer(0, LinkLayer::Roce);
        fabric.set_gid(0, 5, fabric.gid(0, 3));
        let foreign = Gid {
            address: Ipv4Addr::new(198, 51, 100, 1).to_ipv6_mapped(),
            kind: GidType::RoceV2,
            interface: 2,
        };
        fabric.set_foreign_gid(0, 3, foreign);
        let types = sysfs.join("class/infiniband/soft0/ports/1/gid_attrs/types");
        fs::create_dir_all(&types)?;
        fs::write(types.join("5"), "RoCE v2\n")?;
        // Reading a namespace gives EINVAL too.
        Ok(symlink("/proc/self/ns/net", types.join("3"))?)
    };
    play(&plan, exercise).map(drop)
}

/// net_ib lists it, and then fails on it.
fn without_a_gid(release: &str, cards: &'static [&str]) -> Result<()> {
    let mut plan = Plan::new(release, rdma(2)).cards(cards);
    plan.furnish = |fabric, _| {
        (0..2).for_each(|device| fabric.set_link_layer(device, LinkLayer::Roce));
        (0..4).for_each(|slot| fabric.set_gid(0, slot, None));
        Ok(())
    };
    let Some(log) = play(&plan, exercise)? else {
        return Ok(());
    };
    ensure!(
        numbered(&log) == ["soft0_unusable", "soft1"],
        "{:?}",
        numbered(&log)
    );
    let mut routes = log.0.lines().filter(|line| line.contains(" via NET/"));
    // 2.24 to 2.26 fuse the other port by itself, and so use it under a new number.
    ensure!(routes.all(|line| !line.contains("via NET/braid/0")));
    let names_it = |line: &&str| line.contains("soft0 is unusable: its GID table is empty");
    ensure!(
        log.warnings().into_iter().filter(names_it).count() == 1,
        "{}",
        log.remarks()
    );
    Ok(())
}

fn doctor_predicts_the_devices(release: &str) -> Result<()> {
    let mut direct = Plan::new(release, rdma(2)).cards(DUAL_PORT);
    direct.data_direct = true;
    let unlike = Plan::new(release, rdma(3)).cards(&["e2:00.0", "e1:00.0", "e1:00.1"]);
    for plan in [
        unlike.clone().set("NCCL_NET_MERGE_LEVEL", "LOC"),
        unlike,
        direct,
    ] {
        let Some(log) = play(&plan, exercise)? else {
            return Ok(());
        };
        let view = &plan.doctor(release)?["ranks"][0]["nccl_view"];
        let names = numbered(&log);
        ensure!(
            view["devices"] == serde_json::json!(names),
            "{view}, not {names:?}"
        );
        let fused = view["fused"].as_array().into_iter().flatten();
        let merged: usize = fused
            .flat_map(|it| it.as_array())
            .map(|it| it.len() - 1)
            .sum();
        let seen = devices(&log.view_of_machine());
        ensure!(names.len() - merged == seen, "{view}, but NCCL has {seen}");
    }
    Ok(())
}

fn sharp_is_not_lost_in_silence(release: &str) -> Result<()> {
    let plan = Plan::new(release, rdma(1)).set("NCCL_COLLNET_ENABLE", 1);
    let Some(log) = play(&plan, exercise)? else {
        return Ok(());
    };
    let says = |words: &str| log.0.matches(words).count();
    ensure!(says("takes SHARP") == 1, "{}", log.remarks());
    ensure!(says("queue pairs of its own") == usize::from(is_at_least(release, 29)));
    Ok(())
}
