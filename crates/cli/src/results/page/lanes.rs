//! One connection over time: each lane's share, and the bandwidth of all.

use maud::{Markup, html};
use plotters::style::text_anchor::HPos;

use super::axis::Axis;
use super::card::{COLOURS, card, colour, key};
use super::chart::{Chart, PIXEL};
use crate::results::format::total;
use crate::results::{Drill, Timeline};
use crate::text::list;
use crate::units::{format_number, format_size};

/// Beyond any axis, and so at its end.
const END: f64 = f64::MAX;
/// How far above the plot its notes are.
const NOTE_RISE: i32 = 10 * PIXEL;

/// The time between two samples, in seconds.
struct Step {
    from: f64,
    to: f64,
    /// Percent of the bytes on each lane.
    shares: Vec<f64>,
    megabytes_per_second: f64,
}

fn percentages(bytes: &[u64]) -> Vec<f64> {
    let all = total(bytes).max(1.0);
    bytes.iter().map(|&own| 100.0 * own as f64 / all).collect()
}

pub fn draw(timeline: &Timeline, drill: Option<&Drill>) -> Markup {
    let samples = &timeline.samples;
    let steps: Vec<_> = std::iter::zip(samples, &samples[1..])
        .map(|(earlier, later)| {
            let (bytes, megabytes_per_second) = later.since(earlier);
            Step {
                from: earlier.seconds,
                to: later.seconds,
                shares: percentages(&bytes),
                megabytes_per_second,
            }
        })
        .collect();
    let last = &samples[samples.len() - 1];
    let (bytes, mean) = last.since(&samples[0]);
    let overall = percentages(&bytes);
    let chart = |y| Chart::new(Axis::exact("seconds", last.seconds), y);

    let shares = chart(Axis::linear("% of bytes", 100.0));
    // The killed lane goes at the bottom, where its share can be read off the axis.
    let mut order: Vec<_> = (0..overall.len()).collect();
    order.sort_by_key(|&lane| drill.is_none_or(|drill| drill.lane != lane));
    let class = |lane| match drill {
        Some(drill) if drill.lane == lane => "killed".into(),
        Some(_) => format!("{} spared", colour(lane)),
        None => colour(lane),
    };
    let is_slow = |&lane: &usize| drill.is_none_or(|it| it.lane != lane) && is_slow(&steps, lane);
    let slow = Vec::from_iter(order.iter().copied().filter(is_slow));
    let name = |lane: usize| {
        let flag = if slow.contains(&lane) { ", slow" } else { "" };
        format!("lane {lane}: {:.1}%{flag}", overall[lane])
    };
    let mut floor = vec![0.0; steps.len()];
    let bands = html! {
        @for &lane in &order {
            g class={"band " (class(lane))} {
                title { (name(lane)) }
                (shares.area(band(&steps, lane, &mut floor)))
            }
        }
        (veil(&shares, timeline))
        (marks(&shares, drill))
    };
    let legend = html! {
        @for &lane in order.iter().take(COLOURS) { (key(&class(lane), &name(lane))) }
        @if order.len() > COLOURS { li { "and " (order.len() - COLOURS) " more" } }
    };

    let rates = || steps.iter().map(|step| step.megabytes_per_second);
    let speed = chart(Axis::linear("MB/s", rates().fold(0.0, f64::max)));
    let outline: Vec<_> = stairs(&steps, rates()).collect();
    let ground = [(last.seconds, 0.0), (samples[0].seconds, 0.0)];
    let line = html! {
        g.curve.c0 {
            g.under { (speed.area([&outline[..], &ground].concat())) }
            (speed.line(outline))
        }
        (veil(&speed, timeline))
        (marks(&speed, drill))
    };
    let detail = format!(
        "Rank {} to rank {}, {} messages",
        timeline.from,
        timeline.to,
        format_size(timeline.size)
    );
    let mean = key(
        "c0",
        &format!("all lanes: {} MB/s on average", format_number(mean)),
    );
    let titles = ["Lane shares over time", "Bandwidth over time"];
    html! {
        @if !slow.is_empty() {
            p {
                strong { "Slow: " (if slow.len() == 1 { "lane " } else { "lanes " }) (list(&slow)) ". " }
                "For most of the run, such a lane carried under " (100.0 / braid::SLOW) "% of the best lane's bytes."
            }
        }
        div.cards {
            (card("shares", titles[0], &detail, shares.frame(titles[0], bands), legend))
            (card("speed", titles[1], &detail, speed.frame(titles[1], line), mean))
        }
    }
}

/// A lane that has gone out of use is not slow.
fn is_slow(steps: &[Step], lane: usize) -> bool {
    let lags =
        |step: &&Step| (step.shares.iter()).any(|best| braid::SLOW * step.shares[lane] < *best);
    2 * steps.iter().filter(lags).count() > steps.len()
        && steps[steps.len() / 2..]
            .iter()
            .any(|step| step.shares[lane] > 0.0)
}

fn stairs(steps: &[Step], heights: impl Iterator<Item = f64>) -> impl Iterator<Item = (f64, f64)> {
    std::iter::zip(steps, heights)
        .flat_map(|(step, height)| [(step.from, height), (step.to, height)])
}

/// Stacks a lane's share on `floor`, and returns its outline.
fn band(steps: &[Step], lane: usize, floor: &mut [f64]) -> Vec<(f64, f64)> {
    let mut outline: Vec<_> = stairs(steps, floor.iter().copied()).collect();
    outline.reverse();
    for (height, step) in floor.iter_mut().zip(steps) {
        *height += step.shares[lane];
    }
    outline.extend(stairs(steps, floor.iter().copied()));
    outline
}

/// Fades the end of the flood, where idle lanes would look like dead ones.
fn veil(chart: &Chart, timeline: &Timeline) -> Markup {
    /// Of the axis. The word would not fit over less.
    const LEAST_LABELLED: f64 = 0.05;
    let length = timeline.samples[timeline.samples.len() - 1].seconds;
    html! {
        @if let Some(from) = timeline.draining_seconds {
            g.veil {
                title { "Nothing more is posted, and the window drains" }
                (chart.rectangle([(from, END), (END, 0.0)], 0))
                @if 1.0 - from / length > LEAST_LABELLED {
                    (chart.text("draining".into(), (END, END), (0, -NOTE_RISE), HPos::Right))
                }
            }
        }
    }
}

fn marks(chart: &Chart, drill: Option<&Drill>) -> Markup {
    let mark = |at, note, gap, side| {
        html! {
            (chart.rule(at, NOTE_RISE + 4 * PIXEL))
            (chart.text(note, (at, END), (gap, -NOTE_RISE), side))
        }
    };
    html! {
        @if let Some(drill) = drill {
            g.mark {
                (mark(drill.killed_seconds, format!("lane {} killed", drill.lane), -5 * PIXEL, HPos::Right))
                @if let Some(at) = drill.restored_seconds {
                    (mark(at, "replaced".into(), 5 * PIXEL, HPos::Left))
                }
            }
        }
    }
}
