//! The table.

use braid_cli::units::{format_number, format_size};

use crate::disturbed::Shortfall;
use crate::rows::{Ground, Measure, Row, Target};

/// How a side's rounds become one figure.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Summary {
    #[default]
    Median,
    Mean,
    Largest,
}

/// One side's figures, one for each round.
#[derive(Default)]
pub struct Samples {
    figures: Vec<f64>,
    summary: Summary,
    /// Why a round gave no figure. It stands for them all.
    pub shortfall: Option<Shortfall>,
}

impl Samples {
    pub fn new(summary: Summary) -> Self {
        Self {
            summary,
            ..Self::default()
        }
    }

    pub fn push(&mut self, figure: f64) {
        self.figures.push(figure);
        self.figures.sort_by(f64::total_cmp);
    }

    fn quantile(&self, fraction: f64) -> f64 {
        let position = fraction * (self.figures.len() - 1) as f64;
        let (below, above) = (
            self.figures[position.floor() as usize],
            self.figures[position.ceil() as usize],
        );
        below + (above - below) * position.fract()
    }

    /// Not a number after a shortfall, and so within no bound.
    fn figure(&self) -> f64 {
        match self.summary {
            _ if self.shortfall.is_some() => f64::NAN,
            Summary::Median => self.quantile(0.5),
            Summary::Mean => self.figures.iter().sum::<f64>() / self.figures.len() as f64,
            Summary::Largest => self.quantile(1.0),
        }
    }

    fn cell(&self) -> String {
        let (figure, spread) = match (self.shortfall, self.summary) {
            (Some(shortfall), _) => (shortfall.to_string(), String::new()),
            (None, Summary::Median) if self.figures.len() > 1 => {
                let half_range = (self.quantile(0.75) - self.quantile(0.25)) / 2.0;
                let spread = format!("±{:.1}%", 100.0 * half_range / self.figure());
                (format_number(self.figure()), spread)
            }
            (None, _) => (format_number(self.figure()), String::new()),
        };
        format!("{figure:>7} {spread:<6}")
    }
}

pub struct Outcome {
    pub peer: Samples,
    pub braid: Samples,
}

impl Outcome {
    fn ratio(&self) -> f64 {
        self.braid.figure() / self.peer.figure()
    }

    /// `None` for a row without a target.
    pub fn meets(&self, row: &Row) -> Option<bool> {
        row.target
            .map(|target| target.is_met(self.braid.figure(), self.ratio()))
    }
}

pub const LEGEND: &str = "\
Figures are medians of rounds taken turn about, ± half the interquartile range.
The ratio is braid's figure over the peer's. A target with `is` bounds braid's own figure. Paths are in MB/s.
Times after a fault are the worst round's; `never` means not within the wait, and `fatal` an error.";

pub fn heading() -> String {
    let figures = figures(["peer       ", "braid       ", "ratio", "target", "result"]);
    description(["case", "ground", "measure", "peer"]) + &figures
}

/// The start of a row's line, which is known before it is measured.
pub fn describe(row: &Row) -> String {
    let paths = row.ground.paths().replace(',', "/");
    let ground = match row.ground {
        Ground::SoftFabric(_) | Ground::Apart(_) => format!("soft fabric {paths}"),
        Ground::Hashed(_) => format!("soft hashed {paths}"),
        Ground::Fused(_) => format!("soft fused {paths}"),
        Ground::Namespaces(_) => format!("TCP netns {paths}"),
        Ground::Loopback => "TCP loopback".into(),
    };
    let (unit, size) = match row.measure {
        Measure::Bandwidth(size) => ("MB/s", size),
        Measure::BandwidthAfterSmall(size) => ("MB/s, mixed", size),
        Measure::CheckedBandwidth(size) => ("MB/s checked", size),
        Measure::Latency(size) => ("µs one way", size),
        Measure::Instructions(size) => ("instructions", size),
        Measure::Doorbells(size) => ("doorbells", size),
        Measure::Stream(trial, size) => (trial.unit(), size),
    };
    let measure = format!("{unit}, {}", format_size(size));
    description([row.name, &ground, &measure, &row.peer.to_string()])
}

/// The rest of the line.
pub fn conclude(row: &Row, outcome: &Outcome) -> String {
    let target = match row.target {
        Some(Target::AtLeast(bound)) => format!(">= {bound:.2}"),
        Some(Target::AtMost(bound)) => format!("<= {bound:.2}"),
        Some(Target::Reaches(bound)) => format!("is >= {bound}"),
        Some(Target::Within(bound)) => format!("is <= {bound}"),
        None => String::new(),
    };
    let result = match outcome.meets(row) {
        Some(true) => "met",
        Some(false) => "MISSED",
        None => "",
    };
    let ratio = match outcome.ratio() {
        ratio if ratio.is_finite() => format!("{ratio:.3}"),
        _ => "-".into(),
    };
    figures([
        &outcome.peer.cell(),
        &outcome.braid.cell(),
        &ratio,
        &target,
        result,
    ])
}

fn description([name, ground, measure, peer]: [&str; 4]) -> String {
    format!("{name:<22}{ground:<29}{measure:<23}{peer:<13}")
}

fn figures([peer, braid, ratio, target, result]: [&str; 5]) -> String {
    let line = format!("{peer:>15}{braid:>15}{ratio:>7}  {target:<10}  {result}");
    line.trim_end().into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::disturbed::Shortfall;
    use crate::rows::ROWS;

    fn line(target: Option<Target>, peer: &[f64], braid: &[f64]) -> String {
        let [peer, braid] = [peer, braid].map(|figures| {
            let mut samples = Samples::default();
            figures.iter().for_each(|&figure| samples.push(figure));
            samples
        });
        let line = conclude(&Row { target, ..ROWS[0] }, &Outcome { peer, braid });
        line.split_whitespace().collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn the_ratio_of_medians_is_held_against_the_target() {
        let peer = [210.0, 9000.0, 190.0, 200.0, 1.0];
        assert_eq!(
            line(Some(Target::AtLeast(1.5)), &peer, &[290.0, 310.0]),
            "200 ±5.0% 300 ±1.7% 1.500 >= 1.50 met"
        );
        assert!(line(Some(Target::AtLeast(1.5)), &peer, &[299.0]).ends_with("MISSED"));
        assert!(line(Some(Target::AtMost(1.0)), &peer, &[200.0]).ends_with("met"));
        assert!(line(Some(Target::AtMost(1.0)), &peer, &[201.0]).ends_with("MISSED"));
        assert_eq!(line(None, &[4.0], &[3.0]), "4.00 3.00 0.750");
    }

    #[test]
    fn a_time_is_the_worst_rounds_and_a_shortfall_misses_any_target() {
        let side = |shortfall| Samples {
            figures: vec![10.0, 20.0, 120.0],
            summary: Summary::Largest,
            shortfall,
        };
        let meets = |bound, braid| {
            let (peer, target) = (side(Some(Shortfall::Fatal)), Some(Target::Within(bound)));
            Outcome { peer, braid }.meets(&Row { target, ..ROWS[0] })
        };
        assert_eq!(meets(120.0, side(None)), Some(true));
        assert_eq!(meets(100.0, side(None)), Some(false));
        assert_eq!(meets(120.0, side(Some(Shortfall::Never))), Some(false));
    }
}
