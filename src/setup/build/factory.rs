//! What a control plane needs of a transport to get lanes.

use std::sync::{Arc, Mutex};

use crate::clock::Nanos;
use crate::fork::Socket;
use crate::locks::lock;
use crate::proto::{Input, LaneId, Order};
use crate::runtime::Subscription;
use crate::setup::wire::Frame;

/// Where builder threads leave their results.
pub struct Replies<T> {
    results: Arc<Mutex<Vec<T>>>,
    monitor: Arc<Subscription>,
}

impl<T: Send + 'static> Replies<T> {
    pub fn new(monitor: &Arc<Subscription>) -> Self {
        Self {
            results: Arc::default(),
            monitor: monitor.clone(),
        }
    }

    pub fn sender(&self) -> impl FnOnce(T) + Send + use<T> {
        let (results, monitor) = (self.results.clone(), self.monitor.clone());
        move |result| {
            lock(&results).push(result);
            monitor.wake();
        }
    }

    pub fn take(&self) -> Vec<T> {
        std::mem::take(&mut lock(&self.results))
    }
}

/// What a factory works with.
pub struct Site<'a, Lane> {
    /// For the peer.
    pub frames: Vec<Frame>,
    /// What was said before may have been lost.
    pub is_renewed: bool,
    /// For the half: now, and from a builder.
    pub inputs: &'a mut Vec<Input<Lane>>,
    pub replies: &'a Replies<Input<Lane>>,
    pub now: Nanos,
}

/// None of these waits.
pub trait LaneFactory: Send + 'static {
    type Lane: Send;

    /// The send half wants this lane.
    fn build(&mut self, _order: Order, _site: &mut Site<Self::Lane>) {}

    fn stop(id: LaneId, lane: Self::Lane, site: &mut Site<Self::Lane>);

    fn on_frame(&mut self, _frame: Frame, _site: &mut Site<Self::Lane>) {}

    /// The peer has opened a stream for this lane.
    fn on_stream(&mut self, _id: LaneId, _stream: Socket, _site: &mut Site<Self::Lane>) {}

    /// Returns when to be called again even if nothing happens.
    fn advance(&mut self, _site: &mut Site<Self::Lane>) -> Option<Nanos> {
        None
    }
}
