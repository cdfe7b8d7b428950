//! Many connections at once. One process holds both ends of each.

use std::collections::VecDeque;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use braid_host::{Buffer, Comm, Plugin, RecvComm, Region, Request, SendComm};
use serde::{Deserialize, Serialize};

use crate::contender::Contender;
use crate::counted::connect_with;
use crate::cpu_time;
use crate::operations::printed;
use crate::timed::IN_FLIGHT;

/// From a connection's last message until it counts as idle.
const SETTLING: Duration = Duration::from_secs(4);

/// The kernel takes this long to grow so many buffers.
const WARM_UP: Duration = Duration::from_secs(2);

/// Each has its number of connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Crowd {
    /// The share of a core that they take, in percent, after each has carried a message.
    Idle(usize),
    /// The bandwidth of all in MB/s, with messages of this size. One thread sends and one receives.
    Busy(usize, usize),
    /// The time to open one and to close it, in microseconds. They are opened one after another.
    Passing(usize),
}

pub fn measure(contender: &Contender, crowd: Crowd, time: Duration) -> Result<f64> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["crowd", &serde_json::to_string(&(crowd, time))?]);
    let output = printed(contender.equip(command))?;
    Ok(output.lines().last().unwrap_or_default().parse()?)
}

/// The measured process.
pub fn serve(plugin: &Plugin, order: &str) -> Result<()> {
    let (crowd, time) = serde_json::from_str(order)?;
    let open = |count| -> Result<(Vec<_>, Vec<_>)> {
        let connect = |_| connect_with(plugin, thread::yield_now);
        (0..count).map(connect).collect()
    };
    let figure = match crowd {
        Crowd::Idle(count) => idle(open(count)?, time)?,
        Crowd::Busy(count, size) => busy(open(count)?, size, time)?,
        Crowd::Passing(count) => {
            drop(open(1)?);
            let start = Instant::now();
            drop(open(count)?);
            start.elapsed().as_secs_f64() * 1e6 / count as f64
        }
    };
    println!("{figure}");
    Ok(())
}

fn idle((senders, receivers): (Vec<SendComm>, Vec<RecvComm>), time: Duration) -> Result<f64> {
    let buffers = [Buffer::new(64), Buffer::new(64)];
    for (sender, receiver) in senders.iter().zip(&receivers) {
        let mut out = Window::new(sender, &buffers[0], 1)?;
        let mut back = Window::new(receiver, &buffers[1], 1)?;
        while out.finished + back.finished < 2 {
            back.turn(receiver, |region| receiver.irecv(region.span(..), 0))?;
            out.turn(sender, |region| sender.isend(region.span(..), 0))?;
        }
    }
    thread::sleep(SETTLING);
    let before = cpu_time::of_helpers(std::process::id())?;
    thread::sleep(time);
    let spent = cpu_time::of_helpers(std::process::id())?.saturating_sub(before);
    Ok(100.0 * spent.div_duration_f64(time))
}

fn busy(ends: (Vec<SendComm>, Vec<RecvComm>), size: usize, time: Duration) -> Result<f64> {
    let ((senders, receivers), is_over) = (ends, &AtomicBool::new(false));
    thread::scope(|scope| {
        let sending = scope.spawn(move || {
            let buffer = Buffer::new(size);
            let window = |sender: &SendComm| Window::new(sender, &buffer, u64::MAX);
            let mut windows = senders.iter().map(window).collect::<Result<Vec<_>>>()?;
            while !is_over.load(Ordering::Relaxed) {
                for (window, sender) in windows.iter_mut().zip(&senders) {
                    window.turn(sender, |region| sender.isend(region.span(..), 0))?;
                }
            }
            // Closing with unfinished requests would only add to the wait.
            std::mem::forget(windows);
            std::mem::forget(senders);
            anyhow::Ok(())
        });
        let rate = receive_for(&receivers, size, time);
        is_over.store(true, Ordering::Relaxed);
        sending
            .join()
            .map_err(|_| anyhow!("the sender panicked"))??;
        std::mem::forget(receivers);
        rate
    })
}

fn receive_for(receivers: &[RecvComm], size: usize, time: Duration) -> Result<f64> {
    let buffer = Buffer::new(size);
    let window = |receiver: &RecvComm| Window::new(receiver, &buffer, u64::MAX);
    let mut windows = receivers.iter().map(window).collect::<Result<Vec<_>>>()?;
    let mut rate = 0.0;
    for time in [WARM_UP, time] {
        let finished = |windows: &[Window]| windows.iter().map(|it| it.finished).sum::<u64>();
        let (start, before) = (Instant::now(), finished(&windows));
        while start.elapsed() < time {
            for (window, receiver) in windows.iter_mut().zip(receivers) {
                window.turn(receiver, |region| receiver.irecv(region.span(..), 0))?;
            }
        }
        let bytes = (finished(&windows) - before) * size as u64;
        rate = bytes as f64 / start.elapsed().as_secs_f64() / 1e6;
    }
    std::mem::forget(windows);
    Ok(rate)
}

/// One half's requests, which all use the same buffer.
struct Window {
    region: Region,
    requests: VecDeque<Request>,
    unposted: u64,
    finished: u64,
}

impl Window {
    fn new(half: &Comm, buffer: &Buffer, messages: u64) -> Result<Self> {
        Ok(Self {
            region: half.register(buffer)?,
            requests: VecDeque::new(),
            unposted: messages,
            finished: 0,
        })
    }

    /// Posts one request, and tests one.
    fn turn(
        &mut self,
        half: &Comm,
        post: impl FnOnce(&Region) -> braid_host::Result<Option<Request>>,
    ) -> Result<()> {
        if self.unposted > 0
            && self.requests.len() < IN_FLIGHT
            && let Some(request) = post(&self.region)?
        {
            self.requests.push_back(request);
            self.unposted -= 1;
        }
        if let Some(oldest) = self.requests.front_mut()
            && half.test(oldest)?
        {
            self.requests.pop_front();
            self.finished += 1;
        }
        Ok(())
    }
}
