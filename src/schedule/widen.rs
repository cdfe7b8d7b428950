//! How many lanes a connection has a use for.
//!
//! It has the least until it is busy, then the usual number until it has long been idle. One that
//! keeps those full tries twice as many, and again for as long as that gains, as it does where each
//! flow is capped.

use super::meter::{Load, Mark};
use crate::clock::{MILLISECOND, Nanos, SECOND};

/// A connection is busy if, within a second, it has had something queued for this long, and has
/// delivered so many bytes or so many pieces.
const BUSY_TIME: Nanos = 4 * MILLISECOND;
const BUSY_BYTES: u64 = 64 << 10;
const BUSY_PIECES: u64 = 128;

/// Longer than the pauses of a job that is running.
const LONG_IDLE: Nanos = 60 * SECOND;

/// A rate is measured over this much busy time, and this many times what is queued.
const PERIOD: Nanos = 60 * MILLISECOND;
const QUEUES: u64 = 3;

/// Twice the lanes must be this much faster.
const GAIN: f64 = 1.4;

/// They have this many periods to be so: streams start slowly, and the policy has to learn them.
const CHANCES: u32 = 3;

/// How long new lanes may take to come up.
const BUILD_TIME: Nanos = 2 * SECOND;

/// The wait after a trial that gained nothing, and after one that could not be finished.
const AFTER_FAILURE: Nanos = 300 * SECOND;
const AFTER_UPSET: Nanos = 30 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Widths {
    pub least: usize,
    pub usual: usize,
    pub most: usize,
    /// For lanes of any kind. Scouts take those that are free.
    pub places: usize,
}

impl Widths {
    /// So many places are left for scouts beside the usual lanes.
    const SCOUT_PLACES: usize = 4;

    pub fn on_demand(least: usize, usual: usize, most: usize) -> Self {
        Self {
            least,
            usual,
            most: most.max(usual),
            places: most.max(usual + Self::SCOUT_PLACES),
        }
    }

    pub fn fixed(lanes: usize) -> Self {
        Self {
            least: lanes,
            usual: lanes,
            most: lanes,
            places: lanes,
        }
    }
}

/// What a tick has seen of the lanes in use.
#[derive(Clone, Copy)]
pub struct Look {
    /// None is down or resting.
    pub are_up: bool,
    /// Nearly all have bytes in the network, so it may be the limit.
    pub are_full: bool,
    /// All that they have ever delivered.
    pub pieces: u64,
}

#[derive(Clone, Copy)]
enum Stage {
    Pausing {
        until: Nanos,
    },
    /// With the looks that found the lanes full, less those that did not.
    Watching(Mark, i64),
    Building {
        deadline: Nanos,
    },
    /// What was placed on fewer lanes is still being delivered.
    Changing {
        until: u64,
    },
    /// With the periods that have fallen short.
    Measuring(Mark, u32),
}

pub struct Widening {
    /// The first so many lanes are in use.
    pub width: usize,
    /// The width without a trial, and the rate that it gave.
    proven: (usize, f64),
    widths: Widths,
    stage: Stage,
    /// When it was last found busy, unless that is long ago.
    busy_at: Option<Nanos>,
    /// Since when it is being watched for that, with its bytes and pieces then.
    watch: (Nanos, Mark, u64),
}

impl Widening {
    pub fn new(widths: Widths) -> Self {
        Self {
            width: widths.least,
            proven: (widths.least, 0.0),
            widths,
            stage: Stage::Pausing { until: 0 },
            busy_at: None,
            watch: (0, Mark::at(&Load::default()), 0),
        }
    }

    pub fn proven_width(&self) -> usize {
        self.proven.0
    }

    pub fn is_trying(&self) -> bool {
        self.width != self.proven.0
    }

    fn start_at(&mut self, width: usize) {
        (self.width, self.proven) = (width, (width, 0.0));
        self.stage = Stage::Pausing { until: 0 };
    }

    fn follow_demand(&mut self, pieces: u64, load: &Load, now: Nanos) {
        let (since, mark, earlier) = self.watch;
        let bytes = if pieces >= earlier + BUSY_PIECES {
            0
        } else {
            BUSY_BYTES
        };
        let is_busy = mark.rate(load, bytes, BUSY_TIME).is_some();
        if is_busy || now >= since + SECOND {
            self.watch = (now, Mark::at(load), pieces);
        }
        if is_busy && self.busy_at.replace(now).is_none() {
            self.start_at(self.widths.usual);
        } else if self.busy_at.take_if(|at| now >= *at + LONG_IDLE).is_some() {
            self.start_at(self.widths.least);
        }
    }

    /// `permit` is asked before a trial.
    pub fn advance(&mut self, look: Look, load: &Load, now: Nanos, permit: impl FnOnce() -> bool) {
        self.follow_demand(look.pieces, load, now);
        let rate_since = |mark: Mark| mark.rate(load, QUEUES * load.queued_bytes, PERIOD);
        match &mut self.stage {
            _ if self.busy_at.is_none() || self.proven.0 == self.widths.most => {}
            Stage::Pausing { until } if now < *until => {}
            Stage::Pausing { .. } => self.stage = Stage::Watching(Mark::at(load), 0),
            Stage::Watching(since, fullness) if !look.are_up => {
                (*since, *fullness) = (Mark::at(load), 0)
            }
            Stage::Watching(since, fullness) => {
                if load.queued_bytes > 0 {
                    *fullness += if look.are_full { 1 } else { -1 };
                }
                if let Some(rate) = rate_since(*since) {
                    let is_full = *fullness > 2;
                    self.prove(rate, load, now, || is_full && permit());
                }
            }
            Stage::Building { .. } if look.are_up => {
                let until = load.delivered_bytes + load.queued_bytes;
                self.stage = Stage::Changing { until };
            }
            Stage::Building { deadline } if now < *deadline => {}
            Stage::Changing { until } if look.are_up => {
                if load.delivered_bytes >= *until {
                    self.stage = Stage::Measuring(Mark::at(load), 0);
                }
            }
            Stage::Measuring(since, short) if look.are_up => match rate_since(*since) {
                Some(rate) if rate > GAIN * self.proven.1 => self.prove(rate, load, now, permit),
                Some(_) if *short + 1 < CHANCES => (*since, *short) = (Mark::at(load), *short + 1),
                Some(_) => self.give_up(now + AFTER_FAILURE),
                None => {}
            },
            _ => self.give_up(now + AFTER_UPSET),
        }
    }

    /// The present width gives this rate.
    fn prove(&mut self, rate: f64, load: &Load, now: Nanos, goes_on: impl FnOnce() -> bool) {
        self.proven = (self.width, rate);
        self.stage = Stage::Watching(Mark::at(load), 0);
        if self.width < self.widths.most && goes_on() {
            self.width = self.widths.most.min(2 * self.width);
            let deadline = now + BUILD_TIME;
            self.stage = Stage::Building { deadline };
        }
    }

    fn give_up(&mut self, until: Nanos) {
        (self.width, self.stage) = (self.proven.0, Stage::Pausing { until });
    }
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;

    /// The width after each of these: so many seconds, in each of which it sends so many bytes in so
    /// many microseconds.
    fn widths_after<const N: usize>(spells: [(u64, u64, u64); N]) -> [usize; N] {
        let (mut widening, mut load, mut now) = (
            Widening::new(Widths::on_demand(1, 4, 16)),
            Load::default(),
            0,
        );
        let (are_up, are_full, pieces) = (true, false, 0);
        spells.map(|(seconds, bytes, micros)| {
            for _ in 0..seconds {
                load.delivered_bytes += bytes;
                (load.busy, now) = (load.busy + 1000 * micros, now + SECOND);
                widening.advance(
                    Look {
                        are_up,
                        are_full,
                        pieces,
                    },
                    &load,
                    now,
                    || true,
                );
            }
            widening.width
        })
    }

    #[test]
    fn a_connection_is_wide_only_from_when_it_is_busy_until_it_has_long_been_idle() {
        let (brief, small, busy) = ((99, 1 << 20, 100), (99, 4096, 9000), (1, 1 << 20, 9000));
        let spells = [brief, small, busy, (59, 0, 0), (1, 0, 0), busy];
        assert_eq!(widths_after(spells), [1, 1, 4, 4, 1, 4]);
    }

    /// Each width in turn over ten seconds, in which `flows` carry 25 MB/s each and `buildable` come up.
    fn widths(flows: usize, buildable: usize, are_full: bool, permit: bool) -> Vec<usize> {
        let (mut widening, mut load) =
            (Widening::new(Widths::on_demand(1, 4, 16)), Load::default());
        let mut widths = vec![4];
        load.queued_bytes = 4 << 20;
        for step in 0..1000 {
            load.delivered_bytes += 250_000 * widening.width.min(flows) as u64;
            load.busy += 10 * MILLISECOND;
            let are_up = widening.width <= buildable;
            let look = Look {
                are_up,
                are_full,
                pieces: 0,
            };
            widening.advance(look, &load, step * 10 * MILLISECOND, || permit);
            widths.push(widening.width);
        }
        assert!(!widening.is_trying());
        widths.dedup();
        widths
    }

    #[rstest]
    #[case::every_flow_is_capped(widths(99, 16, true, true), &[4, 8, 16])]
    #[case::eight_fill_the_link(widths(8, 16, true, true), &[4, 8, 16, 8])]
    #[case::a_small_gain(widths(5, 16, true, true), &[4, 8, 4])]
    #[case::the_new_lanes_fail(widths(99, 7, true, true), &[4, 8, 4])]
    #[case::a_processor_is_the_limit(widths(99, 16, false, true), &[4])]
    #[case::the_budget_is_spent(widths(99, 16, true, false), &[4])]
    fn lanes_are_kept_only_if_they_gain(#[case] seen: Vec<usize>, #[case] expected: &[usize]) {
        assert_eq!(seen, expected);
    }
}
