//! Finds out whether more lanes would carry more, as they do where each flow is capped.
//!
//! A connection that keeps its lanes full tries twice as many, and again for as long as that gains.
//! Lanes that gained nothing stay built, but are given nothing.

use super::meter::{Load, Mark};
use crate::clock::{MILLISECOND, Nanos, SECOND};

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

/// What a tick has seen of the lanes in use.
#[derive(Clone, Copy)]
pub struct Look {
    /// None is down or resting.
    pub are_up: bool,
    /// Nearly all have bytes in the network, so it may be the limit.
    pub are_full: bool,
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
    most: usize,
    stage: Stage,
}

impl Widening {
    pub fn new(width: usize, most: usize) -> Self {
        Self {
            width,
            proven: (width, 0.0),
            most,
            stage: Stage::Pausing { until: 0 },
        }
    }

    pub fn proven_width(&self) -> usize {
        self.proven.0
    }

    pub fn is_trying(&self) -> bool {
        self.width != self.proven.0
    }

    /// `permit` is asked before a trial.
    pub fn advance(&mut self, look: Look, load: &Load, now: Nanos, permit: impl FnOnce() -> bool) {
        let rate_since = |mark: Mark| mark.rate(load, QUEUES * load.queued_bytes, PERIOD);
        match &mut self.stage {
            _ if self.proven.0 == self.most => {}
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
        if self.width < self.most && goes_on() {
            self.width = self.most.min(2 * self.width);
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

    /// Each width in turn over ten seconds, in which `flows` carry 25 MB/s each and `buildable` come up.
    fn widths(flows: usize, buildable: usize, are_full: bool, permit: bool) -> Vec<usize> {
        let (mut widening, mut load) = (Widening::new(4, 16), Load::default());
        let mut widths = vec![4];
        load.queued_bytes = 4 << 20;
        for step in 0..1000 {
            load.delivered_bytes += 250_000 * widening.width.min(flows) as u64;
            load.busy += 10 * MILLISECOND;
            let are_up = widening.width <= buildable;
            let look = Look { are_up, are_full };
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
