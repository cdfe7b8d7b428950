//! Builds and stops lanes: the first ones and every replacement alike.

mod factory;
mod tcp;
mod verbs;

pub use factory::{LaneFactory, Replies, Site};
pub use tcp::{StreamDialler, StreamTaker, receive_streams, send_streams};
pub use verbs::{Answerer, Offerer};
