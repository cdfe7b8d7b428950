//! Ranks as child processes, for the command and for the test harnesses.
//!
//! A plugin reads its settings once and may hang or crash in any call, so whoever directs ranks
//! keeps each in a process of its own. The two talk over a [`Channel`], which is the child's
//! standard input. A [`Child`] is asked and answers in turn; [`Children`] report when they like.

mod channel;
mod child;
mod children;

pub use channel::Channel;
pub use child::Child;
pub use children::{Children, Event};
pub use nix::sys::signal::Signal;
