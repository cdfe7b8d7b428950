//! `braid metrics`.

use std::process::ExitCode;

use anyhow::{Result, bail};

pub const EXAMPLES: &str = "";

#[derive(clap::Args)]
pub struct Options {}

pub fn run(_options: &Options) -> Result<ExitCode> {
    bail!("not built yet")
}
