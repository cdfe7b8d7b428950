//! A half as real threads share it, and the host's calls off the data path.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::time::Duration;

use super::desk::{Observed, Seat};
use super::device::Device;
use super::driver::{Driver, State};
use super::handover::{ControlPlane, Wake};
use super::monitor::{Subscription, Watched};
use crate::clock::{self, Nanos, SECOND};
use crate::error::Result;
use crate::memory::{Memory, Range, RegionId, Use};
use crate::proto::{Half, Input, LaneOf, Lanes, Output, Posture};
use crate::schedule::Cast;
use crate::telemetry::{Gauge, LaneStats, bulletin};
use crate::verbs::{Flusher, Resources};

/// Between looks at lanes that are being stopped. A firmware command takes several times as long.
const STOP_PACE: Duration = Duration::from_micros(50);

/// What set-up settled about a half.
pub struct Facts {
    pub device: Arc<Device>,
    /// Each lane's member of the device.
    pub lane_members: Vec<usize>,
    pub failover: bool,
    /// `None` on TCP.
    pub resources: Option<Arc<Resources>>,
    /// What the weight log calls it.
    pub label: AtomicU64,
    pub seat: Arc<Seat>,
}

/// How a connection is faring.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// Whether a dead lane is fenced and its pieces are sent again.
    pub failover: bool,
    /// It has failed, or its peer has closed.
    pub ended: bool,
    /// How many ports or interfaces this end's device has.
    pub members: usize,
    /// Each lane's figures, and its member of this end's device. A standby NIC is numbered after those.
    pub lanes: Vec<(LaneStats, usize)>,
}

pub struct Threads {
    monitor: Arc<Subscription>,
    /// A host that waits on the lanes' sockets, which the monitor may have read or replaced.
    sleeper: OnceLock<Waker>,
}

impl Wake for Threads {
    fn wake_monitor(&self) {
        self.monitor.wake();
    }

    fn wake_host(&self) {
        self.sleeper.get().inspect(|waker| waker.wake_by_ref());
    }
}

pub trait SharedHalf: Half<Lanes: Lanes<Lane: Send>> + Send + Sync + 'static {}

impl<H: Half<Lanes: Lanes<Lane: Send>> + Send + Sync + 'static> SharedHalf for H {}

type AnyControlPlane<H> = dyn ControlPlane<Input<LaneOf<H>>, Output<LaneOf<H>>> + Send;

pub struct Shared<H: SharedHalf> {
    pub(super) driver: Driver<H, AnyControlPlane<H>, Threads>,
    pub(super) facts: Arc<Facts>,
}

impl<H: SharedHalf> Shared<H> {
    pub fn new(
        half: H,
        gauge: Option<Gauge>,
        control: Box<AnyControlPlane<H>>,
        monitor: Arc<Subscription>,
        facts: Arc<Facts>,
    ) -> Arc<Self> {
        let sleeper = OnceLock::new();
        let driver = Driver::new(
            State::new(half, gauge),
            control,
            Threads { monitor, sleeper },
        );
        let shared = Arc::new(Self { driver, facts });
        let _ = shared.facts.seat.half.set(Arc::<Self>::downgrade(&shared));
        shared
    }

    /// A host that gives up a request which has long been waiting is aborting its job.
    #[cold]
    fn tell_of_wait(&self, half: &H) {
        let (peer, posture) = (&half.common().config.peer, half.posture());
        // The failure's own warning has named a peer that is gone.
        let is_told = posture.is_forsaken && half.common().failure().is_some();
        if !is_told
            && let Some((awaited, time)) = posture.awaited().filter(|it| it.1 >= SECOND)
            && bulletin::is_newly_broken(&format!("the wait for {peer}"), clock::now())
        {
            let seconds = time as f64 / 1e9;
            log::warn!(
                "{peer} had kept this rank waiting for {seconds:.1} s when it gave up: {awaited}"
            );
        }
    }

    /// For a host that is about to reuse the buffers in `region`, or all of them.
    fn wait_for_stops(&self, region: Option<RegionId>) -> Result<()> {
        let is_held = || self.driver.lock().half.holds(region);
        while is_held() {
            self.driver.serve();
            if is_held() {
                std::thread::sleep(STOP_PACE);
            }
        }
        self.driver.threads.wake_monitor();
        let half = &self.driver.lock().half;
        (half.common().check_stops()).or_else(|why| match half.uses(region) {
            true => Err(why),
            false => Ok(()),
        })
    }
}

impl<H: SharedHalf> Observed for Shared<H> {
    fn posture(&self) -> Posture {
        self.driver.lock().half.posture()
    }

    fn doubt(&self) {
        self.driver.lock().half.common_mut().doubt();
        self.driver.threads.wake_monitor();
    }
}

impl<H: SharedHalf> Watched for Shared<H> {
    fn attend(&self, signalled: bool) -> Option<Nanos> {
        self.driver.attend(signalled)
    }

    fn hasten_delivery(&self) -> bool {
        self.driver.try_lock().is_none_or(|mut state| {
            state.half.hasten_delivery();
            state.half.owes_delivery()
        })
    }
}

/// What is the same for every half and transport.
pub trait AnyHalf {
    fn facts(&self) -> &Facts;

    /// Does the monitor's work, until it is `start`ed.
    fn serve(&self);

    fn start(&self);

    fn is_ready(&self) -> Result<bool>;

    /// The error, if it has ended.
    fn check(&self) -> Result<()>;

    /// # Safety
    /// As for `Connection::register`.
    unsafe fn register(
        &self,
        address: u64,
        length: u64,
        memory: Memory,
        purpose: Use,
    ) -> Result<RegionId>;

    fn deregister(&self, region: RegionId) -> Result<()>;

    fn lanes(&self) -> Vec<(LaneStats, usize)>;

    fn with_cast(&self, visit: &mut dyn FnMut(Option<&mut Cast>));

    fn kill_lane(&self, lane: usize) -> Result<()>;

    fn wake_after_monitor(&self, waker: Waker);

    /// Lets go of the host's memory, and leaves the goodbye to the monitor.
    fn close(&self) -> Result<()>;

    fn leak(&self);

    fn allow_racing_writes(&self);
}

impl<H: SharedHalf> AnyHalf for Arc<Shared<H>> {
    fn facts(&self) -> &Facts {
        &self.facts
    }

    fn serve(&self) {
        self.driver.serve();
    }

    fn start(&self) {
        self.driver
            .threads
            .monitor
            .start(Arc::<Shared<H>>::downgrade(self));
    }

    fn is_ready(&self) -> Result<bool> {
        self.driver.lock().half.is_ready()
    }

    fn check(&self) -> Result<()> {
        self.driver.lock().half.common().check()
    }

    unsafe fn register(
        &self,
        address: u64,
        length: u64,
        memory: Memory,
        purpose: Use,
    ) -> Result<RegionId> {
        let range = Range {
            address,
            length,
            memory,
            purpose,
        };
        let mut has_barred = false;
        // SAFETY: the caller's promise. It is slow, so the lock is taken after.
        let registered = unsafe { self.facts.register(range, &mut has_barred) }?;
        let mut state = self.driver.lock();
        let is_flushed = memory.is_on_gpu() && purpose == Use::Receive;
        if let Some(resources) = self.facts.resources.as_ref().filter(|_| is_flushed) {
            (state.flusher).get_or_insert_with(|| Box::new(Flusher::new(resources.clone())));
        }
        if has_barred {
            self.driver.host_tick(&mut state);
        }
        Ok(state.regions.insert(registered))
    }

    fn deregister(&self, region: RegionId) -> Result<()> {
        let mut state = self.driver.lock();
        let mut registered = state.regions.remove(region)?;
        state.half.release(region);
        let has_ended = state.half.common().check().is_err();
        drop(state);
        let stopped = if has_ended {
            self.wait_for_stops(Some(region))
        } else {
            Ok(())
        };
        // Even after a failed stop: without its key, the NIC cannot reach the range.
        let released = registered.release().inspect_err(|why| {
            let mut state = self.driver.lock();
            state.half.common_mut().break_down(why.clone());
            self.driver.host_tick(&mut state);
        });
        stopped.and(released)
    }

    fn lanes(&self) -> Vec<(LaneStats, usize)> {
        let half = &self.driver.lock().half;
        let members = self.facts.lane_members[..half.common().table.listed()].iter();
        let lanes = members.enumerate();
        lanes
            .map(|(lane, &member)| (half.lane_stats(lane), member))
            .collect()
    }

    fn with_cast(&self, visit: &mut dyn FnMut(Option<&mut Cast>)) {
        let half = &mut self.driver.lock().half;
        visit(half.scheduler().and_then(|scheduler| scheduler.cast()));
    }

    fn kill_lane(&self, lane: usize) -> Result<()> {
        let mut state = self.driver.lock();
        state.half.common_mut().kill(lane)?;
        self.driver.host_tick(&mut state);
        Ok(())
    }

    fn wake_after_monitor(&self, waker: Waker) {
        self.driver.threads.sleeper.get_or_init(|| waker);
        self.driver.lock().half.common_mut().is_endpoint = true;
    }

    fn close(&self) -> Result<()> {
        self.start();
        let mut state = self.driver.lock();
        self.tell_of_wait(&state.half);
        state.half.close();
        state.flusher = None;
        let regions = std::mem::take(&mut state.regions);
        drop(state);
        let outcome = self.wait_for_stops(None).and(regions.release());
        self.driver.leave(self.clone());
        outcome
    }

    fn allow_racing_writes(&self) {
        self.driver.lock().regions.are_shared = true;
    }

    fn leak(&self) {
        std::mem::forget(self.clone());
    }
}
