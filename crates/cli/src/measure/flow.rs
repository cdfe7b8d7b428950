//! A run of equal messages on one half of a connection, driven as NCCL's proxy drives it: a
//! window of slots, of which only the oldest is tested.
//!
//! The sender alone decides when a run ends. By then the receiver has a window of receives
//! posted, which cannot be cancelled, so the end is marked by a window of short messages.

use std::collections::VecDeque;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use braid_host::{Comm, Pattern, RecvComm, Region, Request, SendComm};

use super::memory::{GpuMemory, Store};
use super::{Completion, Registering, SLOT_ALIGN, Style};

const TAG: i32 = 0;

fn page_size() -> usize {
    // SAFETY: it takes no pointer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The buffers that a window of messages cycles over.
pub(super) struct Slots {
    /// `None` if each is registered for each use.
    region: Option<Region>,
    store: Store,
    size: usize,
    stride: usize,
    len: usize,
    window: usize,
}

impl Slots {
    pub fn new(
        comm: &Comm,
        memory: Option<&GpuMemory>,
        size: usize,
        window: usize,
        style: &Style,
    ) -> Result<Self> {
        let beforehand = style.registering == Registering::Before;
        // Buffers that are registered one by one share no page.
        let stride = size.next_multiple_of(if beforehand { SLOT_ALIGN } else { page_size() });
        let len = stride * style.buffers.unwrap_or(window);
        let store = Store::new(memory, len)?;
        Ok(Self {
            region: beforehand
                .then(|| store.register(comm, 0..len))
                .transpose()?,
            store,
            size,
            stride,
            len,
            window,
        })
    }

    fn region(&self) -> &Region {
        let region = self.region.as_ref();
        region.expect("only a sender registers for each use")
    }

    pub fn release(self) -> Result<()> {
        Ok(self.region.map_or(Ok(()), Region::deregister)?)
    }
}

/// What the two directions have in common.
struct Window<'a> {
    slots: &'a Slots,
    /// Each request, with the offset of its slot.
    pending: VecDeque<(Request, usize)>,
    next_offset: usize,
    posted: u64,
    /// The number of messages with payload, once the end is known.
    end: Option<u64>,
    /// The first message's pattern seed, if bytes are checked.
    seed: Option<u64>,
}

impl<'a> Window<'a> {
    fn new(slots: &'a Slots, seed: Option<u64>) -> Self {
        Self {
            slots,
            pending: VecDeque::with_capacity(slots.window),
            next_offset: 0,
            posted: 0,
            end: None,
            seed,
        }
    }

    fn all_posted(&self) -> bool {
        self.end.map(|end| end + self.slots.window as u64) == Some(self.posted)
    }

    fn has_room(&self) -> bool {
        self.pending.len() < self.slots.window && !self.all_posted()
    }

    fn is_finished(&self) -> bool {
        self.all_posted() && self.pending.is_empty()
    }

    fn next_slot(&self, len: usize) -> Range<usize> {
        self.next_offset..self.next_offset + len
    }

    /// Whether the plugin took the request.
    fn push(&mut self, request: Option<Request>) -> bool {
        let Some(request) = request else {
            return false;
        };
        self.pending.push_back((request, self.next_offset));
        self.posted += 1;
        self.next_offset += self.slots.stride;
        if self.next_offset == self.slots.len {
            self.next_offset = 0;
        }
        true
    }

    /// The size and slot offset of the oldest request, if it has finished.
    fn pop(&mut self, comm: &Comm) -> Result<Option<(i32, usize)>> {
        let Some((request, offset)) = self.pending.front_mut() else {
            return Ok(None);
        };
        if !comm.test(request)? {
            return Ok(None);
        }
        let finished = (request.sizes()[0], *offset);
        self.pending.pop_front();
        Ok(Some(finished))
    }
}

pub(super) struct Outflow<'a> {
    comm: &'a SendComm,
    window: Window<'a>,
    /// The next slot is ready, so a refused send need not prepare it again.
    filled: bool,
    /// Registrations for a single use, oldest first.
    loans: VecDeque<Region>,
    in_bulk: bool,
    /// A whole window must finish before more is posted.
    draining: bool,
    mark_size: usize,
}

impl<'a> Outflow<'a> {
    pub fn new(comm: &'a SendComm, slots: &'a Slots, seed: Option<u64>) -> Self {
        Self {
            comm,
            window: Window::new(slots, seed),
            filled: false,
            loans: VecDeque::new(),
            in_bulk: false,
            draining: false,
            mark_size: 0,
        }
    }

    pub fn completing(self, completion: Completion) -> Self {
        Self {
            in_bulk: completion == Completion::Bulk,
            ..self
        }
    }

    /// Marks the end with messages one byte short instead of empty ones, for a run whose time does not
    /// count. A policy that learns from what it carries then meets only the size being measured.
    pub fn with_long_marks(self) -> Self {
        Self {
            mark_size: self.window.slots.size - 1,
            ..self
        }
    }

    /// Messages with payload that have been posted.
    pub fn messages(&self) -> u64 {
        self.window.end.unwrap_or(self.window.posted)
    }

    /// From now on, only the end marks are posted.
    pub fn end(&mut self) {
        self.window.end = Some(self.messages());
    }

    pub fn has_ended(&self) -> bool {
        self.window.end.is_some()
    }

    pub fn is_finished(&self) -> bool {
        self.window.is_finished()
    }

    /// Whether a message was posted.
    pub fn post(&mut self) -> Result<bool> {
        let window = &mut self.window;
        if self.draining || !window.has_room() {
            return Ok(false);
        }
        let slots @ Slots { store, size, .. } = window.slots;
        let slot = window.next_slot(if window.end.is_some() {
            self.mark_size
        } else {
            *size
        });
        if !self.filled {
            let pattern = window.seed.map(|seed| Pattern(seed + window.posted));
            store.prepare(slot.start, slot.len(), pattern)?;
            if slots.region.is_none() {
                let whole = window.next_slot(*size);
                self.loans.push_back(store.register(self.comm, whole)?);
            }
        }
        let region = self.loans.back().unwrap_or_else(|| slots.region());
        let posted = window.push(self.comm.isend(region.span(slot), TAG)?);
        self.filled = !posted;
        self.draining = self.in_bulk && !window.has_room();
        Ok(posted)
    }

    /// Whether the oldest send has finished.
    pub fn test(&mut self) -> Result<bool> {
        if self.window.pop(self.comm)?.is_none() {
            return Ok(false);
        }
        self.draining &= !self.window.pending.is_empty();
        if let Some(loan) = self.loans.pop_front() {
            loan.deregister()?;
        }
        Ok(true)
    }
}

pub(super) struct Inflow<'a> {
    comm: &'a RecvComm,
    window: Window<'a>,
    messages: u64,
    mark_size: usize,
}

impl<'a> Inflow<'a> {
    pub fn new(comm: &'a RecvComm, slots: &'a Slots, seed: Option<u64>) -> Self {
        Self {
            comm,
            window: Window::new(slots, seed),
            messages: 0,
            mark_size: 0,
        }
    }

    /// Pairs with [`Outflow::with_long_marks`].
    pub fn with_long_marks(self) -> Self {
        Self {
            mark_size: self.window.slots.size - 1,
            ..self
        }
    }

    /// Messages with payload that have arrived.
    pub fn messages(&self) -> u64 {
        self.messages
    }

    /// Whether the first end mark has arrived.
    pub fn has_ended(&self) -> bool {
        self.window.end.is_some()
    }

    pub fn is_finished(&self) -> bool {
        self.window.is_finished()
    }

    /// Whether a receive was posted.
    pub fn post(&mut self) -> Result<bool> {
        let window = &mut self.window;
        if !window.has_room() {
            return Ok(false);
        }
        let slots = window.slots;
        let span = slots.region().span(window.next_slot(slots.size));
        Ok(window.push(self.comm.irecv(span, TAG)?))
    }

    /// Whether the oldest receive has finished. One with a wrong size or byte is an error.
    pub fn test(&mut self) -> Result<bool> {
        let Some((arrived, offset)) = self.window.pop(self.comm)? else {
            return Ok(false);
        };
        let index = self.messages;
        let slots @ Slots { store, size, .. } = self.window.slots;
        if usize::try_from(arrived) == Ok(self.mark_size) {
            self.window.end = Some(index);
            return Ok(true);
        }
        ensure!(
            !self.has_ended(),
            "message {index} arrived short or out of order"
        );
        ensure!(
            usize::try_from(arrived) == Ok(*size),
            "message {index} arrived with {arrived} bytes instead of {size}"
        );
        if store.needs_flush()
            && let Some(mut flush) = self
                .comm
                .iflush(&[slots.region().span(offset..offset + size)])?
        {
            while !self.comm.test(&mut flush)? {}
        }
        store.deliver(offset, *size)?;
        if let Some(seed) = self.window.seed
            && let Some(damage) = store.find_damage(offset, *size, Pattern(seed + index))?
        {
            return Err(damage).context(format!("message {index} arrived damaged"));
        }
        self.messages += 1;
        Ok(true)
    }
}
