//! What the simulator needs of a transport.

use super::network::Lane;
use super::world::{Place, Shared, World};
use crate::clock::Nanos;
use crate::proto::{ReceiveLanes, SendLanes};

pub trait Model: SendLanes + ReceiveLanes {
    const IS_STREAM: bool;

    /// The cost of a piece, and the smallest message to cut.
    const CUTTING: (Nanos, u32);

    fn half(world: &Shared, place: Place, lanes: usize) -> Self;

    fn lane(world: &World, end: Lane) -> Self::Lane;
}
