//! One end of a connection, as its host uses it.

use std::sync::Arc;

use arrayvec::ArrayVec;

use super::turns::Shared;
use crate::connection::{Half, LaneOf, Receiver, Request, Sender, Sizes};
use crate::error::{Result, error};
use crate::limits::MAX_GROUP;
use crate::memory::{RegionId, Regions, Use};
use crate::schedule::{Cast, CastParameters, CastState};
use crate::telemetry::LaneStats;
use crate::transport::{ReceiveLanes, SendLanes};

/// A message to send, or a buffer to receive one into.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub address: u64,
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
pub struct Connection(Arc<dyn End>);

impl Connection {
    pub(super) fn new<R: Role>(shared: Arc<Shared<R>>) -> Self
    where
        LaneOf<R>: Send,
    {
        Self(shared)
    }

    pub(super) fn advance_setup(&self) -> Result<bool> {
        self.0.clone().advance_setup()
    }

    /// Registers host memory. Registering a range again is cheap.
    ///
    /// # Safety
    /// The range stays mapped until it is deregistered or the connection is dropped. While a
    /// request is unfinished, nothing else writes its buffer, or reads it if it is a receive's.
    pub unsafe fn register(&self, address: u64, length: usize) -> Result<RegionId> {
        // SAFETY: the caller's promise.
        unsafe { self.0.register(address, length as u64) }
    }

    /// If a transfer still uses the region, the connection is aborted first.
    pub fn deregister(&self, region: RegionId) -> Result<()> {
        self.0.deregister(region)
    }

    /// `None` means "not yet": there is no credit for the tag, or no free request.
    #[inline]
    pub fn send(&self, message: &Transfer) -> Result<Option<Request>> {
        self.0.send(message)
    }

    /// Posts 1 to 8 buffers as one request. `None` means that there is no free request yet.
    #[inline]
    pub fn receive(&self, buffers: &[Transfer]) -> Result<Option<Request>> {
        self.0.receive(buffers)
    }

    /// Advances the whole connection, and returns whether the request has finished. If so it is
    /// forgotten, and the bytes moved for each of its buffers are in `sizes`.
    #[inline]
    pub fn test(&self, request: Request, sizes: &mut Sizes) -> Result<bool> {
        sizes.clear();
        self.0.test(request, sizes)
    }

    pub fn is_send_half(&self) -> bool {
        self.0.purpose() == Use::Send
    }

    /// An entry for each lane.
    pub fn lane_stats(&self) -> Vec<LaneStats> {
        self.0.lane_stats()
    }

    /// A receive half, or a send half under another policy, shows zeroes.
    pub fn cast_state(&self) -> CastState {
        let mut state = None;
        let lanes = self
            .0
            .with_cast(&mut |cast| state = cast.map(|cast| cast.state()));
        state.unwrap_or_else(|| CastState::idle(lanes))
    }

    /// Sets each lane's tokens and weight until the scheduler's next update.
    pub fn set_cast_tokens(&self, tokens: &[u32]) -> Result<()> {
        Cast::check_tokens(tokens, self.0.with_cast(&mut |_| {}))?;
        self.change_cast(|cast| cast.set_tokens(tokens))
    }

    pub fn set_cast_parameters(&self, parameters: CastParameters) -> Result<()> {
        self.change_cast(|cast| {
            cast.set_parameters(parameters);
            Ok(())
        })
    }

    /// A receive half has no scheduler, and as in IB-CAST changing it has no effect.
    fn change_cast(&self, change: impl Fn(&mut Cast) -> Result<()>) -> Result<()> {
        let mut outcome = None;
        self.0.with_cast(&mut |cast| outcome = cast.map(&change));
        match outcome {
            None if self.is_send_half() => Err(error!(
                InvalidUsage,
                "this connection's policy is not cast; set NCCL_BRAID_POLICY=cast"
            )),
            outcome => outcome.unwrap_or(Ok(())),
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.0.clone().close();
    }
}

/// What differs between the two halves.
pub(super) trait Role: Half + Send + Sync + 'static {
    const USE: Use;

    fn start_send(&mut self, _: &Regions, _: &Transfer) -> Result<Option<Request>> {
        Err(error!(InvalidArgument, "a receive half cannot send"))
    }

    fn start_receive(&mut self, _: &Regions, _: &[Transfer]) -> Result<Option<Request>> {
        Err(error!(InvalidArgument, "a send half cannot receive"))
    }
}

impl<L: SendLanes<Lane: Send + Sync> + Send + Sync + 'static> Role for Sender<L> {
    const USE: Use = Use::Send;

    #[inline(always)]
    fn start_send(&mut self, regions: &Regions, message: &Transfer) -> Result<Option<Request>> {
        self.send(
            regions.check(message.region, message.address, message.length)?,
            message.tag,
        )
    }
}

impl<L: ReceiveLanes<Lane: Send + Sync> + Send + Sync + 'static> Role for Receiver<L> {
    const USE: Use = Use::Receive;

    #[inline(always)]
    fn start_receive(
        &mut self,
        regions: &Regions,
        transfers: &[Transfer],
    ) -> Result<Option<Request>> {
        if !(1..=MAX_GROUP).contains(&transfers.len()) {
            return Err(error!(
                InvalidArgument,
                "a receive has 1 to {MAX_GROUP} buffers, not {}",
                transfers.len()
            ));
        }
        let mut buffers = ArrayVec::<_, MAX_GROUP>::new();
        for transfer in transfers {
            buffers.push((
                regions.check(transfer.region, transfer.address, transfer.length)?,
                transfer.tag,
            ));
        }
        self.receive(&buffers)
    }
}

/// Hides the half and the transport, which are chosen once, behind one indirect call.
trait End: Send + Sync {
    fn purpose(&self) -> Use;
    fn advance_setup(self: Arc<Self>) -> Result<bool>;
    unsafe fn register(&self, address: u64, length: u64) -> Result<RegionId>;
    fn deregister(&self, region: RegionId) -> Result<()>;
    fn send(&self, message: &Transfer) -> Result<Option<Request>>;
    fn receive(&self, buffers: &[Transfer]) -> Result<Option<Request>>;
    fn test(&self, request: Request, sizes: &mut Sizes) -> Result<bool>;
    fn lane_stats(&self) -> Vec<LaneStats>;
    /// Returns the number of lanes.
    fn with_cast(&self, visit: &mut dyn FnMut(Option<&mut Cast>)) -> usize;
    fn close(self: Arc<Self>);
}

impl<R: Role> End for Shared<R>
where
    LaneOf<R>: Send,
{
    fn purpose(&self) -> Use {
        R::USE
    }

    fn advance_setup(self: Arc<Self>) -> Result<bool> {
        Shared::advance_setup(&self, R::USE == Use::Send)
    }

    unsafe fn register(&self, address: u64, length: u64) -> Result<RegionId> {
        // SAFETY: the promise of `Connection::register`. It is slow, so the turn is taken after.
        let registered = unsafe { self.device.register(address, length, R::USE) }?;
        Ok(self.turn().regions.insert(registered))
    }

    fn deregister(&self, region: RegionId) -> Result<()> {
        let mut state = self.turn();
        let registered = state.regions.remove(region)?;
        state.half.release(region);
        let progress = state.half.common().check().ok().map(|()| true);
        self.after_call(&mut state, progress);
        drop(state);
        drop(registered);
        Ok(())
    }

    fn send(&self, message: &Transfer) -> Result<Option<Request>> {
        let Some(mut state) = self.try_turn() else {
            return Ok(None);
        };
        let state = &mut *state;
        let outcome = state.half.start_send(&state.regions, message);
        self.after_call(state, outcome.as_ref().ok().map(Option::is_some));
        outcome
    }

    fn receive(&self, buffers: &[Transfer]) -> Result<Option<Request>> {
        // Hosts written for RCCL never try a receive again.
        let state = &mut *self.turn();
        let outcome = state.half.start_receive(&state.regions, buffers);
        self.after_call(state, outcome.as_ref().ok().map(Option::is_some));
        outcome
    }

    fn test(&self, request: Request, sizes: &mut Sizes) -> Result<bool> {
        let Some(mut state) = self.try_turn() else {
            return Ok(false);
        };
        let outcome = state.half.test(request, sizes);
        self.after_call(&mut state, outcome.as_ref().ok().copied());
        outcome
    }

    fn lane_stats(&self) -> Vec<LaneStats> {
        let half = &mut self.turn().half;
        (0..half.common().lane_count())
            .map(|lane| half.lane_stats(lane))
            .collect()
    }

    fn with_cast(&self, visit: &mut dyn FnMut(Option<&mut Cast>)) -> usize {
        let half = &mut self.turn().half;
        visit(half.scheduler().and_then(|scheduler| scheduler.cast()));
        half.common().lane_count()
    }

    fn close(self: Arc<Self>) {
        Shared::close(self);
    }
}
