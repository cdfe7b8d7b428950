//! The receive half's streams.

use arrayvec::ArrayVec;
use zerocopy::IntoBytes;

use super::credits::CreditRing;
use super::frame::{self, Acknowledgement, Header, MAX_BODY};
use super::lanes::{Half, Streams};
use super::stream::Sink;
use crate::clock::{self, MICROSECOND, Nanos};
use crate::error::{Result, error};
use crate::lane_set::LaneSet;
use crate::memory::Span;
use crate::transport::{Inbox, LaneId, ReceiveLanes, Target, WINDOW_BYTES, WINDOW_MESSAGES};

/// How long a credit that the sender probably does not need may wait for company.
const CREDIT_DELAY: Nanos = 200 * MICROSECOND;

const ACKNOWLEDGEMENTS_PER_FRAME: usize = MAX_BODY / size_of::<Acknowledgement>();

/// What the sender has not been told. A reply is a system call, so it waits until it matters.
#[derive(Default)]
struct Debt {
    urgent: bool,
    frames: usize,
    bytes: u32,
    /// The lane on which credits are queued, and since when.
    credits: Option<(usize, Nanos)>,
    unacknowledged: LaneSet,
}

impl Debt {
    /// The sender's window is refilled well before it runs dry.
    fn is_due(&self) -> bool {
        self.urgent
            || self.frames >= WINDOW_MESSAGES / 2
            || self.bytes >= WINDOW_BYTES / 4
            || self
                .credits
                .is_some_and(|(_, since)| clock::now() > since + CREDIT_DELAY)
    }
}

pub struct Receiving {
    credits: CreditRing,
    /// Each lane's epoch, and the pieces that have arrived in it.
    arrivals: Box<[(u32, u64)]>,
    debt: Debt,
}

pub type ReceiveStreams = Streams<Receiving>;

impl Half for Receiving {
    fn new(lanes: usize) -> Self {
        Self {
            credits: CreditRing::new(),
            arrivals: vec![(0, 0); lanes].into(),
            debt: Debt::default(),
        }
    }

    fn on_install(&mut self, id: LaneId) {
        self.arrivals[id.lane] = (id.epoch, 0);
    }

    /// The stopped lane may have been carrying the others' acknowledgements.
    fn on_stop(&mut self) {
        self.debt.unacknowledged = LaneSet::all(self.arrivals.len());
        self.debt.urgent = true;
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
        let debt = &mut self.half.debt;
        debt.unacknowledged.insert(lane);
        debt.urgent |= header.is_awaited();
        debt.frames += 1;
        debt.bytes = debt.bytes.saturating_add(header.length.get());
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
        if !self.set.streams[lane]
            .as_mut()
            .is_some_and(|stream| stream.queue(header, body))
        {
            return false;
        }
        let debt = &mut self.half.debt;
        let (waiting_on, _) = debt.credits.get_or_insert_with(|| (lane, clock::now()));
        if *waiting_on != lane {
            self.set.flush(std::mem::replace(waiting_on, lane));
        }
        debt.urgent |= urgent;
        debt.frames += 1;
        true
    }

    fn poll(&mut self, inbox: &mut impl Inbox) -> Result<()> {
        self.set.advance(&mut Arrivals {
            half: &mut self.half,
            inbox,
        })
    }

    fn reply(&mut self, lane: usize, all: bool) {
        if !all && !self.half.debt.is_due() {
            return;
        }
        let Some(stream) = &mut self.set.streams[lane] else {
            return;
        };
        let mut lanes = self.half.debt.unacknowledged.iter().peekable();
        let mut queued = true;
        while lanes.peek().is_some() {
            let frame = lanes.by_ref().take(ACKNOWLEDGEMENTS_PER_FRAME).map(|lane| {
                let (epoch, pieces) = self.half.arrivals[lane];
                Acknowledgement::new(LaneId { lane, epoch }, pieces)
            });
            let frame: ArrayVec<_, ACKNOWLEDGEMENTS_PER_FRAME> = frame.collect();
            let body = frame.as_bytes();
            queued &= stream.queue(Header::new(frame::ACKNOWLEDGEMENTS, body.len()), body);
        }
        self.set.flush(lane);
        if let Some((other, _)) = self.half.debt.credits.filter(|&(other, _)| other != lane) {
            self.set.flush(other);
        }
        if queued {
            self.half.debt = Debt::default();
        }
    }
}
