//! Axes, and the frame around a plot.

use maud::{Markup, html};

use crate::units::{format_number, format_size};

/// The classes `c0` onwards in the style sheet.
pub const COLOURS: usize = 16;
pub const WIDTH: f64 = 540.0;
pub const HEIGHT: f64 = 290.0;
pub const LEFT: f64 = 62.0;
pub const RIGHT: f64 = WIDTH - 22.0;
pub const TOP: f64 = 22.0;
pub const BOTTOM: f64 = HEIGHT - 42.0;

pub struct Axis {
    title: &'static str,
    logarithmic: bool,
    ends: [f64; 2],
    ticks: Vec<(f64, String)>,
}

impl Axis {
    /// From 0 to a round number at or above `max`.
    pub fn linear(title: &'static str, max: f64) -> Self {
        let step = round_step(max);
        Self::up_to(title, step * (max / step).ceil().max(1.0), step)
    }

    /// From 0 to just `max`.
    pub fn exact(title: &'static str, max: f64) -> Self {
        Self::up_to(title, max.max(f64::MIN_POSITIVE), round_step(max))
    }

    fn up_to(title: &'static str, max: f64, step: f64) -> Self {
        let ticks = (0..=(max / step + 1e-9) as u32).map(|nth| f64::from(nth) * step);
        Self {
            title,
            logarithmic: false,
            ends: [0.0, max],
            ticks: ticks.map(|value| (value, plain(value))).collect(),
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
        let ticks = round[first..=last]
            .iter()
            .map(|&value| (value, plain(value)));
        Self {
            title,
            logarithmic: true,
            ends: [round[first], round[last]],
            ticks: ticks.collect(),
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
        let spaced = ticks.iter().step_by(ticks.len().div_ceil(7));
        Self {
            title: "message size",
            logarithmic: true,
            ends: if low < high {
                [low, high]
            } else {
                [low / 2.0, high * 2.0]
            },
            ticks: spaced
                .map(|&size| (size.max(1) as f64, format_size(size)))
                .collect(),
        }
    }

    fn fraction(&self, value: f64) -> f64 {
        let [low, high] = self.ends;
        let value = value.clamp(low, high);
        match self.logarithmic {
            true => (value / low).ln() / (high / low).ln(),
            false => (value - low) / (high - low),
        }
    }
}

fn extremes(values: impl Iterator<Item = f64>) -> [f64; 2] {
    let widen = |[min, max]: [f64; 2], [value, _]: [f64; 2]| [min.min(value), max.max(value)];
    values
        .map(|value| [value; 2])
        .reduce(widen)
        .unwrap_or([1.0; 2])
}

/// 1, 2 or 5 times a power of ten, which cuts `max` into at most six parts.
fn round_step(max: f64) -> f64 {
    let least = max.max(1e-6) / 6.0;
    let power = 10f64.powf(least.log10().floor());
    let mut steps = [1.0, 2.0, 5.0].into_iter().map(|lead| lead * power);
    steps.find(|&step| step >= least).unwrap_or(10.0 * power)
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

/// To a tenth of a pixel, which keeps the page small.
pub fn pixel(position: f64) -> f64 {
    (position * 10.0).round() / 10.0
}

/// The class that gives the nth series or lane its colour.
pub fn colour(nth: usize) -> String {
    format!("c{}", nth % COLOURS)
}

pub struct Chart {
    pub x: Axis,
    pub y: Axis,
}

impl Chart {
    pub fn x(&self, value: f64) -> f64 {
        pixel(LEFT + (RIGHT - LEFT) * self.x.fraction(value))
    }

    pub fn y(&self, value: f64) -> f64 {
        pixel(BOTTOM - (BOTTOM - TOP) * self.y.fraction(value))
    }

    pub fn points(&self, values: impl Iterator<Item = (f64, f64)>) -> String {
        let points = values.map(|(x, y)| format!("{},{}", self.x(x), self.y(y)));
        points.collect::<Vec<_>>().join(" ")
    }

    pub fn frame(&self, name: &str, plot: Markup) -> Markup {
        let (middle, centre) = ((TOP + BOTTOM) / 2.0, (LEFT + RIGHT) / 2.0);
        html! {
            svg viewBox={"0 0 " (WIDTH) " " (HEIGHT)} role="img" aria-label=(name) {
                @for (value, label) in &self.y.ticks {
                    @let y = self.y(*value);
                    line.grid x1=(LEFT) x2=(RIGHT) y1=(y) y2=(y) {}
                    text.y-tick x=(LEFT - 7.0) y=(y) { (label) }
                }
                @for (value, label) in &self.x.ticks {
                    @let x = self.x(*value);
                    line.axis x1=(x) x2=(x) y1=(BOTTOM) y2=(BOTTOM + 4.0) {}
                    text.x-tick x=(x) y=(BOTTOM + 17.0) { (label) }
                }
                line.axis x1=(LEFT) x2=(RIGHT) y1=(BOTTOM) y2=(BOTTOM) {}
                text.axis-title x=(centre) y=(HEIGHT - 6.0) { (self.x.title) }
                text.axis-title transform={"translate(11 " (middle) ") rotate(-90)"} { (self.y.title) }
                (plot)
            }
        }
    }
}

/// A titled plot with its legend.
pub fn card(kind: &str, title: &str, detail: &str, plot: Markup, legend: Markup) -> Markup {
    html! {
        figure class={"card " (kind)} {
            figcaption { h3 { (title) } p { (detail) } }
            (plot)
            ul.legend { (legend) }
        }
    }
}

pub fn key(class: &str, label: &str) -> Markup {
    html! { li { span class={"swatch " (class)} {} (label) } }
}
