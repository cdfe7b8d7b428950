//! The thread that writes telemetry. It exists only while there are connections, and is apart
//! from the monitor so that a file system that hangs holds up nothing else.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::ledger::Ledger;
use super::memfd::Memfd;
use super::origin;
use super::sample::Readout;
use super::store::Store;
use crate::locks::{PerProcess, lock};
use crate::settings::Settings;
use crate::threads;

/// Between snapshots, and the least between those that faults bring forward.
const PACE: Duration = Duration::from_secs(1);
const HURRIED_PACE: Duration = Duration::from_millis(100);

/// How long an exiting process waits for its last snapshot.
const EXIT_WAIT: Duration = Duration::from_secs(1);

/// While the file system hangs, connections beyond these go uncounted.
const MAX_ARRIVALS: usize = 16_384;

/// One for each directory and job label that this process has used.
static ALL: PerProcess<Vec<Arc<Publisher>>> = PerProcess::new();

#[derive(Default)]
struct Inbox {
    arrivals: Vec<Arc<Readout>>,
    is_running: bool,
    is_exiting: bool,
}

/// Kept while there is no thread, so that counters never go back.
struct Outputs {
    ledger: Ledger,
    memfd: Memfd,
    store: Store,
    /// Each is logged once.
    memfd_has_failed: bool,
    store_has_failed: bool,
}

pub struct Publisher {
    directory: Option<PathBuf>,
    job: Option<String>,
    /// Never held during I/O.
    inbox: Mutex<Inbox>,
    /// A half rings it without the lock. At worst it is then heard after `PACE`.
    bell: Condvar,
    has_news: AtomicBool,
    gauges: AtomicUsize,
    outputs: Mutex<Outputs>,
}

impl Publisher {
    /// `None` if telemetry is off.
    pub fn of(settings: &Settings) -> Option<Arc<Self>> {
        if !settings.telemetry {
            return None;
        }
        // Not a `Once`, which a child that was forked in the middle would wait on for ever.
        static HAS_EXIT_HOOK: AtomicBool = AtomicBool::new(false);
        if !HAS_EXIT_HOOK.swap(true, Ordering::Relaxed) {
            // SAFETY: `finish_all` never unwinds, and the C library runs it if we are unloaded.
            unsafe { libc::atexit(finish_all) };
        }

        let (directory, job) = (&settings.telemetry_directory, &settings.job);
        let mut all = ALL.lock();
        let fits = |each: &&Arc<Self>| each.directory == *directory && each.job == *job;
        if let Some(known) = all.iter().find(fits) {
            return Some(known.clone());
        }
        // A pid alone is not unique among containers.
        let salt = u32::from_ne_bytes(crate::random::bytes().ok()?);
        let id = format!("{}-{salt:08x}", std::process::id());
        // The host may change its working directory.
        let root = |root: &PathBuf| std::path::absolute(root).unwrap_or(root.clone());
        let publisher = Arc::new(Self {
            directory: directory.clone(),
            job: job.clone(),
            inbox: Mutex::default(),
            bell: Condvar::new(),
            has_news: AtomicBool::new(false),
            gauges: AtomicUsize::new(0),
            outputs: Mutex::new(Outputs {
                ledger: Ledger::new(origin::of_this_process(job.as_deref())),
                memfd: Memfd::new(&id),
                store: Store::new(directory.as_ref().map(root), &id),
                memfd_has_failed: false,
                store_has_failed: false,
            }),
        });
        all.push(publisher.clone());
        Some(publisher)
    }

    /// If it returns `true`, `on_dropped` must follow.
    pub fn admit(self: &Arc<Self>, readout: Arc<Readout>) -> bool {
        let mut inbox = lock(&self.inbox);
        if inbox.is_exiting || inbox.arrivals.len() == MAX_ARRIVALS {
            return false;
        }
        if !inbox.is_running {
            // A job that crashes in its first second should still leave a trace.
            self.has_news.store(true, Ordering::Relaxed);
            let own = self.clone();
            if let Err(cause) = threads::spawn("braid telemetry", move || own.run()) {
                log::info!("cannot start the telemetry thread: {cause}");
                return false;
            }
        }
        inbox.is_running = true;
        inbox.arrivals.push(readout);
        self.gauges.fetch_add(1, Ordering::AcqRel);
        true
    }

    pub fn hurry(&self) {
        self.has_news.store(true, Ordering::Relaxed);
        self.bell.notify_all();
    }

    pub fn on_dropped(&self) {
        if self.gauges.fetch_sub(1, Ordering::AcqRel) == 1 {
            self.bell.notify_all();
        }
    }

    fn run(&self) {
        let is_over = |inbox: &Inbox| inbox.is_exiting || self.gauges.load(Ordering::Acquire) == 0;
        loop {
            let inbox = self.wait(lock(&self.inbox), HURRIED_PACE, is_over);
            let mut inbox = self.wait(inbox, PACE - HURRIED_PACE, |inbox| {
                self.has_news.swap(false, Ordering::Relaxed) || is_over(inbox)
            });
            let (arrivals, is_exiting) = (std::mem::take(&mut inbox.arrivals), inbox.is_exiting);
            drop(inbox);

            let is_closed = lock(&self.outputs).publish(arrivals, is_exiting);
            let mut inbox = lock(&self.inbox);
            if is_closed && inbox.arrivals.is_empty() {
                inbox.is_running = false;
                return self.bell.notify_all();
            }
        }
    }

    fn wait<'a>(
        &self,
        inbox: MutexGuard<'a, Inbox>,
        limit: Duration,
        until: impl Fn(&Inbox) -> bool,
    ) -> MutexGuard<'a, Inbox> {
        let waited = self
            .bell
            .wait_timeout_while(inbox, limit, |inbox| !until(inbox));
        waited.unwrap_or_else(PoisonError::into_inner).0
    }
}

impl Outputs {
    /// Returns whether that was the last snapshot.
    fn publish(&mut self, arrivals: Vec<Arc<Readout>>, is_exiting: bool) -> bool {
        let Self {
            ledger,
            memfd,
            store,
            memfd_has_failed,
            store_has_failed,
        } = self;
        if ledger.origin.boot.is_empty() {
            ledger.origin.boot = crate::machine::boot_id();
        }
        arrivals
            .into_iter()
            .for_each(|readout| ledger.admit(readout));
        let snapshot = ledger.update(is_exiting);
        let counters = serde_json::to_vec(&snapshot).unwrap_or_default();
        if snapshot.closed {
            memfd.withdraw();
        } else if let Err(cause) = memfd.post(&counters)
            && !std::mem::replace(memfd_has_failed, true)
        {
            log::info!("cannot publish counters for braid top: {cause}");
        }
        if let Err(cause) = store.write(&counters, &snapshot.origin, &mut ledger.events.unlogged)
            && !std::mem::replace(store_has_failed, true)
        {
            // Nobody asked for the record, and many containers have no disk for it.
            let level = if store.is_record() {
                log::Level::Info
            } else {
                log::Level::Warn
            };
            log::log!(
                level,
                "cannot write telemetry in {:?}: {cause}; the job is not affected; set \
                 NCCL_BRAID_TELEMETRY_DIR to a directory that this user can write",
                store.root()
            );
        }
        if snapshot.closed {
            store.close();
        }
        snapshot.closed
    }
}

pub(super) extern "C" fn finish_all() {
    let _ = std::panic::catch_unwind(|| {
        let all = ALL.lock().clone();
        for each in all {
            let mut inbox = lock(&each.inbox);
            inbox.is_exiting = true;
            each.bell.notify_all();
            drop(each.wait(inbox, EXIT_WAIT, |inbox| !inbox.is_running));
        }
    });
}
