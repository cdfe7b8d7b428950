//! What stands for a side's rounds.

use std::fmt;

/// How a side's rounds become one figure.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Summary {
    Median,
    Mean,
    Largest,
    Smallest,
}

/// Why a trial gave no figure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortfall {
    Never,
    Fatal,
}

impl fmt::Display for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Never => "never",
            Self::Fatal => "fatal",
        })
    }
}

impl std::error::Error for Shortfall {}
