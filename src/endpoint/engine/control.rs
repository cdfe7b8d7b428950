//! The two ends of a control connection, which carries frames in a ring of slots.

use std::collections::VecDeque;

use zerocopy::IntoBytes;

use crate::endpoint::Region;
use crate::endpoint::pipe::Pipe;
use crate::endpoint::wire::{Header, SLOT_BYTES};
use crate::error::{Error, Result, error};
use crate::proto::Request;
use crate::runtime::Transfer;

const SLOTS: usize = 32;

struct Ring {
    // First, so that the lanes stop before the slots are freed.
    pipe: Pipe,
    slots: Region,
    whole: Transfer,
    /// Of the slots from `oldest` on. Slots are counted without wrapping.
    requests: VecDeque<Request>,
    oldest: usize,
}

impl Ring {
    fn new(mut pipe: Pipe) -> Result<Self> {
        let slots = Region::new(SLOTS * SLOT_BYTES)?;
        Ok(Self {
            whole: pipe.transfer(&slots)?,
            pipe,
            slots,
            requests: VecDeque::with_capacity(SLOTS),
            oldest: 0,
        })
    }

    /// The first slot without a request.
    fn next(&self) -> usize {
        self.oldest + self.requests.len()
    }

    fn transfer(&self, slot: usize, length: usize) -> Transfer {
        Transfer {
            address: self.whole.address + (slot % SLOTS * SLOT_BYTES) as u64,
            length,
            ..self.whole
        }
    }

    /// A slot that no request is using.
    fn bytes(&mut self, slot: usize) -> &mut [u8] {
        assert!((self.next()..self.oldest + SLOTS).contains(&slot));
        let start = self.slots.as_ptr().wrapping_add(slot % SLOTS * SLOT_BYTES);
        // SAFETY: the region is ours alone, and only a request lets a lane touch a slot.
        unsafe { std::slice::from_raw_parts_mut(start, SLOT_BYTES) }
    }

    /// The length of the oldest request, if it has finished.
    fn take_finished(&mut self) -> Result<Option<usize>> {
        let Some(&request) = self.requests.front() else {
            return Ok(None);
        };
        let (connection, mut length) = (&self.pipe.connection, 0);
        let finished = connection.test(request, |_, moved| length = moved as usize)?;
        Ok(finished.then(|| {
            self.requests.pop_front();
            self.oldest += 1;
            length
        }))
    }
}

pub struct Inbox {
    ring: Ring,
    /// Why no more slots can be posted. Those that are may still hold messages.
    ended: Option<Error>,
}

impl Inbox {
    pub fn new(pipe: Pipe) -> Result<Self> {
        Ring::new(pipe).map(|ring| Self { ring, ended: None })
    }

    pub fn pipe(&self) -> &Pipe {
        &self.ring.pipe
    }

    /// The next message. Its slot is posted again by the next call, when it costs no latency.
    pub fn next(&mut self) -> Result<Option<&[u8]>> {
        let ring = &mut self.ring;
        while ring.requests.len() < SLOTS && self.ended.is_none() {
            let slot = ring.transfer(ring.next(), SLOT_BYTES);
            match ring.pipe.connection.receive(&[slot]) {
                Ok(Some(request)) => ring.requests.push_back(request),
                Ok(None) => break,
                Err(why) => self.ended = Some(why),
            }
        }
        if let Some(why) = self.ended.as_ref().filter(|_| ring.requests.is_empty()) {
            return Err(why.clone());
        }
        let length = ring.take_finished()?;
        Ok(length.map(|length| &ring.bytes(ring.oldest + SLOTS - 1)[..length]))
    }
}

/// Frames share a slot when they are written faster than slots leave.
#[derive(Default)]
pub struct Outbox {
    ring: Option<Ring>,
    /// Of the slots that have frames and no request.
    filled: VecDeque<usize>,
    /// Answers that have found no slot. They never wait for the peer's host.
    overflow: VecDeque<Vec<u8>>,
}

impl Outbox {
    pub fn connect(&mut self, pipe: Pipe) -> Result<()> {
        self.ring = Some(Ring::new(pipe)?);
        Ok(())
    }

    pub fn pipe(&self) -> Option<&Pipe> {
        self.ring.as_ref().map(|ring| &ring.pipe)
    }

    pub fn is_busy(&self) -> bool {
        let has_frames = !self.filled.is_empty() || !self.overflow.is_empty();
        (self.ring.as_ref()).is_some_and(|ring| has_frames || !ring.requests.is_empty())
    }

    pub fn backlog(&self) -> usize {
        self.overflow.len()
    }

    fn claim(&mut self, length: usize) -> Option<&mut [u8]> {
        let ring = self.ring.as_mut()?;
        if (self.filled.back()).is_none_or(|used| used + length > SLOT_BYTES) {
            if ring.requests.len() + self.filled.len() == SLOTS {
                return None;
            }
            self.filled.push_back(0);
        }
        let slot = ring.next() + self.filled.len() - 1;
        let used = self.filled.back_mut()?;
        *used += length;
        Some(&mut ring.bytes(slot)[*used - length..*used])
    }

    /// Writes a header and returns the place for its body, if there is room now.
    pub fn begin(&mut self, header: &Header) -> Option<&mut [u8]> {
        if !self.overflow.is_empty() {
            return None;
        }
        let frame = self.claim(size_of::<Header>() + header.body.get() as usize)?;
        let (front, body) = frame.split_at_mut(size_of::<Header>());
        front.copy_from_slice(header.as_bytes());
        Some(body)
    }

    /// Queues a frame that cannot be put off.
    pub fn push(&mut self, mut header: Header, body: &[u8]) {
        header.body = (body.len() as u32).into();
        match self.begin(&header) {
            Some(place) => place.copy_from_slice(body),
            None => self.overflow.push_back([header.as_bytes(), body].concat()),
        }
    }

    /// Returns whether anything left or finished.
    pub fn flush(&mut self) -> Result<bool> {
        let mut worked = false;
        while self.is_busy() {
            while let Some(frame) = self.overflow.pop_front() {
                let Some(place) = self.claim(frame.len()) else {
                    self.overflow.push_front(frame);
                    break;
                };
                place.copy_from_slice(&frame);
            }
            let ring = (self.ring.as_mut()).ok_or_else(|| error!(Internal, "no connection"))?;
            let before = (ring.oldest, ring.next());
            while let Some(&length) = self.filled.front()
                && let Some(request) =
                    (ring.pipe.connection).send(ring.transfer(ring.next(), length))?
            {
                ring.requests.push_back(request);
                self.filled.pop_front();
            }
            while ring.take_finished()?.is_some() {}
            worked |= before != (ring.oldest, ring.next());
            if before.0 == ring.oldest || self.overflow.is_empty() {
                break;
            }
        }
        Ok(worked)
    }
}
