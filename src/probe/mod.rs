//! What `braid doctor` needs of the crate's insides: a survey of this machine, and single flows
//! between two NICs with no policy or failover to hide what happens to them.
//!
//! It serves that command only, and may change in any release.
//!
//! A trial takes three steps: [`Machine::offer`] at the sender, [`Machine::answer`] at the
//! receiver, and [`Sender::measure`] while the [`Receiver`] is kept.

#![doc(hidden)]

mod counters;
mod flow;
mod netdev;
mod sink;
mod survey;
mod tcp;
mod trial;
mod verbs;

pub use crate::device::{Feature, Loss};
pub use counters::Counters;
pub use flow::{Fate, Flow, Pace, Speed, Step};
pub use survey::{Gid, LaneLimits, LinkState, Medium, Nic, Numbered, Setting, Standby, Survey};
pub use trial::{Greeting, Machine, Receiver, Sender};
