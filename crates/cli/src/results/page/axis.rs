//! The range of an axis, and the values that it labels.

use std::ops::Range;

use plotters::coord::combinators::{IntoLogRange, LogCoord};
use plotters::coord::ranged1d::{KeyPointHint, NoDefaultFormatting, Ranged, ValueFormatter};
use plotters::coord::types::RangedCoordf64;

use crate::units::{format_number, format_size};

const MAX_TICKS: usize = 7;
/// The shortest linear axis, since a flat line at 0 needs a scale too.
const LEAST_SPAN: f64 = 1e-6;

pub struct Axis {
    pub title: &'static str,
    logarithmic: bool,
    ends: Range<f64>,
    ticks: Vec<(f64, String)>,
}

impl Axis {
    /// From 0 to a round number at or above `max`.
    pub fn linear(title: &'static str, max: f64) -> Self {
        let mut axis = Self::exact(title, max);
        if let [_, (step, _), ..] = axis.ticks[..] {
            let steps = (axis.ends.end / step - 1e-9).ceil();
            axis.ends.end = steps * step;
            axis.ticks = labelled((0..=steps as u32).map(|nth| f64::from(nth) * step));
        }
        axis
    }

    /// From 0 to just `max`.
    pub fn exact(title: &'static str, max: f64) -> Self {
        let ends = 0.0..max.max(LEAST_SPAN);
        Self {
            title,
            logarithmic: false,
            ticks: labelled(RangedCoordf64::from(ends.clone()).key_points(MAX_TICKS)),
            ends,
        }
    }

    /// Between round numbers that hold all `values`.
    pub fn logarithmic(title: &'static str, values: &[f64]) -> Self {
        let [min, max] = extremes(values.iter().map(|value| value.max(1e-3)));
        let leads: &[f64] = if max / min > 300.0 {
            &[1.0]
        } else {
            &[1.0, 2.0, 5.0]
        };
        let round =
            (-3..=16).flat_map(|power| leads.iter().map(move |lead| lead * 10f64.powi(power)));
        let round: Vec<_> = round.collect();
        let first = round
            .partition_point(|&value| value <= min)
            .saturating_sub(1);
        let last = round.partition_point(|&value| value < max).max(first + 1);
        Self {
            title,
            logarithmic: true,
            ends: round[first]..round[last],
            ticks: labelled(round[first..=last].iter().copied()),
        }
    }

    pub fn sizes(sizes: impl Iterator<Item = usize>) -> Self {
        let [min, max] = extremes(sizes.map(|size| size as f64));
        let [low, high] = [min, max].map(|size| size.max(1.0));
        let powers = low.log2().ceil() as u32..=high.log2() as u32;
        let mut ticks: Vec<_> = powers.map(|power| 1 << power).collect();
        if ticks.len() < 2 {
            ticks = vec![min as usize, max as usize];
            ticks.dedup();
        }
        let spaced = ticks.iter().step_by(ticks.len().div_ceil(MAX_TICKS));
        Self {
            title: "message size",
            logarithmic: true,
            ends: if low < high {
                low..high
            } else {
                low / 2.0..high * 2.0
            },
            ticks: spaced
                .map(|&size| (size.max(1) as f64, format_size(size)))
                .collect(),
        }
    }

    /// For `cells` cells of unit length, each of which stands for `block` ranks.
    pub fn ranks(title: &'static str, cells: usize, block: usize) -> Self {
        let labelled = (0..cells).step_by(cells.div_ceil(16));
        Self {
            title,
            logarithmic: false,
            ends: 0.0..cells as f64,
            ticks: labelled
                .map(|nth| (nth as f64 + 0.5, (nth * block).to_string()))
                .collect(),
        }
    }

    pub fn reversed(self) -> Self {
        let ends = self.ends.end..self.ends.start;
        Self { ends, ..self }
    }
}

impl Ranged for &Axis {
    type FormatOption = NoDefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, limit: (i32, i32)) -> i32 {
        let Range { start, end } = self.ends;
        let value = value.clamp(start.min(end), start.max(end));
        match self.logarithmic {
            true => LogCoord::from(self.range().log_scale()).map(&value, limit),
            false => RangedCoordf64::from(self.range()).map(&value, limit),
        }
    }

    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        let is_wanted = !hint.weight().allow_light_points();
        let ticks = self.ticks.iter().filter(|_| is_wanted);
        ticks.map(|(value, _)| *value).collect()
    }

    fn range(&self) -> Range<f64> {
        self.ends.clone()
    }
}

impl ValueFormatter<f64> for &Axis {
    fn format_ext(&self, tick: &f64) -> String {
        let found = self.ticks.iter().find(|(value, _)| value == tick);
        found.map_or_else(String::new, |(_, label)| label.clone())
    }
}

fn labelled(ticks: impl IntoIterator<Item = f64>) -> Vec<(f64, String)> {
    ticks.into_iter().map(|tick| (tick, plain(tick))).collect()
}

fn extremes(values: impl Iterator<Item = f64>) -> [f64; 2] {
    let widen = |[min, max]: [f64; 2], [value, _]: [f64; 2]| [min.min(value), max.max(value)];
    values
        .map(|value| [value; 2])
        .reduce(widen)
        .unwrap_or([1.0; 2])
}

/// A round number, without trailing zeros.
fn plain(value: f64) -> String {
    match value {
        100.0.. => format_number(value),
        _ => format!("{value:.7}")
            .trim_end_matches('0')
            .trim_end_matches('.')
            .into(),
    }
}
