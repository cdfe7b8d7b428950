//! Tries whether a NIC reaches a GPU's memory. Registering it shows nothing: a PCI route that drops
//! peer-to-peer traffic fails only when it is used.

use std::sync::{Arc, Mutex};

use super::loopback::Loopback;
use super::nic::{MIN_DEPTH, Shape};
use super::resources::Resources;
use crate::builders::Deferred;
use crate::clock::{self, MILLISECOND, Nanos, SECOND};
use crate::device::Port;
use crate::error::{Error, Result, error};
use crate::locks::lock;

/// A read that works takes microseconds.
const PATIENCE: Nanos = 100 * MILLISECOND;

/// How long a failed read answers for later ones, each of which would cost a queue pair.
const VERDICT: Nanos = 60 * SECOND;

/// All of a port's halves share one, which has a queue pair once it has been used.
pub struct Reach {
    port: Arc<Port>,
    state: Mutex<State>,
}

#[derive(Default)]
enum State {
    #[default]
    Untried,
    Works(Box<Deferred<Loopback>>),
    Failed(Error, Nanos),
}

impl Reach {
    pub fn new(port: Arc<Port>) -> Self {
        let state = Mutex::default();
        Self { port, state }
    }

    /// Reads a byte. It may wait for firmware.
    pub fn try_read(&self, address: u64, key: u32) -> Result<()> {
        let mut state = lock(&self.state);
        let old = match std::mem::take(&mut *state) {
            State::Failed(why, at) if clock::now() < at + VERDICT => {
                *state = State::Failed(why.clone(), at);
                return Err(why);
            }
            // It may not have outlived a flap of its port, so its failure proves nothing.
            State::Works(loopback) => self.read(*loopback, address, key).ok(),
            State::Untried | State::Failed(..) => None,
        };
        let outcome = match old {
            Some(loopback) => Ok(loopback),
            None => self.read(self.make()?, address, key),
        };
        let outcome = outcome.map(|loopback| *state = State::Works(Box::new(loopback)));
        outcome.inspect_err(|why| *state = State::Failed(why.clone(), clock::now()))
    }

    fn make(&self) -> Result<Deferred<Loopback>> {
        let smallest = Shape {
            lanes: 1,
            depth: MIN_DEPTH,
        };
        let resources = Resources::create(std::slice::from_ref(&self.port), smallest)?;
        Loopback::new(&resources, 0).map(Deferred::new)
    }

    fn read(
        &self,
        mut loopback: Deferred<Loopback>,
        address: u64,
        key: u32,
    ) -> Result<Deferred<Loopback>> {
        loopback.read(address, key)?;
        let deadline = clock::now() + PATIENCE;
        loop {
            let is_late = clock::now() > deadline;
            loopback.poll()?;
            if loopback.completed == loopback.posted {
                return Ok(loopback);
            } else if is_late {
                return Err(error!(
                    System,
                    "a read through {} gets no answer", self.port
                ));
            }
            std::thread::yield_now();
        }
    }
}
