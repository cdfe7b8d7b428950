//! Open MPI's collectives over TCP, through a small C program, so that this one links no MPI.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use tempfile::TempDir;

use super::Collective;
use super::output::printed;
use crate::timed::warm_up;

#[rustfmt::skip]
const LAUNCH: &[&str] = &[
    "--oversubscribe", "--allow-run-as-root", "--timeout", "60",
    // braid's ranks are not bound either. Counting threads keeps Open MPI from deciding that the
    // machine is oversubscribed when it is not, which would slow its polling.
    "--bind-to", "none", "--use-hwthread-cpus",
    "--mca", "pml", "ob1", "--mca", "btl", "self,tcp", "--mca", "coll", "^sm,han",
    "--mca", "btl_tcp_if_include", "lo", "--mca", "oob_tcp_if_include", "lo",
];

/// Holds the compiled program.
pub struct OpenMpi(TempDir);

impl OpenMpi {
    pub fn compile() -> Result<Self> {
        let directory = tempfile::tempdir()?;
        let source = include_str!("collective.c");
        std::fs::write(directory.path().join("collective.c"), source)?;
        let mut mpicc = Command::new("mpicc");
        mpicc.current_dir(&directory);
        mpicc.args(["-O2", "-o", "collective", "collective.c"]);
        printed(mpicc).context("this needs Open MPI (Debian: apt-get install libopenmpi-dev)")?;
        Ok(Self(directory))
    }

    /// The slower rank's median, in microseconds.
    pub fn time(&self, collective: Collective, ranks: usize, time: Duration) -> Result<f64> {
        let mut mpirun = Command::new("mpirun");
        mpirun.args(LAUNCH).args(["-np", &ranks.to_string()]);
        mpirun.arg(self.0.path().join("collective"));
        mpirun.arg(collective.name());
        mpirun.args([warm_up(time), time].map(|time| time.as_secs_f64().to_string()));
        let median = printed(mpirun)?;
        median
            .trim()
            .parse()
            .with_context(|| format!("mpirun printed {median:?}"))
    }
}
