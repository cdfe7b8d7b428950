//! The receiver's side of set-up.

use std::sync::Arc;
use std::task::Waker;

use super::acceptor::AcceptQueue;
use super::build::{Answerer, StreamTaker, receive_streams};
use super::channel::Channel;
use super::opening::{Introduced, Opening};
use super::wire::{Frame, Handle, Introduction, Medium, Purpose, VERSION};
use crate::clock::Nanos;
use crate::error::{Result, error};
use crate::fork::Birth;
use crate::proto::Receiver;
use crate::runtime::{Connection, Device, Facts, Kind, Subscription, Watched};
use crate::settings::Transport;
use crate::telemetry::live::Direction;
use crate::verbs::{Resources, Shape, VerbsLanes};

/// Accepts connections from the holders of its handle.
pub struct Listener {
    device: Arc<Device>,
    /// Devices that may stand in if it is off the sender's subnet.
    alternatives: Vec<Arc<Device>>,
    arrivals: AcceptQueue,
    /// Senders that have greeted us, each with its version, and not yet introduced themselves.
    callers: Vec<(u16, Channel)>,
    building: Option<Opening>,
    _alarm: Option<Arc<Alarm>>,
    birth: Birth,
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
        let monitor = alarm.as_ref().map(|alarm| {
            let monitor = Subscription::new()?;
            monitor.start(Arc::<Alarm>::downgrade(alarm));
            Ok(Arc::new(monitor))
        });
        let arrivals = AcceptQueue::new(device.interfaces(), monitor.transpose()?)?;
        let listener = arrivals
            .addresses()
            .next()
            .ok_or_else(|| error!(Internal, "a device without members"))?;
        let handle = Handle::new(listener, &device.addresses(), arrivals.token);
        Ok((
            Self {
                device,
                alternatives,
                arrivals,
                callers: Vec::new(),
                building: None,
                _alarm: alarm,
                birth: Birth::now(),
            },
            handle,
        ))
    }

    /// Does what can be done now, and returns a receive half once one is ready.
    pub fn accept(&mut self) -> Result<Option<Connection>> {
        self.birth.check("listener")?;
        if self.building.is_none() {
            self.building = self.hear_callers()?;
        }
        let Some(opening) = self.building.take() else {
            return Ok(None);
        };
        match opening.advance() {
            Ok(true) => return Ok(Some(opening.connection)),
            Ok(false) => self.building = Some(opening),
            Err(why) if opening.has_heard_peer() => return Err(why),
            // Our welcome may have been lost, in which case the sender dials again.
            Err(_) => {}
        }
        Ok(None)
    }

    /// Whether a sender is part of the way in, so that only further calls of `accept` will show more.
    pub(crate) fn is_busy(&self) -> bool {
        self.building.is_some() || !self.callers.is_empty()
    }

    fn hear_callers(&mut self) -> Result<Option<Opening>> {
        self.arrivals.acceptors.hurry();
        while let Some((greeting, stream)) = self.arrivals.pop() {
            if greeting.purpose() == Some(Purpose::Connect) {
                self.callers
                    .push((greeting.version.get(), Channel::new(stream)));
            }
        }
        for index in (0..self.callers.len()).rev() {
            let (version, channel) = &mut self.callers[index];
            if *version != VERSION {
                let why = error!(
                    InvalidUsage,
                    "the sender speaks wire version {version} and the receiver, {}, version {VERSION}; all ranks of a job must run one release of braid",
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
                    let (_, channel) = self.callers.remove(index);
                    return self.welcome(hello, channel).map(Some);
                }
                // If it was the real sender, it dials again.
                _ => drop(self.callers.remove(index)),
            }
        }
        Ok(None)
    }

    fn welcome(&self, hello: &Introduction, mut channel: Channel) -> Result<Opening> {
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
                .then(|| Resources::create(&device.ports(), shape))
                .transpose()?;
            let monitor = Arc::new(Subscription::new()?);
            Ok((
                shape,
                resources,
                AcceptQueue::new(device.interfaces(), Some(monitor.clone()))?,
                monitor,
            ))
        };
        let prepared: Result<_> = prepare();
        let (shape, resources, arrivals, monitor) =
            prepared.inspect_err(|why| channel.send(&Frame::Refusal(why.to_string())))?;
        let mut welcome = device.introduce(&arrivals, shape, failover);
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
        let gauge = device.gauge(Direction::Receive, hello, &lane_members, shape.lanes);
        let facts = Facts {
            device: device.clone(),
            lane_members,
            failover,
            flushes: resources.clone().filter(|_| !settings.skip_flush),
            label: 0.into(),
        };
        let introduced = Introduced {
            peer: device.peer(hello),
            channel,
            arrivals,
            monitor,
            facts,
            gauge,
        };
        match resources {
            Some(resources) => {
                let factory = Answerer::new(
                    resources.clone(),
                    settings.clone(),
                    shape.lanes,
                    &introduced.monitor,
                );
                introduced.open(
                    Receiver::new(VerbsLanes::on(resources), config),
                    factory,
                    Kind::VerbsReceive,
                )
            }
            None => {
                let half = Receiver::new(
                    receive_streams(welcome.all_lanes(), settings, &introduced.monitor)?,
                    config,
                );
                introduced.open(half, StreamTaker::new(settings), Kind::TcpReceive)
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
