//! What all links of a context share.

use std::sync::Arc;

use super::mailbox::Mailbox;
use super::operations::{Operations, Slot};
use crate::endpoint::exposure::Exposures;
use crate::endpoint::local::LocalContext;
use crate::endpoint::wire::kind;
use crate::endpoint::{Counter, Kind, Outcome};
use crate::error::Error;

pub struct Tables {
    pub local: Arc<LocalContext>,
    pub operations: Operations,
    pub mailbox: Mailbox,
    pub exposures: Exposures,
    /// Receives into GPU memory whose message has come in host memory.
    pub for_gpu: Vec<Slot>,
    pub scratch: Vec<u8>,
}

impl Tables {
    pub fn served(&mut self, succeeded: bool) {
        self.operations.count(Counter::Served, succeeded);
    }

    pub fn finish(&mut self, slot: Slot) {
        let pending = &self.operations[slot];
        if (pending.kind, pending.header.kind) == (Kind::Receive, kind::GET_PULL) {
            self.exposures.remove(pending.header.label.get());
        }
        self.operations.finish(slot);
    }

    pub fn fail(&mut self, slot: Slot, why: Error) {
        self.operations[slot].outcome = Outcome::Failed(why);
        self.finish(slot);
    }
}
