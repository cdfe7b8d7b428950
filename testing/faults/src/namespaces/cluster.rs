//! Several machines on one switch, with a second network that stays healthy.

use std::process::Command;

use anyhow::{Context, Result};

use super::namespace::Namespace;
use super::network::{Network, SUBNETS};

const WIRE: &str = Network::INTERFACE;
const MANAGEMENT: &str = "management";

/// The state of the link between a machine and the switch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cable {
    Sound,
    /// In MB/s, each way.
    Slow(f64),
    /// It has a carrier, but the switch forwards nothing.
    Cut,
    Unplugged,
}

pub struct Cluster {
    machines: Vec<Namespace>,
    switch: Namespace,
}

impl Cluster {
    /// Each machine's: the one under test, then the one that stays healthy.
    pub const INTERFACES: [&str; 2] = [WIRE, MANAGEMENT];

    /// [`Network::obstacle`] says whether there can be one.
    pub fn new(machines: usize) -> Result<Self> {
        let cluster = Self {
            machines: (0..machines)
                .map(|_| Namespace::new())
                .collect::<Result<_, _>>()?,
            switch: Namespace::new()?,
        };
        let built = cluster.build();
        built.context("building a cluster, which needs iproute2")?;
        Ok(cluster)
    }

    fn build(&self) -> Result<()> {
        for (name, subnet) in Self::INTERFACES.into_iter().zip(SUBNETS) {
            self.switch
                .run(&format!("ip link add name {name} up type bridge"))?;
            for (number, machine) in self.machines.iter().enumerate() {
                self.switch.run(&format!(
                    "ip link add name {name}{number} mtu 9000 master {name} up type veth peer name {name} mtu 9000 netns {}",
                    machine.path()
                ))?;
                machine.run(&format!(
                    "ip address add {subnet}.{}/24 dev {name}
                     ip link set dev lo up
                     ip link set dev {name} up",
                    number + 1
                ))?;
            }
        }
        for (number, machine) in self.machines.iter().enumerate() {
            for name in Self::INTERFACES {
                machine.await_carrier(name, true)?;
                self.switch
                    .await_carrier(&format!("{name}{number}"), true)?;
            }
        }
        Ok(())
    }

    /// The first machine's address on the network that stays healthy.
    pub fn root() -> String {
        format!("{}.1", SUBNETS[1])
    }

    /// Makes the command run on a machine, with its lanes on the switch.
    pub fn enter(&self, machine: usize, command: &mut Command) -> Result<()> {
        command.env("NCCL_SOCKET_IFNAME", format!("={WIRE}"));
        Ok(self.machines[machine].enter(command)?)
    }

    pub fn set_cable(&self, machine: usize, cable: Cable) -> Result<()> {
        let port = format!("{WIRE}{machine}");
        let master = if cable == Cable::Cut {
            "nomaster".into()
        } else {
            format!("master {WIRE}")
        };
        let is_plugged = cable != Cable::Unplugged;
        let state = if is_plugged { "up" } else { "down" };
        self.switch
            .run(&format!("ip link set dev {port} {master} {state}"))?;
        for (end, device) in [
            (&self.switch, port.as_str()),
            (&self.machines[machine], WIRE),
        ] {
            end.run(&match cable {
                Cable::Slow(rate) => {
                    let bits = (rate * 8e6) as u64;
                    format!(
                        "tc qdisc replace dev {device} root tbf rate {bits} burst 32k limit 256k"
                    )
                }
                _ => format!("tc qdisc replace dev {device} root noqueue"),
            })?;
            end.await_carrier(device, is_plugged)?;
        }
        Ok(())
    }

    /// Has the switch drop everything between two machines.
    pub fn cut_link(&self, a: usize, b: usize) -> Result<()> {
        let ports = format!("{{ \"{WIRE}{a}\", \"{WIRE}{b}\" }}");
        self.drop_packets(&format!("iifname {ports} oifname {ports}"))
    }

    /// Has the switch drop the streams from a quarter of all source ports, as one dead path of
    /// four would. They are those for which `port & 6 == 2`.
    pub fn kill_a_path(&self) -> Result<()> {
        self.drop_packets(&format!(
            "iifname \"{WIRE}*\" tcp flags & (syn | ack) == syn tcp sport & 6 == 2"
        ))
    }

    fn drop_packets(&self, which: &str) -> Result<()> {
        let script = format!(
            "nft 'add table bridge switch
                  add chain bridge switch forward {{ type filter hook forward priority 0; }}
                  add rule bridge switch forward {which} drop'"
        );
        self.switch.run(&script).map(drop)
    }
}
