//! A rank's process: it streams, and takes its parent's orders in between.

use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use braid_host::{Handle, Plugin};
use braid_process::Channel;

use crate::protocol::Order;
use crate::stream::{Half, Stream};
use crate::{Calls, Failure, Status, Work, now};

const SETUP_TIME: Duration = Duration::from_secs(50);
/// In the error of a rank whose set-up has hung.
pub const NOT_CONNECTED: &str = "not connected within";

/// Runs as a [`crate::Rank`] until it is killed.
pub fn serve(plugin: Plugin, calls: Option<Calls>) -> Result<()> {
    let parent = Channel::to_parent()?;
    let orders = read_orders(parent.clone());
    let mut server = Server {
        plugin,
        calls,
        parent,
        streams: Vec::new(),
        status: Status::default(),
        timeline: Vec::new(),
        allowed: 0,
        is_testing: true,
        is_closing: false,
    };
    loop {
        let is_busy = server.status.failure.is_none()
            && server.stream().unwrap_or_else(|error| {
                server.status.failure = Some(Failure::of(error));
                false
            });
        match is_busy {
            true => orders
                .try_recv()
                .map_or(Ok(()), |order| server.obey(order))?,
            false => server.obey(orders.recv()?)?,
        }
    }
}

struct Server {
    plugin: Plugin,
    calls: Option<Calls>,
    parent: Channel,
    streams: Vec<Stream>,
    status: Status,
    timeline: Vec<u64>,
    allowed: u64,
    is_testing: bool,
    is_closing: bool,
}

impl Server {
    /// One pass over the connections. Returns whether another is worth making.
    fn stream(&mut self) -> Result<bool> {
        let (mut has_moved, mut is_busy) = (false, false);
        for stream in &mut self.streams {
            has_moved |= stream.advance(self.allowed, self.is_testing)?;
            is_busy |= stream.is_busy(self.allowed, self.is_testing);
        }
        let (status, streams) = (&mut self.status, self.streams.iter());
        let finished = streams.clone().map(Stream::finished).min();
        status.finished = finished.unwrap_or(status.finished);
        status.posted = streams.map(|it| it.posted).fold(status.posted, u64::max);
        (self.timeline).resize(status.finished as usize, now().as_nanos() as u64);
        if self.is_closing && status.finished >= self.allowed {
            self.streams.drain(..).try_for_each(Stream::close)?;
        }
        (self.streams.first().filter(|_| !has_moved)).inspect(|stream| stream.rest());
        Ok(is_busy)
    }

    fn obey(&mut self, order: Order) -> Result<()> {
        match order {
            Order::Listen(work) => {
                let listening = self.device(work).and_then(|device| {
                    let listen = |_| Ok(self.plugin.listen(device)?);
                    (0..work.connections).map(listen).collect()
                });
                let (listeners, handles): (Vec<_>, Vec<Handle>) = listening?;
                let handles: Vec<_> = handles.iter().map(|handle| handle.0.to_vec()).collect();
                self.parent.send(&handles)?;
                self.open(work, listeners, |it| Ok(it.accept()?.map(Half::Receive)));
            }
            Order::Connect(work, handles) => {
                let (plugin, device) = (self.plugin, self.device(work)?);
                let handle = |bytes: &Vec<u8>| Ok(Handle(bytes.as_slice().try_into()?));
                let handles = handles.iter().map(handle).collect::<Result<_>>()?;
                self.open(work, handles, |it| {
                    Ok(plugin.connect(device, it)?.map(Half::Send))
                });
            }
            Order::Allow(messages) => self.allowed = messages,
            Order::Test(wanted) => self.is_testing = wanted,
            Order::Close => self.is_closing = true,
            Order::Status => {
                if !self.streams.is_empty() {
                    self.status.lanes = self.streams.iter().flat_map(Stream::lanes).collect();
                    let half = self.streams[0].comm();
                    self.status.resiliency = self.calls.as_ref().map(|calls| calls.read(half));
                }
                self.parent.send(&self.status)?;
            }
            Order::Timeline => self.parent.send(&self.timeline)?,
            Order::Stall => {
                let longest = self.streams.iter_mut().map(Stream::take_stall).max();
                self.parent.send(&longest.unwrap_or_default())?;
            }
        }
        Ok(())
    }

    /// As NCCL's proxy does, it works on all at once.
    fn open<T>(
        &mut self,
        work: Work,
        attempts: Vec<T>,
        poll: impl Fn(&mut T) -> braid_host::Result<Option<Half>>,
    ) {
        let mut pending: Vec<_> = attempts.into_iter().map(|it| (Some(it), None)).collect();
        let deadline = now() + SETUP_TIME;
        let open = || {
            while pending.iter().any(|(_, half)| half.is_none()) {
                ensure!(now() < deadline, "{NOT_CONNECTED} {SETUP_TIME:?}");
                for (attempt, half) in pending.iter_mut().filter(|it| it.1.is_none()) {
                    *half = attempt.as_mut().map_or(Ok(None), &poll)?;
                    attempt.take_if(|_| half.is_some());
                }
                thread::yield_now();
            }
            self.status.opened_at = now();
            for half in pending.into_iter().filter_map(|(_, half)| half) {
                self.streams.push(Stream::new(half, work)?);
            }
            Ok(())
        };
        self.status.failure = open().err().map(Failure::of);
    }

    fn device(&self, work: Work) -> Result<i32> {
        match work.members {
            0 => bail!("a device has members"),
            1 => Ok(0),
            members => Ok(self.plugin.fuse(&Vec::from_iter(0..members as i32))?),
        }
    }
}

fn read_orders(parent: Channel) -> Receiver<Order> {
    let (sender, orders) = mpsc::channel();
    thread::spawn(move || parent.messages().try_for_each(|order| sender.send(order)));
    orders
}
