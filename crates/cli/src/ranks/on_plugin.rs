//! A rank that sends through a plugin's table.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use braid_host::{Handle, Listener, Plugin, Properties};

use super::protocol::{Introduction, Order, Reply};
use super::rank::{Rank, introduce};
use crate::measure::{Carrier, ConnectionPair, GpuMemory, Role};

pub struct OnPlugin {
    plugin: Plugin,
    device: i32,
    properties: Properties,
    listener: Option<Listener>,
    connections: Option<ConnectionPair>,
}

impl OnPlugin {
    pub fn open(plugin: Plugin, device: i32) -> Result<(Box<dyn Rank>, Introduction)> {
        let name = plugin.name();
        let devices = (0..plugin.devices()?)
            .map(|index| Ok(format!("{index} ({})", plugin.properties(index)?.name)))
            .collect::<Result<Vec<_>>>()?;
        ensure!(
            !devices.is_empty(),
            "{name} found no device; run with NCCL_DEBUG=INFO to see why"
        );
        ensure!(
            usize::try_from(device).is_ok_and(|index| index < devices.len()),
            "there is no device {device}; {name} has {}",
            devices.join(", ")
        );
        let properties = plugin.properties(device)?;
        // Of braid's transports, only verbs has registrations that hold for every connection.
        let transport = match properties.reg_is_global {
            0 => "TCP",
            _ => "verbs",
        };
        let carrier = Carrier {
            transport: (name == "braid").then(|| transport.into()),
            plugin: name,
            device: properties.name.clone(),
            lanes: None,
        };
        let rank = Self {
            plugin,
            device,
            properties,
            listener: None,
            connections: None,
        };
        Ok((Box::new(rank), introduce(carrier, plugin.can_kill_lanes())?))
    }

    /// The parent keeps the time.
    fn connect(&mut self, role: Role, handle: &[u8]) -> Result<Reply> {
        let listener = self.listener.take().context("not listening")?;
        let handle = Handle(handle.try_into()?);
        let connect = || {
            self.plugin
                .connect_within(self.device, handle, Duration::MAX)
        };
        let accept = || listener.accept_within(Duration::MAX);
        // One connection after the other: where a fabric deals out its paths in turn, two made at
        // once would each get only some of them.
        let (sender, receiver) = match role {
            Role::Leader => (connect()?, accept()?),
            Role::Follower => {
                let receiver = accept()?;
                (connect()?, receiver)
            }
        };
        let lanes = sender.lane_count().ok();
        self.connections = Some(ConnectionPair::new(role, sender, receiver));
        Ok(Reply::Connected { lanes })
    }

    fn connections(&mut self) -> Result<&mut ConnectionPair> {
        self.connections.as_mut().context("not connected")
    }

    fn disconnect(&mut self) -> Result<()> {
        self.connections
            .take()
            .map_or(Ok(()), ConnectionPair::close)
    }
}

impl Rank for OnPlugin {
    fn execute(&mut self, order: Order) -> Result<Reply> {
        Ok(match order {
            Order::Listen => {
                let (listener, Handle(handle)) = self.plugin.listen(self.device)?;
                self.listener = Some(listener);
                let handle = handle.to_vec();
                Reply::Listening { handle }
            }
            Order::Connect { role, handle } => self.connect(role, &handle)?,
            Order::ConnectToSelf => {
                let (sender, receiver) = self.plugin.pair(self.device, Duration::MAX)?;
                let lanes = sender.lane_count().ok();
                self.connections = Some(ConnectionPair::to_self(sender, receiver));
                Reply::Connected { lanes }
            }
            Order::UseMemory(choice) => {
                let open = |choice| GpuMemory::open(&choice, self.properties.ptr_support);
                let memory = choice.map(open).transpose()?;
                let description = memory
                    .as_ref()
                    .map_or("host memory".into(), GpuMemory::describe);
                self.connections()?.use_memory(memory);
                Reply::UsingMemory(description)
            }
            Order::Flood(part, watching) => Reply::Flooded(self.connections()?.stream(
                &part.work,
                &part.style,
                watching,
            )?),
            Order::PingPong(part) => {
                Reply::Bounced(self.connections()?.bounce(&part.work, &part.style)?)
            }
            Order::Disconnect => self.disconnect().map(|()| Reply::Disconnected)?,
            Order::Open { .. } | Order::Join { .. } | Order::Close => bail!("already open"),
        })
    }

    fn close(mut self: Box<Self>) -> Result<()> {
        self.disconnect()
    }
}
