//! A rank's process: it carries out its parent's orders.

use std::io;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use braid_host::{Plugin, log};
use braid_process::Channel;

use super::on_endpoint;
use super::on_plugin::OnPlugin;
use super::protocol::{Order, Reply};
use crate::measure;

const HEARTBEAT: Duration = Duration::from_millis(100);

/// Runs as a rank of `braid bench` or of a [`super::Pair`], with the plugin that `load` gives.
pub fn serve(load: impl FnOnce() -> Result<Plugin>) -> Result<()> {
    let channel =
        Channel::to_parent().context("a rank is started by the benchmark, not by hand")?;
    let parent = Parent(channel.clone());
    let debug = std::env::var("NCCL_DEBUG").unwrap_or_default();
    let verbose = matches!(debug.trim().to_uppercase().as_str(), "INFO" | "TRACE");

    thread::spawn(move || report_progress(&channel));
    let opened = match parent.order()? {
        Order::Open { device } => {
            log::echo(if verbose { log::INFO } else { log::WARN });
            load().and_then(|plugin| OnPlugin::open(plugin, device))
        }
        Order::Join {
            device,
            root,
            timeout,
        } => on_endpoint::join(device, root.as_deref(), timeout, verbose),
        _ => bail!("no device is open"),
    };
    let (mut rank, introduction) = match opened {
        Ok(opened) => opened,
        Err(error) => return parent.answer(Err(error)),
    };
    parent.answer(Ok(Reply::Opened(introduction)))?;
    loop {
        match parent.order()? {
            Order::Close => return parent.answer(rank.close().map(|()| Reply::Closed)),
            // Closing after an error would fail the peer too, and its error could hide this one.
            order => parent.answer(rank.execute(order))?,
        }
    }
}

struct Parent(Channel);

impl Parent {
    fn order(&self) -> Result<Order> {
        self.0.receive()?.context("the parent process has gone")
    }

    fn answer(&self, outcome: Result<Reply>) -> Result<()> {
        let answer = outcome.unwrap_or_else(|error| Reply::Failed((&error).into()));
        Ok(self.0.send(&answer)?)
    }
}

fn report_progress(parent: &Channel) -> io::Result<()> {
    loop {
        let before = measure::progress();
        thread::sleep(HEARTBEAT);
        if measure::progress() != before {
            parent.send(&Reply::Progress)?;
        }
    }
}
