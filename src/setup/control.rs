//! A half's control plane: its dealings with the world other than through its lanes. It speaks on the
//! set-up socket, takes the streams that arrive, and has lanes built and stopped.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use super::acceptor::AcceptQueue;
use super::build::{LaneFactory, Replies, Site};
use super::socket::Circuit;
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
    circuit: Arc<Circuit>,
    factory: F,
    /// A receive half's.
    arrivals: Option<AcceptQueue>,
    facts: Arc<Facts>,
    monitor: Arc<Subscription>,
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
        circuit: Arc<Circuit>,
        factory: F,
        arrivals: Option<AcceptQueue>,
        monitor: &Arc<Subscription>,
        facts: Arc<Facts>,
        progress: Arc<Mutex<Progress>>,
    ) -> Result<Self> {
        Ok(Self {
            _port_events: facts.device.watch_ports()?,
            replies: Replies::new(monitor),
            monitor: monitor.clone(),
            circuit,
            factory,
            arrivals,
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
        let news = self.circuit.receive();
        let mut site = Site {
            frames: Vec::new(),
            is_renewed: news.is_renewed,
            inputs: &mut inputs,
            replies: &self.replies,
            now: clock::now(),
        };
        for output in outputs {
            match output {
                Output::Note(note) => site.frames.push(Frame::Note(note)),
                Output::Build(order) => self.factory.build(order, &mut site),
                Output::Stop(id, lane) => F::stop(id, lane, &mut site),
                Output::Alarm => self.monitor.wake_all(),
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
        while let Some((greeting, stream)) = self.arrivals.as_ref().and_then(AcceptQueue::pop) {
            if let Some(Purpose::Lane(id)) = greeting.purpose() {
                progress.on_heard();
                self.factory.on_stream(id, stream, &mut site);
            }
        }
        for frame in news.frames {
            if !matches!(frame, Frame::Gone) {
                progress.on_heard();
            }
            match frame {
                Frame::Refusal(why) if *progress == Progress::UnderWay => {
                    *progress = Progress::Refused(why)
                }
                Frame::Note(note) => site.inputs.push(Input::Note(note)),
                Frame::Why(message) => self.facts.seat.on_message(message),
                Frame::Established => *progress = Progress::Established,
                frame => self.factory.on_frame(frame, &mut site),
            }
        }
        self.timer = self.factory.advance(&mut site).unwrap_or(Nanos::MAX);
        if !site.frames.is_empty() {
            self.circuit.send(site.frames);
        }
        if *progress == Progress::Established
            && !std::mem::replace(&mut self.has_said_established, true)
        {
            self.circuit.insist(Frame::Established);
        }
        // While no stream can be accepted, waiting for a lane counts as an outage.
        let is_shut = (self.arrivals.iter()).any(|it| it.acceptors.check().is_err());
        let state = match news.state {
            SocketState::Up if is_shut => SocketState::Lost,
            state => state,
        };
        if std::mem::replace(&mut self.state, state) != state {
            inputs.push(Input::Socket(state));
        }
        inputs
    }

    fn timer(&self) -> Nanos {
        self.timer
    }
}
