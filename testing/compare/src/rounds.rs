//! Measuring a row: the two sides take turns, round after round.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use braid_cli::units;

use crate::counted::{self, Counts, Traffic, Workload};
use crate::crowd::{self, Crowd};
use crate::ground::Ground;
use crate::nic_loss::NicLoss;
use crate::operations::{Bench, OneSided, OpenMpi, ucx};
use crate::outcome::{Outcome, Samples};
use crate::peer::{BARE_LOOP, ONE_CONNECTION, Peer, SOCKET, UCX};
use crate::rows::{self, Figure, Measure, Row};
use crate::setup::{Identity, Setup, Side};
use crate::summary::{Shortfall, Summary};
use crate::{bare, jobs, timed};

#[derive(clap::Args)]
pub struct Method {
    /// Rounds of each row [default: 1 to 25, by the row]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    rounds: Option<u16>,

    /// Each side's time in a round; of a fault's row, how long it waits [default: by the row]
    #[arg(long, value_name = "TIME", value_parser = units::parse_duration)]
    duration: Option<Duration>,

    /// The first seed from which the rounds draw their shapes and hashes
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u32,

    /// Measure only this side
    #[arg(long, ignore_case = true)]
    side: Option<Side>,

    /// Where callgrind's profiles are left, for callgrind_annotate
    #[arg(long, value_name = "DIR", default_value = "build/profiles")]
    profiles: PathBuf,

    #[command(flatten)]
    setup: Setup,
}

impl Method {
    fn measures(&self, side: Side) -> bool {
        self.side.is_none_or(|only| only == side)
    }

    /// Names the first file that the row needs and lacks.
    pub fn check(&self, row: &Row) -> Result<()> {
        let sides = Side::BOTH.into_iter();
        sides
            .filter(|&side| self.measures(side))
            .try_for_each(|side| self.setup.check(row, side))
    }

    /// A row's rounds, and each side's time in one.
    fn pace(&self, row: &Row) -> (u16, Duration, Summary) {
        // Modelled paths are steady. What runs as fast as it can is noisy, and needs many short rounds.
        let (rounds, milliseconds, summary) = match (row.measure, row.ground) {
            (Measure::Scale(scale), _) => scale.pace(),
            (Measure::Stream(trial, _), ground) => trial.pace(ground),
            (Measure::Job(jobs::Trial::Share(..) | jobs::Trial::ShareAfterLoad(..)), _) => {
                (5, 0, Summary::Smallest)
            }
            (Measure::Job(jobs::Trial::DrawnShare { .. }), _) => (11, 0, Summary::Smallest),
            (Measure::Job(jobs::Trial::Congested(..)), _) => (5, 0, Summary::Largest),
            (Measure::Job(jobs::Trial::Stall(_)), _) => (7, 10_000, Summary::Largest),
            (Measure::Job(jobs::Trial::Nic(loss, _)), _) => match loss {
                NicLoss::Stall(_) => (12, 10_000, Summary::Largest),
                NicLoss::Bandwidth => (6, 10_000, Summary::Median),
                NicLoss::Return(_) => (3, 10_000, Summary::Largest),
                NicLoss::Flapping(_) => (1, 10_000, Summary::Largest),
            },
            (Measure::CheckedBandwidth(_), _) => (1, 700, Summary::Median),
            // The second only shows that the count repeats.
            (Measure::Instructions(..) | Measure::Doorbells(_), _) => {
                (1 + u16::from(self.side.is_none()), 0, Summary::Median)
            }
            (Measure::Job(jobs::Trial::Speed(_) | jobs::Trial::Start), _) => {
                (5, 0, Summary::Median)
            }
            (Measure::Crowd(Crowd::Idle(_)), _) => (1, 10_000, Summary::Largest),
            (Measure::Crowd(_), _) => (3, 1000, Summary::Median),
            (Measure::HelperTime(_), _) => (7, 300, Summary::Median),
            (Measure::Latency(_), _) => (15, 80, Summary::Median),
            // Each round starts a launcher or builds a namespace.
            (Measure::Collective(..), _) => (11, 150, Summary::Median),
            (_, Ground::Isolated) => (5, 150, Summary::Median),
            (Measure::OneSided(..), Ground::Loopback) => (15, 250, Summary::Median),
            (Measure::OneSided(..) | Measure::PutShare(_), _) => (3, 700, Summary::Median),
            (_, Ground::Loopback) => (25, 120, Summary::Median),
            _ => (5, 700, Summary::Median),
        };
        let time = Duration::from_millis(milliseconds);
        (
            self.rounds.unwrap_or(rounds),
            self.duration.unwrap_or(time),
            summary,
        )
    }
}

/// Remembers what several rows have in common.
pub struct Rounds<'a> {
    method: &'a Method,
    outcomes: HashMap<&'static str, Outcome>,
    counts: HashMap<(Identity, Workload, u16), Counts>,
    /// In MB/s, for a row and a round.
    controls: HashMap<(&'static str, u16), f64>,
    open_mpi: Option<OpenMpi>,
}

impl<'a> Rounds<'a> {
    pub fn new(method: &'a Method) -> Self {
        Self {
            method,
            outcomes: HashMap::new(),
            counts: HashMap::new(),
            controls: HashMap::new(),
            open_mpi: None,
        }
    }

    pub fn outcome(&mut self, row: &Row) -> Result<Outcome> {
        if let Some(outcome) = self.outcomes.get(row.name) {
            return Ok(outcome.clone());
        }
        let outcome = match row.measure {
            Measure::MeanOf(names) => {
                let parts = names.iter().map(|name| self.outcome(rows::named(name)));
                Outcome::geometric_mean(&parts.collect::<Result<Vec<_>>>()?)
            }
            _ => self.take_turns(row)?,
        };
        self.outcomes.insert(row.name, outcome.clone());
        Ok(outcome)
    }

    fn take_turns(&mut self, row: &Row) -> Result<Outcome> {
        let (rounds, time, summary) = self.method.pace(row);
        // One lucky round must not choose the settings that the worst round is to judge.
        let trials = rounds.div_ceil(if summary == Summary::Smallest { 2 } else { 5 });
        let (peer, mut note) = self
            .best_peer(row, trials, time)
            .context(Side::Peer.name())?;
        let row = &Row { peer, ..*row };
        let mut samples = Side::BOTH.map(|_| Samples::new(summary));
        let mut turns = Side::BOTH;
        for round in 0..rounds {
            for side in turns {
                let samples = &mut samples[side as usize];
                if !self.method.measures(side) || samples.shortfall.is_some() {
                    continue;
                }
                let mut figure = self.sample(row, side, round, time);
                // NCCL's socket transport can lose its place when a full TCP window parts a header
                // from its inline data. Turning inline data off would slow the peer down.
                if let (Err(error), Side::Peer, SOCKET) = (&figure, side, row.peer)
                    && !error.is::<Shortfall>()
                {
                    eprintln!("{}: repeating the peer's round after: {error:#}", row.name);
                    figure = self.sample(row, side, round, time);
                }
                let shortfall = figure.as_ref().err().and_then(|error| error.downcast_ref());
                match (shortfall, side) {
                    (None, _) | (Some(Shortfall::Fatal), Side::Braid) => {
                        samples.push(figure.context(side.name())?)
                    }
                    (Some(&shortfall), _) => samples.shortfall = Some(shortfall),
                }
            }
            turns.reverse();
        }
        if let (Measure::Job(_), false) = (row.measure, summary == Summary::Median) {
            let [peer, braid] = samples.each_ref().map(|side| match side.median() {
                median if median.is_nan() => "-".into(),
                median => units::format_number(median),
            });
            let controls = self.controls.iter().filter(|(key, _)| key.0 == row.name);
            let least = controls.map(|(_, &control)| control).reduce(f64::min);
            let least = least.map_or(String::new(), |rate| format!("  control >= {rate:.0} MB/s"));
            note = format!("medians: {peer}, {braid}{least}  {note}");
        }
        Ok(Outcome {
            note,
            ..Outcome::new(&samples)
        })
    }

    /// The peer with the settings that gave the largest figure, and a note that names them. Those
    /// rounds are not used again, since the largest is also the luckiest.
    fn best_peer(&mut self, row: &Row, rounds: u16, time: Duration) -> Result<(Peer, String)> {
        if row.peer.alternatives.is_empty() || !self.method.measures(Side::Peer) {
            return Ok((row.peer, String::new()));
        }
        let choices = row.peer.alternatives.iter().chain([&row.peer.settings]);
        let mut totals: Vec<_> = choices
            .map(|&settings| {
                (
                    Peer {
                        settings,
                        ..row.peer
                    },
                    0.0,
                )
            })
            .collect();
        for round in 0..rounds {
            for (peer, total) in &mut totals {
                *total += self.sample(
                    &Row {
                        peer: *peer,
                        ..*row
                    },
                    Side::Peer,
                    round,
                    time,
                )?;
            }
        }
        let best = totals.into_iter().max_by(|a, b| a.1.total_cmp(&b.1));
        let best = best.map_or(row.peer, |(peer, _)| peer);
        let settings: Vec<_> = best
            .settings
            .iter()
            .map(|(k, v)| format!("{k}={v}"))
            .collect();
        Ok((best, format!("peer: {}", settings.join(" "))))
    }

    fn sample_job(
        &mut self,
        row: &Row,
        trial: jobs::Trial,
        side: Side,
        number: u16,
        time: Duration,
    ) -> Result<f64> {
        let setup = &self.method.setup;
        let seed = u64::from(self.method.seed) + u64::from(number);
        let round = jobs::Round::new(trial, row.ground, seed);
        let figure = round.measure(setup.job(row, side), time)?;
        if !trial.has_control() {
            return Ok(figure);
        }
        let control = match self.controls.entry((row.name, number)) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(place) => {
                *place.insert(round.control(setup.plain_job()).context("the control")?)
            }
        };
        Ok(100.0 * figure / control)
    }

    fn sample(&mut self, row: &Row, side: Side, round: u16, time: Duration) -> Result<f64> {
        if let Measure::Job(trial) = row.measure {
            return self.sample_job(row, trial, side, round, time);
        }
        let is_peer = |peer: Peer| side == Side::Peer && row.peer.name == peer.name;
        let contender =
            self.method
                .setup
                .enter(row, side, round.wrapping_add(self.method.seed as u16))?;
        let bench = Bench {
            command: &self.method.setup.build.command,
            contender: &contender,
            time,
        };
        let figure = match row.measure {
            Measure::Bandwidth(size) if is_peer(BARE_LOOP) => {
                bare::bandwidth(row.peer.settings, size, time)?
            }
            Measure::Bandwidth(size) => timed::bandwidth(&contender, size, false, time)?,
            Measure::BandwidthInTurn(size) => timed::bandwidth_in_turn(&contender, size, time)?,
            Measure::HelperTime(size) => timed::helper_time(&contender, size, time)?,
            Measure::Scale(scale) => scale.run(&contender, time)?,
            Measure::Crowd(crowd) => crowd::measure(&contender, crowd, time)?,
            Measure::BandwidthAfterSmall(size) => {
                timed::bandwidth_after_small(&contender, size, time)?
            }
            Measure::CheckedBandwidth(size) => timed::bandwidth(&contender, size, true, time)?,
            Measure::Latency(size) => timed::latency(&contender, size, time)?,
            Measure::Instructions(figure, workload) => {
                let workload = match workload {
                    Workload::Exchange(traffic) if is_peer(ONE_CONNECTION) => {
                        Workload::Exchange(Traffic {
                            connections: 1,
                            ..traffic
                        })
                    }
                    _ => workload,
                };
                let key = (Identity::of(row, side), workload, round);
                let counts = match self.counts.get(&key) {
                    Some(&counts) => counts,
                    None => {
                        let name = format!("{}.{}", row.name, side.name());
                        let stem = self.method.profiles.join(name);
                        counted::instructions(&contender, workload, &stem)?
                    }
                };
                self.counts.insert(key, counts);
                match figure {
                    Figure::Plugin => counts.each,
                    Figure::WithHost => counts.with_host,
                    Figure::Unsuccessful(end) => counts.unsuccessful[end as usize],
                }
            }
            Measure::Doorbells(traffic) => counted::doorbells(&contender, traffic)?,
            Measure::Stream(trial, size) => trial.run(&contender, row.ground, size, round, time)?,
            Measure::OneSided(operation, size) if is_peer(UCX) => {
                ucx::bandwidth(&contender, operation, row.peer.settings, size, time)?
            }
            Measure::OneSided(operation, size) => {
                // As in UCX's benchmark.
                let buffers = if row.peer.name == UCX.name {
                    1
                } else {
                    timed::IN_FLIGHT
                };
                bench.bandwidth((side == Side::Braid).then_some(operation), size, buffers)?
            }
            Measure::PutShare(size) => {
                let sum: f64 = row.ground.rates().iter().sum();
                let operation = (side == Side::Braid).then_some(OneSided::Put);
                100.0 * bench.bandwidth(operation, size, timed::IN_FLIGHT)? / sum
            }
            Measure::Collective(collective, ranks) if side == Side::Peer => {
                let open_mpi = self.open_mpi.take().map_or_else(OpenMpi::compile, Ok)?;
                self.open_mpi
                    .insert(open_mpi)
                    .time(collective, ranks, time)?
            }
            Measure::Collective(collective, ranks) => bench.collective(collective, ranks)?,
            Measure::MeanOf(_) | Measure::Job(_) => unreachable!("it is not measured here"),
        };
        contender.leave()?;
        Ok(figure)
    }
}
