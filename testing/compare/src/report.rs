//! The table.

use braid_cli::units::{format_number, format_size};
use braid_faults::End;

use crate::counted::{Traffic, Workload};
use crate::crowd::Crowd;
use crate::ground::Ground;
use crate::jobs::Trial;
use crate::outcome::{Estimate, Outcome};
use crate::rows::{Figure, Measure, Row, Target};

pub const LEGEND: &str = "\
Figures are medians of rounds taken turn about, ± half the interquartile range. Paths are in MB/s.
The ratio is braid's figure over the peer's: the median of the rounds' ratios, with their quartiles.
A target with `is` bounds braid's own figure.
Times after a fault are the worst round's; `never` means not within the wait, and `fatal` an error.
Under real NCCL the figure is the worst round's, in % of a control run, and × gives the channels.";

pub fn heading() -> String {
    let (peer, braid) = ("peer       ", "braid       ");
    let figures = figures([peer, braid, "ratio", "quartiles", "target", "result"]);
    description(["case", "ground", "measure", "peer"]) + &figures
}

/// The start of a row's line, which is known before it is measured.
pub fn describe(row: &Row) -> String {
    let (ground, measure) = (ground(row.ground), measure(row.measure));
    description([row.name, &ground, &measure, &row.peer.to_string()])
}

fn ground(ground: Ground) -> String {
    let paths = match ground.paths().split(',').collect::<Vec<_>>()[..] {
        ref all @ [first, _, ..] if all.iter().all(|&path| path == first) => {
            format!("{} × {first}", all.len())
        }
        ref all => all.join("/"),
    };
    match ground {
        Ground::Cards(paths) => format!("soft, 4 NICs, {paths}"),
        Ground::Spines(paths) => format!("soft spines {paths}"),
        Ground::Routed(paths) => format!("TCP routed {paths}"),
        Ground::SoftFabric(_) | Ground::Apart(_) => format!("soft fabric {paths}"),
        Ground::Delayed(_, micros) => format!("soft {micros} µs {paths}"),
        Ground::Hashed(_) => format!("soft hashed {paths}"),
        Ground::Fused(_) => format!("soft fused {paths}"),
        Ground::Namespaces(_) => format!("TCP netns {paths}"),
        Ground::Loopback | Ground::Isolated => "TCP loopback".into(),
    }
}

fn measure(measure: Measure) -> String {
    let (unit, size) = match measure {
        Measure::Bandwidth(size) => ("MB/s", size),
        Measure::BandwidthInTurn(size) => ("MB/s in turn", size),
        Measure::HelperTime(size) => ("helpers' µs/MB", size),
        Measure::Scale(scale) => return scale.unit(),
        Measure::Crowd(Crowd::Idle(count)) => return format!("% of a core, {count} idle"),
        Measure::Crowd(Crowd::Busy(count, size)) => {
            return format!("MB/s, {} × {count}", format_size(size));
        }
        Measure::Crowd(Crowd::Passing(count)) => return format!("µs to open, close; {count}"),
        Measure::Instructions(_, Workload::Flush) => return "instructions, a flush".into(),
        Measure::Instructions(_, Workload::Recorded) => return "instructions, recorded".into(),
        Measure::Job(Trial::Speed(work)) => return format!("MB/s, {work}"),
        Measure::Job(Trial::Start) => return "ms, 7 communicators".into(),
        Measure::Job(Trial::Nic(loss, cards)) => return format!("{}, {cards} NICs", loss.unit()),
        Measure::BandwidthAfterSmall(size) => ("MB/s, mixed", size),
        Measure::CheckedBandwidth(size) => ("MB/s checked", size),
        Measure::Latency(size) => ("µs one way", size),
        Measure::Instructions(Figure::Unsuccessful(End::Sender), _) => {
            return "instructions, idle send".into();
        }
        Measure::Instructions(Figure::Unsuccessful(End::Receiver), _) => {
            return "instructions, idle recv".into();
        }
        Measure::Instructions(_, Workload::Registration(_)) => return "instructions, a hit".into(),
        Measure::Instructions(_, Workload::Direct(size)) => ("with the host's", size),
        Measure::Instructions(_, Workload::Exchange(Traffic { size, .. })) => {
            ("instructions", size)
        }
        Measure::Doorbells(Traffic { size, .. }) => ("doorbells", size),
        Measure::Stream(trial, size) => (trial.unit(), size),
        Measure::OneSided(operation, size) => {
            return format!("MB/s {}, {}", operation.name(), format_size(size));
        }
        Measure::PutShare(size) => ("% of sum put", size),
        Measure::Collective(_, ranks) => return format!("µs, {ranks} ranks"),
        Measure::Job(Trial::Share(work, channels) | Trial::ShareAfterLoad(work, channels)) => {
            return format!("%, {work} × {channels}");
        }
        Measure::Job(Trial::DrawnShare { lane_for_each }) => {
            return format!(
                "%, drawn{}",
                if lane_for_each { ", a lane a path" } else { "" }
            );
        }
        Measure::Job(Trial::Stall(channels) | Trial::Congested(_, channels)) => {
            return format!("longest ms, × {channels}");
        }
        Measure::MeanOf(_) => return "MB/s, geometric mean".into(),
    };
    format!("{unit}, {}", format_size(size))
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
    let ratio = match outcome.ratio.value {
        ratio if ratio.is_finite() => format!("{ratio:.3}"),
        _ => "-".into(),
    };
    let quartiles = outcome.ratio.quartiles;
    let quartiles = quartiles.map_or(String::new(), |[low, high]| format!("{low:.3}-{high:.3}"));
    figures([
        &cell(outcome.peer),
        &cell(outcome.braid),
        &ratio,
        &quartiles,
        &target,
        &format!("{result:<6}  {}", outcome.note),
    ])
}

fn cell(side: Estimate) -> String {
    let figure = match side.shortfall {
        Some(shortfall) => shortfall.to_string(),
        None if side.value.is_nan() => "-".into(),
        None => format_number(side.value),
    };
    let spread = side.quartiles.map_or(String::new(), |[low, high]| {
        format!("±{:.1}%", 50.0 * (high - low) / side.value)
    });
    format!("{figure:>7} {spread:<6}")
}

fn description([name, ground, measure, peer]: [&str; 4]) -> String {
    format!("{name:<29}{ground:<28}{measure:<28}{peer:<13}")
}

fn figures([peer, braid, ratio, quartiles, target, result]: [&str; 6]) -> String {
    let line = format!("{peer:>15}{braid:>15}{ratio:>7} {quartiles:<11}  {target:<10}  {result}");
    line.trim_end().into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::outcome::tests::outcome;
    use crate::rows::ROWS;

    fn line(target: Option<Target>, peer: &[f64], braid: &[f64]) -> String {
        let line = conclude(&Row { target, ..ROWS[0] }, &outcome(peer, braid));
        line.split_whitespace().collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn the_ratio_is_held_against_the_target() {
        let (at_least, at_most) = (Some(Target::AtLeast(1.5)), Some(Target::AtMost(1.0)));
        assert_eq!(
            line(at_least, &[200.0, 100.0, 220.0], &[300.0, 300.0, 220.0]),
            "200 ±15.0% 300 ±6.7% 1.500 1.250-2.250 >= 1.50 met"
        );
        assert!(line(at_least, &[200.0], &[299.0]).ends_with("MISSED"));
        assert!(line(at_most, &[200.0], &[200.0]).ends_with("met"));
        assert!(line(at_most, &[200.0], &[201.0]).ends_with("MISSED"));
        assert_eq!(line(None, &[4.0], &[3.0]), "4.00 3.00 0.750");
        assert_eq!(line(at_most, &[], &[3.0]), "- 3.00 - <= 1.00");
    }
}
