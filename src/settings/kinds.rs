//! The types of setting, and how their text is read.

use std::fmt::Debug;
use std::marker::PhantomData;
use std::str::FromStr;

use super::NameFilter;

/// What a setting's text came to.
pub enum Reading<T> {
    Exact(T),
    /// Usable, but perhaps not as it was meant; the text says how it was read.
    Doubtful(T, String),
    Unusable,
}

pub trait Kind {
    type Value: Debug;

    /// `text` is trimmed and not empty.
    fn read(&self, text: &str) -> Reading<Self::Value>;

    fn range(&self) -> String;

    /// The usual spelling of a value that was read from `text`. `None` if it is left to braid.
    fn show(&self, _value: &Self::Value, text: &str) -> Option<String> {
        Some(text.into())
    }
}

/// Reads a number as C's `strtoll` with base 0 does, which is what NCCL uses. Returns it with
/// whether all of the text was used; `None` on overflow.
fn c_integer(text: &str) -> Option<(i64, bool)> {
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    let hex = unsigned
        .strip_prefix("0x")
        .or_else(|| unsigned.strip_prefix("0X"));
    let (radix, digits) = match hex {
        Some(digits) => (16, digits),
        None if unsigned.starts_with('0') => (8, unsigned),
        None => (10, unsigned),
    };
    let used = digits
        .find(|c: char| !c.is_digit(radix))
        .unwrap_or(digits.len());
    if used == 0 {
        return Some((0, false));
    }
    let magnitude = i64::from_str_radix(&digits[..used], radix).ok()?;
    Some((
        if text.starts_with('-') {
            -magnitude
        } else {
            magnitude
        },
        used == digits.len(),
    ))
}

fn read_integer<T>(text: &str, convert: impl Fn(i64) -> Option<T>) -> Reading<T> {
    let Some((number, whole)) = c_integer(text) else {
        return Reading::Unusable;
    };
    match convert(number) {
        Some(value) if whole => Reading::Exact(value),
        Some(value) => Reading::Doubtful(value, format!("it reads as {number}, as in NCCL")),
        None => Reading::Unusable,
    }
}

/// From the first bound to the second.
pub struct Integer<T>(pub T, pub T);

impl<T: Copy + Debug + PartialOrd + TryFrom<i64>> Integer<T> {
    fn admit(&self, number: i64) -> Option<T> {
        T::try_from(number)
            .ok()
            .filter(|value| (self.0..=self.1).contains(value))
    }
}

impl<T: Copy + Debug + PartialOrd + TryFrom<i64>> Kind for Integer<T> {
    type Value = T;

    fn read(&self, text: &str) -> Reading<T> {
        read_integer(text, |number| self.admit(number))
    }

    fn range(&self) -> String {
        format!("{:?} to {:?}", self.0, self.1)
    }

    fn show(&self, value: &T, _: &str) -> Option<String> {
        Some(format!("{value:?}"))
    }
}

/// A setting that may be left to braid. NCCL writes that as -1 or -2.
pub struct Optional<K>(pub K);

impl<K: Kind> Kind for Optional<K> {
    type Value = Option<K::Value>;

    fn read(&self, text: &str) -> Reading<Self::Value> {
        if matches!(text, "-1" | "-2") || text.eq_ignore_ascii_case("auto") {
            return Reading::Exact(None);
        }
        match self.0.read(text) {
            Reading::Exact(value) => Reading::Exact(Some(value)),
            Reading::Doubtful(value, how) => Reading::Doubtful(Some(value), how),
            Reading::Unusable => Reading::Unusable,
        }
    }

    fn range(&self) -> String {
        self.0.range()
    }

    fn show(&self, value: &Self::Value, text: &str) -> Option<String> {
        self.0.show(value.as_ref()?, text)
    }
}

/// A switch inherited from NCCL or RCCL: any number but 0 is on, and words read as 0.
pub struct NumericFlag;

impl Kind for NumericFlag {
    type Value = bool;

    fn read(&self, text: &str) -> Reading<bool> {
        read_integer(text, |number| Some(number != 0))
    }

    fn range(&self) -> String {
        Flag.range()
    }

    fn show(&self, value: &bool, text: &str) -> Option<String> {
        Flag.show(value, text)
    }
}

/// One of braid's own switches, which also takes words.
pub struct Flag;

impl Kind for Flag {
    type Value = bool;

    fn read(&self, text: &str) -> Reading<bool> {
        match text.to_ascii_lowercase().as_str() {
            "1" | "on" | "yes" | "true" => Reading::Exact(true),
            "0" | "off" | "no" | "false" => Reading::Exact(false),
            _ => Reading::Unusable,
        }
    }

    fn range(&self) -> String {
        "0, 1".into()
    }

    fn show(&self, &value: &bool, _: &str) -> Option<String> {
        Some(u8::from(value).to_string())
    }
}

pub struct Fraction;

impl Kind for Fraction {
    type Value = f64;

    fn read(&self, text: &str) -> Reading<f64> {
        match text.parse() {
            Ok(value) if (0.0..=1.0).contains(&value) => Reading::Exact(value),
            _ => Reading::Unusable,
        }
    }

    fn range(&self) -> String {
        "0.0 to 1.0".into()
    }

    fn show(&self, value: &f64, _: &str) -> Option<String> {
        Some(value.to_string())
    }
}

/// One of some words, in any letter case.
pub struct Choice<T: 'static>(pub &'static [(&'static str, T)]);

impl<T: Copy + Debug> Kind for Choice<T> {
    type Value = T;

    fn read(&self, text: &str) -> Reading<T> {
        let found = self
            .0
            .iter()
            .find(|(word, _)| word.eq_ignore_ascii_case(text));
        found.map_or(Reading::Unusable, |&(_, value)| Reading::Exact(value))
    }

    fn range(&self) -> String {
        self.0
            .iter()
            .map(|(word, _)| *word)
            .collect::<Vec<_>>()
            .join(", ")
    }

    fn show(&self, _: &T, text: &str) -> Option<String> {
        let mut words = self.0.iter().map(|&(word, _)| word);
        words
            .find(|word| word.eq_ignore_ascii_case(text))
            .map(String::from)
    }
}

/// Any text that its type can parse. The first field says what that is.
pub struct Parsed<T>(&'static str, PhantomData<T>);

pub fn parsed<T>(range: &'static str) -> Parsed<T> {
    Parsed(range, PhantomData)
}

impl<T: FromStr + Debug> Kind for Parsed<T> {
    type Value = T;

    fn read(&self, text: &str) -> Reading<T> {
        text.parse().map_or(Reading::Unusable, Reading::Exact)
    }

    fn range(&self) -> String {
        self.0.into()
    }
}

pub struct Names;

impl Kind for Names {
    type Value = NameFilter;

    fn read(&self, text: &str) -> Reading<NameFilter> {
        match NameFilter::parse(text) {
            (filter, None) => Reading::Exact(filter),
            (filter, Some(doubt)) => Reading::Doubtful(filter, doubt),
        }
    }

    fn range(&self) -> String {
        "[^][=]name[:port],...".into()
    }
}
