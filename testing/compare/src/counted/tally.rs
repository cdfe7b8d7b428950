//! What the counted process reports.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What the counted process did in its first section.
#[derive(Default, Serialize, Deserialize)]
pub struct Tally {
    pub operations: u64,
    /// Unsuccessful tests of a send, and of a receive.
    pub unsuccessful: [u64; 2],
    pub doorbells: u64,
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (operations, [sends, receives]) = (self.operations, self.unsuccessful);
        write!(
            f,
            "{operations} operations, with {sends} unsuccessful tests of a send and {receives} of a receive"
        )
    }
}
