//! Many connections between two processes: what they cost, and how long a fault holds up the slowest.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use braid_faults::{ENDLESS, End, Holdings, NOT_CONNECTED, Work, now};

use crate::contender::Contender;
use crate::disturbed::{ENDS, Run};
use crate::summary::{Shortfall, Summary};

/// Each begins with its number of connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scale {
    /// For each connection, both ends together, once it has carried one small message.
    Quiet(usize, Cost),
    /// The longest stall of any connection, in milliseconds, when so many of four paths die.
    Loss(usize, usize, Doing),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cost {
    QueuePairs,
    Descriptors,
    Ports,
    Kibibytes,
    /// To open it, while all are being opened.
    Microseconds,
}

/// What the connections are doing when the paths die.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Doing {
    Streaming,
    /// They have carried one small message, so each has one lane. Then they send another.
    Resting,
    /// The time is that of opening them all, less that on a healthy network.
    Opening,
}

const STREAMED: usize = 32 << 10;

impl Scale {
    pub fn unit(self) -> String {
        match self {
            Self::Quiet(count, cost) => format!("{cost:?} each, of {count}"),
            Self::Loss(count, dead, _) => format!("ms stalled, {count}; {dead} dead"),
        }
    }

    /// Its rounds, and for how many milliseconds each waits.
    pub fn pace(self) -> (u16, u64, Summary) {
        match self {
            Self::Quiet(_, Cost::Microseconds) => (3, 20_000, Summary::Median),
            Self::Quiet(..) => (1, 20_000, Summary::Median),
            Self::Loss(..) => (25, 5000, Summary::Largest),
        }
    }

    pub fn run(self, contender: &Contender, time: Duration) -> Result<f64> {
        let work = |connections, size| Work {
            connections,
            size,
            varied: false,
            check: false,
            members: 1,
        };
        let (count, dead, doing) = match self {
            Self::Quiet(count, cost) => return quiet(contender, work(count, 64), cost, time),
            Self::Loss(count, dead, doing) => (count, dead, doing),
        };
        let size = if doing == Doing::Streaming {
            STREAMED
        } else {
            64
        };
        let spawn = || Run::spawn(contender, work(count, size), time);
        let kill_paths = |run: &Run| (0..dead).try_for_each(|path| run.set_silent(path, true));
        let run = spawn()?;
        let healthy = open(&run)?;
        let stall = match doing {
            Doing::Opening => {
                drop(run);
                let run = spawn()?;
                kill_paths(&run)?;
                let took = open(&run).map_err(|error| {
                    match format!("{error:#}").contains(NOT_CONNECTED) {
                        true => Shortfall::Never.into(),
                        false => error,
                    }
                });
                took?.saturating_sub(healthy)
            }
            Doing::Resting => {
                exchange(&run, 1)?;
                kill_paths(&run)?;
                exchange(&run, 2)?
            }
            Doing::Streaming => {
                run.allow(ENDLESS)?;
                sleep(Duration::from_millis(600));
                run.take_stall()?;
                kill_paths(&run)?;
                sleep(Duration::from_millis(300));
                run.wait_for_all()?
            }
        };
        Ok(stall.as_secs_f64() * 1e3)
    }
}

/// Returns how long it took.
fn open(run: &Run) -> Result<Duration> {
    run.status(End::Sender)?;
    run.status(End::Receiver)?;
    let start = now();
    run.connect()?;
    let [near, far] = ENDS.map(|end| run.status(end));
    Ok(near?.opened_at.max(far?.opened_at) - start)
}

/// Each connection carries its nth message. Returns how long that took.
fn exchange(run: &Run, nth: u64) -> Result<Duration> {
    let start = now();
    run.allow(nth)?;
    let finish = |end| anyhow::Ok(run.timeline(end)?.finishes.get(nth as usize - 1).copied());
    let finished = || -> Result<_> { Ok(finish(End::Sender)?.zip(finish(End::Receiver)?)) };
    run.wait(finished).map(|(near, far)| near.max(far) - start)
}

fn quiet(contender: &Contender, work: Work, cost: Cost, time: Duration) -> Result<f64> {
    let run = Run::spawn(contender, work, time)?;
    let total = |of: fn(Holdings) -> usize| -> Result<f64> {
        let held = |end| run.status(end).and_then(|_| run.rank(end).holdings());
        Ok((of(held(End::Sender)?) + of(held(End::Receiver)?)) as f64)
    };
    let of = match cost {
        Cost::Descriptors => |held: Holdings| held.descriptors,
        Cost::Ports => |held: Holdings| held.ports,
        _ => |held: Holdings| held.bytes >> 10,
    };
    let before = total(of)?;
    let took = open(&run)?;
    exchange(&run, 1)?;
    let all = match cost {
        Cost::QueuePairs => run.fabric()?.counters().live_qps as f64,
        Cost::Microseconds => took.as_secs_f64() * 1e6,
        _ => total(of)? - before,
    };
    Ok(all / work.connections as f64)
}
