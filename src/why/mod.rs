//! Finds the rank or link that is holding up a job.
//!
//! A question spreads from process to process, along the longest waits first. Each one watches its own
//! halves for a moment ([`watch`]), adds the answers of those that it asked ([`inquiry`]), and passes the
//! most telling [`clues`] back. The asker reaches a [`verdict`].
//!
//! It serves `braid why`, and may change in any release.

#![doc(hidden)]

mod clues;
mod door;
mod inquiry;
mod record;
#[cfg(test)]
mod tests;
mod verdict;
mod watch;

pub(crate) use clues::Absence;
pub(crate) use door::{Caller, Door, MAX_MESSAGE, ask_mates};
pub use door::{Local, ask, find};
pub(crate) use inquiry::{Inquiry, Message, Question, Reply, WINDOW, choose};
pub use record::judge_record;
pub use verdict::{Cause, Finding, Verdict};
pub(crate) use watch::{Link, Watch};

pub use crate::telemetry::who::Who;
