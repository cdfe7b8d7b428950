//! A NIC's counters of pauses, congestion, retransmissions and errors.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use super::netdev;
use crate::device::Port;

/// By the driver's names.
pub type Counters = BTreeMap<String, u64>;

/// Drivers name their counters as they like, so they are known by these parts.
const TELLING: [&str; 21] = [
    // Pauses.
    "pause",
    "pfc",
    "xoff",
    "xmit_wait",
    // Congestion.
    "cnp",
    "ecn",
    "congest",
    "allowance_exceeded",
    "slow_restart",
    // Retransmissions.
    "retrans",
    "retry",
    "timeout",
    "out_of_seq",
    "oos",
    "duplicate",
    "nak",
    // Losses and errors.
    "discard",
    "drop",
    "err",
    "out_of_buffer",
    "link_down",
];

fn is_telling(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let starts_a_word = |part| name.starts_with(part) || name.contains(&format!("_{part}"));
    TELLING.into_iter().any(starts_a_word)
}

pub fn read_number(file: &Path) -> Option<u64> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

fn of_directory(directory: &Path) -> impl Iterator<Item = (String, u64)> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| {
        let name = entry.file_name().into_string().ok();
        // Reading one can take a firmware command, so the name is looked at first.
        Some((
            name.filter(|name| is_telling(name))?,
            read_number(&entry.path())?,
        ))
    })
}

pub fn of_interface(name: &str) -> Counters {
    let kernel = of_directory(&Path::new("/sys/class/net").join(name).join("statistics"));
    let driver = netdev::statistics(name).into_iter().flatten();
    kernel
        .chain(driver.filter(|(name, _)| is_telling(name)))
        .collect()
}

pub fn of_port(port: &Port) -> Counters {
    let device = port.domain.context().sysfs();
    let mut counters = of_port_directory(&device.join(format!("ports/{}", port.number)));
    let interface = interface_of(device, port.number);
    counters.extend(interface.iter().flat_map(|name| of_interface(name)));
    counters
}

fn of_port_directory(port: &Path) -> Counters {
    let kinds = ["counters", "hw_counters"].into_iter();
    kinds
        .flat_map(|kind| of_directory(&port.join(kind)))
        .collect()
}

/// The Ethernet interface under a RoCE port, which counts its pause frames.
pub fn interface_of(device: &Path, port: u8) -> Option<String> {
    let slots = device.join(format!("ports/{port}/gid_attrs/ndevs"));
    let name = (0..=u8::MAX).find_map(|slot| fs::read_to_string(slots.join(slot.to_string())).ok());
    Some(name?.trim().to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ports_telling_counters_are_read_from_both_directories() {
        let device = tempfile::tempdir().unwrap();
        let port = device.path().join("ports/1");
        for (file, text) in [
            ("counters/port_xmit_wait", "7\n"),
            ("counters/port_xmit_data", "100\n"),
            ("counters/symbol_error", "N/A (no PMA)\n"),
            ("hw_counters/np_cnp_sent", "3\n"),
            ("hw_counters/local_ack_timeout_err", "0\n"),
            ("hw_counters/interrupts", "9\n"),
            ("gid_attrs/ndevs/2", "ens3\n"),
        ] {
            fs::create_dir_all(port.join(file).parent().unwrap()).unwrap();
            fs::write(port.join(file), text).unwrap();
        }
        let read: Vec<_> = of_port_directory(&port).into_iter().collect();
        let expected = [
            ("local_ack_timeout_err", 0),
            ("np_cnp_sent", 3),
            ("port_xmit_wait", 7),
        ];
        assert_eq!(read, expected.map(|(name, count)| (name.to_owned(), count)));
        assert_eq!(interface_of(device.path(), 1).as_deref(), Some("ens3"));
    }
}
