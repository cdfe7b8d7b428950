//! A connection on the clock that the host moves.

use std::thread::yield_now;

use anyhow::Result;
use braid_host::{Comm, Plugin, RecvComm, SendComm};

use super::clock;

/// One message at a time takes a round trip, of about 3 µs. At that pace these last 100 ms, a
/// whole period of the slowest timer. They are also a multiple of every ring and batch in use.
pub const SMALL_MESSAGES: u64 = 1 << 15;
pub const ROUND_TRIP_NANOS: u64 = 100_000_000 / SMALL_MESSAGES + 1;

/// Both halves of a connection, with every lane up.
pub fn connect(plugin: &Plugin) -> Result<(SendComm, RecvComm)> {
    connect_with(plugin, || {
        clock::advance(ROUND_TRIP_NANOS);
        yield_now();
    })
}

/// The same, with `wait` between attempts.
pub fn connect_with(plugin: &Plugin, wait: impl Fn()) -> Result<(SendComm, RecvComm)> {
    let (listener, mut handle) = plugin.listen(0)?;
    let (mut sender, mut receiver) = (None, None);
    let (sender, receiver) = loop {
        match (sender, receiver) {
            (Some(sender), Some(receiver)) => break (sender, receiver),
            (early_sender, early_receiver) => {
                sender = early_sender.map_or_else(|| plugin.connect(0, &mut handle), made)?;
                receiver = early_receiver.map_or_else(|| listener.accept(), made)?;
            }
        }
        wait();
    };
    listener.close()?;
    let is_whole = |comm: &Comm| {
        let lanes = comm.lane_stats().unwrap_or_default();
        lanes.iter().all(|lane| lane.up != 0)
    };
    while !(is_whole(&sender) && is_whole(&receiver)) {
        wait();
    }
    Ok((sender, receiver))
}

fn made<T>(half: T) -> braid_host::Result<Option<T>> {
    Ok(Some(half))
}
