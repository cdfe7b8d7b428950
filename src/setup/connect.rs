//! The sender's side of set-up.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;

use super::backstage::{Contacts, Facts};
use super::build::{Offerer, StreamDialler, watched_streams};
use super::channel::Channel;
use super::connection::{Connection, Kind};
use super::device::Device;
use super::dial::Dial;
use super::door::Invitation;
use super::monitor::Ticket;
use super::wire::{Frame, Greeting, Handle, Introduction, Purpose, VERSIONS};
use crate::clock::{self, MILLISECOND, Nanos, SECOND};
use crate::connection::Sender;
use crate::error::{Error, Result, error};
use crate::limits::MAX_MEMBERS;
use crate::schedule::Scheduler;
use crate::settings::Transport;
use crate::telemetry::live::Direction;
use crate::transport::verbs::{Resources, SendQueues, Shape};

/// How long a dial may go unanswered. The peer's host may take any time to accept.
const FIRST_DIAL_TIME: Nanos = 60 * SECOND;

/// Retries if no setting says. The listener existed before its handle did, so a refusal is very
/// likely final, whereas a route may still be coming up.
const RETRIES_IF_REFUSED: u32 = 2;
const RETRIES_IF_UNREACHABLE: u32 = 34;

enum Stage {
    Pausing { until: Nanos },
    Dialling(Dial),
    Introducing(Channel),
    Building(Connection),
    Over(Error),
}

/// A connection in the making. Dropping it abandons it.
pub struct Connecting {
    device: Arc<Device>,
    door: SocketAddr,
    greeting: Greeting,
    hello: Introduction,
    ticket: Arc<Ticket>,
    invitation: Option<Invitation>,
    stage: Stage,
    retries: u32,
    traffic_class: Option<u8>,
    most_lanes: usize,
}

impl Connecting {
    pub(super) fn new(
        device: Arc<Device>,
        handle: Handle,
        traffic_class: Option<u8>,
        lanes_per_member: usize,
    ) -> Result<Self> {
        let settings = &device.process.settings;
        let peer_members = usize::from(handle.members).min(MAX_MEMBERS);
        let most_lanes = lanes_per_member * device.members.len().max(peer_members);
        let lanes = device.wanted_lanes(peer_members).min(most_lanes);
        let shape = device.fit(Shape::ideal(lanes))?;
        let ticket = Arc::new(Ticket::new()?);
        let invitation = Invitation::new(device.interfaces(), Some(ticket.clone()))?;
        let version = handle
            .newest_version
            .get()
            .clamp(*VERSIONS.start(), *VERSIONS.end());
        let mut hello = device.introduce(&invitation, shape, settings.failover);
        hello.spare_lanes = (device.most_lanes(peer_members).min(most_lanes) - lanes) as u8;
        Ok(Self {
            door: device.members[0].interface.scoped(handle.door.into()),
            greeting: Greeting::new(version, handle.token, Purpose::Connect),
            hello,
            ticket,
            invitation: Some(invitation),
            stage: Stage::Pausing { until: 0 },
            retries: 0,
            traffic_class,
            most_lanes,
            device,
        })
    }

    /// Does what can be done now, and returns the send half once it is ready. The listener's host
    /// must be calling [`Listener::accept`](super::Listener::accept) too.
    pub fn poll(&mut self) -> Result<Option<Connection>> {
        let done = || {
            Stage::Over(error!(
                InvalidUsage,
                "this attempt to connect has already finished"
            ))
        };
        loop {
            let stage = std::mem::replace(&mut self.stage, Stage::Pausing { until: 0 });
            let before = std::mem::discriminant(&stage);
            self.stage = match stage {
                Stage::Building(connection) => match connection.advance_setup() {
                    Ok(true) => {
                        self.stage = done();
                        return Ok(Some(connection));
                    }
                    Ok(false) => Stage::Building(connection),
                    Err(why) => Stage::Over(why),
                },
                stage => self.step(stage, clock::now()).unwrap_or_else(Stage::Over),
            };
            match &self.stage {
                Stage::Over(why) => {
                    // Or a peer that dials again would be let in, and wait for ever.
                    self.invitation = None;
                    return Err(why.clone());
                }
                stage if std::mem::discriminant(stage) == before => return Ok(None),
                _ => {}
            }
        }
    }

    /// For an attempt that its owner may have forgotten: if the peer has given up, its sockets and
    /// queue pairs go, and the next `poll` says why. Returns whether it may still succeed.
    pub fn tend(&mut self) -> bool {
        // A forked child would dial with its parent's token.
        if !self.ticket.is_this_processes() {
            return false;
        }
        let Ok(outcome) = self.poll() else {
            return false;
        };
        if let Some(connection) = outcome {
            // The peer may have accepted it, and closed it since.
            let ended = connection.end().check();
            self.stage = ended.map_or_else(Stage::Over, |()| Stage::Building(connection));
        }
        !matches!(self.stage, Stage::Over(_))
    }

    fn step(&mut self, stage: Stage, now: Nanos) -> Result<Stage> {
        let was_connected = matches!(stage, Stage::Introducing(_));
        let next = match stage {
            Stage::Pausing { until } if now >= until => {
                Dial::start(self.door, self.greeting, now + FIRST_DIAL_TIME).map(Stage::Dialling)
            }
            Stage::Dialling(mut dial) => dial.advance(now).map(|greeted| {
                if !greeted {
                    return Stage::Dialling(dial);
                }

                let mut channel = Channel::new(dial.stream);
                channel.queue(&Frame::Hello(self.hello));
                Stage::Introducing(channel)
            }),
            Stage::Introducing(mut channel) => {
                let mut frames = Vec::new();
                channel.flush();
                let received = channel.receive(&mut frames);
                match frames.first() {
                    Some(Frame::Welcome(welcome)) => {
                        return self.assemble(welcome, channel).map(Stage::Building);
                    }
                    Some(Frame::Refusal(why)) => {
                        return Err(self.failure(format_args!("it refuses: {why}")));
                    }
                    Some(_) => return Err(self.failure("its listener has been closed")),
                    None => received.map(|()| Stage::Introducing(channel)),
                }
            }
            stage => Ok(stage),
        };
        next.or_else(|cause| self.retry(cause, was_connected, now))
    }

    fn retry(&mut self, cause: std::io::Error, was_connected: bool, now: Nanos) -> Result<Stage> {
        let settings = &self.device.process.settings;
        let usual = match cause.kind() {
            ErrorKind::TimedOut if was_connected => RETRIES_IF_UNREACHABLE,
            ErrorKind::TimedOut => 0,
            ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable => RETRIES_IF_UNREACHABLE,
            _ => RETRIES_IF_REFUSED,
        };
        if self.retries >= settings.dial_retries.unwrap_or(usual) {
            return Err(self.failure(format_args!(
                "{cause}; check that it is running, that NCCL_SOCKET_IFNAME names an interface from \
                 which it can be reached, and the firewall"
            )));
        }
        self.retries += 1;
        // A new token, so that a receiver which has welcomed the last hello learns that it is void.
        let invitation = Invitation::new(self.device.interfaces(), Some(self.ticket.clone()))?;
        self.hello.token = self.invitation.insert(invitation).token;
        Ok(Stage::Pausing {
            until: now + u64::from(self.retries) * settings.dial_pause_millis * MILLISECOND,
        })
    }

    fn failure(&self, why: impl std::fmt::Display) -> Error {
        error!(
            Remote,
            "{} cannot connect to the peer at {}: {why}",
            self.device.name(),
            self.door
        )
    }

    fn assemble(&mut self, welcome: &Introduction, mut channel: Channel) -> Result<Connection> {
        let device = self.device.clone();
        let settings = &device.process.settings;
        let shape = Shape {
            lanes: welcome.lanes.into(),
            depth: welcome.depth.get().into(),
        };
        if !shape.is_valid()
            || welcome.lanes > self.hello.lanes
            || welcome.depth > self.hello.depth
            || welcome.spare_lanes > self.hello.spare_lanes
        {
            return Err(self.failure(format_args!(
                "it answers with {shape:?}, which was not offered"
            )));
        }
        let wanted = device
            .wanted_lanes(welcome.members.into())
            .min(self.most_lanes);
        let name = format!("{} -> {}", device.name(), welcome.name());
        if shape.lanes < wanted {
            log::info!(
                "{name}: {} lanes instead of {wanted}, to stay within the devices' limits",
                shape.lanes
            );
        }
        let peer = device.peer(welcome, self.greeting.version.get());
        let plan = device.plan(&self.hello, welcome);
        let scheduler = Scheduler::new(settings, &device.lane_facts(&plan));
        let config = device.config(name, settings.failover, welcome.spare_lanes);
        let invitation = self
            .invitation
            .take()
            .ok_or_else(|| error!(Internal, "a second welcome"))?;
        let resources = (device.process.transport == Transport::Verbs)
            .then(|| Resources::new(&device.ports(), shape));
        let resources = resources
            .transpose()
            .inspect_err(|why| channel.send(&Frame::Refusal(why.to_string())))?;
        let lane_members: Vec<_> = plan.iter().map(|&[own, _]| own).collect();
        let facts = Facts {
            device: device.clone(),
            gauge: device.gauge(Direction::Send, welcome, &lane_members, shape.lanes),
            lane_members,
            failover: settings.failover,
            flushes: None,
            label: 0.into(),
        };
        let contacts = Contacts {
            peer,
            channel,
            invitation,
            ticket: self.ticket.clone(),
            facts,
        };

        match resources {
            Some(resources) => {
                let builder = Offerer::new(
                    resources.clone(),
                    settings.clone(),
                    self.traffic_class,
                    plan,
                );
                let half = Sender::new(SendQueues::new(resources), scheduler, config)?;
                contacts.open(half, builder, Kind::VerbsSend)
            }
            None => {
                let builder = StreamDialler::new(contacts.peer.clone(), plan, settings);
                let streams = watched_streams(welcome.all_lanes(), &contacts.ticket)?;
                let half = Sender::new(streams, scheduler, config)?;
                contacts.open(half, builder, Kind::TcpSend)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::device::Interface;
    use crate::settings::Settings;
    use crate::setup::Listener;
    use crate::setup::device::{Member, Process};

    fn attempt_on_loopback() -> (Connecting, Listener) {
        let settings = Arc::new(Settings::with(&[("NCCL_BRAID_TELEMETRY", "0")]).0);
        let interface = Interface {
            name: "lo".into(),
            address: "127.0.0.1:0".parse().unwrap(),
            subnet: "127.0.0.0/8".parse().unwrap(),
        };
        let process = Arc::new(Process::new(settings, Transport::Tcp));
        let device = Device::new(process, vec![Member::new(0, interface, None)]);
        let (listener, handle) = Listener::new(device.clone(), Vec::new(), None).unwrap();
        (Connecting::new(device, handle, None, 2).unwrap(), listener)
    }

    fn until(what: &str, mut is_so: impl FnMut() -> bool) {
        let came = (0..30_000).any(|_| {
            std::thread::sleep(Duration::from_millis(1));
            is_so()
        });
        assert!(came, "gave up waiting until {what}");
    }

    #[test]
    fn a_forgotten_attempt_ends_when_the_peer_that_accepted_it_closes() {
        let (mut attempt, mut listener) = attempt_on_loopback();
        until("it is accepted", || {
            assert!(attempt.tend());
            listener.accept().unwrap().is_some()
        });
        until("it ends", || !attempt.tend());
        let why = attempt.poll().err().unwrap().to_string();
        assert!(why.contains("the peer has closed"), "{why}");
    }

    #[test]
    fn a_failed_attempt_lets_nobody_in() {
        let (mut attempt, listener) = attempt_on_loopback();
        drop(listener);
        until("it fails", || !attempt.tend());
        assert!(attempt.invitation.is_none());
    }
}
