use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rstest::rstest;

use super::*;
use crate::clock::{MICROSECOND, MILLISECOND, SECOND};

const CAST: (&str, &str) = ("NCCL_BRAID_POLICY", "cast");
const SPLIT: (&str, &str) = ("NCCL_IB_SPLIT_DATA_ON_QPS", "1");

fn scheduler(lanes: usize, settings: &[(&str, &str)]) -> Scheduler {
    let mut scheduler = Scheduler::new(
        &Settings::with(settings).0,
        &LaneFacts {
            megabits: vec![100_000; lanes],
            piece_cost: MICROSECOND,
            smallest_piece: 0,
            hashes_lanes: false,
        },
    );
    (0..lanes).for_each(|lane| scheduler.admit(lane));
    scheduler
}

fn place(
    scheduler: &mut Scheduler,
    route: &mut Route,
    size: u32,
    group: usize,
    now: Nanos,
) -> Option<usize> {
    let untimed = scheduler.place_untimed(size, |_| true);
    untimed.or_else(|| scheduler.place_timed(size, now, || (route, group)).whole_on)
}

fn pieces(scheduler: &mut Scheduler, size: u32, group: usize, now: Nanos) -> Vec<Cut> {
    match place(scheduler, &mut Route::Undecided, size, group, now) {
        Some(lane) => vec![Cut { lane, length: size }],
        None => scheduler.cuts().to_vec(),
    }
}

fn lanes_of_small_messages(scheduler: &mut Scheduler, count: usize) -> Vec<usize> {
    (0..count)
        .map(|_| pieces(scheduler, 64, 1, 1)[0].lane)
        .collect()
}

fn sample(scheduler: &mut Scheduler, lane: usize, micros: u64, now: Nanos) {
    scheduler.on_queued(lane, 0, 0);
    scheduler.on_delivered(lane, 0, true, Some(now - micros * MICROSECOND), now);
}

/// Arms the update timer, then lets it run.
fn tokens_after_update(scheduler: &mut Scheduler, now: Nanos) -> Vec<u32> {
    pieces(scheduler, 64, 1, now);
    pieces(scheduler, 64, 1, now + 50 * MICROSECOND);
    scheduler.cast().unwrap().state().initial_tokens
}

#[test]
fn tokens_refill_lazily_and_keep_the_cursor() {
    let mut scheduler = scheduler(2, &[CAST]);
    scheduler.cast().unwrap().set_tokens(&[3, 1]).unwrap();
    assert_eq!(lanes_of_small_messages(&mut scheduler, 4), [0, 1, 0, 0]);
    assert_eq!(scheduler.cast().unwrap().state().active_tokens, [0, 0]);
    assert_eq!(lanes_of_small_messages(&mut scheduler, 4), [1, 0, 0, 0]);
}

#[test]
fn weights_follow_the_rtt_above_the_best_lanes_floor() {
    let mut scheduler = scheduler(2, &[CAST]);
    for (lane, micros) in [(0, 5), (0, 15), (1, 30)] {
        sample(&mut scheduler, lane, micros, MILLISECOND);
    }
    assert_eq!(tokens_after_update(&mut scheduler, MILLISECOND), [83, 17]);
}

#[test]
fn exact_halves_round_down() {
    let mut scheduler = scheduler(8, &[CAST]);
    (0..8).for_each(|lane| sample(&mut scheduler, lane, 4, MILLISECOND));
    assert_eq!(tokens_after_update(&mut scheduler, MILLISECOND), [12; 8]);
}

#[test]
fn nothing_is_updated_while_a_usable_lane_has_no_estimate() {
    let mut scheduler = scheduler(3, &[CAST]);
    (0..2).for_each(|lane| sample(&mut scheduler, lane, 10, MILLISECOND));
    assert_eq!(tokens_after_update(&mut scheduler, MILLISECOND), [0, 0, 0]);
    scheduler.exclude(2);
    assert_eq!(
        tokens_after_update(&mut scheduler, 2 * MILLISECOND),
        [50, 50, 0]
    );
    scheduler.admit(2);
    assert!(lanes_of_small_messages(&mut scheduler, 200).contains(&2));
}

#[test]
fn the_reset_timer_restarts_the_mean() {
    let mut scheduler = scheduler(1, &[CAST, ("NCCL_IB_QP_SCHED_RESET_INTERVAL", "5")]);
    let rtts = [(10, 1), (30, 2), (80, 6)].map(|(micros, millis)| {
        sample(&mut scheduler, 0, micros, millis * MILLISECOND);
        scheduler.rtt(0) / MICROSECOND
    });
    assert_eq!(rtts, [10, 20, 80]);
}

#[test]
fn a_weight_favours_the_newest_sample() {
    let mut scheduler = scheduler(1, &[CAST, ("RCCL_IB_QP_SCHED_WEIGHT", "0.75")]);
    [10, 50]
        .into_iter()
        .for_each(|micros| sample(&mut scheduler, 0, micros, MILLISECOND));
    assert_eq!(scheduler.rtt(0), 40 * MICROSECOND);
}

#[test]
fn a_piece_that_beats_the_nominal_speed_gives_the_smallest_sample() {
    let mut scheduler = scheduler(1, &[CAST]);
    scheduler.on_queued(0, 1 << 30, 0);
    scheduler.on_delivered(0, 1 << 30, true, Some(0), 10);
    assert_eq!(scheduler.rtt(0), MICROSECOND);
}

#[test]
fn a_group_is_judged_by_its_first_size_times_its_count_and_costs_one_token() {
    let mut scheduler = scheduler(2, &[CAST, SPLIT]);
    scheduler.cast().unwrap().set_tokens(&[75, 25]).unwrap();
    let split = pieces(&mut scheduler, 16_384, 8, 1);
    assert_eq!(
        split,
        [
            Cut {
                lane: 0,
                length: 12_288
            },
            Cut {
                lane: 1,
                length: 4096
            }
        ]
    );
    let mut route = Route::Undecided;
    for size in [16_383, 1 << 20] {
        assert_eq!(place(&mut scheduler, &mut route, size, 8, 1), Some(0));
    }
    assert_eq!(scheduler.cast().unwrap().state().active_tokens, [74, 25]);
}

#[test]
fn unscheduled_messages_rotate_over_the_usable_lanes() {
    for policy in [CAST, ("NCCL_BRAID_POLICY", "even")] {
        let mut scheduler = scheduler(4, &[policy]);
        scheduler.exclude(1);
        assert_eq!(lanes_of_small_messages(&mut scheduler, 4), [0, 2, 3, 0]);
    }
}

/// Sends one message on idle lanes, and returns its pieces. `took` gives each piece's time.
fn exchange(
    scheduler: &mut Scheduler,
    size: u32,
    now: &mut Nanos,
    took: impl Fn(&Cut) -> Nanos,
) -> Vec<Cut> {
    let (mut pieces, start) = (pieces(scheduler, size, 1, *now), *now);
    pieces.sort_by_key(&took);
    for piece in &pieces {
        scheduler.on_queued(piece.lane, piece.length, start);
    }
    for piece in &pieces {
        *now = start + took(piece);
        // As on TCP, where a small message is copied and so is no sample.
        let prompt = size > 16 << 10;
        scheduler.on_delivered(piece.lane, piece.length, prompt, None, *now);
    }
    pieces
}

#[rstest]
#[case::large_piece(256 << 10)]
#[case::small_piece(64)]
fn a_lane_whose_piece_sat_out_a_fault_gets_its_share_back(#[case] stuck: u32) {
    let (mut scheduler, mut now) = (scheduler(4, &[]), SECOND);
    let at_40_megabytes = |piece: &Cut| 25 * u64::from(piece.length);
    exchange(&mut scheduler, 256 << 10, &mut now, at_40_megabytes);
    scheduler.on_queued(0, stuck, now);
    now += 5 * SECOND;
    scheduler.on_delivered(0, stuck, true, None, now);

    let (mut bytes, back) = ([0; 4], now + 3 * SECOND);
    while now < back + SECOND {
        for size in [64, 64, 7000, 256 << 10] {
            for piece in exchange(&mut scheduler, size, &mut now, at_40_megabytes) {
                bytes[piece.lane] += u32::from(now > back) * piece.length;
            }
        }
    }
    assert!(5 * bytes[0] > bytes.iter().sum(), "{bytes:?}");
}

#[test]
fn a_message_is_cut_only_while_that_gets_it_there_sooner() {
    const SIZE: u32 = 512 << 10;
    let (mut scheduler, mut now) = (scheduler(4, &[]), SECOND);
    for one_port in [true, false, true] {
        let took = |piece: &Cut| u64::from(if one_port { SIZE } else { piece.length }) / 50;
        let is_cut = |_: &u32| exchange(&mut scheduler, SIZE, &mut now, took).len() > 1;
        let cut = (0..8000)
            .filter(is_cut)
            .filter(|&message| message >= 6000)
            .count();
        assert!(
            if one_port { cut < 40 } else { cut > 1960 },
            "{one_port}: {cut}"
        );
    }
}

fn policies() -> impl Strategy<Value = Vec<(&'static str, &'static str)>> {
    prop::sample::select(vec![
        vec![],
        vec![CAST],
        vec![CAST, SPLIT],
        vec![CAST, SPLIT, ("NCCL_IB_QP_SCHED_SPLIT_DATA_MIN", "1")],
        vec![CAST, ("NCCL_IB_QP_SCHED_ENABLE", "0")],
        vec![("NCCL_BRAID_POLICY", "even")],
        vec![("NCCL_BRAID_POLICY", "even"), SPLIT],
    ])
}

fn sizes() -> impl Strategy<Value = u32> {
    prop_oneof![
        0..1024u32,
        0..1u32 << 24,
        i32::MAX as u32 - 300..=i32::MAX as u32
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn pieces_cover_a_message_exactly_on_aligned_cuts(
        policy in policies(),
        lanes in prop::collection::vec((prop::bool::weighted(0.9), 1..1_000_000u64), 1..=128),
        messages in prop::collection::vec((sizes(), 1..=8usize), 1..12),
    ) {
        let mut scheduler = scheduler(lanes.len(), &policy);
        (1..lanes.len()).filter(|&lane| !lanes[lane].0).for_each(|lane| scheduler.exclude(lane));
        let mut now = MILLISECOND;
        for (size, group) in messages {
            let pieces = pieces(&mut scheduler, size, group, now);
            let used: LaneSet = pieces.iter().map(|piece| piece.lane).collect();
            prop_assert_eq!(used.shared_with(scheduler.usable()).len(), pieces.len());
            let mut offset = 0;
            for Cut { lane, length } in pieces {
                prop_assert!(offset % CUT_ALIGNMENT == 0 && (length > 0 || size == 0));
                offset += length;
                scheduler.on_queued(lane, length, now);
                scheduler.on_delivered(lane, length, true, Some(now), now + lanes[lane].1 * MICROSECOND);
            }
            prop_assert_eq!(offset, size);
            now += 2000 * MILLISECOND;
        }
    }
}
