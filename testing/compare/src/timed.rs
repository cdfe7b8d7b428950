//! Bandwidth and latency, measured by the code of `braid bench`.

use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use braid_cli::measure::{Amount, Work};
use braid_cli::ranks::Pair;

use crate::contender::Contender;
use crate::cpu_time;

pub const IN_FLIGHT: usize = 8;
const TIMEOUT: Duration = Duration::from_secs(20);

/// In MB/s.
pub fn bandwidth(contender: &Contender, size: usize, check: bool, time: Duration) -> Result<f64> {
    on_fresh_ranks(contender, |pair| {
        let flood = pair.flood(Work {
            check,
            ..work(size, time)
        })?;
        Ok(flood.megabytes_per_second())
    })
}

/// In MB/s.
pub fn bandwidth_in_turn(contender: &Contender, size: usize, time: Duration) -> Result<f64> {
    on_fresh_ranks(contender, |pair| {
        Ok(pair.flood_in_turn(work(size, time))?.megabytes_per_second())
    })
}

/// In microseconds for each MB, of all threads of both ranks but the two that call the plugin.
pub fn helper_time(contender: &Contender, size: usize, time: Duration) -> Result<f64> {
    on_fresh_ranks(contender, |pair| {
        pair.flood(work(size, warm_up(time)))?;
        let before = cpu_time::of_childrens_helpers()?;
        let flood = pair.flood(Work {
            warm_up: Amount::Messages(0),
            ..work(size, time)
        })?;
        let spent = cpu_time::of_childrens_helpers()? - before;
        Ok(spent.as_secs_f64() * 1e12 / (flood.messages as f64 * size as f64))
    })
}

/// In MB/s.
pub fn bandwidth_after_small(contender: &Contender, size: usize, time: Duration) -> Result<f64> {
    on_fresh_ranks(contender, |pair| {
        pair.flood(Work {
            warm_up: Amount::Messages(1),
            amount: Amount::Messages(16),
            ..work(64, time)
        })?;
        Ok(pair.flood(work(size, time))?.megabytes_per_second())
    })
}

/// In microseconds.
pub fn latency(contender: &Contender, size: usize, time: Duration) -> Result<f64> {
    on_fresh_ranks(contender, |pair| {
        Ok(pair.ping_pong(work(size, time))?.median.as_secs_f64() * 1e6)
    })
}

/// The untimed run before one of this length. A stream's buffers take a while to grow.
pub fn warm_up(time: Duration) -> Duration {
    (time / 5).max(time.min(Duration::from_millis(40)))
}

fn work(size: usize, time: Duration) -> Work {
    Work {
        size,
        in_flight: IN_FLIGHT,
        warm_up: Amount::Time(warm_up(time)),
        amount: Amount::Time(time),
        check: false,
    }
}

/// Each round has its own processes, so that one lucky placement of memory cannot decide a row.
fn on_fresh_ranks(
    contender: &Contender,
    measure: impl FnOnce(&mut Pair) -> Result<f64>,
) -> Result<f64> {
    let program = std::env::current_exe()?;
    let command = || {
        let mut command = Command::new(&program);
        command.arg("rank");
        contender.equip(command)
    };
    let mut pair = Pair::start(command, 0, TIMEOUT)?;
    let figure = measure(&mut pair)?;
    pair.close()?;
    Ok(figure)
}
