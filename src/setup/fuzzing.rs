//! Fuzzes what set-up decodes. No address that comes of it is dialled.

use std::net::{IpAddr, SocketAddr};

use braid_fuzz::Target;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::wire::{Call, Envelope, Frame, Greeting, Handle, Introduction, LaneOffer, Purpose};
use crate::device::pair_members;
use crate::harness::assert_one_line;
use crate::limits::{MAX_LANES, MAX_MEMBERS};
use crate::proto::{CreditSet, LaneId, Note, Parting};
use crate::verbs::LaneAddress;
use crate::why;

const ID: LaneId = LaneId { lane: 3, epoch: 2 };

fn members() -> [IpAddr; 2] {
    [[192, 0, 2, 1], [198, 51, 100, 1]].map(IpAddr::from)
}

pub fn handle() -> Handle {
    Handle::new(&members().map(|ip| (ip, 4660).into()), &members(), [7; 16])
}

pub const HANDLE: Target = Target {
    name: "handle",
    seeds: || vec![handle().to_bytes().into()],
    body: |input| {
        let Some(Ok(read)) = input.first_chunk().copied().map(Handle::from_bytes) else {
            return false;
        };
        assert!(input.starts_with(&read.to_bytes()) && input.starts_with(b"braid\r\n\0"));
        assert!(read.addresses().len() <= read.members.into());
        let listeners = |it: &Handle| Vec::from_iter(it.listeners().map(SocketAddr::from));
        let again = Handle::new(&listeners(&read), &read.addresses(), read.token);
        assert_eq!(listeners(&again), listeners(&read));
        assert_eq!(again.addresses(), read.addresses());
        true
    },
};

pub const GREETING: Target = Target {
    name: "greeting",
    seeds: || {
        let greet = |purpose| Greeting::new([7; 16], purpose).as_bytes().into();
        let purposes = [Purpose::Connect, Purpose::Relink, Purpose::Lane(ID)];
        purposes.map(greet).into()
    },
    body: |input| {
        let read = Greeting::read_from_prefix(input).ok();
        let read = read.filter(|_| Greeting::may_begin(input));
        let Some((read, Some(purpose))) = read.map(|(read, _)| (read, read.purpose())) else {
            return false;
        };
        assert!((0..input.len()).all(|length| Greeting::may_begin(&input[..length])));
        let mut again = Greeting::new(read.token, purpose);
        again.version = read.version;
        assert_eq!(again.purpose(), Some(purpose));
        assert_eq!(again.as_bytes()[..11], input[..11]);
        true
    },
};

pub const FRAMES: Target = Target {
    name: "set-up frames",
    seeds: || {
        let mut hello = Introduction::new("node1/mlx5_0", &members());
        (hello.lanes, hello.spare_lanes, hello.depth) = (4, 12, 128.into());
        let mut largest = Introduction::new("node2/mlx5_0", &[members(); 2].concat());
        (largest.lanes, largest.spare_lanes) = (1, MAX_LANES as u8 - 1);
        let end = LaneOffer::new(ID, 1, LaneAddress::new_zeroed());
        let decline = Frame::Decline {
            id: ID,
            passing: true,
            why: "not now".into(),
        };
        let notes = [
            Note::Ready(ID),
            Note::Fence(ID, CreditSet::new(9, |number| number % 3 == 0)),
            Note::Count(ID, 7),
            Note::Want(1, 4),
            Note::Goodbye(Parting::Closed),
        ];
        let on = |frame| Envelope::On(3, frame);
        let listener = [7; 16];
        let talks: [&[Envelope]; 6] = [
            &[
                Frame::Hello(Box::new(Call { listener, hello })),
                Frame::Established,
                Frame::Why(why::Message::Ask(why::Question::new(5))),
                Frame::Why(why::Message::Awaited(5)),
                Frame::Why(why::Message::Reply(5, why::Reply::Done(Box::default()))),
            ]
            .map(on),
            &[Frame::Welcome(Box::new(largest)), Frame::Gone].map(on),
            &[Envelope::Unknown, Envelope::Refusal("no room".into())],
            &[Envelope::Adopted(listener), on(Frame::Offer(end))],
            &[
                Frame::Answer(end),
                decline,
                Frame::Refusal("no room".into()),
            ]
            .map(on),
            &notes.map(Frame::Note).map(on),
        ];
        talks.map(encode).into()
    },
    body: |input| {
        let (frames, is_sound) = decode(input, input.len().max(1));
        frames.iter().for_each(check);
        let wire = encode(&frames);
        let (trickled, is_also_sound) = decode(input, 7);
        assert_eq!((&encode(&trickled), is_also_sound), (&wire, is_sound));
        let (again, is_sound) = decode(&wire, wire.len().max(1));
        assert!(is_sound && again.len() == frames.len());
        for (again, frame) in again.iter().zip(&frames) {
            // Text that was not UTF-8 has grown, and may have been cut.
            if text_of(frame).is_none_or(|why| why.len() <= 2000) {
                assert_eq!(format!("{again:?}"), format!("{frame:?}"));
            }
        }
        !frames.is_empty()
    },
};

fn encode(frames: &[Envelope]) -> Vec<u8> {
    let mut wire = Vec::new();
    frames.iter().for_each(|frame| frame.encode(&mut wire));
    wire
}

/// As a socket that gives `burst` bytes at a time. Also returns whether all of it could be frames.
fn decode(wire: &[u8], burst: usize) -> (Vec<Envelope>, bool) {
    let (mut frames, mut unread) = (Vec::new(), Vec::new());
    let is_sound = wire.chunks(burst).all(|chunk| {
        unread.extend(chunk);
        let mut rest = &unread[..];
        let is_sound = Envelope::decode_all(&mut rest, &mut frames).is_some();
        assert!(!is_sound || rest.len() < 2052, "a frame without an end");
        unread.drain(..unread.len() - rest.len());
        is_sound
    });
    (frames, is_sound)
}

fn text_of(envelope: &Envelope) -> Option<&String> {
    match envelope {
        Envelope::Refusal(why)
        | Envelope::On(_, Frame::Refusal(why) | Frame::Decline { why, .. }) => Some(why),
        _ => None,
    }
}

/// What the rest of set-up takes for granted.
fn check(envelope: &Envelope) {
    text_of(envelope).inspect(|why| assert_one_line(why));
    match envelope {
        Envelope::On(_, Frame::Hello(call)) => check_introduction(&call.hello),
        Envelope::On(_, Frame::Welcome(peer)) => check_introduction(peer),
        Envelope::On(_, Frame::Offer(end) | Frame::Answer(end)) => {
            assert!(end.address.mtu_bytes() <= 4096);
            assert_one_line(&end.address.to_string());
        }
        Envelope::On(_, Frame::Note(note)) => {
            assert!(note.subject().is_none_or(|id| id.lane < MAX_LANES))
        }
        _ => {}
    }
}

fn check_introduction(peer: &Introduction) {
    assert_one_line(&peer.name());
    assert!(peer.lanes > 0 && peer.all_lanes() <= MAX_LANES);
    assert!((1..=MAX_MEMBERS).contains(&peer.members.into()));
    let pairs = pair_members(&members(), &peer.addresses(), 24);
    assert!(!pairs.is_empty());
    assert!(pairs.iter().all(|pair| pair[1] < peer.members.into()));
}
