//! A results file that loads can be shown in every form.

use std::io::Cursor;
use std::sync::LazyLock;

use super::samples::SAMPLES;
use super::terminal::assert_harmless_to_a_terminal;
use crate::results::comparison::Comparison;
use crate::results::{Results, csv, page, parse, table};

static SOUND: LazyLock<Results> =
    LazyLock::new(|| parse(Cursor::new(SAMPLES[0].to_string())).unwrap());

/// Returns whether it loads.
pub fn check(file: &[u8]) -> bool {
    let Ok(results) = parse(Cursor::new(file)) else {
        return false;
    };
    let stored = serde_json::to_string(&results).unwrap();
    parse(Cursor::new(&stored)).expect("what was loaded can be stored");

    let (mut pages, mut tables) = (page::of_run(&results), Vec::new());
    table::write(&results, &mut tables).unwrap();
    if let Ok(both) = Comparison::new([&SOUND, &results], Default::default()) {
        both.write(&mut tables).unwrap();
        pages += &page::of_comparison(&both);
    }
    assert!(!pages.contains("<zq"), "text has become markup");
    let tables = String::from_utf8(tables).unwrap();
    let sheet = String::from_utf8(csv::render(&results).unwrap()).unwrap();
    check_sheet(&sheet, &results);
    assert_harmless_to_a_terminal(&tables);
    for shown in [pages, tables, sheet] {
        assert!(!shown.contains("NaN") || stored.contains("NaN"), "{shown}");
    }
    true
}

fn check_sheet(sheet: &str, results: &Results) {
    assert_harmless_to_a_terminal(sheet);
    // The reader refuses a line with more or fewer cells than the heading.
    let lines = ::csv::Reader::from_reader(sheet.as_bytes()).into_records();
    let lines: Vec<_> = lines.map(Result::unwrap).collect();
    let rows = results.series.iter().map(|series| series.rows.len());
    assert_eq!(lines.len(), rows.sum::<usize>());
    for cell in lines.iter().flatten() {
        let is_formula = cell.trim_start().starts_with(['=', '+', '-', '@']);
        assert!(!is_formula || cell == "-0.0", "{cell:?}");
    }
}
