//! Conformance on GPU memory: dma-bufs on the soft fabric, where any access through the pointer
//! that the plugin was given kills the rank.

mod flushes;
mod registration;
mod transfers;

use std::ops::Range;

use braid_host::{Buffer, Comm, Region};
use braid_tests_mpi::{BLANK, Env, Ground, MpiLink, Rank, on_ranks};

fn on_one_device(env: Env, body: impl FnOnce(&Rank)) {
    on_ranks(2, Ground::SoftInfiniBand, env, body);
}

fn on_two_devices(body: impl FnOnce(&Rank)) {
    on_ranks(
        2,
        Ground::SoftInfiniBand,
        Env::default().lanes(4).devices(2),
        body,
    );
}

fn gpu_region(link: &MpiLink, len: usize) -> Region {
    let buffer = Buffer::dma_buf(len);
    buffer.set(.., BLANK);
    Comm::register(link, &buffer).unwrap()
}

/// At the receiver, flushes to the end and says whether that took a request.
fn flush(link: &MpiLink, region: &Region, range: Range<usize>) -> bool {
    let request = link
        .receiver()
        .and_then(|comm| comm.iflush(&[region.span(range)]).unwrap());
    request.map(|mut request| link.wait(&mut request)).is_some()
}
