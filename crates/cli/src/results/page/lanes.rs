//! One connection over time: each lane's share, and the bandwidth of all.

use maud::{Markup, html};

use super::chart::{Axis, BOTTOM, COLOURS, Chart, RIGHT, TOP, card, colour, key, pixel};
use crate::results::{Drill, Timeline, total};
use crate::units::{format_number, format_size};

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
    let chart = |y| Chart {
        x: Axis::exact("seconds", last.seconds),
        y,
    };

    let shares = chart(Axis::linear("% of bytes", 100.0));
    // The killed lane goes at the bottom, where its share can be read off the axis.
    let mut order: Vec<_> = (0..overall.len()).collect();
    order.sort_by_key(|&lane| drill.is_none_or(|drill| drill.lane != lane));
    let class = |lane| match drill {
        Some(drill) if drill.lane == lane => "killed".into(),
        Some(_) => format!("{} spared", colour(lane)),
        None => colour(lane),
    };
    let name = |lane: usize| format!("lane {lane}: {:.1}%", overall[lane]);
    let mut floor = vec![0.0; steps.len()];
    let bands = html! {
        @for &lane in &order {
            polygon class={"band " (class(lane))} points=(band(&shares, &steps, lane, &mut floor)) {
                title { (name(lane)) }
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
            polygon.under points=(speed.points(outline.iter().copied().chain(ground))) {}
            polyline points=(speed.points(outline.iter().copied())) {}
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
        div.cards {
            (card("shares", titles[0], &detail, shares.frame(titles[0], bands), legend))
            (card("speed", titles[1], &detail, speed.frame(titles[1], line), mean))
        }
    }
}

fn stairs(steps: &[Step], heights: impl Iterator<Item = f64>) -> impl Iterator<Item = (f64, f64)> {
    std::iter::zip(steps, heights)
        .flat_map(|(step, height)| [(step.from, height), (step.to, height)])
}

/// Stacks a lane's share on `floor`, and returns its outline.
fn band(chart: &Chart, steps: &[Step], lane: usize, floor: &mut [f64]) -> String {
    let mut outline: Vec<_> = stairs(steps, floor.iter().copied()).collect();
    outline.reverse();
    for (height, step) in floor.iter_mut().zip(steps) {
        *height += step.shares[lane];
    }
    outline.extend(stairs(steps, floor.iter().copied()));
    chart.points(outline.into_iter())
}

/// Fades the end of the flood, where idle lanes would look like dead ones.
fn veil(chart: &Chart, timeline: &Timeline) -> Markup {
    const LABEL_WIDTH: f64 = 24.0;
    html! {
        @if let Some(from) = timeline.draining_seconds.map(|at| chart.x(at)) {
            g.veil {
                title { "Nothing more is posted, and the window drains" }
                rect x=(from) y=(TOP - 1.0) width=(pixel(RIGHT + 1.0 - from)) height=(BOTTOM - TOP) {}
                @if RIGHT - from > LABEL_WIDTH { text x=(RIGHT) y=(TOP - 6.0) { "draining" } }
            }
        }
    }
}

fn marks(chart: &Chart, drill: Option<&Drill>) -> Markup {
    html! {
        @if let Some(drill) = drill {
            @let killed = chart.x(drill.killed_seconds);
            g.mark {
                line x1=(killed) x2=(killed) y1=(TOP - 14.0) y2=(BOTTOM) {}
                text x=(pixel(killed - 5.0)) y=(TOP - 6.0) text-anchor="end" { "lane " (drill.lane) " killed" }
                @if let Some(restored) = drill.restored_seconds.map(|at| chart.x(at)) {
                    line x1=(restored) x2=(restored) y1=(TOP - 14.0) y2=(BOTTOM) {}
                    text x=(pixel(restored + 5.0)) y=(TOP - 6.0) { "replaced" }
                }
            }
        }
    }
}
