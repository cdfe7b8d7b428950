//! Registrations that hit the cache.

use anyhow::{Result, ensure};
use braid_host::{Buffer, Plugin};
use braid_soft_fabric::Fabric;

use super::callgrind;
use super::connection::connect;
use super::tally::Tally;

const HITS: usize = 500;

/// At least a page everywhere, so that no two regions share one.
const SPACING: usize = 64 << 10;
const LENGTH: usize = 64;

/// Each operation is a `regMr` and its `deregMr`. They are spread evenly over the regions.
pub(super) fn count(plugin: &Plugin, regions: usize) -> Result<Tally> {
    let (_sender, receiver) = connect(plugin)?;
    let (registrar, fabric) = (receiver.registrar(), Fabric::attach()?);
    // SAFETY: the mapping is new, is never unmapped, and is used only through the buffer.
    let buffer = unsafe {
        let rights = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        let start = libc::mmap(
            std::ptr::null_mut(),
            regions * SPACING,
            rights,
            flags,
            -1,
            0,
        );
        ensure!(start != libc::MAP_FAILED, std::io::Error::last_os_error());
        Buffer::foreign(start.cast(), regions * SPACING, ())
    };
    let register = |index: usize| {
        let start = index * SPACING;
        registrar.register(&buffer, start..start + LENGTH)
    };
    let held = (0..regions).map(register).collect::<Result<Vec<_>, _>>()?;
    let live = fabric.counters().live_mrs;
    let again = register(regions / 2)?;
    ensure!(
        fabric.counters().live_mrs == live,
        "a registration missed the cache"
    );
    again.deregister()?;

    callgrind::section(|| {
        (0..HITS).try_for_each(|hit| Ok(register(hit * regions / HITS)?.deregister()?))
    })?;
    // Giving them back would take net_ib as long as all the rest.
    std::mem::forget(held);
    Ok(Tally {
        operations: HITS as u64,
        ..Tally::default()
    })
}
