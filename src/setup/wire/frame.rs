//! The frames of a set-up socket.

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::introduction::Introduction;
use crate::proto::{LaneId, Note};
use crate::text::printable;
use crate::verbs::LaneAddress;

/// One end of a verbs lane, as an offer or an answer describes it.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct LaneOffer {
    id: WireLaneId,
    /// The member of the other end's device that it is meant for.
    pub for_member: U32,
    pub address: LaneAddress,
}

impl LaneOffer {
    pub fn new(id: LaneId, for_member: usize, address: LaneAddress) -> Self {
        Self {
            id: id.into(),
            for_member: (for_member as u32).into(),
            address,
        }
    }

    pub fn id(&self) -> LaneId {
        self.id.into()
    }
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct WireLaneId {
    lane: U32,
    epoch: U32,
}

impl From<LaneId> for WireLaneId {
    fn from(id: LaneId) -> Self {
        Self {
            lane: (id.lane as u32).into(),
            epoch: id.epoch.into(),
        }
    }
}

impl From<WireLaneId> for LaneId {
    fn from(id: WireLaneId) -> Self {
        Self {
            lane: id.lane.get() as usize,
            epoch: id.epoch.get(),
        }
    }
}

/// What a set-up socket carries after its greeting: a length, a kind, and a body.
#[derive(Clone, Debug)]
pub enum Frame {
    Hello(Introduction),
    Welcome(Introduction),
    /// The receiver will not have this connection, and why.
    Refusal(String),
    /// Nobody here has the greeting's token.
    Unknown,
    /// Answers a stream that replaces the set-up socket.
    Adopted,
    Offer(LaneOffer),
    Answer(LaneOffer),
    /// The receiver cannot build this lane. If the cause is `passing`, the offer may be made again.
    Decline {
        id: LaneId,
        passing: bool,
        why: String,
    },
    /// The sender has the lanes that it will start with.
    Established,
    Note(Note),
}

const FRAME_HEADER: usize = 4;
const MAX_BODY: usize = 2048;

impl Frame {
    pub fn encode(&self, into: &mut Vec<u8>) {
        let (kind, mut body): (u16, Vec<u8>) = match self {
            Self::Hello(introduction) => (1, introduction.as_bytes().into()),
            Self::Welcome(introduction) => (2, introduction.as_bytes().into()),
            Self::Refusal(why) => (3, why.as_bytes().into()),
            Self::Unknown => (4, Vec::new()),
            Self::Adopted => (5, Vec::new()),
            Self::Offer(end) => (6, end.as_bytes().into()),
            Self::Answer(end) => (7, end.as_bytes().into()),
            Self::Decline { id, passing, why } => (
                8,
                [
                    WireLaneId::from(*id).as_bytes(),
                    passing.as_bytes(),
                    why.as_bytes(),
                ]
                .concat(),
            ),
            Self::Established => (9, Vec::new()),
            Self::Note(note) => (10, note.encode().into()),
        };
        body.truncate(MAX_BODY);
        into.extend(
            [body.len() as u16, kind]
                .map(u16::to_le_bytes)
                .as_flattened(),
        );
        into.extend(body);
    }

    /// Takes the whole frames from the front of `bytes`. `None` if they cannot be frames.
    pub fn decode_all(bytes: &mut &[u8], into: &mut Vec<Self>) -> Option<()> {
        while let Ok(([length, kind], rest)) = <[U16; FRAME_HEADER / 2]>::read_from_prefix(bytes) {
            let length = Some(usize::from(length.get())).filter(|&length| length <= MAX_BODY)?;
            let Some((body, rest)) = rest.split_at_checked(length) else {
                break;
            };
            *bytes = rest;
            let text = |bytes| printable(&String::from_utf8_lossy(bytes));
            let introduction = || Introduction::decode(body);
            into.push(match kind.get() {
                1 => Self::Hello(introduction()?),
                2 => Self::Welcome(introduction()?),
                3 => Self::Refusal(text(body)),
                4 => Self::Unknown,
                5 => Self::Adopted,
                6 => Self::Offer(LaneOffer::read_from_bytes(body).ok()?),
                7 => Self::Answer(LaneOffer::read_from_bytes(body).ok()?),
                8 => {
                    let (id, rest) = WireLaneId::read_from_prefix(body).ok()?;
                    let (&passing, why) = rest.split_first()?;
                    Self::Decline {
                        id: id.into(),
                        passing: passing != 0,
                        why: text(why),
                    }
                }
                9 => Self::Established,
                10 => Self::Note(Note::decode(body)?),
                _ => return None,
            });
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_wait_for_their_end_and_unknown_ones_are_refused() {
        assert_eq!(
            Frame::decode_all(&mut &[1, 0, 99, 0, 42][..], &mut Vec::new()),
            None
        );
        let mut wire = Vec::new();
        Frame::Refusal("no\nroom".into()).encode(&mut wire);
        let (mut frames, mut short) = (Vec::new(), &wire[..wire.len() - 1]);
        assert_eq!(Frame::decode_all(&mut short, &mut frames), Some(()));
        assert_eq!((frames.len(), short.len()), (0, wire.len() - 1));
        assert_eq!(Frame::decode_all(&mut &wire[..], &mut frames), Some(()));
        assert!(matches!(&frames[..], [Frame::Refusal(why)] if why == "no?room"));
        assert_eq!(
            Frame::decode_all(&mut &b"GET / HTTP/1.1"[..], &mut frames),
            None
        );
    }
}
