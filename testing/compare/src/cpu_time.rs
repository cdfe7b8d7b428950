//! Processor time, as the scheduler has counted it.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};

/// Of the process's living threads other than its first.
pub fn of_helpers(process: u32) -> Result<Duration> {
    let mut nanoseconds = 0;
    for thread in fs::read_dir(format!("/proc/{process}/task"))? {
        let thread = thread?;
        if thread.file_name() != *process.to_string()
            && let Ok(counters) = fs::read_to_string(thread.path().join("schedstat"))
        {
            let running = counters.split(' ').next().context("schedstat is empty")?;
            nanoseconds += running.parse::<u64>()?;
        }
    }
    Ok(Duration::from_nanos(nanoseconds))
}

/// The same, of all processes that this one has started.
pub fn of_childrens_helpers() -> Result<Duration> {
    let children = fs::read_dir("/proc")?.filter_map(|entry| {
        let process: u32 = entry.ok()?.file_name().to_str()?.parse().ok()?;
        let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        let parent = format!("\nPPid:\t{}\n", std::process::id());
        status.contains(&parent).then_some(process)
    });
    children.map(of_helpers).sum()
}
