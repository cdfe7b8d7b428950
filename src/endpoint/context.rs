//! A context, and the calls that begin operations.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use zerocopy::IntoBytes;

use super::engine::Order;
use super::progress::Running;
use super::shared::ContextState;
use super::wire::{Header, flag, kind};
use super::{
    Atomic, Envelope, Filter, Kind, MAX_ATOMIC_BYTES, MAX_INJECT, MAX_PARTS, Operation,
    PeerContext, Place, Region, Slice, Value,
};
use crate::error::{Result, error};
use crate::runtime::Status;

/// Transmits and receives for one thread, with connections, completions and counters of its own.
///
/// A call that begins an operation does not wait for the peer, which is connected on first use. If
/// it returns an error, nothing was begun. Messages to one peer context are matched in the order of
/// the calls, and atomics are carried out in it; nothing else is ordered.
///
/// Dropping it cancels its receives and detaches its other operations.
pub struct Context {
    pub(super) running: Arc<Running>,
    index: usize,
}

impl Context {
    pub(super) fn new(running: Arc<Running>, index: usize) -> Self {
        Self { running, index }
    }

    pub(super) fn state(&self) -> &ContextState {
        &self.running.shared.contexts[self.index]
    }

    pub(crate) fn is_inherited(&self) -> bool {
        self.running.shared.is_inherited()
    }

    pub(crate) fn check_process(&self) -> Result<()> {
        self.running.shared.check_process()
    }

    /// Sends the slices as one message. Above [`MAX_INJECT`] bytes it waits for its receive, and
    /// is not copied.
    pub fn send(
        &mut self,
        to: PeerContext,
        envelope: Envelope,
        from: &[Slice],
    ) -> Result<Operation> {
        let (length, on_gpu) = self.measure(from)?;
        let frame = if length > MAX_INJECT || on_gpu {
            kind::OFFER
        } else {
            kind::MESSAGE
        };
        let header = Header::new(frame, 0).enclosing(envelope);
        self.transmit(to, Order::new(Kind::Send, header, length, from))
    }

    /// Sends a copy of up to [`MAX_INJECT`] bytes. It is counted, and leaves a completion only if
    /// it fails.
    pub fn inject(&mut self, to: PeerContext, envelope: Envelope, bytes: &[u8]) -> Result<()> {
        let header = Header::new(kind::MESSAGE, 0).enclosing(envelope);
        let order = Order::new(Kind::Send, header, injected_length(bytes)?, &[]);
        self.transmit(to, order.carrying([bytes, &[]]).injected())
            .map(drop)
    }

    /// Receives one message, which fills the slices in turn. A longer one fills them and fails.
    pub fn receive(&mut self, filter: Filter, into: &[Slice]) -> Result<Operation> {
        self.measure(into)?;
        self.enter_with_room()?.receive(filter, into)
    }

    /// Writes the slices, one after another, into a peer's region. It finishes when they have
    /// arrived; [`Self::wait_reusable`] tells sooner that they may be changed. With `data`, the
    /// peer's context then gets a completion of [`Kind::PutArrived`].
    pub fn put(
        &mut self,
        to: PeerContext,
        place: Place,
        from: &[Slice],
        data: Option<u64>,
    ) -> Result<Operation> {
        let order = self.put_order(place, from, data)?;
        self.transmit(to, order)
    }

    /// Puts a copy of up to [`MAX_INJECT`] bytes. It is counted when they have arrived, and leaves
    /// a completion only if it fails.
    pub fn inject_put(
        &mut self,
        to: PeerContext,
        place: Place,
        bytes: &[u8],
        data: Option<u64>,
    ) -> Result<()> {
        let length = injected_length(bytes)?;
        if place.key.on_gpu {
            // Only a NIC can write there, and only from registered memory.
            let copy = Region::holding(bytes)?;
            let from = [copy.all()];
            let order = self.put_order(place, &from, data)?;
            return self.transmit(to, order.injected()).map(drop);
        }
        let header = aimed(kind::PUT, place, length).enclosing(Envelope { tag: None, data });
        let order = Order::new(Kind::Put, header, length, &[]);
        self.transmit(to, order.carrying([bytes, &[]]).injected())
            .map(drop)
    }

    /// Fills the slices, one after another, from a peer's region.
    pub fn get(&mut self, from: PeerContext, place: Place, into: &[Slice]) -> Result<Operation> {
        let (length, is_bulk) = self.measure_at(place, into)?;
        let frame = if is_bulk { kind::GET_PULL } else { kind::GET };
        let order = Order::new(Kind::Get, aimed(frame, place, length), length, into);
        self.transmit(from, order)
    }

    /// Applies each operand to one of a run of aligned values in a peer's region, up to
    /// [`MAX_ATOMIC_BYTES`] in all. Each value changes atomically, and at most once.
    pub fn atomic<T: Value>(
        &mut self,
        to: PeerContext,
        place: Place,
        atomic: Atomic,
        operands: &[T],
    ) -> Result<Operation> {
        self.transmit(to, plain_atomic(place, atomic, operands)?)
    }

    /// As [`Self::atomic`], but it is only counted, and leaves a completion only if it fails.
    pub fn inject_atomic<T: Value>(
        &mut self,
        to: PeerContext,
        place: Place,
        atomic: Atomic,
        operands: &[T],
    ) -> Result<()> {
        self.transmit(to, plain_atomic(place, atomic, operands)?.injected())
            .map(drop)
    }

    /// As [`Self::atomic`], and stores the values from before it in `old`, which is host memory of
    /// the operands' size.
    pub fn fetch_atomic<T: Value>(
        &mut self,
        to: PeerContext,
        place: Place,
        atomic: Atomic,
        operands: &[T],
        old: Slice,
    ) -> Result<Operation> {
        self.transmit(to, atomic_order(place, atomic, operands, None, &[old])?)
    }

    /// Replaces each value that has the `expected` bits by the `new` one, and stores the values
    /// from before as [`Self::fetch_atomic`] does.
    pub fn compare_swap<T: Value>(
        &mut self,
        to: PeerContext,
        place: Place,
        expected: &[T],
        new: &[T],
        old: Slice,
    ) -> Result<Operation> {
        let old = [old];
        let order = atomic_order(place, Atomic::CompareSwap, new, Some(expected), &old)?;
        self.transmit(to, order)
    }

    /// How each of the connections with a peer's context is faring: at most two each way.
    pub fn status(&mut self, peer: PeerContext) -> Vec<Status> {
        let engine = self.enter();
        let connections = engine.connections(peer);
        connections.map(|connection| connection.status()).collect()
    }

    /// A drill: fails this lane, as its NIC might, in each connection with a peer's context that
    /// has it working. It is an error if none does.
    pub fn kill_lane(&mut self, peer: PeerContext, lane: usize) -> Result<()> {
        self.check_process()?;
        let engine = self.enter();
        let connections = engine.connections(peer);
        connections
            .map(|connection| connection.kill_lane(lane))
            .reduce(Result::or)
            .unwrap_or_else(|| Err(error!(InvalidUsage, "there is no connection with {peer}")))
    }

    /// Drops the small early messages whose tags nobody will ask for, and refunds their room.
    pub(crate) fn discard_early(&mut self, is_unwanted: impl Fn(u64) -> bool) {
        self.enter().discard_early(is_unwanted);
    }

    fn transmit(&mut self, to: PeerContext, order: Order) -> Result<Operation> {
        self.enter_with_room()?.transmit(to, order)
    }

    fn put_order<'a>(
        &self,
        place: Place,
        from: &'a [Slice],
        data: Option<u64>,
    ) -> Result<Order<'a>> {
        let (length, is_bulk) = self.measure_at(place, from)?;
        let frame = if is_bulk { kind::PUT_OFFER } else { kind::PUT };
        let header = aimed(frame, place, length).enclosing(Envelope { tag: None, data });
        Ok(Order::new(Kind::Put, header, length, from))
    }

    /// Checks a list, and returns its bytes and whether any is on a GPU.
    fn measure(&self, slices: &[Slice]) -> Result<(usize, bool)> {
        if slices.len() > MAX_PARTS {
            return Err(error!(
                InvalidArgument,
                "a list has at most {MAX_PARTS} slices, not {}",
                slices.len()
            ));
        }
        let length = slices.iter().map(Slice::length).sum::<Result<_>>()?;
        let on_gpu = slices.iter().any(Slice::is_on_gpu);
        self.running.shared.endpoint.check_gpu(on_gpu)?;
        Ok((length, on_gpu))
    }

    /// Checks a list, and returns its bytes and whether they go by the bulk connection.
    fn measure_at(&self, place: Place, slices: &[Slice]) -> Result<(usize, bool)> {
        let (length, on_gpu) = self.measure(slices)?;
        let is_bulk = length > MAX_INJECT || on_gpu || length > 0 && place.key.on_gpu;
        Ok((length, is_bulk))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.is_inherited() {
            return;
        }
        self.enter().abandon();
        let state = self.state();
        state.unattended.store(true, Ordering::Relaxed);
        state.is_held.store(false, Ordering::Release);
    }
}

impl std::fmt::Debug for Context {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Context").field(&self.index).finish()
    }
}

fn aimed(frame: u8, place: Place, length: usize) -> Header {
    Header {
        label: place.key.secret.into(),
        offset: (place.offset as u64).into(),
        length: (length as u64).into(),
        ..Header::new(frame, 0)
    }
}

fn injected_length(bytes: &[u8]) -> Result<usize> {
    match bytes.len() {
        length @ ..=MAX_INJECT => Ok(length),
        length => Err(error!(
            InvalidArgument,
            "at most {MAX_INJECT} bytes can be injected, not {length}"
        )),
    }
}

fn plain_atomic<T: Value>(place: Place, atomic: Atomic, operands: &[T]) -> Result<Order<'_>> {
    atomic_order(place, atomic, operands, None, &[])
}

/// `old` has one slice if it fetches.
fn atomic_order<'a, T: Value>(
    place: Place,
    atomic: Atomic,
    operands: &'a [T],
    expected: Option<&'a [T]>,
    old: &'a [Slice],
) -> Result<Order<'a>> {
    let (length, name) = (size_of_val(operands), std::any::type_name::<T>());
    let room = old.first().map(Slice::length).transpose()?;
    let flaw = if !atomic.supports::<T>() {
        "the pair is not supported".into()
    } else if atomic == Atomic::Read && old.is_empty() {
        "it needs fetch_atomic".into()
    } else if atomic == Atomic::CompareSwap && expected.is_none() {
        "it needs compare_swap".into()
    } else if !(1..=MAX_ATOMIC_BYTES).contains(&length) {
        format!("the operands have 1 to {MAX_ATOMIC_BYTES} bytes, not {length}")
    } else if let Some(expected) = expected.filter(|list| list.len() != operands.len()) {
        let (expected, new) = (expected.len(), operands.len());
        format!("there are {expected} expected values and {new} new ones")
    } else if let Some(room) = room.filter(|&room| room != length) {
        format!("the old values have {length} bytes, and their slice {room}")
    } else if place.key.on_gpu || old.iter().any(Slice::is_on_gpu) {
        "atomics work only on host memory".into()
    } else {
        let header = Header {
            flags: if old.is_empty() { 0 } else { flag::FETCH },
            code: atomic as u8,
            value: T::CODE,
            ..aimed(kind::ATOMIC, place, length)
        };
        let body = [operands.as_bytes(), expected.unwrap_or(&[]).as_bytes()];
        return Ok(Order::new(Kind::Atomic, header, length, old).carrying(body));
    };
    Err(error!(InvalidArgument, "{atomic:?} on {name}: {flaw}"))
}
