//! From the rounds' figures to a row's.

use crate::rows::Row;
use crate::summary::{Shortfall, Summary};

/// One side's figures, in the order of the rounds.
pub struct Samples {
    figures: Vec<f64>,
    summary: Summary,
    /// Why a round gave no figure. It stands for them all.
    pub shortfall: Option<Shortfall>,
}

impl Samples {
    pub fn new(summary: Summary) -> Self {
        Self {
            figures: Vec::new(),
            summary,
            shortfall: None,
        }
    }

    pub fn push(&mut self, figure: f64) {
        self.figures.push(figure);
    }

    /// Not a number if there is none.
    pub fn median(&self) -> f64 {
        let by_median = Self {
            figures: self.figures.clone(),
            summary: Summary::Median,
            ..*self
        };
        by_median.estimate().value
    }

    fn estimate(&self) -> Estimate {
        if self.shortfall.is_some() || self.figures.is_empty() {
            return Estimate {
                shortfall: self.shortfall,
                ..Estimate::NONE
            };
        }
        let mut sorted = self.figures.clone();
        sorted.sort_by(f64::total_cmp);
        let quantile = |fraction: f64| {
            let position = fraction * (sorted.len() - 1) as f64;
            let [below, above] = [position.floor(), position.ceil()].map(|at| sorted[at as usize]);
            below + (above - below) * position.fract()
        };
        let has_spread = self.summary == Summary::Median && sorted.len() > 1;
        Estimate {
            value: match self.summary {
                Summary::Median => quantile(0.5),
                Summary::Mean => sorted.iter().sum::<f64>() / sorted.len() as f64,
                Summary::Largest => quantile(1.0),
                Summary::Smallest => quantile(0.0),
            },
            quartiles: has_spread.then(|| [0.25, 0.75].map(quantile)),
            shortfall: None,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Estimate {
    /// Not a number if there is none, and so within no bound.
    pub value: f64,
    pub quartiles: Option<[f64; 2]>,
    pub shortfall: Option<Shortfall>,
}

impl Estimate {
    const NONE: Self = Self {
        value: f64::NAN,
        quartiles: None,
        shortfall: None,
    };

    /// The quartiles are averaged too, as if all parts were low or high together.
    fn geometric_mean(parts: &[Self]) -> Self {
        let mean = |of: &dyn Fn(&Self) -> Option<f64>| {
            let logarithms = parts.iter().map(|part| Some(of(part)?.ln()));
            Some((logarithms.sum::<Option<f64>>()? / parts.len() as f64).exp())
        };
        let [low, high] = [0, 1].map(|which| mean(&|part| Some(part.quartiles?[which])));
        Self {
            value: mean(&|part| Some(part.value)).unwrap_or(f64::NAN),
            quartiles: low.zip(high).map(Into::into),
            shortfall: None,
        }
    }
}

#[derive(Clone)]
pub struct Outcome {
    pub peer: Estimate,
    pub braid: Estimate,
    /// braid's figure over the peer's.
    pub ratio: Estimate,
    pub note: String,
}

impl Outcome {
    /// A machine's speed drifts, so a ratio is taken within each round where that makes sense.
    pub fn new([peer, braid]: &[Samples; 2]) -> Self {
        let pairs = std::iter::zip(&braid.figures, &peer.figures);
        let ratios = Samples {
            figures: pairs.map(|(braid, peer)| braid / peer).collect(),
            ..Samples::new(Summary::Median)
        };
        let is_paired = braid.summary == Summary::Median;
        let (peer, braid) = (peer.estimate(), braid.estimate());
        let value = braid.value / peer.value;
        Self {
            peer,
            braid,
            ratio: match is_paired && value.is_finite() {
                true => ratios.estimate(),
                false => Estimate {
                    value,
                    ..Estimate::NONE
                },
            },
            note: String::new(),
        }
    }

    pub fn geometric_mean(parts: &[Self]) -> Self {
        let mean = |of: fn(&Self) -> Estimate| {
            Estimate::geometric_mean(&parts.iter().map(of).collect::<Vec<_>>())
        };
        Self {
            peer: mean(|part| part.peer),
            braid: mean(|part| part.braid),
            ratio: mean(|part| part.ratio),
            note: String::new(),
        }
    }

    /// `None` for a row without a target, or if a side that the target needs was left out.
    pub fn meets(&self, row: &Row) -> Option<bool> {
        let was_left_out = |side: Estimate| side.value.is_nan() && side.shortfall.is_none();
        let target = row.target?;
        let is_open = was_left_out(self.braid) || target.is_ratio() && was_left_out(self.peer);
        (!is_open).then(|| target.is_met(self.braid.value, self.ratio.value))
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::rows::{ROWS, Target};

    fn samples(summary: Summary, figures: &[f64], shortfall: Option<Shortfall>) -> Samples {
        Samples {
            figures: figures.to_vec(),
            summary,
            shortfall,
        }
    }

    pub fn outcome(peer: &[f64], braid: &[f64]) -> Outcome {
        Outcome::new(&[peer, braid].map(|figures| samples(Summary::Median, figures, None)))
    }

    fn meets(outcome: &Outcome, target: Target) -> Option<bool> {
        let target = Some(target);
        outcome.meets(&Row { target, ..ROWS[0] })
    }

    #[test]
    fn a_ratio_is_the_median_of_the_rounds_ratios() {
        let drifting = outcome(&[100.0, 400.0, 200.0], &[200.0, 800.0, 100.0]);
        assert_eq!((drifting.peer.value, drifting.braid.value), (200.0, 200.0));
        assert_eq!(drifting.ratio.value, 2.0);
        assert_eq!(drifting.ratio.quartiles, Some([1.25, 2.0]));
    }

    #[test]
    fn a_mean_of_rows_is_geometric() {
        let parts = [8.0, 0.5].map(|ratio| outcome(&[1.0; 3], &[ratio / 2.0, ratio, ratio]));
        let ratio = Outcome::geometric_mean(&parts).ratio;
        assert!((ratio.value - 2.0).abs() < 1e-9);
        assert!((ratio.quartiles.unwrap()[0] - 1.5).abs() < 1e-9);
    }

    #[test]
    fn a_side_that_was_left_out_decides_nothing() {
        let alone = outcome(&[], &[3.0]);
        assert_eq!(meets(&alone, Target::AtMost(1.0)), None);
        assert_eq!(meets(&alone, Target::Within(2.25)), Some(false));
        assert_eq!(meets(&outcome(&[3.0], &[]), Target::Within(2.25)), None);
    }

    #[test]
    fn a_job_is_judged_by_its_worst_round() {
        let side = || samples(Summary::Smallest, &[99.0, 40.0, 97.0], None);
        let outcome = Outcome::new(&[side(), side()]);
        assert_eq!((outcome.braid.value, side().median()), (40.0, 97.0));
        assert_eq!(meets(&outcome, Target::Reaches(90.0)), Some(false));
    }

    #[test]
    fn a_time_is_the_worst_rounds_and_a_shortfall_misses_any_target() {
        let side = |shortfall| samples(Summary::Largest, &[10.0, 120.0, 20.0], shortfall);
        let within = |bound, shortfall| {
            let outcome = Outcome::new(&[side(Some(Shortfall::Fatal)), side(shortfall)]);
            meets(&outcome, Target::Within(bound))
        };
        assert_eq!(within(120.0, None), Some(true));
        assert_eq!(within(100.0, None), Some(false));
        assert_eq!(within(120.0, Some(Shortfall::Never)), Some(false));
    }
}
