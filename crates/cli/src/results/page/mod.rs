//! Results as one HTML page. It has no script and fetches nothing, and `maud` escapes all text.

mod axis;
mod card;
mod chart;
mod curves;
mod figures;
mod footprint;
mod heat_map;
mod lanes;
mod shown;

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::Results;
use super::comparison::{Comparison, RUN_NAMES};
pub use footprint::footprint;
use shown::{Shown, shown};

pub fn of_run(results: &Results) -> String {
    let all = shown(results, "");
    let header = html! { p { (results.title()) } p.when { (results.when()) } };
    let body = html! {
        (plots(&all))
        h2 { "Figures" }
        (figures::table(results))
        h2 { "How it was run" }
        (figures::provenance(results))
    };
    document("braid bench", header, body)
}

pub fn of_comparison(comparison: &Comparison) -> String {
    let runs = || RUN_NAMES.iter().zip(comparison.runs);
    let all = runs().flat_map(|(name, run)| shown(run, &format!("{name}: ")));
    let header = html! {
        @for ((name, run), file) in runs().zip(&comparison.files) {
            p { strong { (name) } " " (file) ": " (run.title()) " " span.when { (run.when()) } }
        }
        @for difference in comparison.differences() { p.when { (difference) } }
    };
    let body = html! {
        (plots(&all.collect::<Vec<_>>()))
        h2 { "Figures" }
        (figures::ratios(comparison))
        @for (name, run) in runs() {
            h2 { "How " (name) " was run" }
            (figures::provenance(run))
        }
    };
    document("braid bench: two runs", header, body)
}

fn plots(all: &[Shown]) -> Markup {
    let heading = |title: &str, shown: &Shown| {
        html! { h2 { (title) @if all.len() > 1 { " " span.of { (shown.label) } } } }
    };
    html! {
        (figures::headlines(all))
        (curves::draw(all))
        @for shown in all.iter().filter(|shown| shown.series.pairs.len() > 1) {
            section.pairs { (heading("Pairs", shown)) (heat_map::draw(shown)) }
        }
        @for shown in all {
            @if let Some(drill) = &shown.series.drill {
                section.drill {
                    (heading("Failover drill", shown))
                    p.story { (drill.outcome().join(" ")) }
                    (lanes::draw(&drill.timeline, Some(drill)))
                }
            }
        }
        @for shown in all {
            @if let Some(timeline) = &shown.series.timeline {
                @let title = if shown.setup.pairs > 1 { "Lanes of the slowest pair" } else { "Lanes" };
                section.lanes { (heading(title, shown)) (lanes::draw(timeline, None)) }
            }
        }
    }
}

fn document(title: &str, header: Markup, body: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy"
                    content="default-src 'none'; style-src 'unsafe-inline'";
                title { (title) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body { header { h1 { (title) } (header) } main { (body) } }
        }
    };
    page.into_string() + "\n"
}
