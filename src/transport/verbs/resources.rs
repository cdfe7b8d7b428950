//! What the lanes of one half share, sized from the device's limits.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use braid_verbs::sys::*;
use braid_verbs::{CompletionQueue, Region};

use super::control::Control;
use crate::device::Port;
use crate::error::{Doing, Result, error};
use crate::limits::MAX_LANES;

const MIN_DEPTH: usize = 8;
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

    pub fn is_valid(self) -> bool {
        (1..=MAX_LANES).contains(&self.lanes)
            && (MIN_DEPTH..=MAX_DEPTH).contains(&self.depth)
            && self.depth.is_power_of_two()
    }

    /// A sender posts up to two requests for a piece. A receiver has a send and a receive queue.
    /// Either way a lane can leave this many completions.
    fn completions_per_lane(self) -> usize {
        2 * self.depth
    }

    /// Gives up depth, then lanes, until the ports can hold it.
    pub fn fit(mut self, ports: &[Arc<Port>]) -> Result<Self> {
        let mut spare_queue_pairs = 0;
        for port in ports {
            let [requests, completions, queue_pairs] = [
                port.limits.max_qp_wr,
                port.limits.max_cqe,
                port.limits.max_qp,
            ]
            .map(|limit| limit.max(0) as usize);
            let fits = |shape: Self| {
                2 * shape.depth <= requests
                    && shape.lanes * shape.completions_per_lane() <= completions
            };
            while !fits(self) && self.depth > MIN_DEPTH {
                self.depth /= 2;
            }
            self.lanes = self.lanes.min(completions / self.completions_per_lane());
            if self.lanes == 0 || !fits(self) {
                return Err(error!(
                    System,
                    "{port} allows only {requests} requests per queue and {completions} completions"
                ));
            }
            // Half of the queue pairs are kept so that later connections get at least one lane.
            let reserved = port.reserved_queue_pairs.load(Ordering::Relaxed);
            spare_queue_pairs += (queue_pairs / 2).saturating_sub(reserved) / 4;
        }
        self.lanes = self.lanes.min(ports.len() + spare_queue_pairs);
        Ok(self)
    }
}

pub(super) struct Member {
    pub port: Arc<Port>,
    pub completions: Arc<CompletionQueue>,
    pub control: Region,
    reserved: usize,
    lanes: AtomicUsize,
    had_lane: AtomicBool,
}

impl Member {
    pub fn on_lane_made(&self) {
        self.lanes.fetch_add(1, Ordering::Relaxed);
    }

    pub fn on_lane_dropped(&self) {
        self.had_lane.store(true, Ordering::Relaxed);
        // Release: whoever sees the lane gone also sees that it was there.
        self.lanes.fetch_sub(1, Ordering::Release);
    }

    /// Whether it has had a lane at any time since this was last asked.
    pub fn take_had_lane(&self) -> bool {
        self.lanes.load(Ordering::Acquire) > 0 || self.had_lane.swap(false, Ordering::Relaxed)
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.port
            .reserved_queue_pairs
            .fetch_sub(self.reserved, Ordering::Relaxed);
    }
}

pub struct Resources {
    // Before `control`, so that the memory is deregistered before it is unmapped.
    pub(super) members: Vec<Member>,
    pub(super) control: Control,
    pub(super) shape: Shape,
}

impl Resources {
    pub fn new(ports: &[Arc<Port>], shape: Shape) -> Result<Arc<Self>> {
        let control = Control::new(shape.lanes, shape.depth).doing("map control memory")?;
        let (address, length) = (control.span().address(), control.span().len() as usize);
        let members = ports.iter().map(|port| {
            let entries = shape.lanes * shape.completions_per_lane();
            let completions = CompletionQueue::new(port.domain.context(), entries as u32).doing(
                format_args!("create a completion queue of {entries} entries on {port}"),
            )?;
            let access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
            // SAFETY: the memory outlives the region, and is read only as a NIC may write it.
            let control = unsafe { Region::new(&port.domain, address, length, access) }.doing(
                format_args!(
                    "register {length} bytes of control memory on {port} (see `ulimit -l`)"
                ),
            )?;
            let reserved = shape.lanes.div_ceil(ports.len());
            port.reserved_queue_pairs
                .fetch_add(reserved, Ordering::Relaxed);
            Ok(Member {
                port: port.clone(),
                completions,
                control,
                reserved,
                lanes: AtomicUsize::new(0),
                had_lane: AtomicBool::new(false),
            })
        });
        Ok(Arc::new(Self {
            members: members.collect::<Result<_>>()?,
            control,
            shape,
        }))
    }
}
