//! The flags that say whose counters to read, which `braid metrics` and `braid why` share.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use braid::live::{self, Query, Reading};

use crate::text::complain;
use crate::units::parse_duration;

#[derive(clap::Args)]
pub struct Source {
    /// Read this directory, as jobs name it in NCCL_BRAID_TELEMETRY_DIR; may be repeated
    /// [default: your jobs, and for root all that run; and that setting if it is set here]
    #[arg(long = "dir", value_name = "DIR", value_hint = clap::ValueHint::DirPath)]
    directories: Vec<PathBuf>,

    /// Only the job with this label
    #[arg(long)]
    pub job: Option<String>,

    /// Include processes that ended up to this long ago, such as 30s or 12h
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = parse_duration)]
    since: Duration,

    /// Include other machines that share the directory
    #[arg(long)]
    all_hosts: bool,
}

impl Source {
    /// `with_record` adds what this user's jobs have left by default.
    pub fn read(&self, with_record: bool) -> Result<Reading> {
        let mut query = Query::default();
        query.with_record = with_record;
        query.directories.clone_from(&self.directories);
        (query.ended_within, query.all_hosts) = (self.since, self.all_hosts);
        let mut reading = live::read(&query)?;
        if let Some(job) = &self.job {
            let processes = &mut reading.processes;
            processes.retain(|process| process.snapshot.origin.job == job.trim());
        }
        Ok(reading)
    }
}

/// Says on stderr which files were passed over.
pub fn warn_of(reading: &Reading) {
    for problem in &reading.problems {
        complain(format_args!("warning: {problem}"));
    }
}
