//! Credits, grants and notes that arrive torn or damaged, and immediates of any bits.

use std::collections::HashMap;

use braid_fuzz::{Step, Target, step};

use crate::harness::copy_of;
use crate::limits::{MAX_GROUP, MAX_REQUESTS};
use crate::memory::Span;
use crate::proto::{self, Credit, FIRST_CREDIT, LaneId, Note};
use crate::verbs::control::{ControlMemory, Record, mix};
use crate::verbs::immediate::{self, APART};

pub const CONTROL: Target = Target {
    name: "control",
    seeds: || {
        let script = |record| {
            let arrivals = [WHOLE, TORN, DAMAGED, WHOLE];
            let steps = (0..)
                .zip(arrivals)
                .map(|(nth, how)| step(&[record, how, 1, nth, 0, nth, 0, 0, 0b1011, 2, 1, 4]));
            steps.flatten().collect()
        };
        (0..4).map(script).collect()
    },
    body: |script| {
        let mut pair = Pair::new();
        script.as_chunks().0.iter().for_each(|step| pair.act(step));
        pair.has_read
    },
};

const LANES: usize = 4;
pub const DEPTH: usize = 16;

pub fn control() -> ControlMemory {
    ControlMemory::new(LANES, DEPTH).unwrap()
}

fn span_of(control: &ControlMemory, offset: u32, length: u32) -> Span {
    // SAFETY: each caller copies at once.
    let span = unsafe { control.span() }.part(offset, length);
    span.expect("a record lies within control memory")
}

/// What the NIC would send.
pub fn bytes_of(control: &ControlMemory, record: Record) -> Vec<u8> {
    copy_of(span_of(control, record.from, record.length))
}

pub fn records_of(control: &ControlMemory, credit: u32) -> impl Iterator<Item = Record> {
    (control.tail_record(credit).into_iter()).chain([Record::of_heads(credit, 1)])
}

const WHOLE: u8 = 0;
const TORN: u8 = 1;
const DAMAGED: u8 = 2;

/// How a record arrives.
#[derive(Clone, Copy)]
struct Arrival {
    how: u8,
    /// A word's index, or with `TORN` also a bit for each word that has come.
    word: usize,
    bits: u64,
}

/// With all that has ever been written, for nothing else may be read.
struct Pair {
    writer: ControlMemory,
    reader: ControlMemory,
    credits: HashMap<u32, Vec<Vec<proto::Target>>>,
    grants: Vec<(usize, u32, u32)>,
    notes: Vec<Note>,
    seen: [u64; LANES + 1],
    has_read: bool,
}

impl Pair {
    fn new() -> Self {
        Self {
            writer: control(),
            reader: control(),
            credits: HashMap::new(),
            grants: Vec::new(),
            notes: Vec::new(),
            seen: [0; LANES + 1],
            has_read: false,
        }
    }

    fn act(&mut self, &[record, how, place, lap, count, salt, word, _, bits @ ..]: &Step) {
        let bits = u64::from_le_bytes(bits);
        let arrival = Arrival {
            how: how % 3,
            word: word.into(),
            bits,
        };
        // The hash is no defence against contents that are chosen to collide, so they are scrambled.
        let mut state = u64::from_le_bytes([place, lap, count, salt, 0, 0, 0, 1]);
        let mut draw = move || {
            state = mix(mix(mix(state, 1), 2), 3);
            state
        };
        let (lane, epoch) = (usize::from(place) % LANES, lap.into());
        match record % 4 {
            0 => {
                let target = |_| proto::Target {
                    address: draw(),
                    size: draw() as u32,
                    tag: draw() as i32,
                    keys: [(); 4].map(|()| draw() as u32),
                };
                let number = FIRST_CREDIT.wrapping_add(u16::from_le_bytes([place, lap]).into());
                let credit = (0..=usize::from(count) % MAX_GROUP).map(target).collect();
                self.credit(number, credit, arrival);
            }
            1 => self.grant(lane, epoch, draw() as u32, arrival),
            2 => self.note(Note::Count(LaneId { lane, epoch }, draw()), draw(), arrival),
            _ => {
                check_immediate(bits as u32);
                self.has_read = true;
            }
        }
    }

    fn arrive(&self, record: Record, Arrival { how, word, bits }: Arrival) {
        let mut bytes = bytes_of(&self.writer, record);
        let odd = word % (bytes.len() / 8);
        if how == DAMAGED {
            let flips = bytes[8 * odd..].iter_mut().zip(bits.to_le_bytes());
            flips.for_each(|(byte, flip)| *byte ^= flip);
        } else if how == TORN {
            let from = record.to;
            let stale = bytes_of(&self.reader, Record { from, ..record });
            for (at, byte) in bytes.iter_mut().enumerate() {
                let bit = if at / 8 == odd { 56 + at % 8 } else { at / 8 };
                if bits >> bit & 1 == 0 {
                    *byte = stale[at];
                }
            }
        }
        span_of(&self.reader, record.to, record.length).deliver(&bytes);
    }

    fn credit(&mut self, number: u32, credit: Vec<proto::Target>, arrival: Arrival) {
        self.writer.store_credit(number, credit.iter().copied());
        self.credits.entry(number).or_default().push(credit.clone());
        records_of(&self.writer, number).for_each(|record| self.arrive(record, arrival));
        let lap = MAX_REQUESTS as u32;
        for number in [number.wrapping_sub(lap), number.wrapping_add(lap), number] {
            if let Some(read) = self.read_credit(number) {
                assert!(self.credits[&number].contains(&read));
                self.has_read = true;
            }
        }
        assert!(arrival.how != WHOLE || self.read_credit(number) == Some(credit));
    }

    fn read_credit(&self, number: u32) -> Option<Vec<proto::Target>> {
        let (ring, mut rooms) = (&self.reader, Credit::new());
        let target = |(buffer, proto::Room { size, tag })| proto::Target {
            address: ring.read_place(number, buffer, 0).0,
            size,
            tag,
            keys: std::array::from_fn(|member| ring.read_place(number, buffer, member).1),
        };
        (ring.read_credit(number, &mut rooms)).then(|| (0..).zip(rooms).map(target).collect())
    }

    fn grant(&mut self, lane: usize, epoch: u32, granted: u32, arrival: Arrival) {
        self.grants.push((lane, epoch, granted));
        let record = self.writer.store_grant(lane, epoch, granted);
        // Half of its one word checks the other half, so only one half can be shown to be damaged.
        let bits = match arrival.how {
            DAMAGED => arrival.bits & !0 << 32,
            _ => arrival.bits,
        };
        self.arrive(record, Arrival { bits, ..arrival });
        let read = |epoch| self.reader.read_grant(lane, epoch);
        for epoch in [epoch, epoch + 1] {
            assert!(read(epoch).is_none_or(|it| self.grants.contains(&(lane, epoch, it))));
        }
        assert!(arrival.how != WHOLE || read(epoch) == Some(granted));
        self.has_read |= read(epoch).is_some();
    }

    fn note(&mut self, note: Note, salt: u64, arrival: Arrival) {
        self.notes.push(note);
        let serial = mix(salt, self.notes.len() as u64);
        self.arrive(self.writer.store_note(&note, serial), arrival);
        let mut read = Vec::new();
        (0..2).for_each(|_| self.reader.read_notes(&mut self.seen, &mut read));
        assert!(read.len() <= 1 && read.iter().all(|note| self.notes.contains(note)));
        assert!(arrival.how != WHOLE || read == [note]);
        self.has_read |= !read.is_empty();
    }
}

fn check_immediate(bits: u32) {
    let piece = immediate::decode(bits, 0);
    assert!(piece.buffer < MAX_GROUP);
    let again = immediate::encode(piece.credit.into(), piece.buffer as u8, piece.pieces);
    assert_eq!(again, bits & !APART);
}
