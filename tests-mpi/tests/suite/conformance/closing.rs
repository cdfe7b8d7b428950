//! Ends that close or vanish.

use std::path::Path;

use braid_host::Code;
use braid_tests_mpi::*;

use super::{failure, linger};

cases!([Adaptive, CastSplit]:
    closing_abandons_requests_in_flight,
    data_outlives_a_sender_that_closes,
    data_outlives_a_sender_that_exits
);

fn closing_abandons_requests_in_flight(rank: &Rank, _: usize) {
    for closers in [&[SENDER][..], &[RECEIVER], &[SENDER, RECEIVER]] {
        let link = rank.link();
        let size = scaled(MIB, 64 * KIB);
        let region = link.register(8 * size);
        // The last receive has no send, so it cannot finish.
        let mut transfers = link.start_batch(&region, 0, if link.sends() { 7 } else { 8 }, size);
        rank.barrier();
        if !closers.contains(&rank.index) {
            for transfer in &mut transfers {
                until("each request to end", || {
                    link.test(&mut transfer.request) != Ok(false)
                });
            }
            if !link.sends() {
                assert_eq!(failure(&link, &mut transfers[7].request), Code::Remote);
            }
        }
        region.deregister().unwrap();
        link.close();
        rank.barrier();
        rank.take_warnings();
    }
    let link = rank.link();
    link.one(&link.register(MIB), MIB);
}

/// Finishes sends that the receiver has not tested, nor on TCP posted. `go` is what the sender does
/// next, and where the receiver waits until it has.
fn send_and_go(rank: &Rank, link: Link, go: impl FnOnce(Option<Link>)) {
    const SMALL: usize = 3000;
    let region = link.register(MIB);
    let small = || link.start_batch(&region, 0, 8, SMALL);
    link.batch(&region, 0, 2, MIB / 2);
    if link.sends() {
        small()
            .into_iter()
            .for_each(|transfer| link.finish(transfer));
        region.deregister().unwrap();
        return go(Some(link));
    }
    let posted = (!rank.ground.is_tcp()).then(small);
    go(None);
    linger();
    assert_eq!(rank.take_warnings(), [""; 0], "a finished peer may go");
    for transfer in posted.unwrap_or_else(small) {
        link.finish(transfer);
    }

    // One more can never finish.
    let code = match link.receiver().unwrap().irecv(region.span(..), 0) {
        Ok(request) => failure(&link, &mut request.unwrap()),
        Err(error) => error.code().unwrap(),
    };
    assert_eq!(code, Code::Remote);
    rank.expect_warning(&[]);
}

fn data_outlives_a_sender_that_closes(rank: &Rank, _: usize) {
    send_and_go(rank, rank.link(), |sender| {
        sender.into_iter().for_each(Link::close);
        rank.barrier();
    });
}

fn data_outlives_a_sender_that_exits(rank: &Rank, _: usize) {
    let link = rank.link();
    let process = format!("/proc/{}", rank.share(SENDER, std::process::id()));
    let machine = mpi::environment::processor_name().unwrap();
    let fingerprint = machine
        .bytes()
        .fold(0u64, |hash, byte| hash.wrapping_mul(257) ^ u64::from(byte));
    let same_machine = rank.share(SENDER, fingerprint) == fingerprint;
    rank.leave_mpi();
    send_and_go(rank, link, |sender| match sender {
        Some(_) => rank.exit(),
        None if same_machine => until("the sender to exit", || !Path::new(&process).exists()),
        None => linger(),
    });
}
