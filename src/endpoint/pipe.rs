//! A connection that registers regions as they come, and keeps them mapped while it needs them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Region;
use super::region::Mapping;
use super::sleep::{Bell, Need, PollSet};
use crate::error::Result;
use crate::memory::RegionId;
use crate::runtime::{Connection, Transfer};

pub struct Pipe {
    pub connection: Connection,
    /// By the address of the mapping's record.
    registered: BTreeMap<usize, (Arc<Mapping>, RegionId)>,
    bell: Option<Arc<Bell>>,
}

impl Drop for Pipe {
    fn drop(&mut self) {
        if let Err(why) = self.connection.close_once() {
            why.report();
            // The NIC could write to whatever came to lie there.
            std::mem::forget(std::mem::take(&mut self.registered));
        }
    }
}

impl Pipe {
    pub fn new(connection: Connection) -> Self {
        connection.allow_racing_writes();
        Self {
            connection,
            registered: BTreeMap::new(),
            bell: None,
        }
    }

    /// Hands it to the context that has this bell.
    pub fn report_to(&mut self, bell: &Arc<Bell>) {
        self.connection.wake_after_monitor(bell.clone().into());
        self.bell = Some(bell.clone());
        self.sweep();
    }

    /// The caller holds a clone of the region for as long as a request on it is unfinished.
    pub fn register(&mut self, region: &Region) -> Result<RegionId> {
        let mapping = region.mapping();
        let name = Arc::as_ptr(mapping).addr();
        if let Some(&(_, id)) = self.registered.get(&name) {
            return Ok(id);
        }
        // SAFETY: the mapping is kept until it is deregistered or the connection has been dropped,
        // and the caller's clone keeps the region from lending a reference to a request's buffer.
        let id = unsafe {
            self.connection
                .register(mapping.address, mapping.length, mapping.memory())
        }?;
        self.bell
            .iter()
            .for_each(|bell| mapping.tell_when_retired(bell));
        self.registered.insert(name, (mapping.clone(), id));
        Ok(id)
    }

    /// All of a region, as [`Self::register`] allows.
    pub fn transfer(&mut self, region: &Region) -> Result<Transfer> {
        Ok(Transfer {
            address: region.mapping().address,
            length: region.len(),
            tag: 0,
            region: Some(self.register(region)?),
        })
    }

    /// Lets go of the regions that nobody can use again.
    pub fn sweep(&mut self) {
        self.registered.retain(|_, (mapping, id)| {
            let is_retired = mapping.is_retired();
            if is_retired && self.connection.deregister(*id).is_err() {
                std::mem::forget(mapping.clone());
            }
            !is_retired
        });
    }

    /// Without sockets to wait on, it needs `otherwise`.
    pub fn watch(&self, poll_set: &mut PollSet, otherwise: Need) {
        if !self.connection.sockets(&mut poll_set.sockets) {
            poll_set.need(otherwise);
        }
    }
}
