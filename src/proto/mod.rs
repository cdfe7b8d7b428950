//! The protocol: the two halves of a connection, as state machines that do no I/O.
//!
//! A half reaches its lanes through the traits in [`transport`]. Whatever else it needs leaves as
//! an [`Output`], and what comes of that returns as an [`Input`]. Timers run in [`Half::tick`].
//!
//! To follow a message, start at [`Sender::send`] and [`Receiver::receive`]. To follow a fence,
//! start at [`lane_table`].

mod alarm;
mod budget;
mod common;
mod crowd;
mod events;
mod flows;
mod half;
mod lane_table;
mod ledger;
mod message;
mod note;
mod posture;
mod receive;
mod requests;
mod retry;
mod send;
mod silence;
mod transport;
mod width;
mod wiring;

pub use alarm::Alarm;
pub use budget::{Budget, EXTRA_LANES, Share};
pub use common::Config;
pub use events::{Ends, Input, Order, Output, SocketState};
pub use flows::Flows;
pub use half::{Half, LaneOf};
pub use ledger::{Ledger, Receive};
pub use message::{
    Announcement, CREDIT_SPAN, Credit, FIRST_CREDIT, Group, MAX_COPIES, Message, Room, Target,
    too_long,
};
#[cfg(any(test, feature = "fuzzing"))]
pub use note::{CreditSet, Parting};
pub use note::{LaneId, NOTE_BYTES, Note};
pub use posture::Posture;
pub use receive::Receiver;
pub use requests::Request;
pub use retry::{RebuildBudget, backoff};
pub use send::Sender;
pub use transport::{LaneFailure, Lanes, Matcher, Occasion, Pulse, ReceiveLanes, SendLanes};
pub use wiring::{Members, Nics, RECEIVER, SENDER, Wiring};
