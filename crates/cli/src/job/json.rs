//! The values that launched ranks exchange through their meeting, as JSON.

use std::time::Duration;

use anyhow::{Context, Result};
use braid::launch::Meeting;
use serde::{Serialize, de::DeserializeOwned};

use super::greeting::RELEASE;

/// Each rank's value in order, at rank 0. The others get none.
pub fn gather<T: Serialize + DeserializeOwned>(
    meeting: &mut Meeting,
    own: &T,
    timeout: Duration,
) -> Result<Vec<T>> {
    let all = meeting.gather(&serde_json::to_vec(own)?, timeout)?;
    (0..)
        .zip(all)
        .map(|(rank, bytes)| parse(rank, &bytes))
        .collect()
}

/// Given a part for every rank at rank 0, and none elsewhere, returns this rank's.
pub fn scatter<T: Serialize + DeserializeOwned>(
    meeting: &mut Meeting,
    parts: &[T],
    timeout: Duration,
) -> Result<T> {
    let parts = parts.iter().map(serde_json::to_vec);
    let parts = parts.collect::<Result<Vec<_>, _>>()?;
    parse(0, &meeting.scatter(&parts, timeout)?)
}

fn parse<T: DeserializeOwned>(rank: usize, bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes).with_context(|| {
        format!("rank {rank} is running another command, or another release than braid {RELEASE}")
    })
}
