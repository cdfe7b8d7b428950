//! One end of a pair: a queue pair with its queues.

use std::ptr::null_mut;

use braid_soft_fabric::{Fabric, QueuePair};
use braid_verbs::sys::*;

use crate::device::*;
use crate::library::*;

/// Retries that run out in some milliseconds.
pub fn impatient(attributes: &mut ibv_qp_attr) {
    (attributes.timeout, attributes.retry_cnt) = (8, 3);
}

pub fn attributes(peer: u32, address: ibv_ah_attr) -> ibv_qp_attr {
    ibv_qp_attr {
        port_num: 1,
        qp_access_flags: ALL_RIGHTS,
        ah_attr: address,
        path_mtu: IBV_MTU_4096,
        dest_qp_num: peer,
        max_dest_rd_atomic: 1,
        max_rd_atomic: 1,
        min_rnr_timer: 12,
        rnr_retry: 7,
        timeout: 16,
        retry_cnt: 7,
        // Just short of the wrap.
        rq_psn: 0xff_fffe,
        sq_psn: 0xff_fffe,
        ..Default::default()
    }
}

#[derive(Clone, Copy)]
pub struct End {
    pub device: Device,
    pub qp: *mut ibv_qp,
    pub cq: *mut ibv_cq,
    pub srq: *mut ibv_srq,
}

impl Device {
    pub fn end_with(self, cq: *mut ibv_cq, srq: *mut ibv_srq, cap: ibv_qp_cap) -> End {
        let mut wanted = ibv_qp_init_attr {
            send_cq: cq,
            recv_cq: cq,
            srq,
            cap,
            qp_type: IBV_QPT_RC,
            ..Default::default()
        };
        End {
            device: self,
            qp: ibv_create_qp(self.pd, &mut wanted),
            cq,
            srq,
        }
    }

    pub fn end(self) -> End {
        self.end_with(self.cq(64), null_mut(), CAP)
    }

    pub fn pair(self) -> (End, End) {
        self.pair_with(|_| {})
    }

    pub fn pair_with(self, adjust: impl Fn(&mut ibv_qp_attr)) -> (End, End) {
        let (a, b) = (self.end(), self.end());
        a.connect_with(b, &adjust);
        b.connect_with(a, &adjust);
        (a, b)
    }
}

impl End {
    pub fn number(self) -> u32 {
        read(self.qp).qp_num
    }

    pub fn query(self) -> ibv_qp_attr {
        let mut found = ibv_qp_attr::default();
        assert_eq!(
            ibv_query_qp(self.qp, &mut found, !0, &mut Default::default()),
            0
        );
        found
    }

    pub fn modify(self, qp_state: u32, attributes: ibv_qp_attr, mask: u32) -> i32 {
        ibv_modify_qp(
            self.qp,
            &ibv_qp_attr {
                qp_state,
                ..attributes
            },
            mask,
        )
    }

    pub fn enter(self, state: u32) {
        assert_eq!(self.modify(state, Default::default(), IBV_QP_STATE), 0);
    }

    pub fn bring_up(self, attributes: ibv_qp_attr) {
        for (state, mask) in [
            (IBV_QPS_INIT, TO_INIT),
            (IBV_QPS_RTR, TO_RTR),
            (IBV_QPS_RTS, TO_RTS),
        ] {
            assert_eq!(self.modify(state, attributes, mask), 0);
        }
    }

    pub fn connect_with(self, peer: End, adjust: impl Fn(&mut ibv_qp_attr)) {
        let mut attributes = attributes(peer.number(), peer.device.address());
        adjust(&mut attributes);
        self.bring_up(attributes);
    }

    pub fn join(self, peer: End) {
        self.connect_with(peer, |_| {});
        peer.connect_with(self, |_| {});
    }

    pub fn ops(self) -> ibv_context_ops {
        read(self.device.context).ops
    }

    pub fn try_post(self, mut request: ibv_send_wr, sges: &[ibv_sge]) -> i32 {
        (request.sg_list, request.num_sge) = (sges.as_ptr().cast_mut(), sges.len() as i32);
        // SAFETY: everything is live for the call.
        unsafe { self.ops().post_send.unwrap()(self.qp, &mut request, &mut null_mut()) }
    }

    pub fn post(self, request: ibv_send_wr, sges: &[ibv_sge]) {
        assert_eq!(self.try_post(request, sges), 0);
    }

    /// Posts a request and waits for its status.
    pub fn run(self, request: ibv_send_wr, sges: &[ibv_sge]) -> u32 {
        self.post(request, sges);
        self.wait().status
    }

    pub fn try_receive(self, wr_id: u64, sges: &[ibv_sge]) -> i32 {
        let mut request = ibv_recv_wr {
            wr_id,
            next: null_mut(),
            sg_list: sges.as_ptr().cast_mut(),
            num_sge: sges.len() as i32,
        };
        // SAFETY: everything is live for the call.
        unsafe {
            match self.srq.is_null() {
                true => self.ops().post_recv.unwrap()(self.qp, &mut request, &mut null_mut()),
                false => self.ops().post_srq_recv.unwrap()(self.srq, &mut request, &mut null_mut()),
            }
        }
    }

    pub fn receive(self, wr_id: u64, sges: &[ibv_sge]) {
        assert_eq!(self.try_receive(wr_id, sges), 0);
    }

    pub fn try_poll(self) -> (i32, ibv_wc) {
        let mut completion = ibv_wc::default();
        // SAFETY: there is room for one entry.
        (
            unsafe { self.ops().poll_cq.unwrap()(self.cq, 1, &mut completion) },
            completion,
        )
    }

    pub fn poll(self) -> Option<ibv_wc> {
        let (count, completion) = self.try_poll();
        assert!(count >= 0);
        (count == 1).then_some(completion)
    }

    pub fn wait(self) -> ibv_wc {
        until(|| self.poll())
    }

    pub fn arm(self, solicited_only: bool) {
        // SAFETY: the queue is live.
        let result = unsafe { self.ops().req_notify_cq.unwrap()(self.cq, solicited_only.into()) };
        assert_eq!(result, 0);
    }

    pub fn info(self, fabric: &Fabric) -> QueuePair {
        fabric
            .queue_pairs()
            .into_iter()
            .find(|qp| qp.number == self.number())
            .unwrap()
    }
}
