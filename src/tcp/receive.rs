//! The receive half's streams.

use std::io;

use arrayvec::ArrayVec;
use zerocopy::IntoBytes;

use super::credits::CreditRing;
use super::debt::{Debt, Reply};
use super::frame::{self, Acknowledgement, Header, MAX_BODY};
use super::hold::Hold;
use super::holdback::{Alarm, Holdback};
use super::lanes::{Role, Streams};
use super::stream::{Sink, Stream};
use crate::clock;
use crate::error::{Result, error};
use crate::lane_set::LaneSet;
use crate::memory::Span;
use crate::proto::{LaneId, Ledger, Occasion, Receive, ReceiveLanes};

const ACKNOWLEDGEMENTS_PER_FRAME: usize = MAX_BODY / size_of::<Acknowledgement>();

pub struct Receiving {
    hold: Hold,
    credits: CreditRing,
    /// The newest credit, if the sender can do without it for now.
    unneeded: Option<u32>,
    /// Each lane's epoch, and the pieces that have arrived in it.
    arrivals: Box<[(u32, u64)]>,
    unacknowledged: LaneSet,
    /// Lanes on which the sender's kernel may be keeping more.
    gathering: LaneSet,
    /// The lane on which credits are queued.
    credits_on: Option<usize>,
    debt: Debt,
    holdback: Holdback,
}

pub type ReceiveStreams = Streams<Receiving>;

impl ReceiveStreams {
    /// `threads` is what the settings say of workers.
    pub fn new(lanes: usize, threads: Option<usize>, alarm: Alarm) -> io::Result<Self> {
        let half = Receiving {
            hold: Hold::new()?,
            unneeded: None,
            credits: CreditRing::new(),
            arrivals: vec![(0, 0); lanes].into(),
            unacknowledged: LaneSet::EMPTY,
            gathering: LaneSet::EMPTY,
            credits_on: None,
            debt: Debt::new(),
            holdback: Holdback::new(alarm),
        };
        Self::of(half, lanes, threads)
    }
}

impl Role for Receiving {
    fn on_install(&mut self, id: LaneId) {
        self.arrivals[id.lane] = (id.epoch, 0);
    }

    /// The stopped lane may have been carrying the others' acknowledgements.
    fn on_fence(&mut self, _: usize) {
        self.unacknowledged = LaneSet::all(self.arrivals.len());
        self.debt.call_in();
    }

    fn is_holding(&self) -> bool {
        self.holdback.is_holding()
    }
}

struct Arrivals<'a> {
    half: &'a mut Receiving,
    ledger: &'a mut Ledger,
}

impl Sink for Arrivals<'_> {
    fn locate(&mut self, header: &Header) -> Result<Span> {
        self.half.hold.locate(self.ledger, header)
    }

    fn accept(&mut self, lane: usize, header: &Header, _: &[u8]) -> Result<()> {
        if !header.carries_message() {
            return Err(error!(
                Remote,
                "the peer sent a frame of kind {}", header.kind
            ));
        }
        self.half.hold.on_arrived(self.ledger, lane, header)?;
        self.half.arrivals[lane].1 += 1;
        self.half.unacknowledged.insert(lane);
        self.half.debt.on_piece(header);
        if header.is_gathering() {
            self.half.gathering.insert(lane);
        }
        Ok(())
    }
}

impl ReceiveLanes for ReceiveStreams {
    fn store_credit(&mut self, receive: &Receive) {
        self.half.credits.store(receive.credit, receive.targets());
    }

    fn fill_newest(&mut self, ledger: &mut Ledger) -> Result<()> {
        let is_needed = self.half.hold.on_posted(ledger)?;
        self.half.unneeded = (!is_needed).then(|| ledger.next_credit().wrapping_sub(1));
        Ok(())
    }

    fn holds_messages(&self) -> bool {
        !self.half.hold.is_empty()
    }

    fn post_credit(&mut self, lane: usize, number: u32) -> bool {
        let urgent = self.half.unneeded.take() != Some(number);
        let body = self.half.credits.body(number);
        let mut header = Header::new(frame::CREDIT, body.len());
        header.credit = number.into();
        let Some(stream) = &mut self.set.streams[lane] else {
            return false;
        };
        if !stream.outbox.push_frame(header, body) {
            return false;
        } else if stream.outbox.is_nearly_full() {
            // Or the queue would have to grow.
            self.half.debt.call_in();
        }
        if let Some(earlier) = self.half.credits_on.replace(lane)
            && earlier != lane
        {
            self.set.flush(earlier);
        }
        self.half.debt.on_credit(number, urgent);
        true
    }

    fn poll(&mut self, ledger: &mut Ledger) -> Result<()> {
        let has_read = self.set.advance(&mut Arrivals {
            half: &mut self.half,
            ledger,
        })?;
        self.half.debt.on_poll(has_read);
        if !has_read {
            let lanes = std::mem::take(&mut self.half.gathering).iter();
            (lanes.flat_map(|lane| &self.set.streams[lane])).for_each(Stream::acknowledge);
        }
        Ok(())
    }

    fn reply(&mut self, occasion: Occasion, choose: impl FnOnce() -> Option<usize>) {
        let Some(lane) = choose() else { return };
        if occasion != Occasion::Last {
            match self.half.debt.weigh(clock::now) {
                Reply::Unneeded => return,
                Reply::Soon(now) if self.half.holdback.hold(now) => return,
                Reply::Soon(_) | Reply::Due => {}
            }
        }
        self.half.holdback.release(clock::now);
        let Some(stream) = &mut self.set.streams[lane] else {
            return;
        };
        let mut lanes = self.half.unacknowledged.iter().peekable();
        let mut queued = true;
        while lanes.peek().is_some() {
            let frame = lanes.by_ref().take(ACKNOWLEDGEMENTS_PER_FRAME).map(|lane| {
                let (epoch, pieces) = self.half.arrivals[lane];
                Acknowledgement::new(LaneId { lane, epoch }, pieces)
            });
            let frame: ArrayVec<_, ACKNOWLEDGEMENTS_PER_FRAME> = frame.collect();
            let body = frame.as_bytes();
            queued &= stream
                .outbox
                .push_frame(Header::new(frame::ACKNOWLEDGEMENTS, body.len()), body);
        }
        self.set.flush(lane);
        if let Some(other) = self.half.credits_on.take().filter(|&other| other != lane) {
            self.set.flush(other);
        }
        if queued {
            self.half.unacknowledged = LaneSet::EMPTY;
            self.half.debt.settle();
        }
    }

    fn owes_reply(&self) -> bool {
        self.half.is_holding()
    }
}
