//! Tries whether a NIC reaches a GPU's memory. Registering it shows nothing: a PCI route that drops
//! peer-to-peer traffic fails only when it is used.

use std::sync::{Arc, Mutex};

use super::loopback::Loopback;
use super::nic::{MIN_DEPTH, Shape};
use super::resources::Resources;
use crate::builders::Deferred;
use crate::clock::{self, MILLISECOND, Nanos};
use crate::device::Port;
use crate::error::{Result, error};
use crate::locks::lock;

/// A read that works takes microseconds.
const PATIENCE: Nanos = 100 * MILLISECOND;

/// All of a port's halves share one, which has a queue pair once it has been used.
pub struct Reach {
    port: Arc<Port>,
    loopback: Mutex<Option<Deferred<Loopback>>>,
}

impl Reach {
    pub fn new(port: Arc<Port>) -> Self {
        let loopback = Mutex::default();
        Self { port, loopback }
    }

    /// Reads a byte. It may wait for firmware.
    pub fn try_read(&self, address: u64, key: u32) -> Result<()> {
        let mut kept = lock(&self.loopback);
        // An old one may not have outlived a flap of its port.
        let old = kept.take().and_then(|it| self.read(it, address, key).ok());
        *kept = Some(old.map_or_else(|| self.read(self.make()?, address, key), Ok)?);
        Ok(())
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
