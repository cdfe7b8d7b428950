//! The receiver's side of set-up.

use std::sync::Arc;
use std::task::Waker;

use super::backstage::{Contacts, Facts};
use super::build::{Answerer, StreamTaker, watched_streams};
use super::channel::Channel;
use super::connection::{Connection, Kind};
use super::device::Device;
use super::door::Invitation;
use super::monitor::{Ticket, Watched};
use super::wire::{Frame, Handle, Introduction, Medium, Purpose, VERSIONS};
use crate::clock::Nanos;
use crate::connection::Receiver;
use crate::error::{Result, error};
use crate::settings::Transport;
use crate::telemetry::live::Direction;
use crate::transport::verbs::{ReceiveQueues, Resources, Shape};

/// Accepts connections from the holders of its handle.
pub struct Listener {
    device: Arc<Device>,
    /// Devices that may stand in if it is off the sender's subnet.
    alternatives: Vec<Arc<Device>>,
    invitation: Invitation,
    /// Senders that have greeted us, each with its version, and not yet introduced themselves.
    callers: Vec<(u16, Channel)>,
    building: Option<Connection>,
    _alarm: Option<Arc<Alarm>>,
}

/// Tells an owner that sleeps of each sender that arrives.
struct Alarm(Waker);

impl Watched for Alarm {
    fn attend(&self, _: bool) -> Option<Nanos> {
        self.0.wake_by_ref();
        None
    }
}

impl Listener {
    pub(super) fn new(
        device: Arc<Device>,
        alternatives: Vec<Arc<Device>>,
        waker: Option<Waker>,
    ) -> Result<(Self, Handle)> {
        let alarm = waker.map(|waker| Arc::new(Alarm(waker)));
        let ticket = alarm.as_ref().map(|alarm| {
            let ticket = Ticket::new()?;
            ticket.start(Arc::<Alarm>::downgrade(alarm));
            Ok(Arc::new(ticket))
        });
        let invitation = Invitation::new(device.interfaces(), ticket.transpose()?)?;
        let door = invitation
            .addresses()
            .next()
            .ok_or_else(|| error!(Internal, "a device without members"))?;
        let handle = Handle::new(door, &device.addresses(), invitation.token);
        Ok((
            Self {
                device,
                alternatives,
                invitation,
                callers: Vec::new(),
                building: None,
                _alarm: alarm,
            },
            handle,
        ))
    }

    /// Does what can be done now, and returns a receive half once one is ready.
    pub fn accept(&mut self) -> Result<Option<Connection>> {
        if self.building.is_none() {
            self.building = self.hear_callers()?;
        }
        let Some(connection) = self.building.take() else {
            return Ok(None);
        };
        match connection.advance_setup() {
            Ok(true) => return Ok(Some(connection)),
            Ok(false) => self.building = Some(connection),
            Err(why) if connection.end().has_heard_peer() => return Err(why),
            // Our welcome may have been lost, in which case the sender dials again.
            Err(_) => {}
        }
        Ok(None)
    }

    /// Whether a sender is part of the way in, so that only further calls of `accept` will show more.
    pub(crate) fn is_busy(&self) -> bool {
        self.building.is_some() || !self.callers.is_empty()
    }

    fn hear_callers(&mut self) -> Result<Option<Connection>> {
        self.invitation.hurry();
        while let Some((greeting, stream)) = self.invitation.next_arrival() {
            if greeting.purpose() == Some(Purpose::Connect) {
                self.callers
                    .push((greeting.version.get(), Channel::new(stream)));
            }
        }
        for index in (0..self.callers.len()).rev() {
            let (version, channel) = &mut self.callers[index];
            if !VERSIONS.contains(version) {
                let why = error!(
                    InvalidUsage,
                    "the sender speaks wire version {version} and the receiver, {}, {VERSIONS:?}; install one release of braid on both",
                    self.device.name()
                );
                self.callers
                    .remove(index)
                    .1
                    .send(&Frame::Refusal(why.to_string()));
                return Err(why);
            }
            let mut frames = Vec::new();
            match (channel.receive(&mut frames), frames.first()) {
                (Ok(()), None) => {}
                (Ok(()), Some(Frame::Hello(hello))) => {
                    let (version, channel) = self.callers.remove(index);
                    return self.welcome(hello, version, channel).map(Some);
                }
                // If it was the real sender, it dials again.
                _ => drop(self.callers.remove(index)),
            }
        }
        Ok(None)
    }

    fn welcome(
        &self,
        hello: &Introduction,
        version: u16,
        mut channel: Channel,
    ) -> Result<Connection> {
        let device = &self
            .device
            .clone()
            .or_nearer(&self.alternatives, &hello.addresses());
        let settings = &device.process.settings;
        let failover = hello.failover != 0;
        let prepare = || {
            let shape = agree(device, hello)?;
            let verbs = device.process.transport == Transport::Verbs;
            let resources = verbs
                .then(|| Resources::new(&device.ports(), shape))
                .transpose()?;
            let ticket = Arc::new(Ticket::new()?);
            Ok((
                shape,
                resources,
                Invitation::new(device.interfaces(), Some(ticket.clone()))?,
                ticket,
            ))
        };
        let prepared: Result<_> = prepare();
        let (shape, resources, invitation, ticket) =
            prepared.inspect_err(|why| channel.send(&Frame::Refusal(why.to_string())))?;
        let mut welcome = device.introduce(&invitation, shape, failover);
        if resources.is_none() {
            welcome.spare_lanes = hello.spare_lanes;
        }
        channel.send(&Frame::Welcome(welcome));

        let config = device.config(
            format!("{} <- {}", device.name(), hello.name()),
            failover,
            welcome.spare_lanes,
        );
        let plan = device.plan(hello, &welcome);
        let lane_members: Vec<_> = plan.iter().map(|&[_, own]| own).collect();
        let facts = Facts {
            device: device.clone(),
            gauge: device.gauge(Direction::Receive, hello, &lane_members, shape.lanes),
            lane_members,
            failover,
            flushes: resources.clone().filter(|_| !settings.skip_flush),
            label: 0.into(),
        };
        let contacts = Contacts {
            peer: device.peer(hello, version),
            channel,
            invitation,
            ticket,
            facts,
        };
        match resources {
            Some(resources) => {
                let builder = Answerer::new(resources.clone(), settings.clone(), shape.lanes);
                contacts.open(
                    Receiver::new(ReceiveQueues::new(resources), config)?,
                    builder,
                    Kind::VerbsReceive,
                )
            }
            None => {
                let half = Receiver::new(
                    watched_streams(welcome.all_lanes(), &contacts.ticket)?,
                    config,
                )?;
                contacts.open(half, StreamTaker::new(settings), Kind::TcpReceive)
            }
        }
    }
}

fn agree(device: &Device, hello: &Introduction) -> Result<Shape> {
    let medium = device.medium() as u8;
    if medium != hello.medium {
        return Err(error!(
            InvalidUsage,
            "the sender, {}, uses {} but the receiver, {}, uses {}; make them alike with NCCL_IB_HCA or NCCL_BRAID_TRANSPORT",
            hello.name(),
            Medium::name(hello.medium),
            device.name(),
            Medium::name(medium)
        ));
    }
    let wanted = Shape {
        lanes: hello.lanes.into(),
        depth: hello.depth.get().into(),
    };
    if !wanted.is_valid() {
        return Err(error!(
            Remote,
            "the sender, {}, asks for {wanted:?}",
            hello.name()
        ));
    }
    device.fit(wanted)
}
