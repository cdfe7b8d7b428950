//! The product's hand-over between host and monitor, under each interleaving and memory order that
//! loom can find, with numbers for mail.

#[path = "../../src/runtime/handover.rs"]
mod handover;

use std::sync::atomic::Ordering::{Acquire, Release};

use handover::{ControlPlane, DOZE_AFTER, Handover, Protocol, STANDBY_PACE, Wake};
use loom::sync::Arc;
use loom::sync::atomic::AtomicBool;
use loom::thread;
use primitives::{NOW, Nanos, now};

mod primitives {
    use std::ops::{Deref, DerefMut};
    use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

    use loom::cell::{MutPtr, UnsafeCell};
    pub use loom::sync::atomic::{AtomicBool, AtomicU64};
    pub use loom::thread::yield_now;

    pub type Nanos = u64;
    pub const MILLISECOND: Nanos = 1_000_000;

    std::thread_local! {
        /// loom runs all of a model's threads on one.
        pub static NOW: std::cell::Cell<Nanos> = const { std::cell::Cell::new(0) };
    }

    pub fn now() -> Nanos {
        NOW.get()
    }

    /// With the orderings of the `atomic_refcell` crate. loom reports any access that they leave
    /// unordered.
    pub struct AtomicRefCell<T> {
        is_taken: AtomicBool,
        value: UnsafeCell<T>,
    }

    pub struct AtomicRefMut<'a, T> {
        value: Option<MutPtr<T>>,
        cell: &'a AtomicRefCell<T>,
    }

    impl<T> AtomicRefCell<T> {
        pub fn new(value: T) -> Self {
            Self {
                is_taken: AtomicBool::new(false),
                value: UnsafeCell::new(value),
            }
        }

        pub fn try_borrow_mut(&self) -> Result<AtomicRefMut<'_, T>, bool> {
            (self.is_taken).compare_exchange(false, true, Acquire, Relaxed)?;
            Ok(AtomicRefMut {
                value: Some(self.value.get_mut()),
                cell: self,
            })
        }
    }

    impl<T> Deref for AtomicRefMut<'_, T> {
        type Target = T;

        fn deref(&self) -> &T {
            // SAFETY: this is the only borrow, which loom checks.
            unsafe { self.value.as_ref().unwrap().deref() }
        }
    }

    impl<T> DerefMut for AtomicRefMut<'_, T> {
        fn deref_mut(&mut self) -> &mut T {
            // SAFETY: as above.
            unsafe { self.value.as_ref().unwrap().deref() }
        }
    }

    impl<T> Drop for AtomicRefMut<'_, T> {
        fn drop(&mut self) {
            self.value = None;
            self.cell.is_taken.swap(false, Release);
        }
    }

    /// A spin lock, whose release is a point where loom can switch threads and so fail a `try_lock`.
    pub type Mutex<T> = AtomicRefCell<T>;

    pub fn try_lock<T>(mutex: &Mutex<T>) -> Option<AtomicRefMut<'_, T>> {
        mutex.try_borrow_mut().ok()
    }

    pub fn lock<T>(mutex: &Mutex<T>) -> AtomicRefMut<'_, T> {
        loop {
            match try_lock(mutex) {
                Some(guard) => return guard,
                None => yield_now(),
            }
        }
    }
}

/// A timer that is too far off to excuse unserved mail.
const LATER: Nanos = 100 * STANDBY_PACE;

const NEWS: u8 = 1;
const ANSWER: u8 = 2;
const WISH: u8 = 3;
const GOODBYE: u8 = 4;
const FAREWELL: u8 = 5;

/// Answers news, and has finished once its goodbye has been answered.
#[derive(Default)]
struct Half {
    heard: Vec<u8>,
    unsaid: Vec<u8>,
    has_request: bool,
}

impl Protocol for Half {
    type Input = u8;
    type Output = u8;

    fn tick(&mut self, inputs: Vec<u8>, outputs: &mut Vec<u8>) -> Nanos {
        for input in inputs {
            self.heard.push(input);
            self.unsaid.extend((input == NEWS).then_some(ANSWER));
        }
        outputs.append(&mut self.unsaid);
        now() + LATER
    }

    fn is_finished(&self) -> bool {
        self.heard.contains(&FAREWELL)
    }

    fn is_idle(&self) -> bool {
        !self.has_request
    }
}

/// The control plane's lock guards these, so loom need not see their own.
type Numbers = std::sync::Arc<std::sync::Mutex<Vec<u8>>>;

#[derive(Clone, Default)]
struct Peer {
    /// What it has sent, and all that it has been told.
    arrived: Numbers,
    said: Numbers,
}

impl ControlPlane<u8, u8> for Peer {
    fn exchange(&mut self, outputs: Vec<u8>) -> Vec<u8> {
        let mut arrived = std::mem::take(&mut *self.arrived.lock().unwrap());
        arrived.extend(outputs.contains(&GOODBYE).then_some(FAREWELL));
        self.said.lock().unwrap().extend(outputs);
        arrived
    }

    fn timer(&self) -> Nanos {
        Nanos::MAX
    }
}

struct IsWoken(AtomicBool);

impl Wake for IsWoken {
    fn wake_monitor(&self) {
        self.0.store(true, Release);
    }

    fn wake_host(&self) {}
}

struct Model {
    handover: Handover<Half, Peer, IsWoken>,
    peer: Peer,
    /// When the monitor means to come again.
    next_visit: std::sync::OnceLock<Option<Nanos>>,
}

impl Model {
    /// The monitor's one visit races with the host, which then never calls again. Afterwards the
    /// monitor makes only the visits that it was woken for, or meant to make soon.
    fn race(arrived: &[u8], signalled: bool, host: fn(&Self)) -> Arc<Self> {
        let (peer, is_woken) = (Peer::default(), IsWoken(AtomicBool::new(false)));
        let start = NOW.replace(0);
        let handover = Handover::new(Half::default(), Box::new(peer.clone()), is_woken);
        let model = Arc::new(Self {
            handover,
            peer,
            next_visit: <_>::default(),
        });
        assert_eq!(model.handover.serve(), Some(LATER));
        NOW.set(start);
        model.peer.arrived.lock().unwrap().extend(arrived);

        let hosts = model.clone();
        let host = thread::spawn(move || host(&hosts));
        let mut next = model.handover.attend(signalled);
        host.join().unwrap();
        for _ in 0..8 {
            let signalled = model.handover.threads.0.swap(false, Acquire);
            if !signalled && next.is_none_or(|next| next > now() + 2 * STANDBY_PACE) {
                model.next_visit.set(next).unwrap();
                return model;
            }
            next = model.handover.attend(signalled);
        }
        panic!("the monitor never comes to rest");
    }

    fn said(&self) -> Vec<u8> {
        let mut said = self.peer.said.lock().unwrap().clone();
        said.sort();
        said
    }

    /// As `test` on a healthy half.
    fn call(&self) {
        if let Some(mut half) = self.handover.try_lock()
            && self.handover.asks_for_tick()
        {
            self.handover.host_tick(&mut half);
        }
    }

    /// As a call that fails, and has a goodbye to say.
    fn call_with_wish(&self) {
        let mut half = self.handover.lock();
        half.unsaid.push(WISH);
        self.handover.host_tick(&mut half);
    }
}

#[test]
fn news_is_heard_and_answered_once_whoever_has_the_lock() {
    loom::model(|| {
        let model = Model::race(&[NEWS], true, Model::call);
        assert_eq!(model.handover.lock().heard, [NEWS]);
        assert_eq!(model.said(), [ANSWER]);
    });
}

#[test]
fn news_is_heard_after_a_call_that_does_no_tick() {
    loom::model(|| {
        let model = Model::race(&[NEWS], true, |model| drop(model.handover.try_lock()));
        assert_eq!(model.said(), [ANSWER]);
    });
}

#[test]
fn what_a_hosts_last_call_has_to_say_is_said_promptly() {
    loom::model(|| {
        let model = Model::race(&[NEWS], true, Model::call_with_wish);
        assert_eq!(model.said(), [ANSWER, WISH]);
    });
    loom::model(|| {
        let model = Model::race(&[], false, Model::call_with_wish);
        assert_eq!(model.said(), [WISH]);
    });
}

#[test]
fn a_half_dozes_only_until_its_host_calls() {
    let next_visit = |host| {
        NOW.set(DOZE_AFTER);
        let model = Model::race(&[], false, host);
        let has_request = model.handover.lock().has_request;
        (
            model.next_visit.get().unwrap().unwrap() - now(),
            has_request,
        )
    };
    loom::model(move || assert!(next_visit(|_| ()).0 > LATER));
    loom::model(move || {
        let (wait, has_request) = next_visit(|model| {
            if let Some(mut half) = model.handover.try_lock() {
                if model.handover.asks_for_tick() {
                    model.handover.host_tick(&mut half);
                }
                half.has_request = true;
            }
        });
        assert!(wait <= LATER || !has_request);
    });
}

#[test]
fn a_closed_half_says_one_goodbye_and_is_let_go() {
    static TETHER: std::sync::LazyLock<std::sync::Arc<()>> = std::sync::LazyLock::new(<_>::default);
    for signalled in [false, true] {
        loom::model(move || {
            let model = Model::race(&[], signalled, |model| {
                model.handover.lock().unsaid.push(GOODBYE);
                model.handover.leave(TETHER.clone());
            });
            assert_eq!(model.said(), [GOODBYE]);
            assert_eq!(std::sync::Arc::strong_count(&model.peer.said), 1);
            assert_eq!(std::sync::Arc::strong_count(&TETHER), 1);
        });
    }
}
