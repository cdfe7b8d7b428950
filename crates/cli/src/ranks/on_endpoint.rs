//! A rank that measures operations on endpoints and groups.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use braid::launch::Launch;
use log::{Level, LevelFilter, Log, Metadata, Record};

use super::protocol::{Assignment, Introduction, Order, Reply};
use super::rank::{Rank, introduce};
use crate::measure::Streams;
use crate::operations::Operations;

pub fn join(
    device: i32,
    root: Option<&str>,
    timeout: Duration,
    verbose: bool,
) -> Result<(Box<dyn Rank>, Introduction)> {
    if log::set_logger(&ToStderr).is_ok() {
        log::set_max_level(match verbose {
            true => LevelFilter::Info,
            false => LevelFilter::Warn,
        });
    }
    let mut launch = Launch::from_environment()?.context("the rank was not told its place")?;
    if let Some(root) = root {
        launch = launch.with_root(root)?;
    }
    let operations = Operations::open(&launch, device.try_into()?, timeout)?;
    let introduction = introduce(operations.carrier(), false)?;
    Ok((Box::new(operations), introduction))
}

impl Rank for Operations {
    fn execute(&mut self, order: Order) -> Result<Reply> {
        Ok(match order {
            Order::Flood(part, _) => {
                let Assignment { work, style, .. } = &part;
                Reply::Flooded(Streams {
                    sent: self.flood(part.operation, part.target, work, style)?,
                    ..Streams::default()
                })
            }
            Order::PingPong(part) => {
                let Assignment { work, style, .. } = &part;
                Reply::Bounced(self.latency(part.operation, part.target, work, style)?)
            }
            // An endpoint keeps its connections until it closes.
            Order::Disconnect => Reply::Disconnected,
            _ => bail!("that is an order for a plugin"),
        })
    }

    fn close(self: Box<Self>) -> Result<()> {
        Operations::close(*self)
    }
}

/// Writes the lines that the plugin's would be.
struct ToStderr;

impl Log for ToStderr {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        let line = format!(
            "{} NET/braid: {}\n",
            record.level().max(Level::Warn),
            record.args()
        );
        // One write, so that the lines of several processes do not mix.
        let _ = io::stderr().write_all(line.as_bytes());
    }

    fn flush(&self) {}
}
