//! `braid metrics`.

mod series;

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use crate::top::source::{Source, warn_of};

pub const EXAMPLES: &str = "\
Examples:
  braid metrics                                your jobs on this machine
  braid metrics --dir /var/log/braid --output /var/lib/node_exporter/braid.prom
                                               from a timer, for the textfile collector";

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    source: Source,

    /// Replace this file in one step, so that a collector never reads half of it
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// Export at most this many processes, living ones first
    #[arg(long, value_name = "N", default_value_t = 64)]
    max_processes: usize,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let reading = options.source.read()?;
    warn_of(&reading);
    let text = series::text(reading, options.max_processes)?;
    match options.output.as_deref().filter(|&path| path != "-") {
        Some(path) => replace(path, &text).with_context(|| format!("cannot write {path:?}"))?,
        None => io::stdout().write_all(text.as_bytes())?,
    }
    Ok(ExitCode::SUCCESS)
}

fn replace(path: &Path, text: &str) -> Result<()> {
    let is_special = path
        .symlink_metadata()
        .is_ok_and(|metadata| !metadata.is_file());
    ensure!(!is_special, "it is not a plain file, so it is not replaced");
    // The collector reads only names that end in `.prom`.
    let since_1970 = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    let draft = path.with_added_extension(format!(
        "{}-{}",
        std::process::id(),
        since_1970.subsec_nanos()
    ));
    let mut file = File::create_new(&draft)?;
    // The collector runs as another user, whatever the umask is.
    file.set_permissions(Permissions::from_mode(0o644))
        .and_then(|()| file.write_all(text.as_bytes()))
        .and_then(|()| file.sync_data())
        .and_then(|()| fs::rename(&draft, path))
        .inspect_err(|_| _ = fs::remove_file(&draft))?;
    Ok(())
}
