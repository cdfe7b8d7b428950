//! What the two halves say to each other about lanes. A note may be lost, late or repeated.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::message::CREDIT_SPAN;
use super::wiring::Members;
use crate::clock::Nanos;
use crate::error::ErrorKind;
use crate::limits::MAX_LANES;

/// One life of a lane. Each replacement has a higher epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaneId {
    pub lane: usize,
    pub epoch: u32,
}

/// The credits that the sender has: all before `next`, and some after.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CreditSet {
    pub next: u32,
    later: [u8; CREDIT_SPAN / 8],
}

impl CreditSet {
    pub fn new(next: u32, mut has: impl FnMut(u32) -> bool) -> Self {
        let mut later = [0; CREDIT_SPAN / 8];
        for ahead in (0..CREDIT_SPAN).filter(|&ahead| has(next.wrapping_add(ahead as u32))) {
            later[ahead / 8] |= 1 << (ahead % 8);
        }
        Self { next, later }
    }

    pub fn contains(&self, number: u32) -> bool {
        let ahead = number.wrapping_sub(self.next);
        let byte = self.later.get(ahead as usize / 8);
        (ahead as i32) < 0 || byte.is_some_and(|byte| byte >> (ahead % 8) & 1 != 0)
    }
}

/// Why a half has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parting {
    Closed,
    Failed(ErrorKind),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Note {
    /// Receiver: this fresh lane can take pieces.
    Ready(LaneId),
    /// Sender: it has passed its probe, and can carry credits.
    Open(LaneId),
    /// Sender: this lane is over, and needs no fence from you.
    Abandon(LaneId),
    /// Receiver: none of my lanes has been answered for so long.
    Doubt(Nanos),
    /// Receiver: these members of mine can have no lanes. The number is a serial.
    Unfit(u32, Members),
    /// Sender: I have had that `Unfit`.
    Heeded(u32),
    /// Sender: I would use so many lanes. The first number is a serial.
    Want(u32, usize),
    /// Receiver: I have room for so many of those.
    Allow(u32, usize),
    /// Receiver: this lane has been silent for so long. `Nanos::MAX` says that I have given it up.
    Suspect(LaneId, Nanos),
    /// Sender: my side has stopped, and these are the credits that I have.
    Fence(LaneId, CreditSet),
    /// Receiver: my side has stopped too, and this many pieces arrived on it.
    Count(LaneId, u64),
    /// Receiver: I have ended, and this many pieces arrived on this lane.
    Final(LaneId, u64),
    /// Sender: I am closing, and wait for acknowledgements.
    Nudge,
    Goodbye(Parting),
    /// The goodbye was heard.
    Farewell,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Wire {
    kind: u8,
    lane: u8,
    reserved: [u8; 2],
    epoch: U32,
    value: U64,
    credits: [u8; CREDIT_SPAN / 8],
}

pub const NOTE_BYTES: usize = size_of::<Wire>();

impl Note {
    /// The lane that it is about, if any.
    pub fn subject(&self) -> Option<LaneId> {
        match *self {
            Self::Ready(id)
            | Self::Open(id)
            | Self::Abandon(id)
            | Self::Suspect(id, _)
            | Self::Fence(id, _)
            | Self::Count(id, _)
            | Self::Final(id, _) => Some(id),
            Self::Doubt(_) | Self::Unfit(..) | Self::Heeded(_) => None,
            Self::Want(..) | Self::Allow(..) => None,
            Self::Nudge | Self::Goodbye(_) | Self::Farewell => None,
        }
    }

    /// Whether a stall is over sooner for it, or an end. Others need not take a lane beside the socket.
    pub fn is_pressing(&self) -> bool {
        use Note::*;
        !matches!(
            self,
            Ready(_) | Open(_) | Abandon(_) | Doubt(_) | Heeded(_) | Want(..) | Allow(..)
        )
    }

    pub fn encode(&self) -> [u8; NOTE_BYTES] {
        let mut wire = Wire::new_zeroed();
        let (kind, value) = match *self {
            Self::Ready(_) => (1, 0),
            Self::Open(_) => (2, 0),
            Self::Suspect(_, silence) => (3, silence),
            Self::Fence(_, credits) => {
                wire.credits = credits.later;
                (4, credits.next.into())
            }
            Self::Count(_, pieces) => (5, pieces),
            Self::Final(_, pieces) => (6, pieces),
            Self::Nudge => (7, 0),
            Self::Goodbye(Parting::Closed) => (8, 0),
            Self::Goodbye(Parting::Failed(ErrorKind::InvalidUsage)) => (8, 1),
            Self::Goodbye(Parting::Failed(_)) => (8, 2),
            Self::Farewell => (9, 0),
            Self::Abandon(_) => (10, 0),
            Self::Doubt(silence) => (11, silence),
            Self::Want(serial, lanes) => (12, u64::from(serial) << 8 | lanes as u64),
            Self::Allow(serial, lanes) => (13, u64::from(serial) << 8 | lanes as u64),
            Self::Unfit(serial, members) => (14, u64::from(serial) << 8 | u64::from(members)),
            Self::Heeded(serial) => (15, serial.into()),
        };
        (wire.kind, wire.value) = (kind, value.into());
        if let Some(id) = self.subject() {
            (wire.lane, wire.epoch) = (id.lane as u8, id.epoch.into());
        }
        zerocopy::transmute!(wire)
    }

    /// `None` for what is no note.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let wire = Wire::ref_from_bytes(bytes).ok()?;
        let id = LaneId {
            lane: wire.lane.into(),
            epoch: wire.epoch.get(),
        };
        let value = wire.value.get();
        let note = match (wire.kind, value) {
            (1, _) => Self::Ready(id),
            (2, _) => Self::Open(id),
            (3, _) => Self::Suspect(id, value),
            (4, _) => Self::Fence(
                id,
                CreditSet {
                    next: value as u32,
                    later: wire.credits,
                },
            ),
            (5, _) => Self::Count(id, value),
            (6, _) => Self::Final(id, value),
            (7, _) => Self::Nudge,
            (8, 0) => Self::Goodbye(Parting::Closed),
            (8, 1) => Self::Goodbye(Parting::Failed(ErrorKind::InvalidUsage)),
            (8, _) => Self::Goodbye(Parting::Failed(ErrorKind::Remote)),
            (9, _) => Self::Farewell,
            (10, _) => Self::Abandon(id),
            (11, _) => Self::Doubt(value),
            (12, _) => Self::Want((value >> 8) as u32, (value as u8).into()),
            (13, _) => Self::Allow((value >> 8) as u32, (value as u8).into()),
            (14, _) => Self::Unfit((value >> 8) as u32, value as u8),
            (15, _) => Self::Heeded(value as u32),
            _ => return None,
        };
        (id.lane < MAX_LANES).then_some(note)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_note_survives_the_wire() {
        let id = LaneId {
            lane: 127,
            epoch: 70_000,
        };
        let notes = [
            Note::Ready(id),
            Note::Open(id),
            Note::Suspect(id, 7),
            Note::Fence(id, CreditSet::new(u32::MAX - 3, |number| number % 3 == 0)),
            Note::Count(id, 1 << 40),
            Note::Final(id, 7),
            Note::Nudge,
            Note::Goodbye(Parting::Closed),
            Note::Goodbye(Parting::Failed(ErrorKind::InvalidUsage)),
            Note::Goodbye(Parting::Failed(ErrorKind::Remote)),
            Note::Farewell,
            Note::Abandon(id),
            Note::Doubt(5),
            Note::Unfit(7, 0b101),
            Note::Heeded(7),
            Note::Want(u32::MAX, MAX_LANES),
            Note::Allow(1, 4),
        ];
        for note in notes {
            assert_eq!(Note::decode(&note.encode()), Some(note));
        }
        assert_eq!(Note::decode(&[1; NOTE_BYTES - 1]), None);
    }

    #[test]
    fn a_credit_set_holds_across_the_wrap() {
        let set = CreditSet::new(u32::MAX, |number| number == 1);
        let held = [u32::MAX - 1, u32::MAX, 0, 1, 600].map(|number| set.contains(number));
        assert_eq!(held, [true, false, false, true, false]);
    }
}
