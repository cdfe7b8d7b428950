//! What lanes need of a NIC. It is a trait so that the simulator and the fuzzer run the same lanes.

use std::io;

use braid_verbs::sys::{ibv_send_wr, ibv_wc};

use super::control::ControlMemory;
use crate::limits::MAX_LANES;
use crate::proto::Members;
use crate::schedule::Widths;

pub const MIN_DEPTH: usize = 8;
const MAX_DEPTH: usize = 512;

/// How many lanes a connection has, and how deep each one's queues are. Both ends agree on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub lanes: usize,
    /// A power of two.
    pub depth: usize,
}

impl Shape {
    /// Deep enough for a piece of every request, if they are spread over the lanes.
    pub fn ideal(lanes: usize) -> Self {
        Self {
            lanes,
            depth: (MAX_DEPTH / lanes).next_power_of_two().max(2 * MIN_DEPTH),
        }
    }

    /// With a place for every lane, each as deep as the usual number of them need.
    pub fn of(widths: Widths) -> Self {
        Self {
            lanes: widths.places,
            ..Self::ideal(widths.usual)
        }
    }

    pub fn is_valid(self) -> bool {
        (1..=MAX_LANES).contains(&self.lanes)
            && (MIN_DEPTH..=MAX_DEPTH).contains(&self.depth)
            && self.depth.is_power_of_two()
    }
}

/// What the lanes of one half share.
pub trait Nic {
    type QueuePair: QueuePair;

    fn shape(&self) -> Shape;

    fn control(&self) -> &ControlMemory;

    /// Takes every completion of the members that have lanes.
    fn poll(&mut self) -> io::Result<&[ibv_wc]>;

    /// Says which those are. A standby then costs nothing, and a dead device's queue is left alone.
    fn set_members_in_use(&mut self, _members: Members) {}

    /// Changes when a port of the device changes its state or address.
    fn port_changes(&self) -> u64;

    /// Whether fatal errors have left it no member.
    fn has_died(&self) -> bool {
        false
    }

    fn unfit_members(&self) -> Members;

    fn why_barred(&self) -> Option<&str> {
        None
    }
}

pub trait QueuePair {
    /// # Safety
    /// `chain` is a valid list. Control memory aside, what it names stays valid until it completes
    /// or the queue pair has stopped.
    unsafe fn post_send(&mut self, chain: *mut ibv_send_wr) -> io::Result<()>;

    /// They have no buffers, and always the same id.
    fn post_receives(&mut self, id: u64, count: usize) -> io::Result<()>;
}
