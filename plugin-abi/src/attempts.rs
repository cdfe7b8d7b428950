//! Connections in the making. A host cannot cancel one; it only stops calling.

use std::collections::VecDeque;
use std::sync::Mutex;

use braid::{Connecting, Connection, Result, lock};

use crate::guard::invalid;
use crate::handles::{Opaque, Registry};

/// How many earlier attempts each new one looks after. More than the calls that it takes an
/// abandoned one to fail, so that they do not pile up.
const TENDED_PER_ATTEMPT: usize = 8;

static ATTEMPTS: Registry<Connecting> = Registry::new();

/// Those that may still hold sockets or queue pairs, in turn.
static ROTA: Mutex<VecDeque<u64>> = Mutex::new(VecDeque::new());

pub fn begin(context: Opaque, attempt: Connecting) -> u64 {
    let waiting = lock(&ROTA).len();
    for _ in 0..waiting.min(TENDED_PER_ATTEMPT) {
        let Some(id) = lock(&ROTA).pop_front() else {
            break;
        };
        if ATTEMPTS.get(id).is_some_and(|earlier| {
            earlier
                .try_lock()
                .map_or(true, |mut earlier| earlier.tend())
        }) {
            lock(&ROTA).push_back(id);
        }
    }
    let id = ATTEMPTS.insert(context, attempt);
    lock(&ROTA).push_back(id);
    id
}

/// Unless it says "not yet", the attempt is over.
pub fn poll(id: u64) -> Result<Option<Connection>> {
    let attempt = ATTEMPTS
        .get(id)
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
