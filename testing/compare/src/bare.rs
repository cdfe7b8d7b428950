//! A bare send and receive loop on loopback: no headers, no credits, no plugin.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::peer::{FOUR_STREAMS, POLLING, Settings};
use crate::timed::{IN_FLIGHT, warm_up};

/// In MB/s. Each end cycles over as much memory as a rank does. Messages take the streams in turn.
pub fn bandwidth(way: Settings, size: usize, time: Duration) -> Result<f64> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let prepare = |stream: TcpStream| -> Result<_> {
        stream.set_nodelay(true)?;
        stream.set_nonblocking(way.contains(&POLLING))?;
        Ok(stream)
    };
    let (mut sending, mut receiving) = (Vec::new(), Vec::new());
    for _ in 0..if way.contains(&FOUR_STREAMS) { 4 } else { 1 } {
        sending.push(prepare(TcpStream::connect(listener.local_addr()?)?)?);
        receiving.push(prepare(listener.accept()?.0)?);
    }
    thread::scope(|scope| {
        // It ends with an error, once the receiver has closed its streams.
        scope.spawn(|| messages(sending, size, |mut to, rest| to.write(rest), || true).ok());
        let (start, mut timed) = (Instant::now(), None);
        let mut figure = 0.0;
        let go_on = || {
            let now = Instant::now();
            let Some((since, count)) = &mut timed else {
                timed = (now - start >= warm_up(time)).then_some((now, 0));
                return true;
            };
            *count += 1;
            figure = (*count * size) as f64 / (now - *since).as_secs_f64() / 1e6;
            now - *since < time
        };
        messages(receiving, size, |mut from, rest| from.read(rest), go_on)?;
        Ok(figure)
    })
}

/// Moves whole messages while `go_on`, which is asked after each.
fn messages(
    streams: Vec<TcpStream>,
    size: usize,
    transfer: fn(&TcpStream, &mut [u8]) -> std::io::Result<usize>,
    mut go_on: impl FnMut() -> bool,
) -> Result<()> {
    // Not zeros, which would all be one page.
    let mut slots = vec![1; IN_FLIGHT * size];
    loop {
        for (mut rest, stream) in slots.chunks_mut(size).zip(streams.iter().cycle()) {
            while !rest.is_empty() {
                match transfer(stream, rest) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => thread::yield_now(),
                    moved => {
                        let moved = moved?;
                        ensure!(moved > 0, "the stream was closed");
                        rest = &mut rest[moved..];
                    }
                }
            }
            if !go_on() {
                return Ok(());
            }
        }
    }
}
