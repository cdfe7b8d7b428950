//! What an endpoint's contexts and its progress thread share.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use super::address::Table;
use super::engine::Engine;
use super::pipe::Pipe;
use super::rest::Bell;
use super::{Address, PeerContext, lock};
use crate::error::{Result, error};
use crate::fork;
use crate::settings::Transport;
use crate::setup::Network;

/// What is needed to connect.
pub(super) struct Site {
    pub network: Arc<Network>,
    pub device: usize,
    pub address: Address,
    pub table: Mutex<Table>,
}

impl Site {
    pub fn check_gpu(&self, on_gpu: bool) -> Result<()> {
        if on_gpu && self.network.transport() == Transport::Tcp {
            return Err(error!(InvalidArgument, "TCP carries only host memory"));
        }
        Ok(())
    }
}

/// A connection that a peer has made.
pub(super) struct Arrival {
    pub from: PeerContext,
    pub is_bulk: bool,
    pub pipe: Pipe,
}

/// How other threads reach a context without waiting for it.
pub(super) struct Post {
    pub site: Arc<Site>,
    pub context: usize,
    pub bell: Arc<Bell>,
    pub arrivals: Mutex<Vec<Arrival>>,
}

/// One context's state, on cache lines of its own.
#[repr(align(128))]
pub(super) struct Station {
    pub engine: Mutex<Engine>,
    pub post: Arc<Post>,
    /// Raised by the progress thread and lowered by each call, so one that stays raised shows that
    /// the context's holder has stopped calling.
    pub unattended: AtomicBool,
    pub is_held: AtomicBool,
}

pub(super) struct Hub {
    pub site: Arc<Site>,
    pub stations: Box<[Station]>,
    /// The progress thread's. It has news when the endpoint closes.
    pub bell: Arc<Bell>,
    /// The fork generation that opened it.
    pub generation: u64,
}

impl Hub {
    /// A forked child lacks the progress thread, which may have held any lock, and the connections
    /// are its parent's.
    pub fn is_inherited(&self) -> bool {
        self.generation != fork::generation()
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
        let stations = self.stations.iter();
        stations.for_each(|station| visit(&mut lock(&station.engine)));
    }
}
