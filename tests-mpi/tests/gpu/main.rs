//! Conformance on GPU memory: dma-bufs on the soft fabric, where any access through the pointer
//! that the plugin was given kills the rank.

mod flushes;
mod registration;
mod transfers;

use std::ops::Range;

use braid_host::{Buffer, Comm, Region};
use braid_soft_fabric::{Config, Fabric, PathConfig};
use braid_tests_mpi::{BLANK, Env, Ground, Link, RECEIVER, Rank, SENDER, on_ranks, until_some};

fn on_one_device(env: Env, body: impl FnOnce(&Rank)) {
    on_ranks(2, Ground::SoftInfiniBand, env, body);
}

/// On a fabric of the case's own, since the ground's has one device.
fn on_two_devices(prepare: impl FnOnce(&Fabric), body: impl FnOnce(&Rank)) {
    let config = Config {
        devices: 2,
        paths: vec![PathConfig::default(); 4],
        ..Config::default()
    };
    let env = Env::default().lanes(4);
    if Fabric::attach().is_ok() {
        return on_one_device(env, body);
    }
    let fabric = Fabric::create(&config).unwrap();
    prepare(&fabric);
    on_one_device(
        env.set(braid_soft_fabric::FABRIC_VARIABLE, fabric.file().display()),
        body,
    );
    assert_eq!(fabric.counters().violations, 0);
}

fn link_on(rank: &Rank, device: i32) -> Link {
    let plugin = rank.plugin();
    if rank.index == RECEIVER {
        let (listener, handle) = plugin.listen(device).unwrap();
        rank.send_handle(SENDER, &handle);
        until_some("accept", || listener.accept().unwrap()).into()
    } else {
        let mut handle = rank.receive_handle(RECEIVER);
        until_some("connect", || plugin.connect(device, &mut handle).unwrap()).into()
    }
}

fn gpu_region(link: &Link, len: usize) -> Region {
    let buffer = Buffer::dma_buf(len);
    buffer.set(.., BLANK);
    Comm::register(link, &buffer).unwrap()
}

/// At the receiver, flushes to the end and says whether that took a request.
fn flush(link: &Link, region: &Region, range: Range<usize>) -> bool {
    let request = link
        .receiver()
        .and_then(|comm| comm.iflush(&[region.span(range)]).unwrap());
    request.map(|mut request| link.wait(&mut request)).is_some()
}
