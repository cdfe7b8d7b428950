//! The frames of a set-up socket.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::handle::Token;
use super::introduction::Introduction;
use crate::proto::{LaneId, Note};
use crate::text::printable;
use crate::verbs::LaneAddress;
use crate::why;

/// One end of a verbs lane, as an offer or an answer describes it.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct LaneOffer {
    id: WireLaneId,
    /// The member of the other end's device that it is meant for.
    pub for_member: U32,
    /// Its connection stands still until it is built.
    pub is_urgent: u8,
    pub address: LaneAddress,
}

impl LaneOffer {
    pub fn new(id: LaneId, for_member: usize, address: LaneAddress) -> Self {
        Self {
            id: id.into(),
            for_member: (for_member as u32).into(),
            is_urgent: 0,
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

/// A sender's first words.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub listener: Token,
    pub hello: Introduction,
}

/// What one half says to the other on their circuit.
#[derive(Clone, Debug)]
pub enum Frame {
    Hello(Box<Call>),
    Welcome(Box<Introduction>),
    /// This end will not have the connection, and why.
    Refusal(String),
    /// This end of the circuit is no more, or never was.
    Gone,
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
    /// For `braid why`, as JSON.
    Why(why::Message),
}

/// What a set-up socket's stream carries after its greeting: a length, a kind, and a body.
#[derive(Clone, Debug)]
pub enum Envelope {
    /// The listener will not have this stream, and why.
    Refusal(String),
    /// Nobody here has the greeting's token.
    Unknown,
    /// The stream belongs to the socket that has this token.
    Adopted(Token),
    /// With the number of its circuit.
    On(u64, Frame),
}

const HEADER: usize = 4;
const MAX_BODY: usize = why::MAX_MESSAGE;
const LAST_KIND: u16 = 13;

fn text(bytes: &[u8]) -> String {
    printable(&String::from_utf8_lossy(bytes))
}

impl Frame {
    fn encode(&self) -> (u16, Vec<u8>) {
        match self {
            Self::Hello(call) => (1, [&call.listener, call.hello.as_bytes()].concat()),
            Self::Welcome(introduction) => (2, introduction.as_bytes().into()),
            Self::Offer(end) => (6, end.as_bytes().into()),
            Self::Answer(end) => (7, end.as_bytes().into()),
            Self::Decline { id, passing, why } => {
                let id = WireLaneId::from(*id);
                (
                    8,
                    [id.as_bytes(), passing.as_bytes(), why.as_bytes()].concat(),
                )
            }
            Self::Established => (9, Vec::new()),
            Self::Note(note) => (10, note.encode().into()),
            Self::Refusal(why) => (11, why.as_bytes().into()),
            Self::Gone => (12, Vec::new()),
            Self::Why(message) => (13, serde_json::to_vec(message).unwrap_or_default()),
        }
    }

    fn decode(kind: u16, body: &[u8]) -> Option<Self> {
        Some(match kind {
            1 => {
                let (&listener, hello) = body.split_first_chunk()?;
                let hello = Introduction::decode(hello)?;
                Self::Hello(Box::new(Call { listener, hello }))
            }
            2 => Self::Welcome(Box::new(Introduction::decode(body)?)),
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
            11 => Self::Refusal(text(body)),
            12 => Self::Gone,
            13 => Self::Why(serde_json::from_slice(body).ok()?),
            _ => return None,
        })
    }
}

impl Envelope {
    pub fn is_dismissal(&self) -> bool {
        matches!(self, Self::Unknown | Self::Refusal(_))
    }

    pub fn encode(&self, into: &mut Vec<u8>) {
        let (kind, mut body): (u16, Vec<u8>) = match self {
            Self::Refusal(why) => (3, why.as_bytes().into()),
            Self::Unknown => (4, Vec::new()),
            Self::Adopted(token) => (5, token.into()),
            Self::On(circuit, frame) => {
                let (kind, body) = frame.encode();
                (kind, [&circuit.to_le_bytes()[..], &body].concat())
            }
        };
        body.truncate(MAX_BODY);
        into.extend(
            [body.len() as u16, kind]
                .map(u16::to_le_bytes)
                .as_flattened(),
        );
        into.extend(body);
    }

    /// Takes the whole ones from the front of `bytes`. `None` if they cannot be envelopes.
    pub fn decode_all(bytes: &mut &[u8], into: &mut Vec<Self>) -> Option<()> {
        while let Ok(([length, kind], rest)) = <[U16; HEADER / 2]>::read_from_prefix(bytes) {
            // Another protocol shows in the header, and its "body" may never come.
            let is_ours = |&length: &usize| length <= MAX_BODY && kind.get() <= LAST_KIND;
            let length = Some(usize::from(length.get())).filter(is_ours)?;
            let Some((body, rest)) = rest.split_at_checked(length) else {
                break;
            };
            *bytes = rest;
            into.push(match kind.get() {
                3 => Self::Refusal(text(body)),
                4 => Self::Unknown,
                5 => Self::Adopted(body.try_into().ok()?),
                kind => {
                    let (circuit, body) = U64::read_from_prefix(body).ok()?;
                    Self::On(circuit.get(), Frame::decode(kind, body)?)
                }
            });
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn envelopes_wait_for_their_end_and_unknown_ones_are_refused() {
        let decode = |mut bytes: &[u8]| {
            let mut envelopes = Vec::new();
            Envelope::decode_all(&mut bytes, &mut envelopes).map(|()| (envelopes, bytes.len()))
        };
        assert!(decode(&[1, 0, 99, 0, 42]).is_none() && decode(b"GET / HTTP/1.1").is_none());
        let mut wire = Vec::new();
        Envelope::Refusal("no\nroom".into()).encode(&mut wire);
        assert_eq!(wire[..HEADER], [7, 0, 3, 0], "every release must read this");
        assert!(matches!(decode(&wire[..10]), Some((none, 10)) if none.is_empty()));
        let (whole, _) = decode(&wire).unwrap();
        assert!(matches!(&whole[..], [Envelope::Refusal(why)] if why == "no?room"));
    }
}
