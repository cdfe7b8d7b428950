//! How far apart two NICs are in a machine, and so whether one may write to the other's GPU.

use std::path::Path;

use super::properties::{Properties, is_bus_id};

/// What they share, nearest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Distance {
    /// Traffic between them need not pass the processor.
    Switch,
    RootComplex,
    NumaNode,
    Machine,
}

impl Distance {
    /// From any of a device's members.
    pub fn farthest(members: &[&Properties], other: &Properties) -> Self {
        let paths = members
            .iter()
            .map(|it| it.pci_path.as_ref().zip(other.pci_path.as_ref()));
        let distances = paths.map(|it| it.map_or(Self::Machine, |(a, b)| Self::between(a, b)));
        distances.max().unwrap_or(Self::Machine)
    }

    /// Sysfs paths lead from a root complex through each bridge.
    fn between(a: &str, b: &str) -> Self {
        let shared = a.split('/').zip(b.split('/')).take_while(|(a, b)| a == b);
        let node = |path: &str| std::fs::read(Path::new(path).join("numa_node")).ok();
        match shared.last().map_or("", |(name, _)| name) {
            name if is_bus_id(name) => Self::Switch,
            name if name.starts_with("pci") && name.contains(':') => Self::RootComplex,
            _ if node(a).is_some() && node(a) == node(b) => Self::NumaNode,
            _ => Self::Machine,
        }
    }

    /// LL128 needs each line of 128 bytes to land whole, and NCCL trusts only switches with that. Where
    /// it uses LL128, a device shares a switch with its GPU, and so does any NIC on that switch.
    pub fn suits_ll128(self) -> bool {
        self == Self::Switch
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_the_bridges_that_two_functions_share() {
        let root = tempfile::tempdir().unwrap();
        let function = |path: &str, node: &str| {
            let path = root.path().join(path);
            std::fs::create_dir_all(&path).unwrap();
            std::fs::write(path.join("numa_node"), node).unwrap();
            path.to_str().unwrap().to_owned()
        };
        let own = function(
            "pci0000:10/0000:10:01.0/0000:11:00.0/0000:12:00.0/0000:13:00.0",
            "0",
        );
        for (path, node, expected) in [
            (
                "pci0000:10/0000:10:01.0/0000:11:00.0/0000:12:01.0/0000:14:00.0",
                "0",
                Distance::Switch,
            ),
            (
                "pci0000:10/0000:10:02.0/0000:15:00.0",
                "0",
                Distance::RootComplex,
            ),
            (
                "pci0000:20/0000:20:01.0/0000:21:00.0",
                "0",
                Distance::NumaNode,
            ),
            (
                "pci0000:80/0000:80:01.0/0000:81:00.0",
                "1",
                Distance::Machine,
            ),
        ] {
            assert_eq!(Distance::between(&own, &function(path, node)), expected);
        }
    }
}
