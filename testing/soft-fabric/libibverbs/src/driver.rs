//! This process's place on the fabric: its NIC, the lock around it, and the background thread.

use std::io;
use std::sync::atomic::{
    AtomicBool, AtomicU64,
    Ordering::{Relaxed, SeqCst},
};
use std::sync::{Mutex, MutexGuard, OnceLock, mpsc};
use std::time::Duration;

use braid_soft_fabric::FABRIC_VARIABLE;
use braid_soft_fabric::shared::{MAX_PROCESSES, Mapping, Shared};

use crate::nic::{NEVER, Nic, Site, now};

/// How often the background thread checks that somebody is still posting or polling.
const TICK_NS: u64 = 1_000_000;

static DRIVER: OnceLock<Driver> = OnceLock::new();

pub struct Driver {
    pub site: Site,
    nic: Mutex<Nic>,
    /// When the NIC next has work, readable without the lock.
    due: AtomicU64,
    /// Whether the application has kept the NIC moving since the last tick.
    driven: AtomicBool,
    /// When the background thread means to wake.
    wake_at: AtomicU64,
}

impl Driver {
    /// For calls that take an object, whose existence shows that the process has joined.
    pub fn get() -> &'static Self {
        DRIVER.get().expect("ibv_get_device_list comes first")
    }

    pub fn join() -> io::Result<&'static Self> {
        static JOINING: Mutex<()> = Mutex::new(());
        let _turn = JOINING.lock().unwrap();
        if let Some(driver) = DRIVER.get() {
            return Ok(driver);
        }
        let file = std::env::var_os(FABRIC_VARIABLE).ok_or_else(|| {
            io::Error::other(format!(
                "{FABRIC_VARIABLE} is not set; use `soft-fabric run`"
            ))
        })?;
        let shared: &Shared = Box::leak(Box::new(Mapping::open(file.as_ref())?));
        // Where Yama is on, this lets the creator's descendants write to our memory.
        // SAFETY: takes only integers.
        unsafe {
            libc::prctl(
                libc::PR_SET_PTRACER,
                libc::c_ulong::from(shared.creator_pid.get()),
            )
        };

        // The thread joins, not its caller, because the slot is held for the thread's life.
        let (report, joined) = mpsc::channel();
        std::thread::Builder::new()
            .name("soft-fabric".into())
            .spawn(move || {
                block_signals();
                let driver = shared
                    .join()
                    .map(|index| DRIVER.get_or_init(|| Self::new(Site::new(shared, index))));
                let _ = report.send(driver);
                if let Some(driver) = driver {
                    driver.serve();
                }
            })?;
        let full = || io::Error::other(format!("the fabric already has {MAX_PROCESSES} processes"));
        joined.recv().ok().flatten().ok_or_else(full)
    }

    fn new(site: Site) -> Self {
        Self {
            site,
            nic: Mutex::new(Nic::new(site)),
            due: AtomicU64::new(NEVER),
            driven: AtomicBool::new(false),
            wake_at: AtomicU64::new(0),
        }
    }

    /// Runs `work` on an up-to-date NIC, and then whatever that made due.
    pub fn with<T>(&self, work: impl FnOnce(&mut Nic) -> T) -> T {
        let mut nic = self.nic.lock().unwrap();
        nic.now = now();
        nic.collect_news();
        let result = work(&mut nic);
        self.advance(nic);
        result
    }

    /// What every post and poll does for the fabric. It never waits, and when nothing is in
    /// flight it is one load.
    #[inline]
    pub fn drive(&self) {
        let due = self.due.load(Relaxed);
        if due == NEVER {
            return;
        }
        if !self.driven.load(Relaxed) {
            self.driven.store(true, Relaxed);
        }
        let now = now();
        if due <= now
            && let Ok(mut nic) = self.nic.try_lock()
        {
            nic.now = nic.now.max(now);
            self.advance(nic);
        }
    }

    fn advance<'a>(&'a self, mut nic: MutexGuard<'a, Nic>) {
        let until = nic.now;
        while nic.advance(until) {
            // Let other threads in between long copies.
            self.due.store(nic.due(), SeqCst);
            drop(nic);
            nic = self.nic.lock().unwrap();
        }
        let due = nic.due();
        if due != self.due.load(Relaxed) {
            self.due.store(due, SeqCst);
            drop(nic);
            if due.saturating_add(TICK_NS) < self.wake_at.load(SeqCst) {
                self.wake_at.store(0, SeqCst);
                self.site.me.ring();
            }
        }
    }

    /// Stands in for the application whenever that stops posting and polling.
    fn serve(&self) -> ! {
        let me = self.site.me;
        let mut was_busy = false;
        loop {
            let heard = me.bell.get();
            let driven = self.driven.swap(false, Relaxed);
            if me.news.get() != 0 || (!driven && self.due.load(SeqCst) <= now()) {
                self.with(|_| ());
            }
            let (due, now) = (self.due.load(SeqCst), now());
            // One more tick after the work ends saves a wake-up call for each lone message.
            let wake_at = if driven || (was_busy && due == NEVER) {
                now + TICK_NS
            } else {
                due
            };
            was_busy = due != NEVER;
            self.wake_at.store(wake_at, SeqCst);
            // Work that came in since `due` was read saw the old `wake_at` and may not have rung.
            let latest = self.due.load(SeqCst).saturating_add(TICK_NS);
            me.sleep(
                heard,
                Duration::from_nanos(wake_at.min(latest).saturating_sub(now)),
            );
        }
    }
}

/// Signals are for the application's threads.
fn block_signals() {
    let mut all = std::mem::MaybeUninit::uninit();
    // SAFETY: the set is filled before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), std::ptr::null_mut());
    }
}
