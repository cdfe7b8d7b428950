//! Lanes that behave as TCP streams do. Bytes move between the host's memory and the kernel only
//! during a call, a piece may be half read, and only the receiving process acknowledges it.

use std::cell::OnceCell;
use std::collections::{BTreeMap, VecDeque};

use super::model::Model;
use super::network::{Cargo, Chunk, Lane, Packet};
use super::world::{Place, Shared, Thread, World};
use crate::clock::{self, MICROSECOND, Nanos};
use crate::error::Result;
use crate::harness::copy_of;
use crate::lane_set::LaneSet;
use crate::memory::Span;
use crate::proto::{
    CREDIT_SPAN, Credit, LaneFailure, LaneId, Lanes, Ledger, MAX_COPIES, Message, Note, Occasion,
    Pulse, Receive, ReceiveLanes, SendLanes,
};
use crate::schedule::{LaneFacts, Widths};
use crate::tcp::{
    CopyLanes, Destination, EarlyMatcher, Header, Hold, SMALLEST_PIECE, SendStreams, WINDOW_BYTES,
};

const CREDIT_DELAY: Nanos = 200 * MICROSECOND;

struct Stream {
    lane: Lane,
    /// A piece that the kernel has not wholly taken, and the frames behind it.
    writing: Option<Chunk>,
    queued: Vec<Cargo>,
    /// Where the piece that is being read goes, and the loan that this was.
    landing: (Span, Option<u32>),
    has_failed: bool,
}

/// Pieces of one life of a lane.
#[derive(Clone, Copy, Default)]
struct Tally {
    epoch: u32,
    arrived: u64,
    reported: u64,
}

/// What the sender has not been told.
#[derive(Default)]
struct Debt {
    urgent: bool,
    frames: usize,
    bytes: u32,
    credits: Option<(usize, Nanos)>,
    unacknowledged: LaneSet,
}

pub struct Streams {
    world: Shared,
    place: Place,
    streams: Vec<Option<Stream>>,
    tallies: Vec<Tally>,
    hold: Hold,
    /// The newest credit, if the sender can do without it for now.
    unneeded: Option<u32>,
    debt: Debt,
    credits: BTreeMap<usize, (u32, Credit)>,
    notes: Vec<Note>,
    failures: VecDeque<LaneFailure>,
}

impl Model for Streams {
    const IS_STREAM: bool = true;

    fn facts(megabits: Vec<u32>, hashes_lanes: bool) -> LaneFacts {
        LaneFacts {
            hashes_lanes,
            ..LaneFacts::of_streams(megabits, SMALLEST_PIECE)
        }
    }

    fn lane(_: &World, end: Lane) -> Lane {
        end
    }

    fn half(world: &Shared, place: Place, widths: Widths) -> Self {
        let lanes = widths.places;
        Self {
            world: world.clone(),
            hold: Hold::new().unwrap(),
            unneeded: None,
            place,
            streams: (0..lanes).map(|_| None).collect(),
            tallies: vec![Tally::default(); lanes],
            debt: Debt::default(),
            credits: BTreeMap::new(),
            notes: Vec::new(),
            failures: VecDeque::new(),
        }
    }
}

impl Stream {
    fn flush(&mut self, world: &mut World) {
        let Lane { wire, side, .. } = self.lane;
        let packet = |cargo, length| Packet {
            cargo,
            length,
            signal: None,
        };
        while let Some(rest) = &mut self.writing {
            let limit = world.fabric.socket_buffer;
            let end = world.end(wire, side);
            if end.closed || end.unacknowledged_bytes >= limit {
                return;
            }
            let length = world.fabric.burst.min(rest.piece.1 - rest.offset);
            let chunk = Chunk {
                bytes: OnceCell::new(),
                ..*rest
            };
            if let Some(loans) = &world.loans {
                let source = rest.message.source.part(rest.piece.0 + rest.offset, length);
                let source = source.expect("a piece lies within its message");
                if rest.message.destination.copy.is_none() {
                    loans.claim(source.address(), length, rest.message.keys[0], "read");
                }
                chunk.bytes.get_or_init(|| copy_of(source));
            }
            world.send(wire, side, packet(Cargo::Chunk(chunk), length));
            rest.offset += length;
            self.writing.take_if(|rest| rest.offset == rest.piece.1);
        }
        for cargo in self.queued.drain(..) {
            world.send(wire, side, packet(cargo, 0));
        }
    }

    /// Returns whether that was the end of the piece.
    fn read_chunk(
        &mut self,
        world: &World,
        chunk: &Chunk,
        length: u32,
        locate: impl FnOnce() -> Result<Span>,
    ) -> Result<bool> {
        let (loans, whole) = (world.loans.as_ref(), chunk.piece.1);
        if chunk.offset == 0 {
            let span = locate()?;
            let serial = loans.and_then(|loans| loans.serial(span.address(), whole));
            let is_posted = chunk.message.destination.early.is_none();
            self.landing = (span, is_posted.then_some(serial.unwrap_or(0)));
        }
        if let (Some(bytes), Some(loans)) = (chunk.bytes.get(), loans) {
            let target = self.landing.0.after(chunk.offset as usize);
            if let Some(serial) = self.landing.1 {
                loans.claim(target.address(), length, serial, "wrote");
            }
            target.deliver(bytes);
        }
        Ok(chunk.offset + length == whole)
    }
}

impl Streams {
    fn flush(&mut self, lane: usize) {
        if let Some(stream) = &mut self.streams[lane] {
            stream.flush(&mut self.world.borrow_mut());
        }
    }

    fn queue(&mut self, lane: usize, cargo: Cargo) -> bool {
        let stream = self.streams[lane].as_mut();
        stream.map(|stream| stream.queued.push(cargo)).is_some()
    }

    fn advance(&mut self, mut ledger: Option<&mut Ledger>) -> Result<()> {
        let world = &mut *self.world.borrow_mut();
        for (lane, stream) in self.streams.iter_mut().enumerate() {
            let Some(stream) = stream.as_mut().filter(|stream| !stream.has_failed) else {
                continue;
            };
            if stream.writing.is_some() {
                stream.flush(world);
            }
            let Lane { wire, side, .. } = stream.lane;
            let mut has_ended = world.end(wire, side).was_reset;
            while let Some(packet) = world.end(wire, side).unread.pop_front() {
                world.end(wire, side).unread_bytes -= packet.length;
                world.transmit(wire, 1 - side);
                match &packet.cargo {
                    Cargo::Chunk(chunk) => {
                        let ledger = ledger.as_deref_mut().expect("a receiver sends no piece");
                        let header = Header::of_piece(&chunk.message, chunk.piece.0, chunk.piece.1);
                        let locate = || self.hold.locate(ledger, &header);
                        if !stream.read_chunk(world, chunk, packet.length, locate)? {
                            continue;
                        }
                        self.hold.on_arrived(ledger, lane, &header)?;
                        self.tallies[lane].arrived += 1;
                        self.debt.unacknowledged.insert(lane);
                        self.debt.urgent |= header.is_awaited();
                        self.debt.frames += 1;
                        self.debt.bytes = self.debt.bytes.saturating_add(chunk.piece.1);
                    }
                    Cargo::Credit(number, credit) => {
                        let slot = *number as usize % CREDIT_SPAN;
                        self.credits.insert(slot, (*number, (**credit).clone()));
                    }
                    Cargo::Acknowledgements(list) => {
                        for &(id, pieces) in list {
                            let tally = &mut self.tallies[id.lane];
                            if tally.epoch == id.epoch {
                                tally.arrived = tally.arrived.max(pieces);
                            }
                        }
                    }
                    Cargo::Note(note) => self.notes.push(*note),
                    Cargo::EndOfStream => has_ended = true,
                    Cargo::Probe | Cargo::Write(_) => {}
                }
            }
            if has_ended {
                stream.has_failed = true;
                self.failures.push_back(LaneFailure {
                    lane,
                    evidence: "the stream has ended".into(),
                    fatal: false,
                });
            }
        }
        Ok(())
    }
}

impl Lanes for Streams {
    type Lane = Lane;

    const PATIENCE: Nanos = SendStreams::PATIENCE;

    fn now() -> Nanos {
        clock::now()
    }

    fn count(&self) -> usize {
        self.streams.len()
    }

    fn install(&mut self, id: LaneId, lane: Lane) {
        self.streams[id.lane] = Some(Stream {
            lane,
            writing: None,
            queued: Vec::new(),
            landing: Default::default(),
            has_failed: false,
        });
        self.tallies[id.lane] = Tally {
            epoch: id.epoch,
            ..Tally::default()
        };
    }

    fn remove(&mut self, lane: usize) -> Option<Lane> {
        self.streams[lane].take().map(|stream| stream.lane)
    }

    fn on_fence(&mut self, lane: usize) {
        if let Some(Stream { lane, .. }) = &self.streams[lane] {
            self.world
                .borrow_mut()
                .end(lane.wire, lane.side)
                .resets_on_close = true;
        }
        (self.debt.unacknowledged, self.debt.urgent) = (LaneSet::all(self.count()), true);
    }

    fn probe(&mut self, lane: usize, _full: bool) {
        let is_clear = |stream: &Stream| stream.writing.is_none();
        if self.streams[lane].as_ref().is_some_and(is_clear) {
            self.queue(lane, Cargo::Probe);
            self.flush(lane);
        }
    }

    fn pulse(&mut self, lane: usize) -> Pulse {
        let Some(Stream { lane, .. }) = &self.streams[lane] else {
            return Pulse::default();
        };
        let mut world = self.world.borrow_mut();
        let path = world.path_of(lane.wire);
        let round_trip = 2 * path.delay;
        let answers_probes = world.is_sound(lane.wire);
        let is_excused = world.window_is_full(lane.wire, lane.side) && answers_probes;
        let end = world.end(lane.wire, lane.side);
        Pulse {
            heard: end.acknowledged,
            waiting: !end.unacknowledged.is_empty() && !is_excused,
            round_trip,
            queueing: 0,
        }
    }

    fn send_note(&mut self, lane: usize, note: &Note) {
        self.queue(lane, Cargo::Note(*note));
        self.flush(lane);
    }

    fn take_notes(&mut self, into: &mut Vec<Note>) {
        into.append(&mut self.notes);
    }

    fn has_failures(&self) -> bool {
        !self.failures.is_empty()
    }

    fn take_failure(&mut self) -> Option<LaneFailure> {
        self.failures.pop_front()
    }
}

impl SendLanes for Streams {
    type Destination = Destination;
    type Matcher = EarlyMatcher;

    const ATTEMPT: Nanos = SendStreams::ATTEMPT;
    const SLOW_POSTS: bool = true;

    fn credit(&self, number: u32, into: &mut Credit) -> bool {
        let slot = self.credits.get(&(number as usize % CREDIT_SPAN));
        let credit = slot.filter(|(held, _)| *held == number);
        credit.map(|(_, credit)| into.clone_from(credit)).is_some()
    }

    fn post(
        &mut self,
        lane: usize,
        message: &Message<Destination>,
        offset: u32,
        length: u32,
    ) -> bool {
        let stream = self.streams[lane].as_mut();
        let Some(stream) = stream.filter(|stream| stream.writing.is_none()) else {
            return false;
        };
        stream.writing = Some(Chunk {
            message: *message,
            piece: (offset, length),
            offset: 0,
            bytes: OnceCell::new(),
        });
        self.flush(lane);
        true
    }

    fn poll(&mut self, mut delivered: impl FnMut(usize)) {
        self.fetch_credits();
        for (lane, tally) in self.tallies.iter_mut().enumerate() {
            if self.streams[lane].is_some() {
                (tally.reported..tally.arrived).for_each(|_| delivered(lane));
                tally.reported = tally.arrived;
            }
        }
    }
}

impl CopyLanes for Streams {
    fn fetch_credits(&mut self) {
        self.advance(None)
            .expect("only a receiver refuses anything");
    }

    fn has_written_all(&self) -> bool {
        let mut streams = self.streams.iter().flatten();
        streams.all(|stream| stream.writing.is_none())
    }
}

impl ReceiveLanes for Streams {
    fn store_credit(&mut self, receive: &Receive) {
        let slot = receive.credit as usize % CREDIT_SPAN;
        self.credits.insert(
            slot,
            (receive.credit, receive.targets().map(Into::into).collect()),
        );
    }

    fn fill_newest(&mut self, ledger: &mut Ledger) -> Result<()> {
        let is_needed = self.hold.on_posted(ledger)?;
        self.unneeded = (!is_needed).then(|| ledger.next_credit().wrapping_sub(1));
        Ok(())
    }

    fn holds_messages(&self) -> bool {
        !self.hold.is_empty()
    }

    fn post_credit(&mut self, lane: usize, number: u32) -> bool {
        let urgent = self.unneeded.take() != Some(number);
        let (_, credit) = self.credits[&(number as usize % CREDIT_SPAN)].clone();
        if !self.queue(lane, Cargo::Credit(number, credit.into())) {
            return false;
        }
        let now = clock::now();
        let (waiting_on, _) = self.debt.credits.get_or_insert((lane, now));
        let earlier = std::mem::replace(waiting_on, lane);
        if earlier != lane {
            self.flush(earlier);
        }
        self.debt.urgent |= urgent;
        self.debt.frames += 1;
        true
    }

    fn poll(&mut self, ledger: &mut Ledger) -> Result<()> {
        self.advance(Some(ledger))
    }

    fn reply(&mut self, occasion: Occasion, choose: impl FnOnce() -> Option<usize>) {
        let Some(lane) = choose() else { return };
        let debt = &self.debt;
        let deadline = debt.credits.map(|(_, since)| since + CREDIT_DELAY);
        let is_due = debt.urgent
            || debt.frames >= MAX_COPIES / 2
            || debt.bytes >= WINDOW_BYTES / 4
            || deadline.is_some_and(|deadline| clock::now() >= deadline);
        if occasion != Occasion::Last && !is_due {
            let mut world = self.world.borrow_mut();
            deadline.inspect(|&deadline| world.wake(self.place, Thread::Host, deadline));
        } else if self.streams[lane].is_some() {
            let debt = std::mem::take(&mut self.debt);
            let list = debt.unacknowledged.iter().map(|lane| {
                let Tally { epoch, arrived, .. } = self.tallies[lane];
                (LaneId { lane, epoch }, arrived)
            });
            if !debt.unacknowledged.is_empty() {
                self.queue(lane, Cargo::Acknowledgements(list.collect()));
            }
            self.flush(lane);
            debt.credits.inspect(|&(other, _)| self.flush(other));
        }
    }
}
