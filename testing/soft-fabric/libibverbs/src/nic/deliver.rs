//! What happens when a burst reaches its responder. The requester's process does the work.

use braid_soft_fabric::shared::QpSlot;
use braid_soft_fabric::{Fault, GpuRoute};
use braid_verbs::sys::*;

use super::access::{Towards, resolve};
use super::notice::Notice;
use super::request::{MAX_SGE, Payload, Request};
use super::ring::Ring;
use super::route::{Loss, Responder};
use super::site::Site;

pub enum Verdict {
    Landed {
        answer_lost: Option<Loss>,
    },
    Lost(Loss),
    /// Another process is in the way for a moment.
    Later,
    NoReceive {
        timer: u32,
    },
    Failed(u32),
}

/// The request's own memory, as addresses and lengths.
type Spans = [(u64, u64); MAX_SGE];
/// The error says why the burst did not land.
type Step = Result<(), Verdict>;

struct Delivery<'a> {
    site: &'a Site,
    qp: &'a QpSlot,
    responder: Responder,
    request: &'a Request,
    spans: Spans,
}

impl Site {
    /// Delivers `length` bytes of `request` from `offset`; the PSNs are those before and after.
    pub(super) fn deliver(
        &self,
        qp: &QpSlot,
        request: &Request,
        offset: u64,
        length: u64,
        psns: [u32; 2],
    ) -> Verdict {
        let Some(spans) = self.local_spans(qp, request) else {
            return Verdict::Failed(IBV_WC_LOC_PROT_ERR);
        };
        let packet = length.min(qp.mtu.get().into());
        if self
            .path_of(qp)
            .is_some_and(|path| packet > path.largest_packet.get().into())
        {
            return Verdict::Lost(Loss::Silence);
        }
        let visit = |responder: Responder| {
            let (peer, answer_lost) = (responder.qp, responder.answers_lost);
            match (
                Delivery {
                    site: self,
                    qp,
                    responder,
                    request,
                    spans,
                }
                .carry_out(offset, length),
                answer_lost,
            ) {
                (Ok(()), _) => {
                    peer.expected_psn.set(psns[1]);
                    Verdict::Landed { answer_lost }
                }
                (Err(Verdict::NoReceive { .. } | Verdict::Failed(_)), Some(loss)) => {
                    Verdict::Lost(loss)
                }
                (Err(verdict), _) => verdict,
            }
        };
        self.reach(qp, psns[0], visit).unwrap_or_else(Verdict::Lost)
    }

    fn local_spans(&self, qp: &QpSlot, request: &Request) -> Option<Spans> {
        let mut spans = Spans::default();
        match &request.payload {
            Payload::Inline(bytes) => spans[0] = (bytes.as_ptr() as u64, request.length),
            Payload::Registered(sges) => {
                let rights = if request.fetches() {
                    IBV_ACCESS_LOCAL_WRITE
                } else {
                    0
                };
                for (span, &sge) in spans.iter_mut().zip(&sges[..request.sge_count as usize]) {
                    // As mlx5 reads it.
                    let length = if sge.length == 0 { 1 << 31 } else { sge.length };
                    *span = (
                        resolve(self.me, qp.pd.get(), ibv_sge { length, ..sge }, rights)?,
                        sge.length.into(),
                    );
                }
            }
        }
        Some(spans)
    }
}

impl Delivery<'_> {
    fn carry_out(&self, offset: u64, length: u64) -> Step {
        let Self {
            site,
            request,
            responder,
            ..
        } = self;
        if !site.can_notify(responder.process) {
            return Err(Verdict::Later);
        }
        // The data of a read travels in the answers.
        if let Some(loss) = responder
            .answers_lost
            .filter(|_| request.opcode == IBV_WR_RDMA_READ)
        {
            return Err(Verdict::Lost(loss));
        }
        let mtus = [self.qp.mtu.get(), responder.qp.mtu.get()];
        if mtus[0] != mtus[1] && request.length > mtus[0].min(mtus[1]).into() {
            return Err(self.reject(IBV_WC_REM_INV_REQ_ERR));
        }
        let is_last = offset + length == request.length;
        let mut notice = None;
        if request.is_send() {
            // Whole, so that no receive is ever left half filled.
            if is_last {
                notice = Some(self.send()?);
            }
        } else if request.opcode == IBV_WR_RDMA_READ {
            let device = site.device_of(self.qp);
            if device.failing_reads.take_one() {
                return Err(Verdict::Failed(IBV_WC_REM_OP_ERR));
            }
            let address = self.target(IBV_ACCESS_REMOTE_READ)?;
            match site.gpu_route(responder, request.rkey) {
                GpuRoute::Near => {}
                GpuRoute::Blocked => return Err(Verdict::Failed(IBV_WC_REM_OP_ERR)),
                _ => site.release_writes(site.device_of(responder.qp)),
            }
            self.copy(offset, address + offset, length, Towards::Requester)?;
            device.reads.add(is_last.into());
        } else if request.fetches() {
            self.atomic()?;
        } else {
            self.write(offset, length)?;
            if is_last && request.opcode == IBV_WR_RDMA_WRITE_WITH_IMM {
                let wr_id = self.ring().take().ok_or_else(|| self.not_ready())?.wr_id;
                notice = Some(self.received(wr_id, IBV_WC_RECV_RDMA_WITH_IMM));
            }
        }
        // Counted first, so that whoever sees the completion finds it in the counters.
        self.count(length, is_last);
        if let Some(notice) = notice {
            site.notify(responder.process, responder.qp, notice);
        }
        Ok(())
    }

    fn count(&self, length: u64, is_last: bool) {
        self.qp.bytes_sent.add(length);
        self.qp.messages_sent.add(is_last.into());
        if let Some(path) = self.site.path_of(self.qp) {
            let direction = &path.directions[self.qp.direction.get() as usize];
            direction.bytes.add(length);
            direction.messages.add(is_last.into());
            for (way, end) in [self.qp, self.responder.qp].into_iter().enumerate() {
                self.site.device_of(end).link.directions[way]
                    .bytes
                    .add(length);
            }
        }
    }

    fn ring(&self) -> Ring {
        Ring::at(
            self.responder.process,
            self.responder.qp.receive_queue.get(),
        )
    }

    fn not_ready(&self) -> Verdict {
        Verdict::NoReceive {
            timer: self.responder.qp.min_rnr_timer.get(),
        }
    }

    fn received(&self, wr_id: u64, opcode: u32) -> Notice {
        let request = self.request;
        Notice {
            wr_id,
            opcode,
            length: request.length as u32,
            immediate: (request.opcode != IBV_WR_SEND).then_some(request.immediate),
            solicited: request.solicited,
            ..Notice::default()
        }
    }

    /// Puts the responder in the error state, as its NIC would on a request that it refuses.
    fn reject(&self, status: u32) -> Verdict {
        let Responder { process, qp, .. } = self.responder;
        if qp.state.replace(IBV_QPS_RTR, IBV_QPS_ERR) || qp.state.replace(IBV_QPS_RTS, IBV_QPS_ERR)
        {
            let event = match status {
                IBV_WC_REM_ACCESS_ERR => IBV_EVENT_QP_ACCESS_ERR,
                IBV_WC_REM_INV_REQ_ERR => IBV_EVENT_QP_REQ_ERR,
                _ => IBV_EVENT_QP_FATAL,
            };
            self.site.notify(
                process,
                qp,
                Notice {
                    event,
                    ..Notice::default()
                },
            );
        }
        Verdict::Failed(status)
    }

    /// Checks the request's whole remote range, and returns where it starts.
    fn target(&self, right: u32) -> Result<u64, Verdict> {
        let Self {
            request,
            responder: Responder { process, qp, .. },
            ..
        } = self;
        let is_allowed =
            qp.access.get() & right != 0 && (!request.fetches() || qp.serves_reads.get() != 0);
        let range = ibv_sge {
            addr: request.remote_address,
            length: request.length as u32,
            lkey: request.rkey,
        };
        let address = match request.length {
            _ if !is_allowed => None,
            0 => Some(0),
            _ => self.site.claim_by_rkey(process, qp.pd.get(), range, right),
        };
        address.ok_or_else(|| self.reject(IBV_WC_REM_ACCESS_ERR))
    }

    fn write(&self, offset: u64, length: u64) -> Step {
        let address = self.target(IBV_ACCESS_REMOTE_WRITE)? + offset;
        if let Some(path) = self.site.path_of(self.qp)
            && let Some(kept) = path.cut.get().checked_sub(1)
            && (offset..offset + length).contains(&kept)
            && path.cut.replace(kept + 1, 0)
        {
            self.copy(offset, address, kept - offset, Towards::Responder)?;
            path.set_fault(Fault::Silent);
            return Err(Verdict::Lost(Loss::Silence));
        }
        match self.site.gpu_route(&self.responder, self.request.rkey) {
            GpuRoute::Near => return self.copy(offset, address, length, Towards::Responder),
            GpuRoute::Blocked => {}
            GpuRoute::Delayed | GpuRoute::Tearing => {
                let spans = self.spans.iter().filter(|(_, size)| *size > 0);
                // SAFETY: each is inline data, or was checked against a registration of this process.
                let slice = |&(start, size): &(u64, u64)| unsafe {
                    std::slice::from_raw_parts(start as *const u8, size as usize)
                };
                let bytes = spans
                    .flat_map(slice)
                    .skip(offset as usize)
                    .take(length as usize);
                let bytes = Vec::from_iter(bytes.copied());
                (self.site).hold_write(&self.responder, self.request.rkey, address, &bytes);
            }
        }
        Ok(())
    }

    fn send(&self) -> Result<Notice, Verdict> {
        let Self {
            site,
            request,
            responder,
            ..
        } = self;
        let ring = self.ring();
        let receive = ring.take().ok_or_else(|| self.not_ready())?;
        let fail = |status, remote_status| {
            site.notify(
                responder.process,
                responder.qp,
                Notice {
                    wr_id: receive.wr_id,
                    status,
                    ..Notice::default()
                },
            );
            self.reject(remote_status)
        };
        if receive
            .buffers
            .iter()
            .map(|buffer| u64::from(buffer.length))
            .sum::<u64>()
            < request.length
        {
            return Err(fail(IBV_WC_LOC_LEN_ERR, IBV_WC_REM_INV_REQ_ERR));
        }
        let mut offset = 0;
        for buffer in receive.buffers {
            let length = (request.length - offset).min(buffer.length.into());
            if length != 0 {
                let address = site
                    .claim(responder.process, ring.pd(), buffer, IBV_ACCESS_LOCAL_WRITE)
                    .ok_or_else(|| fail(IBV_WC_LOC_PROT_ERR, IBV_WC_REM_OP_ERR))?;
                self.copy(offset, address, length, Towards::Responder)?;
                offset += length;
            }
        }
        Ok(self.received(receive.wr_id, IBV_WC_RECV))
    }

    /// Atomic against other queue pairs' atomics, not against the responder's own stores.
    fn atomic(&self) -> Step {
        let Self {
            site,
            request,
            responder,
            ..
        } = self;
        if !request.remote_address.is_multiple_of(8) {
            return Err(self.reject(IBV_WC_REM_INV_REQ_ERR));
        }
        let address = self.target(IBV_ACCESS_REMOTE_ATOMIC)?;
        let lock = &responder.process.atomic_holder;
        let holder = lock.get();
        let is_held = holder.checked_sub(1).is_some_and(|holder| {
            let process = &site.shared.processes[holder as usize];
            !site.is_me(process) && site.shared.is_alive(process)
        });
        if is_held || !lock.replace(holder, site.index as u32 + 1) {
            return Err(Verdict::Later);
        }
        let result = self.copy(0, address, 8, Towards::Requester).and_then(|()| {
            // SAFETY: an atomic has one SGE of 8 bytes, checked against its registration.
            let old = unsafe { (self.spans[0].0 as *const u64).read_unaligned() };
            let new = match request.opcode {
                IBV_WR_ATOMIC_FETCH_AND_ADD => old.wrapping_add(request.compare_add),
                _ if old == request.compare_add => request.swap,
                _ => return Ok(()),
            };
            self.copy_span(&raw const new as u64, address, 8, Towards::Responder)
        });
        lock.set(0);
        result
    }

    /// Copies between the request's memory, from `offset`, and one checked range of the responder's.
    fn copy(&self, mut offset: u64, mut remote: u64, mut length: u64, towards: Towards) -> Step {
        for (start, size) in self.spans {
            let part = size.saturating_sub(offset).min(length);
            if part != 0 {
                self.copy_span(start + offset, remote, part, towards)?;
            }
            offset = offset.saturating_sub(size);
            remote += part;
            length -= part;
        }
        Ok(())
    }

    fn copy_span(&self, local: u64, remote: u64, length: u64, towards: Towards) -> Step {
        // SAFETY: each range is ours or was checked against a live registration, and the
        // application keeps registered memory mapped.
        let result = unsafe {
            self.site.copy(
                local,
                self.responder.process,
                remote,
                length as usize,
                towards,
            )
        };
        result.map_err(|errno| match errno {
            libc::ESRCH => Verdict::Lost(Loss::Silence),
            _ => self.reject(IBV_WC_REM_OP_ERR),
        })
    }
}
