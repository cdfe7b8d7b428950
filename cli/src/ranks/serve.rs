//! A rank's process: it carries out its parent's orders.

use std::io::{self, BufRead, BufReader};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use braid_host::{Handle, Plugin, log};

use super::{Carrier, Order, Reply, write_line};
use crate::measure::{self, GpuChoice, GpuMemory, Link, Role};

const HEARTBEAT: Duration = Duration::from_millis(100);

/// Runs as a rank of a [`super::Pair`], with the plugin that `load` gives.
pub fn serve(load: impl FnOnce() -> Result<Plugin>) -> Result<()> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    socket
        .local_addr()
        .context("a rank is started by the benchmark, not by hand")?;
    let mut parent = Parent {
        orders: BufReader::new(socket.try_clone()?),
        replies: Arc::new(Mutex::new(socket)),
    };
    let debug = std::env::var("NCCL_DEBUG").unwrap_or_default();
    let verbose = matches!(debug.trim().to_uppercase().as_str(), "INFO" | "TRACE");
    log::echo(if verbose { log::INFO } else { log::WARN });

    let replies = parent.replies.clone();
    thread::spawn(move || report_progress(&replies));
    if let Err(error) = load().and_then(|plugin| obey(plugin, &mut parent)) {
        reply(&parent.replies, &Reply::Failed(format!("{error:#}")))?;
    }
    Ok(())
}

struct Parent {
    orders: BufReader<UnixStream>,
    replies: Arc<Mutex<UnixStream>>,
}

impl Parent {
    fn order(&mut self) -> Result<Order> {
        let mut line = String::new();
        self.orders.read_line(&mut line)?;
        serde_json::from_str(&line).context("the parent process has gone")
    }
}

fn reply(replies: &Mutex<UnixStream>, reply: &Reply) -> io::Result<()> {
    write_line(&replies.lock().expect("writers do not panic"), reply)
}

fn report_progress(replies: &Mutex<UnixStream>) -> io::Result<()> {
    loop {
        let before = measure::progress();
        thread::sleep(HEARTBEAT);
        if measure::progress() != before {
            reply(replies, &Reply::Progress)?;
        }
    }
}

fn obey(plugin: Plugin, parent: &mut Parent) -> Result<()> {
    let (mut link, ptr_support) = connect(plugin, parent)?;
    loop {
        let outcome = match parent.order()? {
            Order::UseMemory(choice) => use_memory(&mut link, choice, ptr_support),
            Order::Flood(work) => link.flood(&work).map(Reply::Flooded),
            Order::PingPong(work) => link.ping_pong(&work).map(Reply::Bounced),
            Order::Close => break,
            Order::Listen { .. } | Order::Connect { .. } => bail!("already connected"),
        };
        match outcome {
            Ok(answer) => reply(&parent.replies, &answer)?,
            Err(error) => {
                // Closing would fail the other rank too, and its error could hide this one.
                reply(&parent.replies, &Reply::Failed(format!("{error:#}")))?;
            }
        }
    }
    link.close()?;
    Ok(reply(&parent.replies, &Reply::Closed)?)
}

fn use_memory(link: &mut Link, choice: Option<GpuChoice>, ptr_support: i32) -> Result<Reply> {
    let memory = choice
        .map(|choice| GpuMemory::open(&choice, ptr_support))
        .transpose()?;
    let description = memory
        .as_ref()
        .map_or("host memory".into(), GpuMemory::describe);
    link.use_memory(memory);
    Ok(Reply::UsingMemory(description))
}

/// Also returns the device's `ptrSupport`.
fn connect(plugin: Plugin, parent: &mut Parent) -> Result<(Link, i32)> {
    let Order::Listen { device } = parent.order()? else {
        bail!("not listening yet");
    };
    let name = plugin.name();
    let devices = (0..plugin.devices()?)
        .map(|index| Ok(format!("{index} ({})", plugin.properties(index)?.name)))
        .collect::<Result<Vec<_>>>()?;
    ensure!(
        !devices.is_empty(),
        "{name} found no device; run with NCCL_DEBUG=INFO to see why"
    );
    ensure!(
        usize::try_from(device).is_ok_and(|index| index < devices.len()),
        "there is no device {device}; {name} has {}",
        devices.join(", ")
    );
    let (listener, Handle(handle)) = plugin.listen(device)?;
    let handle = handle.to_vec();
    reply(&parent.replies, &Reply::Listening { handle })?;

    let Order::Connect { role, handle } = parent.order()? else {
        bail!("not connected yet");
    };
    let handle = Handle(handle.as_slice().try_into()?);
    // The parent keeps the time.
    let connect = || plugin.connect_within(device, handle, Duration::MAX);
    let accept = || listener.accept_within(Duration::MAX);
    // One connection after the other: where a fabric deals out its paths in turn, two made at
    // once would each get only some of them.
    let (sender, receiver) = match role {
        Role::Leader => (connect()?, accept()?),
        Role::Follower => {
            let receiver = accept()?;
            (connect()?, receiver)
        }
    };

    let properties = plugin.properties(device)?;
    // Of braid's transports, only verbs has registrations that hold for every connection.
    let transport = match properties.reg_is_global {
        0 => "TCP",
        _ => "verbs",
    };
    let carrier = Carrier {
        transport: (name == "braid").then(|| transport.into()),
        plugin: name,
        device: properties.name,
        lanes: sender.lane_count().ok(),
    };
    reply(&parent.replies, &Reply::Connected(carrier))?;
    Ok((Link::new(role, sender, receiver), properties.ptr_support))
}
