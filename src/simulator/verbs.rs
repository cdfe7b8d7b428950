//! Carries the writes of the real verbs lanes. They land in memory whether or not the process runs,
//! and the source is read anew for each transmission.

use std::cell::OnceCell;
use std::rc::Rc;

use super::model::Model;
use super::network::{Cargo, Lane, Packet, WritePart};
use super::world::{Place, SENDER, Shared, World};
use crate::harness::copy_of;
use crate::limits::CUT_ALIGNMENT;
use crate::memory::Span;
use crate::schedule::{LaneFacts, Widths};
use crate::verbs::model::{CONTROL_KEY, Context, ModelLanes, ModelNic, Work};
use crate::verbs::{Role, Shape};

pub type QueuePairs = ModelLanes;

impl Model for QueuePairs {
    const IS_STREAM: bool = false;

    fn facts(megabits: Vec<u32>, hashes_lanes: bool) -> LaneFacts {
        LaneFacts::of_queue_pairs(megabits, hashes_lanes)
    }

    fn half(world: &Shared, place: Place, widths: Widths) -> Self {
        let nic = ModelNic::new(Shape::of(widths));
        world.borrow_mut().node(place).nic = Some(nic.clone());
        nic.lanes()
    }

    fn lane(world: &World, end: Lane) -> Self::Lane {
        let role = match end.side {
            SENDER => Role::Sender,
            _ => Role::Receiver,
        };
        let (id, apart_above) = (world.wires[end.wire].id, world.fabric.apart_above);
        let context = world.context(end.wire, end.side).clone();
        context.lane(id, role, apart_above, move |work| end.post(work))
    }
}

impl Lane {
    fn post(&self, work: Work) {
        let mut world = self.world.borrow_mut();
        let (address, is_control) = (work.source.0, work.source.1 == CONTROL_KEY);
        let start = world
            .loans
            .as_ref()
            .and_then(|loans| loans.start_of(address));
        let offset = address - start.filter(|_| !is_control).unwrap_or(0);
        let is_aligned = offset.is_multiple_of(CUT_ALIGNMENT.into());
        assert!(
            is_control || work.length == 0 || is_aligned,
            "a cut divides a line"
        );

        let burst = if is_control {
            u32::MAX
        } else {
            world.fabric.burst
        };
        for offset in (0..work.length.max(1)).step_by(burst as usize) {
            let length = burst.min(work.length - offset);
            let part = WritePart {
                work,
                offset,
                length,
                bytes: OnceCell::new(),
            };
            let packet = Packet {
                length: if is_control { 0 } else { length },
                signal: work.signal.filter(|_| part.is_last()),
                cargo: Cargo::Write(part),
            };
            world.send(self.wire, self.side, packet);
        }
    }
}

impl World {
    pub fn context(&self, wire: usize, side: usize) -> &Rc<Context> {
        let context = self.wires[wire].ends[side].context.as_ref();
        context.expect("it is a queue pair")
    }

    /// The memory that a NIC touches for a part of a write, unless only sizes travel.
    fn memory(
        &self,
        context: &Context,
        place: (u64, u32),
        part: &WritePart,
        deed: &str,
    ) -> Option<Span> {
        let address = place.0 + u64::from(part.offset);
        if place.1 == CONTROL_KEY {
            let span = context.nic.control_span(address, part.length);
            return Some(span.expect("a record lies within control memory"));
        }
        Some(
            self.loans
                .as_ref()?
                .claim(address, part.length, place.1, deed),
        )
    }

    pub fn read_source(&self, wire: usize, side: usize, part: &WritePart) {
        if let Some(span) = self.memory(self.context(wire, side), part.work.source, part, "read") {
            part.bytes.get_or_init(|| copy_of(span));
        }
    }

    pub fn land(&mut self, wire: usize, side: usize, part: &WritePart) {
        let (context, work) = (self.context(wire, side), part.work);
        if let Some(bytes) = part.bytes.get()
            && let Some(target) = self.memory(context, work.target, part, "wrote")
        {
            target.deliver(bytes);
        }
        let immediate = work.immediate.filter(|_| part.is_last());
        if let Some(immediate) = immediate {
            assert!(
                context.on_immediate(immediate, work.length),
                "a piece had no receive"
            );
        }
        if immediate.is_some() || work.target.1 == CONTROL_KEY {
            self.stir_host(self.wires[wire].place(side));
        }
    }
}
