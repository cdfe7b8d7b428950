//! The copies of the command, of which a launcher starts one for each rank.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Error, Result};
use braid::launch::Meeting;
use serde::{Serialize, de::DeserializeOwned};

use crate::job::json;

/// How often the copies of the command compare progress while they wait.
pub(super) const TICK: Duration = Duration::from_millis(250);

/// Which ranks are this process's to direct, and how it reaches those that direct the others.
#[derive(Clone)]
pub(crate) struct Membership {
    pub size: usize,
    pub mine: Range<usize>,
    meeting: Option<Arc<Mutex<Meeting>>>,
    pub timeout: Duration,
}

impl Membership {
    pub fn local(size: usize, timeout: Duration) -> Self {
        Self {
            size,
            mine: 0..size,
            meeting: None,
            timeout,
        }
    }

    pub fn launched(meeting: Meeting, timeout: Duration) -> Self {
        Self {
            size: meeting.size(),
            mine: meeting.rank()..meeting.rank() + 1,
            meeting: Some(Arc::new(Mutex::new(meeting))),
            timeout,
        }
    }

    pub fn is_root(&self) -> bool {
        self.mine.start == 0
    }

    /// Each process's value in order of rank, at the root. The others get none.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, mine: T) -> Result<Vec<T>> {
        match &self.meeting {
            Some(meeting) => json::gather(&mut lock(meeting), &mine, self.timeout + TICK),
            None => Ok(vec![mine]),
        }
    }

    /// Returns the root's `verdict` everywhere.
    pub fn broadcast(&self, verdict: bool) -> Result<bool> {
        Ok(self.scatter(vec![vec![verdict.into()]; self.size])?[0] == [1])
    }

    /// Given a part for every rank at the root, returns those of this process's ranks.
    pub(super) fn scatter(&self, parts: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        match &self.meeting {
            Some(meeting) => Ok(vec![lock(meeting).scatter(&parts, self.timeout)?]),
            None => Ok(parts),
        }
    }

    pub fn abort(&self, error: &Error) {
        if let Some(meeting) = &self.meeting {
            lock(meeting).abort(&format!("{error:#}"));
        }
    }
}

fn lock(meeting: &Mutex<Meeting>) -> MutexGuard<'_, Meeting> {
    meeting.lock().expect("only one thread uses it")
}
