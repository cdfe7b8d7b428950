//! The posted receives, and what has arrived in them. All that a peer says is checked here.

use super::hold::{Held, Hold};
use crate::connection::Request;
use crate::connection::common::too_long;
use crate::connection::requests::Pool;
use crate::error::{Error, Result, error};
use crate::lane_table::LaneTable;
use crate::limits::{MAX_GROUP, MAX_REQUESTS};
use crate::memory::{Buffer, RegionId, Span};
use crate::telemetry::LaneStats;
use crate::transport::{Announcement, Early, FIRST_CREDIT, Glance, Inbox, ReceiveLanes, Whole};

const CLOSED: u16 = u16::MAX;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Slot {
    size: u32,
    pub received: u32,
    /// As wide as `received`, so that one store clears both.
    pieces: u32,
    /// This and `span` are kept only where lanes place pieces themselves.
    tag: i32,
    region: Option<RegionId>,
    span: Span,
}

/// In this order, all that a receive of one buffer needs on verbs is together.
#[derive(Default)]
#[repr(C)]
pub struct Receive {
    whole: Whole,
    count: u8,
    /// A bit for each buffer whose message is not whole.
    pub unfinished: u8,
    slots: [Slot; MAX_GROUP],
}

impl Receive {
    #[inline]
    pub fn slots(&self) -> &[Slot] {
        &self.slots[..usize::from(self.count).min(MAX_GROUP)]
    }

    pub fn unfinished_slots(&self) -> impl Iterator<Item = (usize, &Slot)> {
        self.slots()
            .iter()
            .enumerate()
            .filter(|(buffer, _)| self.unfinished >> buffer & 1 != 0)
    }
}

impl Slot {
    pub fn size(&self) -> u32 {
        self.size
    }
}

pub struct Ledger {
    pub receives: Pool<Receive>,
    /// The unfinished receive of each credit, by its number.
    open: [u16; MAX_REQUESTS],
    pub next_credit: u32,
    /// No credit before this one is open. Where messages come early it keeps up with every post: left
    /// behind, it would seem recent again once the numbers had gone round.
    search_from: u32,
    hold: Option<Hold>,
    pub lanes: LaneTable<LaneStats>,
    name: String,
}

impl Ledger {
    pub fn new(lanes: usize, holds: bool, name: String) -> std::io::Result<Self> {
        Ok(Self {
            receives: Pool::new(MAX_REQUESTS),
            open: [CLOSED; MAX_REQUESTS],
            next_credit: FIRST_CREDIT,
            search_from: FIRST_CREDIT,
            hold: holds.then(Hold::new).transpose()?,
            lanes: (0..lanes).map(|_| LaneStats::default()).collect(),
            name,
        })
    }

    #[inline]
    pub fn make_room(&mut self) -> bool {
        self.receives.make_room() && self.open[self.next_credit as usize % MAX_REQUESTS] == CLOSED
    }

    /// There are 1 to 8 buffers. `None` if there is no room, or it has yet to be made.
    #[inline(always)]
    pub fn post<L: ReceiveLanes>(&mut self, buffers: &[(Buffer, i32)]) -> Option<(u16, Request)> {
        if L::COPIES {
            self.skip_closed();
        }
        let credit = self.next_credit;
        let open = &mut self.open[credit as usize % MAX_REQUESTS];
        let mut receive = self.receives.vacant().filter(|_| *open == CLOSED)?;
        (*open, self.next_credit) = (receive.slot, credit.wrapping_add(1));
        let below = match buffers {
            [(only, _)] => only.span.len() + 1,
            _ => 0,
        };
        receive.whole = Whole {
            credit: credit as u16,
            below,
        };
        receive.count = buffers.len() as u8;
        receive.unfinished = ((1u32 << buffers.len()) - 1) as u8;
        for (slot, (buffer, tag)) in receive.slots.iter_mut().zip(buffers) {
            (slot.size, slot.received) = (buffer.span.len(), 0);
            (slot.region, slot.pieces) = (buffer.region, 0);
            if L::COPIES {
                (slot.tag, slot.span) = (*tag, buffer.span);
            }
        }
        Some((receive.slot, receive.open()))
    }

    /// The size of a finished receive of one buffer. The error gives the request back if its outcome
    /// is unsure.
    #[inline(always)]
    pub fn glance(
        &mut self,
        lanes: &mut impl ReceiveLanes,
        request: Request,
    ) -> std::result::Result<Option<u32>, Request> {
        let receive = self.receives.find(request).ok_or(request)?;
        let size = if receive.unfinished != 0 {
            let (lane, length) = match lanes.glance(&receive.whole) {
                Glance::Only(piece) => piece,
                Glance::Nothing => return Ok(None),
                Glance::Unsure => return Err(receive.request()),
            };
            self.open[usize::from(receive.whole.credit) % MAX_REQUESTS] = CLOSED;
            count_piece(&mut self.lanes[lane], length);
            length
        } else if receive.count == 1 {
            receive.slots[0].received
        } else {
            return Err(request);
        };
        receive.report(true);
        Ok(Some(size))
    }

    /// Gives a new receive the early messages that have been waiting for it.
    pub fn fill_from_hold(&mut self, slot: u16) -> Result<()> {
        for buffer in 0..self.receives[slot].slots().len() {
            let tag = self.receives[slot].slots[buffer].tag;
            if let Some(held) = self.hold.as_mut().and_then(|hold| hold.take(tag)) {
                self.fill(slot, buffer, held)?;
            }
        }
        Ok(())
    }

    fn fill(&mut self, slot: u16, buffer: usize, held: Held) -> Result<()> {
        let Receive { whole, slots, .. } = &self.receives[slot];
        let (span, length) = (slots[buffer].span, held.bytes.len());
        if length > span.len() {
            return Err(too_long(&self.name, length, span.len()));
        }
        span.deliver_span(held.bytes);
        self.count(Announcement {
            credit: whole.credit,
            buffer: buffer as u8,
            pieces: 1,
            length,
        })
    }

    /// The first untouched buffer with an early message's tag, from its `from_credit` on.
    fn buffer_for(&mut self, early: Early) -> Option<(u16, usize)> {
        self.skip_closed();
        let next = self.next_credit;
        let behind = |credit: u32| next.wrapping_sub(credit);
        let backs = (1..=behind(self.search_from).min(behind(early.from_credit))).rev();
        let slots = backs.map(|back| self.open[next.wrapping_sub(back) as usize % MAX_REQUESTS]);
        slots.filter(|&slot| slot != CLOSED).find_map(|slot| {
            let mut unfinished = self.receives[slot].unfinished_slots();
            let (buffer, _) =
                unfinished.find(|(_, buffer)| buffer.tag == early.tag && buffer.pieces == 0)?;
            Some((slot, buffer))
        })
    }

    fn skip_closed(&mut self) {
        while self.search_from != self.next_credit
            && self.open[self.search_from as usize % MAX_REQUESTS] == CLOSED
        {
            self.search_from = self.search_from.wrapping_add(1);
        }
    }

    /// The receive that a piece is for, if it fits there.
    #[inline(always)]
    fn awaiting(&mut self, piece: Announcement) -> Option<&mut Receive> {
        let slot = self.open[usize::from(piece.credit) % MAX_REQUESTS];
        if slot == CLOSED {
            return None;
        }
        let receive = &mut self.receives[slot];
        let buffer = receive.slots.get(usize::from(piece.buffer))?;
        let fits = receive.whole.credit == piece.credit
            && receive.unfinished >> piece.buffer & 1 != 0
            && buffer.pieces < piece.pieces.into()
            && piece.length <= buffer.size - buffer.received;
        fits.then_some(receive)
    }

    #[inline(always)]
    fn count(&mut self, piece: Announcement) -> Result<()> {
        let Some(receive) = self.awaiting(piece) else {
            return Err(self.unexpected(piece));
        };
        receive.whole.below = 0;
        let buffer = &mut receive.slots[usize::from(piece.buffer) % MAX_GROUP];
        buffer.received += piece.length;
        buffer.pieces += 1;
        if buffer.pieces == u32::from(piece.pieces) {
            receive.unfinished &= !(1 << piece.buffer);
            if receive.unfinished == 0 {
                self.open[usize::from(piece.credit) % MAX_REQUESTS] = CLOSED;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn unexpected(&self, piece: Announcement) -> Error {
        // Apart, or the data path would pack the announcement for this call.
        unexpected(&self.name, piece.credit, piece.buffer, piece.length)
    }

    /// Whether a buffer in `region`, or any buffer if it is `None`, still awaits its message.
    pub fn awaits(&self, region: Option<RegionId>) -> bool {
        let mut unfinished = self.receives.held().flat_map(Receive::unfinished_slots);
        unfinished.any(|(_, slot)| region.is_none() || slot.region == region)
    }

    fn hold(&mut self) -> Result<&mut Hold> {
        self.hold
            .as_mut()
            .ok_or_else(|| error!(Internal, "this transport has no early messages"))
    }
}

#[inline(always)]
fn count_piece(stats: &mut LaneStats, length: u32) {
    stats.pieces += 1;
    stats.bytes += u64::from(length);
}

#[cold]
fn unexpected(name: &str, credit: u16, buffer: u8, length: u32) -> Error {
    error!(
        Remote,
        "{name}: the peer sent a piece that fits no open receive: {length} bytes for buffer {buffer} \
         of credit {credit}"
    )
}

impl Inbox for Ledger {
    fn locate(&mut self, piece: Announcement, offset: u32) -> Result<Span> {
        let receive = self.awaiting(piece);
        let span = receive.and_then(|receive| {
            receive.slots[usize::from(piece.buffer)]
                .span
                .part(offset, piece.length)
        });
        span.ok_or_else(|| self.unexpected(piece))
    }

    #[inline(always)]
    fn arrived(&mut self, lane: usize, piece: Announcement) -> Result<()> {
        self.count(piece)?;
        count_piece(&mut self.lanes[lane], piece.length);
        Ok(())
    }

    #[inline(always)]
    fn arrived_whole(&mut self, lane: usize, credit: u16, buffer: u8, length: u32) -> bool {
        let open = &mut self.open[usize::from(credit) % MAX_REQUESTS];
        let Some(receive) = self.receives.get_slot(*open) else {
            return false;
        };
        let (index, bit) = (
            usize::from(buffer) % MAX_GROUP,
            1u8.rotate_left(buffer.into()),
        );
        let slot = &mut receive.slots[index];
        if receive.whole.credit != credit
            || receive.unfinished & bit == 0
            || slot.pieces != 0
            || length > slot.size
        {
            return false;
        }
        (slot.received, slot.pieces) = (length, 1);
        receive.unfinished ^= bit;
        if receive.unfinished == 0 {
            *open = CLOSED;
        }
        count_piece(&mut self.lanes[lane], length);
        true
    }

    fn locate_early(&mut self, early: Early, length: u32) -> Result<Span> {
        self.hold()?.locate(early, length)
    }

    fn arrived_early(&mut self, lane: usize, early: Early, length: u32) -> Result<()> {
        self.hold()?.arrive(early, length)?;
        count_piece(&mut self.lanes[lane], length);
        while let Some(held) = self.hold()?.next_in_turn() {
            match self.buffer_for(held.early) {
                Some((slot, buffer)) => self.fill(slot, buffer, held)?,
                None => self.hold()?.wait(held),
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transport::tcp::ReceiveStreams;

    #[test]
    fn the_search_for_early_messages_keeps_up_while_none_comes() {
        let mut ledger = Ledger::new(1, true, String::new()).unwrap();
        for _ in 0..4 * MAX_REQUESTS {
            let credit = ledger.next_credit;
            assert!(ledger.make_room());
            let posted = ledger.post::<ReceiveStreams>(&[(Buffer::default(), 0)]);
            assert_eq!(ledger.search_from, credit);
            assert!(ledger.arrived_whole(0, credit as u16, 0, 0));
            let (_, request) = posted.unwrap();
            ledger.receives.get(request).unwrap().report(true);
        }
    }
}
