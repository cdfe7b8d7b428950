//! How one process of a job is named to another.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize};

use crate::text::printable;

const LONGEST_NAME: usize = 64;

/// A process.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Who {
    /// As its launcher numbers it.
    pub rank: Option<u32>,
    #[serde(deserialize_with = "name")]
    pub host: String,
    pub pid: u32,
}

impl fmt::Display for Who {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.rank, self.pid) {
            (Some(rank), _) => write!(f, "rank {rank} on {}", self.host),
            (None, 0) => write!(f, "a rank on {}", self.host),
            (None, pid) => write!(f, "process {pid} on {}", self.host),
        }
    }
}

pub fn shortened(name: &str) -> String {
    let name = printable(name);
    name[..name.floor_char_boundary(LONGEST_NAME)].into()
}

/// A peer has written it.
pub fn name<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    String::deserialize(from).map(|text| shortened(&text))
}
