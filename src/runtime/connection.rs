//! One end of a connection, as its host uses it.

use std::sync::Arc;

use super::driver::State;
use super::shared::{AnyHalf, Shared, SharedHalf};
use crate::error::{Error, Result, error};
use crate::fork::Birth;
use crate::limits::MAX_GROUP;
use crate::memory::{Buffer, Memory, RegionId, Regions, Use};
use crate::proto::{Half, ReceiveLanes, Receiver, Request, SendLanes, Sender};
use crate::tcp::{ReceiveStreams, SendStreams};
use crate::verbs::VerbsLanes;

/// A message to send, or a buffer to receive one into.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// Of its first byte.
    pub address: u64,
    /// In bytes.
    pub length: usize,
    /// The nth send with a tag goes to the nth buffer with that tag.
    pub tag: i32,
    /// The registration that covers it. An empty transfer needs none.
    pub region: Option<RegionId>,
}

impl Transfer {
    /// For a request on the half that has these regions.
    #[inline]
    fn buffer(self, regions: &Regions) -> Result<Buffer> {
        // SAFETY: `deregister` and `close` release a region only once the half has let go of it.
        unsafe { regions.check(self.region, self.address, self.length) }
    }
}

/// A send half or a receive half. Its calls may come from any thread, and none waits for the peer.
///
/// Dropping it is as [`Self::close`], but only logs an error. A forked child can do nothing with
/// its parent's connections but drop them.
pub struct Connection {
    kind: Kind,
    birth: Birth,
    is_closed: bool,
}

/// The data path matches on these, so that each is compiled apart. All else goes through [`AnyHalf`].
pub enum Kind {
    VerbsSend(Arc<Shared<Sender<VerbsLanes>>>),
    VerbsReceive(Arc<Shared<Receiver<VerbsLanes>>>),
    TcpSend(Arc<Shared<Sender<SendStreams>>>),
    TcpReceive(Arc<Shared<Receiver<ReceiveStreams>>>),
}

impl Connection {
    pub(crate) fn new(kind: Kind) -> Self {
        Self {
            kind,
            birth: Birth::now(),
            is_closed: false,
        }
    }

    /// In a forked child its locks may be held for ever, and its lanes are the parent's.
    #[inline]
    fn kind(&self) -> Result<&Kind> {
        self.birth.check("connection").map(|()| &self.kind)
    }

    pub(crate) fn half(&self) -> Result<&dyn AnyHalf> {
        self.kind().map(Kind::any)
    }

    /// `None` means "not yet": there is no credit for the tag, or no free request.
    #[inline]
    pub fn send(&self, message: Transfer) -> Result<Option<Request>> {
        match self.kind()? {
            Kind::VerbsSend(half) => half.send(message),
            Kind::TcpSend(half) => half.send(message),
            _ => Err(wrong_half("a receive half cannot send")),
        }
    }

    /// Posts 1 to 8 buffers as one request. `None` means that there is no free request yet.
    #[inline]
    pub fn receive(&self, buffers: &[Transfer]) -> Result<Option<Request>> {
        self.receive_each(buffers.iter().copied())
    }

    /// As [`Self::receive`], for a caller that converts its buffers as they are taken.
    #[doc(hidden)]
    #[inline]
    pub fn receive_each(
        &self,
        buffers: impl ExactSizeIterator<Item = Transfer>,
    ) -> Result<Option<Request>> {
        if !(1..=MAX_GROUP).contains(&buffers.len()) {
            return Err(wrong_count(buffers.len()));
        }
        match self.kind()? {
            Kind::VerbsReceive(half) => half.receive(buffers),
            Kind::TcpReceive(half) => half.receive(buffers),
            _ => Err(wrong_half("a send half cannot receive")),
        }
    }

    /// Advances the whole connection, and returns whether the request has finished. If so it is
    /// forgotten, and `moved` is called with the index and the bytes of each of its buffers. After
    /// an error too, no lane touches those buffers, unless the error says so.
    #[inline]
    pub fn test(&self, request: Request, moved: impl FnMut(usize, u32)) -> Result<bool> {
        match self.kind()? {
            Kind::VerbsSend(half) => half.test(request, moved),
            Kind::VerbsReceive(half) => match request.flush() {
                Some(number) => half.test_flush(number),
                None => half.test_receive(request, moved),
            },
            Kind::TcpSend(half) => half.test(request, moved),
            Kind::TcpReceive(half) => half.test(request, moved),
        }
    }

    /// Makes received bytes visible to a GPU. `buffers` have the lengths that arrived. `None`
    /// means that there is nothing to wait for; otherwise the request is tested like any other.
    pub fn flush(&self, buffers: &[Transfer]) -> Result<Option<Request>> {
        match self.kind()? {
            Kind::VerbsReceive(half) => half.flush(buffers),
            Kind::TcpReceive(_) => Ok(None),
            _ => Err(wrong_half("a send half cannot flush")),
        }
    }

    /// Registers memory for transfers. Registering a range again is cheap.
    ///
    /// # Safety
    /// The range stays mapped until it is deregistered or the connection is closed, and for good if
    /// that fails. While a request is unfinished, nothing else writes its buffer, or reads it if it
    /// is a receive's.
    pub unsafe fn register(&self, address: u64, length: usize, memory: Memory) -> Result<RegionId> {
        let purpose = match self.is_send_half() {
            true => Use::Send,
            false => Use::Receive,
        };
        // SAFETY: the caller's promise.
        unsafe {
            self.half()?
                .register(address, length as u64, memory, purpose)
        }
    }

    /// If a transfer still uses the region, the connection is aborted, and this waits until its
    /// lanes have stopped. After a [system error](crate::ErrorKind::System) the NIC may still reach
    /// the memory.
    pub fn deregister(&self, region: RegionId) -> Result<()> {
        self.half().map_or(Ok(()), |half| half.deregister(region))
    }

    /// Ends its registrations and abandons unfinished requests, for whose lanes it waits until they
    /// have stopped. After an error the NIC may still reach the memory that was registered.
    pub fn close(mut self) -> Result<()> {
        self.close_once()
    }

    pub(crate) fn close_once(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.is_closed, true) {
            return Ok(());
        } else if self.birth.is_inherited() {
            // A child must not say goodbye for its parent, nor touch its queue pairs or memory keys.
            self.kind.any().leak();
            return Ok(());
        }
        self.kind.any().close()
    }

    /// Fails a working lane as its NIC might, with whatever it carries: a drill. With failover on,
    /// the other lanes take over and it is replaced.
    pub fn kill_lane(&self, lane: usize) -> Result<()> {
        self.half()?.kill_lane(lane)
    }

    /// Adds what to wait on before the next call can make progress. `false` if only polling will show.
    pub(crate) fn sockets(&self, into: &mut Vec<libc::pollfd>) -> bool {
        let mut add = |all: &[libc::pollfd]| into.extend(all.iter().filter(|it| it.fd >= 0));
        let added = match self.kind() {
            Ok(Kind::TcpSend(half)) => half
                .driver
                .lock()
                .half
                .common()
                .lanes
                .sockets()
                .map(&mut add),
            Ok(Kind::TcpReceive(half)) => half.driver.lock().half.common().lanes.sockets().map(add),
            _ => None,
        };
        added.is_some()
    }

    /// `waker` is woken whenever the monitor has done a tick, in which requests may have finished
    /// and sockets changed. Only the first one counts.
    pub(crate) fn wake_after_monitor(&self, waker: std::task::Waker) {
        if let Ok(half) = self.half() {
            half.wake_after_monitor(waker);
        }
    }

    /// Lets other threads write, with atomics, the buffers of sends in what is registered after this.
    pub(crate) fn allow_racing_writes(&self) {
        if let Ok(half) = self.half() {
            half.allow_racing_writes();
        }
    }

    /// Otherwise it is the receive half.
    pub fn is_send_half(&self) -> bool {
        matches!(self.kind, Kind::VerbsSend(_) | Kind::TcpSend(_))
    }

    pub(super) fn facts(&self) -> &super::shared::Facts {
        self.kind.any().facts()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.close_once().unwrap_or_else(|why| why.report());
    }
}

impl Kind {
    fn any(&self) -> &dyn AnyHalf {
        match self {
            Self::VerbsSend(half) => half,
            Self::VerbsReceive(half) => half,
            Self::TcpSend(half) => half,
            Self::TcpReceive(half) => half,
        }
    }
}

#[cold]
fn wrong_half(what: &str) -> Error {
    error!(InvalidArgument, "{what}")
}

#[cold]
fn wrong_count(count: usize) -> Error {
    error!(
        InvalidArgument,
        "a receive has 1 to {MAX_GROUP} buffers, not {count}"
    )
}

impl<H: SharedHalf> Shared<H> {
    /// While the monitor has the lock, the answer is "not yet".
    #[inline]
    fn try_call<T>(
        &self,
        body: impl FnOnce(&mut State<H>) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        match self.driver.try_lock() {
            Some(mut state) => self.driver.call(&mut state, body),
            None => Ok(None),
        }
    }

    #[inline]
    fn test(&self, request: Request, moved: impl FnMut(usize, u32)) -> Result<bool> {
        let finished = self.try_call(|state| Ok(state.half.test(request, moved)?.then_some(())))?;
        Ok(finished.is_some())
    }
}

impl<L: SendLanes> Shared<Sender<L>>
where
    Sender<L>: SharedHalf,
{
    #[inline]
    fn send(&self, message: Transfer) -> Result<Option<Request>> {
        self.try_call(|state| {
            state
                .half
                .send(message.buffer(&state.regions)?, message.tag)
        })
    }
}

impl<L: ReceiveLanes> Shared<Receiver<L>>
where
    Receiver<L>: SharedHalf,
{
    /// It waits for the lock, because hosts written for RCCL never try a receive again.
    #[inline]
    fn receive(
        &self,
        transfers: impl ExactSizeIterator<Item = Transfer>,
    ) -> Result<Option<Request>> {
        self.driver.call(&mut self.driver.lock(), |state| {
            state.half.receive(
                transfers.map(|transfer| Ok((transfer.buffer(&state.regions)?, transfer.tag))),
            )
        })
    }
}

impl State<Receiver<VerbsLanes>> {
    /// Whether the receive is whole, and all that standbys wrote to a GPU is visible there.
    #[cold]
    fn is_settled(&mut self, request: Request) -> Result<bool> {
        let Some(flusher) = &mut self.flusher else {
            return Ok(true);
        };
        flusher.follow_standbys();
        let Some(receive) = self.half.arrived(request)? else {
            return Ok(false);
        };
        let mut filled = receive.slots().iter().filter(|slot| slot.received > 0);
        let on_gpu = filled.rfind(|slot| slot.buffer.span.is_on_gpu());
        on_gpu.map_or(Ok(true), |slot| flusher.settle(request, slot.buffer))
    }
}

impl Shared<Receiver<VerbsLanes>> {
    #[inline]
    fn test_receive(&self, request: Request, moved: impl FnMut(usize, u32)) -> Result<bool> {
        let finished = self.try_call(|state| {
            if state.half.common().lanes.has_borrowed() && !state.is_settled(request)? {
                return Ok(None);
            }
            Ok(state.half.test(request, moved)?.then_some(()))
        })?;
        Ok(finished.is_some())
    }

    fn flush(&self, transfers: &[Transfer]) -> Result<Option<Request>> {
        let state = &mut *self.driver.lock();
        let mut last_on_gpu = None;
        for &transfer in transfers {
            // Only its first byte is read. NCCL 2.20 to 2.23 pair the size of a registered buffer's
            // last part with the address of its next, which may be shorter.
            let length = transfer.length.min(1);
            let buffer = Transfer { length, ..transfer }.buffer(&state.regions)?;
            last_on_gpu = buffer.span.is_on_gpu().then_some(buffer).or(last_on_gpu);
        }
        let is_wanted = !self.facts.device.process.settings.skip_flush;
        let flush = state
            .flusher
            .as_mut()
            .zip(last_on_gpu.filter(|_| is_wanted));
        let number = flush
            .map(|(flusher, buffer)| flusher.start(buffer))
            .transpose()?;
        Ok(number.map(Request::of_flush))
    }

    fn test_flush(&self, number: u16) -> Result<bool> {
        match self
            .driver
            .try_lock()
            .as_mut()
            .map(|state| &mut state.flusher)
        {
            Some(Some(flusher)) => flusher.test(number),
            Some(None) => Err(error!(InvalidArgument, "the request is unknown")),
            None => Ok(false),
        }
    }
}
