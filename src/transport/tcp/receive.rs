//! The receive half's streams.

use arrayvec::ArrayVec;
use zerocopy::IntoBytes;

use super::credits::CreditRing;
use super::debt::{Debt, Reply};
use super::frame::{self, Acknowledgement, Header, MAX_BODY};
use super::lanes::{Half, Streams};
use super::stream::Sink;
use crate::clock;
use crate::error::{Result, error};
use crate::lane_set::LaneSet;
use crate::memory::Span;
use crate::transport::{Inbox, LaneId, ReceiveLanes, Target};

const ACKNOWLEDGEMENTS_PER_FRAME: usize = MAX_BODY / size_of::<Acknowledgement>();

pub struct Receiving {
    credits: CreditRing,
    /// Each lane's epoch, and the pieces that have arrived in it.
    arrivals: Box<[(u32, u64)]>,
    unacknowledged: LaneSet,
    /// The lane on which credits are queued.
    credits_on: Option<usize>,
    debt: Debt,
}

pub type ReceiveStreams = Streams<Receiving>;

impl Half for Receiving {
    fn new(lanes: usize) -> Self {
        Self {
            credits: CreditRing::new(),
            arrivals: vec![(0, 0); lanes].into(),
            unacknowledged: LaneSet::EMPTY,
            credits_on: None,
            debt: Debt::new(),
        }
    }

    fn on_install(&mut self, id: LaneId) {
        self.arrivals[id.lane] = (id.epoch, 0);
    }

    /// The stopped lane may have been carrying the others' acknowledgements.
    fn on_stop(&mut self) {
        self.unacknowledged = LaneSet::all(self.arrivals.len());
        self.debt.call_in();
    }
}

struct Arrivals<'a, I> {
    half: &'a mut Receiving,
    inbox: &'a mut I,
}

impl<I: Inbox> Sink for Arrivals<'_, I> {
    fn locate(&mut self, header: &Header) -> Result<Span> {
        match header.kind {
            frame::EARLY => self.inbox.locate_early(header.early(), header.length.get()),
            _ => self
                .inbox
                .locate(header.announcement(), header.offset.get()),
        }
    }

    fn accept(&mut self, lane: usize, header: &Header, _: &[u8]) -> Result<()> {
        match header.kind {
            frame::EARLY => self
                .inbox
                .arrived_early(lane, header.early(), header.length.get())?,
            frame::PIECE => self.inbox.arrived(lane, header.announcement())?,
            kind => return Err(error!(Remote, "the peer sent a frame of kind {kind}")),
        }
        self.half.arrivals[lane].1 += 1;
        self.half.unacknowledged.insert(lane);
        self.half.debt.on_piece(header);
        Ok(())
    }
}

impl ReceiveLanes for ReceiveStreams {
    fn store_credit(&mut self, number: u32, targets: impl ExactSizeIterator<Item = Target>) {
        self.half.credits.store(number, targets);
    }

    fn post_credit(&mut self, lane: usize, number: u32, urgent: bool) -> bool {
        let body = self.half.credits.body(number);
        let mut header = Header::new(frame::CREDIT, body.len());
        header.credit = number.into();
        let Some(stream) = &mut self.set.streams[lane] else {
            return false;
        };
        if !stream.outbox.push_frame(header, body) {
            return false;
        } else if !stream.outbox.has_room_for_piece() {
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

    fn poll(&mut self, inbox: &mut impl Inbox) -> Result<()> {
        let has_read = self.set.advance(&mut Arrivals {
            half: &mut self.half,
            inbox,
        })?;
        self.half.debt.on_poll(has_read);
        Ok(())
    }

    fn reply(&mut self, lane: usize, all: bool) {
        if !all {
            match self.half.debt.weigh(clock::now) {
                Reply::Unneeded => return,
                Reply::Soon(now) if self.set.hold_back(lane, now) => return,
                Reply::Soon(_) | Reply::Due => {}
            }
        }
        self.set.release();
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
        self.set.holdback.is_holding()
    }
}
