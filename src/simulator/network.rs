//! Paths, and the reliable ordered wire that one life of a lane has over one of them.

use std::cell::OnceCell;
use std::collections::VecDeque;
use std::rc::Rc;

use super::world::{Place, RECEIVER, SENDER, Shared, World};
use crate::clock::{Nanos, SECOND};
use crate::proto::{Credit, LaneId, Members, Message, Note, Order};
use crate::tcp::Destination;
use crate::verbs::model::{Context, Work};

/// Retransmissions before a queue pair fails.
const RETRY_COUNT: u32 = 7;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Fault {
    #[default]
    None,
    Silent,
    /// Packets arrive, and their acknowledgements do not.
    LosesAcknowledgements,
    /// All that goes to this side is lost.
    LosesTowards(usize),
    /// Silent after this many more packets, so that a write is cut short.
    SilentAfter(u32),
}

#[derive(Clone, Debug, Default)]
pub struct Path {
    /// In MB/s.
    pub rate: f64,
    /// One way.
    pub delay: Nanos,
    pub fault: Fault,
    /// For each sending side, when all that it has accepted will have left.
    free_at: [Nanos; 2],
}

impl Path {
    pub fn new(rate: f64, delay: Nanos) -> Self {
        Self {
            rate,
            delay,
            ..Self::default()
        }
    }

    /// Flow control holds back the packets of these sides.
    pub fn pause(&mut self, sides: &[usize], now: Nanos, duration: Nanos) {
        for &side in sides {
            self.free_at[side] = self.free_at[side].max(now) + duration;
        }
    }

    fn time_for(&self, length: u32) -> Nanos {
        (f64::from(length) * 1000.0 / self.rate) as Nanos
    }

    /// Returns when the bytes will have left.
    fn accept(&mut self, side: usize, length: u32, now: Nanos) -> Nanos {
        self.free_at[side] = self.free_at[side].max(now) + self.time_for(length);
        self.free_at[side]
    }

    fn loses(&mut self, towards: usize, is_acknowledgement: bool) -> bool {
        match &mut self.fault {
            Fault::None => false,
            Fault::Silent | Fault::SilentAfter(0) => true,
            Fault::LosesAcknowledgements => is_acknowledgement,
            Fault::LosesTowards(side) => *side == towards,
            Fault::SilentAfter(packets) => {
                *packets -= u32::from(!is_acknowledgement);
                false
            }
        }
    }
}

#[derive(Clone, Debug)]
pub struct Fabric {
    pub paths: Vec<Path>,
    /// A link that all paths lead into.
    pub funnel: Option<Path>,
    /// Each new lane takes a path by chance; otherwise lane `i` takes path `i`, going round.
    pub hashed: bool,
    /// The most payload in one packet, and in a wire's turn.
    pub burst: u32,
    pub retry_time: Nanos,
    /// Of each end of a stream, in each direction.
    pub socket_buffer: u32,
    /// One attempt in this many to build a lane fails. 0 is never.
    pub failing_builds: usize,
    /// Of one firmware command. A queue pair goes on working until it has been destroyed.
    pub command_time: Nanos,
    /// A longer write goes apart from its immediate, as under adaptive routing.
    pub apart_above: u32,
    pub nics: Nics,
}

/// The two ends' NICs. By default each has one, which works.
#[derive(Clone, Debug, Default)]
pub struct Nics {
    /// For each place, its two members.
    pub places: Vec<[usize; 2]>,
    pub dead: [Members; 2],
    /// A member reaches only the peer's of the same number.
    pub has_rails: bool,
}

impl Nics {
    fn is_cut(&self, place: usize) -> bool {
        self.places.get(place).is_some_and(|&[near, far]| {
            self.has_rails && near != far || (self.dead[0] >> near | self.dead[1] >> far) & 1 != 0
        })
    }
}

/// A part of an RDMA write.
pub struct WritePart {
    pub work: Work,
    pub offset: u32,
    pub length: u32,
    pub bytes: OnceCell<Vec<u8>>,
}

impl WritePart {
    pub fn is_last(&self) -> bool {
        self.offset + self.length == self.work.length
    }
}

/// A part of a piece on a stream.
pub struct Chunk {
    pub message: Message<Destination>,
    /// The piece's place in its message, and the chunk's in its piece.
    pub piece: (u32, u32),
    pub offset: u32,
    pub bytes: OnceCell<Vec<u8>>,
}

pub enum Cargo {
    Write(WritePart),
    // The rest travel on streams.
    Chunk(Chunk),
    Credit(u32, Box<Credit>),
    Note(Note),
    Probe,
    Acknowledgements(Vec<(LaneId, u64)>),
    EndOfStream,
}

pub struct Packet {
    pub cargo: Cargo,
    /// Only payload takes time.
    pub length: u32,
    /// On verbs, the id of the signalled request that the packet ends.
    pub signal: Option<u64>,
}

/// What happens to one end of a wire.
pub enum Signal {
    Left,
    Arrived(u64, Rc<Packet>),
    Acknowledged(u64),
    Retry,
    Reset,
}

#[derive(Default)]
pub struct Terminal {
    /// It neither takes packets nor, unless it `lingers`, sends any.
    pub closed: bool,
    pub lingers: bool,
    pub was_reset: bool,
    pub resets_on_close: bool,
    /// `None` on a stream.
    pub context: Option<Rc<Context>>,
    /// Packets from number `acknowledged` on, and their payload.
    pub unacknowledged: VecDeque<Rc<Packet>>,
    pub unacknowledged_bytes: u32,
    pub acknowledged: u64,
    /// On a stream, what the kernel holds for the process.
    pub unread: VecDeque<Rc<Packet>>,
    pub unread_bytes: u32,
    /// The bytes that are left of its turn on the path, and those that it is owed in the next.
    booked: u32,
    deficit: u32,
    next_to_send: u64,
    next_to_arrive: u64,
    leaving: Option<(u64, Rc<Packet>)>,
    last_arrival: Nanos,
    retry_at: Option<Nanos>,
    retries: u32,
    has_reported_gap: bool,
}

pub struct Wire {
    pub connection: usize,
    pub id: LaneId,
    pub path: usize,
    pub label: u32,
    pub is_stream: bool,
    /// The MB/s that congestion control allows it.
    pub throttle: Option<f64>,
    pub ends: [Terminal; 2],
}

impl Wire {
    pub fn place(&self, side: usize) -> Place {
        Place {
            connection: self.connection,
            side,
        }
    }
}

/// One end of a wire, as a half holds it.
pub struct Lane {
    pub world: Shared,
    pub wire: usize,
    pub side: usize,
}

impl Drop for Lane {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.world.borrow_mut().close(self.wire, self.side);
        }
    }
}

impl World {
    pub fn add_wire(&mut self, connection: usize, order: &Order, is_stream: bool) -> usize {
        let (id, paths) = (order.id, self.fabric.paths.len());
        let path = match self.fabric.hashed {
            true => (order.label).map_or_else(|| self.dice.below(paths), |it| it as usize % paths),
            false => id.lane % paths,
        };
        let fresh_label = (path + paths * (1 + self.wires.len() % 10_007)) as u32;
        let has_label = self.fabric.hashed && !is_stream;
        let ends = [SENDER, RECEIVER].map(|side| Terminal {
            context: self
                .node(Place { connection, side })
                .nic
                .as_ref()
                .map(Context::new),
            ..Terminal::default()
        });
        self.wires.push(Wire {
            connection,
            id,
            path,
            label: if has_label {
                order.label.unwrap_or(fresh_label)
            } else {
                0
            },
            is_stream,
            throttle: None,
            ends,
        });
        self.wires.len() - 1
    }

    pub fn end(&mut self, wire: usize, side: usize) -> &mut Terminal {
        &mut self.wires[wire].ends[side]
    }

    pub fn path_of(&mut self, wire: usize) -> &mut Path {
        &mut self.fabric.paths[self.wires[wire].path]
    }

    pub fn is_sound(&mut self, wire: usize) -> bool {
        !self.fabric.nics.is_cut(self.wires[wire].id.lane)
            && self.path_of(wire).fault == Fault::None
    }

    fn loses(&mut self, wire: usize, towards: usize, is_acknowledgement: bool) -> bool {
        self.fabric.nics.is_cut(self.wires[wire].id.lane)
            || self.path_of(wire).loses(towards, is_acknowledgement)
    }

    pub fn send(&mut self, wire: usize, side: usize, packet: Packet) {
        let end = self.end(wire, side);
        end.unacknowledged_bytes += packet.length;
        end.unacknowledged.push_back(Rc::new(packet));
        self.transmit(wire, side);
    }

    /// A queue pair is gone at once. A stream goes on to deliver what its kernel holds, unless
    /// something was left unread.
    pub fn close(&mut self, wire: usize, side: usize) {
        let is_stream = self.wires[wire].is_stream;
        let end = self.end(wire, side);
        if std::mem::replace(&mut end.closed, true) || !is_stream {
            return;
        } else if end.resets_on_close || !end.unread.is_empty() {
            return self.reset(wire, side);
        }
        end.lingers = true;
        let last = Packet {
            cargo: Cargo::EndOfStream,
            length: 0,
            signal: None,
        };
        self.send(wire, side, last);
    }

    /// Closes a stream, and tells the other end if the path allows.
    pub fn reset(&mut self, wire: usize, side: usize) {
        let end = self.end(wire, side);
        (end.closed, end.lingers) = (true, false);
        if !self.loses(wire, 1 - side, false) {
            let time = self.now + self.path_of(wire).delay;
            self.signal(time, wire, 1 - side, Signal::Reset);
        }
    }

    /// The transport gives up on this end, and says so.
    pub fn break_end(&mut self, wire: usize, side: usize) {
        let end = self.end(wire, side);
        end.lingers = false;
        if !std::mem::replace(&mut end.closed, true) {
            end.was_reset = true;
            end.context.iter().for_each(|context| context.fail());
            self.stir_host(self.wires[wire].place(side));
        }
    }

    pub fn window_is_full(&self, wire: usize, side: usize) -> bool {
        self.wires[wire].ends[1 - side].unread_bytes >= self.fabric.socket_buffer
            && !self.wires[wire].ends[1 - side].closed
    }

    pub fn transmit(&mut self, wire: usize, side: usize) {
        while self.start_next(wire, side) {
            self.on_left(wire, side);
        }
    }

    /// Returns whether a packet has left at once.
    fn start_next(&mut self, wire: usize, side: usize) -> bool {
        let (now, is_blocked) = (self.now, self.window_is_full(wire, side));
        let end = self.end(wire, side);
        let number = end.next_to_send.max(end.acknowledged);
        let next = end.unacknowledged.get((number - end.acknowledged) as usize);
        let may_send = end.leaving.is_none() && (!end.closed || end.lingers);
        let is_repeat = number < end.next_to_arrive;
        let Some(packet) = next
            .filter(|_| may_send && (is_repeat || !is_blocked))
            .cloned()
        else {
            return false;
        };
        (end.next_to_send, end.leaving) = (number + 1, Some((number, packet.clone())));
        if let Cargo::Write(part) = &packet.cargo {
            self.read_source(wire, side, part);
        }
        let mut gone = self.departure(wire, side, number);
        if let Some(rate) = self.wires[wire].throttle {
            gone = gone.max(now + (f64::from(packet.length) * 1000.0 / rate) as Nanos);
        }
        if gone > now {
            self.signal(gone, wire, side, Signal::Left);
        }
        gone <= now
    }

    /// When a packet will have left. Wires take turns by bytes, however they are cut into packets.
    fn departure(&mut self, wire: usize, side: usize, number: u64) -> Nanos {
        let (now, burst, path) = (self.now, self.fabric.burst, self.wires[wire].path);
        let end = &mut self.wires[wire].ends[side];
        let waiting = end
            .unacknowledged
            .range((number - end.acknowledged) as usize..);
        let mut lengths = waiting.map(|packet| packet.length);
        let length = lengths.next().expect("it is waiting");
        let links = [
            Some(&mut self.fabric.paths[path]),
            self.fabric.funnel.as_mut(),
        ];
        let links = links.into_iter().flatten();
        if let Some(rest) = end.booked.checked_sub(length).filter(|_| end.booked > 0) {
            end.booked = rest;
            return now + links.map(|link| link.time_for(length)).max().unwrap_or(0);
        }
        end.booked = 0;
        let mut allowed = (burst + std::mem::take(&mut end.deficit)).saturating_sub(length);
        for next in lengths {
            if next > allowed {
                end.deficit = allowed;
                break;
            }
            (end.booked, allowed) = (end.booked + next, allowed - next);
        }
        let leaves = |link: &mut Path| {
            link.accept(side, length + end.booked, now) - link.time_for(end.booked)
        };
        links.map(leaves).max().unwrap_or(now)
    }

    fn on_left(&mut self, wire: usize, side: usize) {
        let leaving = self.end(wire, side).leaving.take();
        let (number, packet) = leaving.expect("a packet was leaving");
        if self.loses(wire, 1 - side, false) {
            self.arm_retry(wire, side);
        } else {
            let time = self.now + self.path_of(wire).delay;
            let end = self.end(wire, side);
            end.last_arrival = end.last_arrival.max(time);
            let time = end.last_arrival;
            self.signal(time, wire, 1 - side, Signal::Arrived(number, packet));
        }
    }

    fn arm_retry(&mut self, wire: usize, side: usize) {
        let (now, mut wait) = (self.now, self.fabric.retry_time);
        if self.wires[wire].is_stream {
            wait = (wait << self.end(wire, side).retries.min(10)).min(120 * SECOND);
        }
        if self.end(wire, side).retry_at.is_none() {
            self.end(wire, side).retry_at = Some(now + wait);
            self.signal(now + wait, wire, side, Signal::Retry);
        }
    }

    fn on_arrived(&mut self, wire: usize, side: usize, number: u64, packet: Rc<Packet>) {
        let is_stream = self.wires[wire].is_stream;
        let back = self.now + self.path_of(wire).delay;
        let unanswered = self.loses(wire, 1 - side, true);
        if self.end(wire, side).closed {
            if is_stream {
                self.reset(wire, side);
            }
            return self.arm_retry(wire, 1 - side);
        }
        // The count of what has arrived is kept with the end that sent it.
        let source = self.end(wire, 1 - side);
        if number > source.next_to_arrive {
            if !unanswered && !std::mem::replace(&mut source.has_reported_gap, true) {
                source.retry_at = Some(back);
                self.signal(back, wire, 1 - side, Signal::Retry);
            }
            return self.arm_retry(wire, 1 - side);
        }
        if number == source.next_to_arrive {
            (source.next_to_arrive, source.has_reported_gap) = (number + 1, false);
            if is_stream {
                let end = self.end(wire, side);
                end.unread_bytes += packet.length;
                end.unread.push_back(packet.clone());
                self.stir_host(self.wires[wire].place(side));
            } else if let Cargo::Write(part) = &packet.cargo {
                self.land(wire, side, part);
            }
        }
        if unanswered {
            self.arm_retry(wire, 1 - side);
        } else if is_stream || packet.length == 0 || packet.signal.is_some() {
            let count = self.end(wire, 1 - side).next_to_arrive;
            self.signal(back, wire, 1 - side, Signal::Acknowledged(count));
        }
    }

    fn on_acknowledged(&mut self, wire: usize, side: usize, count: u64) {
        loop {
            let end = self.end(wire, side);
            if end.acknowledged >= count || end.closed && !end.lingers {
                return;
            }
            let packet = end.unacknowledged.pop_front().expect("it was sent");
            end.unacknowledged_bytes -= packet.length;
            (end.acknowledged, end.retries) = (end.acknowledged + 1, 0);
            if let Some(id) = packet.signal {
                self.context(wire, side).on_acknowledged(id);
                self.stir_host(self.wires[wire].place(side));
            } else if self.wires[wire].is_stream && side != RECEIVER {
                self.stir_host(self.wires[wire].place(side));
            }
        }
    }

    fn on_retry(&mut self, wire: usize, side: usize) {
        let (now, is_stream) = (self.now, self.wires[wire].is_stream);
        let end = self.end(wire, side);
        if end.retry_at.take_if(|time| *time == now).is_none() || end.unacknowledged.is_empty() {
            return;
        }
        (end.next_to_send, end.retries) = (end.acknowledged, end.retries + 1);
        if end.retries > RETRY_COUNT && !is_stream {
            self.break_end(wire, side);
        }
        self.transmit(wire, side);
    }

    pub fn on_signal(&mut self, wire: usize, side: usize, signal: Signal) {
        match signal {
            Signal::Left => {
                self.on_left(wire, side);
                self.transmit(wire, side);
            }
            Signal::Arrived(number, packet) => self.on_arrived(wire, side, number, packet),
            Signal::Acknowledged(count) => self.on_acknowledged(wire, side, count),
            Signal::Retry => self.on_retry(wire, side),
            Signal::Reset => self.break_end(wire, side),
        }
    }
}
