//! `braid why`.

use std::io::{self, Write};
use std::thread;

use anyhow::{Context, Result, bail};
use braid::live::Process;
use braid::why::{self, Local, Verdict};
use serde::Serialize;

use crate::text::{counted, list};
use crate::top::source::{Source, warn_of};

pub const EXAMPLES: &str = "\
Examples:
  braid why                                    your jobs on this machine; it takes about two seconds
  braid why --pid 4242                         the job of that process
  braid why --job 4711 --since 12h             what a job that has ended was waiting for
  braid why --json | jq -r '.findings[0].host'";

/// Of `--json`.
const FORMAT: u32 = 1;

/// The ranks of one run end within so many milliseconds.
const ONE_END: u64 = 60_000;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    source: Source,

    /// Only the job of this process, as it numbers itself
    #[arg(long)]
    pid: Option<u32>,

    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
}

struct Answer {
    job: String,
    has_ended: bool,
    verdict: Verdict,
}

pub fn run(options: &Options) -> Result<()> {
    let reading = options.source.read(true)?;
    warn_of(&reading);
    let mut answers = ask_running(options, &reading.processes)?;
    answers.retain(|it| it.verdict.answered > 0 || !it.verdict.findings.is_empty());
    if answers.is_empty() {
        answers.push(read_record(options, &reading.processes)?);
    }
    let mut out = io::stdout().lock();
    match options.json {
        true => write_json(&answers, &mut out),
        false => (answers.iter()).try_for_each(|it| it.write(answers.len() > 1, &mut out)),
    }?;
    Ok(())
}

fn ask_running(options: &Options, known: &[Process]) -> Result<Vec<Answer>> {
    let mut jobs = why::find();
    jobs.retain(|job| {
        (options.source.job.as_ref()).is_none_or(|label| job[0].is_of_job(label.trim()))
            && (options.pid).is_none_or(|pid| job.iter().any(|it| it.who.pid == pid))
    });
    let ask = |job: &[Local]| {
        let mut labels = known.iter().map(|it| &it.snapshot.origin.job);
        let label = labels.find(|it| job[0].is_of_job(it)).cloned();
        Ok(Answer {
            job: label.unwrap_or_else(|| format!("of process {}", job[0].who.pid)),
            has_ended: false,
            verdict: why::ask(job)?,
        })
    };
    thread::scope(|scope| {
        let threads = Vec::from_iter(jobs.iter().map(|job| scope.spawn(|| ask(job))));
        let answers = threads.into_iter().map(|it| it.join().ok());
        answers.map(|it| it.context("internal error")?).collect()
    })
}

/// Of the job that wrote last.
fn read_record(options: &Options, known: &[Process]) -> Result<Answer> {
    let chosen =
        (known.iter()).filter(|it| options.pid.is_none_or(|pid| it.snapshot.origin.pid == pid));
    let Some(last) = chosen.max_by_key(|it| it.snapshot.written_ms) else {
        bail!(
            "no such job of this user answers on this machine, or has left a record lately; \
             run this as the job's user and in its container, or look further back with --since"
        );
    };
    let job = last.snapshot.origin.job.clone();
    let within = |milliseconds: u64| {
        let since = last.snapshot.written_ms.saturating_sub(milliseconds);
        let all = known.iter().filter(|it| it.snapshot.origin.job == job);
        all.filter(move |it| it.snapshot.written_ms >= since)
    };
    // A label may have served earlier runs too. A rank that died as the waits began is of this one.
    let waits = within(ONE_END).flat_map(|it| &it.snapshot.waits);
    let longest = waits.map(|it| it.milliseconds).max().unwrap_or(0);
    let processes = Vec::from_iter(within(longest.saturating_add(ONE_END)).cloned());
    Ok(Answer {
        job,
        has_ended: true,
        verdict: why::judge_record(&processes),
    })
}

impl Answer {
    fn write(&self, is_one_of_several: bool, out: &mut impl Write) -> io::Result<()> {
        let Verdict {
            findings,
            answered,
            waiting,
            unreached,
        } = &self.verdict;
        let ranks = |count: &u32| counted(*count as usize, "rank");
        if self.has_ended {
            writeln!(
                out,
                "Job {} cannot be asked. By the record of {}:",
                self.job,
                ranks(answered)
            )?;
        } else if is_one_of_several {
            writeln!(out, "Job {}:", self.job)?;
        }
        for finding in findings {
            writeln!(out, "{}", finding.summary)?;
        }
        match (findings.is_empty(), self.has_ended, waiting) {
            (false, ..) => {}
            (_, true, _) => writeln!(out, "It was waiting for nothing at the end.")?,
            (.., 0) if unreached.is_empty() => writeln!(
                out,
                "Nothing that braid can see is holding up the job: {} answered.",
                ranks(answered)
            )?,
            _ => writeln!(
                out,
                "No culprit was found: {} answered, of which {waiting} stood waiting. Ask again, or on another machine.",
                ranks(answered)
            )?,
        }
        if !unreached.is_empty() {
            writeln!(out, "The question did not reach {}.", list(unreached))?;
        }
        Ok(())
    }
}

fn write_json(answers: &[Answer], out: &mut impl Write) -> io::Result<()> {
    #[derive(Serialize)]
    struct Finding<'a> {
        #[serde(flatten)]
        finding: &'a why::Finding,
        job: &'a str,
    }
    let findings = answers.iter().flat_map(|Answer { job, verdict, .. }| {
        (verdict.findings.iter()).map(move |finding| Finding { finding, job })
    });
    let verdicts = answers.iter().map(|it| &it.verdict);
    let document = serde_json::json!({
        "format": FORMAT,
        "findings": Vec::from_iter(findings),
        "from_record": answers.iter().any(|it| it.has_ended),
        "answered": verdicts.clone().map(|it| u64::from(it.answered)).sum::<u64>(),
        "waiting": verdicts.clone().map(|it| u64::from(it.waiting)).sum::<u64>(),
        "unreached": Vec::from_iter(verdicts.flat_map(|it| &it.unreached)),
    });
    writeln!(out, "{document:#}")
}
