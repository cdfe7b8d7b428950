//! A queue pair's requester: it cuts requests into bursts, books their time on the path, and
//! goes back to what was lost.

use std::collections::VecDeque;

use braid_soft_fabric::shared::QpSlot;
use braid_verbs::sys::*;

use super::deliver::Verdict;
use super::request::Request;
use super::route::Loss;
use super::site::{NEVER, PAUSE_NS, Site};

/// A point in the stream of requests, which are numbered from 0.
#[derive(Clone, Copy, Default)]
struct Position {
    request: u64,
    offset: u64,
}

impl Position {
    fn pass(&mut self, bytes: u64, request_length: u64) {
        self.offset += bytes;
        if self.offset == request_length {
            *self = Self {
                request: self.request + 1,
                offset: 0,
            };
        }
    }
}

/// Consecutive packets of one request. The first on the wire starts at `Sender::landed`.
struct Burst {
    arrives_at: u64,
    length: u64,
}

/// Requests before `end` succeeded; if `status` is an error, the one at `end` failed with it.
struct Answer {
    arrives_at: u64,
    end: u64,
    status: u32,
}

pub const PSN_MASK: u32 = 0xff_ffff;

pub enum Outcome {
    Copied(u64),
    Acknowledged { end: u64, status: u32 },
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Flow {
    #[default]
    Running,
    /// A burst was lost, so those behind it would be out of sequence.
    Stalled,
    /// An error is on its way back.
    Doomed,
}

#[derive(Default)]
pub struct Sender {
    requests: VecDeque<Request>,
    /// The number of the oldest request that has not completed.
    pub first: u64,
    /// Requests before this one have given up their slots.
    pub freed: u64,
    /// What the responder expects next, and the PSN there.
    landed: Position,
    pub psn: u32,
    /// What is to be transmitted next, and from when.
    next: Position,
    ready_at: u64,
    wire: VecDeque<Burst>,
    answers: VecDeque<Answer>,
    flow: Flow,
    /// Runs only after a loss, so a loaded machine cannot set it off.
    retry_at: Option<u64>,
    loss: Loss,
    retries: u8,
    rnr_retries: u8,
    /// In the error state. What is on the wire still lands, until the flush.
    pub has_failed: bool,
}

impl Sender {
    fn end(&self) -> u64 {
        self.first + self.requests.len() as u64
    }

    fn request(&self, position: Position) -> &Request {
        &self.requests[(position.request - self.first) as usize]
    }

    pub fn slots_in_use(&self) -> u64 {
        self.end() - self.freed
    }

    pub fn post(&mut self, request: Request, now: u64) {
        if self.next.request == self.end() || self.flow == Flow::Stalled {
            self.ready_at = self.ready_at.max(now);
        }
        // If the new packet gets through, the responder asks for the missing ones at once.
        if self.flow == Flow::Stalled {
            self.flow = Flow::Running;
        }
        self.requests.push_back(request);
    }

    pub fn retire(&mut self) -> Option<Request> {
        let request = self.requests.pop_front()?;
        self.first += 1;
        Some(request)
    }

    pub fn clear_wire(&mut self) {
        self.wire.clear();
        self.next = self.landed;
    }

    /// When an answer arrives, a burst arrives, a burst leaves and the retry timer ends.
    fn times(&self) -> [u64; 4] {
        let arrival = self.wire.front().map_or(NEVER, |burst| burst.arrives_at);
        if self.has_failed {
            return [NEVER, arrival, NEVER, NEVER];
        }
        let can_transmit = self.flow == Flow::Running && self.next.request < self.end();
        [
            self.answers
                .front()
                .map_or(NEVER, |answer| answer.arrives_at),
            arrival,
            if can_transmit { self.ready_at } else { NEVER },
            self.retry_at.unwrap_or(NEVER),
        ]
    }

    pub fn due(&self) -> u64 {
        self.times().into_iter().fold(NEVER, u64::min)
    }

    /// Does the earliest thing. Bursts keep to modelled time, so a late caller catches up;
    /// timers start from `now`, so it does not use up its retries in doing so.
    pub fn step(
        &mut self,
        site: &Site,
        qp: &QpSlot,
        attributes: &ibv_qp_attr,
        now: u64,
    ) -> Outcome {
        let due = self.due();
        let [answer_at, arrival, departure, _] = self.times();
        if answer_at == due
            && let Some(Answer { end, status, .. }) = self.answers.pop_front()
        {
            return Outcome::Acknowledged { end, status };
        } else if arrival == due {
            return Outcome::Copied(self.arrive(site, qp, attributes, now));
        } else if departure == due {
            self.transmit(site, qp);
        } else {
            self.retry(site, qp, attributes, now);
        }
        Outcome::Copied(0)
    }

    /// Booking one burst at a time is what makes queue pairs take turns on a path.
    fn transmit(&mut self, site: &Site, qp: &QpSlot) {
        let request = self.request(self.next);
        let path = site.path_of(qp);
        let (total, is_reverse) = (request.length, usize::from(request.fetches()));
        let rate = match qp.throttle.get() {
            0 => {
                let links = path
                    .into_iter()
                    .flat_map(|path| [path, &site.device_of(qp).link]);
                let rates = links.map(|link| link.bytes_per_second.get());
                rates.filter(|&rate| rate > 0).min().unwrap_or(0)
            }
            throttle => throttle,
        };
        let length = (total - self.next.offset).min(burst_size(rate));
        let mut arrives_at = self.ready_at;
        if let Some(path) = path {
            let direction = qp.direction.get() as usize ^ is_reverse;
            let start = self.ready_at.max(site.device_of(qp).paused_until.get());
            let throttled = (length * 1_000_000_000).checked_div(qp.throttle.get());
            self.ready_at =
                (path.reserve(direction, start, length)).max(start + throttled.unwrap_or(0));
            for (way, end) in [Some(qp), site.shared.peer_of(qp)]
                .into_iter()
                .flatten()
                .enumerate()
            {
                let (link, way) = (&site.device_of(end).link, way ^ is_reverse);
                self.ready_at = self.ready_at.max(link.reserve(way, start, length));
            }
            arrives_at = self.ready_at + path.delay_ns.get();
        }
        self.wire.push_back(Burst { arrives_at, length });
        self.next.pass(length, total);
    }

    fn arrive(&mut self, site: &Site, qp: &QpSlot, attributes: &ibv_qp_attr, now: u64) -> u64 {
        let Burst { arrives_at, length } = self.wire[0];
        let request = self.request(self.landed);
        let total = request.length;
        let answered_at = arrives_at + site.path_of(qp).map_or(0, |path| path.delay_ns.get());
        let packets = length.div_ceil(qp.mtu.get().into()).max(1) as u32;
        let next_psn = (self.psn + packets) & PSN_MASK;
        match site.deliver(
            qp,
            request,
            self.landed.offset,
            length,
            [self.psn, next_psn],
        ) {
            Verdict::Landed { answer_lost } => {
                self.wire.pop_front();
                self.psn = next_psn;
                self.landed.pass(length, total);
                if let Some(loss) = answer_lost {
                    self.start_timer(loss, attributes, now);
                } else {
                    (self.retries, self.rnr_retries) = (0, 0);
                    if self.retry_at.take().is_some() || self.landed.offset == 0 {
                        self.answer(answered_at, IBV_WC_SUCCESS);
                    }
                }
                return length;
            }
            Verdict::Lost(loss) => {
                self.clear_wire();
                self.flow = Flow::Stalled;
                self.start_timer(loss, attributes, now);
            }
            Verdict::Later => self.wire[0].arrives_at = now + PAUSE_NS,
            Verdict::NoReceive { timer } => {
                const FOR_EVER: u8 = 7;
                site.me.totals.receiver_not_ready.add(1);
                if attributes.rnr_retry != FOR_EVER && self.rnr_retries >= attributes.rnr_retry {
                    self.doom(answered_at, IBV_WC_RNR_RETRY_EXC_ERR);
                } else {
                    self.clear_wire();
                    self.rnr_retries = self.rnr_retries.saturating_add(1);
                    (self.retries, self.retry_at) = (0, None);
                    self.ready_at = answered_at.max(now) + rnr_wait_ns(timer);
                    self.answer(answered_at, IBV_WC_SUCCESS);
                }
            }
            Verdict::Failed(status) => self.doom(answered_at, status),
        }
        0
    }

    fn answer(&mut self, arrives_at: u64, status: u32) {
        self.answers.push_back(Answer {
            arrives_at,
            end: self.landed.request,
            status,
        });
    }

    fn doom(&mut self, at: u64, status: u32) {
        self.clear_wire();
        self.flow = Flow::Doomed;
        self.retry_at = None;
        self.answer(at, status);
    }

    fn start_timer(&mut self, loss: Loss, attributes: &ibv_qp_attr, now: u64) {
        self.loss = loss;
        // A timeout of 0 means none.
        if attributes.timeout != 0 {
            self.retry_at
                .get_or_insert(now + (4096 << attributes.timeout));
        }
    }

    fn retry(&mut self, site: &Site, qp: &QpSlot, attributes: &ibv_qp_attr, now: u64) {
        self.retry_at = None;
        site.me.totals.retransmissions.add(1);
        if self.retries >= attributes.retry_cnt {
            if let Loss::Mismatch(why) = self.loss {
                Site::say(format_args!(
                    "QP {:#x} ran out of retries: {why}",
                    qp.number.get()
                ));
            }
            self.doom(now, IBV_WC_RETRY_EXC_ERR);
            // What landed without an answer fails too: the requester cannot know of it.
            let last = self.answers.len() - 1;
            self.answers[last].end = last
                .checked_sub(1)
                .map_or(self.first, |before| self.answers[before].end);
            return;
        }
        self.retries += 1;
        self.flow = Flow::Running;
        self.ready_at = self.ready_at.max(now);
        // A responder does not carry out a duplicate again; it only acknowledges it.
        match site.reach(qp, self.psn, |responder| responder.answers_lost) {
            Ok(None) => {
                let round_trip = site.path_of(qp).map_or(0, |path| 2 * path.delay_ns.get());
                self.answer(now + round_trip, IBV_WC_SUCCESS);
            }
            Ok(Some(loss)) | Err(loss) => self.start_timer(loss, attributes, now),
        }
    }
}

/// About a tenth of a millisecond's worth, in whole packets of any MTU.
fn burst_size(bytes_per_second: u64) -> u64 {
    const LARGEST: u64 = 256 << 10;
    match bytes_per_second {
        0 => LARGEST,
        rate => (rate / 10_000).clamp(4096, LARGEST).next_power_of_two(),
    }
}

/// The codes run 10, 20, 30, 40, 60, 80, 120 µs and so on; 0 is the longest, 655 ms.
fn rnr_wait_ns(code: u32) -> u64 {
    match code {
        0 => 10_000 << 16,
        1 => 10_000,
        _ if code.is_multiple_of(2) => 10_000 << (code / 2),
        _ => 15_000 << (code / 2),
    }
}
