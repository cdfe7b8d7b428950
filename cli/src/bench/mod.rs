//! `braid bench`: a sweep over sizes, pairs of ranks and contenders.

mod contenders;
mod options;
mod outputs;
mod pairing;
mod plan;
mod tally;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use braid::launch::{Launch, Meeting};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::job::Origin;
use crate::measure::{GpuChoice, Operation, Watching};
use crate::ranks::{RankPair, Roster};
use crate::results::table::{self, Table};
use crate::results::{FORMAT, Results, VERSION};
use crate::units::format_size;
use contenders::{Contender, Field};
pub use options::{EXAMPLES, Options};
use outputs::Outputs;
use plan::Plan;
use tally::Tally;

const DEFAULT_RANKS: usize = 2;

/// Runs the sweep, writing each row as it is measured. This program's `rank [PATH]` must serve.
pub fn run(options: &Options, out: &mut impl Write) -> Result<()> {
    let memory = options.memory.choices()?;
    let plan = Plan::new(options, &memory)?;
    let timeout = options.job.timeout;
    let (roster, launch) = match options.job.origin()? {
        Origin::Local(ranks) => {
            let ranks = ranks.unwrap_or(DEFAULT_RANKS);
            if memory.iter().all(Option::is_none) {
                plan.check_memory(ranks)?;
            }
            (Roster::local(ranks, timeout), None)
        }
        Origin::Launched(launch) => {
            let meeting = Meeting::join(&launch, timeout)?;
            (Roster::launched(meeting, timeout), Some(launch))
        }
    };
    let field = Field {
        options,
        roster: &roster,
        launch: launch.as_ref(),
    };
    // The others must hear the cause before they see this rank's connections break.
    let mut contenders = Vec::new();
    conduct(&field, &plan, &memory, &mut contenders, out).inspect_err(|error| roster.abort(error))
}

fn conduct(
    field: &Field,
    plan: &Plan,
    memory: &[Option<GpuChoice>; 2],
    contenders: &mut Vec<Contender>,
    out: &mut impl Write,
) -> Result<()> {
    let Field {
        options, roster, ..
    } = *field;
    agree(roster, plan, options, memory)?;
    let rounds = plan.rounds(roster.size)?;
    let outputs = match roster.is_root() {
        true => Outputs::check(options)?,
        false => Outputs::default(),
    };
    let pairs = rounds.iter().map(Vec::len).sum();
    let arguments = std::env::args_os().map(|word| word.to_string_lossy().into());
    let mut results = Results {
        format: FORMAT.into(),
        version: VERSION,
        braid_version: env!("CARGO_PKG_VERSION").into(),
        started: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
        command: arguments.collect(),
        setup: plan.setup(pairs, field.launch.map(Launch::launcher)),
        series: Vec::new(),
    };
    (*contenders, results.setup.hosts) = field.start()?;
    for contender in contenders.iter_mut() {
        results.series.push(std::mem::take(&mut contender.series));
        contender
            .tallies
            .resize_with(plan.sizes.len(), Tally::default);
    }

    let shows_table = roster.is_root() && !outputs.take_stdout();
    let steps = contenders.len() * (rounds.len() * plan.sizes.len() + plan.drill.iter().len());
    let mut sweep = Sweep {
        plan,
        memory,
        contenders,
        results: &mut results,
        bar: progress_bar(steps, roster.is_root())?,
    };
    let mut screen = outputs.screen(&mut *out);
    sweep.run(&rounds, shows_table.then_some(&mut screen))?;
    drop(sweep);
    let ending = shows_table.then(|| table::end(&results, &mut screen));
    let shown = ending.unwrap_or(Ok(())).and(screen.finish());
    // What was measured is kept, whatever happens in closing.
    let closed = contenders.drain(..).try_for_each(|one| one.crew.close());
    outputs.write(&results, out)?;
    closed?;
    Ok(shown?)
}

/// Ranks with different plans would take different steps.
fn agree(
    roster: &Roster,
    plan: &Plan,
    options: &Options,
    memory: &[Option<GpuChoice>; 2],
) -> Result<()> {
    let mut hasher = DefaultHasher::new();
    let (plugins, on_gpu) = (options.plugin.len(), memory.iter().any(Option::is_some));
    format!("{plan:?} {:?} {plugins} {on_gpu}", options.policy).hash(&mut hasher);
    let all = roster.gather((env!("CARGO_PKG_VERSION").to_owned(), hasher.finish()))?;
    match all.iter().position(|one| *one != all[0]) {
        Some(rank) if all[rank].0 != all[0].0 => {
            bail!(
                "rank {rank} runs braid {}, and rank 0 {}",
                all[rank].0,
                all[0].0
            )
        }
        Some(rank) => bail!("rank {rank} was started with other flags than rank 0"),
        None => Ok(()),
    }
}

/// It shows only on a terminal.
fn progress_bar(steps: usize, wanted: bool) -> Result<ProgressBar> {
    let bar = match wanted {
        true => ProgressBar::new(steps as u64).with_finish(ProgressFinish::AndClear),
        false => ProgressBar::hidden(),
    };
    bar.set_style(ProgressStyle::with_template(
        "{bar:30} {pos}/{len}, {elapsed} so far, {eta} left: {wide_msg}",
    )?);
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(500));
    }
    Ok(bar)
}

struct Sweep<'a> {
    plan: &'a Plan,
    memory: &'a [Option<GpuChoice>; 2],
    /// In the order of the results' series.
    contenders: &'a mut [Contender],
    results: &'a mut Results,
    bar: ProgressBar,
}

impl Sweep<'_> {
    /// Rows are complete, and written, in the last round.
    fn run(&mut self, rounds: &[Vec<RankPair>], mut out: Option<&mut impl Write>) -> Result<()> {
        let mut table = None;
        for (nth, pairs) in rounds.iter().enumerate() {
            self.connect(pairs)?;
            if let (None, Some(out)) = (&table, &mut out) {
                table = Some(self.bar.suspend(|| Table::begin(self.results, out))?);
            }
            for (step, &size) in self.plan.sizes.iter().enumerate() {
                self.bar.set_message(match rounds.len() {
                    1 => format_size(size),
                    all => format!("round {} of {all}, {}", nth + 1, format_size(size)),
                });
                for (contender, series) in self.contenders.iter_mut().zip(&mut self.results.series)
                {
                    measure(contender, self.plan, pairs, step)?;
                    self.bar.inc(1);
                    if nth + 1 < rounds.len() {
                        continue;
                    }
                    let row = match pairs[..] {
                        [] => contender.tallies[step].collective_row(size),
                        _ => contender.tallies[step].row(size),
                    };
                    if let (Some(table), Some(out)) = (&table, &mut out) {
                        self.bar.suspend(|| table.row(&series.label, &row, out))?;
                    }
                    series.rows.push(row);
                }
            }
            if let Some(time) = self.plan.drill.filter(|_| nth == 0) {
                self.drill(pairs[0], time).context("in the drill")?;
            }
            if nth + 1 < rounds.len() {
                let mut all = self.contenders.iter_mut();
                all.try_for_each(|contender| contender.crew.disconnect())?;
            }
        }
        let last = self.plan.sizes.len() - 1;
        for (contender, series) in self.contenders.iter_mut().zip(&mut self.results.series) {
            series.timeline = contender.tallies[last].timeline();
            let largest = (&contender.tallies[last], self.plan.sizes[last]);
            let pairs = rounds.iter().flatten();
            series.pairs = tally::pair_figures(pairs, &contender.tallies[0], largest);
        }
        Ok(())
    }

    /// Endpoints connect by themselves.
    fn connect(&mut self, pairs: &[RankPair]) -> Result<()> {
        if self.plan.operation != Operation::Send {
            return Ok(());
        }
        for (Contender { crew, .. }, series) in
            self.contenders.iter_mut().zip(&mut self.results.series)
        {
            let lanes = crew.connect(pairs)?;
            series.lanes = series.lanes.or(lanes);
            if self.memory.iter().any(Option::is_some) {
                let described = crew.use_memory(pairs, self.memory)?;
                let memory = &mut self.results.setup.memory;
                *memory = memory.take().or(described);
            }
        }
        Ok(())
    }

    fn drill(&mut self, pair: RankPair, time: Duration) -> Result<()> {
        self.bar.set_message("drill");
        let task = self.plan.drill_task(time);
        for (contender, series) in self.contenders.iter_mut().zip(&mut self.results.series) {
            // The plugin's warnings are part of the show, and must not run into the bar.
            let flood = || contender.crew.flood(&[pair], task, Watching::Drill);
            if let Some((flood, seen)) = self.bar.suspend(flood)?.pop() {
                series.drill = Some(tally::drill(pair, &flood, seen)?);
            }
            self.bar.inc(1);
        }
        Ok(())
    }
}

fn measure(contender: &mut Contender, plan: &Plan, pairs: &[RankPair], step: usize) -> Result<()> {
    let (crew, tally) = (&mut contender.crew, &mut contender.tallies[step]);
    let task = plan.task(plan.sizes[step]);
    let during = |what| format!("measuring {what} at {}", format_size(task.work.size));
    if plan.flood {
        let watching = match step + 1 == plan.sizes.len() {
            true => Watching::Lanes,
            false => Watching::No,
        };
        let floods = crew.flood(pairs, task, watching);
        for (&pair, (flood, seen)) in pairs
            .iter()
            .zip(floods.with_context(|| during("bandwidth"))?)
        {
            tally.add_flood(pair, flood, seen);
        }
    }
    if plan.ping_pong {
        let latencies = crew.ping_pong(pairs, task);
        tally.add_latencies(latencies.with_context(|| during("latency"))?);
    }
    Ok(())
}
