//! Every pair of ranks at a glance.
//!
//! Colours are relative to the median pair rather than to the range, so a healthy fabric is calm.

use std::collections::BTreeMap;

use maud::{Markup, html};
use plotters::chart::LabelAreaPosition;
use plotters::style::text_anchor::HPos;

use super::axis::Axis;
use super::card::{card, key};
use super::chart::{Chart, Layout, PIXEL};
use super::shown::Shown;
use crate::results::words::figure;
use crate::results::{self, PairFigures};
use crate::units::{format_number, format_size};

/// With more ranks than this, a cell stands for a block of pairs and shows the worst.
pub const MAX_CELLS: usize = 64;
const MAX_CELLS_WITH_FIGURES: usize = 10;
const PAIRS_LISTED: usize = 5;
const MAX_CELL_HEIGHT: i32 = 30 * PIXEL;

/// Each class, the least speed that it stands for as a part of the median pair's, and its key.
const GRADES: [(&str, f64, &str); 5] = [
    ("h0", 0.9, "90% or more"),
    ("h1", 0.75, "75–90%"),
    ("h2", 0.5, "50–75%"),
    ("h3", 0.25, "25–50%"),
    ("h4", 0.0, "less"),
];

struct Map {
    title: &'static str,
    unit: &'static str,
    size: usize,
    figure: fn(&PairFigures) -> Option<f64>,
    /// From a pair's figure and the median.
    speed: fn(f64, f64) -> f64,
}

pub fn draw(shown: &Shown) -> Markup {
    let rows = &shown.series.rows;
    let maps = [
        Map {
            title: "Bandwidth between pairs",
            unit: "MB/s",
            size: rows[rows.len() - 1].size,
            figure: |pair| pair.megabytes_per_second,
            speed: |own, median| own / median,
        },
        Map {
            title: "Latency between pairs",
            unit: "µs",
            size: rows[0].size,
            figure: |pair| pair.latency_median_us,
            speed: |own, median| median / own,
        },
    ];
    let ranked = maps.each_ref().map(|map| map.worst_first(shown));
    let worst = ranked.iter().find(|pairs| !pairs.is_empty());
    let place = |rank| shown.series.place(shown.setup, rank);
    html! {
        div.cards {
            @for (map, pairs) in maps.iter().zip(&ranked) {
                @if !pairs.is_empty() { (map.draw(shown, pairs)) }
            }
        }
        div.card.wide.slowest {
            h3 { "The slowest pairs" }
            table {
                thead { tr {
                    th.text { "from" } th.text { "to" }
                    th { "bandwidth " small { "MB/s" } }
                    th { "latency " small { "median µs" } }
                    th { "speed " small { "% of the median pair" } }
                } }
                tbody {
                    @for (pair, speed) in worst.into_iter().flatten().take(PAIRS_LISTED) {
                        tr {
                            td.text { (place(pair.from)) } td.text { (place(pair.to)) }
                            td { (figure(pair.megabytes_per_second)) }
                            td { (figure(pair.latency_median_us)) }
                            td.worse[*speed < GRADES[1].1] { (format!("{:.0}", 100.0 * speed)) }
                        }
                    }
                }
            }
        }
    }
}

impl Map {
    fn worst_first<'a>(&self, shown: &Shown<'a>) -> Vec<(&'a PairFigures, f64)> {
        let pairs = shown.series.pairs.iter();
        let median = results::median(pairs.clone().filter_map(self.figure).collect());
        let rate = |pair| Some((pair, (self.speed)((self.figure)(pair)?, median?)));
        let mut rated: Vec<_> = pairs.filter_map(rate).collect();
        rated.sort_by(|(_, one), (_, other)| one.total_cmp(other));
        rated
    }

    fn draw(&self, shown: &Shown, worst_first: &[(&PairFigures, f64)]) -> Markup {
        let ranks = shown.setup.hosts.len();
        let block = ranks.div_ceil(MAX_CELLS);
        let count = ranks.div_ceil(block);
        let mut cells = BTreeMap::new();
        for rated @ (pair, _) in worst_first {
            let (row, column) = (pair.from / block, pair.to / block);
            cells.entry((row, column)).or_insert(rated);
            if shown.setup.duplex {
                cells.entry((column, row)).or_insert(rated);
            }
        }
        let chart = grid(count, block);
        let gap = if count > 32 { 5 } else { 15 };
        let plot = html! {
            g.unmeasured { (chart.rectangle([(0.0, 0.0), (count as f64, count as f64)], gap)) }
            @for (&(row, column), (pair, speed)) in &cells {
                @let (x, y) = (column as f64, row as f64);
                @let value = figure((self.figure)(pair));
                @let grade = GRADES.iter().find(|(_, least, _)| speed >= least).unwrap_or(&GRADES[0]);
                g class={"cell " (grade.0)} {
                    title { "rank " (pair.from) " to rank " (pair.to) ": " (value) " " (self.unit) }
                    (chart.rectangle([(x, y), (x + 1.0, y + 1.0)], gap))
                    @if count <= MAX_CELLS_WITH_FIGURES {
                        (chart.text(value, (x + 0.5, y + 0.5), (0, 0), HPos::Center))
                    }
                }
            }
        };
        let figures = worst_first
            .iter()
            .filter_map(|(pair, _)| (self.figure)(pair));
        let median = format_number(results::median(figures.collect()).unwrap_or(0.0));
        let (size, unit) = (format_size(self.size), self.unit);
        let mut detail = format!("{size} messages; median {median} {unit}");
        if block > 1 {
            detail += &format!("; a cell is the worst of {block}×{block} pairs");
        }
        let legend = html! {
            li { "Of the median speed:" }
            @for (class, _, label) in GRADES { (key(class, label)) }
        };
        card(
            "heat-map",
            self.title,
            &detail,
            chart.frame(self.title, plot),
            legend,
        )
    }
}

/// With `count` cells each way, and rank 0 at the top left.
fn grid(count: usize, block: usize) -> Chart {
    let mut layout = Layout {
        left: 52 * PIXEL,
        right: 8 * PIXEL,
        top: 38 * PIXEL,
        bottom: 4 * PIXEL,
        height: 0,
        x_labels: LabelAreaPosition::Top,
    };
    layout.height = layout.width().min(count as i32 * MAX_CELL_HEIGHT);
    Chart {
        x: Axis::ranks("to rank", count, block),
        y: Axis::ranks("from rank", count, block).reversed(),
        layout,
    }
}
