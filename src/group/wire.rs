//! What the members of a group say to each other.
//!
//! A step of a collective is a tagged message of bare elements. Its 64 bits of completion data are
//! the call's stamp, so that members in different calls notice.

use std::fmt;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Element, Group, Reduction};
use crate::endpoint::Address;
use crate::error::{Error, ErrorKind, Result, error};
use crate::launch::fingerprint;

pub const VERSION: u32 = 2;

/// What each rank brings to the meeting. The version comes first in every version.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Introduction {
    pub version: U32,
    pub context: U32,
    /// Rank 0's goes into every tag, so that nothing left by an earlier job on a context matches.
    pub salt: U32,
    pub address: [u8; Address::BYTES],
}

impl Introduction {
    pub fn decode(rank: usize, bytes: &[u8]) -> Result<Self> {
        match bytes.first_chunk().copied().map(u32::from_le_bytes) {
            Some(theirs) if theirs != VERSION => Err(error!(
                InvalidUsage,
                "rank {rank} makes its job by version {theirs} of braid's protocol, and this rank by version {VERSION}; all ranks must run one release and make the same call"
            )),
            _ => Self::read_from_bytes(bytes)
                .map_err(|_| error!(InvalidUsage, "rank {rank} is not making a job")),
        }
    }
}

/// In place of a group in a tag: notices, and a message that is never sent.
pub const NOTICES: Group = Group(Group::ALL.0 + 1);
pub const SILENCE: Group = Group(Group::ALL.0 + 2);

pub fn tag(salt: u32, group: Group) -> u64 {
    u64::from(salt) << 33 | group.0
}

/// `None` if the tag is another job's.
pub fn group_of(salt: u32, tag: u64) -> Option<Group> {
    let group = Group(tag % (1 << 33));
    (self::tag(salt, group) == tag).then_some(group)
}

/// A collective and its arguments, as far as all members must agree on them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    Commit {
        membership: u64,
    },
    Barrier,
    Allreduce {
        /// `None` is a user's function.
        reduction: Option<Reduction>,
        scalar: u8,
        element_bytes: usize,
        elements: usize,
    },
}

impl Call {
    pub fn allreduce<T: Element>(reduction: Option<Reduction>, elements: usize) -> Self {
        Self::Allreduce {
            reduction,
            scalar: T::CODE,
            element_bytes: size_of::<T>(),
            elements,
        }
    }

    /// `sequence` counts the group's earlier collectives.
    pub fn stamp(self, sequence: u64) -> u64 {
        let (kind, detail) = match self {
            Self::Commit { membership } => (1, membership),
            Self::Barrier => (2, 0),
            Self::Allreduce {
                reduction,
                scalar,
                element_bytes,
                elements,
            } => {
                let kind = match reduction {
                    None => 3,
                    Some(Reduction::Min) => 4,
                    Some(Reduction::Max) => 5,
                    Some(Reduction::Sum) => 6,
                };
                let element = (element_bytes as u64) << 16 | u64::from(scalar) << 8;
                (element | kind, elements as u64)
            }
        };
        fingerprint([kind, detail].into_iter().flat_map(u64::to_le_bytes)).wrapping_add(sequence)
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Commit { .. } => f.write_str("a commit"),
            Self::Barrier => f.write_str("a barrier"),
            Self::Allreduce {
                reduction,
                element_bytes,
                elements,
                ..
            } => {
                write!(f, "an allreduce of {elements} × {element_bytes} bytes by ")?;
                match reduction {
                    Some(reduction) => write!(f, "{reduction:?}"),
                    None => f.write_str("a function"),
                }
            }
        }
    }
}

pub fn membership(ranks: &[usize]) -> u64 {
    fingerprint(ranks.iter().flat_map(|&rank| (rank as u32).to_le_bytes()))
}

pub const MAX_NOTICE: usize = 1024;

/// A message outside the steps of a collective.
#[derive(Clone, Debug)]
pub struct Notice {
    pub group: Group,
    pub sender: usize,
    pub news: News,
}

#[derive(Clone, Debug)]
pub enum News {
    /// The sender is committing these members, and the receiver is the next of them.
    Proposal { membership: u64 },
    /// The sender will not finish this collective or any later one.
    Failure { sequence: u64, error: Error },
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct NoticeHeader {
    kind: U32,
    sender: U32,
    group: U64,
    value: U64,
}

impl Notice {
    pub fn encode(&self) -> Vec<u8> {
        let (kind, value, text) = match &self.news {
            News::Proposal { membership } => (1, *membership, String::new()),
            News::Failure { sequence, error } => {
                let is_usage = error.kind() == ErrorKind::InvalidUsage;
                (2 + u32::from(is_usage), *sequence, error.to_string())
            }
        };
        let header = NoticeHeader {
            kind: kind.into(),
            sender: (self.sender as u32).into(),
            group: self.group.0.into(),
            value: value.into(),
        };
        let text = &text[..text.floor_char_boundary(MAX_NOTICE - size_of::<NoticeHeader>())];
        [header.as_bytes(), text.as_bytes()].concat()
    }

    pub fn decode(bytes: &[u8], ranks: usize) -> Result<Self> {
        let broken = || error!(Remote, "a rank broke the protocol with a damaged notice");
        let (header, text) = NoticeHeader::read_from_prefix(bytes).map_err(|_| broken())?;
        if header.sender.get() as usize >= ranks {
            return Err(broken());
        }
        let text = String::from_utf8_lossy(text).replace(char::is_control, " ");
        let failure = |kind| News::Failure {
            sequence: header.value.get(),
            error: Error::new(kind, &text),
        };
        let news = match header.kind.get() {
            1 => News::Proposal {
                membership: header.value.get(),
            },
            2 => failure(ErrorKind::Remote),
            3 => failure(ErrorKind::InvalidUsage),
            _ => return Err(broken()),
        };
        Ok(Self {
            group: Group(header.group.get()),
            sender: header.sender.get() as usize,
            news,
        })
    }
}

pub fn disagreement(group: Group, one: usize, other: usize) -> Error {
    let (low, high) = (one.min(other), one.max(other));
    error!(
        InvalidUsage,
        "ranks {low} and {high} disagree about the members of {group}"
    )
}
