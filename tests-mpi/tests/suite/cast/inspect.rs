//! The inspect calls themselves, and the settings that they show.

use std::ptr::{null, null_mut};

use braid_host::abi::Status;
use braid_host::abi::inspect::{LaneStats, MAX_LANES, SchedState};
use braid_host::{Code, SchedParms};
use braid_tests_mpi::{Ground::*, *};
use rstest::rstest;

use super::{Probe, SPLIT_MIN, TIMED, frozen};

const PARMS: SchedParms = SchedParms {
    sched_enable: true,
    do_wrr: true,
    split_data: true,
    split_data_min: 512,
};

/// The state of a scheduler that has done nothing, or is not there.
fn blank(nqps: i32) -> SchedState {
    SchedState {
        nqps,
        qp_index: 0,
        init_tot_tokens: 0,
        init_qp_tokens: [0; MAX_LANES],
        active_tot_tokens: 0,
        active_qp_tokens: [0; MAX_LANES],
        split_data_min: 0,
        sched_init: false,
        sched_enable: false,
        do_wrr: false,
        split_data: false,
    }
}

#[track_caller]
fn fails(rank: &Rank, result: braid_host::Result<()>, code: Code) {
    assert_eq!(result.unwrap_err().code(), Some(code));
    rank.expect_warning(&[]);
}

#[rstest]
fn the_settings_appear_with_the_first_send(#[values(Verbs, Tcp)] ground: Ground) {
    on_ranks(2, ground, frozen(3, 1), |rank| {
        let probe = Probe::new(rank, 64);
        assert_eq!(probe.link.sched_state(), Ok(blank(3)));
        probe.one(64);
        probe.inspect(|state| assert_eq!(state.parms(), (true, true, true, SPLIT_MIN)));
    });
}

#[rstest]
fn parameters_set_before_the_first_send_hold(#[values(Verbs, Tcp)] ground: Ground) {
    on_ranks(2, ground, frozen(2, 0), |rank| {
        let (probe, other) = (Probe::new(rank, TIMED), Probe::new(rank, TIMED));
        probe.set_parms(true, false, true, 512);
        probe.inspect(|state| assert_eq!(state.parms(), (true, false, true, 512)));
        assert_eq!(
            probe.carries(TIMED, |probe| probe.one(TIMED)),
            [TIMED / 2; 2]
        );
        probe.inspect(|state| assert_eq!(state.parms(), (true, false, true, 512)));
        other.one(TIMED);
        other.inspect(|state| assert_eq!(state.parms(), (true, true, false, SPLIT_MIN)));
    });
}

#[rstest]
fn useless_tokens_are_refused_and_change_nothing(#[values(Verbs, Tcp)] ground: Ground) {
    on_ranks(2, ground, frozen(2, 0), |rank| {
        let probe = Probe::new(rank, 64);
        probe.set_tokens(&[3, 1]);
        probe.one(64);
        let before = probe.link.sched_state();
        for tokens in [
            &[0, 0][..],
            &[5, -1],
            &[i32::MIN, 1],
            &[i32::MAX, 1],
            &[],
            &[1],
            &[1, 1, 1],
            &[1; 129],
        ] {
            fails(rank, probe.link.set_tokens(tokens), Code::InvalidArgument);
            assert_eq!(probe.link.sched_state(), before, "after {tokens:?}");
        }
        probe.costs(1, |probe| probe.one(64));
    });
}

#[rstest]
fn a_receive_half_has_lanes_and_no_scheduler(#[values(Verbs, Tcp)] ground: Ground) {
    on_ranks(2, ground, frozen(2, 0), |rank| {
        let probe = Probe::new(rank, 64);
        probe.one(64);
        if !probe.link.sends() {
            probe.link.set_tokens(&[3, 1]).unwrap();
            probe.link.set_sched_parms(PARMS).unwrap();
            assert_eq!(probe.link.sched_state(), Ok(blank(2)));
        }
    });
}

#[rstest]
fn another_policy_shows_its_lanes_and_refuses_the_setters(
    #[values(Verbs, Tcp)] ground: Ground,
    #[values(Policy::Adaptive, Policy::Even)] policy: Policy,
) {
    on_ranks(2, ground, Env::default().lanes(2).policy(policy), |rank| {
        let probe = Probe::new(rank, 64);
        probe.one(64);
        if probe.link.sends() {
            fails(rank, probe.link.set_tokens(&[3, 1]), Code::InvalidUsage);
            fails(rank, probe.link.set_sched_parms(PARMS), Code::InvalidUsage);
        }
        assert_eq!(probe.link.sched_state(), Ok(blank(2)));
    });
}

#[rstest]
fn bad_pointers_are_refused_and_nothing_extra_is_written(#[values(Verbs, Tcp)] ground: Ground) {
    on_ranks(2, ground, frozen(2, 0), |rank| {
        let calls = *rank.plugin().inspect();
        let (get, set_tokens) = (calls.get_sched_state.unwrap(), calls.set_tokens.unwrap());
        let (count, stats) = (calls.get_lane_count.unwrap(), calls.get_lane_stats.unwrap());
        let stale = rank.link().raw();
        let probe = Probe::new(rank, TIMED);
        probe.one(TIMED);
        let comm = probe.link.raw();
        let mut state = SchedState {
            init_qp_tokens: [-7; MAX_LANES],
            active_qp_tokens: [-7; MAX_LANES],
            ..blank(0)
        };
        let mut lane = LaneStats {
            pieces: 77,
            ..LaneStats::default()
        };
        let refused = |status| assert_eq!(status, Status::INVALID_ARGUMENT);
        // SAFETY: each pointer is valid, or is one that the plugin promises to refuse.
        unsafe {
            for comm in [null_mut(), stale] {
                refused(get(comm, &mut state));
                refused(set_tokens(comm, [1, 1].as_ptr(), 2));
                refused(calls.set_sched_parms.unwrap()(comm, true, true, true, 1));
                refused(count(comm, &mut 0));
                refused(stats(comm, 0, &mut lane, size_of::<LaneStats>()));
            }
            refused(get(comm, null_mut()));
            refused(set_tokens(comm, null(), 2));
            refused(set_tokens(comm, [1, 1].as_ptr(), -2));
            refused(count(comm, null_mut()));
            refused(stats(comm, 0, null_mut(), size_of::<LaneStats>()));
            for index in [-1, 2] {
                refused(stats(comm, index, &mut lane, size_of::<LaneStats>()));
            }
            rank.take_warnings();

            assert_eq!(get(comm, &mut state), Status::SUCCESS);
            // A caller built against an older, shorter struct.
            assert_eq!(stats(comm, 0, &mut lane, size_of::<u64>()), Status::SUCCESS);
        }
        for tokens in [state.init_qp_tokens, state.active_qp_tokens] {
            assert_eq!(tokens[..2], [0; 2]);
            assert_eq!(tokens[2..], [-7; 126]);
        }
        assert_eq!((lane.bytes, lane.pieces), (TIMED as u64, 77));
    });
}

#[rstest]
#[case::nccl_prefix("", "0x400", 1024)]
#[case::rccl_wins("2048", "1024", 2048)]
#[case::out_of_range("0", "", SPLIT_MIN)]
fn a_setting_of_either_prefix_selects_and_tunes_cast(
    #[case] rccl: &str,
    #[case] nccl: &str,
    #[case] expected: usize,
) {
    let env = Env::default()
        .set("RCCL_IB_QP_SCHED_SPLIT_DATA_MIN", rccl)
        .set("NCCL_IB_QP_SCHED_SPLIT_DATA_MIN", nccl);
    on_ranks(2, Tcp, env, |rank| {
        let probe = Probe::new(rank, 64);
        probe.one(64);
        probe.inspect(|state| assert_eq!(state.parms(), (true, true, false, expected)));
        let mut warnings = rank.take_warnings();
        assert!(warnings.pop().unwrap().contains("selects the cast policy"));
        assert_eq!(warnings.len(), usize::from(rccl == "0"), "{warnings:?}");
        assert!(
            warnings
                .iter()
                .all(|warning| warning.contains("RCCL_IB_QP_SCHED_SPLIT_DATA_MIN"))
        );
    });
}
