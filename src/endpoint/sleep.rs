//! How a thread that has found nothing to do gives up the processor.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Wake;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, ppoll};

use crate::bell;
use crate::clock::{MICROSECOND, MILLISECOND, Nanos, SECOND};
use crate::error::{Doing, Result};

/// The longest sleep while only polling can show progress.
pub const LONGEST_NAP: Nanos = MILLISECOND;

/// How long without progress lanes that are being timed are still polled all the time.
const TIMING_PATIENCE: Nanos = 20 * MILLISECOND;

/// Wakes whichever thread serves its owner, or tells one that is awake with no system call.
pub struct Bell {
    event: bell::Bell,
    news: AtomicBool,
}

impl Bell {
    pub fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            event: bell::Bell::new().doing("make an event descriptor")?,
            news: AtomicBool::new(false),
        }))
    }

    pub fn ring(&self) {
        self.event.ring();
    }

    /// Rings, and leaves a mark for a thread that is not asleep.
    pub fn announce(&self) {
        self.news.store(true, Ordering::Release);
        self.ring();
    }

    pub fn take_news(&self) -> bool {
        self.news.load(Ordering::Relaxed) && self.news.swap(false, Ordering::Acquire)
    }

    pub fn silence(&self) {
        self.event.silence();
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.announce();
    }
}

/// What would show the next progress, from the cheapest up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    /// A socket or a bell.
    #[default]
    Event,
    Polling,
    /// Polling with no pause, since the policy times each piece by when it is seen to finish.
    Timing,
}

/// What one sleep waits for.
#[derive(Default)]
pub struct PollSet {
    pub sockets: Vec<libc::pollfd>,
    /// The same, as the last sleep left them.
    polled: Vec<PollFd<'static>>,
    need: Need,
}

impl PollSet {
    pub fn clear(&mut self) {
        self.sockets.clear();
        self.polled.clear();
        self.need = Need::Event;
    }

    pub fn need(&mut self, need: Need) {
        self.need = self.need.max(need);
    }

    /// Returns its place, for [`Self::has_rung`].
    pub fn listen_for(&mut self, bell: &Bell) -> usize {
        self.sockets.push(bell.event.watch());
        self.sockets.len() - 1
    }

    pub fn has_rung(&self, place: usize) -> bool {
        self.polled
            .get(place)
            .is_some_and(|entry| entry.any() != Some(false))
    }

    /// Naps grow with the time that the thread has been `idle`, so they add an eighth to a wait.
    pub fn sleep(&mut self, idle: Nanos, limit: Nanos) {
        let nap = match self.need {
            Need::Event => 3600 * SECOND,
            Need::Timing if idle < TIMING_PATIENCE => return std::thread::yield_now(),
            _ => (idle / 8).clamp(10 * MICROSECOND, LONGEST_NAP),
        };
        self.polled.extend(self.sockets.iter().map(|socket| {
            // SAFETY: it is not negative, and is only polled. If the monitor has since closed it,
            // the sleep at worst ends early.
            let fd = unsafe { BorrowedFd::borrow_raw(socket.fd) };
            PollFd::new(fd, PollFlags::from_bits_retain(socket.events))
        }));
        let timeout = Duration::from_nanos(nap.min(limit));
        // A signal only ends the sleep early too.
        let _ = ppoll(&mut self.polled, Some(timeout.into()), None);
    }
}
