//! The send half's streams.

use std::io;

use zerocopy::FromBytes;

use super::credits::CreditRing;
use super::frame::{self, Acknowledgement, COPY_LIMIT, Destination, Header};
use super::lanes::{Role, Streams};
use super::matching::{CopyLanes, EarlyMatcher};
use super::pace::Pace;
use super::run::Run;
use super::socket;
use super::stream::{Sink, Stream};
use crate::clock::{self, MILLISECOND, Nanos};
use crate::error::{Result, error};
use crate::lane_set::LaneSet;
use crate::memory::Span;
use crate::proto::{Credit, LaneId, Message, SendLanes};

/// A longer message gains nothing from following the last on its stream.
const FAVOURED_BYTES: u32 = 256 << 10;

/// Pieces of one life of a lane.
#[derive(Clone, Copy, Default)]
struct Tally {
    epoch: u32,
    posted: u64,
    acknowledged: u64,
    reported: u64,
    /// `posted`, as of the last piece that the host waits for.
    awaited: u64,
}

pub struct Sending {
    credits: CreditRing,
    tallies: Box<[Tally]>,
    /// Lanes with acknowledgements that `poll` has not reported.
    news: LaneSet,
    /// Lanes with an unacknowledged piece that the host waits for.
    awaited: LaneSet,
    last_awaited: usize,
    pace: Pace,
    run: Run,
}

pub type SendStreams = Streams<Sending>;

impl SendStreams {
    /// `threads` is what the settings say of workers.
    pub fn new(lanes: usize, threads: Option<usize>) -> io::Result<Self> {
        let half = Sending {
            credits: CreditRing::new(),
            tallies: vec![Tally::default(); lanes].into(),
            news: LaneSet::EMPTY,
            awaited: LaneSet::EMPTY,
            pace: Pace::default(),
            run: Run::default(),
            last_awaited: 0,
        };
        Self::of(half, lanes, threads)
    }
}

impl Role for Sending {
    fn on_install(&mut self, id: LaneId) {
        self.tallies[id.lane] = Tally {
            epoch: id.epoch,
            ..Tally::default()
        };
    }

    fn on_fence(&mut self, lane: usize) {
        self.awaited.remove(lane);
    }

    /// So that sparse messages do not keep to a lane that has become slow.
    fn on_tick(&mut self) {
        self.run.end();
        self.pace.review();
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
            if tally.acknowledged >= tally.awaited {
                self.awaited.remove(id.lane);
            }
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

impl SendStreams {
    /// Whether the network has delivered a piece that the receiver has yet to answer. Processors are
    /// then the limit, and unless there are workers, a change of stream only adds to their work.
    fn outruns_receiver(&self, lane: usize, size: u32) -> bool {
        let keeps_up =
            |stream: &Stream| stream.handle().is_none() && socket::backlog(stream.fd()) <= size / 2;
        size <= FAVOURED_BYTES
            && self.half.awaited.contains(lane)
            && self.set.streams[lane].as_ref().is_some_and(keeps_up)
    }
}

impl SendLanes for SendStreams {
    type Destination = Destination;
    type Matcher = EarlyMatcher;

    /// Longer than a delayed acknowledgement.
    const ATTEMPT: Nanos = 50 * MILLISECOND;
    const SLOW_POSTS: bool = true;

    fn credit(&self, number: u32, into: &mut Credit) -> bool {
        self.half.credits.read(number, into)
    }

    fn favourite(&self, size: u32) -> Option<usize> {
        let Sending { run, awaited, .. } = &self.half;
        let lane = match size <= COPY_LIMIT {
            // Behind a large piece it would wait longer than its company is worth.
            true => Some(run.lane).filter(|&lane| run.wants(size) && !awaited.contains(lane)),
            false => Some(self.half.last_awaited).filter(|&lane| self.outruns_receiver(lane, size)),
        };
        lane.filter(|&lane| !self.set.blocked.contains(lane))
    }

    fn host_pace(&self) -> Nanos {
        self.half.pace.mean
    }

    fn transit(&self) -> Option<Nanos> {
        let mut streams = self.set.streams.iter().flatten();
        streams.find_map(|it| socket::transit(it.fd()))
    }

    fn post(
        &mut self,
        lane: usize,
        message: &Message<Destination>,
        offset: u32,
        length: u32,
    ) -> bool {
        let is_copy = message.destination.copy.is_some();
        let stream = self.set.streams[lane].as_mut();
        let Some(stream) = stream.filter(|_| !self.set.blocked.contains(lane)) else {
            return false;
        };
        let half = &mut self.half;
        let piece = message
            .source
            .part(offset, length)
            .expect("a piece lies within its message");
        if is_copy {
            half.run.add(lane, length, clock::now());
        }
        let gathers = is_copy && half.run.is_flood() && stream.job().is_none();
        let header = Header::of_piece(message, offset, length);
        let header = header
            .pipelined(!half.awaited.is_empty())
            .gathering(gathers);
        let tally = &mut half.tallies[lane];
        tally.posted += 1;
        if !is_copy {
            tally.awaited = tally.posted;
            half.awaited.insert(lane);
            half.last_awaited = lane;
        }
        if !stream.offload(header, piece) {
            stream.outbox.push_piece(header, piece);
        }
        if !gathers {
            stream.stop_gathering();
        }
        self.set.flush(lane);
        if let Some(stream) = self.set.streams[lane].as_mut().filter(|_| gathers) {
            stream.start_gathering();
        }
        if is_copy {
            self.half.run.written_at = clock::now();
        }
        true
    }

    fn poll(&mut self, mut delivered: impl FnMut(usize)) {
        self.fetch_credits();
        for lane in std::mem::take(&mut self.half.news).iter() {
            let tally = &mut self.half.tallies[lane];
            // Once a lane is removed, only the fence's count says what arrived on it.
            if self.set.streams[lane].is_some() {
                (tally.reported..tally.acknowledged).for_each(|_| delivered(lane));
                tally.reported = tally.acknowledged;
            }
        }
        (self.half.pace).on_poll(clock::now(), !self.half.awaited.is_empty());
    }
}

impl CopyLanes for SendStreams {
    fn fetch_credits(&mut self) {
        if let Err(error) = self.set.advance(&mut self.half) {
            self.set.fail(0, error.to_string(), true);
        }
    }

    fn has_written_all(&self) -> bool {
        self.set.blocked.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};
    use std::time::Duration;

    use zerocopy::IntoBytes;

    use super::*;
    use crate::fork::Socket;
    use crate::memory::Arena;
    use crate::proto::{FIRST_CREDIT, Lanes, Matcher};
    use crate::tcp::frame::HEADER_BYTES;

    /// Two lanes, with their far ends.
    fn connected() -> (SendStreams, [TcpStream; 2]) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut streams = SendStreams::new(2, Some(0)).unwrap();
        let peers = [0, 1].map(|lane| {
            let own = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            own.set_nodelay(true).unwrap();
            let id = LaneId { lane, epoch: 1 };
            streams.install(id, Stream::new(Socket::new(own)));
            let (peer, _) = listener.accept().unwrap();
            let patience = Duration::from_secs(30);
            peer.set_read_timeout(Some(patience)).unwrap();
            peer
        });
        (streams, peers)
    }

    fn post(streams: &mut SendStreams, lane: usize, memory: &Arena, size: u32) {
        let message = Message {
            // SAFETY: each test drops its streams before its memory.
            source: unsafe { memory.span() }.prefix(size),
            destination: Destination {
                copy: (size <= COPY_LIMIT).then_some(0),
                ..Destination::default()
            },
            ..Message::default()
        };
        assert!(streams.post(lane, &message, 0, size));
    }

    fn expect(mut peer: &TcpStream, pieces: usize, size: usize) {
        let mut bytes = vec![0; pieces * (HEADER_BYTES + size)];
        peer.read_exact(&mut bytes).unwrap();
    }

    #[test]
    fn only_a_flood_is_gathered_and_its_end_needs_no_further_call() {
        let (memory, (mut streams, peers)) = (Arena::new(64).unwrap(), connected());
        let send_at = |streams: &mut SendStreams, time| {
            clock::VIRTUAL_TIME.set(Some(time));
            post(streams, 1, &memory, 64);
            let stream = streams.set.streams[1].as_ref().unwrap();
            !socket2::SockRef::from(&stream.fd()).tcp_nodelay().unwrap()
        };
        let gathered = (0..40).filter(|_| send_at(&mut streams, clock::SECOND));
        assert_eq!(gathered.count(), 24);
        expect(&peers[1], 40, 64);

        let slow = (1..40).filter(|nth| send_at(&mut streams, nth * 2 * clock::SECOND));
        assert_eq!(slow.count(), 2);
    }

    #[test]
    fn a_send_that_finds_the_window_full_looks_for_credits() {
        let memory = Arena::new(COPY_LIMIT as usize).unwrap();
        let (mut streams, [mut peer, _other]) = connected();
        let mut matcher = <EarlyMatcher as Matcher<SendStreams>>::new("test").unwrap();
        let mut send = |streams: &mut SendStreams| {
            let mut message = Message {
                // SAFETY: it is only copied.
                source: unsafe { memory.span() }.prefix(COPY_LIMIT),
                ..Message::default()
            };
            let is_taken = matcher.claim(streams, &mut message, 0, |_| false).unwrap();
            Matcher::<SendStreams>::on_copy_delivered(&mut matcher, &message);
            is_taken
        };
        while send(&mut streams) {}

        let mut header = Header::new(frame::CREDIT, 8);
        header.credit = FIRST_CREDIT.into();
        let credit = [header.as_bytes(), [COPY_LIMIT, 0].as_bytes()].concat();
        peer.write_all(&credit).unwrap();
        while !socket::poll(&mut streams.sockets().unwrap().to_vec()) {}
        assert!(send(&mut streams));
    }

    #[test]
    fn a_flood_of_small_messages_does_not_keep_to_one_lane() {
        let (memory, (mut streams, _peers)) = (Arena::new(1000).unwrap(), connected());
        (0..31).for_each(|_| post(&mut streams, 0, &memory, 1000));
        assert_eq!(streams.favourite(1000), Some(0));
        post(&mut streams, 0, &memory, 1000);
        assert_eq!(streams.favourite(1000), None);
    }

    #[test]
    fn what_a_peer_has_not_read_is_not_in_transit() {
        const SIZE: u32 = 32 << 10;
        let (memory, (mut streams, _peers)) = (Arena::new(SIZE as usize).unwrap(), connected());
        while streams.has_written_all() {
            post(&mut streams, 1, &memory, SIZE);
        }
        let has_arrived = (0..30_000).any(|_| {
            std::thread::sleep(Duration::from_millis(1));
            streams.transit().is_none()
        });
        assert!(has_arrived);
    }

    #[test]
    fn a_stream_is_favoured_only_while_the_network_keeps_up() {
        const SIZE: u32 = 32 << 10;
        let (memory, (mut streams, _peers)) = (Arena::new(SIZE as usize).unwrap(), connected());
        assert_eq!(streams.favourite(SIZE), None);
        post(&mut streams, 1, &memory, SIZE);
        let is_favoured = (0..30_000).any(|_| {
            std::thread::sleep(Duration::from_millis(1));
            streams.favourite(SIZE) == Some(1)
        });
        assert!(is_favoured);
        // The peer reads nothing, so its window closes.
        while streams.favourite(SIZE).is_some() {
            post(&mut streams, 1, &memory, SIZE);
        }
        assert!(
            streams.has_written_all(),
            "it was favoured until it was full"
        );
    }
}
