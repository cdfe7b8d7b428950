//! The sender's side of set-up.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;

use super::acceptor::AcceptQueue;
use super::build::{Offerer, StreamDialler, send_streams};
use super::channel::Channel;
use super::dial::Dial;
use super::opening::{Introduced, Opening};
use super::wire::{Frame, Greeting, Handle, Introduction, Purpose};
use crate::clock::{self, MILLISECOND, Nanos, SECOND};
use crate::error::{Error, Result, error};
use crate::fork::Birth;
use crate::limits::MAX_MEMBERS;
use crate::proto::Sender;
use crate::runtime::{Connection, Device, Facts, Kind, Subscription};
use crate::schedule::Scheduler;
use crate::settings::Transport;
use crate::telemetry::live::Direction;
use crate::verbs::{Resources, Shape, VerbsLanes};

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
    Building(Opening),
    Over(Error),
}

/// A connection in the making. Dropping it abandons it.
pub struct Connecting {
    device: Arc<Device>,
    listener: SocketAddr,
    greeting: Greeting,
    hello: Introduction,
    monitor: Arc<Subscription>,
    arrivals: Option<AcceptQueue>,
    stage: Stage,
    retries: u32,
    traffic_class: Option<u8>,
    most_lanes: usize,
    birth: Birth,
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
        let monitor = Arc::new(Subscription::new()?);
        let arrivals = AcceptQueue::new(device.interfaces(), Some(monitor.clone()))?;
        let mut hello = device.introduce(&arrivals, shape, settings.failover);
        hello.spare_lanes = (device.most_lanes(peer_members).min(most_lanes) - lanes) as u8;
        Ok(Self {
            listener: device.members[0].interface.scoped(handle.listener.into()),
            greeting: Greeting::new(handle.token, Purpose::Connect),
            hello,
            monitor,
            arrivals: Some(arrivals),
            stage: Stage::Pausing { until: 0 },
            retries: 0,
            traffic_class,
            most_lanes,
            device,
            birth: Birth::now(),
        })
    }

    /// Does what can be done now, and returns the send half once it is ready. The listener's host
    /// must be calling [`Listener::accept`](super::Listener::accept) too.
    pub fn poll(&mut self) -> Result<Option<Connection>> {
        if !self.advance()? {
            return Ok(None);
        }
        let done = error!(InvalidUsage, "this attempt to connect has already finished");
        Ok(
            match std::mem::replace(&mut self.stage, Stage::Over(done)) {
                Stage::Building(opening) => Some(opening.connection),
                _ => None,
            },
        )
    }

    /// Returns whether the connection is ready.
    fn advance(&mut self) -> Result<bool> {
        // A forked child would dial with its parent's token.
        self.birth.check("attempt to connect")?;
        loop {
            let stage = std::mem::replace(&mut self.stage, Stage::Pausing { until: 0 });
            let before = std::mem::discriminant(&stage);
            self.stage = self.step(stage, clock::now()).unwrap_or_else(Stage::Over);
            if let Stage::Building(opening) = &self.stage {
                match opening.advance() {
                    Ok(is_ready) => return Ok(is_ready),
                    Err(why) => self.stage = Stage::Over(why),
                }
            }
            match &self.stage {
                Stage::Over(why) => {
                    // Or a peer that dials again would be let in, and wait for ever.
                    self.arrivals = None;
                    return Err(why.clone());
                }
                stage if std::mem::discriminant(stage) == before => return Ok(false),
                _ => {}
            }
        }
    }

    /// For an attempt that its owner may have forgotten: if the peer has given up, its sockets and
    /// queue pairs go, and the next `poll` says why. Returns whether it may still succeed.
    pub fn tend(&mut self) -> bool {
        let is_ready = self.advance();
        // The peer may have accepted it, and closed it since.
        if let (Ok(true), Stage::Building(opening)) = (&is_ready, &self.stage)
            && let Err(why) = opening.connection.half().and_then(|half| half.check())
        {
            self.stage = Stage::Over(why);
            return false;
        }
        is_ready.is_ok()
    }

    fn step(&mut self, stage: Stage, now: Nanos) -> Result<Stage> {
        let was_connected = matches!(stage, Stage::Introducing(_));
        let next = match stage {
            Stage::Pausing { until } if now >= until => {
                Dial::start(self.listener, self.greeting, now + FIRST_DIAL_TIME)
                    .map(Stage::Dialling)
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
        let arrivals = AcceptQueue::new(self.device.interfaces(), Some(self.monitor.clone()))?;
        self.hello.token = self.arrivals.insert(arrivals).token;
        Ok(Stage::Pausing {
            until: now + u64::from(self.retries) * settings.dial_pause_millis * MILLISECOND,
        })
    }

    fn failure(&self, why: impl std::fmt::Display) -> Error {
        error!(
            Remote,
            "{} cannot connect to the peer at {}: {why}",
            self.device.name(),
            self.listener
        )
    }

    fn assemble(&mut self, welcome: &Introduction, mut channel: Channel) -> Result<Opening> {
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
        let peer = device.peer(welcome);
        let plan = device.plan(&self.hello, welcome);
        let scheduler = Scheduler::new(settings, &device.lane_facts(&plan));
        let config = device.config(name, settings.failover, welcome.spare_lanes);
        let arrivals = self
            .arrivals
            .take()
            .ok_or_else(|| error!(Internal, "a second welcome"))?;
        let resources = (device.process.transport == Transport::Verbs)
            .then(|| Resources::create(&device.ports(), shape));
        let resources = resources
            .transpose()
            .inspect_err(|why| channel.send(&Frame::Refusal(why.to_string())))?;
        let lane_members: Vec<_> = plan.iter().map(|&[own, _]| own).collect();
        let gauge = device.gauge(Direction::Send, welcome, &lane_members, shape.lanes);
        let facts = Facts {
            device: device.clone(),
            lane_members,
            failover: settings.failover,
            flushes: None,
            label: 0.into(),
        };
        let introduced = Introduced {
            peer,
            channel,
            arrivals,
            monitor: self.monitor.clone(),
            facts,
            gauge,
        };

        match resources {
            Some(resources) => {
                let factory = Offerer::new(
                    resources.clone(),
                    settings.clone(),
                    self.traffic_class,
                    plan,
                    &self.monitor,
                );
                let half = Sender::new(VerbsLanes::on(resources), scheduler, config)?;
                introduced.open(half, factory, Kind::VerbsSend)
            }
            None => {
                let factory = StreamDialler::new(introduced.peer.clone(), plan, settings);
                let streams = send_streams(welcome.all_lanes(), settings)?;
                let half = Sender::new(streams, scheduler, config)?;
                introduced.open(half, factory, Kind::TcpSend)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::device::Interface;
    use crate::runtime::{Member, Process};
    use crate::settings::Settings;
    use crate::setup::Listener;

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
        assert!(attempt.arrivals.is_none());
    }
}
