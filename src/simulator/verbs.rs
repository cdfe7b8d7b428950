//! Lanes that behave as queue pairs do. Pieces, credits and notes land in memory whether or not
//! the process runs, and completions are seen only by polling.

use std::cell::OnceCell;
use std::collections::{BTreeMap, VecDeque};

use super::network::{Cargo, Chunk, Lane, Packet};
use super::station::Model;
use super::world::{Place, Shared, World};
use crate::clock::{MICROSECOND, Nanos};
use crate::error::Result;
use crate::fuzzing::copy_of;
use crate::limits::MAX_REQUESTS;
use crate::transport::verbs::SendQueues;
use crate::transport::{
    Announcement, Credit, Destination, Glance, Inbox, LaneFailure, LaneId, Lanes, Message, Note,
    Pulse, ReceiveLanes, SendLanes, Target, Whole,
};

enum Completion {
    Piece(u32),
    Probe(u32),
    Control(u32),
    Received(Announcement),
    Failed,
}

/// What a NIC writes for a half. In each map a late write replaces a newer one.
#[derive(Default)]
pub struct Nic {
    completions: VecDeque<(usize, Completion)>,
    credits: BTreeMap<usize, (u32, Credit)>,
    grants: BTreeMap<usize, (u32, u32)>,
    notes: BTreeMap<Option<usize>, Note>,
}

impl World {
    fn complete(&mut self, wire: usize, side: usize, completion: Completion) {
        let place = self.wires[wire].place(side);
        let completions = &mut self.node(place).nic.completions;
        completions.push_back((wire, completion));
        self.stir_host(place);
    }

    /// The source is read anew for each transmission.
    pub fn read_source(&self, packet: &Packet) {
        if let (Cargo::Chunk(chunk), Some(loans)) = (&packet.cargo, &self.loans) {
            let Message { source, keys, .. } = chunk.message;
            let address = source.address() + u64::from(chunk.piece.0 + chunk.offset);
            let span = loans.claim(address, packet.length, keys[0], "read");
            chunk.bytes.get_or_init(|| copy_of(span));
        }
    }

    pub fn land(&mut self, wire: usize, side: usize, packet: &Packet) {
        let (place, id) = (self.wires[wire].place(side), self.wires[wire].id);
        let nic = &mut self.node(place).nic;
        match &packet.cargo {
            Cargo::Chunk(chunk) => return self.land_chunk(wire, side, chunk, packet.length),
            Cargo::Credit(number, credit) => {
                let slot = *number as usize % MAX_REQUESTS;
                nic.credits.insert(slot, (*number, (**credit).clone()));
            }
            Cargo::Grant(granted) => drop(nic.grants.insert(id.lane, (id.epoch, *granted))),
            Cargo::Note(note) => drop(nic.notes.insert(note.subject().map(|id| id.lane), *note)),
            _ => return,
        }
        self.stir_host(place);
    }

    fn land_chunk(&mut self, wire: usize, side: usize, chunk: &Chunk, length: u32) {
        let Destination::Posted { address, keys, .. } = chunk.message.destination else {
            panic!("a message left before its credit on verbs");
        };
        if let (Some(bytes), Some(loans)) = (chunk.bytes.get(), &self.loans) {
            let address = address + u64::from(chunk.piece.0 + chunk.offset);
            let target = loans.claim(address, length, keys[0], "wrote");
            target.deliver(bytes);
        }
        if chunk.offset + length == chunk.piece.1 {
            self.complete(wire, side, Completion::Received(announcement(chunk)));
        }
    }

    pub fn report_sent(&mut self, wire: usize, side: usize, packet: &Packet) {
        let kind = match packet.cargo {
            Cargo::Chunk(_) => Completion::Piece,
            Cargo::Probe => Completion::Probe,
            _ => Completion::Control,
        };
        self.complete(wire, side, kind(packet.signal.expect("it is signalled")));
    }

    pub fn report_failure(&mut self, wire: usize, side: usize) {
        match self.wires[wire].is_stream {
            true => self.stir_host(self.wires[wire].place(side)),
            false => self.complete(wire, side, Completion::Failed),
        }
    }
}

pub fn announcement(chunk: &Chunk) -> Announcement {
    let Destination::Posted { credit, buffer, .. } = chunk.message.destination else {
        panic!("an early message has no announcement");
    };
    Announcement {
        credit: credit as u16,
        buffer,
        pieces: chunk.message.pieces,
        length: chunk.piece.1,
    }
}

struct QueuePair {
    lane: Lane,
    epoch: u32,
    working: bool,
    posted: u32,
    retired: u32,
    last_signalled: u32,
    immediates: u32,
    granted: u32,
    /// What the sender was last told of `granted`.
    announced: u32,
    probed_at: Option<Nanos>,
    round_trip: Nanos,
}

pub struct QueuePairs {
    world: Shared,
    place: Place,
    pairs: Vec<Option<QueuePair>>,
    depth: u32,
    credits: BTreeMap<usize, Credit>,
    failures: VecDeque<LaneFailure>,
}

impl Model for QueuePairs {
    const CUTTING: (Nanos, u32) = (MICROSECOND, 0);

    fn new(world: Shared, place: Place, lanes: usize) -> Self {
        Self {
            world,
            place,
            pairs: (0..lanes).map(|_| None).collect(),
            depth: (MAX_REQUESTS / lanes).next_power_of_two().max(16) as u32,
            credits: BTreeMap::new(),
            failures: VecDeque::new(),
        }
    }
}

impl QueuePairs {
    fn post_control(&mut self, lane: usize, cargo: Cargo, signalled: bool) -> bool {
        let capacity = self.depth * (2 - self.place.side as u32) - 1;
        let Some(pair) = self.pairs[lane].as_mut().filter(|pair| {
            pair.working && pair.posted - pair.retired + u32::from(!signalled) < capacity
        }) else {
            return false;
        };
        let signalled = signalled || pair.posted - pair.last_signalled >= (capacity / 4).min(31);
        pair.posted += 1;
        if signalled {
            pair.last_signalled = pair.posted;
        }
        let packet = Packet {
            cargo,
            length: 0,
            signal: signalled.then_some(pair.posted),
        };
        let mut world = self.world.borrow_mut();
        world.send(pair.lane.wire, self.place.side, packet);
        true
    }

    /// Passes on each piece's completion: `None` for one that was sent.
    fn take_completions(&mut self, mut on_piece: impl FnMut(usize, Option<Announcement>, Nanos)) {
        let mut world = self.world.borrow_mut();
        while let Some((wire, completion)) = world.node(self.place).nic.completions.pop_front() {
            let lane = world.wires[wire].id.lane;
            let Some(pair) = self.pairs[lane]
                .as_mut()
                .filter(|pair| pair.lane.wire == wire)
            else {
                continue;
            };
            match completion {
                Completion::Piece(position) => {
                    pair.retired = position;
                    on_piece(lane, None, world.now);
                }
                Completion::Probe(position) => {
                    pair.retired = position;
                    let sent = pair.probed_at.take().expect("a probe was out");
                    pair.round_trip = (world.now - sent).max(1);
                }
                Completion::Control(position) => pair.retired = position,
                Completion::Received(piece) => {
                    pair.immediates += 1;
                    assert!(pair.immediates <= pair.granted, "a piece had no receive");
                    on_piece(lane, Some(piece), world.now);
                }
                Completion::Failed if std::mem::take(&mut pair.working) => {
                    self.failures.push_back(LaneFailure {
                        lane,
                        evidence: "an error completion".into(),
                        fatal: false,
                    });
                }
                Completion::Failed => {}
            }
        }
    }

    /// Takes the completion of a piece, if there is no other and it `is_wanted`.
    fn take_only(&mut self, is_wanted: impl FnOnce(&Completion) -> bool) -> Glance<(usize, u32)> {
        let mut world = self.world.borrow_mut();
        match world.node(self.place).nic.completions.make_contiguous() {
            [] => return Glance::Nothing,
            [(_, only)] if is_wanted(only) => drop(world),
            _ => return Glance::Unsure,
        }
        let mut found = Glance::Nothing;
        self.take_completions(|lane, piece, _| {
            found = Glance::Only((lane, piece.map_or(0, |piece| piece.length)))
        });
        found
    }

    fn replenish(&mut self) {
        for lane in 0..self.pairs.len() {
            let Some(pair) = self.pairs[lane].as_mut().filter(|pair| pair.working) else {
                continue;
            };
            if pair.granted - pair.immediates < self.depth - (self.depth / 4).min(32) {
                pair.granted = pair.immediates + self.depth - 1;
            }
            let granted = pair.granted;
            if granted != pair.announced
                && self.post_control(lane, Cargo::Grant(granted), false)
                && let Some(pair) = &mut self.pairs[lane]
            {
                pair.announced = granted;
            }
        }
    }
}

impl Lanes for QueuePairs {
    type Lane = Lane;

    const COPIES: bool = false;
    const PATIENCE: Nanos = SendQueues::PATIENCE;

    fn now(&self) -> Nanos {
        self.world.borrow().now
    }

    fn count(&self) -> usize {
        self.pairs.len()
    }

    fn install(&mut self, id: LaneId, lane: Lane) {
        self.pairs[id.lane] = Some(QueuePair {
            lane,
            epoch: id.epoch,
            working: true,
            posted: 0,
            retired: 0,
            last_signalled: 0,
            immediates: 0,
            granted: self.depth - 1,
            announced: self.depth - 1,
            probed_at: None,
            round_trip: 0,
        });
    }

    fn remove(&mut self, lane: usize) -> Option<Lane> {
        self.pairs[lane].take().map(|pair| pair.lane)
    }

    /// Completions that were not polled are lost.
    fn stop(&mut self, lane: usize) {
        self.pairs[lane] = None;
    }

    fn probe(&mut self, lane: usize, _full: bool) {
        let now = self.now();
        let may_probe = |pair: &QueuePair| pair.probed_at.is_none();
        if self.pairs[lane].as_ref().is_some_and(may_probe)
            && self.post_control(lane, Cargo::Probe, true)
            && let Some(pair) = &mut self.pairs[lane]
        {
            pair.probed_at = Some(now);
        }
    }

    fn pulse(&mut self, lane: usize) -> Pulse {
        let pulse = |pair: &QueuePair| Pulse {
            heard: pair.retired.into(),
            waiting: pair.posted != pair.retired,
            round_trip: pair.round_trip,
        };
        self.pairs[lane].as_ref().map(pulse).unwrap_or_default()
    }

    fn send_note(&mut self, lane: usize, note: &Note) {
        self.post_control(lane, Cargo::Note(*note), true);
    }

    fn take_notes(&mut self, into: &mut Vec<Note>) {
        let notes = std::mem::take(&mut self.world.borrow_mut().node(self.place).nic.notes);
        into.extend(notes.into_values().rev());
    }

    fn can_glance(&self) -> bool {
        true
    }

    fn has_failures(&self) -> bool {
        !self.failures.is_empty()
    }

    fn take_failure(&mut self) -> Option<LaneFailure> {
        self.failures.pop_front()
    }

    fn port_changes(&self) -> u64 {
        self.world.borrow_mut().node(self.place).port_changes
    }
}

impl SendLanes for QueuePairs {
    fn credit(&self, number: u32, into: &mut Credit) -> bool {
        let mut world = self.world.borrow_mut();
        let ring = &world.node(self.place).nic.credits;
        let slot = ring.get(&(number as usize % MAX_REQUESTS));
        let credit = slot.filter(|(held, _)| *held == number);
        credit.map(|(_, credit)| into.clone_from(credit)).is_some()
    }

    fn post(&mut self, lane: usize, message: &Message, offset: u32, length: u32) -> bool {
        let Some(pair) = &mut self.pairs[lane] else {
            return false;
        };
        let mut world = self.world.borrow_mut();
        if pair.immediates == pair.granted {
            match world.node(self.place).nic.grants.get(&lane) {
                Some(&(epoch, granted)) if epoch == pair.epoch && granted > pair.granted => {
                    pair.granted = granted;
                }
                _ => return false,
            }
        }
        if !pair.working || pair.posted - pair.retired + 4 >= 2 * self.depth {
            return false;
        }
        assert_eq!(offset % 128, 0, "a cut divides a line");
        (pair.posted, pair.immediates) = (pair.posted + 1, pair.immediates + 1);
        pair.last_signalled = pair.posted;
        let burst = world.fabric.burst;
        for start in (0..length.max(1)).step_by(burst as usize) {
            let packet = Packet {
                cargo: Cargo::Chunk(Chunk {
                    message: *message,
                    piece: (offset, length),
                    offset: start,
                    bytes: OnceCell::new(),
                }),
                length: burst.min(length - start),
                signal: (start + burst >= length).then_some(pair.posted),
            };
            world.send(pair.lane.wire, self.place.side, packet);
        }
        true
    }

    fn poll(&mut self, mut delivered: impl FnMut(usize, Nanos)) {
        self.take_completions(|lane, _, now| delivered(lane, now));
    }

    fn glance(&mut self) -> Glance<usize> {
        let glance = self.take_only(|completion| matches!(completion, Completion::Piece(_)));
        glance.map(|(lane, _)| lane)
    }
}

impl ReceiveLanes for QueuePairs {
    fn store_credit(&mut self, number: u32, targets: impl ExactSizeIterator<Item = Target>) {
        let slot = number as usize % MAX_REQUESTS;
        self.credits.insert(slot, targets.collect());
    }

    fn post_credit(&mut self, lane: usize, number: u32, _urgent: bool) -> bool {
        let credit = self.credits[&(number as usize % MAX_REQUESTS)].clone();
        self.post_control(lane, Cargo::Credit(number, credit.into()), false)
    }

    fn poll(&mut self, inbox: &mut impl Inbox) -> Result<()> {
        let mut outcome = Ok(());
        self.take_completions(|lane, piece, _| {
            let arrived = inbox.arrived(lane, piece.expect("a receiver sends no piece"));
            outcome = std::mem::replace(&mut outcome, Ok(())).and(arrived);
        });
        self.replenish();
        outcome
    }

    fn glance(&mut self, &Whole { credit, below }: &Whole) -> Glance<(usize, u32)> {
        let glance = self.take_only(|completion| {
            matches!(completion, Completion::Received(piece)
                if (piece.credit, piece.buffer, piece.pieces) == (credit, 0, 1) && piece.length < below)
        });
        self.replenish();
        glance
    }
}
