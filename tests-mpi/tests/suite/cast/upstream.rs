//! The sixteen cases of RCCL's IB-CAST suite, under their own names and settings.
//!
//! Every message has its size and bytes checked. Those that count tokens across a sampled round
//! run with updates frozen, since an update trims the active tokens.

use braid_tests_mpi::{Ground::*, *};
use rstest::rstest;

use super::{Probe, SPLIT_MIN, State, frozen, profile};

/// From here a message is split over two lanes.
const THRESHOLD: usize = 2 * SPLIT_MIN;

/// Connects, registers `bytes`, and sends one message of `warm_up`, which arms the update timer.
fn case(
    ground: Ground,
    env: Env,
    bytes: usize,
    warm_up: usize,
    body: impl FnOnce(&mut Probe, usize),
) {
    on_ranks(2, ground, env, |rank| {
        let mut probe = Probe::new(rank, bytes);
        let lanes = warm(rank, &probe, warm_up);
        body(&mut probe, lanes);
        probe.close();
    });
}

fn warm(rank: &Rank, probe: &Probe, size: usize) -> usize {
    probe.one(size);
    let lanes = rank.share(SENDER, probe.state().map_or(0, |state| state.nqps));
    assert_eq!(
        Ok(lanes.to_string()),
        std::env::var("NCCL_IB_QPS_PER_CONNECTION")
    );
    lanes as usize
}

fn equal(lanes: usize) -> Vec<i32> {
    (0..lanes)
        .map(|lane| (100 / lanes + usize::from(lane < 100 % lanes)) as i32)
        .collect()
}

fn triangular(lanes: usize) -> Vec<i32> {
    let share = |lane| (100 * (lanes - lane) / (lanes * (lanes + 1) / 2)) as i32;
    let mut tokens: Vec<_> = (0..lanes - 1).map(share).collect();
    tokens.push(100 - tokens.iter().sum::<i32>());
    assert!(tokens.is_sorted_by(|a, b| a > b));
    tokens
}

fn assert_equal_tokens(state: &State, lanes: usize) {
    assert!(state.sched_init);
    assert_eq!(state.nqps as usize, lanes);
    assert_eq!(state.init_tot_tokens, 100);
    assert_eq!(state.init(), equal(lanes));
}

fn assert_round_is_over(state: &State) {
    assert!(state.sched_init);
    assert_eq!(state.active_tot_tokens, 0);
    assert_eq!(state.active(), vec![0; state.nqps as usize]);
}

#[rstest]
fn c01_equal_weights_two_qps_token_counts(#[values(Verbs, Tcp)] ground: Ground) {
    case(ground, profile(2, 1), 1024, 1024, |probe, lanes| {
        probe.set_tokens(&equal(lanes));
        probe.one(1024);
        probe.inspect(|state| assert_equal_tokens(&state, lanes));
    });
}

#[rstest]
fn c02_weights_distribution_one_round(#[values(Verbs, Tcp)] ground: Ground) {
    case(ground, frozen(2, 0), 6400, 64, |probe, lanes| {
        for tokens in [equal(lanes), triangular(lanes)] {
            probe.set_tokens(&tokens);
            probe.batch(0, 100, 64);
            probe.inspect(|state| assert_round_is_over(&state));
        }
    });
}

#[rstest]
fn c03_token_sum_invariant_after_consumption(#[values(Verbs, Tcp)] ground: Ground) {
    case(ground, profile(2, 1), 1280, 128, |probe, lanes| {
        probe.set_tokens(&equal(lanes));
        probe.batch(0, 10, 128);
        probe.inspect(|state| {
            assert_equal_tokens(&state, lanes);
            assert_eq!(state.active().iter().sum::<i32>(), state.active_tot_tokens);
        });
    });
}

#[rstest]
fn c04_single_qp_bypasses_wrr(#[values(Verbs, Tcp)] ground: Ground) {
    on_ranks(2, ground, profile(1, 0), |rank| {
        let probe = Probe::new(rank, 256);
        rank.expect_warning(&["NCCL_IB_QPS_PER_CONNECTION", "one lane"]);
        probe.one(256);
        probe.inspect(|state| assert_eq!((state.nqps, state.sched_init), (1, false)));
        probe.close();
    });
}

#[rstest]
fn c05_sched_parms_reflect_env_vars(#[values(Verbs, Tcp)] ground: Ground) {
    case(ground, profile(2, 0), 64, 64, |probe, _| {
        probe.inspect(|state| assert_eq!(state.parms(), (true, true, false, SPLIT_MIN)));
    });
}

#[rstest]
fn c06_cursor_wraps_at_nqps_boundary(#[values(Verbs, Tcp)] ground: Ground) {
    case(ground, profile(4, 0), 128, 128, |probe, _| {
        probe.set_tokens(&[0, 0, 0, 1]);
        probe.one(128);
        probe.inspect(|state| {
            assert_round_is_over(&state);
            assert_eq!(state.qp_index, 0);
        });
    });
}

#[rstest]
fn c07_max_qp_count_128(#[values(Verbs, Tcp)] ground: Ground) {
    case(ground, profile(128, 0), 4128, 32, |probe, lanes| {
        probe.set_tokens(&[1; 128]);
        probe.batch(32, lanes, 32);
        probe.inspect(|state| {
            assert_round_is_over(&state);
            assert_eq!(state.init(), [1; 128]);
            assert_eq!(state.qp_index, 0);
        });
    });
}

#[rstest]
fn c08_four_qps_monotonic_order(#[values(Verbs, Tcp)] ground: Ground) {
    case(ground, profile(4, 0), 3232, 32, |probe, lanes| {
        probe.set_tokens(&triangular(lanes));
        probe.inspect(|state| {
            assert!(state.sched_init);
            assert_eq!(state.init(), [40, 30, 20, 10]);
        });
        probe.batch(32, 100, 32);
        probe.inspect(|state| assert_round_is_over(&state));
    });
}

#[rstest]
fn c09_split_data_threshold_boundary(#[values(Verbs, Tcp)] ground: Ground) {
    case(ground, frozen(2, 1), 128, 64, |probe, lanes| {
        probe.swap_registration(THRESHOLD);
        probe.set_tokens(&equal(lanes));
        probe.costs(0, |probe| probe.one(THRESHOLD));
        probe.costs(1, |probe| probe.one(THRESHOLD - 1));
    });
}

#[rstest]
fn c10_alternating_wrr_non_wrr(#[values(Verbs, Tcp)] ground: Ground) {
    case(ground, frozen(2, 0), 1920, 64, |probe, lanes| {
        probe.set_tokens(&equal(lanes));
        probe.costs(10, |probe| probe.batch(0, 10, 64));
        probe.set_parms(true, false, false, SPLIT_MIN);
        probe.costs(0, |probe| probe.batch(640, 10, 64));
        probe.set_parms(true, true, false, SPLIT_MIN);
        probe.costs(10, |probe| probe.batch(1280, 10, 64));
    });
}

#[rstest]
fn c11_enable_disable_split_data(#[values(Verbs, Tcp)] ground: Ground) {
    case(ground, frozen(2, 0), 128, 64, |probe, lanes| {
        probe.swap_registration(THRESHOLD);
        probe.set_tokens(&equal(lanes));
        for (split, tokens) in [(false, 1), (true, 0), (false, 1)] {
            probe.set_parms(true, true, split, SPLIT_MIN);
            probe.costs(tokens, |probe| probe.one(THRESHOLD));
        }
    });
}

#[rstest]
fn c12_enable_disable_sched(#[values(Verbs, Tcp)] ground: Ground) {
    let size = SPLIT_MIN - 1;
    case(ground, frozen(2, 1), size, size, |probe, lanes| {
        probe.set_tokens(&equal(lanes));
        probe.costs(1, |probe| probe.one(size));
        for (enable, tokens) in [(false, 0), (true, 1)] {
            probe.set_parms(enable, true, true, SPLIT_MIN);
            probe.costs(tokens, |probe| probe.one(size));
        }
    });
}

#[rstest]
fn c13_send_recv_multiple_sizes(#[values(Verbs, Tcp)] ground: Ground) {
    case(ground, frozen(2, 1), 512 * KIB, 64, |probe, lanes| {
        probe.set_tokens(&equal(lanes));
        for size in [512, 4096, SPLIT_MIN, THRESHOLD - 1] {
            probe.costs(1, |probe| probe.one(size));
        }
        for size in [THRESHOLD, 2 * THRESHOLD] {
            probe.costs(0, |probe| probe.one(size));
        }
    });
}

#[rstest]
fn c14_large_transfer(#[values(Verbs, Tcp)] ground: Ground) {
    case(ground, profile(2, 1), 16 * MIB, 64, |probe, lanes| {
        probe.set_tokens(&equal(lanes));
        probe.costs(0, |probe| probe.one(16 * MIB));
    });
}

#[rstest]
fn c15_send_recv_zero_size(#[values(Verbs, Tcp)] ground: Ground) {
    case(ground, profile(2, 1), 64, 64, |probe, lanes| {
        probe.set_tokens(&equal(lanes));
        probe.one(0);
        probe.inspect(|state| {
            assert!(state.sched_init);
            assert_eq!(state.init_tot_tokens - state.active_tot_tokens, 1);
        });
    });
}

#[rstest]
fn c16_stress_multi_round_two_conns(#[values(Verbs, Tcp)] ground: Ground) {
    const MESSAGES: usize = 100;
    const WAVE: usize = 16;
    let size = SPLIT_MIN - 1;
    on_ranks(2, ground, profile(2, 0), |rank| {
        let links = rank.links(scaled(100, 6));
        let probes: Vec<_> = links
            .into_iter()
            .map(|link| Probe::on(link, MESSAGES * size))
            .collect();
        let watched = &probes[0];
        warm(rank, watched, size);
        watched.set_tokens(&[70, 30]);

        for first in (0..MESSAGES).step_by(WAVE) {
            let count = WAVE.min(MESSAGES - first);
            let waves: Vec<_> = probes
                .iter()
                .map(|probe| probe.start(first * size, count, size))
                .collect();
            probes
                .iter()
                .zip(waves)
                .for_each(|(probe, wave)| probe.link.finish_all(wave));
        }
        // Measured tokens can come to 70 and 30 by chance, but do not stay there.
        let replaced = |state: State| state.init()[0] != 70 && state.init()[1] != 30;
        let mut extra_waves = 0;
        while !rank.share(SENDER, watched.state().is_some_and(replaced)) {
            extra_waves += 1;
            assert!(
                extra_waves < 100,
                "the tokens set by hand were never replaced"
            );
            watched.batch(0, WAVE, size);
        }
        watched.inspect(|state| {
            assert!(state.sched_init);
            assert_eq!(state.active().iter().sum::<i32>(), state.active_tot_tokens);
            assert!((0..=state.init_tot_tokens).contains(&state.active_tot_tokens));
        });

        let largest = 16 * SPLIT_MIN;
        let seconds: Vec<_> = probes
            .iter()
            .map(|probe| probe.link.register(largest))
            .collect();
        for size in [
            SPLIT_MIN / 4,
            SPLIT_MIN / 2,
            SPLIT_MIN,
            4 * SPLIT_MIN,
            largest,
        ] {
            for _ in 0..scaled(20, 2) {
                probes
                    .iter()
                    .zip(&seconds)
                    .for_each(|(probe, second)| probe.link.one(second, size));
            }
            for second in &seconds {
                assert_eq!(second.buffer().check_set(size.., BLANK), Ok(()));
            }
        }
        seconds
            .into_iter()
            .for_each(|second| second.deregister().unwrap());
        probes.into_iter().for_each(Probe::close);
    });
}
