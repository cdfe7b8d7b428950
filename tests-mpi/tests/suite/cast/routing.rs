//! Which lane the bytes take, and where braid's rule differs from IB-CAST's.

use braid_tests_mpi::{Ground::*, *};
use rstest::rstest;

use super::{Probe, SPLIT_MIN, TIMED, frozen};

#[rstest]
fn tokens_are_spent_in_turn_and_refilled_lazily(#[values(Verbs, Tcp)] ground: Ground) {
    on_ranks(2, ground, frozen(2, 0), |rank| {
        let probe = Probe::new(rank, TIMED);
        probe.set_tokens(&[3, 1]);
        assert_eq!(probe.lanes_taken(4, TIMED), [0, 1, 0, 0]);
        probe.inspect(|state| assert_eq!((state.active(), state.qp_index), (&[0, 0][..], 1)));
        assert_eq!(probe.lanes_taken(1, TIMED), [1]);
        probe.inspect(|state| {
            assert_eq!((state.active(), state.active_tot_tokens), (&[3, 0][..], 3))
        });
        assert_eq!(probe.lanes_taken(3, TIMED), [0, 0, 0]);
    });
}

#[rstest]
fn the_fabric_sees_the_bytes_where_the_tokens_put_them(
    #[values(SoftInfiniBand, SoftRoce)] ground: Ground,
) {
    on_ranks(2, ground, frozen(4, 0), |rank| {
        let probe = Probe::new(rank, 20 * TIMED);
        let fabric = rank.fabric();
        probe.set_tokens(&[11, 0, 2, 7]);
        probe.batch(0, 20, TIMED);
        if probe.link.sends() {
            let mut lanes = fabric.queue_pairs();
            lanes.retain(|lane| lane.pid == std::process::id());
            // Credits and probes add far less than a message.
            let messages = |bytes: u64| bytes as usize / TIMED;
            let by_lane: Vec<_> = lanes.iter().map(|lane| messages(lane.bytes_sent)).collect();
            assert_eq!(by_lane, [11, 0, 2, 7]);
            let paths = fabric.counters().paths;
            let by_path: Vec<_> = lanes
                .iter()
                .map(|lane| messages(paths[lane.path.unwrap()].bytes))
                .collect();
            assert_eq!(by_path, [11, 0, 2, 7]);
        }
        rank.barrier();
    });
}

#[rstest]
fn a_refused_send_spends_nothing(#[values(Verbs, Tcp)] ground: Ground) {
    on_ranks(2, ground, frozen(2, 0), |rank| {
        let probe = Probe::new(rank, TIMED);
        probe.set_tokens(&[3, 1]);
        if let Some(sender) = probe.link.sender() {
            let before = probe.state();
            assert!(sender.isend(probe.region.span(..), 0).unwrap().is_none());
            assert_eq!(probe.state(), before);
        }
        rank.barrier();
    });
}

#[rstest]
fn one_lane_spends_no_tokens(#[values(Verbs, Tcp)] ground: Ground) {
    on_ranks(2, ground, frozen(2, 1).lanes(1), |rank| {
        let probe = Probe::new(rank, MIB);
        probe.set_tokens(&[5]);
        probe.costs(0, |probe| {
            [0, 64, MIB].into_iter().for_each(|size| probe.one(size))
        });
    });
}

#[rstest]
fn a_group_is_routed_once_by_its_first_send(#[values(Verbs, Tcp)] ground: Ground) {
    on_ranks(2, ground, frozen(2, 1), |rank| {
        let probe = Probe::new(rank, MIB);
        probe.set_tokens(&[50, 50]);
        // Four times the first size is just below the threshold, then at it.
        let whole = [TIMED - 1, 4 * SPLIT_MIN, TIMED, TIMED];
        let total = whole.iter().sum();
        probe.costs(1, |probe| {
            assert_eq!(
                probe.carries(total, |probe| probe.group(&whole)),
                [total, 0]
            )
        });
        let split = [TIMED, 20 * KIB, 20 * KIB, 20 * KIB];
        let total = split.iter().sum();
        probe.costs(0, |probe| {
            assert_eq!(
                probe.carries(total, |probe| probe.group(&split)),
                [total / 2; 2]
            )
        });
    });
}

#[rstest]
fn a_group_costs_one_token_unless_its_sends_are_copied(#[values(Verbs, Tcp)] ground: Ground) {
    let tokens = if ground.is_tcp() { 4 } else { 1 };
    on_ranks(2, ground, frozen(2, 0), |rank| {
        let probe = Probe::new(rank, MIB);
        probe.set_tokens(&[50, 50]);
        // Copies that find their credit share its token, so on TCP they leave before there is one.
        let goes_last = ground.is_tcp() && !probe.link.sends();
        if goes_last {
            rank.barrier();
        }
        probe.costs(tokens, |probe| probe.group(&[16 * KIB, 1, 0, 4000]));
        if !goes_last {
            rank.barrier();
        }
    });
}

#[rstest]
fn a_split_is_equal_until_there_are_weights(#[values(Verbs, Tcp)] ground: Ground) {
    on_ranks(2, ground, frozen(4, 1), |rank| {
        let size = 4 * SPLIT_MIN + 1;
        let probe = Probe::new(rank, size);
        let piece = SPLIT_MIN + 128;
        assert_eq!(
            probe.carries(size, |probe| probe.one(size)),
            [piece, piece, piece, size - 3 * piece]
        );
    });
}

#[rstest]
fn tokens_set_by_hand_also_set_the_weights(#[values(Verbs, Tcp)] ground: Ground) {
    on_ranks(2, ground, frozen(4, 1), |rank| {
        let size = 1_000_001;
        let probe = Probe::new(rank, size);
        probe.set_tokens(&[4, 0, 3, 1]);
        // Half and three eighths, rounded down to 128; the last lane takes the rest.
        assert_eq!(
            probe.carries(size, |probe| probe.one(size)),
            [499_968, 0, 374_912, 125_121]
        );
    });
}

#[rstest]
fn unscheduled_sends_rotate(#[values(Verbs, Tcp)] ground: Ground) {
    on_ranks(2, ground, frozen(4, 0), |rank| {
        let probe = Probe::new(rank, TIMED);
        assert_eq!(probe.lanes_taken(6, TIMED), [0, 1, 2, 3, 0, 1]);
        assert_eq!(probe.lanes_taken(3, 64), [2, 3, 0]);
        probe.inspect(|state| assert_eq!((state.sched_init, state.qp_index), (false, 0)));
    });
}

#[rstest]
fn wrr_enable_0_turns_the_tokens_off(#[values(Verbs, Tcp)] ground: Ground) {
    on_ranks(
        2,
        ground,
        frozen(2, 0).set("RCCL_IB_QP_SCHED_WRR_ENABLE", 0),
        |rank| {
            let probe = Probe::new(rank, TIMED);
            probe.set_tokens(&[9, 0]);
            probe.costs(0, |probe| {
                assert_eq!(probe.lanes_taken(4, TIMED), [0, 1, 0, 1])
            });
            probe.inspect(|state| assert_eq!(state.parms(), (true, false, false, SPLIT_MIN)));
        },
    );
}

#[rstest]
fn with_the_scheduler_off_all_is_split_and_no_piece_is_empty(#[values(Verbs, Tcp)] ground: Ground) {
    on_ranks(
        2,
        ground,
        frozen(4, 0).set("RCCL_IB_QP_SCHED_ENABLE", 0),
        |rank| {
            let probe = Probe::new(rank, TIMED);
            let pieces = || probe.link.total(|lane| lane.pieces);
            assert_eq!(
                probe.carries(TIMED, |probe| probe.one(TIMED)),
                [TIMED / 4; 4]
            );
            assert_eq!(pieces(), 4);
            // Each message starts one lane further on.
            assert_eq!(probe.carries(200, |probe| probe.one(200)), [0, 128, 72, 0]);
            assert_eq!(pieces(), 6);
            probe.inspect(|state| assert!(!state.sched_enable && !state.sched_init));
            assert_eq!(probe.estimates(), [0; 4]);
        },
    );
}

#[rstest]
fn large_values_do_not_overflow(#[values(Verbs, Tcp)] ground: Ground) {
    on_ranks(2, ground, frozen(2, 1), |rank| {
        let probe = Probe::new(rank, MIB);
        probe.set_tokens(&[i32::MAX / 2; 2]);
        probe.inspect(|state| assert_eq!(state.init_tot_tokens, i32::MAX - 1));
        assert_eq!(probe.carries(MIB, |probe| probe.one(MIB)), [MIB / 2; 2]);
        // Twice this is 0 in 32 bits.
        probe.set_parms(true, true, true, 1 << 31);
        assert_eq!(probe.lanes_taken(2, MIB), [0, 1]);
    });
}

#[rstest]
fn asking_for_failover_leaves_the_scheduler_on(#[values(Verbs, Tcp)] ground: Ground) {
    let env = frozen(2, 0)
        .set("NCCL_IB_RESILIENCY_PORT_FAILOVER", 1)
        .set("NCCL_IB_RESILIENCY_PORT_RECOVERY", 1);
    on_ranks(2, ground, env, |rank| {
        let probe = Probe::new(rank, TIMED);
        probe.set_tokens(&[0, 9]);
        probe.costs(2, |probe| assert_eq!(probe.lanes_taken(2, TIMED), [1, 1]));
    });
}

#[rstest]
fn even_rotates_or_splits_equally(
    #[values(Verbs, Tcp)] ground: Ground,
    #[values(false, true)] split: bool,
) {
    let policy = if split {
        Policy::EvenSplit
    } else {
        Policy::Even
    };
    on_ranks(2, ground, Env::default().lanes(4).policy(policy), |rank| {
        let probe = Probe::new(rank, TIMED);
        if split {
            assert_eq!(
                probe.carries(TIMED, |probe| probe.one(TIMED)),
                [TIMED / 4; 4]
            );
        } else {
            assert_eq!(probe.lanes_taken(6, TIMED), [0, 1, 2, 3, 0, 1]);
        }
    });
}
