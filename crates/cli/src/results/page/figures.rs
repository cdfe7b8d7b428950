//! The page's numbers: headline tiles, tables, and how the run was made.

use maud::{Markup, html};

use super::card::{COLOURS, colour};
use super::shown::Shown;
use crate::results::comparison::Comparison;
use crate::results::format::total;
use crate::results::table::{by_size, columns, label_heading};
use crate::results::{Results, Row};
use crate::text::distinct;
use crate::units::{format_number, format_size};

/// Ratios nearer to 1 than this are not coloured.
const NOISE: f64 = 0.05;

struct Tile {
    name: &'static str,
    value: f64,
    unit: &'static str,
    detail: String,
}

fn tiles(shown: &Shown) -> Vec<Tile> {
    let series = shown.series;
    let best = |name, unit, figure: fn(&Row) -> Option<f64>, sign: f64| {
        let all = series
            .rows
            .iter()
            .filter_map(|row| Some((row.size, figure(row)?)));
        let (size, value) = all.max_by(|one, other| (sign * one.1).total_cmp(&(sign * other.1)))?;
        Some(Tile {
            name,
            value,
            unit,
            detail: format!("at {}", format_size(size)),
        })
    };
    let slowest = || {
        let row = series.rows.last()?;
        let pair = row.slowest.as_ref()?;
        Some(Tile {
            name: "Slowest pair",
            value: pair.megabytes_per_second?,
            unit: "MB/s",
            detail: format!("{}→{} at {}", pair.from, pair.to, format_size(row.size)),
        })
    };
    let stall = series.drill.as_ref().map(|drill| Tile {
        name: "Longest stall after the kill",
        value: drill.stall_ms,
        unit: "ms",
        detail: format!("{} ms before", format_number(drill.stall_before_ms)),
    });
    let rate = match &*shown.setup.operation {
        "send" => "messages/s",
        _ => "operations/s",
    };
    let tiles = [
        best(
            "Peak bandwidth",
            "MB/s",
            |row| row.megabytes_per_second,
            1.0,
        ),
        best("Lowest latency", "µs", |row| row.latency_median_us, -1.0),
        best("Peak rate", rate, |row| row.messages_per_second, 1.0),
        slowest(),
        stall,
    ];
    tiles.into_iter().flatten().collect()
}

/// A tile for each figure, with a line for each series.
pub fn headlines(all: &[Shown]) -> Markup {
    let tiles: Vec<_> = all.iter().map(tiles).collect();
    let names = distinct(tiles.iter().flatten().map(|tile| tile.name));
    html! {
        div.tiles {
            @for name in names {
                div.card.tile {
                    h3 { (name) }
                    @for (nth, (shown, own)) in all.iter().zip(&tiles).enumerate() {
                        @if let Some(tile) = own.iter().find(|tile| tile.name == name) {
                            p {
                                strong { (format_number(tile.value)) } " " (tile.unit)
                                small {
                                    @if all.len() > 1 {
                                        span class={"swatch " (colour(nth))} {} (shown.label) ", "
                                    }
                                    (tile.detail)
                                }
                            }
                        }
                    }
                }
            }
        }
    }
}

pub fn table(results: &Results) -> Markup {
    let (columns, heading) = (columns(results), label_heading(results));
    html! {
        div.card.wide.figures {
            table {
                thead { tr {
                    th { "size" }
                    @if let Some(heading) = heading { th.text { (heading) } }
                    @for column in &columns {
                        th.text[column.width.is_none()] { (column.name) " " small { (column.unit) } }
                    }
                } }
                tbody {
                    @for (series, row) in by_size(results) {
                        tr {
                            td { (format_size(row.size)) }
                            @if heading.is_some() { td.text { (series.label) } }
                            @for column in &columns {
                                td.text[column.width.is_none()] {
                                    @if column.width.is_none() { (share_bar(&row.lane_bytes)) }
                                    ((column.cell)(row))
                                }
                            }
                        }
                    }
                }
            }
            p.notes { (results.setup.notes().join(" ")) }
        }
    }
}

/// Nothing if there are more lanes than colours.
fn share_bar(lane_bytes: &[u64]) -> Markup {
    let all = total(lane_bytes);
    html! {
        @if all > 0.0 && lane_bytes.len() <= COLOURS {
            span.bar {
                @for (lane, &bytes) in lane_bytes.iter().enumerate() {
                    i class=(colour(lane)) style={"flex:" (format!("{:.1}", 100.0 * bytes as f64 / all))} {}
                }
            }
        }
    }
}

pub fn ratios(comparison: &Comparison) -> Markup {
    let quantities: Vec<_> = comparison.quantities().collect();
    html! {
        div.card.wide.ratios {
            table {
                thead {
                    tr {
                        th rowspan="2" { "size" } th.text rowspan="2" { "series" }
                        @for quantity in &quantities { th colspan="3" { (quantity.name) } }
                    }
                    tr { @for _ in &quantities { th { "A" } th { "B" } th { "B/A" } } }
                }
                tbody {
                    @for line in &comparison.lines {
                        tr {
                            td { (format_size(line.size)) } td.text { (line.label()) }
                            @for quantity in &quantities {
                                @let ([a, b, text], ratio) = line.figures(quantity);
                                @let change = ratio.map_or(0.0, |ratio| ratio - 1.0);
                                @let gain = if quantity.higher_is_better { change } else { -change };
                                td { (a) } td { (b) }
                                td.better[gain > NOISE].worse[gain < -NOISE] { (text) }
                            }
                        }
                    }
                }
            }
        }
    }
}

pub fn provenance(results: &Results) -> Markup {
    let setup = &results.setup;
    let mut hosts = setup.hosts.clone();
    hosts.sort();
    hosts.dedup();
    let length = match (setup.seconds, setup.iterations) {
        (Some(seconds), _) => format!("{seconds} s"),
        (_, count) => format!("{} messages", count.unwrap_or(0)),
    };
    html! {
        dl.card.wide {
            dt { "Command" } dd { code { (results.command_line()) } }
            dt { "Started" } dd { (results.when()) ", braid " (results.braid_version) }
            dt { "Machines" } dd { (hosts.join(", ")) }
            dt { "Each measurement" } dd { (length) }
            @for series in &results.series {
                dt { (series.label) }
                dd {
                    (series.carrier())
                    @if let Some(library) = &series.library { ", from " code { (library) } }
                }
            }
            @if let Some([sender, receiver]) = &setup.memory {
                dt { "Sender" } dd { (sender) }
                dt { "Receiver" } dd { (receiver) }
            }
            dt { "Settings" }
            dd {
                @for (name, value) in &setup.settings { div { code { (name) "=" (value) } } }
                @if setup.settings.is_empty() { "none" }
            }
        }
    }
}
