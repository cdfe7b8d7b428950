//! The send half's streams.

use zerocopy::FromBytes;

use super::credits::CreditRing;
use super::frame::{self, Acknowledgement, Header};
use super::lanes::{Half, Streams};
use super::stream::Sink;
use crate::clock::{self, Nanos};
use crate::error::{Result, error};
use crate::lane_set::LaneSet;
use crate::memory::Span;
use crate::transport::{Credit, LaneId, Message, SendLanes};

/// Pieces of one life of a lane.
#[derive(Clone, Copy, Default)]
struct Tally {
    epoch: u32,
    posted: u64,
    acknowledged: u64,
    reported: u64,
}

pub struct Sending {
    credits: CreditRing,
    tallies: Box<[Tally]>,
    /// Lanes with acknowledgements that `poll` has not reported.
    news: LaneSet,
}

pub type SendStreams = Streams<Sending>;

impl Half for Sending {
    fn new(lanes: usize) -> Self {
        Self {
            credits: CreditRing::new(),
            tallies: vec![Tally::default(); lanes].into(),
            news: LaneSet::EMPTY,
        }
    }

    fn on_install(&mut self, id: LaneId) {
        self.tallies[id.lane] = Tally {
            epoch: id.epoch,
            ..Tally::default()
        };
    }
}

impl Sending {
    fn acknowledge(&mut self, acknowledgement: &Acknowledgement) -> Result<()> {
        let (id, pieces) = (acknowledgement.id(), acknowledgement.pieces.get());
        if let Some(tally) = self
            .tallies
            .get_mut(id.lane)
            .filter(|tally| tally.epoch == id.epoch)
        {
            if pieces > tally.posted {
                return Err(error!(
                    Remote,
                    "the peer acknowledged {pieces} of {} pieces", tally.posted
                ));
            }
            tally.acknowledged = tally.acknowledged.max(pieces);
            self.news.insert(id.lane);
        }
        Ok(())
    }
}

impl Sink for Sending {
    fn locate(&mut self, _: &Header) -> Result<Span> {
        Err(error!(Remote, "the receiver sent a message"))
    }

    fn accept(&mut self, _: usize, header: &Header, body: &[u8]) -> Result<()> {
        let malformed = || {
            error!(
                Remote,
                "the peer sent a frame of kind {} and {} bytes",
                header.kind,
                body.len()
            )
        };
        match header.kind {
            frame::CREDIT => self
                .credits
                .accept(header.credit.get(), body)
                .ok_or_else(malformed),
            frame::ACKNOWLEDGEMENTS => {
                let list = <[Acknowledgement]>::ref_from_bytes(body).map_err(|_| malformed())?;
                list.iter()
                    .try_for_each(|acknowledgement| self.acknowledge(acknowledgement))
            }
            _ => Err(malformed()),
        }
    }
}

impl SendLanes for SendStreams {
    fn credit(&self, number: u32, into: &mut Credit) -> bool {
        self.half.credits.read(number, into)
    }

    fn fetch_credits(&mut self) {
        if let Err(error) = self.set.advance(&mut self.half) {
            self.set.fail(0, error.to_string(), true);
        }
    }

    fn post(&mut self, lane: usize, message: &Message, offset: u32, length: u32) -> bool {
        let Some(stream) = self.set.streams[lane]
            .as_mut()
            .filter(|stream| stream.is_flushed())
        else {
            return false;
        };
        let piece = message
            .source
            .part(offset, length)
            .expect("a piece lies within its message");
        stream.queue_piece(Header::of_piece(message, offset, length), piece);
        self.half.tallies[lane].posted += 1;
        self.set.flush(lane);
        true
    }

    fn poll(&mut self, mut delivered: impl FnMut(usize, Nanos)) {
        self.fetch_credits();
        for lane in std::mem::take(&mut self.half.news).iter() {
            let tally = &mut self.half.tallies[lane];
            // Once a lane is stopped, only the fence's count says what arrived on it.
            if self.set.streams[lane].is_some() {
                let now = clock::now();
                (tally.reported..tally.acknowledged).for_each(|_| delivered(lane, now));
                tally.reported = tally.acknowledged;
            }
        }
    }

    fn is_flushed(&self) -> bool {
        self.set.blocked.is_empty()
    }
}
