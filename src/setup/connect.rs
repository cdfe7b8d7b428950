//! The sender's side of set-up.

use std::net::SocketAddr;
use std::sync::Arc;

use super::build::{Offerer, StreamDialler, StreamTaker, send_streams};
use super::opening::{Introduced, Opening};
use super::socket::{Circuit, REFUSAL_TIME};
use super::wire::{Frame, Handle, Introduction};
use crate::clock::{self, MILLISECOND, Nanos};
use crate::error::{Error, Result, error};
use crate::fork::Birth;
use crate::limits::MAX_MEMBERS;
use crate::proto::{SENDER, Sender};
use crate::runtime::{Connection, Device, Facts, Kind, Subscription};
use crate::schedule::{Scheduler, Widths};
use crate::telemetry::live::Direction;
use crate::verbs::VerbsLanes;

/// NCCL's default. With its pauses, that is a minute for a route to come up.
const RETRIES: u32 = 34;

enum Stage {
    /// The peer's host may take any time to accept.
    Calling(Circuit),
    Building(Opening),
    Over(Error),
}

/// A connection in the making. Dropping it abandons it.
pub struct Connecting {
    device: Arc<Device>,
    listener: SocketAddr,
    hello: Introduction,
    widths: Widths,
    stage: Stage,
    /// Since when it has found the set-up socket without a stream.
    cut_off_at: Option<Nanos>,
    traffic_class: Option<u8>,
    birth: Birth,
}

impl Connecting {
    pub(super) fn new(
        device: Arc<Device>,
        handle: Handle,
        traffic_class: Option<u8>,
        lanes_per_member: usize,
    ) -> Result<Self> {
        let members = (device.members().len()).max(usize::from(handle.members).min(MAX_MEMBERS));
        let (widths, wanted) = device.wanted_lanes(members, lanes_per_member * members);
        let device = device.for_sending(wanted.shape.lanes);
        let mut hello = device.introduce(device.fit(wanted)?, device.process.settings.failover);
        let routes = device.routes_to(handle.listeners());
        Ok(Self {
            listener: routes[0].to,
            stage: Stage::Calling(Circuit::call(&device, routes, handle.token, &mut hello)?),
            hello,
            widths,
            cut_off_at: None,
            traffic_class,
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
        Ok(match self.take_stage() {
            Stage::Building(opening) => Some(opening.connection),
            _ => None,
        })
    }

    fn take_stage(&mut self) -> Stage {
        let done = error!(InvalidUsage, "this attempt to connect has already finished");
        std::mem::replace(&mut self.stage, Stage::Over(done))
    }

    /// Returns whether the connection is ready.
    fn advance(&mut self) -> Result<bool> {
        // A forked child would speak on its parent's socket.
        self.birth.check("attempt to connect")?;
        let outcome = self.step();
        outcome.inspect_err(|why| self.stage = Stage::Over(why.clone()))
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

    fn step(&mut self) -> Result<bool> {
        let circuit = match &self.stage {
            Stage::Calling(circuit) => circuit,
            Stage::Building(opening) => return opening.advance(),
            Stage::Over(why) => return Err(why.clone()),
        };
        circuit.hurry();
        let welcome = match circuit.receive().frames.into_iter().next() {
            Some(Frame::Welcome(welcome)) => welcome,
            Some(Frame::Refusal(why)) => {
                return Err(self.failure(format_args!("it refuses: {why}")));
            }
            Some(_) => return Err(self.failure("its listener has been closed")),
            None => return self.check_patience().map(|()| false),
        };
        if let Stage::Calling(circuit) = self.take_stage() {
            self.stage = Stage::Building(self.assemble(&welcome, circuit)?);
        }
        self.step()
    }

    /// The socket dials at its own pace, for as long as NCCL's retries would have taken.
    fn check_patience(&mut self) -> Result<()> {
        let Stage::Calling(circuit) = &self.stage else {
            return Ok(());
        };
        let (failure, now) = (circuit.dial_failure(), clock::now());
        self.cut_off_at = failure.as_ref().map(|_| self.cut_off_at.unwrap_or(now));
        let Some((failure, since)) = failure.zip(self.cut_off_at) else {
            return Ok(());
        };
        let settings = &self.device.process.settings;
        let time_for = |retries: u32| {
            let pauses = u64::from(retries) * (u64::from(retries) + 1) / 2;
            pauses.saturating_mul(settings.dial_pause_millis * MILLISECOND)
        };
        let lasted = now - since;
        let is_over = match (settings.dial_retries, failure.refused_for()) {
            // The listener existed before its handle did, so a lasting refusal is final.
            (None, Some(refused_for)) => refused_for.min(lasted) >= REFUSAL_TIME,
            (None, None) if failure.why.is_shortage() => lasted >= REFUSAL_TIME,
            (retries, Some(_)) => lasted >= time_for(retries.unwrap_or(RETRIES)),
            (retries, None) => lasted >= time_for(retries.unwrap_or(RETRIES)).max(REFUSAL_TIME),
        };
        match (is_over, failure.why) {
            (false, _) => Ok(()),
            (true, why) if why.is_shortage() => Err(why),
            (true, why) => Err(self.failure(format_args!(
                "{why}; check that it is running, that NCCL_SOCKET_IFNAME names an interface from \
                 which it can be reached, and the firewall"
            ))),
        }
    }

    fn failure(&self, why: impl std::fmt::Display) -> Error {
        error!(
            Remote,
            "{} cannot connect to the peer at {}: {why}",
            self.device.name(),
            self.listener
        )
    }

    fn assemble(&mut self, welcome: &Introduction, circuit: Circuit) -> Result<Opening> {
        let (device, agreed, offered) = (self.device.clone(), welcome.size(), self.hello.size());
        let settings = &device.process.settings;
        if !agreed.shape.is_valid()
            || agreed.first > offered.first
            || agreed.shape.lanes > offered.shape.lanes
            || agreed.shape.depth > offered.shape.depth
        {
            return Err(self.failure(format_args!(
                "it answers with {agreed:?}, which was not offered"
            )));
        }
        let name = format!("{} -> {}", device.name(), welcome.title());
        if agreed.first < self.widths.least {
            log::info!(
                "{name}: {} lanes instead of {}, to stay within the limits of both ends",
                agreed.first,
                self.widths.least
            );
        }
        let widths = Widths {
            least: agreed.first,
            usual: self.widths.usual.min(agreed.shape.lanes),
            most: self.widths.most.min(agreed.shape.lanes),
            places: agreed.shape.lanes,
        };
        let wiring = device.wiring(&self.hello, welcome);
        let scheduler = Scheduler::new(settings, &device.lane_facts(&wiring)).on_demand(widths);
        let config = device.config(name, welcome, Direction::Send, &wiring, welcome);
        let resources = (device.resources(agreed.shape, &wiring))
            .inspect_err(|why| circuit.send([Frame::Refusal(why.to_string())]))?;
        let lane_members = wiring.members(SENDER);
        let monitor = Arc::new(Subscription::new()?);
        circuit.attach(monitor.clone(), &device.routes_to(welcome.listeners));
        let circuit = Arc::new(circuit);
        let seat = device.seat(Direction::Send, welcome, &circuit)?;
        let introduced = Introduced {
            circuit,
            arrivals: None,
            monitor: monitor.clone(),
            gauge: device.gauge(Direction::Send, welcome, &lane_members, agreed.first),
            facts: Facts {
                device: device.clone(),
                lane_members,
                failover: settings.failover,
                resources: resources.clone(),
                label: 0.into(),
                seat,
            },
        };

        match resources {
            Some(resources) => {
                let factory = Offerer::new(
                    resources.clone(),
                    settings.clone(),
                    self.traffic_class,
                    wiring.places,
                    &monitor,
                );
                let half = Sender::new(VerbsLanes::on(resources), scheduler, config)?;
                introduced.open(half, factory, Kind::VerbsSend)
            }
            None => {
                let factory = StreamDialler {
                    taker: StreamTaker(device.process.clone()),
                    token: welcome.token,
                    routes: device.lane_routes(&wiring, welcome),
                };
                let half = Sender::new(
                    send_streams(wiring.places.len(), settings)?,
                    scheduler,
                    config,
                )?;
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
    use crate::settings::{Settings, Transport};
    use crate::setup::Listener;

    fn attempt_on_loopback() -> (Connecting, Listener) {
        let settings = Arc::new(Settings::with(&[("NCCL_BRAID_TELEMETRY", "0")]).0);
        let interface = Interface {
            name: "lo".into(),
            address: "127.0.0.1:0".parse().unwrap(),
            subnet: "127.0.0.0/8".parse().unwrap(),
        };
        let process = Arc::new(Process::new(settings, Transport::Tcp, Vec::new()));
        let device = Device::new(process, vec![Member::new(0, interface, None)], &[]);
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
    fn an_attempt_fails_once_its_listener_is_closed() {
        let (mut attempt, listener) = attempt_on_loopback();
        drop(listener);
        until("it fails", || !attempt.tend());
        let why = attempt.poll().err().unwrap().to_string();
        assert!(why.contains("its listener has been closed"), "{why}");
    }
}
