//! Whether a collective has ended.

use crate::error::{Result, error};

/// How far a collective got in the time that it was given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "a collective that timed out has to be called again"]
pub enum Progress {
    /// It has ended on this rank.
    Done,
    /// It goes on when the same call is made again.
    TimedOut,
}

impl Progress {
    /// Whether this is [`Progress::Done`].
    pub fn is_done(self) -> bool {
        self == Self::Done
    }

    /// For a caller that would not try again: makes a timeout an error.
    pub fn or_fail(self) -> Result<()> {
        match self {
            Self::Done => Ok(()),
            Self::TimedOut => Err(error!(Remote, "a collective timed out")),
        }
    }
}
