//! One rank's part of a step: a run of another command.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use braid_process::{Children, Event};
use serde::{Deserialize, Serialize};

use crate::doctor::settings_in_files;
use crate::job::JobFlags;

/// The commands give up much sooner by themselves, unless a driver holds them.
pub const STEP_LIMIT: Duration = Duration::from_secs(600);
const LONGEST_LOG: u64 = 256 << 10;

#[derive(Default, Serialize, Deserialize)]
pub struct Trial {
    pub output: String,
    /// The end of what it wrote to stderr.
    pub log: String,
    pub failure: Option<String>,
}

pub struct Runner<'a> {
    job: &'a JobFlags,
    settings: Vec<(String, String)>,
}

impl<'a> Runner<'a> {
    pub fn new(job: &'a JobFlags) -> Self {
        let settings = settings_in_files();
        Self { job, settings }
    }

    pub fn run(&self, words: &[String]) -> Trial {
        let mut trial = Trial::default();
        if let Err(cause) = self.fill(&mut trial, words) {
            let mut lines = trial.log.lines().rev();
            let said = lines.find_map(|line| line.strip_prefix("error: "));
            trial.failure = Some(said.map_or_else(|| format!("{cause:#}"), Into::into));
        }
        trial
    }

    fn fill(&self, trial: &mut Trial, words: &[String]) -> Result<()> {
        let (output, log) = (tempfile::tempfile()?, tempfile::tempfile()?);
        let mut command = Command::new(std::env::current_exe().context("finding this program")?);
        command.args(words).env("NCCL_DEBUG", "INFO");
        self.job.pass_on(&mut command);
        // In a job, NCCL hands these to the plugin. The doctor reads them itself, and names the file.
        if words.first().is_some_and(|word| word == "bench") {
            command.envs(self.settings.iter().cloned());
        }
        command.stdout(output.try_clone()?).stderr(log.try_clone()?);

        let mut children = Children::<()>::default();
        children.spawn(0, command)?;
        let has_ended = children.receive(STEP_LIMIT) == Some((0, Event::Gone));
        let status = children.remove(0).context("it is lost")?.reap()?;
        (trial.output, trial.log) = (end_of(output, u64::MAX)?, end_of(log, LONGEST_LOG)?);
        ensure!(has_ended, "it was still running after {STEP_LIMIT:?}");
        ensure!(status.success(), "it ended with {status}");
        Ok(())
    }
}

fn end_of(mut file: File, longest: u64) -> Result<String> {
    let start = file.metadata()?.len().saturating_sub(longest);
    file.seek(SeekFrom::Start(start))?;
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into())
}
