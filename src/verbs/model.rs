//! A NIC without hardware, under the real lanes. The simulator and the fuzzer each carry its writes
//! in their own way.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;

use braid_verbs::sys::*;

use super::control::ControlMemory;
use super::lane::{Lane, Role, Terms};
use super::lanes::QueuePairs;
use super::nic::{Nic, QueuePair, Shape};
use crate::memory::Span;
use crate::proto::{LaneId, Members};

/// With this key, an address is an offset in control memory.
pub const CONTROL_KEY: u32 = u32::MAX;

/// A work request. Each place is an address with its key.
#[derive(Clone, Copy)]
pub struct Work {
    /// Its id, if it is signalled.
    pub signal: Option<u64>,
    pub source: (u64, u32),
    pub target: (u64, u32),
    pub length: u32,
    pub immediate: Option<u32>,
}

/// One half's.
pub struct ModelNic {
    pub(super) shape: Shape,
    pub(super) control: ControlMemory,
    completions: RefCell<Vec<ibv_wc>>,
    pub port_changes: Cell<u64>,
    pub unfit: Cell<Members>,
}

/// What a NIC keeps of a queue pair.
pub struct Context {
    pub nic: Rc<ModelNic>,
    receives: Cell<usize>,
    receive_id: Cell<Option<u64>>,
    last_id: Cell<Option<u64>>,
    has_failed: Cell<bool>,
}

pub struct ModelQueuePair {
    context: Rc<Context>,
    transmit: Box<dyn FnMut(Work)>,
}

impl ModelNic {
    pub fn new(shape: Shape) -> Rc<Self> {
        Rc::new(Self {
            shape,
            control: ControlMemory::new(shape.lanes, shape.depth).unwrap(),
            completions: RefCell::default(),
            port_changes: Cell::new(0),
            unfit: Cell::new(0),
        })
    }

    pub fn lanes(self: &Rc<Self>) -> ModelLanes {
        QueuePairs::new(Polled(self.clone(), Vec::new()))
    }

    /// `None` if it would reach beyond control memory.
    pub fn control_span(&self, offset: u64, length: u32) -> Option<Span> {
        // SAFETY: its users copy at once, on the one thread that runs the lanes.
        unsafe { self.control.span() }.part(offset.try_into().ok()?, length)
    }
}

impl Context {
    pub fn new(nic: &Rc<ModelNic>) -> Rc<Self> {
        Rc::new(Self {
            nic: nic.clone(),
            receives: Cell::new(0),
            receive_id: Cell::new(None),
            last_id: Cell::new(None),
            has_failed: Cell::new(false),
        })
    }

    /// `transmit` is dropped when the lane stops.
    pub fn lane(
        self: &Rc<Self>,
        id: LaneId,
        role: Role,
        apart_above: u32,
        transmit: impl FnMut(Work) + 'static,
    ) -> Box<Lane<ModelQueuePair>> {
        let terms = Terms {
            depth: self.nic.shape.depth as u32,
            member: 0,
            peer_member: 0,
            inline_limit: 0,
            apart_above,
            control: (0, CONTROL_KEY),
            peer_control: (0, CONTROL_KEY),
        };
        let queue_pair = ModelQueuePair {
            context: self.clone(),
            transmit: Box::new(transmit),
        };
        Box::new(Lane::new(queue_pair, id, role, terms).unwrap())
    }

    fn complete(&self, wr_id: u64, change: impl FnOnce(&mut ibv_wc)) {
        let mut completion = ibv_wc {
            wr_id,
            ..Default::default()
        };
        change(&mut completion);
        self.nic.completions.borrow_mut().push(completion);
    }

    pub fn on_acknowledged(&self, id: u64) {
        self.complete(id, |_| {});
    }

    /// Returns whether there was a receive for it.
    pub fn on_immediate(&self, immediate: u32, length: u32) -> bool {
        let (Some(id), Some(left)) = (self.receive_id.get(), self.receives.get().checked_sub(1))
        else {
            return false;
        };
        self.receives.set(left);
        self.complete(id, |completion| {
            completion.opcode = IBV_WC_RECV_RDMA_WITH_IMM;
            (completion.imm_data, completion.byte_len) = (immediate.to_be(), length);
        });
        true
    }

    /// It goes to the error state.
    pub fn fail(&self) {
        self.has_failed.set(true);
        if let Some(id) = self.last_id.get() {
            self.complete(id, |completion| completion.status = IBV_WC_RETRY_EXC_ERR);
        }
    }

    fn on_posted(&self, id: u64) {
        self.last_id.set(Some(id));
        if self.has_failed.get() {
            self.fail();
        }
    }
}

/// A half's use of its NIC.
pub struct Polled(Rc<ModelNic>, Vec<ibv_wc>);

pub type ModelLanes = QueuePairs<Polled>;

impl Nic for Polled {
    type QueuePair = ModelQueuePair;

    fn shape(&self) -> Shape {
        self.0.shape
    }

    fn control(&self) -> &ControlMemory {
        &self.0.control
    }

    fn poll(&mut self) -> io::Result<&[ibv_wc]> {
        self.1.clear();
        self.1.append(&mut self.0.completions.borrow_mut());
        Ok(&self.1)
    }

    fn port_changes(&self) -> u64 {
        self.0.port_changes.get()
    }

    fn unfit_members(&self) -> Members {
        self.0.unfit.get()
    }
}

impl QueuePair for ModelQueuePair {
    unsafe fn post_send(&mut self, mut chain: *mut ibv_send_wr) -> io::Result<()> {
        // SAFETY: the caller's promise. A lane gives each request one entry.
        while let Some((work, entry)) = unsafe { chain.as_ref().map(|work| (work, *work.sg_list)) }
        {
            self.context.on_posted(work.wr_id);
            (self.transmit)(Work {
                signal: (work.send_flags & IBV_SEND_SIGNALED != 0).then_some(work.wr_id),
                source: (entry.addr, entry.lkey),
                target: (work.remote_addr, work.rkey),
                length: entry.length,
                immediate: (work.opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
                    .then_some(u32::from_be(work.imm_data)),
            });
            chain = work.next;
        }
        Ok(())
    }

    fn post_receives(&mut self, id: u64, count: usize) -> io::Result<()> {
        let context = &self.context;
        context.receive_id.set(Some(id));
        context.receives.update(|receives| receives + count);
        assert!(context.receives.get() <= context.nic.shape.depth);
        context.on_posted(id);
        Ok(())
    }
}
