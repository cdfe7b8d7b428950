//! A thousand connections in one process.

use std::fs;
use std::time::Instant;

use braid_host::{Buffer, Plugin};
use braid_tests_mpi::nccl::Communicator;
use braid_tests_mpi::{Ground::*, *};
use rstest::rstest;

use super::*;

#[rstest]
fn a_thousand_connections_share_one_monitor_thread(#[values(SoftInfiniBand, Tcp)] ground: Ground) {
    on_ranks(2, ground, Env::default(), |rank| {
        let _first = rank.link();
        let threads_for_one = threads().len();
        let links = rank.links(1000);
        let regions: Vec<_> = links.iter().map(|link| link.register(40 * KIB)).collect();
        for (count, size) in [(4, 100), (1, 40 * KIB)] {
            let start = |(link, region): (&MpiLink, _)| link.start_batch(region, 0, count, size);
            let waves: Vec<_> = links.iter().zip(&regions).map(start).collect();
            for (link, wave) in links.iter().zip(waves) {
                link.finish_all(wave);
            }
        }
        let lanes = links.iter().map(lanes_up).sum::<usize>();
        assert!(lanes < 1500, "{lanes} lanes are beyond the budget");
        let mut threads = threads();
        // These come with the load, and not with the connections.
        threads.retain(|name| !matches!(&**name, "braid pool" | "braid worker" | "braid builder"));
        assert_eq!(
            threads
                .iter()
                .filter(|name| *name == "braid monitor")
                .count(),
            1
        );
        assert_eq!(threads.len(), threads_for_one, "{threads:?}");
        rank.barrier();
    });
}

/// The process's anonymous resident memory, and the bytes that it has registered. The first counts
/// all registered pages, touched or not, since hardware pins them.
fn memory(rank: &Rank) -> [usize; 2] {
    let regions = if rank.ground.is_tcp() {
        Default::default()
    } else {
        rank.fabric().memory_regions()
    };
    // SAFETY: it takes no pointer.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64;
    for region in &regions {
        let start = region.address & !(page - 1);
        let len = (region.address + region.length - start) as usize;
        // SAFETY: it faults the pages in and changes no byte.
        let status = unsafe { libc::madvise(start as *mut _, len, libc::MADV_POPULATE_WRITE) };
        assert_eq!(status, 0);
    }
    let status = fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let line = status
        .lines()
        .find(|line| line.starts_with("Anonymous:"))
        .unwrap();
    let resident: usize = line.split_whitespace().nth(1).unwrap().parse().unwrap();
    [
        resident * KIB,
        regions.iter().map(|region| region.length as usize).sum(),
    ]
}

/// Both halves of a connection, after enough messages to have used every slot.
fn used_connection(plugin: Plugin, buffers: &[Buffer; 2], set_up: &mut Vec<f64>) -> [MpiLink; 2] {
    let start = Instant::now();
    let (sender, receiver) = plugin.pair(0, PATIENCE).unwrap();
    set_up.push(start.elapsed().as_secs_f64());
    let links = [MpiLink::from(receiver), MpiLink::from(sender)];
    let regions = [0, 1].map(|end| braid_host::Comm::register(&links[end], &buffers[end]).unwrap());
    for _ in 0..300 {
        let mut transfers = [0, 1].map(|end| links[end].start(&regions[end], 0..64));
        until("both halves", || {
            [0, 1].map(|end| links[end].test(&mut transfers[end].request).unwrap()) == [true; 2]
        });
    }
    drop(regions);
    links
}

#[rstest]
#[case::verbs(SoftInfiniBand, "braid")]
#[case::net_ib(SoftInfiniBand, "net_ib")]
#[case::tcp(Tcp, "braid")]
#[ignore = "a measurement: run it alone, with --nocapture"]
fn cost_of_a_connection(#[case] ground: Ground, #[case] name: &str) {
    let env = Env::default().lanes(4).set("NCCL_IB_QPS_PER_CONNECTION", 4);
    on_ranks(1, ground, env, |rank| {
        let plugin = match name {
            "braid" => rank.plugin(),
            _ => Communicator::of_net_ib().plugin,
        };
        let buffers = [Buffer::new(4096), Buffer::new(4096)];
        let mut links = vec![used_connection(plugin, &buffers, &mut Vec::new())];
        let (first, mut set_up) = (memory(rank), Vec::new());
        for count in [100, 1000] {
            while links.len() <= count {
                links.push(used_connection(plugin, &buffers, &mut set_up));
            }
            let now = memory(rank);
            let [resident, registered] = [0, 1].map(|kind| (now[kind] - first[kind]) / count / KIB);
            let latest = &mut set_up[count - 100..];
            latest.sort_by(f64::total_cmp);
            println!(
                "{name} on {ground:?}, {count} connections, both halves of each: set-up {:.0} us \
                 (median of the last 100), {resident} KiB resident, {registered} KiB registered",
                latest[50] * 1e6
            );
        }
    });
}
