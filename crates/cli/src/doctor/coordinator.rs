//! Rank 0 directs the probe, and every rank, it too, carries out its part of each step.
//!
//! All of this goes through the meeting, so it needs none of the NICs that are being probed.

use std::collections::BTreeMap;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use braid::launch::Meeting;
use braid::probe::{Counters, Fate, Flow, Greeting, Machine, Pace, Receiver, Sender, Step};
use indicatif::{ProgressBar, ProgressStyle};
use serde::{Deserialize, Serialize};

use super::fabric::{self, Limits, Probe, Prober, Site, Trial};
use super::local::Rank;
use super::report::Status;
use crate::job::json;

/// What a step may take beyond the timeout: resolving addresses, and waiting for lost flows.
const STEP_TIME: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
enum Task {
    Offer {
        trial: usize,
        nic: usize,
        labels: Vec<Option<u32>>,
    },
    Answer {
        nic: usize,
        offer: Greeting,
    },
    Measure {
        trial: usize,
        answer: Greeting,
        pace: Pace,
    },
    ReadCounters {
        nic: usize,
    },
}

#[derive(Serialize, Deserialize)]
enum Reply {
    Greeting(Greeting),
    Flows(Vec<Flow>),
    Counters(Counters),
}

#[derive(Serialize, Deserialize)]
enum Order {
    /// With `afresh`, what earlier trials left is dropped first.
    Work {
        tasks: Vec<Task>,
        afresh: bool,
    },
    Leave(Status),
}

pub struct Coordinator<'a> {
    meeting: &'a mut Meeting,
    machine: &'a Machine,
    /// Of one step.
    timeout: Duration,
    senders: BTreeMap<usize, Sender<'a>>,
    receivers: Vec<Receiver>,
}

/// What a task leaves for a later step.
enum Kept<'a> {
    Sender(usize, Sender<'a>),
    Receiver(Receiver),
    Nothing,
}

fn carry_out<'a>(
    machine: &'a Machine,
    task: Task,
    sender: Option<Sender>,
) -> Step<(Kept<'a>, Reply)> {
    Ok(match task {
        Task::Offer { trial, nic, labels } => {
            let (sender, offer) = machine.offer(nic, &labels)?;
            (Kept::Sender(trial, sender), Reply::Greeting(offer))
        }
        Task::Answer { nic, offer } => {
            let (receiver, answer) = machine.answer(nic, &offer)?;
            (Kept::Receiver(receiver), Reply::Greeting(answer))
        }
        Task::Measure { answer, pace, .. } => {
            let sender =
                sender.ok_or_else(|| Fate::Untried("the trial was never offered".into()))?;
            (Kept::Nothing, Reply::Flows(sender.measure(&answer, pace)?))
        }
        Task::ReadCounters { nic } => (Kept::Nothing, Reply::Counters(machine.counters(nic))),
    })
}

impl<'a> Coordinator<'a> {
    pub fn new(meeting: &'a mut Meeting, machine: &'a Machine, timeout: Duration) -> Self {
        Self {
            meeting,
            machine,
            timeout: timeout + STEP_TIME,
            senders: BTreeMap::new(),
            receivers: Vec::new(),
        }
    }

    /// Only rank 0 gets them.
    pub fn gather_ranks(&mut self, own: &Rank) -> Result<Option<Vec<Rank>>> {
        let ranks = json::gather(self.meeting, own, self.timeout)?;
        Ok((self.meeting.rank() == 0).then_some(ranks))
    }

    /// Only rank 0 has orders to give.
    fn scatter(&mut self, orders: &[Order]) -> Result<Order> {
        json::scatter(self.meeting, orders, self.timeout)
    }

    /// Does all the tasks at once, and gives rank 0 every rank's replies.
    fn work(&mut self, tasks: Vec<Task>, afresh: bool) -> Result<Vec<Vec<Step<Reply>>>> {
        if afresh {
            self.senders.clear();
            self.receivers.clear();
        }
        let machine = self.machine;
        let results = thread::scope(|scope| {
            let start = |task: Task| {
                let sender = match &task {
                    Task::Measure { trial, .. } => self.senders.remove(trial),
                    _ => None,
                };
                thread::Builder::new().spawn_scoped(scope, move || carry_out(machine, task, sender))
            };
            let threads = tasks.into_iter().map(start).collect::<Result<Vec<_>, _>>();
            let threads = threads.context("starting a thread")?.into_iter();
            threads
                .map(|thread| thread.join().ok().context("a probe panicked"))
                .collect::<Result<Vec<_>>>()
        })?;
        let mut keep = |(kept, reply)| {
            match kept {
                Kept::Sender(trial, sender) => drop(self.senders.insert(trial, sender)),
                Kept::Receiver(receiver) => self.receivers.push(receiver),
                Kept::Nothing => {}
            }
            reply
        };
        let replies: Vec<_> = results
            .into_iter()
            .map(|result| result.map(&mut keep))
            .collect();
        json::gather(self.meeting, &replies, self.timeout)
    }

    /// The life of every rank but 0.
    pub fn follow(&mut self) -> Result<Status> {
        loop {
            match self.scatter(&[])? {
                Order::Work { tasks, afresh } => drop(self.work(tasks, afresh)?),
                Order::Leave(status) => return Ok(status),
            }
        }
    }

    pub fn finish(&mut self, status: Status) -> Result<()> {
        let orders: Vec<_> = (0..self.meeting.size())
            .map(|_| Order::Leave(status))
            .collect();
        self.scatter(&orders).map(drop)
    }

    /// Each task comes with its rank. What has already failed is passed on in its place.
    fn direct(
        &mut self,
        steps: Vec<Step<(usize, Task)>>,
        afresh: bool,
    ) -> Result<Vec<Step<Reply>>> {
        let mut tasks: Vec<Vec<Task>> = (0..self.meeting.size()).map(|_| Vec::new()).collect();
        let mut assign = |(rank, task): (usize, Task)| {
            tasks[rank].push(task);
            rank
        };
        let ranks: Vec<_> = steps
            .into_iter()
            .map(|step| step.map(&mut assign))
            .collect();
        let orders: Vec<_> = tasks
            .into_iter()
            .map(|tasks| Order::Work { tasks, afresh })
            .collect();
        let Order::Work { tasks, .. } = self.scatter(&orders)? else {
            bail!("rank 0 was given another's order");
        };
        let mut replies: Vec<_> = self
            .work(tasks, afresh)?
            .into_iter()
            .map(Vec::into_iter)
            .collect();
        let reply = |rank: Step<usize>| match rank {
            Ok(rank) => replies[rank]
                .next()
                .with_context(|| format!("rank {rank} left a task undone")),
            Err(fate) => Ok(Err(fate)),
        };
        ranks.into_iter().map(reply).collect()
    }

    fn counters(&mut self, sites: &[Site]) -> Result<Vec<Counters>> {
        let tasks = sites
            .iter()
            .map(|site| Ok((site.name.rank, Task::ReadCounters { nic: site.index })));
        let replies = self
            .direct(tasks.collect(), true)?
            .into_iter()
            .map(|reply| match reply {
                Ok(Reply::Counters(counters)) => counters,
                _ => Counters::new(),
            });
        Ok(replies.collect())
    }

    pub fn probe(&mut self, sites: Vec<Site>, limits: Limits) -> Result<Probe> {
        let before = self.counters(&sites)?;
        let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len}")?;
        let mut prober = JobProber {
            coordinator: self,
            sites: &sites,
            start: Instant::now(),
            bar: ProgressBar::no_length().with_style(style),
        };
        let probe = fabric::probe(&sites, limits, &mut prober);
        prober.bar.finish_and_clear();
        let probe = probe?;
        let after = self.counters(&sites)?;
        let counters = before
            .iter()
            .zip(after)
            .map(|(before, after)| risen(before, after))
            .collect();
        Ok(Probe { counters, ..probe })
    }
}

fn risen(before: &Counters, mut after: Counters) -> Counters {
    after.retain(|name, count| {
        *count = before
            .get(name)
            .map_or(0, |&before| count.saturating_sub(before));
        *count > 0
    });
    after
}

struct JobProber<'a, 'b> {
    coordinator: &'a mut Coordinator<'b>,
    sites: &'a [Site],
    start: Instant,
    bar: ProgressBar,
}

impl Prober for JobProber<'_, '_> {
    fn run(&mut self, trials: &[Trial], pace: Pace) -> Result<Vec<Vec<Flow>>> {
        let out_of_step = || Fate::Untried("a rank answered out of turn".into());
        let greeting = |reply: Step<Reply>| match reply? {
            Reply::Greeting(greeting) => Ok(greeting),
            _ => Err(out_of_step()),
        };
        let sites = self.sites;
        let offers = trials
            .iter()
            .enumerate()
            .map(|(trial, Trial { from, labels, .. })| {
                let (nic, labels) = (sites[*from].index, labels.clone());
                Ok((sites[*from].name.rank, Task::Offer { trial, nic, labels }))
            });
        let offers = self.coordinator.direct(offers.collect(), true)?;
        let answers = trials.iter().zip(offers).map(|(trial, offer)| {
            let (site, offer) = (&sites[trial.to], greeting(offer)?);
            Ok((
                site.name.rank,
                Task::Answer {
                    nic: site.index,
                    offer,
                },
            ))
        });
        let answers = self.coordinator.direct(answers.collect(), false)?;
        let measures = answers.into_iter().enumerate().map(|(trial, answer)| {
            let (site, answer) = (&sites[trials[trial].from], greeting(answer)?);
            Ok((
                site.name.rank,
                Task::Measure {
                    trial,
                    answer,
                    pace,
                },
            ))
        });
        let results = self.coordinator.direct(measures.collect(), false)?;
        let flows = trials.iter().zip(results).map(|(trial, result)| {
            let fate = match result {
                Ok(Reply::Flows(flows)) if flows.len() == trial.labels.len() => return flows,
                Ok(_) => out_of_step(),
                Err(fate) => fate,
            };
            let flow = |label: &Option<u32>| Flow {
                label: label.unwrap_or(0),
                ports: None,
                fate: fate.clone(),
            };
            trial.labels.iter().map(flow).collect()
        });
        Ok(flows.collect())
    }

    fn elapsed(&self) -> Duration {
        self.start.elapsed()
    }

    fn show_progress(&mut self, step: &'static str, done: usize, of: usize) {
        self.bar.set_length(of as u64);
        self.bar.set_position(done as u64);
        self.bar.set_message(step);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_counters_that_rose_are_kept_and_by_how_much() {
        let counters = |pairs: &[(&str, u64)]| -> Counters {
            pairs
                .iter()
                .map(|&(name, count)| (name.into(), count))
                .collect()
        };
        let before = counters(&[("pause", 10), ("drop", 4), ("reset", 9)]);
        let after = counters(&[("pause", 25), ("drop", 4), ("reset", 1), ("new", 7)]);
        assert_eq!(risen(&before, after), counters(&[("pause", 15)]));
    }
}
