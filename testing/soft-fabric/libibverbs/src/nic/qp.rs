//! A queue pair's life: creation, completions, the error state and destruction.

use braid_soft_fabric::Vendor;
use braid_soft_fabric::rewritten_udp_port;
use braid_soft_fabric::shared::qp_number;
use braid_verbs::sys::*;

use super::completion::bare;
use super::objects::{About, Frees, Qp};
use super::request::{MAX_MESSAGE, MAX_SGE, Payload, Request};
use super::send::{Outcome, Sender};
use super::site::{NEVER, PAUSE_NS, Result};
use super::state::Nic;

pub struct QpRequest {
    pub pd: u32,
    pub send_cq: u32,
    pub receive_cq: u32,
    pub srq: Option<u32>,
    pub cap: ibv_qp_cap,
    pub signal_all: bool,
    /// The address of the application's `ibv_qp`.
    pub object: usize,
}

impl Nic {
    /// Returns the handle and the number.
    pub fn create_qp(&mut self, request: QpRequest) -> Result<(u32, u32)> {
        let QpRequest {
            pd,
            send_cq,
            receive_cq,
            srq,
            cap,
            signal_all,
            object,
        } = request;
        let site = self.site;
        let limits = site.shared.limits();
        let context = self.pds[pd].context;
        let srq_context = srq.map(|srq| self.pds[self.receive_queues[srq].ring.pd()].context);
        if [
            self.cqs[send_cq].context,
            self.cqs[receive_cq].context,
            srq_context.unwrap_or(context),
        ] != [context; 3]
        {
            return site.refuse(
                libc::EINVAL,
                "ibv_create_qp: its queues and protection domain belong to different contexts",
            );
        }
        if cap.max_send_wr.max(cap.max_recv_wr) > limits.max_qp_wr
            || cap.max_send_sge.max(cap.max_recv_sge) as usize > MAX_SGE
            || cap.max_inline_data > limits.max_inline_data
        {
            return Err(libc::EINVAL);
        }
        self.qps.check_room(limits.max_qp)?;
        let receive_queue = match srq {
            Some(srq) => srq,
            None => self.create_receive_queue(pd, cap.max_recv_wr, cap.max_recv_sge)?,
        };
        self.receive_queues[receive_queue].users += 1;
        self.pds[pd].users += 1;
        self.cqs[send_cq].users += 1;
        self.cqs[receive_cq].users += 1;
        self.qps.reuses_at_once = site.shared.devices[self.contexts[context].device]
            .vendor
            .get()
            == Vendor::Broadcom as u32;
        let handle = self.qps.insert(|handle| Qp {
            slot: &site.me.qps[handle as usize],
            object,
            context,
            send_cq,
            receive_cq,
            receive_queue,
            has_srq: srq.is_some(),
            signal_all,
            attributes: ibv_qp_attr {
                cap,
                ..Default::default()
            },
            sender: Sender::default(),
            unacknowledged: 0,
            flush_at: NEVER,
            scheduled: NEVER,
            owes_last_request_event: false,
        });
        let qp = &self.qps[handle];
        let number = qp_number(site.index, handle as usize);
        qp.clear_connection();
        qp.slot.device.set(self.contexts[context].device as u32);
        qp.slot.pd.set(pd);
        qp.slot.receive_cq.set(receive_cq);
        qp.slot
            .receive_queue
            .set(self.receive_queues[receive_queue].start);
        qp.slot.throttle.set(0);
        qp.slot.bytes_sent.set(0);
        qp.slot.messages_sent.set(0);
        site.me.qp_end.set(site.me.qp_end.get().max(handle + 1));
        qp.slot.number.set(number);
        Ok((handle, number))
    }

    /// The first half of destruction; see [`Self::withdraw_qp`].
    pub fn condemn_qp(&mut self, handle: u32) -> Result<()> {
        self.check_acknowledged("ibv_destroy_qp", self.qps[handle].unacknowledged)?;
        self.withdraw_qp(handle);
        self.contexts[self.qps[handle].context]
            .events
            .discard(|&(_, about)| about == About::Qp(handle));
        Ok(())
    }

    /// The first half of a reset. Another process may still be in the middle of a delivery.
    pub fn withdraw_qp(&mut self, handle: u32) {
        let qp = &mut self.qps[handle];
        qp.slot.state.set(IBV_QPS_RESET);
        self.site.shared.release_path(qp.slot);
        qp.sender = Sender::default();
        qp.flush_at = NEVER;
        let (number, cq) = (qp.slot.number.get(), qp.send_cq);
        self.discard_completions(cq, number);
        self.schedule(handle);
    }

    /// The second half, once no process is touching the queue pair.
    pub fn reset_qp(&mut self, handle: u32) {
        self.collect_from(self.qps[handle].slot.peer.get());
        let qp = &self.qps[handle];
        self.discard_completions(qp.receive_cq, qp.slot.number.get());
        let qp = &mut self.qps[handle];
        qp.attributes = ibv_qp_attr {
            cap: qp.attributes.cap,
            ..Default::default()
        };
        qp.clear_connection();
        if !qp.has_srq {
            let queue = &mut self.receive_queues[qp.receive_queue];
            while queue.ring.take().is_some() {}
            queue.outstanding = 0;
        }
    }

    pub fn destroy_qp(&mut self, handle: u32) {
        self.reset_qp(handle);
        let qp = self.qps.remove(handle);
        qp.slot.number.set(0);
        self.pds[qp.slot.pd.get()].users -= 1;
        self.cqs[qp.send_cq].users -= 1;
        self.cqs[qp.receive_cq].users -= 1;
        self.receive_queues[qp.receive_queue].users -= 1;
        if !qp.has_srq {
            self.destroy_receive_queue(qp.receive_queue);
        }
    }

    pub fn query_qp(&self, handle: u32) -> (ibv_qp_attr, bool) {
        let qp = &self.qps[handle];
        let (state, mut ah_attr) = (qp.slot.state.get(), qp.attributes.ah_attr);
        let vendor = self.site.device_of(qp.slot).vendor.get();
        if vendor == Vendor::Broadcom as u32 {
            ah_attr.grh.flow_label = rewritten_udp_port(qp.slot.number.get()).into();
        } else if vendor == Vendor::Pensando as u32 {
            ah_attr.grh.flow_label = 0;
        }
        (
            ibv_qp_attr {
                ah_attr,
                qp_state: state,
                cur_qp_state: state,
                ..qp.attributes
            },
            qp.signal_all,
        )
    }

    pub fn post_send(&mut self, handle: u32, mut request: Request) -> Result<()> {
        let site = self.site;
        let qp = &mut self.qps[handle];
        let cap = qp.attributes.cap;
        let refuse = |errno, why: std::fmt::Arguments| {
            site.refuse(
                errno,
                format_args!("ibv_post_send on QP {:#x}: {why}", qp.slot.number.get()),
            )
        };
        if !matches!(qp.slot.state.get(), IBV_QPS_RTS | IBV_QPS_ERR) {
            return refuse(libc::EINVAL, format_args!("it is not ready to send"));
        }
        if qp.sender.slots_in_use() >= cap.max_send_wr.into() {
            let why = format_args!(
                "its {} slots are full; only a polled completion frees them",
                cap.max_send_wr
            );
            return refuse(libc::ENOMEM, why);
        }
        if request.sge_count > cap.max_send_sge {
            return refuse(
                libc::EINVAL,
                format_args!(
                    "{} SGEs, but it takes {}",
                    request.sge_count, cap.max_send_sge
                ),
            );
        }
        if request.length > MAX_MESSAGE.into() {
            return refuse(
                libc::EINVAL,
                format_args!("{} bytes is above max_msg_sz", request.length),
            );
        }
        if matches!(request.payload, Payload::Inline(_))
            && request.length > cap.max_inline_data.into()
        {
            return refuse(
                libc::ENOMEM,
                format_args!(
                    "{} bytes inline, but it takes {}",
                    request.length, cap.max_inline_data
                ),
            );
        }
        if request.fetches() && qp.attributes.max_rd_atomic == 0 && !qp.sender.has_failed {
            return refuse(
                libc::EINVAL,
                format_args!("a read or atomic, but max_rd_atomic is 0"),
            );
        }
        request.signalled |= qp.signal_all;
        qp.sender.post(request, self.now);
        site.me.totals.send_requests.add(1);
        self.flush_soon_if_failed(handle);
        self.schedule(handle);
        Ok(())
    }

    /// Does the one thing that is due for a queue pair, and returns the bytes copied.
    pub(super) fn step(&mut self, handle: u32, due: u64) -> u64 {
        let qp = &mut self.qps[handle];
        if qp.sender.due() > due {
            self.flush(handle);
            return 0;
        }
        match qp
            .sender
            .step(&self.site, qp.slot, &qp.attributes, self.now)
        {
            Outcome::Copied(bytes) => return bytes,
            Outcome::Acknowledged { end, status } => {
                while self.qps[handle].sender.first < end {
                    self.retire(handle, IBV_WC_SUCCESS);
                }
                if status != IBV_WC_SUCCESS {
                    self.retire(handle, status);
                    self.fail(handle);
                }
            }
        }
        0
    }

    /// Completes the oldest send request, if there is one.
    fn retire(&mut self, handle: u32, status: u32) -> bool {
        let qp = &mut self.qps[handle];
        let Some(request) = qp.sender.retire() else {
            return false;
        };
        if request.signalled || status != IBV_WC_SUCCESS {
            let mut completion = bare(request.wr_id, qp.slot.number.get(), status);
            if status == IBV_WC_SUCCESS {
                completion.opcode = request.completion_opcode();
                if request.fetches() {
                    completion.byte_len = request.length as u32;
                }
            }
            let (cq, end) = (qp.send_cq, qp.sender.first);
            self.complete(cq, completion, Frees::Sends { qp: handle, end }, false);
        }
        true
    }

    pub(super) fn raise(&mut self, handle: u32, event: u32) {
        self.contexts[self.qps[handle].context]
            .events
            .push((event, About::Qp(handle)));
    }

    /// Enters the error state. The flush follows later.
    pub(super) fn fail(&mut self, handle: u32) {
        let qp = &mut self.qps[handle];
        if !qp.sender.has_failed {
            qp.slot.state.set(IBV_QPS_ERR);
            self.site.shared.release_path(qp.slot);
            qp.sender.has_failed = true;
            qp.owes_last_request_event = qp.has_srq;
            self.flush_soon_if_failed(handle);
        }
    }

    pub(super) fn flush_soon_if_failed(&mut self, handle: u32) {
        let qp = &mut self.qps[handle];
        if qp.sender.has_failed {
            qp.flush_at = qp
                .flush_at
                .min(self.now + self.site.shared.flush_delay_ns.get());
            self.schedule(handle);
        }
    }

    /// After this nothing more lands on the queue pair or leaves it.
    fn flush(&mut self, handle: u32) {
        let qp = &mut self.qps[handle];
        let number = qp.slot.number.get();
        if self.site.is_touched(|process| &process.touching_qp, number) {
            qp.flush_at = self.now + PAUSE_NS;
            return;
        }
        qp.flush_at = NEVER;
        qp.sender.clear_wire();
        let (peer, cq, queue, has_srq) = (
            qp.slot.peer.get(),
            qp.receive_cq,
            qp.receive_queue,
            qp.has_srq,
        );
        self.collect_from(peer);
        while self.retire(handle, IBV_WC_WR_FLUSH_ERR) {}
        while !has_srq && let Some(receive) = self.receive_queues[queue].ring.take() {
            self.complete(
                cq,
                bare(receive.wr_id, number, IBV_WC_WR_FLUSH_ERR),
                Frees::Receive { queue },
                false,
            );
        }
        if std::mem::take(&mut self.qps[handle].owes_last_request_event) {
            self.raise(handle, IBV_EVENT_QP_LAST_WQE_REACHED);
        }
    }
}
