//! Running another program for what it prints.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// The standard output of a command that succeeds.
pub fn printed(mut command: Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("running {program}"))?;
    let [out, complaint] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    let status = output.status;
    ensure!(
        status.success(),
        "{program} failed ({status}): {}",
        format!("{complaint}{out}").trim()
    );
    Ok(out.into_owned())
}
