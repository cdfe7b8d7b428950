//! What must hold for all that is printed.

#[track_caller]
pub fn assert_harmless_to_a_terminal(text: &str) {
    let commands = |letter: char| letter.is_control() && letter != '\n';
    assert!(!text.contains(commands), "{text:?}");
}
