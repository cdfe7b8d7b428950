//! Connections in the making. A host cannot cancel one; it only stops calling.

use std::collections::VecDeque;

use braid::{Connecting, Connection, PerProcess, Result, lock};

use crate::guard::invalid;
use crate::handles::{Opaque, Registry};

/// How many earlier attempts each new one looks after. More than the calls that it takes an
/// abandoned one to fail, so that they do not pile up.
const TENDED_PER_ATTEMPT: usize = 8;

const WHAT: &str = "attempt to connect";

static ATTEMPTS: Registry<Connecting> = Registry::new();

/// Those that may still hold sockets or queue pairs, in turn.
static UNFINISHED: PerProcess<VecDeque<u64>> = PerProcess::new();

pub fn begin(context: Opaque, attempt: Connecting) -> u64 {
    let waiting = UNFINISHED.lock().len();
    for _ in 0..waiting.min(TENDED_PER_ATTEMPT) {
        let Some(id) = UNFINISHED.lock().pop_front() else {
            break;
        };
        if ATTEMPTS
            .get(id, WHAT)
            .ok()
            .flatten()
            .is_some_and(|earlier| {
                earlier
                    .try_lock()
                    .map_or(true, |mut earlier| earlier.tend())
            })
        {
            UNFINISHED.lock().push_back(id);
        }
    }
    let id = ATTEMPTS.insert(context, attempt);
    UNFINISHED.lock().push_back(id);
    id
}

/// Unless it says "not yet", the attempt is over.
pub fn poll(id: u64) -> Result<Option<Connection>> {
    let attempt = ATTEMPTS
        .get(id, WHAT)?
        .ok_or_else(|| invalid("the handle is a stale copy of one that was connecting"))?;
    let outcome = lock(&attempt).poll();
    if !matches!(outcome, Ok(None)) {
        ATTEMPTS.remove(id);
    }
    outcome
}

pub fn abandon(context: Opaque) {
    ATTEMPTS.remove_all_of(context);
}
