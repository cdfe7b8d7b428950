//! Text for people, as every command reads and writes it.

use std::fmt::Display;
use std::io::{self, Write};

/// Writes a line to stderr at once, so that those of several ranks do not mix. Unlike `eprintln!`,
/// it does not panic when the log's disk is full or its reader has gone.
pub fn complain(line: impl Display) {
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

/// Spells out control characters, so that a name cannot command a terminal or reorder its line.
pub fn printable(text: &str) -> String {
    let reorders = |letter| matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let spell = |letter: char| match letter {
        _ if letter.is_control() || reorders(letter) => letter.escape_default().to_string(),
        _ => letter.to_string(),
    };
    text.chars().map(spell).collect()
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// As in `rank 3` or `ranks 0-2, 7`. They are in order.
pub fn name_ranks(ranks: &[usize]) -> String {
    let runs = ranks.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
    format!("{noun} {}", list(runs))
}

/// The first few, with commas.
pub fn list(items: impl IntoIterator<Item: Display>) -> String {
    const SHOWN: usize = 8;
    let mut items = items.into_iter();
    let shown: Vec<_> = items
        .by_ref()
        .take(SHOWN)
        .map(|item| item.to_string())
        .collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// The first of each, in their order.
pub fn distinct<T: PartialEq>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut kept = Vec::new();
    for item in items {
        if !kept.contains(&item) {
            kept.push(item);
        }
    }
    kept
}

/// The items of a list with commas, without their spaces and without the empty ones.
pub fn split_list(text: &str) -> impl Iterator<Item = &str> {
    text.split(',')
        .map(str::trim)
        .filter(|item| !item.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_terminal_would_obey_is_spelled_out() {
        assert_eq!(printable("é\x1b[J\u{202e}"), r"é\u{1b}[J\u{202e}");
    }

    #[test]
    fn long_lists_and_runs_of_ranks_are_shortened() {
        assert_eq!(list(0..11), "0, 1, 2, 3, 4, 5, 6, 7 and 3 more");
        assert_eq!(name_ranks(&[3]), "rank 3");
        assert_eq!(name_ranks(&[0, 1, 2, 7]), "ranks 0-2, 7");
    }
}
