//! What an endpoint's contexts and its progress thread share.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use super::engine::Engine;
use super::local::{LocalContext, LocalEndpoint};
use super::sleep::Bell;
use crate::error::{Result, error};
use crate::fork::Birth;
use crate::locks::lock;

/// One context's state, on cache lines of its own.
#[repr(align(128))]
pub(super) struct ContextState {
    pub engine: Mutex<Engine>,
    pub local: Arc<LocalContext>,
    /// Raised by the progress thread and lowered by each call, so one that stays raised shows that
    /// the context's holder has stopped calling.
    pub unattended: AtomicBool,
    pub is_held: AtomicBool,
}

pub(super) struct Shared {
    pub endpoint: Arc<LocalEndpoint>,
    pub contexts: Box<[ContextState]>,
    /// The progress thread's. It has news when the endpoint closes.
    pub bell: Arc<Bell>,
    /// The fork generation that opened it.
    pub birth: Birth,
}

impl Shared {
    /// A forked child lacks the progress thread, which may have held any lock, and the connections
    /// are its parent's.
    pub fn is_inherited(&self) -> bool {
        self.birth.is_inherited()
    }

    /// Comes before any of the endpoint's locks is taken.
    pub fn check_process(&self) -> Result<()> {
        if self.is_inherited() {
            return Err(error!(
                InvalidUsage,
                "a forked child cannot use its parent's endpoint"
            ));
        }
        Ok(())
    }

    /// The same, for calls that cannot return an error.
    #[track_caller]
    pub fn assert_process(&self) {
        if let Err(why) = self.check_process() {
            panic!("{why}");
        }
    }

    pub fn each_engine(&self, mut visit: impl FnMut(&mut Engine)) {
        let contexts = self.contexts.iter();
        contexts.for_each(|state| visit(&mut lock(&state.engine)));
    }
}
