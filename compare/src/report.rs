//! The table.

use braid_cli::units::{format_number, format_size};

use crate::rows::{Ground, Measure, Row, Target};

/// One side's figures, one for each round.
#[derive(Default)]
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn push(&mut self, figure: f64) {
        self.0.push(figure);
        self.0.sort_by(f64::total_cmp);
    }

    fn quantile(&self, fraction: f64) -> f64 {
        let position = fraction * (self.0.len() - 1) as f64;
        let (below, above) = (
            self.0[position.floor() as usize],
            self.0[position.ceil() as usize],
        );
        below + (above - below) * position.fract()
    }

    fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    fn cell(&self) -> String {
        let spread = match self.0.len() {
            1 => String::new(),
            _ => {
                let half_range = (self.quantile(0.75) - self.quantile(0.25)) / 2.0;
                format!("±{:.1}%", 100.0 * half_range / self.median())
            }
        };
        format!("{:>7} {spread:<6}", format_number(self.median()))
    }
}

pub struct Outcome {
    pub peer: Samples,
    pub braid: Samples,
}

impl Outcome {
    fn ratio(&self) -> f64 {
        self.braid.median() / self.peer.median()
    }

    /// `None` for a row without a target.
    pub fn meets(&self, row: &Row) -> Option<bool> {
        row.target.map(|target| target.is_met(self.ratio()))
    }
}

pub const LEGEND: &str = "\
Figures are medians of rounds taken turn about, ± half the interquartile range.
The ratio is braid's figure over the peer's. Soft fabric paths are in MB/s.";

pub fn heading() -> String {
    let figures = figures(["peer       ", "braid       ", "ratio", "target", "result"]);
    description(["case", "ground", "measure", "peer"]) + &figures
}

/// The start of a row's line, which is known before it is measured.
pub fn describe(row: &Row) -> String {
    let ground = match row.ground {
        Ground::SoftFabric(paths) => format!("soft fabric {}", paths.replace(',', "/")),
        Ground::Loopback => "TCP loopback".into(),
    };
    let (unit, size) = match row.measure {
        Measure::Bandwidth(size) => ("MB/s", size),
        Measure::BandwidthAfterSmall(size) => ("MB/s, mixed", size),
        Measure::CheckedBandwidth(size) => ("MB/s checked", size),
        Measure::Latency(size) => ("µs one way", size),
        Measure::Instructions(size) => ("instructions", size),
        Measure::Doorbells(size) => ("doorbells", size),
    };
    let measure = format!("{unit}, {}", format_size(size));
    description([row.name, &ground, &measure, &row.peer.to_string()])
}

/// The rest of the line.
pub fn conclude(row: &Row, outcome: &Outcome) -> String {
    let target = match row.target {
        Some(Target::AtLeast(bound)) => format!(">= {bound:.2}"),
        Some(Target::AtMost(bound)) => format!("<= {bound:.2}"),
        None => String::new(),
    };
    let result = match outcome.meets(row) {
        Some(true) => "met",
        Some(false) => "MISSED",
        None => "",
    };
    let ratio = format!("{:.3}", outcome.ratio());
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
    let line = format!("{peer:>15}{braid:>15}{ratio:>7}  {target:<7}  {result}");
    line.trim_end().into()
}

#[cfg(test)]
mod tests {
    use super::*;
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
}
