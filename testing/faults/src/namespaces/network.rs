//! Two machines and a router between them, as network namespaces.
//!
//! The router deals new TCP streams to its paths in turn, or by chance.

use std::process::Command;

use anyhow::{Context, Result};

use super::namespace::Namespace;
use crate::End;

/// What the router does with a path's packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Treatment {
    Forward,
    Drop,
    /// One packet in a hundred is dropped, at random.
    Lose,
    /// Streams can be opened, but are reset at their next packet.
    Reset,
    /// A firewall answers every packet with a reset.
    Refuse,
}

pub struct Network {
    machines: [Namespace; 2],
    router: Namespace,
    paths: usize,
    /// The router's ports whose output has the paths' rates.
    shaped: &'static [&'static str],
}

/// Ranges reserved for documentation. A machine is `.2` and the router `.1`.
pub(super) const SUBNETS: [&str; 2] = ["192.0.2", "198.51.100"];

impl Network {
    /// Each machine's only interface.
    pub const INTERFACE: &str = "wire";

    /// Why this machine cannot have a network, if it cannot.
    pub fn obstacle() -> Option<String> {
        let cause = Namespace::new().err()?;
        Some(format!("network namespaces need root: {cause}"))
    }

    /// `rates` are those of the paths towards the receiver, in MB/s with headers.
    pub fn new(rates: &[f64]) -> Result<Self> {
        Self::shaping(&["port1"], rates, 1 << 20)
    }

    /// The same, with those rates in both directions. The paths share 16 MiB of queue each way, so
    /// that one path as fast as several also holds as much.
    pub fn duplex(rates: &[f64]) -> Result<Self> {
        Self::shaping(&["port0", "port1"], rates, (16 << 20) / rates.len().max(1))
    }

    fn shaping(shaped: &'static [&'static str], rates: &[f64], queue: usize) -> Result<Self> {
        let network = Self {
            machines: [Namespace::new()?, Namespace::new()?],
            router: Namespace::new()?,
            paths: rates.len(),
            shaped,
        };
        let built = network.build(rates, queue);
        built.context("building a network, which needs iproute2 and nftables")?;
        Ok(network)
    }

    /// `queue` is each path's, in bytes.
    fn build(&self, rates: &[f64], queue: usize) -> Result<()> {
        let wire = Self::INTERFACE;
        for (port, (machine, subnet)) in self.machines.iter().zip(SUBNETS).enumerate() {
            self.router.run(&format!(
                "ip link add name port{port} mtu 9000 type veth peer name {wire} mtu 9000 netns {}
                 ip address add {subnet}.1/24 dev port{port}
                 ip link set dev port{port} up",
                machine.path()
            ))?;
            machine.run(&format!(
                "ip address add {subnet}.2/24 dev {wire}
                 ip link set dev lo up
                 ip link set dev {wire} up
                 ip route add default via {subnet}.1"
            ))?;
        }
        let mut script = format!(
            "echo 1 >/proc/sys/net/ipv4/ip_forward
             nft 'add table ip router
                  add chain ip router forward {{ type filter hook forward priority 0; }}
                  add rule ip router forward ct state invalid drop
                  add rule ip router forward ct mark 0 ct mark set numgen inc mod {} offset 1
                 ",
            self.paths
        );
        for path in 0..self.paths {
            let mark = path + 1;
            script += &format!(
                "add chain ip router path{path}
                 add rule ip router forward ct mark {mark} meta priority set \"1:{mark}\" jump path{path}
                "
            );
        }
        let mut classes = String::new();
        for port in self.shaped {
            classes += &format!("tc qdisc add dev {port} root handle 1: htb\n");
            for (path, rate) in rates.iter().enumerate() {
                let (mark, class) = (path + 1, class(port, path, *rate));
                classes += &format!(
                    "tc class add {class}
                     tc qdisc add dev {port} parent 1:{mark} bfifo limit {queue}
                    "
                );
            }
        }
        self.router.run(&format!(
            "{script}'\n{classes}echo 1 >/proc/sys/net/netfilter/nf_conntrack_tcp_be_liberal"
        ))?;
        let mut machines = self.machines.iter();
        machines.try_for_each(|machine| machine.await_carrier(wire, true))
    }

    /// From now on each new stream takes a path by chance, as it would behind a hash.
    pub fn deal_by_chance(&self) -> Result<()> {
        let rule = format!(
            "ct mark 0 ct mark set numgen random mod {} offset 1",
            self.paths
        );
        let script = format!("nft 'insert rule ip router forward {rule}'");
        self.router.run(&script).map(drop)
    }

    /// From now on the router drops packets of over 1,500 bytes, and sends no ICMP.
    pub fn drop_large_packets(&self) -> Result<()> {
        let mut script = "nft 'add chain ip router output { type filter hook output priority 0; }
                               add rule ip router output ip protocol icmp drop'\n"
            .to_owned();
        for (port, subnet) in SUBNETS.iter().enumerate() {
            script += &format!("ip route replace {subnet}.0/24 dev port{port} mtu lock 1500\n");
        }
        self.router.run(&script).map(drop)
    }

    /// Runs a shell script on a machine.
    pub fn run(&self, end: End, script: &str) -> Result<String> {
        self.machines[end as usize].run(script)
    }

    /// Makes the command run on one of the machines.
    pub fn enter(&self, end: End, command: &mut Command) -> Result<()> {
        command.env("NCCL_SOCKET_IFNAME", format!("={}", Self::INTERFACE));
        Ok(self.machines[end as usize].enter(command)?)
    }

    pub fn treat(&self, path: usize, treatment: Treatment) -> Result<()> {
        let rule = match treatment {
            Treatment::Forward => "accept",
            Treatment::Drop => "drop",
            Treatment::Lose => "numgen random mod 100 == 0 drop",
            Treatment::Reset => "tcp flags & (syn | rst) == 0 reject with tcp reset",
            Treatment::Refuse => "tcp flags & rst == 0 reject with tcp reset",
        };
        let chain = format!("ip router path{path}");
        let script = format!("nft 'flush chain {chain}; add rule {chain} {rule}'");
        self.router.run(&script).map(drop)
    }

    /// In MB/s.
    pub fn set_rate(&self, path: usize, rate: f64) -> Result<()> {
        let change = |port: &&str| format!("tc class change {}\n", class(port, path, rate));
        let script: String = self.shaped.iter().map(change).collect();
        self.router.run(&script).map(drop)
    }

    pub fn treat_all(&self, treatment: Treatment) -> Result<()> {
        (0..self.paths).try_for_each(|path| self.treat(path, treatment))
    }

    /// Pulls a machine's cable, or plugs it in again.
    pub fn set_link_up(&self, end: End, up: bool) -> Result<()> {
        let state = if up { "up" } else { "down" };
        let script = format!("ip link set dev port{} {state}", end as usize);
        self.router.run(&script).map(drop)
    }

    /// Makes each of a machine's open streams fail at once.
    pub fn abort_streams(&self, end: End) -> Result<()> {
        let script = "ss --kill --tcp --numeric state established";
        self.machines[end as usize].run(script).map(drop)
    }

    pub fn open_streams(&self, end: End) -> Result<usize> {
        let script = "ss --no-header --tcp --numeric state established";
        Ok(self.machines[end as usize].run(script)?.lines().count())
    }

    /// What a path has carried towards the receiver.
    pub fn bytes(&self, path: usize) -> Result<u64> {
        let script = format!("tc -s class show dev port1 classid 1:{}", path + 1);
        let report = self.router.run(&script)?;
        let mut words = report.split_whitespace().skip_while(|&word| word != "Sent");
        Ok(words.nth(1).context("tc gave no count")?.parse()?)
    }
}

/// A path's shaper, in `tc`'s words.
fn class(port: &str, path: usize, rate: f64) -> String {
    let (mark, bits) = (path + 1, (rate * 8e6) as u64);
    format!(
        "dev {port} parent 1: classid 1:{mark} htb rate {bits} burst 128k cburst 128k quantum 9000"
    )
}
