//! The receive half's queue pairs.

use braid_verbs::sys::IBV_WC_RECV_RDMA_WITH_IMM;

use super::immediate;
use super::lane::Purpose;
use super::lanes::QueuePairs;
use super::nic::Nic;
use crate::error::{Result, error};
use crate::proto::{Ledger, Occasion, Receive, ReceiveLanes};

impl<N: Nic> QueuePairs<N> {
    /// Returns whether its lane had room.
    #[inline]
    fn post_batch(&mut self) -> bool {
        let lane = self.batch.lane;
        let is_posted = self.post_control(lane, Purpose::Control, self.batch.record(), false);
        if is_posted {
            self.batch.forget(lane);
        }
        is_posted
    }

    /// Posts receives in place of those used, then tells the sender.
    #[cold]
    fn replenish(&mut self) {
        for index in self.low.iter() {
            let lane = self.lanes[index].as_deref_mut();
            let Some(lane) = lane.filter(|lane| lane.is_working()) else {
                self.low.remove(index);
                continue;
            };
            // A NIC that places writes as they arrive could put an older grant over a newer one.
            if lane.has_grant_in_flight() {
                continue;
            }
            if let Err(cause) = lane.replenish() {
                self.failures.on_refusal(index, lane, cause);
            }
            let grant = self.control.store_grant(index, lane.epoch, lane.granted);
            if lane.room() > 1 {
                lane.granted_at = lane.posted.wrapping_add(1);
                self.post_control(index, Purpose::Control, grant, true);
                self.low.remove(index);
            }
        }
    }
}

impl<N: Nic> ReceiveLanes for QueuePairs<N> {
    #[inline]
    fn store_credit(&mut self, receive: &Receive) {
        self.control.store_credit(receive.credit, receive.targets());
    }

    #[inline]
    fn post_credit(&mut self, lane: usize, number: u32) -> bool {
        let is_taken = (self.batch.has_place_for(lane, number) || self.post_batch())
            && (self.control.tail_record(number))
                .is_none_or(|tail| self.post_control(lane, Purpose::Control, tail, false));
        if is_taken {
            self.batch.add(lane, number);
        }
        is_taken
    }

    #[inline]
    fn reply(&mut self, occasion: Occasion, _: impl FnOnce() -> Option<usize>) {
        let is_due = match occasion {
            Occasion::Busy { open } => self.batch.is_due(open),
            Occasion::Waiting | Occasion::Last => true,
        };
        if !self.batch.is_empty() && is_due {
            self.post_batch();
        }
    }

    #[inline]
    fn poll(&mut self, ledger: &mut Ledger) -> Result<()> {
        let completions = self.nic.poll().unwrap_or_else(|cause| {
            self.failures.on_broken_queue(&mut self.lanes, cause);
            &[]
        });
        for completion in completions {
            let sorted = self
                .failures
                .sort(&mut self.lanes, completion, Purpose::Receive);
            let Some((index, lane)) = sorted else {
                continue;
            };
            let bits = u32::from_be(completion.imm_data);
            if completion.opcode != IBV_WC_RECV_RDMA_WITH_IMM {
                return Err(error!(Remote, "the peer sent something that is no piece"));
            }
            let length = match bits & immediate::APART {
                0 => completion.byte_len,
                _ if completion.byte_len == 0 => lane.apart_length,
                _ => {
                    lane.apart_length = self.control.read_length(index, lane.immediates);
                    lane.apart_length
                }
            };
            ledger.on_arrived(index, immediate::decode(bits, length))?;
            lane.immediates = lane.immediates.wrapping_add(1);
            if lane.immediates & lane.batch_mask == 0 {
                self.low.insert(index);
            }
        }
        if !self.low.is_empty() {
            self.replenish();
        }
        Ok(())
    }
}
