//! Text from peers, users and files, on its way into a log or a terminal.

const LONGEST_TEXT: usize = 600;

/// Bounded, on one line, and with nothing that a terminal would obey.
pub fn printable(text: &str) -> String {
    let reorders = |c| matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let shown = |c: char| {
        if c.is_control() || reorders(c) {
            '?'
        } else {
            c
        }
    };
    text.chars().take(LONGEST_TEXT).map(shown).collect()
}
