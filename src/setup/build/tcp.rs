//! A TCP lane is a stream from the sender to the receiver's listening socket. Each has a new source port, and
//! so perhaps a new path.

use std::io;

use socket2::SockRef;

use super::factory::{LaneFactory, Site};
use crate::clock::Nanos;
use crate::error::{Doing, Result, error};
use crate::fork::Socket;
use crate::proto::Input;
use crate::proto::LaneId;
use crate::runtime::Subscription;
use crate::settings::Settings;
use crate::setup::dial::Dial;
use crate::setup::socket::{DIAL_TIME, Peer};
use crate::setup::terms::Plan;
use crate::setup::wire::Purpose;
use crate::tcp::{ReceiveStreams, SendStreams, Stream};

/// None of them is built yet.
pub fn send_streams(lanes: usize, settings: &Settings) -> Result<SendStreams> {
    SendStreams::new(lanes, settings.socket_threads).doing("make a half's streams")
}

/// Their alarm brings the monitor.
pub fn receive_streams(
    lanes: usize,
    settings: &Settings,
    monitor: &Subscription,
) -> Result<ReceiveStreams> {
    let streams = ReceiveStreams::new(lanes, settings.socket_threads);
    let streams = streams.doing("make a timer and a window")?;
    monitor.watch(streams.alarm()).doing("watch a timer")?;
    Ok(streams)
}

pub struct StreamTaker {
    receive_buffer: Option<usize>,
    send_buffer: Option<usize>,
}

impl StreamTaker {
    pub fn new(settings: &Settings) -> Self {
        Self {
            receive_buffer: settings.receive_buffer,
            send_buffer: settings.send_buffer,
        }
    }

    fn finish(&self, id: LaneId, stream: Socket) -> io::Result<Input<Stream>> {
        let socket = SockRef::from(&stream);
        self.receive_buffer
            .map_or(Ok(()), |bytes| socket.set_recv_buffer_size(bytes))?;
        self.send_buffer
            .map_or(Ok(()), |bytes| socket.set_send_buffer_size(bytes))?;
        let ends = format!("{} to {}", stream.local_addr()?, stream.peer_addr()?);
        Ok(Input::Built(id, Stream::new(stream), ends))
    }
}

impl LaneFactory for StreamTaker {
    type Lane = Stream;

    /// Closing it is enough, and waits for nothing.
    fn stop(id: LaneId, stream: Stream, site: &mut Site<Stream>) {
        drop(stream);
        site.inputs.push(Input::Stopped(id, Ok(())));
    }

    /// If it is dropped here, the sender sees it close.
    fn on_stream(&mut self, id: LaneId, stream: Socket, site: &mut Site<Stream>) {
        site.inputs.extend(self.finish(id, stream).ok());
    }
}

pub struct StreamDialler {
    peer: Peer,
    plan: Plan,
    taker: StreamTaker,
    dials: Vec<(LaneId, Dial)>,
}

impl StreamDialler {
    pub fn new(peer: Peer, plan: Plan, settings: &Settings) -> Self {
        Self {
            peer,
            plan,
            taker: StreamTaker::new(settings),
            dials: Vec::new(),
        }
    }

    fn failure(&self, id: LaneId, cause: io::Error) -> Input<Stream> {
        let listener = self.peer.listeners[self.plan[id.lane][1]];
        Input::BuildFailed(id, error!(System, "cannot connect to {listener}: {cause}"))
    }
}

impl LaneFactory for StreamDialler {
    type Lane = Stream;

    fn stop(id: LaneId, stream: Stream, site: &mut Site<Stream>) {
        StreamTaker::stop(id, stream, site);
    }

    fn build(&mut self, id: LaneId, site: &mut Site<Stream>) {
        match self.peer.dial(
            self.plan[id.lane][1],
            Purpose::Lane(id),
            site.now + DIAL_TIME,
            site.monitor,
        ) {
            Ok(dial) => self.dials.push((id, dial)),
            Err(cause) => site.inputs.push(self.failure(id, cause)),
        }
    }

    fn advance(&mut self, site: &mut Site<Stream>) -> Option<Nanos> {
        for (id, mut dial) in std::mem::take(&mut self.dials) {
            let built = match dial.advance(site.now) {
                Ok(false) => {
                    self.dials.push((id, dial));
                    continue;
                }
                Ok(true) => {
                    site.monitor.forget(&dial.stream);
                    self.taker.finish(id, dial.stream)
                }
                Err(cause) => Err(cause),
            };
            site.inputs
                .push(built.unwrap_or_else(|cause| self.failure(id, cause)));
        }
        self.dials.iter().map(|(_, dial)| dial.deadline).min()
    }
}
