//! The steps of a benchmark. What they return is empty, except at the root.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::RankProcesses;
use super::protocol::{Assignment, Introduction, Order, Reply};
use crate::measure::{
    Flood, GpuChoice, Latency, Operation, Role, Seen, Streams, Style, Watching, Work,
};

/// `from` leads. The two may be one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RankPair {
    pub from: usize,
    pub to: usize,
}

/// One measurement.
#[derive(Clone, Copy)]
pub(crate) struct Task {
    pub operation: Operation,
    pub work: Work,
    pub style: Style,
}

/// Each busy rank's role and peer.
struct Places(HashMap<usize, (Role, usize)>);

impl Places {
    fn new(pairs: &[RankPair]) -> Self {
        let places =
            |&RankPair { from, to }| [(to, (Role::Follower, from)), (from, (Role::Leader, to))];
        Self(pairs.iter().flat_map(places).collect())
    }

    fn of(&self, rank: usize) -> Option<(Role, usize)> {
        self.0.get(&rank).copied()
    }

    /// Operations on endpoints involve every rank; sends only those in a pair.
    fn assign(&self, rank: usize, task: Task, both_start: bool) -> Option<Assignment> {
        let place = self.of(rank);
        let starts = place.filter(|(role, _)| both_start || *role == Role::Leader);
        (place.is_some() || task.operation != Operation::Send).then_some(Assignment {
            operation: task.operation,
            work: task.work,
            style: task.style,
            target: starts.map(|(_, peer)| peer),
        })
    }
}

impl RankProcesses {
    /// Loads the plugin.
    pub fn open(&mut self, device: impl Fn(usize) -> i32) -> Result<Vec<Introduction>> {
        self.introduce(|rank| Order::Open {
            device: device(rank),
        })
    }

    /// Opens endpoints instead.
    pub fn join(
        &mut self,
        device: impl Fn(usize) -> i32,
        root: Option<&str>,
        timeout: Duration,
    ) -> Result<Vec<Introduction>> {
        self.introduce(|rank| Order::Join {
            device: device(rank),
            root: root.map(Into::into),
            timeout,
        })
    }

    fn introduce(&mut self, order: impl Fn(usize) -> Order) -> Result<Vec<Introduction>> {
        let replies = self.ask(|rank| Some(order(rank)))?.into_iter();
        replies
            .map(|reply| match reply {
                Some(Reply::Opened(introduction)) => Ok(introduction),
                _ => bail!("a rank did not open its device"),
            })
            .collect()
    }

    /// Returns the first pair's number of lanes.
    pub fn connect(&mut self, pairs: &[RankPair]) -> Result<Option<i32>> {
        let places = Places::new(pairs);
        let peer = |rank| places.of(rank).map(|(_, peer)| peer);
        let other = |rank| peer(rank).filter(|&peer| peer != rank);
        let listening = self.ask(|rank| other(rank).map(|_| Order::Listen))?;
        let handle_for = |rank| match other(rank).and_then(|peer| listening[peer].as_ref()) {
            Some(Reply::Listening { handle }) => handle.clone(),
            _ => Vec::new(),
        };
        let handles = (0..listening.len()).map(handle_for).collect();
        let (handles, first) = (
            self.membership.scatter(handles)?,
            self.membership.mine.start,
        );
        let connect = |rank| {
            Some(match places.of(rank)? {
                (_, peer) if peer == rank => Order::ConnectToSelf,
                (role, _) => Order::Connect {
                    role,
                    handle: handles[rank - first].clone(),
                },
            })
        };
        match self.ask(connect).context("connecting")?.get(pairs[0].from) {
            Some(Some(Reply::Connected { lanes })) => Ok(*lanes),
            _ => Ok(None),
        }
    }

    /// Moves the messages of leaders and followers out of host memory, until they disconnect.
    /// Returns what the first pair says of its own.
    pub fn use_memory(
        &mut self,
        pairs: &[RankPair],
        choices: &[Option<GpuChoice>; 2],
    ) -> Result<Option<[String; 2]>> {
        let places = Places::new(pairs);
        let replies = self.ask(|rank| {
            let side = usize::from(places.of(rank)?.0 == Role::Follower);
            Some(Order::UseMemory(choices[side].clone()))
        })?;
        let said = |rank: usize| match replies.get(rank)? {
            Some(Reply::UsingMemory(description)) => Some(description.clone()),
            _ => None,
        };
        Ok(said(pairs[0].from).zip(said(pairs[0].to)).map(Into::into))
    }

    pub fn disconnect(&mut self) -> Result<()> {
        let replies = self.ask(|_| Some(Order::Disconnect));
        replies.map(drop).context("closing")
    }

    /// All pairs at once. In full duplex, a pair's messages are those of both directions.
    pub fn flood(
        &mut self,
        pairs: &[RankPair],
        task: Task,
        watching: Watching,
    ) -> Result<Vec<(Flood, Option<Seen>)>> {
        let (places, duplex) = (Places::new(pairs), task.style.duplex);
        let replies =
            self.ask(|rank| Some(Order::Flood(places.assign(rank, task, duplex)?, watching)))?;
        if replies.is_empty() {
            return Ok(Vec::new());
        }
        let mut streams: Vec<_> = replies
            .into_iter()
            .map(|reply| match reply {
                Some(Reply::Flooded(streams)) => streams,
                _ => Streams::default(),
            })
            .collect();
        let both_ways = |&RankPair { from, to }| {
            let mut flood = one_way(&mut streams, from, to)?;
            if duplex && from != to {
                let back = one_way(&mut streams, to, from)?;
                flood.messages += back.messages;
                flood.elapsed = flood.elapsed.max(back.elapsed);
            }
            Ok((flood, streams[from].seen.take()))
        };
        pairs.iter().map(both_ways).collect()
    }

    /// One figure for each pair, or without pairs for each rank.
    pub fn ping_pong(&mut self, pairs: &[RankPair], task: Task) -> Result<Vec<Latency>> {
        let places = Places::new(pairs);
        let replies = self.ask(|rank| Some(Order::PingPong(places.assign(rank, task, false)?)))?;
        let timers: Vec<_> = match pairs {
            _ if replies.is_empty() => Vec::new(),
            [] => (0..replies.len()).collect(),
            _ => pairs.iter().map(|pair| pair.from).collect(),
        };
        let latency = |rank: usize| match replies[rank] {
            Some(Reply::Bounced(Some(latency))) => Ok(latency),
            _ => bail!("rank {rank} did not measure its latency"),
        };
        timers.into_iter().map(latency).collect()
    }
}

fn one_way(streams: &mut [Streams], from: usize, to: usize) -> Result<Flood> {
    let sent = streams[from].sent.take();
    let sent = sent.with_context(|| format!("rank {from} did not flood"))?;
    // The target of a one-sided operation sees nothing.
    let Some(received) = streams[to].received.take() else {
        return Ok(sent);
    };
    ensure!(
        sent.messages == received.messages,
        "{} messages were sent but {} arrived",
        sent.messages,
        received.messages
    );
    // A send can be done before it has arrived, and either rank may start its clock late.
    let elapsed = sent.elapsed.max(received.elapsed);
    // The receiver's lane counts are whole; the sender's may still await acknowledgements.
    Ok(Flood {
        elapsed,
        ..received
    })
}
