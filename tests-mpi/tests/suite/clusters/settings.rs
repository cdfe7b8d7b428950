//! NCCL's settings reach every queue pair, and govern retries.

use std::time::{Duration, Instant};

use braid_soft_fabric::{Fault, Gid, QueuePair};
use braid_tests_mpi::nccl::Communicator;
use braid_tests_mpi::{Ground::*, *};
use rstest::rstest;

use super::*;

const READY_TO_SEND: u32 = 3;

/// Checks this rank's queue pairs, has one replaced, and checks the new ones.
fn check_with_replacements(rank: &Rank, link: &MpiLink, check: impl Fn(&QueuePair)) {
    exercise(link);
    let first = rank.fabric().queue_pairs();
    assert_eq!(queue_pairs(rank).len(), 4);
    queue_pairs(rank).iter().for_each(&check);
    rank.arrange(|fabric| fabric.set_fault(0, Fault::Silent));
    exercise_until(rank, link, "a lane to go", || lanes_up(link) < 4);
    rank.arrange(|fabric| fabric.set_fault(0, Fault::None));
    exercise_until(rank, link, "new lanes", || lanes_up(link) == 4);
    let mut new = queue_pairs(rank);
    new.retain(|pair| {
        pair.state == READY_TO_SEND && first.iter().all(|old| old.number != pair.number)
    });
    assert!(!new.is_empty());
    new.iter().for_each(&check);
    rank.barrier();
    rank.take_warnings();
}

#[rstest]
#[case::unset(None, None, None, [0, 0])]
#[case::setting(Some(106), None, None, [106, 106])]
#[case::communicator(None, Some(12), None, [12, 12])]
#[case::setting_wins(Some(106), Some(12), None, [106, 106])]
#[case::credits_apart(Some(106), None, Some(192), [192, 106])]
fn the_traffic_class_reaches_every_queue_pair(
    #[case] setting: Option<u8>,
    #[case] of_communicator: Option<u8>,
    #[case] of_credits: Option<u8>,
    #[case] expected: [u8; 2],
) {
    on_ranks(2, SoftRoce, four_lanes(), |rank| {
        let (name, value) = [("NCCL_IB_FIFO_TC", of_credits), ("NCCL_IB_TC", setting)][rank.index];
        rank.set(name, value.map_or(-1, i32::from));
        let host = Communicator::new(12, of_communicator.filter(|_| rank.index == SENDER));
        let link = rank.try_link(host.plugin, 0).unwrap();
        check_with_replacements(rank, &link, |pair| {
            assert_eq!(pair.traffic_class, expected[rank.index]);
        });
    });
}

#[rstest]
#[case::setting(5, 5)]
#[case::communicator(-1, 3)]
fn service_level_partition_and_timers_reach_every_queue_pair(
    #[case] setting: i32,
    #[case] level: u8,
) {
    let env = four_lanes()
        .set("NCCL_IB_PKEY", 2)
        .set("NCCL_IB_TIMEOUT", 22)
        .set("NCCL_IB_RETRY_CNT", 6);
    on_ranks(2, SoftInfiniBand, env, |rank| {
        let sends = rank.index == SENDER;
        rank.set("NCCL_IB_SL", if sends { setting } else { -1 });
        let host = Communicator::new(12, sends.then_some(3));
        check_with_replacements(rank, &rank.try_link(host.plugin, 0).unwrap(), |pair| {
            assert_eq!((pair.service_level, pair.pkey_index), (level, 2));
            assert_eq!((pair.timeout, pair.retry_count), (22, 6));
        });
    });
}

#[rstest]
#[case::automatic("NCCL_IB_GID_INDEX", "-1", 3)]
#[case::index("NCCL_IB_GID_INDEX", "7", 7)]
#[case::range("NCCL_IB_ADDR_RANGE", "198.51.100.0/24", 7)]
#[case::version("NCCL_IB_ROCE_VERSION_NUM", "1", 2)]
fn the_gid_reaches_every_queue_pair(#[case] name: &str, #[case] value: &str, #[case] index: u8) {
    on_ranks(2, SoftRoce, four_lanes().set(name, value), |rank| {
        rank.arrange(|fabric| {
            let address = "::ffff:198.51.100.1".parse().unwrap();
            fabric.set_gid(0, 7, fabric.gid(0, 3).map(|gid| Gid { address, ..gid }));
        });
        check_with_replacements(rank, &rank.link(), |pair| {
            assert_eq!(pair.gid_index, Some(index))
        });
    });
}

#[rstest]
#[case::both([1, 1], Some(0b0110))]
#[case::neither([0, 0], None)]
#[case::not_the_sender([1, 0], None)]
fn ece_is_negotiated_unless_switched_off(#[case] enabled: [u8; 2], #[case] options: Option<u32>) {
    on_ranks(2, SoftRoce, four_lanes().devices(2), |rank| {
        rank.arrange(|fabric| {
            fabric.set_ece(0, 0b0111);
            fabric.set_ece(1, 0b1110);
        });
        rank.set("NCCL_IB_ECE_ENABLE", enabled[rank.index]);
        let link = rank.link_on(rank.index as i32);
        check_with_replacements(rank, &link, |pair| assert_eq!(pair.ece, options));
    });
}

/// The fabric reads a request's memory when it lands, unless it is inline. So only an inline
/// message keeps the bytes that it had when it was posted.
#[rstest]
fn use_inline_decides_whether_tiny_messages_are_copied(#[values(0, 1)] inline: u8) {
    let env = Env::default().lanes(1).set("NCCL_IB_USE_INLINE", inline);
    on_ranks(2, SoftInfiniBand, env, |rank| {
        let link = rank.link();
        exercise(&link);
        let region = link.register(8);
        rank.arrange(|fabric| fabric.set_delay(0, Duration::from_millis(10)));
        // A rank that loses the processor at the wrong moment spoils one try.
        until("five tries in a row", || {
            (0..5).all(|_| {
                region.buffer().set(.., 1);
                let mut request = link.post(&region, 0..8, 0);
                if link.sends() {
                    region.buffer().set(.., 0);
                }
                link.wait(&mut request);
                rank.share(RECEIVER, region.buffer().read(..) == [inline; 8])
            })
        });
        rank.take_warnings();
    });
}

/// A pause of this many milliseconds would outlast the test's patience.
const NEVER: u64 = 1_000_000;

/// What is not retried counts as a failed lane, which is soon built again.
#[rstest]
#[case::timeouts(libc::ETIMEDOUT, 3, 0, true)]
#[case::others_if_asked(libc::EINVAL, 3, 1, true)]
#[case::not_others(libc::EINVAL, 3, 0, false)]
#[case::none(libc::ETIMEDOUT, 0, 0, false)]
fn connecting_a_queue_pair_is_retried_as_set(
    #[case] errno: i32,
    #[case] retries: u32,
    #[case] all: u8,
    #[case] retried: bool,
) {
    let env = Env::default()
        .lanes(1)
        .set("NCCL_IB_MQP_RETRY_CNT", retries)
        .set(
            "NCCL_IB_MQP_RETRY_SLEEP_MSEC",
            if retried { 300 } else { NEVER },
        )
        .set("NCCL_IB_MQP_RETRY_ALL", all);
    on_ranks(2, SoftRoce, env, |rank| {
        rank.plugin();
        let start = Instant::now();
        rank.arrange(|fabric| fabric.fail_next_connects(2, errno));
        let link = rank.link();
        assert!(!retried || start.elapsed() >= Duration::from_millis(300 + 600));
        exercise(&link);
        assert!(rank.take_warnings().is_empty() || !retried);
    });
}

#[rstest]
#[case::none(0, 0)]
#[case::four(4, 100 + 200 + 300 + 400)]
fn a_refused_dial_is_retried_as_set(#[case] retries: u32, #[case] millis: u64) {
    let pause = if retries == 0 { NEVER } else { 100 };
    let env = Env::default()
        .set("NCCL_SOCKET_RETRY_CNT", retries)
        .set("NCCL_SOCKET_RETRY_SLEEP_MSEC", pause);
    on_ranks(1, Tcp, env, |rank| {
        let (_listener, handle) = rank.plugin().listen(0).unwrap();
        let closed = super::peers::closed_port();
        let handle = super::peers::redirected(handle, closed.1);
        let start = Instant::now();
        assert!(rank.plugin().connect_within(0, handle, PATIENCE).is_err());
        assert!(start.elapsed() >= Duration::from_millis(millis));
        rank.expect_warning(&["127.0.0.1", "refused", "NCCL_SOCKET_IFNAME"]);
    });
}
