//! What the lanes of one half share, sized from the device's limits.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use braid_verbs::sys::*;
use braid_verbs::{CompletionQueue, Region};

use super::control::ControlMemory;
use super::nic::{MIN_DEPTH, Shape};
use crate::builders::{Deferred, Destroy};
use crate::clock;
use crate::device::Port;
use crate::error::{Doing, Result, error};
use crate::limits::MAX_MEMBERS;
use crate::locks::lock;
use crate::telemetry::bulletin;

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

/// What a member needs before it can have a queue pair.
pub(super) struct Equipment {
    pub completions: Arc<CompletionQueue>,
    pub control: Region,
}

pub(super) struct Member {
    pub port: Arc<Port>,
    pub is_standby: bool,
    /// Of its completion queue.
    pub entries: usize,
    /// A standby's is made with its first queue pair, under the lock.
    equipment: OnceLock<Equipment>,
    equipping: Mutex<()>,
    barred: OnceLock<String>,
    /// A read of the half's GPU memory through it has worked.
    has_reached: AtomicBool,
    lanes: AtomicUsize,
    had_lane: AtomicBool,
    /// Of its latest queue pairs, where those decide the path.
    pub numbers: Mutex<VecDeque<u32>>,
}

impl Member {
    fn new(port: &Arc<Port>, is_standby: bool, entries: usize) -> Self {
        Self {
            port: port.clone(),
            is_standby,
            entries: entries.min(port.limits.max_cqe.max(0) as usize),
            equipment: OnceLock::new(),
            equipping: Mutex::default(),
            barred: OnceLock::new(),
            has_reached: AtomicBool::new(false),
            lanes: AtomicUsize::new(0),
            had_lane: AtomicBool::new(false),
            numbers: Mutex::default(),
        }
    }

    pub fn equipment(&self) -> Option<&Equipment> {
        self.equipment.get()
    }

    /// The first time, it waits for firmware. `memory` is its half's.
    pub fn equip(&self, memory: &ControlMemory) -> Result<&Equipment> {
        let _turn = lock(&self.equipping);
        if let Some(equipment) = self.equipment() {
            return Ok(equipment);
        }
        let (port, entries, length) = (&self.port, self.entries, memory.len());
        let completions = CompletionQueue::new(port.domain.context(), entries as u32).doing(
            format_args!("create a completion queue of {entries} entries on {port}"),
        )?;
        let access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
        // SAFETY: `Held::destroy` keeps the memory while it is registered, and it is all atomic.
        let control = unsafe { Region::new(&port.domain, memory.address(), length, access) }
            .doing(format_args!(
                "register {length} bytes of control memory on {port} (see `ulimit -l`)"
            ))?;
        Ok(self.equipment.get_or_init(|| Equipment {
            completions,
            control,
        }))
    }

    pub fn why_barred(&self) -> Option<&str> {
        self.barred.get().map(String::as_str)
    }

    pub fn is_barred(&self) -> bool {
        self.why_barred().is_some()
    }

    pub fn is_unfit(&self) -> bool {
        self.port.is_down.load(Ordering::Relaxed) || self.is_barred()
    }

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
        for member in self.members {
            if let Some(Equipment { mut control, .. }) = member.equipment.into_inner() {
                let step = format_args!("deregister control memory on {}", member.port);
                outcome = outcome.and(control.deregister().doing(step));
            }
        }
        // The NIC could write to whatever came to lie there.
        outcome.inspect_err(|_| std::mem::forget(self.control))
    }
}

pub type Resources = Deferred<Held>;

impl Resources {
    /// For a device with no standby. It waits for firmware.
    pub fn create(ports: &[Arc<Port>], shape: Shape) -> Result<Arc<Self>> {
        Self::with_standbys([ports, &[]], shape, shape.lanes)
    }

    /// `shape` has the own places, and `places` counts those of standbys at either end too.
    pub fn with_standbys(
        [own, standbys]: [&[Arc<Port>]; 2],
        shape: Shape,
        places: usize,
    ) -> Result<Arc<Self>> {
        // No member is in more of those places than an end has standbys.
        let borrowed = (places - shape.lanes).min(MAX_MEMBERS - 1) * shape.completions_per_lane();
        let members = (own.iter())
            .map(|port| Member::new(port, false, shape.completions() + borrowed))
            .chain(
                standbys
                    .iter()
                    .map(|port| Member::new(port, true, borrowed)),
            );
        let held = Self::new(Held {
            members: members.collect(),
            control: ControlMemory::new(places, shape.depth).doing("map control memory")?,
            shape: Shape {
                lanes: places,
                ..shape
            },
        });
        for member in &held.members[..own.len()] {
            match member.equip(&held.control) {
                Err(why) if standbys.is_empty() || !member.port.is_dead() => return Err(why),
                _ => {}
            }
        }
        Ok(Arc::new(held))
    }

    /// A standby that lacks some of the half's memory gets no more lanes, and loses those that it has.
    pub fn bar(&self, member: usize, why: String) {
        if bulletin::is_newly_broken(
            &format!("standby {}", self.members[member].port),
            clock::now(),
        ) {
            log::info!("a standby is not used for some connections: {why}");
        }
        self.members[member].barred.get_or_init(|| why);
    }

    /// A half's memory is on one GPU. So while a port is down and cannot read, an earlier read will do.
    pub fn on_reach_tried(&self, member: usize, outcome: Result<()>) -> Result<()> {
        let Member {
            port, has_reached, ..
        } = &self.members[member];
        let had_reached = has_reached.fetch_or(outcome.is_ok(), Ordering::Relaxed);
        outcome.or_else(|why| {
            (had_reached && port.address().is_err())
                .then_some(())
                .ok_or(why)
        })
    }

    /// Whether a standby has lanes, or is about to.
    pub fn is_needed(&self, member: usize) -> bool {
        let mut own = self.members.iter().filter(|it| !it.is_standby);
        self.members[member].has_lanes() || own.all(Member::is_unfit)
    }

    pub fn is_barred(&self, member: usize) -> bool {
        self.members[member].is_barred()
    }
}
