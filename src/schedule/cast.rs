//! The `cast` policy: IB-CAST's rule, which weights each lane by the inverse of its RTT.

use super::tokens::Tokens;
use super::{Rotation, Route};
use crate::clock::{MICROSECOND, MILLISECOND, Nanos};
use crate::error::{Result, error};
use crate::lane_set::LaneSet;
use crate::settings::Settings;
use crate::telemetry::LaneWeights;

/// No round trip is shorter. A piece can beat its link's nominal speed, and a sample of zero would
/// stop all later updates.
const SMALLEST_SAMPLE: Nanos = MICROSECOND;

/// The smallest sample counts as at least this share of the best lane's round trip. That of one small
/// message would otherwise make a vast difference in weight out of any difference in time.
const LEAST_FLOOR: f64 = 0.5;

/// Lanes whose round trips are all within this factor get equal tokens. On equal paths they differ
/// that much by their places in the queue alone, and uneven tokens come in runs.
const ALIKE: f64 = 2.5;

/// So do lanes whose samples differ by more than that in mean size, since their times cannot be
/// compared. Sizes below this count as equal.
const LEAST_SIZE: f64 = 4096.0;

const TOKENS_PER_ROUND: f64 = 100.0;

/// The switches of one connection's `cast` scheduler.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CastParameters {
    /// IB-CAST's `schedEnable`: whether lanes are weighted at all.
    pub enabled: bool,
    /// Its `doWrr`: whether tokens choose the lane of a whole message.
    pub round_robin: bool,
    /// Its `splitData`: whether large messages are cut by weight.
    pub split: bool,
    /// Bytes per lane from which a receive's messages are split.
    pub split_min: u32,
}

/// A view into one connection's `cast` scheduler.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CastState {
    /// Each lane's tokens at the start of a round.
    pub initial_tokens: Vec<u32>,
    /// What each lane has left in this round.
    pub active_tokens: Vec<u32>,
    /// The lane at which the next search for a token starts.
    pub cursor: usize,
    /// Whether tokens and weights have been set, by an update or by hand.
    pub initialised: bool,
    /// All zero until the first send, or until they are set.
    pub parameters: CastParameters,
}

impl CastState {
    /// What a half without a `cast` scheduler shows.
    pub(crate) fn idle(lanes: usize) -> Self {
        Self {
            initial_tokens: vec![0; lanes],
            active_tokens: vec![0; lanes],
            ..Self::default()
        }
    }
}

/// Armed by its first check, and again each time that it is due.
#[derive(Clone, Copy)]
struct Timer {
    interval: Nanos,
    /// 0 until it is armed.
    deadline: Nanos,
}

impl Timer {
    fn new(interval: Nanos) -> Self {
        Self {
            interval,
            deadline: 0,
        }
    }

    #[inline]
    fn is_due(&mut self, now: Nanos) -> bool {
        now >= self.deadline
            && std::mem::replace(&mut self.deadline, now.saturating_add(self.interval)) != 0
    }
}

#[derive(Clone, Copy, Default)]
struct Estimate {
    nanos_per_byte: f64,
    sum: f64,
    count: u64,
    mean_size: f64,
    /// The smallest sample and the estimate, once there has been a sample.
    known: Option<(f64, f64)>,
    weight: f64,
    weight_range: Option<(f64, f64)>,
}

impl Estimate {
    fn set_weight(&mut self, weight: f64) {
        let (lowest, highest) = self.weight_range.unwrap_or((weight, weight));
        (self.weight, self.weight_range) =
            (weight, Some((lowest.min(weight), highest.max(weight))));
    }
}

pub struct Cast {
    parameters: CastParameters,
    parameters_shown: bool,
    initialised: bool,
    lanes: Box<[Estimate]>,
    /// The host is shown so many. The rest are standbys'.
    width: usize,
    tokens: Tokens,
    rotation: Rotation,
    newest_share: f64,
    update: Timer,
    reset: Timer,
    log: Option<Timer>,
    log_record_due: bool,
}

impl Cast {
    pub(super) fn new(settings: &Settings, megabits: &[u32]) -> Self {
        let lanes = megabits.iter().map(|&megabits| Estimate {
            nanos_per_byte: 8000.0 / f64::from(megabits.max(1)),
            ..Estimate::default()
        });
        let reset_interval = match settings.cast_reset_millis {
            0 => Nanos::MAX,
            millis => millis.saturating_mul(MILLISECOND),
        };
        Self {
            parameters: CastParameters {
                enabled: settings.cast_enable,
                round_robin: settings.cast_round_robin,
                split: settings.split_data,
                split_min: settings.cast_split_min,
            },
            parameters_shown: false,
            initialised: false,
            lanes: lanes.collect(),
            width: megabits.len(),
            tokens: Tokens::new(megabits.len()),
            rotation: Rotation::default(),
            newest_share: settings.cast_weight,
            update: Timer::new(settings.cast_update_micros * MICROSECOND),
            reset: Timer::new(reset_interval),
            log: settings
                .cast_log_path
                .as_ref()
                .map(|_| Timer::new(settings.cast_log_micros * MICROSECOND)),
            log_record_due: false,
        }
    }

    pub(super) fn set_width(&mut self, width: usize) {
        self.width = width;
    }

    #[inline]
    pub(super) fn splits(&self, size: u32, group: usize) -> bool {
        let CastParameters {
            enabled,
            split,
            split_min,
            ..
        } = self.parameters;
        let lanes = self.width as u64;
        let big = u64::from(size) * group as u64 >= u64::from(split_min) * lanes;
        lanes > 1 && (!enabled || split && big)
    }

    #[inline]
    pub(super) fn route(&mut self, size: u32, group: usize, usable: LaneSet) -> Route {
        self.parameters_shown = true;
        if self.splits(size, group) {
            return match (self.parameters.enabled, self.initialised) {
                (false, _) => Route::Equal {
                    first: self.rotation.next(usable),
                },
                (true, false) => Route::Equal { first: 0 },
                (true, true) => Route::Weighted,
            };
        }
        let by_tokens = self.parameters.round_robin && self.initialised && self.width > 1;
        let picked = if by_tokens {
            self.tokens.pick(usable)
        } else {
            None
        };
        // Rotating gives every lane a sample, without which tokens would never start.
        Route::Lane(picked.map_or_else(|| self.rotation.next(usable), |lane| lane as u8))
    }

    /// Runs the timers if the post is timed, and returns whether it is.
    #[inline]
    pub(super) fn after_post(&mut self, route: Route, usable: LaneSet, now: Nanos) -> bool {
        let split = !matches!(route, Route::Lane(_));
        let timed = self.parameters.enabled && (split || self.parameters.round_robin);
        if timed {
            if self.update.is_due(now) {
                self.update_weights(usable);
            }
            self.log_record_due |= self.log.as_mut().is_some_and(|log| log.is_due(now));
        }
        timed
    }

    #[inline]
    pub(super) fn sample(&mut self, lane: usize, elapsed: Nanos, length: u32, now: Nanos) {
        if self.reset.is_due(now) {
            self.lanes
                .iter_mut()
                .for_each(|lane| (lane.sum, lane.count) = (0.0, 0));
        }
        let lane = &mut self.lanes[lane];
        let on_the_wire = f64::from(length) * lane.nanos_per_byte;
        let sample = (elapsed as i64 as f64 - on_the_wire).max(SMALLEST_SAMPLE as f64);
        lane.sum += sample;
        lane.count += 1;
        lane.mean_size +=
            (f64::from(length).max(LEAST_SIZE) - lane.mean_size) / lane.count as i64 as f64;
        let (smallest, rtt) = lane.known.unwrap_or((sample, sample));
        let rtt = if lane.count == 1 || self.newest_share == 0.0 {
            lane.sum / lane.count as i64 as f64
        } else {
            (1.0 - self.newest_share) * rtt + self.newest_share * sample
        };
        lane.known = Some((if sample < smallest { sample } else { smallest }, rtt));
    }

    fn update_weights(&mut self, usable: LaneSet) {
        let mut best: Option<(f64, f64)> = None;
        for lane in usable.iter() {
            let Some(known) = self.lanes[lane].known else {
                return;
            };
            best = best.filter(|best| best.1 <= known.1).or(Some(known));
        }
        let Some((floor, best_rtt)) = best else {
            return;
        };
        let floor = floor.max(LEAST_FLOOR * best_rtt);
        let rtt = |lane: &Estimate| lane.known.map_or(best_rtt, |(_, rtt)| rtt);
        let inverse = |lane: &Estimate| 1.0 / (rtt(lane) - best_rtt + floor);
        let estimates = || usable.iter().map(|lane| &self.lanes[lane]);
        let smallest_size = estimates()
            .map(|lane| lane.mean_size)
            .fold(f64::MAX, f64::min);
        let are_alike = estimates().all(|lane| rtt(lane) <= ALIKE * best_rtt)
            || estimates().any(|lane| lane.mean_size > ALIKE * smallest_size);
        let total: f64 = usable.iter().map(|lane| inverse(&self.lanes[lane])).sum();
        for lane in usable.iter() {
            let weight = inverse(&self.lanes[lane]) / total;
            self.lanes[lane].set_weight(weight);
            let share = if are_alike {
                1.0 / usable.len() as f64
            } else {
                weight
            };
            // To the nearest, with exact halves down.
            let tokens = (TOKENS_PER_ROUND * share - 0.5).ceil() as u32;
            self.tokens.adjust(lane, tokens.max(1));
        }
        self.initialised = true;
    }

    /// The lane's successor may take another path, so it starts without an estimate. It keeps a
    /// share, or it would never get a sample.
    pub(super) fn forget(&mut self, lane: usize) {
        let fair_weight = 1.0 / self.width as f64;
        let estimate = &mut self.lanes[lane];
        (estimate.sum, estimate.count, estimate.known) = (0.0, 0, None);
        if self.initialised && self.tokens.initial[lane] == 0 {
            estimate.set_weight(fair_weight);
            self.tokens.adjust(lane, 1);
        }
    }

    pub(super) fn weight(&self, lane: usize) -> f64 {
        self.lanes[lane].weight
    }

    pub(super) fn rtt(&self, lane: usize) -> Nanos {
        self.lanes[lane].known.map_or(0, |(_, rtt)| rtt as Nanos)
    }

    pub fn state(&self) -> CastState {
        CastState {
            initial_tokens: self.tokens.initial[..self.width].to_vec(),
            active_tokens: self.tokens.active[..self.width].to_vec(),
            cursor: self.tokens.cursor.min(self.width) % self.width,
            initialised: self.initialised,
            parameters: if self.parameters_shown {
                self.parameters
            } else {
                CastParameters::default()
            },
        }
    }

    /// Returns the total of tokens that a connection with `lanes` lanes can use.
    pub fn check_tokens(tokens: &[u32], lanes: usize) -> Result<u64> {
        let total: u64 = tokens.iter().copied().map(u64::from).sum();
        if tokens.len() != lanes {
            Err(error!(
                InvalidArgument,
                "{} token counts were given for {lanes} lanes",
                tokens.len()
            ))
        } else if !(1..=i32::MAX as u64).contains(&total) {
            Err(error!(
                InvalidArgument,
                "the tokens add up to {total}; expected 1 to {}",
                i32::MAX
            ))
        } else {
            Ok(total)
        }
    }

    /// They hold, and so do the weights that follow from them, until the next update.
    pub fn set_tokens(&mut self, tokens: &[u32]) -> Result<()> {
        let total = Self::check_tokens(tokens, self.width)?;
        self.tokens.set(tokens);
        for (lane, &count) in self.lanes.iter_mut().zip(tokens) {
            lane.set_weight(f64::from(count) / total as f64);
        }
        self.initialised = true;
        Ok(())
    }

    pub fn set_parameters(&mut self, parameters: CastParameters) {
        (self.parameters, self.parameters_shown) = (parameters, true);
    }

    #[inline]
    pub(super) fn has_log_record(&self) -> bool {
        self.log_record_due
    }

    pub fn take_log_record(&mut self) -> Option<Vec<LaneWeights>> {
        let line = |lane: &Estimate| {
            let (lowest, highest) = lane.weight_range.unwrap_or_default();
            let rtt_ns = lane.known.map_or(0.0, |(_, rtt)| rtt);
            LaneWeights {
                lowest,
                current: lane.weight,
                highest,
                rtt_ns,
            }
        };
        let lines = || self.lanes[..self.width].iter().map(line).collect();
        std::mem::take(&mut self.log_record_due).then(lines)
    }
}
