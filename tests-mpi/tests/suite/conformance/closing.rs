//! Ends that close or vanish.

use std::path::Path;

use braid_host::Code;
use braid_tests_mpi::{Ground::*, *};
use rstest::rstest;

use super::{failure, linger};

cases!([Adaptive, CastSplit]:
    closing_abandons_requests_in_flight,
    data_outlives_a_sender_that_closes,
    data_outlives_a_sender_that_exits
);

pub fn closing_abandons_requests_in_flight(rank: &Rank, _: usize) {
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
fn send_and_go(rank: &Rank, link: MpiLink, go: impl FnOnce(Option<MpiLink>)) {
    const SMALL: usize = 3000;
    let region = link.register(MIB);
    let small = || link.start_batch(&region, 0, 8, SMALL);
    link.batch(&region, 0, 2, MIB / 2);
    if link.sends() {
        link.finish_all(small());
        region.deregister().unwrap();
        return go(Some(link));
    }
    let posted = (!rank.ground.is_tcp()).then(small);
    go(None);
    linger();
    assert_eq!(rank.take_warnings(), [""; 0], "a finished peer may go");
    link.finish_all(posted.unwrap_or_else(small));

    // One more can never finish.
    let code = match link.receiver().unwrap().irecv(region.span(..), 0) {
        Ok(request) => failure(&link, &mut request.unwrap()),
        Err(error) => error.code().unwrap(),
    };
    assert_eq!(code, Code::Remote);
    rank.expect_warning(&[]);
}

pub fn data_outlives_a_sender_that_closes(rank: &Rank, _: usize) {
    send_and_go(rank, rank.link(), |sender| {
        sender.into_iter().for_each(MpiLink::close);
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

/// `connect` finishes first, and on TCP so can small sends, while the receiver's host is elsewhere.
#[rstest]
fn a_sender_may_be_done_and_gone_before_accept_returns(
    #[values((Verbs, 0), (Tcp, 0), (Tcp, 8))] traffic: (Ground, usize),
    #[values(false, true)] exits: bool,
) {
    let (ground, messages) = traffic;
    on_ranks(2, ground, Env::default(), |rank| {
        let plugin = rank.plugin();
        if rank.index == SENDER {
            let mut handle = rank.receive_handle(RECEIVER);
            let link = MpiLink::from(until_some("connect", || {
                rank.barrier();
                let comm = plugin.connect(0, &mut handle).unwrap();
                rank.share(SENDER, comm.is_some());
                comm
            }));
            link.batch(&link.register(KIB), 0, messages, 100);
            if exits {
                rank.leave_mpi();
                rank.exit();
            }
            link.close();
            rank.barrier();
        } else {
            let (listener, handle) = plugin.listen(0).unwrap();
            rank.send_handle(SENDER, &handle);
            until("the sender to connect", || {
                assert!(listener.accept().unwrap().is_none());
                rank.barrier();
                rank.share(SENDER, false)
            });
            if exits {
                rank.leave_mpi();
            } else {
                rank.barrier();
            }
            linger();
            let link = MpiLink::from(until_some("accept", || listener.accept().unwrap()));
            linger();
            link.batch(&link.register(KIB), 0, messages, 100);
        }
    });
}
