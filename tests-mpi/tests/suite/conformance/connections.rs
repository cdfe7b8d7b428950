//! Devices, set-up, and many connections at once.

use std::collections::BTreeSet;
use std::thread;

use braid_host::Plugin;
use braid_tests_mpi::{Ground::*, *};
use nix::sys::resource::{Resource, getrlimit};
use rstest::rstest;

cases!([Adaptive]: threads_have_a_connection_each, a_hundred_connections_at_once, closing_returns_every_resource);

fn threads_have_a_connection_each(rank: &Rank, _: usize) {
    let plugin = rank.plugin();
    let exercise = |link: MpiLink| {
        let region = link.register(MIB);
        for size in [0, 64, 9000, 100_000].repeat(scaled(5, 1)) {
            link.batch(&region, 1, 8, size);
        }
        link.one(&region, MIB);
        region.deregister().unwrap();
        link.close();
    };
    thread::scope(|scope| {
        for seed in 0..scaled(12, 3) {
            if rank.index == RECEIVER {
                let (listener, handle) = plugin.listen(0).unwrap();
                rank.send_handle(SENDER, &handle);
                scope.spawn(move || {
                    let comm = until_some("accept", || listener.accept().unwrap());
                    listener.close().unwrap();
                    exercise(MpiLink::from(comm).seeded(seed));
                });
            } else {
                let mut handle = rank.receive_handle(RECEIVER);
                scope.spawn(move || {
                    let comm = until_some("connect", || plugin.connect(0, &mut handle).unwrap());
                    exercise(MpiLink::from(comm).seeded(seed));
                });
            }
        }
    });
}

fn a_hundred_connections_at_once(rank: &Rank, lanes: usize) {
    let links = rank.links(scaled(100, (400 / lanes).min(20)));
    // Streams get scarcer from a quarter of the limit on descriptors.
    let (limit, _) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    let in_full = match rank.ground.is_tcp() {
        true => limit as usize / 4 / lanes,
        false => links.len(),
    };
    for link in links.iter().take(in_full) {
        assert_eq!(link.lane_count(), Ok(lanes as i32));
    }
    let regions: Vec<_> = links.iter().map(|link| link.register(320 * KIB)).collect();
    for (count, size) in [(8, 100), (4, 20_000), (1, 300_001)] {
        let start = |(link, region): (&MpiLink, _)| link.start_batch(region, 0, count, size);
        let waves: Vec<_> = links.iter().zip(&regions).map(start).collect();
        for (link, wave) in links.iter().zip(waves) {
            link.finish_all(wave);
        }
    }
}

/// Both halves in this process, on this thread.
pub fn loop_back(plugin: Plugin) {
    let (sender, receiver) = plugin.pair(0, PATIENCE).unwrap();
    let (sender, receiver) = (MpiLink::from(sender), MpiLink::from(receiver));
    let (source, target) = (sender.register(MIB), receiver.register(MIB));
    for size in [0, 100, MIB] {
        let mut receive = receiver.start(&target, 0..size);
        let mut send = sender.start(&source, 0..size);
        until("both halves", || {
            sender.test(&mut send.request).unwrap() & receiver.test(&mut receive.request).unwrap()
        });
        sender.finish(send);
        receiver.finish(receive);
    }
}

#[derive(Debug, PartialEq)]
struct Resources {
    descriptors: usize,
    threads: usize,
    /// Queue pairs, completion queues and memory regions, on a soft fabric.
    verbs_objects: Option<[usize; 3]>,
}

fn closing_returns_every_resource(rank: &Rank, _: usize) {
    let plugin = rank.plugin();
    let fabric = braid_soft_fabric::Fabric::attach().ok();
    let entries = |directory| std::fs::read_dir(directory).unwrap().count();
    let sockets = || {
        let targets = std::fs::read_dir("/proc/self/fd")
            .unwrap()
            .flatten()
            .flat_map(|entry| entry.path().read_link());
        targets
            .filter(|target| target.to_string_lossy().starts_with("socket:"))
            .count()
    };
    let resources = || Resources {
        descriptors: entries("/proc/self/fd"),
        threads: entries("/proc/self/task"),
        verbs_objects: (fabric.as_ref().map(|fabric| fabric.counters()))
            .map(|live| [live.live_qps, live.live_cqs, live.live_mrs]),
    };
    let round = || {
        drop(plugin.listen(0).unwrap());
        for link in rank.links(2) {
            link.batch(&link.register(MIB), 0, 4, 256 * KIB);
        }
    };
    // MPI opens its own sockets on first use.
    rank.barrier();
    let first_sockets = sockets();
    let first_objects = resources().verbs_objects;
    rank.barrier();

    // The first connection starts the monitor thread, which stays, with its descriptors.
    round();
    until("the first connections to go", || {
        sockets() == first_sockets && resources().verbs_objects == first_objects
    });
    let settled = resources();
    rank.barrier();
    (0..scaled(3, 1)).for_each(|_| round());
    until(&format!("a return to {settled:?}"), || {
        let now = resources();
        now.descriptors <= settled.descriptors
            && now.threads <= settled.threads
            && now.verbs_objects == first_objects
    });
}

#[rstest]
fn connect_and_accept_alternate_on_one_thread(
    #[values(Verbs, Tcp)] ground: Ground,
    #[values(1, 2, 4, 128)] lanes: usize,
) {
    on_ranks(1, ground, Env::default().lanes(lanes), |rank| {
        loop_back(rank.plugin())
    });
}

#[rstest]
fn spare_listeners_yield_nothing_and_close(#[values(Verbs, Tcp)] ground: Ground) {
    on_ranks(2, ground, Env::default(), |rank| {
        let spares: Vec<_> = (0..16).map(|_| rank.plugin().listen(0).unwrap()).collect();
        let handles: BTreeSet<_> = spares.iter().map(|(_, handle)| handle.0).collect();
        assert_eq!(handles.len(), spares.len());
        for handle in handles {
            // The driver fills a handle with this before the call.
            assert!(
                !handle.windows(8).any(|bytes| bytes == [0xa5; 8]),
                "unwritten: {handle:x?}"
            );
        }
        let link = rank.link();
        let region = link.register(KIB);
        for (listener, _) in spares {
            assert!(listener.accept().unwrap().is_none());
            listener.close().unwrap();
            link.one(&region, KIB);
        }
    });
}

#[rstest]
fn devices_describe_themselves(#[values(Verbs, SoftRoce, Tcp, TcpV6)] ground: Ground) {
    on_ranks(1, ground, Env::default(), |rank| {
        let plugin = rank.plugin();
        assert_eq!(plugin.name(), "braid");
        let mut names = BTreeSet::new();
        for device in 0..plugin.devices().unwrap() {
            let properties = plugin.properties(device).unwrap();
            assert!(names.insert(properties.name.clone()), "{properties:?}");
            assert_eq!(properties.ptr_support & 1, 1, "host memory");
            let can_say = table().is_none_or(|version| version >= 8);
            assert_eq!(
                properties.reg_is_global,
                i32::from(can_say && !ground.is_tcp())
            );
            assert_eq!(properties.max_recvs, 8);
            assert_eq!(
                (properties.net_device_type, properties.net_device_version),
                (0, 0)
            );
            assert!(
                properties.speed > 0 && properties.port >= 0,
                "{properties:?}"
            );
            assert!(
                properties.max_comms > 0 && properties.latency >= 0.0,
                "{properties:?}"
            );
        }
        assert!(!names.is_empty());
    });
}
