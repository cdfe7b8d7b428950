//! A TCP lane is a stream from the sender to the receiver's listening socket. It counts as built at
//! once, and its probe shows whether it has connected.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use socket2::SockRef;
use zerocopy::IntoBytes;

use super::factory::{LaneFactory, Site};
use crate::error::{Doing, Result};
use crate::fork::Socket;
use crate::proto::{Ends, Input, LaneId, Order};
use crate::runtime::{Process, Subscription};
use crate::settings::Settings;
use crate::setup::dial::Route;
use crate::setup::wire::{Greeting, Purpose, Token};
use crate::tcp::{ReceiveStreams, SendStreams, Stream};

/// None of them is built yet.
pub fn send_streams(lanes: usize, settings: &Settings) -> Result<SendStreams> {
    SendStreams::new(lanes, settings.socket_threads).doing("map a buffer")
}

/// Their alarm brings the monitor.
pub fn receive_streams(
    lanes: usize,
    settings: &Settings,
    monitor: Arc<Subscription>,
) -> Result<ReceiveStreams> {
    let alarm = Box::new(move |time| monitor.wake_at(time));
    ReceiveStreams::new(lanes, settings.socket_threads, alarm).doing("make a window")
}

pub struct StreamTaker(pub Arc<Process>);

impl StreamTaker {
    fn prepare(&self, stream: &Socket, site: &Site<Stream>) -> io::Result<()> {
        let (socket, settings) = (SockRef::from(stream), &self.0.settings);
        // The kernel gives out the lowest number that is free, so this shows what the host uses too.
        if stream.as_raw_fd() as usize >= self.0.limits.descriptors / 4 * 3 {
            self.0.descriptors.on_shortage(site.now);
        }
        (settings.receive_buffer).map_or(Ok(()), |bytes| socket.set_recv_buffer_size(bytes))?;
        (settings.send_buffer).map_or(Ok(()), |bytes| socket.set_send_buffer_size(bytes))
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
        if self.prepare(&stream, site).is_ok() {
            (site.inputs).push(Input::Built(id, Stream::new(stream), Ends::default()));
        }
    }
}

pub struct StreamDialler {
    pub taker: StreamTaker,
    /// The receive half's.
    pub token: Token,
    /// Each lane's.
    pub routes: Vec<Route>,
}

impl StreamDialler {
    fn dial(&self, order: &Order, site: &Site<Stream>) -> Result<Input<Stream>> {
        let (id, route) = (order.id, self.routes[order.id.lane]);
        let socket = route.dial(order.is_narrow)?;
        let prepared = self.taker.prepare(&socket, site);
        let from = (prepared.and_then(|()| socket.local_addr())).doing("set a socket up")?;
        let ends = Ends {
            words: format!("{from} to {}", route.to),
            label: 0,
        };
        let greeting = Greeting::new(self.token, Purpose::Lane(id));
        let stream = Stream::connecting(socket, greeting.as_bytes());
        Ok(Input::Built(id, stream, ends))
    }
}

impl LaneFactory for StreamDialler {
    type Lane = Stream;

    fn stop(id: LaneId, stream: Stream, site: &mut Site<Stream>) {
        StreamTaker::stop(id, stream, site);
    }

    fn build(&mut self, order: Order, site: &mut Site<Stream>) {
        let built = self.dial(&order, site);
        (site.inputs).push(built.unwrap_or_else(|why| Input::BuildFailed(order.id, why)));
    }
}
