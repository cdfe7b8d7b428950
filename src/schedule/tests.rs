use std::cmp::Reverse;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rstest::rstest;

use super::*;
use crate::clock::{MICROSECOND, MILLISECOND, SECOND};
use crate::limits::{MAX_LANES, MAX_PIECES};

const CAST: (&str, &str) = ("NCCL_BRAID_POLICY", "cast");
const SPLIT: (&str, &str) = ("NCCL_IB_SPLIT_DATA_ON_QPS", "1");

fn scheduler(lanes: usize, settings: &[(&str, &str)]) -> Scheduler {
    let mut scheduler = Scheduler::new(
        &Settings::with(settings).0,
        &LaneFacts::of_queue_pairs(vec![100_000; lanes], false),
    );
    (0..lanes).for_each(|lane| scheduler.admit(lane));
    scheduler
}

fn place(
    scheduler: &mut Scheduler,
    route: &mut Route,
    rest: Rest,
    group: usize,
    now: Nanos,
) -> Vec<Cut> {
    let length = rest.size;
    if let Some((lane, _)) = scheduler.place_whole(length, None, rest.left < length) {
        return vec![Cut { lane, length }];
    }
    scheduler.place(rest, (route, group), now);
    scheduler.cuts().to_vec()
}

fn all_of(size: u32) -> Rest {
    Rest {
        size,
        left: size,
        is_idle: true,
    }
}

fn pieces(scheduler: &mut Scheduler, size: u32, group: usize, now: Nanos) -> Vec<Cut> {
    place(scheduler, &mut Route::Undecided, all_of(size), group, now)
}

fn lanes_of_small_messages(scheduler: &mut Scheduler, count: usize) -> Vec<usize> {
    (0..count)
        .map(|_| pieces(scheduler, 64, 1, 1)[0].lane)
        .collect()
}

fn sample(scheduler: &mut Scheduler, lane: usize, micros: u64, now: Nanos) {
    scheduler.on_queued(lane, 0, 0);
    scheduler.on_delivered(
        lane,
        0,
        Evidence::Prompt,
        (Timing::RoundTrip, now - micros * MICROSECOND),
        now,
    );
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
    scheduler.on_delivered(0, 1 << 30, Evidence::Prompt, (Timing::RoundTrip, 0), 10);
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
        let whole = Cut {
            lane: 0,
            length: size,
        };
        assert_eq!(
            place(&mut scheduler, &mut route, all_of(size), 8, 1),
            [whole]
        );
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

/// Sends one message on idle lanes that take so long for a byte, and returns its pieces.
fn exchange(
    scheduler: &mut Scheduler,
    size: u32,
    now: &mut Nanos,
    nanos_per_byte: impl Fn(usize) -> f64,
) -> Vec<Cut> {
    let (mut rest, mut all) = (all_of(size), Vec::new());
    let (mut due, mut free) = (Vec::new(), [*now; MAX_LANES]);
    loop {
        if rest.left > 0 || all.is_empty() {
            for piece in place(scheduler, &mut Route::Undecided, rest, 1, *now) {
                scheduler.on_queued(piece.lane, piece.length, *now);
                let took = f64::from(piece.length) * nanos_per_byte(piece.lane);
                free[piece.lane] = free[piece.lane].max(*now) + 1 + took as Nanos;
                due.push(Reverse((free[piece.lane], piece.lane, piece.length, *now)));
                rest.left -= piece.length;
                all.push(piece);
                rest.is_idle = false;
            }
        }
        due.sort_unstable();
        let Some(Reverse((time, lane, length, queued_at))) = due.pop() else {
            return all;
        };
        *now = time;
        // As on TCP, where a small message is copied and so is no sample.
        let evidence = if size > 16 << 10 {
            Evidence::Prompt
        } else {
            Evidence::None
        };
        scheduler.on_delivered(lane, length, evidence, (Timing::Metered, queued_at), time);
    }
}

#[rstest]
#[case::large_piece(256 << 10)]
#[case::small_piece(64)]
fn a_lane_whose_piece_sat_out_a_fault_gets_its_share_back(#[case] stuck: u32) {
    let (mut scheduler, mut now) = (scheduler(4, &[]), SECOND);
    let at_40_megabytes = |_| 25.0;
    exchange(&mut scheduler, 256 << 10, &mut now, at_40_megabytes);
    scheduler.on_queued(0, stuck, now);
    now += 5 * SECOND;
    scheduler.on_delivered(
        0,
        stuck,
        Evidence::Prompt,
        (Timing::Metered, now - 5 * SECOND),
        now,
    );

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

/// Per cent of the lanes' sum that lone messages get.
fn lone_share(
    scheduler: &mut Scheduler,
    now: &mut Nanos,
    nanos_per_byte: [f64; 4],
    messages: u32,
) -> f64 {
    const SIZE: u32 = 512 << 10;
    let start = *now;
    (0..messages).for_each(|_| drop(exchange(scheduler, SIZE, now, |lane| nanos_per_byte[lane])));
    let sum: f64 = nanos_per_byte.iter().map(|each| 1.0 / each).sum();
    100.0 * f64::from(SIZE * messages) / (*now - start) as f64 / sum
}

#[rstest]
fn a_lane_that_was_too_slow_to_use_is_found_again(#[values(0.08, 30.0)] each: f64) {
    let (mut scheduler, mut now) = (scheduler(4, &[]), SECOND);
    for (slowness, settling) in [(1.0, 5), (1000.0, 200), (1.0, 5000)] {
        let lanes = [each, each, each, slowness * each];
        lone_share(&mut scheduler, &mut now, lanes, settling);
        let share = lone_share(&mut scheduler, &mut now, lanes, 2000);
        assert!(
            share > 95.0,
            "{share}% with a lane {slowness} times as slow"
        );
    }
}

#[test]
fn a_huge_message_goes_in_pieces_that_are_short_and_can_be_counted() {
    for (each, longest) in [(0.08, 500 * MICROSECOND), (400.0, 30 * MILLISECOND)] {
        let (mut scheduler, mut now) = (scheduler(4, &[]), SECOND);
        let pieces = exchange(&mut scheduler, i32::MAX as u32, &mut now, |_| each);
        assert!(pieces.len() <= MAX_PIECES as usize);
        let time = |piece: &Cut| (f64::from(piece.length) * each) as Nanos;
        assert!(pieces.iter().map(time).all(|time| time <= 2 * longest));
    }
}

#[test]
fn a_host_that_seldom_comes_back_is_not_given_small_pieces() {
    for (pace, expected) in [(0, 16..=32), (10 * MILLISECOND, 1..=1)] {
        let (mut scheduler, mut now) = (scheduler(4, &[]), SECOND);
        scheduler.on_tick(now, pace);
        let mut send = || exchange(&mut scheduler, 128 << 10, &mut now, |_| 100.0).len();
        let pieces = (0..20).map(|_| send()).last().unwrap();
        assert!(expected.contains(&pieces), "{pieces} pieces");
    }
}

#[test]
fn a_message_starts_even_behind_copies_that_fill_its_lane() {
    let mut scheduler = scheduler(1, &[]);
    scheduler.on_queued(0, 24 << 10, SECOND);
    assert_eq!(pieces(&mut scheduler, 1 << 20, 1, SECOND).len(), 1);
}

#[test]
fn a_piece_that_is_found_with_a_copy_is_no_sample() {
    let (mut scheduler, mut now) = (scheduler(1, &[]), SECOND);
    exchange(&mut scheduler, 1 << 20, &mut now, |_| 1.0);
    let before = scheduler.longest_time(0, 1 << 20);
    for now in (1..100).map(|round| now + round * MILLISECOND) {
        for _ in 0..2 {
            scheduler.on_queued(0, 8192, now);
        }
        for evidence in [Evidence::None, Evidence::Prompt] {
            scheduler.on_delivered(0, 8192, evidence, (Timing::Metered, now), now + 16_384);
        }
    }
    assert_eq!(scheduler.longest_time(0, 1 << 20), before);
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
            // `adaptive` takes a step for each piece, so only the end of a huge message is placed.
            let skipped = if policy.is_empty() { size.saturating_sub(1 << 20) / CUT_ALIGNMENT } else { 0 };
            let mut rest = Rest { left: size - skipped * CUT_ALIGNMENT, ..all_of(size) };
            loop {
                let pieces = place(&mut scheduler, &mut Route::Undecided, rest, group, now);
                prop_assert!(!pieces.is_empty());
                for Cut { lane, length } in pieces {
                    prop_assert!(scheduler.usable().contains(lane) && length <= rest.left);
                    prop_assert!((size - rest.left).is_multiple_of(CUT_ALIGNMENT));
                    prop_assert!(length > 0 || size == 0);
                    prop_assert!(length == size || scheduler.would_cut(size) || group > 1);
                    rest.left -= length;
                    let done = now + lanes[lane].1 * MICROSECOND;
                    scheduler.on_queued(lane, length, now);
                    scheduler.on_delivered(lane, length, Evidence::Prompt, (Timing::RoundTrip, now), done);
                }
                if rest.left == 0 {
                    break;
                }
                prop_assert!(policy.is_empty());
            }
            now += 2000 * MILLISECOND;
        }
    }
}
