//! The frames of a meeting, over one non-blocking stream.
//!
//! The header, the job at the start of a `Hello`, and `Failure` are the same in every version,
//! so that ranks of different versions can be told so.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Launch, MAX_CONTRIBUTION, MAX_RANKS};
use crate::error::{Error, ErrorKind};
use crate::fork::Socket;

pub const VERSION: u16 = 2;
const MAGIC: [u8; 8] = *b"braid-mt";

/// Bytes of all contributions to one call.
const MAX_TOTAL: usize = 16 * MAX_CONTRIBUTION;
pub const MAX_ANSWER: usize = MAX_TOTAL + 4 * MAX_RANKS;
/// Bytes of a `Hello` or a `Failure`.
pub const MAX_CONTROL_BODY: usize = 4096;

pub fn max_contribution(ranks: usize) -> usize {
    MAX_CONTRIBUTION.min(MAX_TOTAL / ranks)
}

pub mod kind {
    /// To rank 0, first.
    pub const HELLO: u16 = 1;
    /// Either way: the meeting is over, with whose fault it is and why.
    pub const FAILURE: u16 = 2;
    /// From rank 0, at once after a good `HELLO`.
    pub const ADMITTED: u16 = 3;
    /// To rank 0: a contribution that only it gets.
    pub const GATHER: u16 = 4;
    /// To rank 0: a contribution for all.
    pub const ALL_GATHER: u16 = 5;
    /// From rank 0, when all have come: for `ALL_GATHER`, each contribution after its length.
    pub const ANSWER: u16 = 6;
    /// To rank 0: this rank's time is up, so say who is missing.
    pub const OVERDUE: u16 = 7;
    /// To rank 0, empty: its answer is this rank's part.
    pub const SCATTER: u16 = 8;
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    version: U16,
    kind: U16,
    length: U32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Hello {
    pub job: U64,
    pub rank: U32,
    pub size: U32,
}

pub struct Frame {
    pub version: u16,
    pub kind: u16,
    pub body: Vec<u8>,
}

/// One copy serves every channel that it is sent on.
pub type Encoded = Arc<Vec<u8>>;

pub fn encode(kind: u16, body: &[u8]) -> Encoded {
    let header = Header {
        magic: MAGIC,
        version: VERSION.into(),
        kind: kind.into(),
        length: (body.len() as u32).into(),
    };
    Arc::new([header.as_bytes(), body].concat())
}

pub fn hello(launch: &Launch) -> Encoded {
    let hello = Hello {
        job: launch.job.into(),
        rank: (launch.rank as u32).into(),
        size: (launch.size as u32).into(),
    };
    encode(kind::HELLO, hello.as_bytes())
}

pub fn failure(error: &Error) -> Encoded {
    let text = error.to_string();
    let text = &text[..text.floor_char_boundary(MAX_CONTROL_BODY - 1)];
    let is_usage = u8::from(error.kind() == ErrorKind::InvalidUsage);
    encode(kind::FAILURE, &[&[is_usage], text.as_bytes()].concat())
}

pub fn read_failure(body: &[u8]) -> Error {
    let kind = match body.first() {
        Some(1) => ErrorKind::InvalidUsage,
        _ => ErrorKind::Remote,
    };
    let text = body
        .get(1..body.len().min(MAX_CONTROL_BODY))
        .unwrap_or_default();
    let text = String::from_utf8_lossy(text).replace(char::is_control, " ");
    Error::new(kind, text)
}

pub fn pack(parts: &[Vec<u8>]) -> Vec<u8> {
    let mut body = Vec::new();
    for part in parts {
        body.extend((part.len() as u32).to_le_bytes());
        body.extend(part);
    }
    body
}

pub fn unpack(mut body: &[u8], count: usize) -> Option<Vec<Vec<u8>>> {
    let next = |_| {
        let (length, rest) = body.split_first_chunk()?;
        let part;
        (part, body) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        Some(part.to_vec())
    };
    (0..count).map(next).collect()
}

pub struct Channel {
    pub stream: Socket,
    header: Vec<u8>,
    body: Vec<u8>,
    unsent: VecDeque<Encoded>,
    /// Of the first unsent frame.
    sent: usize,
}

impl Channel {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        let stream = Socket::new(stream);
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        let keepalive = TcpKeepalive::new()
            .with_time(Duration::from_secs(15))
            .with_interval(Duration::from_secs(5))
            .with_retries(9);
        SockRef::from(&stream).set_tcp_keepalive(&keepalive)?;
        Ok(Self {
            stream,
            header: Vec::new(),
            body: Vec::new(),
            unsent: VecDeque::new(),
            sent: 0,
        })
    }

    pub fn send(&mut self, frame: Encoded) {
        self.unsent.push_back(frame);
        self.flush();
    }

    /// A broken stream is reported by `receive`, after what it still holds.
    pub fn flush(&mut self) {
        while let Some(frame) = self.unsent.front() {
            let rest = &frame[self.sent..];
            match SockRef::from(&self.stream).send_with_flags(rest, libc::MSG_NOSIGNAL) {
                Ok(count) if count < rest.len() => self.sent += count,
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return,
                _ => {
                    self.unsent.pop_front();
                    self.sent = 0;
                }
            }
        }
    }

    pub fn is_flushed(&self) -> bool {
        self.unsent.is_empty()
    }

    /// The next frame, if it is all here. Memory grows only as its bytes come.
    pub fn receive(&mut self, limit: usize) -> io::Result<Option<Frame>> {
        let whole = fill(&self.stream, &mut self.header, size_of::<Header>());
        let foreign = || io::Error::new(io::ErrorKind::InvalidData, "it does not speak braid");
        if !self.header.iter().zip(&MAGIC).all(|(got, due)| got == due) {
            return Err(foreign());
        }
        whole?;
        let Ok(header) = Header::read_from_bytes(&self.header) else {
            return Ok(None);
        };
        let length = header.length.get() as usize;
        if length > limit {
            return Err(foreign());
        }
        fill(&self.stream, &mut self.body, length)?;
        Ok((self.body.len() == length).then(|| {
            self.header.clear();
            Frame {
                version: header.version.get(),
                kind: header.kind.get(),
                body: std::mem::take(&mut self.body),
            }
        }))
    }
}

/// Reads what there is, until `buffer` holds `length` bytes.
fn fill(stream: &TcpStream, buffer: &mut Vec<u8>, length: usize) -> io::Result<()> {
    let wanted = (length - buffer.len()) as u64;
    match stream.take(wanted).read_to_end(buffer) {
        Ok(_) if buffer.len() < length => {
            Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it hung up"))
        }
        Err(cause) if cause.kind() != io::ErrorKind::WouldBlock => Err(cause),
        _ => Ok(()),
    }
}
