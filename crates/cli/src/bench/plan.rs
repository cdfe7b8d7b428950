//! What the flags add up to, once they are found not to contradict each other.

use std::iter;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::options::{Measurement, Options, word};
use super::pairing::Pairing;
use crate::measure::{Amount, Completion, GpuChoice, Operation, Style, Work};
use crate::ranks::{RankPair, Task};
use crate::results::Setup;
use crate::text::counted;
use crate::units::format_size;

const DEFAULT_MIN_SIZE: usize = 16;
const DEFAULT_MAX_SIZE: usize = 2 << 20;
const DEFAULT_IN_FLIGHT: usize = 8;
const MAX_SIZES: usize = 4096;
/// The most memory that a rank's posted messages may take.
const MAX_WINDOW_BYTES: usize = 8 << 30;
const MAX_RANKS_FOR_ALL_PAIRS: usize = 1024;
/// Of an atomic, and of an allreduce's elements.
const WORD: usize = 8;

/// It must be the same on every rank.
#[derive(Debug)]
pub struct Plan {
    pub operation: Operation,
    pub sizes: Vec<usize>,
    pub flood: bool,
    pub ping_pong: bool,
    pub drill: Option<Duration>,
    /// `None` for a collective.
    pairing: Option<Pairing>,
    style: Style,
    /// For the largest size.
    work: Work,
}

impl Plan {
    pub fn new(options: &Options, memory: &[Option<GpuChoice>; 2]) -> Result<Self> {
        refuse_contradictions(options, memory.iter().any(Option::is_some))?;
        let completion = options.completion.unwrap_or_default();
        let in_flight = match (completion, options.in_flight) {
            (Completion::Blocking, Some(count @ 2..)) => {
                bail!("--completion blocking has one message in flight, not --in-flight {count}")
            }
            (Completion::Blocking, _) => 1,
            (_, count) => count.map_or(DEFAULT_IN_FLIGHT, usize::from),
        };
        let (warm_up, amount) = match options.iterations {
            Some(count) => (
                Amount::Messages(count.div_ceil(10)),
                Amount::Messages(count),
            ),
            None => (
                Amount::Time(options.duration / 10),
                Amount::Time(options.duration),
            ),
        };
        let (sizes, paired) = (sizes(options)?, !options.op.is_collective());
        let plan = Self {
            operation: options.op,
            flood: paired && options.only != Some(Measurement::PingPong),
            ping_pong: options.only != Some(Measurement::Flood),
            drill: options.drill,
            pairing: paired.then(|| options.pairing.unwrap_or_default()),
            style: Style {
                in_turn: false,
                completion,
                duplex: options.duplex,
                registering: options.register.unwrap_or_default(),
                buffers: options.buffers.map(|count| count as usize),
            },
            work: Work {
                size: sizes[sizes.len() - 1],
                in_flight: if paired { in_flight } else { 1 },
                warm_up: match options.no_warm_up {
                    true => Amount::Messages(0),
                    false => warm_up,
                },
                amount,
                check: options.check,
            },
            sizes,
        };
        plan.check_buffers()?;
        Ok(plan)
    }

    fn buffers(&self) -> usize {
        self.style.buffers.unwrap_or(self.work.in_flight)
    }

    fn check_buffers(&self) -> Result<()> {
        let (size, in_flight) = (self.work.size, self.work.in_flight);
        let buffers = self.buffers();
        let (most, limit) = (format_size(size), format_size(MAX_WINDOW_BYTES));
        ensure!(
            size * in_flight <= MAX_WINDOW_BYTES,
            "{in_flight} messages of {most} in flight take more than {limit}; lower --in-flight or \
             --max-size"
        );
        ensure!(
            size * buffers <= MAX_WINDOW_BYTES,
            "{buffers} buffers of {most} take more than {limit}; lower --buffers or --max-size"
        );
        ensure!(
            buffers >= in_flight || !(self.work.check || self.drill.is_some()),
            "--check and --drill need a buffer for each message in flight; raise --buffers to \
             {in_flight}, or lower --in-flight"
        );
        Ok(())
    }

    /// Refuses what this many ranks, all on this machine, could not hold.
    pub fn check_memory(&self, ranks: usize) -> Result<()> {
        let bytes = self.buffer_bytes(ranks)?;
        let installed = nix::sys::sysinfo::sysinfo()?.ram_total();
        ensure!(
            bytes as u64 <= installed,
            "the buffers of {} take {} GiB, and this machine has {} GiB; lower \
             --ranks, --in-flight or --max-size",
            counted(ranks, "local rank"),
            bytes >> 30,
            installed >> 30
        );
        Ok(())
    }

    /// Of all ranks together, at the largest size.
    fn buffer_bytes(&self, ranks: usize) -> Result<usize> {
        let ways = |pair: &RankPair| 1 + usize::from(self.style.duplex && pair.from != pair.to);
        let buffers = match &self.rounds(ranks)?[0][..] {
            [] => ranks,
            pairs => pairs.iter().map(ways).sum::<usize>() * (self.buffers() + self.work.in_flight),
        };
        Ok(buffers * self.work.size)
    }

    /// A collective has one round, with no pairs.
    pub fn rounds(&self, ranks: usize) -> Result<Vec<Vec<RankPair>>> {
        let Some(pairing) = self.pairing else {
            return Ok(vec![Vec::new()]);
        };
        ensure!(
            pairing != Pairing::All || ranks <= MAX_RANKS_FOR_ALL_PAIRS,
            "--pairing all takes at most {MAX_RANKS_FOR_ALL_PAIRS} ranks, not {ranks}"
        );
        ensure!(
            ranks > 1 || !self.style.duplex,
            "--duplex needs at least two ranks"
        );
        Ok(pairing.rounds(ranks, self.style.duplex))
    }

    pub fn task(&self, size: usize) -> Task {
        Task {
            operation: self.operation,
            work: Work { size, ..self.work },
            style: self.style,
        }
    }

    /// One way, so that its figures are those of the connection that loses a lane.
    pub fn drill_task(&self, time: Duration) -> Task {
        let mut task = self.task(self.work.size);
        (task.work.amount, task.work.check) = (Amount::Time(time), true);
        task.style.duplex = false;
        task
    }

    /// Without what only the ranks can tell.
    pub fn setup(&self, pairs: usize, launcher: Option<&str>) -> Setup {
        let (seconds, iterations) = match self.work.amount {
            Amount::Time(time) => (Some(time.as_secs_f64()), None),
            Amount::Messages(count) => (None, Some(count)),
        };
        let settings = std::env::vars_os()
            .map(|(name, value)| [name, value].map(|text| text.to_string_lossy().into_owned()))
            .filter(|[name, _]| name.starts_with("NCCL_") || name.starts_with("RCCL_"));
        Setup {
            operation: word(self.operation),
            launcher: launcher.map(Into::into),
            hosts: Vec::new(),
            pairing: self.pairing.map(word),
            pairs,
            flood: self.flood,
            ping_pong: self.ping_pong,
            completion: word(self.style.completion),
            in_flight: self.work.in_flight,
            duplex: self.style.duplex,
            register: word(self.style.registering),
            buffers: self.buffers(),
            checked: self.work.check,
            warm_up: self.work.warm_up().is_some(),
            seconds,
            iterations,
            memory: None,
            settings: settings.map(Into::into).collect(),
        }
    }
}

fn refuse_contradictions(options: &Options, on_gpu: bool) -> Result<()> {
    let of_sends = [
        ("--plugin", !options.plugin.is_empty()),
        ("--drill", options.drill.is_some()),
        ("--memory", on_gpu),
    ];
    let of_sizes = [
        ("--min-size", options.min_size.is_some()),
        ("--max-size", options.max_size.is_some()),
        ("--max-step", options.max_step.is_some()),
    ];
    let of_floods = [
        ("--duplex", options.duplex),
        ("--completion", options.completion.is_some()),
        ("--in-flight", options.in_flight.is_some()),
    ];
    let of_buffers = [
        ("--register", options.register.is_some()),
        ("--buffers", options.buffers.is_some()),
    ];
    let of_pairs = [
        ("--pairing", options.pairing.is_some()),
        ("--only", options.only.is_some()),
    ];
    let (op, operation) = (options.op, format!("--op {}", word(options.op)));
    let no_size = matches!(op, Operation::Atomic | Operation::Barrier);
    let no_flood = options.only == Some(Measurement::PingPong);
    let rules: [(bool, &str, &[_], &str); 7] = [
        (
            op != Operation::Send,
            &operation,
            &of_sends,
            "it is for sends through a plugin",
        ),
        (no_size, &operation, &of_sizes, "the size is fixed"),
        (no_size, &operation, &of_buffers, "there are no buffers"),
        (
            op.is_collective(),
            &operation,
            &of_buffers,
            "the group has its own buffers",
        ),
        (
            op.is_collective(),
            &operation,
            &of_floods,
            "collectives run one at a time",
        ),
        (
            op.is_collective(),
            &operation,
            &of_pairs,
            "all ranks take part, one call at a time",
        ),
        (no_flood, "--only ping-pong", &of_floods, "it is for floods"),
    ];
    for (applies, choice, flags, why) in rules {
        if let Some((flag, _)) = flags.iter().find(|(_, given)| applies && *given) {
            bail!("{flag} cannot be used with {choice}: {why}");
        }
    }
    Ok(())
}

/// A default gives way to the other end of the range.
fn sizes(options: &Options) -> Result<Vec<usize>> {
    let given = [options.min_size, options.max_size, options.max_step];
    let odd = given.into_iter().flatten().find(|size| size % WORD != 0);
    match (options.op, odd) {
        (Operation::Barrier, _) => return Ok(vec![0]),
        (Operation::Atomic, _) => return Ok(vec![WORD]),
        (Operation::Allreduce, Some(size)) => {
            bail!(
                "--op allreduce adds numbers of {WORD} bytes, and {size} is not a multiple of that"
            )
        }
        _ => {}
    }
    let max = options
        .max_size
        .unwrap_or(DEFAULT_MAX_SIZE.max(options.min_size.unwrap_or(0)));
    let min = options.min_size.unwrap_or(DEFAULT_MIN_SIZE.min(max));
    let (least, most) = (format_size(min), format_size(max));
    ensure!(
        min <= max,
        "--min-size ({least}) is above --max-size ({most})"
    );
    let step = options.max_step.unwrap_or(max);
    let growing = iter::successors(Some(min), |&size| Some(size + size.min(step)));
    let below = growing.take_while(|&size| size < max).take(MAX_SIZES);
    let sizes: Vec<_> = below.chain([max]).collect();
    ensure!(
        sizes.len() <= MAX_SIZES,
        "there are more than {MAX_SIZES} sizes from {least} to {most}; raise --max-step"
    );
    Ok(sizes)
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::*;

    #[test]
    fn a_rank_that_talks_to_itself_holds_the_buffers_of_both_ends() {
        for (flags, ranks, gibibytes) in [
            ("", 1, 16),
            ("", 2, 16),
            ("", 3, 32),
            ("--duplex", 3, 48),
            ("--pairing all", 3, 16),
            ("--pairing first-last --buffers 2", 9, 10),
            ("--op allreduce", 3, 3),
        ] {
            let words = format!("bench --min-size 1G {flags}");
            let given = Options::augment_args(Command::new("bench"))
                .get_matches_from(words.split_whitespace());
            let plan = Plan::new(&Options::from_arg_matches(&given).unwrap(), &[None, None]);
            let bytes = plan.unwrap().buffer_bytes(ranks).unwrap();
            assert_eq!(bytes, gibibytes << 30, "{ranks} ranks, {flags}");
        }
    }
}
