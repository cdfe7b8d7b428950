//! The series on a page.

use crate::results::{Results, Series, Setup};

/// A series, under the name that it has on this page.
pub struct Shown<'a> {
    pub label: String,
    pub setup: &'a Setup,
    pub series: &'a Series,
}

pub fn shown<'a>(results: &'a Results, prefix: &str) -> Vec<Shown<'a>> {
    let show = |series: &'a Series| Shown {
        label: format!("{prefix}{}", series.label),
        setup: &results.setup,
        series,
    };
    results.series.iter().map(show).collect()
}
