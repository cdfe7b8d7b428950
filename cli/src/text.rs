//! Text for people, as every command writes it.

/// Spells out control characters, so that a name cannot command a terminal.
pub fn printable(text: &str) -> String {
    let spell = |letter: char| match letter {
        _ if letter.is_control() => letter.escape_default().to_string(),
        _ => letter.to_string(),
    };
    text.chars().map(spell).collect()
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
