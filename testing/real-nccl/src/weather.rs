//! Congestion that a job must sit out, since all of its data still arrives.

use std::thread;
use std::time::Duration;

use anyhow::Result;
use braid_faults::Treatment;

use crate::Job;

/// How many times slower things become.
const SLOWDOWN: f64 = 40.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Weather {
    /// A path runs at a fortieth of its rate for a second.
    OneSlow,
    AllSlow,
    /// On the soft fabric, congestion control does that to a path's queue pairs, each apart.
    Throttled,
    /// On the soft fabric, flow control stops the port for 500 ms.
    Paused,
    /// On TCP, all paths lose 1% of their packets for a second.
    Lossy,
}

impl Weather {
    /// Returns when it is over. `rates` are the paths', and `path` is the one that it picks.
    pub fn pass(self, job: &Job, rates: &[f64], path: usize) -> Result<()> {
        if self == Self::Paused {
            job.fabric().pause_port(0, Duration::from_millis(500));
            return Ok(());
        }
        self.set(job, rates, path, true)?;
        thread::sleep(Duration::from_secs(1));
        self.set(job, rates, path, false)
    }

    fn set(self, job: &Job, rates: &[f64], path: usize, is_on: bool) -> Result<()> {
        let set_rate = |path: usize| {
            let rate = rates[path] / if is_on { SLOWDOWN } else { 1.0 };
            match job.fabric_if_any() {
                Some(fabric) => fabric.set_rate(path, rate.to_string().parse()?),
                None => job.network().set_rate(path, rate)?,
            }
            Ok(())
        };
        match self {
            Self::OneSlow => set_rate(path),
            Self::AllSlow => (0..rates.len()).try_for_each(set_rate),
            Self::Throttled => {
                let mut ends = job.fabric().queue_pairs();
                ends.retain(|end| end.path == Some(path));
                // A quarter of the ends send in each direction.
                let rate = rates[path] / (ends.len() / 4).max(1) as f64 / SLOWDOWN;
                let rate = if is_on {
                    rate.to_string().parse()?
                } else {
                    Default::default()
                };
                ends.iter()
                    .for_each(|end| job.fabric().throttle(end.number, rate));
                Ok(())
            }
            Self::Lossy => job.network().treat_all(if is_on {
                Treatment::Lose
            } else {
                Treatment::Forward
            }),
            Self::Paused => unreachable!("it ends by itself"),
        }
    }
}
