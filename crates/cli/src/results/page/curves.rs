//! Bandwidth and latency against message size.

use maud::{Markup, html};

use super::axis::Axis;
use super::card::{card, colour, key};
use super::chart::{Chart, PIXEL};
use super::shown::Shown;
use crate::results::Row;
use crate::units::{format_number, format_size};

/// With more points than this, a curve has no markers.
pub const MAX_MARKERS: usize = 64;

type Figure = fn(&Row) -> Option<f64>;

struct Plot {
    kind: &'static str,
    title: &'static str,
    unit: &'static str,
    solid: Figure,
    /// The unlucky case, and its name.
    dashed: (Figure, &'static str),
    axis: fn(&'static str, &[f64]) -> Axis,
}

pub fn draw(all: &[Shown]) -> Markup {
    let bandwidth = Plot {
        kind: "bandwidth",
        title: "Bandwidth",
        unit: "MB/s",
        solid: |row| row.megabytes_per_second,
        dashed: (
            |row| row.slowest.as_ref()?.megabytes_per_second,
            "slowest pair",
        ),
        axis: |unit, values| Axis::linear(unit, values.iter().copied().fold(0.0, f64::max)),
    };
    let latency = Plot {
        kind: "latency",
        title: "Latency",
        unit: "µs",
        solid: |row| row.latency_median_us,
        dashed: (|row| row.latency_p99_us, "99th percentile"),
        axis: Axis::logarithmic,
    };
    html! {
        div.cards {
            (bandwidth.draw(all, "Higher is better"))
            (latency.draw(all, "Median; lower is better"))
        }
    }
}

impl Plot {
    fn draw(&self, all: &[Shown], detail: &str) -> Markup {
        let rows = || all.iter().flat_map(|shown| &shown.series.rows);
        let (dashed, dashed_name) = self.dashed;
        let values = rows().flat_map(|row| [(self.solid)(row), dashed(row)]);
        let values: Vec<_> = values.flatten().collect();
        if values.is_empty() {
            return html! {};
        }
        let chart = Chart::new(
            Axis::sizes(rows().map(|row| row.size)),
            (self.axis)(self.unit, &values),
        );
        let plot = html! {
            @for (nth, shown) in all.iter().enumerate() {
                g class=(colour(nth)) {
                    (self.curve(&chart, shown, dashed, Some(dashed_name)))
                    (self.curve(&chart, shown, self.solid, None))
                }
            }
        };
        let legend = html! {
            @for (nth, shown) in all.iter().enumerate() { (key(&colour(nth), &shown.label)) }
            @if rows().any(|row| dashed(row).is_some()) { (key("dash", dashed_name)) }
        };
        card(
            self.kind,
            self.title,
            detail,
            chart.frame(self.title, plot),
            legend,
        )
    }

    fn curve(&self, chart: &Chart, shown: &Shown, figure: Figure, dashed: Option<&str>) -> Markup {
        let rows = shown.series.rows.iter();
        let points: Vec<_> = rows
            .filter_map(|row| Some((row.size, figure(row)?)))
            .collect();
        let x = |size: usize| size.max(1) as f64;
        let line = points.iter().map(|&(size, value)| (x(size), value));
        let radius = PIXEL * if dashed.is_some() { 2 } else { 3 };
        html! {
            @if !points.is_empty() {
                g class=(if dashed.is_some() { "curve dashed" } else { "curve solid" }) {
                    (chart.line(line.collect()))
                    @for &(size, value) in points.iter().filter(|_| points.len() <= MAX_MARKERS) {
                        g {
                            title {
                                (shown.label) ", " (format_size(size)) ": "
                                (format_number(value)) " " (self.unit)
                                @if let Some(name) = dashed { " (" (name) ")" }
                            }
                            (chart.marker((x(size), value), radius))
                        }
                    }
                }
            }
        }
    }
}
