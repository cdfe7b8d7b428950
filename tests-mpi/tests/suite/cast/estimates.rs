//! RTT samples, the timers, and the weight log.
//!
//! A completion that the monitor thread polls gives no sample, so these cases repeat a step until
//! it gives one. Times are held only to bounds that were measured around the same step.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use braid_tests_mpi::{Ground::*, *};
use rstest::rstest;

use super::{Probe, SPLIT_MIN, TIMED, frozen, profile};

/// Repeats `step` on both ranks until the sender's gives `true`.
#[track_caller]
fn repeat_until(rank: &Rank, what: &str, mut step: impl FnMut() -> bool) {
    until(what, || rank.share(SENDER, step()));
}

/// Gives `lane` one sample, lengthened by testing late, and returns its bounds in nanoseconds.
fn sample(rank: &Rank, probe: &Probe, lane: usize, pause_ms: u64) -> RangeInclusive<f64> {
    let on_the_wire = TIMED as f64 * 8000.0 / f64::from(rank.plugin().properties(0).unwrap().speed);
    let pause = Duration::from_millis(pause_ms);
    probe.set_tokens(&[0, 1].map(|index| i32::from(index == lane)));
    let mut elapsed = Duration::ZERO;
    repeat_until(rank, "a sample", || {
        let (before, start) = (probe.estimates(), Instant::now());
        let transfers = probe.start(0, 1, TIMED);
        if probe.link.sends() {
            sleep(pause);
        }
        probe.link.finish_all(transfers);
        elapsed = start.elapsed();
        probe.estimates() != before
    });
    pause.as_nanos() as f64 - on_the_wire..=elapsed.as_nanos() as f64 - on_the_wire
}

#[track_caller]
fn assert_estimate(probe: &Probe, lane: usize, bounds: &RangeInclusive<f64>) {
    let estimate = probe.estimates()[lane] as f64;
    assert!(
        !probe.link.sends() || bounds.contains(&estimate),
        "{estimate} ns is not in {bounds:?}"
    );
}

#[rstest]
fn an_estimate_is_the_plain_or_weighted_mean(
    #[values(Verbs, Tcp)] ground: Ground,
    #[values(0.0, 0.75)] weight: f64,
) {
    let env = frozen(2, 0)
        .set("RCCL_IB_QP_SCHED_WEIGHT", weight)
        .set("RCCL_IB_QP_SCHED_RESET_INTERVAL", 0);
    on_ranks(2, ground, env, |rank| {
        let probe = Probe::new(rank, TIMED);
        let mut bounds = sample(rank, &probe, 0, 40);
        assert_estimate(&probe, 0, &bounds);
        for (count, pause_ms) in (2..).zip([2, 2, 20]) {
            let newest = sample(rank, &probe, 0, pause_ms);
            let share = if weight == 0.0 {
                1.0 / f64::from(count)
            } else {
                weight
            };
            let mix = |old: &f64, new: &f64| (1.0 - share) * old + share * new;
            bounds = mix(bounds.start(), newest.start())..=mix(bounds.end(), newest.end());
            assert_estimate(&probe, 0, &bounds);
        }
        assert_eq!(probe.estimates()[1], 0);
    });
}

#[rstest]
fn the_reset_timer_restarts_the_means_and_keeps_the_estimates(
    #[values(Verbs, Tcp)] ground: Ground,
) {
    on_ranks(
        2,
        ground,
        frozen(2, 0).set("RCCL_IB_QP_SCHED_RESET_INTERVAL", 200),
        |rank| {
            let probe = Probe::new(rank, TIMED);
            sample(rank, &probe, 0, 40);
            let kept = sample(rank, &probe, 1, 40);
            sleep(Duration::from_millis(210));
            assert_estimate(&probe, 0, &sample(rank, &probe, 0, 2));
            assert_estimate(&probe, 1, &kept);
            // The reset was of every lane.
            assert_estimate(&probe, 1, &sample(rank, &probe, 1, 2));
        },
    );
}

#[rstest]
fn an_update_shares_tokens_by_inverse_rtt(#[values(Verbs, Tcp)] ground: Ground) {
    on_ranks(2, ground, profile(2, 0), |rank| {
        // Round trips within 2.5 times of each other get equal tokens, and a busy machine can
        // lengthen the first that much.
        let probe = until_some("two round trips that are not alike", || {
            let probe = Probe::new(rank, TIMED);
            sample(rank, &probe, 0, 2);
            sample(rank, &probe, 1, 15);
            let estimates = probe.estimates();
            rank.share(SENDER, estimates[1] > 3 * estimates[0])
                .then_some(probe)
        });
        probe.inspect(|state| assert_eq!(state.init(), [0, 1], "updated with a lane unsampled"));
        probe.set_tokens(&[100, 1]);
        let estimates = probe.estimates();
        probe.one(TIMED);
        probe.inspect(|state| {
            // With one sample each, the best lane's estimate is also its smallest sample.
            let [first, second] = [0, 1].map(|lane| estimates[lane] as f64);
            let shares = [second, first].map(|other| (100.0 * other / (first + second)).max(1.0));
            for (&tokens, share) in state.init().iter().zip(shares) {
                assert!(
                    (f64::from(tokens) - share).abs() < 0.51,
                    "{:?} from {estimates:?}",
                    state.init()
                );
            }
            assert_eq!(state.init_tot_tokens, state.init().iter().sum::<i32>());
            // Trimmed, and never topped up.
            assert_eq!(state.active(), [state.init()[0].min(99), 1]);
        });
    });
}

/// On loopback and the soft fabric, a large piece often beats the link's nominal speed.
#[rstest]
fn a_sample_is_never_below_a_microsecond(#[values(Verbs, Tcp)] ground: Ground) {
    on_ranks(
        2,
        ground,
        frozen(2, 0).set("RCCL_IB_QP_SCHED_WEIGHT", 1),
        |rank| {
            let probe = Probe::new(rank, MIB);
            probe.set_tokens(&[1, 0]);
            let start = Instant::now();
            for _ in 0..scaled(30, 3) {
                repeat_until(rank, "a sample", || {
                    probe.one(MIB);
                    probe.estimates()[0] != 0
                });
                assert_estimate(&probe, 0, &(1000.0..=start.elapsed().as_nanos() as f64));
            }
        },
    );
}

#[test]
fn a_copied_tcp_send_gives_no_sample() {
    on_ranks(2, Tcp, profile(2, 0), |rank| {
        let probe = Probe::new(rank, TIMED);
        (0..50).for_each(|_| probe.one(16 * KIB));
        assert_eq!(probe.estimates(), [0, 0]);
        repeat_until(rank, "tokens from sends that are not copied", || {
            probe.one(16 * KIB + 1);
            probe.state().is_some_and(|state| state.sched_init)
        });
    });
}

#[rstest]
fn a_delayed_path_loses_tokens_and_regains_them(
    #[values(SoftInfiniBand, SoftRoce)] ground: Ground,
) {
    const LANE: usize = 2;
    on_ranks(
        2,
        ground,
        profile(4, 0).set("RCCL_IB_QP_SCHED_WEIGHT", 0.5),
        |rank| {
            let probe = Probe::new(rank, 64);
            let fabric = rank.fabric();
            rank.barrier();
            let mut lanes = fabric.queue_pairs();
            lanes.retain(|lane| lane.pid == std::process::id());
            let path = lanes[LANE].path.unwrap();
            let set_delay = |path, micros| {
                if probe.link.sends() {
                    fabric.set_delay(path, Duration::from_micros(micros));
                }
            };
            // A floor under every sample, so that scheduling noise does not decide the tokens.
            (0..4).for_each(|path| set_delay(path, 150));
            let holds = |what, condition: fn(&[i32]) -> bool| {
                let mut run = 0;
                repeat_until(rank, what, || {
                    probe.one(64);
                    let met = probe
                        .state()
                        .is_some_and(|state| state.sched_init && condition(state.init()));
                    run = if met { run + 1 } else { 0 };
                    run == 12
                });
            };
            holds("a fair share", |tokens| tokens[LANE] >= 15);
            set_delay(path, 8000);
            holds("the fewest tokens", |tokens| {
                tokens[LANE] <= 3 && tokens.iter().filter(|&&count| count <= 3).count() == 1
            });
            set_delay(path, 150);
            holds("a fair share again", |tokens| tokens[LANE] >= 15);
        },
    );
}

fn log_file() -> PathBuf {
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    format!("/tmp/cast_log_{}_{}", host.trim(), std::process::id()).into()
}

/// The number after `label`, which must have `decimals` places and be followed by `unit`.
#[track_caller]
fn figure(field: &str, label: &str, decimals: usize, unit: &str) -> f64 {
    let text = field
        .strip_prefix(label)
        .and_then(|text| text.strip_suffix(unit))
        .expect(field);
    assert_eq!(
        text.split_once('.').expect(field).1.len(),
        decimals,
        "{field}"
    );
    text.parse().unwrap()
}

#[rstest]
fn the_log_records_weights_and_estimates(#[values(Verbs, Tcp)] ground: Ground) {
    let env = profile(2, 1)
        .set("RCCL_IB_QP_SCHED_LOG_PATH", "/tmp")
        .set("RCCL_IB_QP_SCHED_LOG_INTERVAL", 1);
    on_ranks(2, ground, env, |rank| {
        let size = 2 * SPLIT_MIN;
        let probe = Probe::new(rank, size);
        repeat_until(rank, "weights", || {
            probe.one(size);
            probe.state().is_some_and(|state| state.sched_init)
        });
        (0..10).for_each(|_| probe.one(size));
        // A record is made at a post and written by the monitor thread, so it usually shows the
        // estimates from before that message, and arrives a moment after it.
        let mut log = String::new();
        repeat_until(rank, "a record of the current estimates", || {
            let estimates = probe.estimates();
            probe.one(size);
            sleep(Duration::from_millis(5));
            log = std::fs::read_to_string(log_file()).unwrap();
            let shows = |(line, &estimate): (&str, &u64)| {
                let micros = line
                    .rsplit('=')
                    .next()
                    .and_then(|text| text.strip_suffix("us"));
                micros.is_some_and(|text| {
                    (text.parse::<f64>().unwrap() * 1000.0 - estimate as f64).abs() <= 10.0
                })
            };
            log.lines().rev().zip(estimates.iter().rev()).all(shows) && log.lines().count() > 6
        });
        std::fs::remove_file(log_file()).unwrap();
        if !probe.link.sends() {
            return assert_eq!(log, "");
        }

        let lines: Vec<_> = log.lines().collect();
        assert!(lines.len().is_multiple_of(3), "{log}");
        let [header, lanes @ ..] = lines.last_chunk::<3>().unwrap();
        assert_eq!(
            *header,
            format!("comm {:p}: num qp's 2 ndevs 1", probe.link.raw())
        );
        let device = rank.plugin().properties(0).unwrap().name;
        let mut total = 0.0;
        for (lane, line) in lanes.iter().enumerate() {
            let figures =
                line.strip_prefix(&format!("  qp[{lane:02}]: dev[0]={device} (ibDev 0): "));
            let figures: Vec<_> = figures.expect(line).split(' ').collect();
            let [lowest, current, highest, latency] = figures[..] else {
                panic!("{line}")
            };
            let weights = [("minW=", lowest), ("curW=", current), ("maxW=", highest)];
            let weights = weights.map(|(label, field)| figure(field, label, 4, ""));
            assert!(weights.is_sorted() && weights[2] <= 1.0, "{line}");
            assert!(figure(latency, "lat=", 2, "us") >= 1.0, "{line}");
            total += weights[1];
        }
        assert!((total - 1.0).abs() < 0.001, "{lanes:?}");
    });
}

#[test]
fn a_log_that_cannot_be_opened_draws_a_warning_only() {
    on_ranks(
        2,
        Tcp,
        profile(2, 0).set("RCCL_IB_QP_SCHED_LOG_PATH", "/dev/null/logs"),
        |rank| {
            let probe = Probe::new(rank, TIMED);
            rank.expect_warning(&["/dev/null/logs"]);
            (0..3).for_each(|_| probe.one(TIMED));
        },
    );
}
