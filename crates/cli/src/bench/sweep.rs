//! The measurements in their order: each round, each size, each contender.

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::contenders::Contender;
use super::plan::Plan;
use super::tally;
use crate::measure::{GpuChoice, Operation, Watching};
use crate::ranks::RankPair;
use crate::results::Results;
use crate::results::table::Table;
use crate::units::format_size;

/// It shows only on a terminal.
pub fn progress_bar(steps: usize, wanted: bool) -> Result<ProgressBar> {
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

pub struct Sweep<'a> {
    pub plan: &'a Plan,
    pub memory: &'a [Option<GpuChoice>; 2],
    /// In the order of the results' series.
    pub contenders: &'a mut [Contender],
    pub results: &'a mut Results,
    pub bar: ProgressBar,
}

impl Sweep<'_> {
    /// Rows are complete, and written, in the last round.
    pub fn run(
        &mut self,
        rounds: &[Vec<RankPair>],
        mut out: Option<&mut impl Write>,
    ) -> Result<()> {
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
                all.try_for_each(|contender| contender.processes.disconnect())?;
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
        for (Contender { processes, .. }, series) in
            self.contenders.iter_mut().zip(&mut self.results.series)
        {
            let lanes = processes.connect(pairs)?;
            series.lanes = series.lanes.or(lanes);
            if self.memory.iter().any(Option::is_some) {
                let described = processes.use_memory(pairs, self.memory)?;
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
            let flood = || contender.processes.flood(&[pair], task, Watching::Drill);
            if let Some((flood, seen)) = self.bar.suspend(flood)?.pop() {
                series.drill = Some(tally::drill(pair, &flood, seen)?);
            }
            self.bar.inc(1);
        }
        Ok(())
    }
}

fn measure(contender: &mut Contender, plan: &Plan, pairs: &[RankPair], step: usize) -> Result<()> {
    let (processes, tally) = (&mut contender.processes, &mut contender.tallies[step]);
    let task = plan.task(plan.sizes[step]);
    let during = |what| format!("measuring {what} at {}", format_size(task.work.size));
    if plan.flood {
        let watching = match step + 1 == plan.sizes.len() {
            true => Watching::Lanes,
            false => Watching::No,
        };
        let floods = processes.flood(pairs, task, watching);
        for (&pair, (flood, seen)) in pairs
            .iter()
            .zip(floods.with_context(|| during("bandwidth"))?)
        {
            tally.add_flood(pair, flood, seen);
        }
    }
    if plan.ping_pong {
        let latencies = processes.ping_pong(pairs, task);
        tally.add_latencies(latencies.with_context(|| during("latency"))?);
    }
    Ok(())
}
