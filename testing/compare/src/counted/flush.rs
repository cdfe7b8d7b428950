//! Flushes of GPU memory.

use anyhow::{Context, Result};
use braid_host::{Buffer, Plugin};

use super::callgrind;
use super::connection::connect;
use super::tally::Tally;

const FLUSHES: u64 = 500;

/// Each operation is an `iflush` and its `test`.
pub(super) fn count(plugin: &Plugin) -> Result<Tally> {
    let (_sender, receiver) = connect(plugin)?;
    let region = receiver.register(&Buffer::dma_buf(64 << 10))?;
    let flush = |_| {
        let request = receiver.iflush(&[region.span(..)])?;
        let mut request = request.context("nothing was flushed")?;
        while !receiver.test(&mut request)? {}
        anyhow::Ok(())
    };
    flush(0)?;
    callgrind::section(|| (0..FLUSHES).try_for_each(flush))?;
    Ok(Tally {
        operations: FLUSHES,
        ..Tally::default()
    })
}
