//! A half's dealings with the world other than through its lanes: the set-up socket, the doors and
//! the building of lanes. None of it needs the turn on the connection.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::build::{Builder, Site};
use super::channel::Channel;
use super::connection::{Connection, Kind};
use super::device::Device;
use super::door::Invitation;
use super::link::{Peer, SetupSocket};
use super::monitor::Ticket;
use super::port_events::PortEvents;
use super::turns::{Shared, SharedHalf};
use super::wire::{Frame, Purpose};
use crate::clock::{self, Nanos};
use crate::connection::{Input, LaneOf, Link, Output};
use crate::error::{Doing, Result};
use crate::telemetry::Gauge;
use crate::transport::verbs::Resources;

/// What set-up settled about a half.
pub struct Facts {
    pub device: Arc<Device>,
    /// Each lane's member of the device.
    pub lane_members: Vec<usize>,
    pub failover: bool,
    /// On a receive half that flushes GPU memory.
    pub flushes: Option<Arc<Resources>>,
    /// What the weight log calls it.
    pub label: AtomicU64,
    /// `None` if telemetry is off.
    pub gauge: Option<Gauge>,
}

/// What a half has of its peer once they have introduced themselves.
pub struct Contacts {
    pub peer: Peer,
    pub channel: Channel,
    pub invitation: Invitation,
    pub ticket: Arc<Ticket>,
    pub facts: Facts,
}

impl Contacts {
    /// The connection has no lanes until its set-up is advanced.
    pub fn open<H: SharedHalf>(
        self,
        half: H,
        builder: impl Builder<LaneOf<H>> + 'static,
        kind: fn(Arc<Shared<H>>) -> Kind,
    ) -> Result<Connection> {
        let Self {
            peer,
            channel,
            invitation,
            ticket,
            facts,
        } = self;
        let backstage = Backstage {
            socket: SetupSocket::new(peer, channel, &ticket).doing("watch the set-up socket")?,
            builder: Box::new(builder),
            invitation,
            link: Link::Up,
            setup: Setup::Unheard,
            timer: Nanos::MAX,
            _port_events: facts.device.watch_ports()?,
        };

        Ok(Connection(kind(Shared::new(
            half, backstage, ticket, facts,
        ))))
    }
}

/// How far the peer has come since the introductions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Setup {
    Unheard,
    UnderWay,
    Refused(String),
    /// The sender has the lanes that it will start with.
    Established,
}

impl Setup {
    fn on_heard(&mut self) {
        if *self == Self::Unheard {
            *self = Self::UnderWay;
        }
    }
}

pub struct Backstage<Lane> {
    socket: SetupSocket,
    builder: Box<dyn Builder<Lane>>,
    pub invitation: Invitation,
    link: Link,
    pub setup: Setup,
    /// When `exchange` has work even if nothing happens.
    pub timer: Nanos,
    _port_events: Vec<Arc<PortEvents>>,
}

impl<Lane> Backstage<Lane> {
    pub fn establish(&mut self) {
        self.setup = Setup::Established;
        self.socket.queue(&Frame::Established);
        self.socket.flush();
    }

    /// Carries out `outputs`, and adds to `inputs` all that has come of them or from the peer.
    pub fn exchange(
        &mut self,
        outputs: Vec<Output<Lane>>,
        inputs: &mut Vec<Input<Lane>>,
        ticket: &Ticket,
        facts: &Facts,
    ) {
        let mut site = Site {
            socket: &mut self.socket,
            ticket,
            inputs,
            now: clock::now(),
        };
        let (mut builds, mut discarded) = (Vec::new(), Vec::new());
        for output in outputs {
            match output {
                Output::Note(note) => site.socket.queue(&Frame::Note(note)),
                Output::Build(id) => builds.push(id),
                Output::Discard(lane) => discarded.push(lane),
                Output::Weights(lanes) => facts.device.log_weights(
                    facts.label.load(Ordering::Relaxed),
                    &facts.lane_members,
                    &lanes,
                ),
            }
        }
        // A fence is waiting for the notes, and the rest is slow.
        site.socket.flush();
        drop(discarded);
        builds
            .into_iter()
            .for_each(|id| self.builder.begin(id, &mut site));

        while let Some((greeting, stream)) = self.invitation.next_arrival() {
            match greeting.purpose() {
                Some(Purpose::Relink) => site.socket.adopt(stream, ticket),
                Some(Purpose::Lane(id)) => {
                    self.setup.on_heard();
                    self.builder.on_stream(id, stream, &mut site);
                }
                Some(Purpose::Connect) | None => {}
            }
        }
        for frame in site.socket.receive() {
            if !matches!(frame, Frame::Unknown) {
                self.setup.on_heard();
            }
            match frame {
                Frame::Refusal(why) if self.setup == Setup::UnderWay => {
                    self.setup = Setup::Refused(why)
                }
                Frame::Note(note) => site.inputs.push(Input::Note(note)),
                Frame::Established => self.setup = Setup::Established,
                frame => self.builder.on_frame(frame, &mut site),
            }
        }
        site.now = clock::now();
        let timers = [
            site.socket.mend(ticket, site.now),
            self.builder.advance(&mut site),
        ];
        if std::mem::take(&mut self.socket.renewed) && self.setup == Setup::Established {
            self.socket.queue(&Frame::Established);
        }
        self.socket.flush();
        if self.link != self.socket.state() {
            self.link = self.socket.state();
            inputs.push(Input::Link(self.link));
        }
        self.timer = timers.into_iter().flatten().min().unwrap_or(Nanos::MAX);
    }
}
