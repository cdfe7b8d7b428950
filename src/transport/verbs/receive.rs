//! The receive half's queue pairs.

use braid_verbs::sys::{IBV_WC_RECV_RDMA_WITH_IMM, ibv_wc};

use super::immediate;
use super::lane::{Lane, Purpose};
use super::lanes::{QueuePairs, refused};

use crate::error::{Error, Result, error};
use crate::lane_set::LaneSet;
use crate::transport::{Inbox, ReceiveLanes, Target};

#[derive(Default)]
pub struct Receiving {
    /// Lanes that have used up enough receives to be worth a doorbell.
    low: LaneSet,
    error: Option<Error>,
    /// Either of those is set.
    has_chores: bool,
}

impl Receiving {
    #[cold]
    fn on_error(&mut self, error: Error) {
        self.error.get_or_insert(error);
        self.has_chores = true;
    }

    #[cold]
    fn on_batch_used(&mut self, lane: usize) {
        self.low.insert(lane);
        self.has_chores = true;
    }
}

pub type ReceiveQueues = QueuePairs<Receiving>;

#[inline(always)]
fn deliver(index: usize, lane: &Lane, completion: &ibv_wc, inbox: &mut impl Inbox) -> Result<()> {
    let immediate = u32::from_be(completion.imm_data);
    if completion.opcode != IBV_WC_RECV_RDMA_WITH_IMM || immediate & immediate::RESERVED != 0 {
        return Err(error!(Remote, "the peer sent something that is no piece"));
    }
    let length = match immediate & immediate::APART {
        0 => completion.byte_len,
        _ => lane.control_memory().read_length(index, lane.immediates),
    };
    inbox.arrived(index, immediate::decode(immediate, length))
}

impl ReceiveQueues {
    #[inline(never)]
    fn do_chores(&mut self) -> Result<()> {
        self.replenish();
        self.half.has_chores = !self.half.low.is_empty();
        self.half.error.take().map_or(Ok(()), Err)
    }

    /// Posts receives in place of those used, then tells the sender.
    fn replenish(&mut self) {
        for index in self.half.low.iter() {
            let Some(lane) = self.lanes[index].as_mut().filter(|lane| lane.is_working()) else {
                self.half.low.remove(index);
                continue;
            };
            let granted = lane
                .immediates
                .wrapping_add(self.resources.shape.depth as u32 - 1);
            let missing = granted.wrapping_sub(lane.granted) as usize;
            lane.granted = granted;
            if let Err(cause) = lane
                .end
                .queue_pair
                .post_empty_receives(lane.request_id(Purpose::Receive).0, missing)
            {
                refused(lane, index, cause, &mut self.failures);
            }
            let grant = self
                .resources
                .control
                .store_grant(index, lane.epoch, granted);
            if self.post_control(index, Purpose::Control, grant, false) {
                self.half.low.remove(index);
            }
        }
    }
}

impl ReceiveLanes for ReceiveQueues {
    #[inline(always)]
    fn store_credit(&mut self, number: u32, targets: impl ExactSizeIterator<Item = Target>) {
        self.resources.control.store_credit(number, targets);
    }

    #[inline(always)]
    fn post_credit(&mut self, lane: usize, number: u32, _urgent: bool) -> bool {
        let credit = self.resources.control.credit_transfer(number);
        self.post_control(lane, Purpose::Control, credit, false)
    }

    #[inline(always)]
    fn poll(&mut self, inbox: &mut impl Inbox) -> Result<()> {
        self.poll_for(Purpose::Receive, |index, lane, completion, half| {
            if let Err(error) = deliver(index, lane, completion, inbox) {
                half.on_error(error);
            }
            lane.immediates = lane.immediates.wrapping_add(1);
            if lane.immediates & lane.batch_mask == 0 {
                half.on_batch_used(index);
            }
        });
        if self.half.has_chores {
            self.do_chores()
        } else {
            Ok(())
        }
    }
}
