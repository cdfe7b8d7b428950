//! The receiver's side of set-up.

use std::sync::Arc;
use std::task::Waker;

use super::acceptor::AcceptQueue;
use super::build::{Answerer, StreamTaker, receive_streams};
use super::opening::{Introduced, Opening};
use super::socket::{Circuit, Lobby};
use super::wire::{Frame, Handle, Introduction, Medium, Size};
use crate::error::{Result, error};
use crate::fork::Birth;
use crate::proto::{RECEIVER, Receiver};
use crate::runtime::{Connection, Device, Facts, Kind, Subscription};
use crate::telemetry::live::Direction;
use crate::verbs::VerbsLanes;

/// Accepts connections from the holders of its handle.
pub struct Listener {
    device: Arc<Device>,
    /// Devices that may stand in if it is off the sender's subnet.
    alternatives: Vec<Arc<Device>>,
    lobby: Arc<Lobby>,
    building: Option<Opening>,
    birth: Birth,
}

impl Listener {
    pub(super) fn new(
        device: Arc<Device>,
        alternatives: Vec<Arc<Device>>,
        waker: Option<Waker>,
    ) -> Result<(Self, Handle)> {
        let lobby = Lobby::new(device.for_listening(), waker)?;
        let listeners = Vec::from_iter(lobby.arrivals.addresses());
        let handle = Handle::new(&listeners, &device.addresses(), lobby.arrivals.token);
        let listener = Self {
            device,
            alternatives,
            lobby,
            building: None,
            birth: Birth::now(),
        };
        Ok((listener, handle))
    }

    /// Does what can be done now, and returns a receive half once one is ready.
    pub fn accept(&mut self) -> Result<Option<Connection>> {
        self.birth.check("listener")?;
        if self.building.is_none()
            && let Some((circuit, hello)) = self.lobby.next_call()?
        {
            self.building = Some(self.welcome(&hello, circuit)?);
        }
        let Some(opening) = self.building.take() else {
            return Ok(None);
        };
        match opening.advance() {
            Ok(true) => return Ok(Some(opening.connection)),
            Ok(false) => self.building = Some(opening),
            Err(why) if opening.has_heard_peer() || why.is_shortage() => return Err(why),
            // The sender had given up, or the call was a late copy.
            Err(_) => {}
        }
        Ok(None)
    }

    /// Whether a sender is part of the way in, so that only further calls of `accept` will show more.
    pub(crate) fn is_busy(&self) -> bool {
        self.building.is_some() || self.lobby.has_calls()
    }

    fn welcome(&self, hello: &Introduction, circuit: Circuit) -> Result<Opening> {
        let device = &self
            .device
            .clone()
            .or_nearer(&self.alternatives, &hello.addresses())
            .for_receiving(hello);
        let settings = &device.process.settings;
        let failover = hello.failover != 0;
        let prepare = || {
            let size = agree(device, hello)?;
            let mut welcome = device.introduce(size, failover);
            let wiring = device.wiring(hello, &welcome);
            let resources = device.resources(size.shape, &wiring)?;
            let monitor = Arc::new(Subscription::new()?);
            let arrivals = AcceptQueue::new(device, monitor.clone())?;
            welcome.reach_at(&arrivals);
            Ok((welcome, wiring, resources, arrivals, monitor))
        };
        let prepared: Result<_> = prepare();
        let (welcome, wiring, resources, arrivals, monitor) =
            prepared.inspect_err(|why| circuit.send([Frame::Refusal(why.to_string())]))?;
        circuit.attach(monitor.clone(), &device.routes_to(hello.listeners));
        circuit.insist(Frame::Welcome(Box::new(welcome)));

        let name = format!("{} <- {}", device.name(), hello.title());
        let config = device.config(name, hello, Direction::Receive, &wiring, &welcome);
        let (lane_members, places) = (wiring.members(RECEIVER), wiring.places.len());
        let circuit = Arc::new(circuit);
        let seat = device.seat(Direction::Receive, hello, &circuit)?;
        let introduced = Introduced {
            circuit,
            arrivals: Some(arrivals),
            monitor: monitor.clone(),
            gauge: device.gauge(Direction::Receive, hello, &lane_members, config.first_lanes),
            facts: Facts {
                device: device.clone(),
                lane_members,
                failover,
                resources: resources.clone(),
                label: 0.into(),
                seat,
            },
        };
        match resources {
            Some(resources) => {
                let factory = Answerer::new(resources.clone(), settings.clone(), places, &monitor);
                let half = Receiver::new(VerbsLanes::on(resources), config);
                introduced.open(half, factory, Kind::VerbsReceive)
            }
            None => {
                let half = Receiver::new(receive_streams(places, settings, monitor)?, config);
                introduced.open(half, StreamTaker(device.process.clone()), Kind::TcpReceive)
            }
        }
    }
}

fn agree(device: &Device, hello: &Introduction) -> Result<Size> {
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
    let wanted = hello.size();
    if !wanted.shape.is_valid() {
        return Err(error!(
            Remote,
            "the sender, {}, asks for {wanted:?}",
            hello.name()
        ));
    }
    device.fit(wanted)
}
