//! Messages in a steady state, and then tests that find nothing.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Result, ensure};
use braid_host::{Buffer, Comm, MAX_GROUP, Pattern, Plugin, RecvComm, Region, Request, SendComm};
use braid_real_nccl::shapes::{self, Post};
use braid_soft_fabric::Fabric;
use serde::{Deserialize, Serialize};

use super::connection::{ROUND_TRIP_NANOS, SMALL_MESSAGES, connect};
use super::tally::Tally;
use super::{callgrind, clock};

/// Unsuccessful tests of each half. They last 2 ms, in which a waiting host does one tick.
pub const IDLE_TESTS: u64 = 20_480;
const IDLE_TEST_NANOS: u64 = 100;

/// Long enough to keep a message on its way through those tests, and too short to look like a fault.
const HOLDING_DELAY: Duration = Duration::from_millis(5);

const PACED_MESSAGES: u64 = 2048;
const PACED_BYTES: u64 = 1 << 30;

/// On paths that take time, the host looks four times per message at 100 Gb/s.
const BYTES_PER_NANO_OF_PASS: usize = 50;
const SHORTEST_PASS_NANOS: usize = 250;

/// A multiple of the messages in which a connection does all its periodic work.
const MESSAGES_PER_CONNECTION: u64 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Traffic {
    pub size: usize,
    /// Messages for each receive.
    pub group: usize,
    /// Receives' worth of messages.
    pub in_flight: usize,
    /// They take turns.
    pub connections: usize,
    /// Whether the paths take time, so that receives have to be posted ahead.
    pub paced: bool,
    /// The host posts one request and tests one in turn. Otherwise it posts and tests all that it can.
    pub in_turn: bool,
}

struct Exchange {
    source: Region,
    target: Region,
    sender: SendComm,
    receiver: RecvComm,
    traffic: Traffic,
    sends: VecDeque<Request>,
    receives: VecDeque<Request>,
    /// Posted buffers for which nothing has been sent.
    unsent: usize,
    /// Receives that are still to be posted.
    unposted: u64,
}

impl Exchange {
    fn new(plugin: &Plugin, traffic: Traffic) -> Result<Self> {
        let (sender, receiver) = connect(plugin)?;
        let buffer = || Buffer::new(traffic.size * traffic.group);
        Ok(Self {
            source: sender.register(&buffer())?,
            target: receiver.register(&buffer())?,
            sender,
            receiver,
            traffic,
            sends: VecDeque::new(),
            receives: VecDeque::new(),
            unsent: 0,
            unposted: u64::MAX,
        })
    }

    /// How many requests the host posts or tests in a row.
    fn turn(&self) -> usize {
        if self.traffic.in_turn { 1 } else { usize::MAX }
    }

    fn post_receives(&mut self, most: usize) -> Result<()> {
        let Traffic { size, group, .. } = self.traffic;
        let window = self.traffic.in_flight << u32::from(self.traffic.paced);
        let room = window.saturating_sub(self.receives.len()).min(most);
        for _ in 0..self.unposted.min(room as u64) {
            let request = if group == 1 {
                self.receiver.irecv(self.target.span(..size), 0)?
            } else {
                let buffers: [_; MAX_GROUP] = std::array::from_fn(|tag| {
                    let start = tag % group * size;
                    (self.target.span(start..start + size), tag as i32)
                });
                self.receiver.irecv_group(&buffers[..group])?
            };
            let Some(request) = request else { break };
            self.receives.push_back(request);
            (self.unsent, self.unposted) = (self.unsent + group, self.unposted - 1);
        }
        Ok(())
    }

    fn post_sends(&mut self) -> Result<()> {
        let Traffic { size, group, .. } = self.traffic;
        let room = (self.traffic.in_flight * group).saturating_sub(self.sends.len());
        for _ in 0..room.min(self.unsent).min(self.turn()) {
            let tag = self.unsent.next_multiple_of(group) - self.unsent;
            let span = self.source.span(tag * size..(tag + 1) * size);
            let Some(request) = self.sender.isend(span, tag as i32)? else {
                break;
            };
            self.sends.push_back(request);
            self.unsent -= 1;
        }
        Ok(())
    }

    /// Lets time pass, then tests each half's oldest requests.
    fn finish(&mut self, tally: &mut Tally) -> Result<()> {
        let Traffic { size, group, .. } = self.traffic;
        clock::advance(match self.traffic.paced {
            true => (size / BYTES_PER_NANO_OF_PASS).max(SHORTEST_PASS_NANOS) as u64,
            false => ROUND_TRIP_NANOS * group as u64,
        });
        let [of_sends, of_receives] = &mut tally.unsuccessful;
        let most = self.turn();
        reap(&self.sender, &mut self.sends, most, of_sends)?;
        let received = reap(&self.receiver, &mut self.receives, most, of_receives)?;
        tally.operations += received * group as u64;
        Ok(())
    }

    /// These messages and no more, as in one of NCCL's operations.
    fn burst(&mut self, size: usize, messages: usize, tally: &mut Tally) -> Result<()> {
        (self.traffic.size, self.unposted) = (size, messages as u64);
        while self.unposted > 0 || !(self.sends.is_empty() && self.receives.is_empty()) {
            self.post_receives(usize::MAX)?;
            self.post_sends()?;
            self.finish(tally)?;
        }
        self.unposted = u64::MAX;
        Ok(())
    }

    fn drain(&mut self) -> Result<()> {
        while !(self.sends.is_empty() && self.receives.is_empty()) {
            self.post_sends()?;
            self.finish(&mut Tally::default())?;
        }
        Ok(())
    }

    /// Two sections, in which a send and its receive are tested while the message is on its way.
    fn test_in_vain(&mut self, fabric: &Fabric) -> Result<()> {
        self.post_receives(usize::MAX)?;
        // The credits arrive, and their acknowledgements return.
        for _ in 0..32 {
            self.finish(&mut Tally::default())?;
        }
        (0..fabric.counters().paths.len()).for_each(|path| fabric.set_delay(path, HOLDING_DELAY));
        self.post_sends()?;
        ensure!(!self.sends.is_empty(), "a send was refused");
        let halves: [(&Comm, _); 2] = [
            (&self.sender, &mut self.sends[0]),
            (&self.receiver, &mut self.receives[0]),
        ];
        for (half, request) in halves {
            callgrind::section(|| {
                for _ in 0..IDLE_TESTS / 32 {
                    clock::advance(32 * IDLE_TEST_NANOS);
                    for _ in 0..32 {
                        ensure!(!half.test(request)?, "a message finished before it arrived");
                    }
                }
                Ok(())
            })?;
        }
        (0..fabric.counters().paths.len()).for_each(|path| fabric.set_delay(path, Duration::ZERO));
        self.drain()
    }
}

/// Returns how many have finished.
fn reap(
    half: &Comm,
    requests: &mut VecDeque<Request>,
    most: usize,
    unsuccessful: &mut u64,
) -> Result<u64> {
    let mut finished = 0;
    while let Some(oldest) = requests.front_mut().filter(|_| finished < most as u64) {
        if !half.test(oldest)? {
            *unsuccessful += 1;
            break;
        }
        requests.pop_front();
        finished += 1;
    }
    Ok(finished)
}

fn stream(exchanges: &mut [Exchange], messages: u64) -> Result<Tally> {
    let mut tally = Tally::default();
    while tally.operations < messages {
        for exchange in exchanges.iter_mut() {
            exchange.post_receives(exchange.turn())?;
            exchange.post_sends()?;
            exchange.finish(&mut tally)?;
        }
    }
    Ok(tally)
}

pub(super) fn count(plugin: &Plugin, traffic: Traffic) -> Result<Tally> {
    let fabric = Fabric::attach()?;
    let exchanges = (0..traffic.connections).map(|_| Exchange::new(plugin, traffic));
    let mut exchanges = exchanges.collect::<Result<Vec<_>>>()?;
    let messages = match traffic.paced {
        true => PACED_MESSAGES.min(PACED_BYTES / traffic.size as u64),
        false => SMALL_MESSAGES.max(MESSAGES_PER_CONNECTION * exchanges.len() as u64),
    };
    for exchange in &mut exchanges {
        exchange.post_receives(usize::MAX)?;
    }
    stream(&mut exchanges, messages)?;

    for exchange in &exchanges {
        exchange.source.buffer().fill(.., Pattern(1));
    }
    let (mut tally, before) = (Tally::default(), fabric.counters().doorbells);
    callgrind::section(|| stream(&mut exchanges, messages).map(|counted| tally = counted))?;
    tally.doorbells = fabric.counters().doorbells - before;
    for exchange in &mut exchanges {
        exchange.drain()?;
        exchange.target.buffer().check(.., Pattern(1))?;
    }
    exchanges[0].test_in_vain(&fabric)?;
    Ok(tally)
}

/// One connection carries what the first sender of each recorded operation did.
pub(super) fn count_recorded(plugin: &Plugin) -> Result<Tally> {
    let mut bursts = Vec::new();
    for shape in shapes::on_h100() {
        let connections = shape.calls.connections.into_iter().map(|(_, it)| it);
        let mut senders = connections.filter(|it| matches!(it.posts[0].1, Post::Send(_)));
        for sender in senders.next().iter() {
            bursts.extend(sender.posts.iter().filter_map(|post| match *post {
                (count, Post::Send(size)) => Some((size, count, sender.in_flight)),
                (_, Post::Receive(_)) => None,
            }));
        }
    }
    let traffic = Traffic {
        size: bursts.iter().map(|burst| burst.0).max().unwrap_or(0),
        group: 1,
        in_flight: 1,
        connections: 1,
        paced: true,
        in_turn: false,
    };
    let mut exchange = Exchange::new(plugin, traffic)?;
    let mut replay = |tally: &mut Tally| {
        bursts.iter().try_for_each(|&(size, count, in_flight)| {
            exchange.traffic.in_flight = in_flight;
            exchange.burst(size, count, tally)
        })
    };
    let mut tally = Tally::default();
    replay(&mut Tally::default())?;
    callgrind::section(|| replay(&mut tally))?;
    (exchange.traffic.size, exchange.traffic.in_flight) = (64 << 10, 1);
    exchange.test_in_vain(&Fabric::attach()?)?;
    Ok(tally)
}
