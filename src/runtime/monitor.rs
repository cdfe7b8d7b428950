//! The one thread that answers for connections while the host does not call them. It sleeps
//! between events and timers, and exists only while there is something to watch.

use std::collections::{BTreeSet, HashMap};
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use crate::bell::Bell;
use crate::clock::{self, MILLISECOND, Nanos, SECOND};
use crate::error::{Doing, Result};
use crate::fork::Birth;
use crate::locks::{PerProcess, lock};
use crate::threads;

/// How long an exiting process waits for sends that it reported done to be acknowledged.
const EXIT_WAIT: Nanos = 2 * SECOND;

/// The event data of the thread's own bell and alarm clock. Subscriptions are numbered from 1.
const BELL: u64 = 0;
const ALARM: u64 = u64::MAX;

pub trait Watched: Send + Sync {
    /// `signalled` says that a descriptor or `Subscription::wake`, not only a timer, is the reason.
    /// Returns when to come again even without one.
    fn attend(&self, signalled: bool) -> Option<Nanos>;

    /// The process is exiting. Returns whether the peer could still lose data.
    fn hasten_delivery(&self) -> bool {
        false
    }
}

#[derive(Default)]
struct Roster {
    subscriptions: usize,
    last_id: u64,
    watched: HashMap<u64, Weak<dyn Watched>>,
    /// What each asked for at its last visit, and what others have asked for it.
    timers: Agenda,
    alarms: Agenda,
    woken: BTreeSet<u64>,
}

/// At most one time for each subscription.
#[derive(Default)]
struct Agenda {
    times: HashMap<u64, Nanos>,
    in_order: BTreeSet<(Nanos, u64)>,
}

impl Agenda {
    fn set(&mut self, id: u64, time: Option<Nanos>) {
        if let Some(old) = self.times.remove(&id) {
            self.in_order.remove(&(old, id));
        }
        self.times.extend(time.map(|time| (id, time)));
        self.in_order.extend(time.map(|time| (time, id)));
    }

    fn first(&self) -> Option<Nanos> {
        self.in_order.first().map(|&(time, _)| time)
    }

    fn take_due(&mut self, now: Nanos) -> Vec<u64> {
        let due = self.in_order.range(..=(now, u64::MAX));
        let due: Vec<_> = due.map(|&(_, id)| id).collect();
        due.iter().for_each(|&id| self.set(id, None));
        due
    }
}

struct Monitor {
    epoll: Epoll,
    bell: Bell,
    /// Set for the first of the alarms, so that setting one does not wake the thread.
    alarm: TimerFd,
    roster: Mutex<Roster>,
}

static CURRENT: PerProcess<Option<Arc<Monitor>>> = PerProcess::new();

/// A place on the monitor's roster.
pub struct Subscription {
    monitor: Arc<Monitor>,
    id: u64,
    birth: Birth,
}

impl Subscription {
    pub fn new() -> Result<Self> {
        let mut current = CURRENT.lock();
        let monitor = match current.as_ref() {
            Some(monitor) => monitor.clone(),
            None => current.insert(Monitor::start()?).clone(),
        };
        let mut roster = lock(&monitor.roster);
        roster.subscriptions += 1;
        roster.last_id += 1;
        let id = roster.last_id;
        drop(roster);
        Ok(Self {
            monitor,
            id,
            birth: Birth::now(),
        })
    }

    /// Until this is called, events and wakes are dropped.
    pub fn start(&self, watched: Weak<dyn Watched>) {
        lock(&self.monitor.roster)
            .watched
            .entry(self.id)
            .or_insert(watched);
        self.wake();
    }

    pub fn wake(&self) {
        if self.birth.is_inherited() {
            return;
        }
        let mut roster = lock(&self.monitor.roster);
        if roster.watched.contains_key(&self.id) && roster.woken.insert(self.id) {
            drop(roster);
            self.monitor.bell.ring();
        }
    }

    /// As `wake`, at that time. It replaces the last such request.
    pub fn wake_at(&self, time: Nanos) {
        if !self.birth.is_inherited() {
            let alarms = &mut lock(&self.monitor.roster).alarms;
            let first = alarms.first();
            alarms.set(self.id, Some(time));
            if alarms.first() != first {
                self.monitor.wind_up(alarms);
            }
        }
    }

    pub fn wake_all(&self) {
        let roster = &mut *lock(&self.monitor.roster);
        roster
            .woken
            .extend(roster.watched.keys().filter(|&&id| id != self.id));
        self.monitor.bell.ring();
    }

    /// Edge-triggered, for reading and writing, until the descriptor is closed or forgotten.
    pub fn watch(&self, fd: impl AsFd) -> std::io::Result<()> {
        let flags = EpollFlags::EPOLLIN | EpollFlags::EPOLLOUT | EpollFlags::EPOLLET;
        Ok(self
            .monitor
            .epoll
            .add(fd, EpollEvent::new(flags, self.id))?)
    }

    pub fn forget(&self, fd: impl AsFd) {
        // A child shares the epoll instance, and would end its parent's watch.
        if !self.birth.is_inherited() {
            // It fails only for a descriptor that was not watched.
            let _ = self.monitor.epoll.delete(fd);
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        if self.birth.is_inherited() {
            return;
        }
        let mut current = CURRENT.lock();
        let mut roster = lock(&self.monitor.roster);
        roster.timers.set(self.id, None);
        roster.alarms.set(self.id, None);
        roster.watched.remove(&self.id);
        roster.subscriptions -= 1;
        if roster.subscriptions == 0 {
            current.take_if(|monitor| Arc::ptr_eq(monitor, &self.monitor));
            self.monitor.bell.ring();
        }
    }
}

impl Monitor {
    fn start() -> Result<Arc<Self>> {
        static HAS_EXIT_HANDLER: AtomicBool = AtomicBool::new(false);
        if !HAS_EXIT_HANDLER.swap(true, Ordering::Relaxed) {
            // SAFETY: `deliver_before_exit` never unwinds, and the C library runs it if we are unloaded.
            unsafe { libc::atexit(deliver_before_exit) };
        }

        let start = || {
            let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
            let bell = Bell::new()?;
            epoll.add(&bell, EpollEvent::new(EpollFlags::EPOLLIN, BELL))?;
            let alarm = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
            let once = EpollFlags::EPOLLIN | EpollFlags::EPOLLET;
            epoll.add(&alarm, EpollEvent::new(once, ALARM))?;
            let monitor = Arc::new(Self {
                epoll,
                bell,
                alarm,
                roster: Mutex::default(),
            });
            let own = monitor.clone();
            threads::spawn("braid monitor", move || own.run())?;
            std::io::Result::Ok(monitor)
        };
        start().doing("start the monitor thread")
    }

    fn wind_up(&self, alarms: &Agenda) {
        if let Some(time) = alarms.first() {
            let once = Expiration::OneShot(Duration::from_nanos(time.max(1)).into());
            // It fails only for a time that is out of range.
            let _ = self.alarm.set(once, TimerSetTimeFlags::TFD_TIMER_ABSTIME);
        }
    }

    fn run(&self) {
        let mut events = [EpollEvent::empty(); 64];
        loop {
            let roster = lock(&self.roster);
            if roster.subscriptions == 0 && roster.last_id > 0 {
                return;
            }
            let millis = (roster.timers.first())
                .map(|time| time.saturating_sub(clock::now()).div_ceil(MILLISECOND));
            drop(roster);
            let timeout =
                EpollTimeout::from(millis.map(|millis| millis.min(u16::MAX.into()) as u16));
            let count = self.epoll.wait(&mut events, timeout).unwrap_or(0);
            let mut signalled: BTreeSet<u64> =
                events[..count].iter().map(EpollEvent::data).collect();
            if signalled.remove(&BELL) {
                self.bell.silence();
            }

            let mut roster = lock(&self.roster);
            signalled.append(&mut roster.woken);
            if signalled.remove(&ALARM) {
                signalled.extend(roster.alarms.take_due(clock::now()));
                self.wind_up(&roster.alarms);
            }
            let mut timed = roster.timers.take_due(clock::now());
            timed.retain(|id| !signalled.contains(id));
            drop(roster);
            signalled.into_iter().for_each(|id| self.visit(id, true));
            timed.into_iter().for_each(|id| self.visit(id, false));
        }
    }

    fn visit(&self, id: u64, signalled: bool) {
        let watched = lock(&self.roster).watched.get(&id).and_then(Weak::upgrade);
        let attend = move || watched.and_then(|watched| watched.attend(signalled));
        let next = catch_unwind(AssertUnwindSafe(attend)).unwrap_or_else(|_| {
            log::warn!(
                "internal error in the monitor thread; a connection may not recover from faults"
            );
            None
        });
        let mut roster = lock(&self.roster);
        if roster.watched.contains_key(&id) {
            roster.timers.set(id, next);
        }
    }
}

/// A small TCP send is done once it is copied. Were the process to end with replies unread, its
/// kernel would reset the streams and drop what it had not yet delivered.
extern "C" fn deliver_before_exit() {
    let _ = catch_unwind(|| {
        let deadline = clock::now() + EXIT_WAIT;
        let Some(monitor) = CURRENT.lock().clone() else {
            return;
        };
        let all: Vec<_> = lock(&monitor.roster).watched.values().cloned().collect();
        for watched in all.iter().filter_map(Weak::upgrade) {
            while clock::now() < deadline && watched.hasten_delivery() {
                std::thread::sleep(Duration::from_millis(1));
                watched.attend(true);
            }
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Log(std::sync::mpsc::Sender<u8>, u8);

    impl Watched for Log {
        fn attend(&self, _: bool) -> Option<Nanos> {
            self.0.send(self.1).ok().and(None)
        }
    }

    #[test]
    fn each_alarm_rings_at_its_own_time() {
        let (visits, seen) = std::sync::mpsc::channel();
        let next = || seen.recv_timeout(Duration::from_secs(30)).unwrap();
        let all = [0, 1, 2].map(|name| {
            let (log, subscription) = (
                Arc::new(Log(visits.clone(), name)),
                Subscription::new().unwrap(),
            );
            subscription.start(Arc::<Log>::downgrade(&log));
            assert_eq!(next(), name);
            (subscription, log)
        });
        let start = clock::now();
        for (index, millis) in [(0, 100_000), (0, 200_000), (2, 20), (1, 40)] {
            all[index].0.wake_at(start + millis * MILLISECOND);
        }
        let mut rung = [next(), next()];
        rung.sort_unstable();
        assert!(rung == [1, 2] && clock::now() >= start + 40 * MILLISECOND);
        assert!(seen.try_recv().is_err());
    }

    #[test]
    fn a_child_forked_while_the_locks_are_held_gets_a_monitor_of_its_own() {
        let inherited = Subscription::new().unwrap();
        let parents = inherited.monitor.clone();
        let mut inherited = Some(inherited);
        let held = (CURRENT.lock(), lock(&parents.roster));
        let has_own = crate::fork::holds_in_child(|| {
            inherited.take().inspect(Subscription::wake);
            deliver_before_exit();
            Subscription::new().is_ok_and(|own| !Arc::ptr_eq(&own.monitor, &parents))
        });
        drop(held);
        assert!(has_own);
    }
}
