//! The host's data-path calls on a half, each within one turn.
//!
//! A `usual` call serves a healthy connection's commonest case in line, and is small enough to keep
//! its values in registers. It leaves everything else to the call that can deal with anything.

use arrayvec::ArrayVec;

use super::connection::{Connection, Kind, Transfer, wrong_half};
use super::turns::{Shared, SharedHalf, State};
use crate::connection::{Half, Receiver, Request, Sender};
use crate::error::{Result, error};
use crate::limits::MAX_GROUP;
use crate::transport::verbs::ReceiveQueues;
use crate::transport::{Glance, ReceiveLanes, SendLanes, surely};

/// The two steps of `send`, `receive` and `test`, for the plugin to take apart from each other.
#[doc(hidden)]
impl Connection {
    /// For an empty place in the plugin's table. An `Option` would cost each call one more branch.
    pub const ABSENT: Self = Self(Kind::Absent);

    #[inline(always)]
    pub fn is_absent(&self) -> bool {
        matches!(self.0, Kind::Absent)
    }

    #[inline(always)]
    pub fn send_usual(&self, message: Transfer) -> Glance<Request> {
        let Kind::VerbsSend(half) = &self.0 else {
            return Glance::Unsure;
        };
        let state = &mut *surely!(half.try_turn());
        let buffer = state
            .regions
            .find(message.region, message.address, message.length);
        state.half.send_usual(surely!(buffer), message.tag)
    }

    #[inline]
    pub fn send_any(&self, message: Transfer) -> Result<Option<Request>> {
        match &self.0 {
            Kind::VerbsSend(half) => half.send(message),
            Kind::TcpSend(half) => half.send(message),
            _ => Err(wrong_half("a receive half cannot send")),
        }
    }

    #[inline(always)]
    pub fn receive_usual(&self, buffer: Transfer) -> Option<Request> {
        let Kind::VerbsReceive(half) = &self.0 else {
            return None;
        };
        let (state, tag) = (&mut *half.try_turn()?, buffer.tag);
        let buffer = state
            .regions
            .find(buffer.region, buffer.address, buffer.length)?;
        state.half.receive_usual(buffer, tag)
    }

    #[inline]
    pub fn receive_any(&self, buffers: &[Transfer]) -> Result<Option<Request>> {
        match &self.0 {
            Kind::VerbsReceive(half) => half.receive(buffers),
            Kind::TcpReceive(half) => half.receive(buffers),
            _ => Err(wrong_half("a send half cannot receive")),
        }
    }

    #[inline(always)]
    pub fn test_usual(&self, request: Request, moved: impl FnMut(usize, u32)) -> Glance<()> {
        match &self.0 {
            Kind::VerbsSend(half) => surely!(half.try_turn()).half.glance(request, moved),
            Kind::VerbsReceive(half) => surely!(half.try_turn()).half.glance(request, moved),
            _ => Glance::Unsure,
        }
    }

    #[inline]
    pub fn test_any(&self, request: Request, moved: impl FnMut(usize, u32)) -> Result<bool> {
        match &self.0 {
            Kind::VerbsSend(half) => half.test(request, moved),
            Kind::VerbsReceive(half) => match request.flush() {
                Some(number) => half.test_flush(number),
                None => half.test(request, moved),
            },
            Kind::TcpSend(half) => half.test(request, moved),
            Kind::TcpReceive(half) => half.test(request, moved),
            Kind::Absent => unreachable!("an absent connection takes only usual calls"),
        }
    }
}

impl<H: SharedHalf> Shared<H> {
    // These take results apart and make new ones, which keeps the good case in registers.
    #[inline(always)]
    fn started(
        &self,
        state: &mut State<H>,
        outcome: Result<Option<Request>>,
    ) -> Result<Option<Request>> {
        let request = outcome.map_err(|error| self.after_failed_call(state, error))?;
        match request {
            Some(_) => self.after_fruitful_call(state),
            None => self.after_fruitless_call(state),
        }
        Ok(request)
    }

    #[inline(always)]
    fn test(&self, request: Request, moved: impl FnMut(usize, u32)) -> Result<bool> {
        let Some(state) = &mut self.try_turn() else {
            return Ok(false);
        };
        let finished = state
            .half
            .test(request, moved)
            .map_err(|error| self.after_failed_call(state, error))?;
        if finished {
            self.after_fruitful_call(state);
        } else {
            self.after_fruitless_call(state);
        }
        Ok(finished)
    }
}

impl<L: SendLanes> Shared<Sender<L>>
where
    Sender<L>: SharedHalf,
{
    #[inline(always)]
    fn send(&self, message: Transfer) -> Result<Option<Request>> {
        let Some(mut state) = self.try_turn() else {
            return Ok(None);
        };
        let buffer = state
            .regions
            .check(message.region, message.address, message.length)?;
        let outcome = state.half.send(buffer, message.tag);
        self.started(&mut state, outcome)
    }
}

/// A receive waits for the turn, because hosts written for RCCL never try one again.
impl<L: ReceiveLanes> Shared<Receiver<L>>
where
    Receiver<L>: SharedHalf,
{
    #[inline(always)]
    fn receive(&self, transfers: &[Transfer]) -> Result<Option<Request>> {
        if !(1..=MAX_GROUP).contains(&transfers.len()) {
            return Err(error!(
                InvalidArgument,
                "a receive has 1 to {MAX_GROUP} buffers, not {}",
                transfers.len()
            ));
        }
        let mut state = self.turn();
        let mut buffers = ArrayVec::<_, MAX_GROUP>::new();
        for transfer in transfers {
            buffers.push((
                state
                    .regions
                    .check(transfer.region, transfer.address, transfer.length)?,
                transfer.tag,
            ));
        }
        let outcome = state.half.receive(&buffers);
        self.started(&mut state, outcome)
    }
}

impl Shared<Receiver<ReceiveQueues>> {
    pub fn flush(&self, buffers: &[Transfer]) -> Result<Option<Request>> {
        let state = &mut *self.turn();
        let mut last_on_gpu = None;
        for buffer in buffers {
            // Only its first byte is read. NCCL 2.20 to 2.23 pair the size of a registered buffer's
            // last part with the address of its next, which may be shorter.
            let buffer =
                state
                    .regions
                    .check(buffer.region, buffer.address, buffer.length.min(1))?;
            last_on_gpu = buffer.span.is_on_gpu().then_some(buffer).or(last_on_gpu);
        }
        let flush = state.flusher.as_mut().zip(last_on_gpu);
        let number = flush
            .map(|(flusher, buffer)| flusher.start(buffer))
            .transpose()?;
        Ok(number.map(Request::of_flush))
    }

    #[inline(never)]
    fn test_flush(&self, number: u16) -> Result<bool> {
        let Some(mut state) = self.try_turn() else {
            return Ok(false);
        };
        let flusher = state.flusher.as_mut();
        flusher
            .ok_or_else(|| error!(InvalidArgument, "the request is unknown"))?
            .test(number)
    }
}
