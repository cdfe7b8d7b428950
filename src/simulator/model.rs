//! What the simulator needs of a transport.

use super::network::Lane;
use super::world::{Place, Shared, World};
use crate::proto::{ReceiveLanes, SendLanes};
use crate::schedule::{LaneFacts, Widths};

pub trait Model: SendLanes + ReceiveLanes {
    const IS_STREAM: bool;

    fn facts(megabits: Vec<u32>, hashes_lanes: bool) -> LaneFacts;

    fn half(world: &Shared, place: Place, widths: Widths) -> Self;

    fn lane(world: &World, end: Lane) -> Self::Lane;
}
