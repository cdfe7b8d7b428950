//! The memory that a results file will take, worked out before any of it is allocated.
//!
//! A file's size does not tell. A real one shrinks when parsed, but a list of one-letter strings
//! grows fifteenfold, and a failed allocation aborts the process.

use std::hint::black_box;
use std::io::{self, Write};

use anyhow::{Result, ensure};

use super::{PairFigures, Row, Sample, Series};

/// Enough for the 1 GiB of pairs that the largest run saves, and within `ulimit -v 1000000`.
const MAX_BYTES: usize = 768 << 20;
/// Allowed for the allocator's own needs and for small things that are not counted.
const HEADROOM: usize = 8 << 20;

/// A string's allocation, and its entry in a map or set.
const PER_STRING: usize = 192;
/// Text is copied into titles and messages, where escaping makes a byte up to six.
const PER_TEXT_BYTE: usize = 32;
/// A field's name is not kept. A setting's is, and [`PER_STRING`] for its value covers this much.
const SHORT_KEY: usize = 32;
/// Each list's allocation.
const PER_LIST: usize = 32;
/// A row's places in the sorted table and in a comparison.
const PER_SHOWN_ROW: usize = 192;
/// The deepest that `serde_json` parses. It skips deeper values, but keeps a stack to do so.
const MAX_DEPTH: usize = 128;

/// Fails unless this process may take `bytes` more. The error continues a sentence.
pub fn ensure_room(bytes: usize) -> Result<()> {
    let mebibytes = bytes.div_ceil(1 << 20);
    ensure!(
        bytes <= MAX_BYTES,
        "is too large: it would take {mebibytes} MiB of memory, and the limit is {} MiB",
        MAX_BYTES >> 20
    );
    // Never touched, so this tries the process's limits at no cost.
    let mut trial = Vec::<u8>::new();
    ensure!(
        black_box(&mut trial)
            .try_reserve_exact(bytes + HEADROOM)
            .is_ok(),
        "is too large: it would take {mebibytes} MiB of memory, which this process cannot get; \
         check `ulimit -v`"
    );
    black_box(trial);
    Ok(())
}

/// Is written JSON, valid or not, and adds up the most that parsing and tabulating it can take.
#[derive(Default)]
pub struct Footprint {
    kept: usize,
    /// What is needed only for a while, and so for one list at a time.
    transient: usize,
    open: Vec<Container>,
    place: Place,
    /// The start of the last string, and its whole length, until a colon shows it to be a key.
    text: Vec<u8>,
    length: Option<usize>,
}

#[derive(Clone, Copy, Default)]
enum Place {
    #[default]
    OutsideString,
    InString,
    AfterBackslash,
}

enum Container {
    Object,
    List { item: Item, length: usize },
}

#[derive(Clone, Copy)]
enum Item {
    /// Their list gives back its spare capacity.
    Pair,
    Lane,
    Sized(usize),
}

impl Item {
    fn of_field(name: &[u8]) -> Self {
        match name {
            b"pairs" => Self::Pair,
            b"lane_bytes" => Self::Lane,
            b"rows" => Self::Sized(size_of::<Row>() + PER_SHOWN_ROW),
            b"samples" => Self::Sized(size_of::<Sample>()),
            b"command" | b"hosts" | b"devices" => Self::Sized(size_of::<String>()),
            // The largest, since a name may be spelled with escapes.
            _ => Self::Sized(size_of::<Series>().max(size_of::<Row>() + PER_SHOWN_ROW)),
        }
    }
}

impl Footprint {
    pub fn bytes(mut self) -> usize {
        while !self.open.is_empty() {
            self.close();
        }
        self.kept + self.transient
    }

    fn read_in_string(&mut self, byte: u8) {
        self.place = match (self.place, byte) {
            (Place::InString, b'"') => return self.place = Place::OutsideString,
            (Place::InString, b'\\') => Place::AfterBackslash,
            _ => Place::InString,
        };
        self.kept += PER_TEXT_BYTE;
        self.length = self.length.map(|length| length + 1);
        if self.text.len() < SHORT_KEY {
            self.text.push(byte);
        }
    }

    fn read_outside_string(&mut self, byte: u8) -> io::Result<()> {
        match byte {
            b'"' => {
                self.text.clear();
                (self.place, self.length) = (Place::InString, Some(0));
                self.kept += PER_STRING;
            }
            b':' => {
                if let Some(length) = self.length.take() {
                    self.kept -= PER_STRING + length.min(SHORT_KEY) * PER_TEXT_BYTE;
                }
            }
            b'{' | b'[' if self.open.len() == MAX_DEPTH => {
                let why = "its values are nested too deeply";
                return Err(io::Error::new(io::ErrorKind::InvalidData, why));
            }
            b'{' => self.open.push(Container::Object),
            b'[' => {
                // A struct may be written as a list, and its fields then have no names.
                let is_named = matches!(self.open.last(), Some(Container::Object));
                let item = Item::of_field(if is_named { &self.text } else { b"" });
                self.open.push(Container::List { item, length: 1 });
            }
            b',' => {
                if let Some(Container::List { length, .. }) = self.open.last_mut() {
                    *length += 1;
                }
            }
            b'}' | b']' => self.close(),
            _ => {}
        }
        Ok(())
    }

    fn close(&mut self) {
        let Some(Container::List { item, length }) = self.open.pop() else {
            return;
        };
        // A `Vec` starts with room for four, and doubles.
        let capacity = length.next_power_of_two().max(4);
        let (kept, transient) = match item {
            Item::Pair => {
                let size = size_of::<PairFigures>();
                (length * size, (capacity - length) * size)
            }
            // The lanes' bytes become text in a line of CSV, and differences in a drill's table.
            Item::Lane => (capacity * size_of::<u64>(), length * 128),
            Item::Sized(size) => (capacity * size, 0),
        };
        self.kept += PER_LIST + kept;
        self.transient = self.transient.max(transient);
    }
}

impl Write for Footprint {
    fn write(&mut self, json: &[u8]) -> io::Result<usize> {
        for &byte in json {
            match self.place {
                Place::OutsideString => self.read_outside_string(byte)?,
                Place::InString | Place::AfterBackslash => self.read_in_string(byte),
            }
        }
        Ok(json.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn footprint(json: &str) -> usize {
        let mut footprint = Footprint::default();
        footprint.write_all(json.as_bytes()).unwrap();
        footprint.bytes()
    }

    #[test]
    fn a_gibibyte_of_the_shortest_pairs_that_a_run_saves_is_within_the_limit() {
        let pair = r#"{"from":100,"to":100,"megabytes_per_second":null,"latency_median_us":1.5},"#;
        let list = |count| footprint(&format!(r#"{{"pairs":[{}]}}"#, pair.repeat(count)));
        let each = (list(2047) - list(1023)) / 1024;
        let spare = (1 << 19) * each;
        assert!((1 << 30) / pair.len() * each + spare + (32 << 20) < MAX_BYTES);
    }

    #[test]
    fn brackets_and_quotes_in_a_string_are_text() {
        assert_eq!(
            footprint(r#"{"a":"[\"[,\\"}"#),
            footprint(r#"{"a":"1234567"}"#)
        );
    }
}
