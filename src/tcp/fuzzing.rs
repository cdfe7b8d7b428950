//! Fuzzes the real streams under the real halves. Each lane is two socket pairs with the script
//! between them.

use std::collections::VecDeque;
use std::io::{ErrorKind, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use braid_fuzz::Target;
use socket2::SockRef;
use zerocopy::{FromBytes, IntoBytes};

use super::frame::{self, HEADER_BYTES, Header};
use super::receive::ReceiveStreams;
use super::send::SendStreams;
use super::stream::Stream;
use crate::fork::Socket;
use crate::harness::connection::{Wire, play};
use crate::harness::near_edge;
use crate::harness::scripts::seeds;
use crate::memory::Span;
use crate::proto::LaneId;

pub const TCP: Target = Target {
    name: "tcp",
    seeds,
    body: play::<Relay>,
};

/// A forged header may claim more, but no more follows it.
const LONGEST_FORGERY: usize = 160 << 10;

/// For each side, the far end of its stream, and the start of a frame that was read from it.
struct Relay([(UnixStream, Vec<u8>); 2]);

impl Wire for Relay {
    type Sending = SendStreams;
    type Receiving = ReceiveStreams;
    type Devices = ();

    const IS_STREAM: bool = true;

    fn halves(lanes: usize) -> ((), SendStreams, ReceiveStreams) {
        let sending = SendStreams::new(lanes, Some(0)).unwrap();
        let receiving = ReceiveStreams::new(lanes, Some(0), Box::new(drop));
        ((), sending, receiving.unwrap())
    }

    fn connect(_: &(), _: LaneId) -> (Self, [Stream; 2]) {
        let [(near, to_near), (far, to_far)] = [(); 2].map(|()| {
            let (own, relayed) = UnixStream::pair().unwrap();
            relayed.set_nonblocking(true).unwrap();
            let own = Socket::new(OwnedFd::from(own).into());
            (Stream::new(own), (relayed, Vec::new()))
        });
        (Self([to_near, to_far]), [near, far])
    }

    fn take(&mut self, from: usize, into: &mut VecDeque<Vec<u8>>) {
        let (stream, unread) = &mut self.0[from];
        // It ends in an error whenever the stream is open, and keeps what it has read.
        let _ = stream.read_to_end(unread);
        let mut rest = &unread[..];
        while let Ok((header, _)) = Header::read_from_prefix(rest)
            && let Some(frame) = rest.split_off(..HEADER_BYTES + header.length.get() as usize)
        {
            into.push_back(frame.into());
        }
        unread.drain(..unread.len() - rest.len());
    }

    fn give(
        &mut self,
        to: usize,
        frame: &mut Vec<u8>,
        most: usize,
        _: &dyn Fn(u32) -> Option<Span>,
    ) {
        let bytes = &frame[..most.min(frame.len())];
        match SockRef::from(&self.0[to].0).send_with_flags(bytes, libc::MSG_NOSIGNAL) {
            Ok(count) => drop(frame.drain(..count)),
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => {}
            Err(_) => frame.clear(),
        }
    }

    fn forge(_: usize, [kind, buffer, pieces, rest @ ..]: [u8; 13]) -> Vec<u8> {
        let [credit, length, offset, tag, number]: [u32; 5] =
            std::array::from_fn(|nth| near_edge(rest[2 * nth], rest[2 * nth + 1]) as u32);
        let start = u32::from_le_bytes([kind % 8, kind / 8, buffer, pieces]);
        let header = [start, length, credit, offset, tag, number].map(u32::to_le);
        let item = match kind % 8 {
            frame::CREDIT => vec![offset, tag],
            frame::ACKNOWLEDGEMENTS => vec![buffer.into(), pieces.into(), credit, number],
            _ => vec![start >> 16, tag, offset, number],
        };
        let item: Vec<u8> = item.into_iter().flat_map(u32::to_le_bytes).collect();
        let length = (length as usize).min(LONGEST_FORGERY);
        let body = item.repeat(length.div_ceil(item.len()));
        [header.as_bytes(), &body[..length]].concat()
    }
}
