//! The posted receives, and what has arrived in them. All that a peer says of pieces is checked here.

use super::message::{Announcement, FIRST_CREDIT, Target};
use super::requests::{NO_SLOT, Pool, Request};
use crate::clock::Stamp;
use crate::error::{Error, Result, error};
use crate::limits::{MAX_GROUP, MAX_REQUESTS};
use crate::memory::{Buffer, RegionId, Span};

#[derive(Clone, Copy, Default)]
pub struct Slot {
    pub buffer: Buffer,
    pub tag: i32,
    pub received: u32,
    /// Those that have landed, and how many there are; 0 until the last has said so.
    pub pieces: u16,
    total: u16,
}

#[derive(Default)]
pub struct Receive {
    /// Its credit's number.
    pub credit: u32,
    pub posted_at: Stamp,
    count: u8,
    /// A bit for each buffer whose message is not whole.
    unfinished: u8,
    slots: [Slot; MAX_GROUP],
}

impl Receive {
    #[inline]
    pub fn is_finished(&self) -> bool {
        self.unfinished == 0
    }

    #[inline]
    pub fn slots(&self) -> &[Slot] {
        &self.slots[..self.count.into()]
    }

    pub fn unfinished_slots(&self) -> impl Iterator<Item = (usize, &Slot)> {
        let slots = self.slots().iter().enumerate();
        slots.filter(|(buffer, _)| self.unfinished >> buffer & 1 != 0)
    }

    /// What its credit says.
    #[inline]
    pub fn targets(&self) -> impl ExactSizeIterator<Item = Target> {
        self.slots().iter().map(|slot| Target {
            address: slot.buffer.span.address(),
            size: slot.buffer.span.len(),
            tag: slot.tag,
            keys: slot.buffer.keys,
        })
    }

    #[inline]
    fn awaits(&self, piece: Announcement) -> bool {
        self.slots.get(piece.buffer).is_some_and(|slot| {
            (self.credit as u16 ^ piece.credit) & Announcement::CREDIT_MASK == 0
                && self.unfinished >> piece.buffer & 1 != 0
                && match piece.pieces {
                    0 => slot.pieces < u16::MAX - 1,
                    total => slot.total == 0 && slot.pieces < total,
                }
                && piece.length <= slot.buffer.span.len() - slot.received
        })
    }
}

/// What a lane has delivered.
#[derive(Clone, Copy, Default)]
pub struct Arrivals {
    pub pieces: u64,
    pub bytes: u64,
    /// Those of the pieces that came in its earlier lives.
    pub earlier: u64,
}

pub struct Ledger {
    pub(super) receives: Pool<Receive>,
    /// The slot of each credit's unfinished receive, by the credit's number.
    open: [u16; MAX_REQUESTS],
    /// How many of those there are.
    pub(super) unfinished: u32,
    next_credit: u32,
    pub(super) lanes: Box<[Arrivals]>,
    name: String,
}

impl Ledger {
    pub fn new(lanes: usize, name: String) -> Self {
        Self {
            receives: Pool::new(MAX_REQUESTS),
            open: [NO_SLOT; MAX_REQUESTS],
            unfinished: 0,
            next_credit: FIRST_CREDIT,
            lanes: vec![Arrivals::default(); lanes].into(),
            name,
        }
    }

    /// The connection's, for log lines.
    pub fn name(&self) -> &str {
        &self.name
    }

    #[inline]
    pub fn next_credit(&self) -> u32 {
        self.next_credit
    }

    /// There are 1 to 8 buffers, each with its tag. `None` or an error posts nothing.
    #[inline]
    pub fn post(
        &mut self,
        buffers: impl ExactSizeIterator<Item = Result<(Buffer, i32)>>,
    ) -> Result<Option<(Request, &Receive)>> {
        let open = &mut self.open[self.next_credit as usize % MAX_REQUESTS];
        let Some(vacancy) = self.receives.vacant().filter(|_| *open == NO_SLOT) else {
            return Ok(None);
        };
        vacancy.entry.value.posted_at = Stamp::now();
        let count = buffers.len();
        for (slot, buffer) in vacancy.entry.value.slots.iter_mut().zip(buffers) {
            (slot.buffer, slot.tag) = buffer?;
            (slot.received, slot.pieces, slot.total) = (0, 0, 0);
        }
        let (request, receive) = vacancy.open();
        (receive.count, receive.unfinished) = (count as u8, ((1u32 << count) - 1) as u8);
        (*open, receive.credit) = (request.slot(), self.next_credit);
        self.next_credit = self.next_credit.wrapping_add(1);
        self.unfinished += 1;
        Ok(Some((request, receive)))
    }

    /// The receive of a recent credit, if it is unfinished.
    pub fn unfinished(&self, credit: u16) -> Option<&Receive> {
        let receive = self
            .receives
            .get(self.open[usize::from(credit) % MAX_REQUESTS]);
        receive.filter(|receive| receive.credit as u16 == credit)
    }

    /// The memory for a piece, on transports that place it themselves.
    pub fn locate(&self, piece: Announcement, offset: u32) -> Result<Span> {
        let receive = self.unfinished(piece.credit);
        let span = receive
            .filter(|receive| receive.awaits(piece))
            .and_then(|receive| {
                let buffer = receive.slots[piece.buffer].buffer;
                buffer.span.part(offset, piece.length)
            });
        span.ok_or_else(|| self.unexpected(piece.credit, piece.buffer, piece.length))
    }

    /// A piece has come over a lane, and is in its buffer.
    #[inline]
    pub fn on_arrived(&mut self, lane: usize, piece: Announcement) -> Result<()> {
        self.on_landed(piece)?;
        self.on_carried(lane, piece.length);
        Ok(())
    }

    /// A fence counts the piece from now on, wherever it lies.
    #[inline]
    pub fn on_carried(&mut self, lane: usize, length: u32) {
        let arrivals = &mut self.lanes[lane];
        arrivals.pieces += 1;
        arrivals.bytes += u64::from(length);
    }

    /// A piece is in its buffer.
    #[inline]
    pub fn on_landed(&mut self, piece: Announcement) -> Result<()> {
        let open = &mut self.open[usize::from(piece.credit) % MAX_REQUESTS];
        let receive = self.receives.get_mut(*open);
        let Some(receive) = receive.filter(|receive| receive.awaits(piece)) else {
            return Err(self.unexpected(piece.credit, piece.buffer, piece.length));
        };
        let slot = &mut receive.slots[piece.buffer];
        slot.received += piece.length;
        slot.pieces += 1;
        slot.total |= piece.pieces;
        if slot.pieces == slot.total {
            receive.unfinished &= !(1 << piece.buffer);
            if receive.is_finished() {
                *open = NO_SLOT;
                self.unfinished -= 1;
            }
        }
        Ok(())
    }

    #[cold]
    fn unexpected(&self, credit: u16, buffer: usize, length: u32) -> Error {
        error!(
            Remote,
            "{}: the peer sent a piece that fits no open receive: {length} bytes for buffer \
             {buffer} of credit {credit}",
            self.name
        )
    }

    /// Whether a buffer in `region`, or any buffer if it is `None`, still awaits its message.
    pub fn awaits(&self, region: Option<RegionId>) -> bool {
        let mut unfinished = self.receives.held().flat_map(Receive::unfinished_slots);
        unfinished.any(|(_, slot)| region.is_none() || slot.buffer.region == region)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_whole_only_once_its_count_is_known_and_reached() {
        for counts in [[0, 0, 3], [0, 3, 0], [3, 0, 0]] {
            let mut ledger = Ledger::new(1, String::new());
            let posted = ledger.post([Ok((Buffer::default(), 0))].into_iter());
            let slot = posted.unwrap().unwrap().0.slot();
            let piece = |pieces| Announcement {
                credit: FIRST_CREDIT as u16,
                buffer: 0,
                pieces,
                length: 0,
            };
            for (nth, pieces) in counts.into_iter().enumerate() {
                assert!(!ledger.receives[slot].is_finished());
                // A count that has already been passed.
                assert!(nth == 0 || ledger.on_landed(piece(nth as u16)).is_err());
                ledger.on_landed(piece(pieces)).unwrap();
            }
            assert!(ledger.receives[slot].is_finished());
        }
    }
}
