//! A half's control plane: its dealings with the world other than through its lanes. It speaks on the
//! set-up socket, takes the streams that arrive, and has lanes built and stopped.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use super::acceptor::AcceptQueue;
use super::build::{LaneFactory, Replies, Site};
use super::socket::SetupSocket;
use super::wire::{Frame, Purpose};
use crate::clock::{self, Nanos};
use crate::error::Result;
use crate::locks::lock;
use crate::proto::{Input, Output, SocketState};
use crate::runtime::{ControlPlane, Facts, PortEvents, Subscription};

/// How far set-up has come since the introductions.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Progress {
    #[default]
    Unheard,
    UnderWay,
    Refused(String),
    /// The sender has the lanes that it will start with.
    Established,
}

impl Progress {
    fn on_heard(&mut self) {
        if *self == Self::Unheard {
            *self = Self::UnderWay;
        }
    }
}

pub struct SetupPlane<F: LaneFactory> {
    socket: SetupSocket,
    factory: F,
    arrivals: AcceptQueue,
    monitor: Arc<Subscription>,
    facts: Arc<Facts>,
    /// What builders have finished.
    replies: Replies<Input<F::Lane>>,
    progress: Arc<Mutex<Progress>>,
    has_said_established: bool,
    /// As the half was last told.
    state: SocketState,
    timer: Nanos,
    _port_events: Vec<Arc<PortEvents>>,
}

impl<F: LaneFactory> SetupPlane<F> {
    pub fn new(
        socket: SetupSocket,
        factory: F,
        arrivals: AcceptQueue,
        monitor: Arc<Subscription>,
        facts: Arc<Facts>,
        progress: Arc<Mutex<Progress>>,
    ) -> Result<Self> {
        Ok(Self {
            _port_events: facts.device.watch_ports()?,
            replies: Replies::new(&monitor),
            socket,
            factory,
            arrivals,
            monitor,
            facts,
            progress,
            has_said_established: false,
            state: SocketState::Up,
            timer: Nanos::MAX,
        })
    }
}

impl<F: LaneFactory> ControlPlane<Input<F::Lane>, Output<F::Lane>> for SetupPlane<F> {
    fn exchange(&mut self, outputs: Vec<Output<F::Lane>>) -> Vec<Input<F::Lane>> {
        let (mut inputs, progress) = (self.replies.take(), &mut *lock(&self.progress));
        let mut site = Site {
            socket: &mut self.socket,
            monitor: &self.monitor,
            inputs: &mut inputs,
            replies: &self.replies,
            now: clock::now(),
        };
        for output in outputs {
            match output {
                Output::Note(note) => site.socket.queue(&Frame::Note(note)),
                Output::Build(id) => self.factory.build(id, &mut site),
                Output::Stop(id, lane) => F::stop(id, lane, &mut site),
                Output::Weights(lanes) => {
                    let Facts {
                        device,
                        label,
                        lane_members,
                        ..
                    } = &*self.facts;
                    device.log_weights(label.load(Ordering::Relaxed), lane_members, &lanes);
                }
            }
        }
        // Before a read that may find the socket closed.
        site.socket.flush();

        while let Some((greeting, stream)) = self.arrivals.pop() {
            match greeting.purpose() {
                Some(Purpose::Relink) => site.socket.adopt(stream, site.monitor),
                Some(Purpose::Lane(id)) => {
                    progress.on_heard();
                    self.factory.on_stream(id, stream, &mut site);
                }
                Some(Purpose::Connect) | None => {}
            }
        }
        for frame in site.socket.receive() {
            if !matches!(frame, Frame::Unknown) {
                progress.on_heard();
            }
            match frame {
                Frame::Refusal(why) if *progress == Progress::UnderWay => {
                    *progress = Progress::Refused(why)
                }
                Frame::Note(note) => site.inputs.push(Input::Note(note)),
                Frame::Established => {
                    (*progress, self.has_said_established) = (Progress::Established, true)
                }
                frame => self.factory.on_frame(frame, &mut site),
            }
        }
        site.now = clock::now();
        let timers = [
            site.socket.mend(site.monitor, site.now),
            self.factory.advance(&mut site),
        ];
        self.timer = timers.into_iter().flatten().min().unwrap_or(Nanos::MAX);

        self.has_said_established &= !std::mem::take(&mut self.socket.renewed);
        if *progress == Progress::Established && !self.has_said_established {
            self.socket.queue(&Frame::Established);
            self.has_said_established = true;
        }
        self.socket.flush();
        if self.state != self.socket.state() {
            self.state = self.socket.state();
            inputs.push(Input::Socket(self.state));
        }
        inputs
    }

    fn timer(&self) -> Nanos {
        self.timer
    }
}
