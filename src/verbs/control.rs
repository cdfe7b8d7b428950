//! A half's control memory. Both halves lay it out alike, so a record is written from an offset
//! in one to the same offset in the other. Each record validates itself, because a NIC may write
//! its bytes in any order while we read.

use std::sync::atomic::{AtomicU64, Ordering, fence};

use crate::limits::{MAX_GROUP, MAX_LANES, MAX_MEMBERS, MAX_REQUESTS};
use crate::memory::Arena;
use crate::proto::{Credit, NOTE_BYTES, Note, Room, Target};

/// The largest path MTU.
pub const PROBE_BYTES: u32 = 4096;

const WORD: usize = 8;
const TARGET_WORDS: usize = 4;
/// A credit's head is a cache line with its header, its hash and its first buffer. Heads lie side by
/// side, so that one write carries several.
const HEAD_WORDS: usize = 8;
const USED_HEAD_WORDS: usize = 2 + TARGET_WORDS;
/// Its tail has the other buffers.
const TAIL_WORDS: usize = (MAX_GROUP - 1) * TARGET_WORDS;
const NOTE_WORDS: usize = NOTE_BYTES / WORD + 2;

// Offsets in words.
const PROBE: usize = 0;
const HEADS: usize = PROBE + PROBE_BYTES as usize / WORD;
const TAILS: usize = HEADS + MAX_REQUESTS * HEAD_WORDS;
const GRANTS: usize = TAILS + MAX_REQUESTS * TAIL_WORDS;
const RECORDS: usize = GRANTS + MAX_LANES;

/// Some bytes to copy from our control memory to the peer's.
#[derive(Clone, Copy)]
pub struct Record {
    pub from: u32,
    pub to: u32,
    pub length: u32,
}

impl Record {
    pub const EMPTY: Self = Self {
        from: 0,
        to: 0,
        length: 0,
    };
    pub const FULL_PROBE: Self = Self::mirror(PROBE, PROBE_BYTES as usize / WORD);

    /// Of consecutive credits that do not go round the ring.
    #[inline]
    pub fn of_heads(first: u32, count: u32) -> Self {
        let words = (count as usize - 1) * HEAD_WORDS + USED_HEAD_WORDS;
        Self::mirror(head_at(first), words)
    }

    #[inline]
    const fn mirror(word: usize, words: usize) -> Self {
        let offset = (word * WORD) as u32;
        Self {
            from: offset,
            to: offset,
            length: (words * WORD) as u32,
        }
    }
}

/// A clone is the same memory.
#[derive(Clone)]
pub struct ControlMemory {
    arena: Arena,
    depth: usize,
    /// A mailbox for notes about each lane, and one for the rest.
    mailboxes: usize,
    inbox: usize,
    outbox: usize,
}

impl ControlMemory {
    /// `depth` is a power of two.
    pub fn new(lanes: usize, depth: usize) -> std::io::Result<Self> {
        let mailboxes = lanes + 1;
        let inbox = RECORDS + lanes * depth;
        let outbox = inbox + mailboxes * NOTE_WORDS;
        let arena = Arena::new((outbox + mailboxes * NOTE_WORDS) * WORD)?;
        Ok(Self {
            arena,
            depth,
            mailboxes,
            inbox,
            outbox,
        })
    }

    pub fn address(&self) -> u64 {
        self.arena.address()
    }

    pub fn len(&self) -> usize {
        self.arena.len()
    }

    /// # Safety
    /// As for [`Arena::span`].
    #[cfg(any(test, feature = "fuzzing"))]
    pub unsafe fn span(&self) -> crate::memory::Span {
        // SAFETY: the caller's promise.
        unsafe { self.arena.span() }
    }

    #[inline]
    fn words(&self) -> &[AtomicU64] {
        self.arena.words()
    }

    /// `granted` counts all receives ever posted on this life of the lane.
    pub fn store_grant(&self, lane: usize, epoch: u32, granted: u32) -> Record {
        store(&self.words()[GRANTS + lane], grant_word(epoch, granted));
        Record::mirror(GRANTS + lane, 1)
    }

    pub fn read_grant(&self, lane: usize, epoch: u32) -> Option<u32> {
        let word = load(&self.words()[GRANTS + lane]);
        (word == grant_word(epoch, word as u32)).then_some(word as u32)
    }

    /// A lane never has `depth` pieces that the receiver has not seen, so records do not collide.
    #[inline]
    fn record_at(&self, lane: usize, piece: u32) -> usize {
        RECORDS + lane * self.depth + (piece as usize & (self.depth - 1))
    }

    #[inline]
    pub fn store_length(&self, lane: usize, piece: u32, length: u32) -> Record {
        let at = self.record_at(lane, piece);
        store(&self.words()[at], length.into());
        Record::mirror(at, 1)
    }

    /// Needs no check: the completion that says to read it comes after the write.
    #[inline]
    pub fn read_length(&self, lane: usize, piece: u32) -> u32 {
        fence(Ordering::Acquire);
        load(&self.words()[self.record_at(lane, piece)]) as u32
    }

    /// `serial` tells a repeated note from one that has been read.
    pub fn store_note(&self, note: &Note, serial: u64) -> Record {
        let mailbox = note.subject().map_or(0, |id| id.lane + 1) * NOTE_WORDS;
        let body: [[u8; WORD]; NOTE_WORDS - 2] = zerocopy::transmute!(note.encode());
        let cells = &self.words()[self.outbox + mailbox..][..NOTE_WORDS];
        let mut hash = MIX_SEED;
        for (cell, word) in cells[1..]
            .iter()
            .zip([serial].into_iter().chain(body.map(u64::from_le_bytes)))
        {
            store(cell, word);
            hash = mix(hash, word);
        }
        store(&cells[0], hash);
        let from = ((self.outbox + mailbox) * WORD) as u32;
        Record {
            from,
            ..Record::mirror(self.inbox + mailbox, NOTE_WORDS)
        }
    }

    /// `seen` holds the hash of the last note read from each mailbox.
    pub fn read_notes(&self, seen: &mut [u64], into: &mut Vec<Note>) {
        let inbox = &self.words()[self.inbox..];
        // Backwards, so that a goodbye comes after the counts that it goes with.
        for (mailbox, seen) in seen[..self.mailboxes].iter_mut().enumerate().rev() {
            let cells = &inbox[mailbox * NOTE_WORDS..][..NOTE_WORDS];
            let hash = load(&cells[0]);
            if hash == *seen {
                continue;
            }
            let words: [u64; NOTE_WORDS - 1] = std::array::from_fn(|index| load(&cells[index + 1]));
            if words.into_iter().fold(MIX_SEED, mix) == hash {
                *seen = hash;
                into.extend(Note::decode(
                    words.map(u64::to_le_bytes)[1..].as_flattened(),
                ));
            }
        }
    }

    /// A credit's header and its hash.
    #[inline]
    fn head(&self, number: u32) -> &[AtomicU64; 2] {
        self.cells(head_at(number))
    }

    #[inline]
    fn target(&self, number: u32, buffer: usize) -> &[AtomicU64; TARGET_WORDS] {
        self.cells(match buffer % MAX_GROUP {
            0 => head_at(number) + 2,
            later => tail_at(number) + (later - 1) * TARGET_WORDS,
        })
    }

    #[inline]
    fn cells<const WORDS: usize>(&self, at: usize) -> &[AtomicU64; WORDS] {
        let cells = self.words()[..GRANTS][at..].first_chunk();
        cells.expect("a credit lies within its ring")
    }

    #[inline]
    pub fn store_credit(&self, number: u32, targets: impl ExactSizeIterator<Item = Target>) {
        let [header, check] = self.head(number);
        let word = pair(number, targets.len() as u32);
        store(header, word);
        let mut hash = mix(MIX_SEED, word);
        for (buffer, target) in targets.enumerate() {
            let words = [
                target.address,
                pair(target.size, target.tag as u32),
                pair(target.keys[0], target.keys[1]),
                pair(target.keys[2], target.keys[3]),
            ];
            for (cell, word) in self.target(number, buffer).iter().zip(words) {
                store(cell, word);
                hash = mix(hash, word);
            }
        }
        store(check, hash);
    }

    /// Of a credit that has been stored, if it has more than one buffer.
    #[inline]
    pub fn tail_record(&self, number: u32) -> Option<Record> {
        let [_, count] = halves(load(&self.head(number)[0]));
        let words = || ((count as usize).min(MAX_GROUP) - 1) * TARGET_WORDS;
        (count > 1).then(|| Record::mirror(tail_at(number), words()))
    }

    /// `into` may be written even if the credit is not there.
    #[inline]
    pub fn read_credit(&self, number: u32, into: &mut Credit) -> bool {
        let [header, check] = self.head(number);
        let header = load(header);
        let count = (header >> 32) as usize;
        if header as u32 != number || !(1..=MAX_GROUP).contains(&count) {
            return false;
        }
        let mut hash = mix(MIX_SEED, header);
        into.clear();
        for buffer in 0..count {
            let words = self.target(number, buffer).each_ref().map(load);
            hash = words.into_iter().fold(hash, mix);
            let [size, tag] = halves(words[1]);
            let tag = tag as i32;
            into.push(Room { size, tag });
        }
        hash == load(check)
    }

    /// A buffer's address, and its key on one of the peer's members, from a credit that has been read.
    /// Its place is used again only once all of its receive's pieces have arrived.
    #[inline]
    pub fn read_place(&self, number: u32, buffer: u8, member: usize) -> (u64, u32) {
        let (cells, member) = (self.target(number, buffer.into()), member % MAX_MEMBERS);
        let keys = load(&cells[2 + member / 2]);
        (load(&cells[0]), (keys >> (32 * (member % 2))) as u32)
    }
}

#[inline]
const fn head_at(number: u32) -> usize {
    HEADS + number as usize % MAX_REQUESTS * HEAD_WORDS
}

#[inline]
const fn tail_at(number: u32) -> usize {
    TAILS + number as usize % MAX_REQUESTS * TAIL_WORDS
}

/// A hash by which a record that a NIC writes shows that it is whole.
#[inline]
pub fn mix(hash: u64, word: u64) -> u64 {
    (hash ^ word)
        .wrapping_mul(0x9e37_79b9_7f4a_7c15)
        .rotate_left(29)
}

/// Not zero, so that untouched memory never passes for a record.
const MIX_SEED: u64 = u64::from_le_bytes(*b"braid-v1");

// Relaxed is enough: the hash, not the order of our loads, shows that a record is whole, and a
// provider's post orders our stores before its doorbell.
#[inline]
fn load(cell: &AtomicU64) -> u64 {
    u64::from_le(cell.load(Ordering::Relaxed))
}

#[inline]
fn store(cell: &AtomicU64, word: u64) {
    cell.store(word.to_le(), Ordering::Relaxed);
}

#[inline]
fn pair(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

#[inline]
fn halves(word: u64) -> [u32; 2] {
    [word as u32, (word >> 32) as u32]
}

fn grant_word(epoch: u32, granted: u32) -> u64 {
    pair(granted, mix(MIX_SEED, pair(granted, epoch)) as u32)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::LaneId;

    /// Copies the first `words` words of a record, as a NIC part of the way through would.
    fn deliver(from: &ControlMemory, to: &ControlMemory, record: Record, words: usize) {
        let source = &from.words()[record.from as usize / WORD..];
        let target = &to.words()[record.to as usize / WORD..];
        for index in 0..words.min(record.length as usize / WORD) {
            store(&target[index], load(&source[index]));
        }
    }

    fn pair_of_halves() -> [ControlMemory; 2] {
        [(); 2].map(|()| ControlMemory::new(4, 16).unwrap())
    }

    #[test]
    fn a_torn_or_stale_credit_is_never_used() {
        let [receiver, sender] = pair_of_halves();
        let mut read = Credit::new();
        assert!(!sender.read_credit(0, &mut read));
        for (number, count) in [(0, 8), (256, 8), (512, 1)] {
            let target = Target {
                address: 9 + u64::from(number),
                size: number,
                tag: -3,
                keys: [1, 2, 3, 4].map(|member| number + member),
            };
            receiver.store_credit(number, std::iter::repeat_n(target, count));
            // The head comes first here, so that it is whole while the tail is not.
            let records = [
                Some(Record::of_heads(number, 1)),
                receiver.tail_record(number),
            ];
            for record in records.into_iter().flatten() {
                for words in 0..record.length as usize / WORD {
                    deliver(&receiver, &sender, record, words);
                    let is_read = sender.read_credit(number, &mut read);
                    assert!(!is_read, "after {words} words");
                }
                deliver(&receiver, &sender, record, usize::MAX);
            }
            assert!(sender.read_credit(number, &mut read));
            assert_eq!(read[..], vec![target.into(); count]);
            let place = sender.read_place(number, count as u8 - 1, 3);
            assert_eq!(place, (target.address, number + 4));
            assert!(!sender.read_credit(number + 256, &mut read));
        }
    }

    #[test]
    fn a_grant_holds_for_one_epoch_only() {
        let [receiver, sender] = pair_of_halves();
        assert_eq!(sender.read_grant(3, 0), None);
        deliver(&receiver, &sender, receiver.store_grant(3, 1, 77), 1);
        assert_eq!(
            [1, 2].map(|epoch| sender.read_grant(3, epoch)),
            [Some(77), None]
        );
    }

    #[test]
    fn a_note_is_read_once_each_time_it_is_sent() {
        let [receiver, sender] = pair_of_halves();
        let note = Note::Count(LaneId { lane: 3, epoch: 2 }, 11);
        let (mut seen, mut notes) = ([0; 5], Vec::new());
        for (serial, words, expected) in [(1, 3, 0), (1, 99, 1), (1, 99, 1), (2, 99, 2)] {
            deliver(
                &receiver,
                &sender,
                receiver.store_note(&note, serial),
                words,
            );
            sender.read_notes(&mut seen, &mut notes);
            assert_eq!(notes, vec![note; expected]);
        }
    }
}
