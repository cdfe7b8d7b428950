//! One half of a connection. Both ranks make the same calls, and each does its half of the work.

use std::cell::Cell;
use std::ops::{Deref, Range};

use braid_host::abi::inspect::LaneStats;
use braid_host::{Buffer, Comm, Pattern, RecvComm, Region, Request, SendComm};

use crate::{until, until_some};

/// What a buffer holds before anything is put there.
pub const BLANK: u8 = 0xee;

enum Half {
    Send(SendComm),
    Receive(RecvComm),
}

pub struct MpiLink {
    half: Half,
    /// Numbers the messages alike at both ends, giving each its own tag and pattern.
    next_message: Cell<u64>,
}

/// A posted message, for [`MpiLink::finish`].
#[must_use]
pub struct Transfer {
    pub request: Request,
    buffer: Buffer,
    range: Range<usize>,
    pattern: Pattern,
}

impl From<SendComm> for MpiLink {
    fn from(comm: SendComm) -> Self {
        Self {
            half: Half::Send(comm),
            next_message: Cell::new(0),
        }
    }
}

impl From<RecvComm> for MpiLink {
    fn from(comm: RecvComm) -> Self {
        Self {
            half: Half::Receive(comm),
            next_message: Cell::new(0),
        }
    }
}

impl Deref for MpiLink {
    type Target = Comm;

    fn deref(&self) -> &Comm {
        match &self.half {
            Half::Send(comm) => comm,
            Half::Receive(comm) => comm,
        }
    }
}

impl MpiLink {
    /// Gives this connection patterns that no connection with another seed has.
    pub fn seeded(self, seed: u32) -> Self {
        self.next_message.set(u64::from(seed) << 32);
        self
    }

    pub fn sender(&self) -> Option<&SendComm> {
        match &self.half {
            Half::Send(comm) => Some(comm),
            Half::Receive(_) => None,
        }
    }

    pub fn receiver(&self) -> Option<&RecvComm> {
        match &self.half {
            Half::Send(_) => None,
            Half::Receive(comm) => Some(comm),
        }
    }

    pub fn sends(&self) -> bool {
        self.sender().is_some()
    }

    /// A new buffer, full of [`BLANK`].
    pub fn register(&self, len: usize) -> Region {
        let buffer = match crate::uses_dma_bufs() {
            true => Buffer::dma_buf(len),
            false => Buffer::new(len),
        };
        buffer.set(.., BLANK);
        Comm::register(self, &buffer).unwrap()
    }

    /// Posts the bytes as they are. A send is retried; a receive must be taken at once.
    #[track_caller]
    pub fn post(&self, region: &Region, range: Range<usize>, tag: i32) -> Request {
        let span = region.span(range);
        match &self.half {
            Half::Send(comm) => until_some("isend", || comm.isend(span, tag).unwrap()),
            Half::Receive(comm) => comm
                .irecv(span, tag)
                .unwrap()
                .expect("irecv gave no request"),
        }
    }

    #[track_caller]
    pub fn wait(&self, request: &mut Request) {
        until("a request", || self.test(request).unwrap());
    }

    /// Posts the next message: a pattern at the sender, a blanked range at the receiver.
    #[track_caller]
    pub fn start(&self, region: &Region, range: Range<usize>) -> Transfer {
        let number = self.next_message.replace(self.next_message.get() + 1);
        let (buffer, pattern) = (region.buffer().clone(), Pattern(number));
        if self.sends() {
            buffer.fill(range.clone(), pattern);
        } else {
            buffer.set(range.clone(), BLANK);
        }
        let request = self.post(region, range.clone(), number as i32);
        Transfer {
            request,
            buffer,
            range,
            pattern,
        }
    }

    /// Waits for the message and checks its size and bytes. The sender then overwrites its own,
    /// so that a plugin that reads them later is caught.
    #[track_caller]
    pub fn finish(&self, transfer: Transfer) {
        let Transfer {
            mut request,
            buffer,
            range,
            pattern,
        } = transfer;
        self.wait(&mut request);
        assert_eq!(request.sizes(), [range.len() as i32], "the size reported");
        if self.sends() {
            buffer.set(range, BLANK);
        } else {
            assert_eq!(buffer.check(range.clone(), pattern), Ok(()), "in {range:?}");
        }
    }

    /// In their order.
    #[track_caller]
    pub fn finish_all(&self, transfers: impl IntoIterator<Item = Transfer>) {
        for transfer in transfers {
            self.finish(transfer);
        }
    }

    /// One checked message from the start of the region.
    #[track_caller]
    pub fn one(&self, region: &Region, size: usize) {
        self.batch(region, 0, 1, size);
    }

    /// Posts `count` consecutive slices with no test between them, then finishes them in order.
    #[track_caller]
    pub fn batch(&self, region: &Region, offset: usize, count: usize, size: usize) {
        self.finish_all(self.start_batch(region, offset, count, size));
    }

    pub fn start_batch(
        &self,
        region: &Region,
        offset: usize,
        count: usize,
        size: usize,
    ) -> Vec<Transfer> {
        let starts = (0..count).map(|index| offset + index * size);
        starts
            .map(|start| self.start(region, start..start + size))
            .collect()
    }

    /// One of the lanes' counts, summed.
    pub fn total(&self, count: impl Fn(&LaneStats) -> u64) -> u64 {
        self.lane_stats().unwrap().iter().map(count).sum()
    }

    /// Checks the result, which dropping does not. Its regions must be gone.
    pub fn close(self) {
        match self.half {
            Half::Send(comm) => comm.close().unwrap(),
            Half::Receive(comm) => comm.close().unwrap(),
        }
    }
}
