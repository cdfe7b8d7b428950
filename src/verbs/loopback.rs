//! A queue pair that is joined to itself, and reads GPU memory for flushes.

use std::sync::Arc;

use braid_verbs::sys::*;
use braid_verbs::{CompletionQueue, status_text};

use super::end::{End, Service, Wanted};
use super::resources::Resources;
use crate::builders::Destroy;
use crate::error::{Doing, Error, Result, error};
use crate::limits::MAX_REQUESTS;

pub struct Loopback {
    end: End,
    completions: Arc<CompletionQueue>,
    batch: Vec<ibv_wc>,
    depth: u64,
    pub posted: u64,
    pub completed: u64,
}

impl Destroy for Loopback {
    fn destroy(self) -> Result<()> {
        self.end.destroy()
    }
}

impl Loopback {
    pub fn new(resources: &Arc<Resources>, member: usize) -> Result<Self> {
        let port = &resources.members[member].port;
        let limits = [
            port.limits.max_qp_wr,
            port.limits.max_cqe,
            MAX_REQUESTS as i32,
        ];
        let depth = limits.into_iter().min().unwrap_or(1) as u32;
        let completions = CompletionQueue::new(port.domain.context(), depth)
            .doing(format_args!("create a queue for flushes on {port}"))?;
        let wanted = Wanted {
            sends: depth,
            receives: 1,
            access: IBV_ACCESS_REMOTE_READ,
        };
        let service = Service::of_sender(&port.settings, None);
        let mut end = End::new(resources, member, Some(&completions), wanted, service)?;
        let own = end.address;
        end.join(&own)
            .doing(format_args!("connect a queue pair for flushes on {port}"))?;
        Ok(Self {
            end,
            completions,
            batch: Vec::with_capacity(4),
            depth: depth.into(),
            posted: 0,
            completed: 0,
        })
    }

    fn failure(&self, why: impl std::fmt::Display) -> Error {
        error!(
            System,
            "a read of GPU memory through {} failed: {why}",
            self.end.member().port
        )
    }

    pub fn has_room(&self) -> bool {
        self.posted - self.completed < self.depth
    }

    pub fn read(&mut self, address: u64, key: u32) -> Result<()> {
        // The first bytes of control memory only take probes, and are never looked at.
        let addr = self.end.resources.control.address();
        let mut into = ibv_sge {
            addr,
            length: 1,
            lkey: self.end.control_key,
        };
        let mut request = ibv_send_wr {
            sg_list: &mut into,
            num_sge: 1,
            opcode: IBV_WR_RDMA_READ,
            send_flags: IBV_SEND_SIGNALED,
            remote_addr: address,
            rkey: key,
            ..Default::default()
        };
        // SAFETY: it writes only control memory, which outlives the queue pair.
        unsafe { self.end.queue_pair.post_send(&mut request) }
            .map_err(|cause| self.failure(cause))?;
        self.posted += 1;
        Ok(())
    }

    pub fn poll(&mut self) -> Result<()> {
        self.batch.clear();
        (self.completions.poll(&mut self.batch)).map_err(|cause| self.failure(cause))?;
        for completion in &self.batch {
            if completion.status != IBV_WC_SUCCESS {
                return Err(self.failure(status_text(completion.status)));
            }
            self.completed += 1;
        }
        Ok(())
    }
}
