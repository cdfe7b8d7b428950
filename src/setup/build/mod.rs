//! Builds lanes: the first ones and every replacement alike. This is slow, so it happens outside
//! the turn on the connection.

mod tcp;
mod verbs;

pub use tcp::{StreamDialler, StreamTaker, watched_streams};
pub use verbs::{Answerer, Offerer};

use super::link::SetupSocket;
use super::monitor::Ticket;
use super::wire::Frame;
use crate::clock::Nanos;
use crate::connection::Input;
use crate::fork::Socket;
use crate::transport::LaneId;

/// What a builder works with.
pub struct Site<'a, Lane> {
    pub socket: &'a mut SetupSocket,
    pub ticket: &'a Ticket,
    /// For the connection.
    pub inputs: &'a mut Vec<Input<Lane>>,
    pub now: Nanos,
}

pub trait Builder<Lane>: Send {
    /// The send half wants this lane.
    fn begin(&mut self, _id: LaneId, _site: &mut Site<Lane>) {}

    fn on_frame(&mut self, _frame: Frame, _site: &mut Site<Lane>) {}

    /// The peer has opened a stream for this lane.
    fn on_stream(&mut self, _id: LaneId, _stream: Socket, _site: &mut Site<Lane>) {}

    /// Returns when to be called again even if nothing happens.
    fn advance(&mut self, _site: &mut Site<Lane>) -> Option<Nanos> {
        None
    }
}
