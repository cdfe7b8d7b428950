//! What the lanes of one half share, sized from the device's limits.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use braid_verbs::sys::*;
use braid_verbs::{CompletionQueue, Region};

use super::control::ControlMemory;
use super::nic::{MIN_DEPTH, Shape};
use crate::builders::{Deferred, Destroy};
use crate::device::Port;
use crate::error::{Doing, Result, error};

impl Shape {
    /// A sender posts up to two requests for a piece. A receiver has a send and a receive queue.
    /// Either way a lane can leave this many completions.
    fn completions_per_lane(self) -> usize {
        2 * self.depth
    }

    pub(super) fn completions(self) -> usize {
        self.lanes * self.completions_per_lane()
    }

    /// Gives up depth, then lanes, until the ports can hold it.
    pub fn fit(mut self, ports: &[Arc<Port>]) -> Result<Self> {
        for port in ports {
            let [requests, completions] =
                [port.limits.max_qp_wr, port.limits.max_cqe].map(|limit| limit.max(0) as usize);
            let fits =
                |shape: Self| 2 * shape.depth <= requests && shape.completions() <= completions;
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
        }
        Ok(self)
    }
}

pub(super) struct Member {
    pub port: Arc<Port>,
    pub completions: Arc<CompletionQueue>,
    pub control: Region,
    lanes: AtomicUsize,
    had_lane: AtomicBool,
    /// Of its latest queue pairs, where those decide the path.
    pub numbers: Mutex<VecDeque<u32>>,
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

    pub fn has_lanes(&self) -> bool {
        self.lanes.load(Ordering::Acquire) > 0
    }

    /// Whether it has had a lane at any time since this was last asked.
    pub fn take_had_lane(&self) -> bool {
        self.has_lanes() || self.had_lane.swap(false, Ordering::Relaxed)
    }
}

/// What a NIC holds for a half, apart from its queue pairs.
pub struct Held {
    pub(super) members: Vec<Member>,
    pub(super) control: ControlMemory,
    pub(super) shape: Shape,
}

impl Destroy for Held {
    fn destroy(self) -> Result<()> {
        let mut outcome = Ok(());
        for Member {
            port, mut control, ..
        } in self.members
        {
            let step = format_args!("deregister control memory on {port}");
            outcome = outcome.and(control.deregister().doing(step));
        }
        // The NIC could write to whatever came to lie there.
        outcome.inspect_err(|_| std::mem::forget(self.control))
    }
}

pub type Resources = Deferred<Held>;

impl Resources {
    /// Waits for firmware.
    pub fn create(ports: &[Arc<Port>], shape: Shape) -> Result<Arc<Self>> {
        let mut held = Self::new(Held {
            members: Vec::new(),
            control: ControlMemory::new(shape.lanes, shape.depth).doing("map control memory")?,
            shape,
        });
        let (address, length) = (held.control.address(), held.control.len());
        for port in ports {
            let entries = shape.completions();
            let completions = CompletionQueue::new(port.domain.context(), entries as u32).doing(
                format_args!("create a completion queue of {entries} entries on {port}"),
            )?;
            let access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
            // SAFETY: `destroy` keeps the memory while it is registered, and it is all atomic.
            let control = unsafe { Region::new(&port.domain, address, length, access) }.doing(
                format_args!(
                    "register {length} bytes of control memory on {port} (see `ulimit -l`)"
                ),
            )?;
            held.members.push(Member {
                port: port.clone(),
                completions,
                control,
                lanes: AtomicUsize::new(0),
                had_lane: AtomicBool::new(false),
                numbers: Mutex::default(),
            });
        }
        Ok(Arc::new(held))
    }
}
