//! What a scheduler knows of its lanes before they carry anything.

use crate::clock::{MICROSECOND, MILLISECOND, Nanos};

#[derive(Clone, Debug)]
pub struct LaneFacts {
    /// The nominal speed of each lane's link.
    pub megabits: Vec<u32>,
    /// What one more piece costs the two hosts.
    pub piece_cost: Nanos,
    /// No cut is worth making for less.
    pub smallest_piece: u32,
    /// The time of work that a lane may hold, beyond two turnarounds.
    pub horizon: Nanos,
    /// Whether a new lane may take another path.
    pub hashes_lanes: bool,
}

impl LaneFacts {
    pub fn of_queue_pairs(megabits: Vec<u32>, hashes_lanes: bool) -> Self {
        Self {
            megabits,
            // A post, and a completion at each end.
            piece_cost: 180,
            smallest_piece: 0,
            // It outlasts the gaps between a host's polls.
            horizon: 16 * MILLISECOND,
            hashes_lanes,
        }
    }

    pub fn of_streams(megabits: Vec<u32>, smallest_piece: u32) -> Self {
        Self {
            megabits,
            // System calls at both ends and an acknowledgement. And where the processor is the limit,
            // lanes only seem to work side by side.
            piece_cost: 100 * MICROSECOND,
            smallest_piece,
            // What a stream holds waits in the network's queues, in front of other flows.
            horizon: 4 * MILLISECOND,
            hashes_lanes: true,
        }
    }
}
