//! Machines as clusters really have them. The addresses are invented and never connected to.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::path::Path;

use braid_verbs::sys::*;
use braid_verbs::{GidEntry, GidType};

use super::survey::{Found, Selection, select};
use super::*;
use crate::settings::Settings;

/// Odd slots are RoCE v2 and even ones v1, unless `swapped`.
fn table(slots: &[(u8, &str)], swapped: bool) -> Vec<GidEntry> {
    let entry = |&(index, address): &(u8, &str)| GidEntry {
        index,
        gid: address.parse::<Ipv6Addr>().unwrap().octets(),
        kind: Some(if (index % 2 == 1) != swapped {
            GidType::RoceV2
        } else {
            GidType::RoceV1
        }),
    };
    slots.iter().map(entry).collect()
}

const USUAL: [(u8, &str); 4] = [
    (0, "fe80::1"),
    (1, "fe80::1"),
    (2, "::ffff:192.0.2.1"),
    (3, "::ffff:192.0.2.1"),
];

fn roce(device: &str, gids: Vec<GidEntry>) -> Found {
    let attributes = ibv_port_attr {
        state: IBV_PORT_ACTIVE,
        link_layer: IBV_LINK_LAYER_ETHERNET,
        lid: 7,
        ..Default::default()
    };
    Found {
        device: device.into(),
        number: 1,
        attributes,
        gids,
        sysfs: "/nonexistent".into(),
        ..Found::default()
    }
}

fn selected(ports: &[Found], settings: &[(&str, &str)]) -> Selection {
    select(ports, &Settings::with(settings).0)
}

fn gid_indices(selection: &Selection) -> Vec<u8> {
    let gids = selection.chosen.iter().flat_map(|port| &port.gid);
    gids.map(|gid| gid.index).collect()
}

fn names(selection: &Selection) -> Vec<&str> {
    selection
        .chosen
        .iter()
        .map(|port| port.properties.name.as_str())
        .collect()
}

#[test]
fn a_link_local_gid_is_used_only_if_forced_and_then_with_a_warning() {
    let ports = [roce("mlx5_0", table(&USUAL, false))];
    let automatic = selected(&ports, &[]);
    assert_eq!(
        (gid_indices(&automatic), automatic.warnings.len()),
        (vec![3], 0)
    );
    assert_eq!(
        automatic.chosen[0].link_layer,
        LinkLayer::Roce,
        "in spite of its LID"
    );
    let forced = selected(&ports, &[("NCCL_IB_GID_INDEX", "1")]);
    assert_eq!(gid_indices(&forced), [1]);
    assert!(
        forced.warnings[0].contains("3: ::ffff:192.0.2.1 v2"),
        "{:?}",
        forced.warnings
    );
}

#[test]
fn an_iwarp_port_is_not_taken_for_roce() {
    let selection = selected(
        &[Found {
            is_iwarp: true,
            ..roce("cxgb4_0", table(&USUAL, false))
        }],
        &[],
    );
    assert_eq!(
        selection.chosen[0].gid,
        Err("cxgb4_0 is unusable: it is iWARP".into())
    );
}

#[test]
fn empty_slots_do_not_stop_the_scan() {
    let pod = table(&[(6, "::ffff:192.0.2.1"), (7, "::ffff:192.0.2.1")], false);
    assert_eq!(gid_indices(&selected(&[roce("mlx5_0", pod)], &[])), [7]);
}

#[test]
fn each_port_has_its_own_gid_and_a_forced_empty_slot_is_refused_with_the_table() {
    let other = table(&[(5, "::ffff:192.0.2.2"), (6, "::ffff:192.0.2.2")], true);
    let ports = [roce("mlx5_0", table(&USUAL, false)), roce("mlx5_1", other)];
    assert_eq!(gid_indices(&selected(&ports, &[])), [3, 6]);
    let forced = selected(&ports, &[("NCCL_IB_GID_INDEX", "3")]);
    assert_eq!(gid_indices(&forced), [3]);
    let why = forced.chosen[1].gid.as_ref().unwrap_err();
    assert!(
        why.contains("empty slot; in use: [5: ::ffff:192.0.2.2 v1, 6: "),
        "{why}"
    );
}

#[test]
fn family_version_and_range_steer_the_choice() {
    let more = [(5, "2001:db8::1"), (7, "::ffff:198.51.100.1")];
    let ports = [roce("mlx5_0", table(&[&USUAL[..], &more].concat(), false))];
    for (setting, index, warnings) in [
        (("NCCL_IB_ADDR_FAMILY", "af_inet6"), 5, 0),
        (("NCCL_IB_ROCE_VERSION_NUM", "1"), 2, 0),
        (("NCCL_IB_ADDR_RANGE", "198.51.100.9/24"), 7, 0),
        (("NCCL_IB_ADDR_RANGE", "203.0.113.0/24"), 3, 1),
    ] {
        let selection = selected(&ports, &[setting]);
        assert_eq!(
            (gid_indices(&selection), selection.warnings.len()),
            (vec![index], warnings),
            "{setting:?}"
        );
    }
}

#[test]
fn an_address_is_found_again_wherever_it_returns() {
    let (settings, _) = Settings::with(&[]);
    let known = table(&USUAL, false)[3];
    let index = |slots: &[(u8, &str)]| {
        gid::find_again(&known, &table(slots, false), &settings).map(|entry| entry.index)
    };
    assert_eq!(
        index(&[(3, "::ffff:198.51.100.1"), (9, "::ffff:192.0.2.1")]),
        Some(9)
    );
    assert_eq!(index(&[(1, "fe80::1"), (5, "::ffff:192.0.2.77")]), Some(5));
    assert_eq!(index(&USUAL[..2]), None);
}

#[test]
fn infiniband_takes_the_routable_gid_if_it_has_one() {
    let index = |second| {
        let gids = table(&[(0, "fe80::1"), (1, second)], false);
        gid::choose_infiniband(&gids, &Settings::with(&[]).0)
            .unwrap()
            .0
            .index
    };
    assert_eq!([index("fec0:0:2a:1::1"), index("fec0:0:0:1::1")], [1, 0]);
}

#[test]
fn a_prefix_that_matches_more_than_was_meant_or_nothing_draws_a_warning() {
    let ports = ["mlx5_1", "mlx5_10", "mlx5_11"].map(|name| roce(name, table(&USUAL, false)));
    let prefix = selected(&ports, &[("NCCL_IB_HCA", "mlx5_1:1")]);
    assert_eq!(names(&prefix).len(), 3);
    assert!(
        prefix.warnings[0].contains("mlx5_1, mlx5_10, mlx5_11"),
        "{:?}",
        prefix.warnings
    );
    let exact = selected(&ports, &[("NCCL_IB_HCA", "=mlx5_1:1:2:3,mlx5_2")]);
    assert_eq!(names(&exact), ["mlx5_1"]);
    assert_eq!(exact.warnings, ["NCCL_IB_HCA: \"mlx5_2\" matches no port"]);
    let Properties { rail, plane, .. } = exact.chosen[0].properties;
    assert_eq!((rail, plane), (Some(2), Some(3)));
    assert_eq!(
        selected(&ports, &[("NCCL_IB_HCA", "mlx5")]).warnings,
        [""; 0]
    );
}

/// A port whose device is the PCI function `bus_id`.
fn on_bus(root: &Path, name: &str, bus_id: &str) -> Found {
    let (function, sysfs) = (root.join("pci0000:00").join(bus_id), root.join(name));
    std::fs::create_dir_all(&function).unwrap();
    std::fs::create_dir_all(sysfs.join("ports/1")).unwrap();
    std::fs::write(sysfs.join("ports/1/rate"), "800 Gb/sec (4X XDR)\n").unwrap();
    std::os::unix::fs::symlink(function, sysfs.join("device")).unwrap();
    Found {
        sysfs,
        ..roce(name, table(&USUAL, false))
    }
}

#[test]
fn a_cards_functions_share_a_path_and_differ_in_port() {
    let root = tempfile::tempdir().unwrap();
    let functions = [
        ("d", "0000:5e:00.0"),
        ("c", "0000:3b:01.2"),
        ("b", "0000:3b:00.1"),
        ("a", "0000:3b:00.0"),
    ];
    let ports = functions.map(|(name, bus_id)| on_bus(root.path(), name, bus_id));
    let described = |settings| {
        let chosen = selected(&ports, settings)
            .chosen
            .into_iter()
            .map(|port| port.properties);
        let line = |p: Properties| {
            format!(
                "{} {} {} {}",
                p.name,
                p.pci_path.unwrap().rsplit('/').next().unwrap(),
                p.port,
                p.megabits
            )
        };
        chosen.map(line).collect::<Vec<_>>()
    };
    assert_eq!(
        described(&[]),
        [
            "a 0000:3b:00.0 1 800000",
            "b 0000:3b:00.0 2 800000",
            "c 0000:3b:00.0 3 800000",
            "d 0000:5e:00.0 1 800000"
        ]
    );
    let apart = described(&[
        ("NCCL_IB_MERGE_VFS", "0"),
        ("NCCL_IB_DEVICE_PCI_ORDER", "0"),
    ]);
    assert_eq!(
        apart[..2],
        ["d 0000:5e:00.0 1 800000", "c 0000:3b:01.2 1 800000"]
    );
}

#[test]
fn peer_memory_is_seen_as_either_vendors_library_sees_it() {
    let (kfd, built_in) = (
        ("dev/kfd", ""),
        "0000 T ib_register_peer_memory_client\t[ib_uverbs]\n",
    );
    let mere_name = "0000 r __ksymtab_ib_register_peer_memory_client\n";
    for (files, is_forced, expected) in [
        (&[][..], 0, false),
        (&[("sys/module/nvidia_peermem/version", "1")], 0, true),
        (
            &[("sys/kernel/mm/memory_peers/amdkfd/version", "1")],
            0,
            true,
        ),
        (&[kfd, ("proc/kallsyms", built_in)], 0, true),
        (&[kfd, ("proc/kallsyms", mere_name)], 0, false),
        (&[("proc/kallsyms", built_in)], 0, false),
        (&[kfd], 1, true),
        (&[], 1, false),
    ] {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in files {
            std::fs::create_dir_all(root.path().join(file).parent().unwrap()).unwrap();
            std::fs::write(root.path().join(file), text).unwrap();
        }
        let (settings, _) = Settings::with(&[("RCCL_FORCE_ENABLE_GDRDMA", &is_forced.to_string())]);
        assert_eq!(
            Gpus::find(root.path(), &settings).peer_memory,
            expected,
            "{files:?}"
        );
    }
}

#[test]
fn every_port_that_is_left_out_has_its_true_reason() {
    let mut ports =
        Vec::from_iter((0..37).map(|nth| roce(&format!("p{nth}"), table(&USUAL, false))));
    ports[1].attributes.state = IBV_PORT_DOWN;
    ports[2].attributes.state = IBV_PORT_INIT;
    (ports[3].attributes, ports[3].failure) = (Default::default(), Some("I/O error".into()));
    let selection = selected(&ports, &[("NCCL_IB_HCA", "^=p0")]);
    let reasons = [
        (0, "NCCL_IB_HCA leaves out p0"),
        (1, "p1 is down"),
        (2, "p2 has a link, but no subnet manager has made it active"),
        (3, "cannot query p3: I/O error"),
        (
            36,
            "p36 is beyond the first 32 ports; choose with NCCL_IB_HCA",
        ),
    ];
    assert_eq!(
        selection.passed_over,
        reasons.map(|(at, why)| (at, why.into()))
    );
}

#[test]
fn members_pair_within_their_subnets() {
    let pairs = |sender: &[&str], receiver: &[&str]| {
        let parse = |side: &[&str]| {
            side.iter()
                .map(|ip| ip.parse().unwrap())
                .collect::<Vec<IpAddr>>()
        };
        pair_members(&parse(sender), &parse(receiver), 24)
    };
    let [a1, a2, b1, b2, c1, c2] = [
        "192.0.2.1",
        "192.0.2.2",
        "198.51.100.1",
        "198.51.100.2",
        "203.0.113.1",
        "2001:db8::1",
    ];
    assert_eq!(
        pairs(&[a1, b1], &[b2, a2]),
        [[0, 1], [1, 0]],
        "crossed rails"
    );
    assert_eq!(pairs(&[a1, a1], &[a2, a2]), [[0, 0], [1, 1]], "one subnet");
    assert_eq!(pairs(&[a1, b1], &[c1, c2]), [[0, 0], [1, 1]], "routed");
    assert_eq!(pairs(&[b1], &[a2, b2]), [[0, 1]], "one rail in common");
    assert_eq!(
        pairs(&[a1], &[a2, a2]),
        [[0, 0], [0, 1]],
        "one member to two"
    );
}

fn interfaces(machine: &[(&str, &str)], settings: &[(&str, &str)]) -> Vec<String> {
    let addresses = machine.iter().map(|&(name, subnet)| {
        let subnet: ipnet::IpNet = subnet.parse().unwrap();
        Interface {
            name: name.into(),
            address: SocketAddr::new(subnet.addr(), 0),
            subnet,
        }
    });
    let chosen = interface::choose(addresses.collect(), &Settings::with(settings).0);
    chosen
        .iter()
        .map(|found| format!("{} {}", found.name, found.address.ip()))
        .collect()
}

const MACHINE: [(&str, &str); 7] = [
    ("lo", "127.0.0.1/8"),
    ("docker0", "198.51.100.1/24"),
    ("veth0", "fe80::1/64"),
    ("eth0", "fe80::2/64"),
    ("eth0", "192.0.2.1/24"),
    ("eth0", "2001:db8::1/64"),
    ("lo", "::1/128"),
];

#[test]
fn routable_interfaces_come_before_bridges_and_loopback() {
    assert_eq!(interfaces(&MACHINE, &[]), ["eth0 192.0.2.1"]);
    assert_eq!(
        interfaces(&MACHINE, &[("NCCL_SOCKET_IFNAME", "^docker0")]),
        ["eth0 192.0.2.1"]
    );
    assert_eq!(interfaces(&MACHINE[5..], &[]), ["eth0 2001:db8::1"]);
    assert_eq!(interfaces(&MACHINE[..1], &[]), ["lo 127.0.0.1"]);
}

#[test]
fn infiniband_interfaces_then_the_roots_subnet_are_preferred() {
    let root = [("NCCL_COMM_ID", "198.51.100.9:29500")];
    assert_eq!(interfaces(&MACHINE, &root), ["docker0 198.51.100.1"]);
    assert_eq!(
        interfaces(
            &[&MACHINE[..], &[("ib0", "203.0.113.1/24")]].concat(),
            &root
        ),
        ["ib0 203.0.113.1"]
    );
}

#[test]
fn names_and_families_are_obeyed_without_fallback() {
    let v6 = [
        ("NCCL_SOCKET_FAMILY", "AF_INET6"),
        ("NCCL_SOCKET_IFNAME", "lo,eth"),
    ];
    assert_eq!(interfaces(&MACHINE, &v6), ["eth0 2001:db8::1", "lo ::1"]);
    assert_eq!(
        interfaces(&MACHINE, &[("NCCL_SOCKET_IFNAME", "=eth")]),
        [""; 0]
    );
}

#[test]
fn an_mlx5_without_its_locks_is_refused() {
    let ports = [Vendor::Mellanox, Vendor::Broadcom].map(|vendor| Found {
        vendor,
        ..roce("nic", table(&USUAL, false))
    });
    let chosen = selected(&ports, &[("MLX5_SINGLE_THREADED", "1")]).chosen;
    let why = chosen[0].gid.as_ref().err().unwrap();
    assert!(why.contains("MLX5_SINGLE_THREADED") && chosen[1].gid.is_ok());
}
