//! Reads one setting after another, and remembers what came of each.

use super::kinds::{Kind, Reading};

/// What one setting came to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InEffect {
    /// The first that is set wins.
    pub names: &'static [&'static str],
    /// The name that was set, and its text.
    pub given: Option<(&'static str, String)>,
    /// In one spelling however it was typed, or else the default in the manual's words.
    pub value: String,
    /// Why it is not used as it was given.
    pub warning: Option<String>,
}

pub struct Reader<'a> {
    lookup: &'a dyn Fn(&str) -> Option<String>,
    pub in_effect: Vec<InEffect>,
}

impl<'a> Reader<'a> {
    pub fn new(lookup: &'a dyn Fn(&str) -> Option<String>) -> Self {
        Self {
            lookup,
            in_effect: Vec::new(),
        }
    }

    /// `None` if the default applies.
    pub fn read<K: Kind>(
        &mut self,
        names: &'static [&'static str],
        kind: K,
        default: &str,
    ) -> Option<K::Value> {
        let given = names.iter().find_map(|&name| {
            let text = (self.lookup)(name)?.trim().to_owned();
            (!text.is_empty()).then_some((name, text))
        });
        let (value, remark) = match given.as_ref().map(|(_, text)| kind.read(text)) {
            None => (None, None),
            Some(Reading::Exact(value)) => (Some(value), None),
            Some(Reading::Doubtful(value, how)) => (Some(value), Some(how)),
            Some(Reading::Unusable) => (None, Some(format!("using the default ({default})"))),
        };
        let warning = given.as_ref().zip(remark).map(|((name, text), remark)| {
            format!("{name}={text:?}: expected {}; {remark}", kind.range())
        });
        let shown = given.as_ref().zip(value.as_ref());
        let shown = shown.and_then(|((_, text), value)| kind.show(value, text));
        self.in_effect.push(InEffect {
            names,
            given,
            value: shown.unwrap_or_else(|| default.into()),
            warning,
        });
        value
    }
}
