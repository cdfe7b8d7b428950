//! One end of a connection, as its host uses it.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Waker;

use super::inspect::Status;
use super::turns::{Shared, SharedHalf};
use crate::connection::{Receiver, Request, Sender};
use crate::error::{Error, Result, error};
use crate::memory::{Memory, RegionId, Use};
use crate::schedule::Cast;
use crate::transport::Glance;
use crate::transport::tcp::{ReceiveStreams, SendStreams};
use crate::transport::verbs::{Flusher, ReceiveQueues, SendQueues};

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

/// A send half or a receive half. Its calls may come from any thread, and none waits for the peer.
///
/// Dropping it closes it and ends its registrations. Unfinished requests are abandoned, and their
/// memory is no longer touched.
pub struct Connection(pub(super) Kind);

/// The half and the transport are chosen once. The data path matches on them, so that each
/// combination is compiled into its caller, and all else goes through [`End`].
#[repr(u8)]
pub(super) enum Kind {
    /// All zeroes, so that a table of them takes no room in a file.
    Absent = 0,
    VerbsSend(Arc<Shared<Sender<SendQueues>>>),
    VerbsReceive(Arc<Shared<Receiver<ReceiveQueues>>>),
    TcpSend(Arc<Shared<Sender<SendStreams>>>),
    TcpReceive(Arc<Shared<Receiver<ReceiveStreams>>>),
}

impl Connection {
    pub(super) fn end(&self) -> &dyn End {
        match &self.0 {
            Kind::VerbsSend(half) => half,
            Kind::VerbsReceive(half) => half,
            Kind::TcpSend(half) => half,
            Kind::TcpReceive(half) => half,
            Kind::Absent => unreachable!("an absent connection takes only usual calls"),
        }
    }

    pub(super) fn advance_setup(&self) -> Result<bool> {
        self.end().advance_setup(self.is_send_half())
    }

    /// Registers memory for transfers. Registering a range again is cheap.
    ///
    /// # Safety
    /// The range stays mapped until it is deregistered or the connection is dropped. While a
    /// request is unfinished, nothing else writes its buffer, or reads it if it is a receive's.
    pub unsafe fn register(&self, address: u64, length: usize, memory: Memory) -> Result<RegionId> {
        // SAFETY: the caller's promise.
        unsafe {
            self.end().register(
                address,
                length as u64,
                memory,
                if self.is_send_half() {
                    Use::Send
                } else {
                    Use::Receive
                },
            )
        }
    }

    /// If a transfer still uses the region, the connection is aborted first.
    pub fn deregister(&self, region: RegionId) -> Result<()> {
        self.end().deregister(region)
    }

    /// `None` means "not yet": there is no credit for the tag, or no free request.
    #[inline]
    pub fn send(&self, message: Transfer) -> Result<Option<Request>> {
        match self.send_usual(message) {
            Glance::Only(request) => Ok(Some(request)),
            Glance::Nothing => Ok(None),
            Glance::Unsure => self.send_any(message),
        }
    }

    /// Posts 1 to 8 buffers as one request. `None` means that there is no free request yet.
    #[inline]
    pub fn receive(&self, buffers: &[Transfer]) -> Result<Option<Request>> {
        if let &[one] = buffers
            && let Some(request) = self.receive_usual(one)
        {
            return Ok(Some(request));
        }
        self.receive_any(buffers)
    }

    /// Advances the whole connection, and returns whether the request has finished. If so it is
    /// forgotten, and `moved` is called with the index and the bytes of each of its buffers.
    #[inline]
    pub fn test(&self, request: Request, mut moved: impl FnMut(usize, u32)) -> Result<bool> {
        match self.test_usual(request, &mut moved) {
            Glance::Only(()) => Ok(true),
            Glance::Nothing => Ok(false),
            Glance::Unsure => self.test_any(request, moved),
        }
    }

    /// Makes received bytes visible to a GPU. `buffers` have the lengths that arrived. `None`
    /// means that there is nothing to wait for; otherwise the request is tested like any other.
    pub fn flush(&self, buffers: &[Transfer]) -> Result<Option<Request>> {
        match &self.0 {
            Kind::VerbsReceive(half) => half.flush(buffers),
            Kind::TcpReceive(_) => Ok(None),
            _ => Err(wrong_half("a send half cannot flush")),
        }
    }

    /// Fails a working lane as its NIC might, with whatever it carries: a drill. With failover on,
    /// the other lanes take over and it is replaced.
    pub fn kill_lane(&self, lane: usize) -> Result<()> {
        self.end().kill_lane(lane)
    }

    /// Adds what to wait on before the next call can make progress. `false` if only polling will show.
    pub(crate) fn sockets(&self, into: &mut Vec<libc::pollfd>) -> bool {
        self.end().sockets(into)
    }

    /// `waker` is woken whenever the monitor has taken a turn, in which requests may have finished
    /// and sockets changed. Only the first one counts.
    pub(crate) fn wake_after_monitor(&self, waker: Waker) {
        self.end().wake_after_monitor(waker);
    }

    /// Otherwise it is the receive half.
    pub fn is_send_half(&self) -> bool {
        matches!(self.0, Kind::VerbsSend(_) | Kind::TcpSend(_))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if !self.is_absent() {
            self.end().close();
        }
    }
}

#[cold]
pub(super) fn wrong_half(what: &str) -> Error {
    error!(InvalidArgument, "{what}")
}

/// What is the same for every half and transport.
pub(super) trait End {
    fn advance_setup(&self, leads: bool) -> Result<bool>;
    fn has_heard_peer(&self) -> bool;
    /// The error, if it has ended.
    fn check(&self) -> Result<()>;
    unsafe fn register(
        &self,
        address: u64,
        length: u64,
        memory: Memory,
        purpose: Use,
    ) -> Result<RegionId>;
    fn deregister(&self, region: RegionId) -> Result<()>;
    fn status(&self) -> Status;
    /// Returns the number of lanes.
    fn with_cast(&self, visit: &mut dyn FnMut(Option<&mut Cast>)) -> usize;
    fn set_label(&self, label: u64);
    fn kill_lane(&self, lane: usize) -> Result<()>;
    fn sockets(&self, into: &mut Vec<libc::pollfd>) -> bool;
    fn wake_after_monitor(&self, waker: Waker);
    fn close(&self);
}

impl<H: SharedHalf> Shared<H> {
    #[inline(never)]
    fn prepare_flushes(&self) {
        if let Some(resources) = &self.facts.flushes
            && self.turn().flusher.is_none()
        {
            let mut flusher = Some(Box::new(Flusher::new(resources.clone())));
            let mut state = self.turn();
            if state.flusher.is_none() {
                state.flusher = flusher.take();
            }
        }
    }
}

impl<H: SharedHalf> End for Arc<Shared<H>> {
    fn advance_setup(&self, leads: bool) -> Result<bool> {
        Shared::advance_setup(self, leads)
    }

    fn has_heard_peer(&self) -> bool {
        Shared::has_heard_peer(self)
    }

    fn check(&self) -> Result<()> {
        self.turn().half.common().check()
    }

    unsafe fn register(
        &self,
        address: u64,
        length: u64,
        memory: Memory,
        purpose: Use,
    ) -> Result<RegionId> {
        // SAFETY: the promise of `Connection::register`. It is slow, so the turn is taken after.
        let registered = unsafe { self.facts.device.register(address, length, memory, purpose) }?;
        if memory.is_on_gpu() {
            self.prepare_flushes();
        }
        Ok(self.turn().regions.insert(registered))
    }

    fn deregister(&self, region: RegionId) -> Result<()> {
        if self.is_inherited() {
            return Ok(());
        }
        let mut state = self.turn();
        let registered = state.regions.remove(region)?;
        state.half.release(region);
        if state.half.common().check().is_err() {
            self.host_upkeep(&mut state);
        }
        drop(state);
        drop(registered);
        Ok(())
    }

    fn status(&self) -> Status {
        let half = &mut self.turn().half;
        let built = half.common().lane_count();
        let lanes = self.facts.lane_members[..built].iter().enumerate();
        Status {
            failover: self.facts.failover,
            members: self.facts.device.members.len(),
            lanes: lanes
                .map(|(lane, &member)| (half.lane_stats(lane), member))
                .collect(),
            ended: half.common().check().is_err(),
        }
    }

    fn with_cast(&self, visit: &mut dyn FnMut(Option<&mut Cast>)) -> usize {
        let half = &mut self.turn().half;
        visit(half.scheduler().and_then(|scheduler| scheduler.cast()));
        half.common().lane_count()
    }

    fn set_label(&self, label: u64) {
        self.facts.label.store(label, Ordering::Relaxed);
    }

    fn kill_lane(&self, lane: usize) -> Result<()> {
        let mut state = self.turn();
        state.half.common().kill(lane)?;
        self.host_upkeep(&mut state);
        Ok(())
    }

    fn sockets(&self, into: &mut Vec<libc::pollfd>) -> bool {
        let half = &mut self.turn().half;
        let sockets = half.common().sockets();
        into.extend(
            sockets
                .into_iter()
                .flatten()
                .filter(|socket| socket.fd >= 0),
        );
        sockets.is_some()
    }

    fn wake_after_monitor(&self, waker: Waker) {
        self.sleeper.get_or_init(|| waker);
    }

    fn close(&self) {
        Shared::close(self);
    }
}
