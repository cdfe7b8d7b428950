//! Starting, directing and ending the processes that measure.
//!
//! A plugin reads its settings once and may hang in any call, so the command never loads it. It
//! has a child for each rank: for all of them on one machine, or under a launcher for its own
//! rank only. There every copy of the command takes the same steps, and rank 0 gets the replies.

use std::collections::BTreeMap;
use std::io;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow, bail};
use braid_process::{Child, Children, Event};

use super::membership::{Membership, TICK};
use super::protocol::{Order, Reply};
use crate::job::{Failure, summarise};
use crate::text::name_ranks;

/// After one rank reports an error, how long another has to turn out dead, and so the cause.
const DEATH_GRACE: Duration = Duration::from_millis(200);
/// How long a rank that has closed may take to tidy up and exit.
const EXIT_GRACE: Duration = Duration::from_secs(3);

/// The children are killed when this is dropped, and when the thread that started them ends.
pub(crate) struct RankProcesses {
    pub(super) membership: Membership,
    children: Children<Reply>,
}

impl RankProcesses {
    /// Each rank's `command` must end up in [`super::serve`].
    pub fn start(membership: &Membership, command: impl Fn(usize) -> Command) -> Result<Self> {
        let mut children = Children::default();
        for rank in membership.mine.clone() {
            let mut command = command(rank);
            // Whatever a plugin prints must stay out of the results.
            command.stdout(io::stderr());
            children
                .spawn(rank, command)
                .with_context(|| format!("starting rank {rank}"))?;
        }
        let membership = membership.clone();
        Ok(Self {
            membership,
            children,
        })
    }

    /// Returns once every rank that has an order has answered, and fails once one of them has made
    /// no progress for the timeout. The root gets every rank's answer, and the others get none.
    pub(super) fn ask(
        &mut self,
        order: impl Fn(usize) -> Option<Order>,
    ) -> Result<Vec<Option<Reply>>> {
        // When each rank that owes an answer was last heard of.
        let mut pending = BTreeMap::new();
        for rank in self.membership.mine.clone() {
            if let Some(order) = order(rank) {
                let child = self
                    .children
                    .get(rank)
                    .with_context(|| format!("rank {rank} has died"))?;
                // If the rank has gone, its last event says why.
                let _ = child.channel().send(&order);
                pending.insert(rank, Instant::now());
            }
        }
        let mut replies: Vec<_> = self.membership.mine.clone().map(|_| None).collect();
        let timeout = self.membership.timeout;
        loop {
            self.listen(&mut pending, &mut replies)?;
            let silences = pending.iter().map(|(&rank, heard)| (rank, heard.elapsed()));
            let silences = self
                .membership
                .gather(silences.collect::<Vec<_>>())?
                .concat();
            if silences.iter().any(|(_, silence)| *silence >= timeout) {
                // A rank that hangs soon holds up its peer, and either may be found first.
                let stuck = silences.iter().filter(|(_, time)| *time >= timeout / 2);
                let stuck: Vec<_> = stuck.map(|(rank, _)| *rank).collect();
                bail!(
                    "timed out: no progress for {timeout:?} on {}",
                    name_ranks(&stuck)
                );
            }
            if self.membership.broadcast(silences.is_empty())? {
                return Ok(self
                    .membership
                    .gather(replies)?
                    .into_iter()
                    .flatten()
                    .collect());
            }
        }
    }

    /// For one tick at most.
    fn listen(
        &mut self,
        pending: &mut BTreeMap<usize, Instant>,
        replies: &mut [Option<Reply>],
    ) -> Result<()> {
        let end = Instant::now() + TICK;
        while !pending.is_empty()
            && let Some((rank, event)) = self.children.receive(end - Instant::now())
        {
            let reply = &mut replies[rank - self.membership.mine.start];
            match event {
                Event::Message(Reply::Progress) => {
                    pending.entry(rank).and_modify(|at| *at = Instant::now());
                }
                Event::Message(Reply::Failed(failure)) => {
                    return Err(self.cause(rank, failure, replies));
                }
                Event::Message(answer) => {
                    *reply = Some(answer);
                    pending.remove(&rank);
                }
                Event::Gone if matches!(reply, Some(Reply::Closed)) => {}
                Event::Gone => return Err(self.death(rank)),
            }
        }
        Ok(())
    }

    /// Waits a moment for the other ranks' side of the story.
    fn cause(&mut self, rank: usize, failure: Failure, replies: &[Option<Reply>]) -> Error {
        let mut failures = vec![(rank, failure)];
        // A rank that has closed or failed may exit, which explains nothing.
        let mut expected_to_exit = vec![rank];
        let replies = self.membership.mine.clone().zip(replies);
        let closed = replies.filter(|(_, reply)| matches!(reply, Some(Reply::Closed)));
        expected_to_exit.extend(closed.map(|(rank, _)| rank));
        let end = Instant::now() + DEATH_GRACE;
        while failures.len() < self.membership.mine.len()
            && let Some((rank, event)) = self.children.receive(end - Instant::now())
        {
            match event {
                Event::Message(Reply::Failed(failure)) => {
                    failures.push((rank, failure));
                    expected_to_exit.push(rank);
                }
                Event::Message(Reply::Closed) => expected_to_exit.push(rank),
                Event::Gone if !expected_to_exit.contains(&rank) => return self.death(rank),
                _ => {}
            }
        }
        anyhow!(summarise(&failures, self.membership.size))
    }

    fn death(&mut self, rank: usize) -> Error {
        match self.children.remove(rank).map(Child::reap) {
            Some(Ok(status)) => anyhow!("rank {rank} died ({status})"),
            Some(Err(error)) => anyhow!("rank {rank} is lost: {error}"),
            None => anyhow!("rank {rank} has died"),
        }
    }

    /// Closes the connections in good order.
    pub fn close(mut self) -> Result<()> {
        self.ask(|_| Some(Order::Close)).context("closing")?;
        while self.children.receive(EXIT_GRACE).is_some() {}
        Ok(())
    }
}
