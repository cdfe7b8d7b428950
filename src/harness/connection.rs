//! Both real halves of a connection, with a script between them. It decides what the hosts call and
//! when each record arrives, and it may change, repeat, drop or forge records, so that to each half
//! its peer is well-formed and lying.

use std::collections::VecDeque;

use braid_fuzz::Step;

use super::hosts::{Hosts, TAGS};
use super::near_edge;
use crate::clock::{MICROSECOND, Nanos, SECOND, VIRTUAL_TIME, now};
use crate::limits::MAX_GROUP;
use crate::memory::Span;
use crate::proto::{Config, Half, Input, Output, Receiver, Sender, SocketState};
use crate::proto::{LaneId, Lanes, NOTE_BYTES, Note, ReceiveLanes, SendLanes};
use crate::schedule::{LaneFacts, Scheduler, Widths};
use crate::settings::Settings;

pub const SENDER: usize = 0;
pub const RECEIVER: usize = 1;

/// Enough to go round the ring of credits and past the wrap of their numbers.
const MOST_BUFFERS: usize = 1200;

/// One life of a lane, opened so that its records can be held and changed.
pub trait Wire: Sized {
    type Sending: SendLanes;
    type Receiving: ReceiveLanes<Lane = <Self::Sending as Lanes>::Lane>;

    /// What the lanes of both halves are made on.
    type Devices;

    const IS_STREAM: bool;

    fn halves(lanes: usize) -> (Self::Devices, Self::Sending, Self::Receiving);

    /// Also returns each side's end.
    fn connect(devices: &Self::Devices, id: LaneId) -> (Self, [<Self::Sending as Lanes>::Lane; 2]);

    /// Adds the whole records that a side has sent.
    fn take(&mut self, from: usize, into: &mut VecDeque<Vec<u8>>);

    /// Gives a side at most the first `most` bytes of a record, and removes those that it has had.
    /// `memory` finds a posted buffer by its key.
    fn give(
        &mut self,
        to: usize,
        record: &mut Vec<u8>,
        most: usize,
        memory: &dyn Fn(u32) -> Option<Span>,
    );

    /// A well-formed record for a side, with fields from `bytes`.
    fn forge(to: usize, bytes: [u8; 13]) -> Vec<u8>;
}

/// The first byte of a step. The second names a side, and the third a lane.
pub(super) mod deed {
    pub const RELAY: u8 = 0;
    pub const RECEIVE: u8 = 1;
    pub const SEND: u8 = 2;
    pub const TEST: u8 = 3;
    pub const TICK: u8 = 4;
    pub const TRICKLE: u8 = 5;
    pub const WAIT: u8 = 6;
    pub const STREAM: u8 = 7;
    pub const CUT: u8 = 8;
    pub const LINK: u8 = 9;
    pub const CLOSE: u8 = 10;
    // The rest are lies.
    pub const NOTE: u8 = 11;
    pub const FORGE: u8 = 12;
    pub const CHANGE: u8 = 13;
    pub const REPEAT: u8 = 14;
    pub const DROP: u8 = 15;
    /// How many there are.
    pub const COUNT: u8 = 16;
}

struct Held<W> {
    wire: W,
    /// What is on its way to each side.
    records: [VecDeque<Vec<u8>>; 2],
}

struct Play<W: Wire> {
    sender: Sender<W::Sending>,
    receiver: Receiver<W::Receiving>,
    /// After the halves, which must stop before the buffers go.
    hosts: Hosts,
    devices: W::Devices,
    lanes: Vec<Option<Held<W>>>,
    /// What the set-up socket holds for each side.
    notes: [Vec<Note>; 2],
    is_closed: [bool; 2],
}

/// Runs the same code on either half.
macro_rules! half {
    ($play:expr, $side:expr, |$half:ident| $body:expr) => {
        if $side == SENDER {
            let $half = &mut $play.sender;
            $body
        } else {
            let $half = &mut $play.receiver;
            $body
        }
    };
}

/// The first step of a script chooses the lanes and the settings.
pub fn play<W: Wire>(script: &[u8]) -> bool {
    let Some((first, steps)) = script.as_chunks().0.split_first() else {
        return false;
    };
    VIRTUAL_TIME.set(Some(1000 * SECOND));
    let mut play = Play::<W>::new(first);
    (0..3).for_each(|_| play.round());
    steps.iter().for_each(|step| play.act(step));
    (0..3).for_each(|_| play.round());
    play.check();
    VIRTUAL_TIME.set(None);
    play.hosts.received > 0
}

fn wait(time: Nanos) {
    VIRTUAL_TIME.set(VIRTUAL_TIME.get().map(|now| now + time));
}

/// Around the sizes at which a message is cut, or no longer copied.
fn size_from(class: u8, more: u8) -> u32 {
    [0, 1000, 4000, (16 << 10) - 128, 40_000][usize::from(class) % 5] + u32::from(more)
}

impl<W: Wire> Play<W> {
    fn new(&[lanes, policy, split, no_failover, spare, ..]: &Step) -> Self {
        let lanes = 1 + usize::from(lanes) % 4;
        let policy = ["adaptive", "cast", "even"][usize::from(policy) % 3];
        let (settings, _) = Settings::with(&[
            ("NCCL_BRAID_POLICY", policy),
            ("NCCL_IB_SPLIT_DATA_ON_QPS", &(split % 2).to_string()),
            ("NCCL_IB_QP_SCHED_SPLIT_DATA_MIN", "256"),
        ]);
        let spare = usize::from(spare) % lanes * usize::from(policy == "adaptive");
        let config = Config {
            failover: no_failover % 2 == 0,
            outage_timeout: 20 * SECOND,
            ..Config::alone("fuzzed", lanes - spare, lanes)
        };
        let widths = Widths {
            least: lanes - spare,
            ..Widths::fixed(lanes)
        };
        let facts = LaneFacts {
            piece_cost: MICROSECOND,
            ..LaneFacts::of_streams(vec![1000; lanes], crate::tcp::SMALLEST_PIECE)
        };
        let (devices, sending, receiving) = W::halves(lanes);
        let scheduler = Scheduler::new(&settings, &facts).on_demand(widths);
        Self {
            sender: Sender::new(sending, scheduler, config.clone()).unwrap(),
            receiver: Receiver::new(receiving, config),
            devices,
            hosts: Hosts::default(),
            lanes: (0..lanes).map(|_| None).collect(),
            notes: Default::default(),
            is_closed: [false; 2],
        }
    }

    fn act(&mut self, &[deed, side, lane, ref rest @ ..]: &Step) {
        let (side, lane) = (usize::from(side % 2), usize::from(lane) % self.lanes.len());
        let &[a, b, c, d, ..] = rest;
        wait(MICROSECOND);
        match deed % deed::COUNT {
            deed::RELAY => self.round(),
            deed::RECEIVE => {
                let buffers = 0..=usize::from(d) % MAX_GROUP;
                let buffer = |nth| ((usize::from(a) + nth) % TAGS, size_from(b, c));
                self.receive(&buffers.map(buffer).collect::<Vec<_>>());
            }
            deed::SEND => self.send(usize::from(a) % TAGS, size_from(b, c)),
            deed::TEST => _ = self.test(side, a.into()),
            deed::TICK => self.tick(side),
            deed::TRICKLE if a == 0 => self.deliver(side, lane),
            deed::TRICKLE => {
                self.records(side, lane);
                self.give(side, lane, usize::from(a) << (b % 8));
            }
            deed::WAIT => wait(MICROSECOND << (a % 26)),
            deed::STREAM => self.stream(a.into(), 1 + usize::from(b % 32), c.into()),
            deed::CUT => self.lanes[lane] = None,
            deed::LINK => {
                let link =
                    [SocketState::Up, SocketState::Lost, SocketState::Gone][usize::from(a) % 3];
                self.notes[side].clear();
                self.handle(side, Input::Socket(link));
            }
            deed::CLOSE => self.close(side),
            lie => {
                self.hosts.were_lied_to = true;
                self.lie(lie, side, lane, *rest);
            }
        }
    }

    fn lie(&mut self, deed: u8, to: usize, lane: usize, bytes: [u8; 13]) {
        let [a, b, c, d, e, f, ..] = bytes;
        if deed == deed::NOTE {
            let mut note = [f; NOTE_BYTES];
            note[..4].copy_from_slice(&[a, b, 0, 0]);
            note[4..8].copy_from_slice(&i32::from(c as i8).to_le_bytes());
            note[8..16].copy_from_slice(&near_edge(d, e).to_le_bytes());
            return self.notes[to].extend(Note::decode(&note));
        }
        let other = (lane + usize::from(b)) % self.lanes.len();
        let Some(records) = self.records(to, lane) else {
            return;
        };
        let nth = usize::from(a) % records.len().max(1);
        match (deed, records.get_mut(nth)) {
            (deed::FORGE, _) => records.push_back(W::forge(to, bytes)),
            (deed::CHANGE, Some(record)) => {
                let field = record.iter_mut().skip(b.into()).take(1 << (c % 4));
                (field.zip(near_edge(d, e).to_le_bytes())).for_each(|(byte, new)| *byte = new);
            }
            (deed::REPEAT, Some(record)) => {
                let record = record.clone();
                if let Some(records) = self.records(to, other) {
                    records.push_back(record);
                }
            }
            _ => drop(records.remove(nth)),
        }
    }

    fn receive(&mut self, buffers: &[(usize, u32)]) {
        if !self.is_closed[RECEIVER] && self.hosts.buffers() < MOST_BUFFERS {
            self.hosts.receive(&mut self.receiver, buffers);
        }
    }

    fn send(&mut self, tag: usize, size: u32) {
        if !self.is_closed[SENDER] && self.hosts.buffers() < MOST_BUFFERS {
            self.hosts.send(&mut self.sender, tag, size);
        }
    }

    fn test(&mut self, side: usize, which: usize) -> bool {
        match side {
            _ if self.is_closed[side] => false,
            SENDER => self.hosts.test_send(&mut self.sender, which),
            _ => self.hosts.test_receive(&mut self.receiver, which),
        }
    }

    fn close(&mut self, side: usize) {
        if !std::mem::replace(&mut self.is_closed[side], true) {
            half!(self, side, |half| half.close());
            if half!(self, side, |half| half.holds(None)) {
                self.tick(side);
            }
            if side == RECEIVER {
                self.hosts.on_receiver_closed();
            }
        }
    }

    /// Small messages in batches, without a tick, as a busy host sends them.
    fn stream(&mut self, count: usize, batch: usize, size: u32) {
        for _ in 0..count.min(MOST_BUFFERS.saturating_sub(self.hosts.buffers())) / batch {
            (0..batch).for_each(|_| self.receive(&[(0, size)]));
            self.hear(SENDER);
            (0..batch).for_each(|_| self.send(0, size));
            for side in [SENDER, RECEIVER, SENDER] {
                self.hear(side);
                while self.test(side, 0) {}
            }
        }
    }

    fn records(&mut self, to: usize, lane: usize) -> Option<&mut VecDeque<Vec<u8>>> {
        let Held { wire, records } = self.lanes[lane].as_mut()?;
        wire.take(1 - to, &mut records[to]);
        Some(&mut records[to])
    }

    /// Of the first record, which `records` has brought in.
    fn give(&mut self, to: usize, lane: usize, most: usize) {
        let Some(Held { wire, records }) = &mut self.lanes[lane] else {
            return;
        };
        let Some(record) = records[to].front_mut() else {
            return;
        };
        wire.give(to, record, most, &|key| self.hosts.registered(key));
        records[to].pop_front_if(|rest| rest.is_empty());
    }

    fn deliver(&mut self, to: usize, lane: usize) {
        for _ in 0..self.records(to, lane).map_or(0, |all| all.len()) {
            self.give(to, lane, usize::MAX);
        }
    }

    fn hear(&mut self, side: usize) {
        wait(10 * MICROSECOND);
        (0..self.lanes.len()).for_each(|lane| self.deliver(side, lane));
    }

    fn handle(&mut self, side: usize, input: Input<<W::Sending as Lanes>::Lane>) {
        half!(self, side, |half| half.handle(input, now()));
    }

    fn tick(&mut self, side: usize) {
        for note in std::mem::take(&mut self.notes[side]) {
            self.handle(side, Input::Note(note));
        }
        let outputs = half!(self, side, |half| {
            half.tick(now());
            std::mem::take(&mut half.common_mut().outputs)
        });
        let mut has_stopped = false;
        for output in outputs {
            match output {
                Output::Note(note) => self.notes[1 - side].extend(Note::decode(&note.encode())),
                Output::Build(order) => self.build(order.id),
                Output::Stop(id, lane) => {
                    drop(lane);
                    self.handle(side, Input::Stopped(id, Ok(())));
                    has_stopped = true;
                }
                Output::Alarm | Output::Weights(_) => {}
            }
        }
        if has_stopped {
            self.tick(side);
        }
    }

    fn build(&mut self, id: LaneId) {
        let (wire, [near, far]) = W::connect(&self.devices, id);
        self.handle(RECEIVER, Input::Built(id, far, Default::default()));
        self.handle(SENDER, Input::Built(id, near, Default::default()));
        let records = Default::default();
        self.lanes[id.lane] = Some(Held { wire, records });
    }

    /// Each side hears all that is on its way, looks after its lanes, and tests its requests.
    fn round(&mut self) {
        for side in [SENDER, RECEIVER] {
            self.hear(side);
            self.tick(side);
            while self.test(side, 0) {}
        }
    }

    fn check(&mut self) {
        self.hosts.check_memory(!W::IS_STREAM);
        for side in [SENDER, RECEIVER] {
            let failure = half!(self, side, |half| half.common().failure().cloned());
            if let Some(error) = failure.filter(|_| !self.hosts.were_lied_to) {
                assert!(!calls_peer_a_liar(&error.to_string()), "{error}");
            }
        }
    }
}

/// No fault of a path may ever look like this.
pub fn calls_peer_a_liar(error: &str) -> bool {
    let signs = [
        "fits no open receive",
        "beyond its window",
        "the peer counts",
        "the peer acknowledged",
        "the peer sent a frame",
    ];
    signs.iter().any(|sign| error.contains(sign))
}
