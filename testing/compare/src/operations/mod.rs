//! One-sided operations and collectives, measured by `braid bench` and held against other programs.

mod collective;
mod one_sided;
mod open_mpi;
mod output;
pub mod ucx;

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::contender::Contender;
use crate::timed::IN_FLIGHT;
pub use collective::Collective;
pub use one_sided::OneSided;
pub use open_mpi::OpenMpi;
pub use output::printed;

/// `braid bench`, for one size.
pub struct Bench<'a> {
    pub command: &'a Path,
    pub contender: &'a Contender,
    pub time: Duration,
}

impl Bench<'_> {
    /// In MB/s, of an operation or else of sends and receives.
    pub fn bandwidth(
        &self,
        operation: Option<OneSided>,
        size: usize,
        buffers: usize,
    ) -> Result<f64> {
        let mut flags = vec!["--only=flood".into(), format!("--in-flight={IN_FLIGHT}")];
        flags.push("--ranks=2".into());
        flags.extend(operation.map(|operation| format!("--op={}", operation.name())));
        if operation != Some(OneSided::Atomic) {
            flags.extend(only_size(size));
            flags.push(format!("--buffers={buffers}"));
        }
        self.run(&flags, "megabytes_per_second")
    }

    /// The slower rank's median, in microseconds.
    pub fn collective(&self, collective: Collective, ranks: usize) -> Result<f64> {
        let mut flags = vec![
            format!("--op={}", collective.name()),
            format!("--ranks={ranks}"),
        ];
        if collective == Collective::Allreduce {
            flags.extend(only_size(8));
        }
        self.run(&flags, "latency_median_us")
    }

    fn run(&self, flags: &[String], field: &str) -> Result<f64> {
        let mut command = self.contender.on_loopback(Command::new(self.command))?;
        command.args(["bench", "--json"]).args(flags);
        command.arg(format!("--duration={}ms", self.time.as_millis()));
        let results: Value = serde_json::from_str(&printed(command)?)?;
        let figure = results["series"][0]["rows"][0][field].as_f64();
        figure.with_context(|| format!("braid bench gave no {field}"))
    }
}

fn only_size(size: usize) -> [String; 2] {
    ["min", "max"].map(|end| format!("--{end}-size={size}"))
}
