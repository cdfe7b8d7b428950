//! What surrounds a plot: its title and its legend.

use maud::{Markup, html};

/// The classes `c0` onwards in the style sheet.
pub const COLOURS: usize = 16;

/// The class that gives the nth series or lane its colour.
pub fn colour(nth: usize) -> String {
    format!("c{}", nth % COLOURS)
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
