//! `braid bench`: a sweep over sizes, pairs of ranks and contenders.

mod contenders;
mod options;
mod outputs;
mod pairing;
mod plan;
mod sweep;
mod tally;

use std::io::Write;
use std::time::SystemTime;

use anyhow::Result;
use braid::launch::{Launch, Meeting};

use crate::job::{Greeting, Origin};
use crate::measure::GpuChoice;
use crate::ranks::Membership;
use crate::results::{FORMAT, Results, VERSION, table};
use contenders::{Contender, Starter};
pub use options::{EXAMPLES, Options};
use outputs::Outputs;
use plan::Plan;
use sweep::{Sweep, progress_bar};
use tally::Tally;

const DEFAULT_RANKS: usize = 2;

/// Runs the sweep, writing each row as it is measured. This program's `rank [PATH]` must serve.
pub fn run(options: &Options, out: &mut impl Write) -> Result<()> {
    let memory = options.memory.choices()?;
    let plan = Plan::new(options, &memory)?;
    let timeout = options.job.timeout;
    let (membership, launch) = match options.job.origin()? {
        Origin::Local(ranks) => {
            let ranks = ranks.unwrap_or(DEFAULT_RANKS);
            if memory.iter().all(Option::is_none) {
                plan.check_memory(ranks)?;
            }
            (Membership::local(ranks, timeout), None)
        }
        Origin::Launched(launch) => {
            let meeting = Meeting::join(&launch, timeout)?;
            (Membership::launched(meeting, timeout), Some(launch))
        }
    };
    let starter = Starter {
        options,
        membership: &membership,
        launch: launch.as_ref(),
    };
    // The others must hear the cause before they see this rank's connections break.
    let mut contenders = Vec::new();
    measure_all(&starter, &plan, &memory, &mut contenders, out)
        .inspect_err(|error| membership.abort(error))
}

fn measure_all(
    starter: &Starter,
    plan: &Plan,
    memory: &[Option<GpuChoice>; 2],
    contenders: &mut Vec<Contender>,
    out: &mut impl Write,
) -> Result<()> {
    let Starter {
        options,
        membership,
        ..
    } = *starter;
    greet(membership, plan, options, memory)?;
    let rounds = plan.rounds(membership.size)?;
    let outputs = match membership.is_root() {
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
        setup: plan.setup(pairs, starter.launch.map(Launch::launcher)),
        series: Vec::new(),
    };
    (*contenders, results.setup.hosts) = starter.start()?;
    for contender in contenders.iter_mut() {
        results.series.push(std::mem::take(&mut contender.series));
        contender
            .tallies
            .resize_with(plan.sizes.len(), Tally::default);
    }

    let shows_table = membership.is_root() && !outputs.take_stdout();
    let steps = contenders.len() * (rounds.len() * plan.sizes.len() + plan.drill.iter().len());
    let mut sweep = Sweep {
        plan,
        memory,
        contenders,
        results: &mut results,
        bar: progress_bar(steps, membership.is_root())?,
    };
    let mut screen = outputs.screen(&mut *out);
    if let Some(library) = options.default_plugin().filter(|_| shows_table) {
        writeln!(screen, "library: {}", library.display())?;
    }
    sweep.run(&rounds, shows_table.then_some(&mut screen))?;
    drop(sweep);
    let ending = shows_table.then(|| table::end(&results, &mut screen));
    let shown = ending.unwrap_or(Ok(())).and(screen.finish());
    // What was measured is kept, whatever happens in closing.
    let closed = contenders
        .drain(..)
        .try_for_each(|one| one.processes.close());
    outputs.write(&results, out)?;
    closed?;
    Ok(shown?)
}

fn greet(
    membership: &Membership,
    plan: &Plan,
    options: &Options,
    memory: &[Option<GpuChoice>; 2],
) -> Result<()> {
    let (plugins, on_gpu) = (options.plugin.len(), memory.iter().any(Option::is_some));
    let flags = format!("{plan:?} {:?} {plugins} {on_gpu}", options.policy);
    Greeting::check(&membership.gather(Greeting::of_bench(flags))?)
}
