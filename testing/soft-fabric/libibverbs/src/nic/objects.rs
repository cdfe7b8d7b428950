//! What the NIC keeps of each verbs object.

use braid_soft_fabric::shared::QpSlot;
use braid_verbs::sys::*;
use std::collections::VecDeque;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::FromRawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::dma_buf::DmaBuf;
use super::ring::Ring;
use super::send::Sender;
use super::site::Result;

/// Its descriptor is readable exactly while it holds something.
pub struct EventQueue<T> {
    pub descriptor: File,
    pub events: VecDeque<T>,
}

impl<T> EventQueue<T> {
    pub fn new() -> Result<Self> {
        // SAFETY: takes only integers.
        let descriptor = unsafe { libc::eventfd(0, libc::EFD_CLOEXEC) };
        if descriptor < 0 {
            return Err(libc::EMFILE);
        }
        // SAFETY: the descriptor is new and ours.
        let descriptor = unsafe { File::from_raw_fd(descriptor) };
        Ok(Self {
            descriptor,
            events: VecDeque::new(),
        })
    }

    pub fn push(&mut self, event: T) {
        self.events.push_back(event);
        let _ = self.descriptor.write(&1u64.to_ne_bytes());
    }

    pub fn pop(&mut self) -> Option<T> {
        let event = self.events.pop_front()?;
        self.settle();
        Some(event)
    }

    pub fn discard(&mut self, unwanted: impl Fn(&T) -> bool) {
        if !self.events.is_empty() {
            self.events.retain(|event| !unwanted(event));
            self.settle();
        }
    }

    pub fn settle(&mut self) {
        if self.events.is_empty() {
            let _ = self.descriptor.read(&mut [0; 8]);
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum About {
    Port,
    Qp(u32),
    Cq(u32),
}

pub struct Context {
    pub device: usize,
    pub events: EventQueue<(u32, About)>,
    pub users: u32,
}

pub struct Channel {
    pub context: u32,
    /// Handles of completion queues.
    pub events: EventQueue<u32>,
    pub users: u32,
}

pub struct Pd {
    pub context: u32,
    pub users: u32,
}

pub struct Mr {
    pub pd: u32,
    pub locked_bytes: u64,
    pub _dma_buf: Option<DmaBuf>,
}

/// The queue slots that come free when a completion is polled.
#[derive(Clone, Copy)]
pub enum Frees {
    Sends { qp: u32, end: u64 },
    Receive { queue: u32 },
}

pub struct Cq {
    pub context: u32,
    pub object: usize,
    pub users: u32,
    pub unacknowledged: u32,
    pub channel: Option<u32>,
    pub capacity: usize,
    pub entries: VecDeque<(ibv_wc, Frees)>,
    pub overrun: bool,
    /// Whether a poll has anything to report, readable without the lock.
    pub ready: Arc<AtomicBool>,
}

pub struct ReceiveQueue {
    pub start: u32,
    pub ring: Ring,
    /// Posted, and not yet polled as a completion.
    pub outstanding: u32,
    /// Queue pairs, if it is shared.
    pub users: u32,
    pub words: usize,
    pub capacity: u32,
    pub max_sge: u32,
}

pub struct Qp {
    pub slot: &'static QpSlot,
    pub object: usize,
    pub context: u32,
    pub send_cq: u32,
    pub receive_cq: u32,
    pub receive_queue: u32,
    pub has_srq: bool,
    pub signal_all: bool,
    pub attributes: ibv_qp_attr,
    pub sender: Sender,
    pub unacknowledged: u32,
    pub flush_at: u64,
    /// Its time in the agenda.
    pub scheduled: u64,
    pub owes_last_request_event: bool,
}
