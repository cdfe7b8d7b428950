//! A rank's process: it streams, and takes its parent's orders in between.

use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};
use braid_host::{Handle, Plugin};
use braid_process::Channel;

use crate::protocol::Order;
use crate::stream::{Half, Stream};
use crate::{Calls, Failure, Status, Work};

const SETUP_TIME: Duration = Duration::from_secs(50);

/// Runs as a [`crate::Rank`] until it is killed.
pub fn serve(plugin: Plugin, calls: Option<Calls>) -> Result<()> {
    let parent = Channel::to_parent()?;
    let orders = read_orders(parent.clone());
    let (work, half) = match orders.recv()? {
        Order::Listen(work) => {
            let (listener, Handle(handle)) = plugin.listen(device(plugin, work)?)?;
            parent.send(&handle.to_vec())?;
            (work, listener.accept_within(SETUP_TIME).map(Half::Receive))
        }
        Order::Connect(work, handle) => {
            let handle = Handle(handle.as_slice().try_into()?);
            let sender = plugin.connect_within(device(plugin, work)?, handle, SETUP_TIME);
            (work, sender.map(Half::Send))
        }
        _ => bail!("not connected yet"),
    };
    let (mut status, mut timeline) = (Status::default(), Vec::new());
    let mut stream = half
        .and_then(|half| Stream::new(half, work))
        .map_err(|error| status.failure = Some(Failure::of(error.into())))
        .ok();

    let (mut allowed, mut testing, mut closing) = (0, true, false);
    loop {
        let mut is_busy = false;
        if let Some(open) = stream.as_mut().filter(|_| status.failure.is_none()) {
            let mut outcome = open.advance(allowed, testing, &mut timeline);
            (status.posted, status.finished) = (open.posted, timeline.len() as u64);
            let pending = status.posted - status.finished;
            is_busy = pending > 0 && testing || pending < crate::IN_FLIGHT && open.posted < allowed;
            if closing && status.finished >= allowed {
                outcome = outcome.and(stream.take().map_or(Ok(()), Stream::close));
            }
            status.failure = outcome.err().map(Failure::of);
        }
        let order = match is_busy {
            true => orders.try_recv().ok(),
            false => Some(orders.recv()?),
        };
        match order {
            None => {}
            Some(Order::Allow(messages)) => allowed = messages,
            Some(Order::Test(wanted)) => testing = wanted,
            Some(Order::Close) => closing = true,
            Some(Order::Status) => {
                if let Some(open) = &stream {
                    open.describe(&mut status, calls.as_ref());
                }
                parent.send(&status)?;
            }
            Some(Order::Timeline) => parent.send(&timeline)?,
            Some(Order::Listen(_) | Order::Connect(..)) => bail!("already connected"),
        }
    }
}

fn read_orders(parent: Channel) -> Receiver<Order> {
    let (sender, orders) = mpsc::channel();
    thread::spawn(move || parent.messages().try_for_each(|order| sender.send(order)));
    orders
}

fn device(plugin: Plugin, work: Work) -> Result<i32> {
    Ok(match work.members {
        1 => 0,
        members => plugin.fuse(&Vec::from_iter(0..members as i32))?,
    })
}
