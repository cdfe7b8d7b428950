//! The receive half's queue pairs.

use braid_verbs::sys::{IBV_WC_RECV_RDMA_WITH_IMM, ibv_wc};

use super::immediate;
use super::lane::{Lane, Purpose, State};
use super::lanes::{QueuePairs, refused};
use super::resources::Resources;
use crate::error::{Result, error};
use crate::lane_set::LaneSet;
use crate::transport::{Announcement, Inbox, ReceiveLanes, Target};

#[derive(Default)]
pub struct Receiving {
    /// Lanes that have used up enough receives to be worth a doorbell.
    low: LaneSet,
}

pub type ReceiveQueues = QueuePairs<Receiving>;

#[inline]
fn announcement(
    index: usize,
    lane: &Lane,
    completion: &ibv_wc,
    resources: &Resources,
) -> Option<Announcement> {
    let immediate = u32::from_be(completion.imm_data);
    let length = match immediate & immediate::APART {
        0 => completion.byte_len,
        _ => resources.control.read_length(index, lane.immediates),
    };
    immediate::decode(immediate, length).filter(|_| completion.opcode == IBV_WC_RECV_RDMA_WITH_IMM)
}

impl ReceiveQueues {
    /// Posts receives in place of those used, then tells the sender.
    #[inline(never)]
    fn replenish(&mut self) {
        for index in self.half.low.iter() {
            let Some(lane) = self.lanes[index]
                .as_mut()
                .filter(|lane| lane.state == State::Working)
            else {
                self.half.low.remove(index);
                continue;
            };
            let granted = lane
                .immediates
                .wrapping_add(self.resources.shape.depth as u32 - 1);
            let missing = granted.wrapping_sub(lane.granted) as usize;
            lane.granted = granted;
            if let Err(cause) = lane
                .queue_pair
                .post_empty_receives(lane.request_id(Purpose::Receive).0, missing)
            {
                refused(lane, index, cause, &mut self.events);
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
    #[inline]
    fn store_credit(&mut self, number: u32, targets: impl ExactSizeIterator<Item = Target>) {
        self.resources.control.store_credit(number, targets);
    }

    #[inline]
    fn post_credit(&mut self, lane: usize, number: u32, _urgent: bool) -> bool {
        let credit = self.resources.control.credit_transfer(number);
        self.post_control(lane, Purpose::Control, credit, false)
    }

    #[inline]
    fn poll(&mut self, inbox: &mut impl Inbox) -> Result<()> {
        let mut outcome = Ok(());
        let mut low = self.half.low;
        self.poll_for(Purpose::Receive, |index, lane, completion, resources| {
            let arrived = match announcement(index, lane, completion, resources) {
                Some(piece) => inbox.arrived(index, piece),
                None => Err(error!(Remote, "the peer sent something that is no piece")),
            };
            if arrived.is_err() && outcome.is_ok() {
                outcome = arrived;
            }
            lane.immediates = lane.immediates.wrapping_add(1);
            let depth = resources.shape.depth as u32;
            if lane.granted.wrapping_sub(lane.immediates) < depth - (depth / 4).min(32) {
                low.insert(index);
            }
        });
        if !low.is_empty() {
            self.half.low = low;
            self.replenish();
        }
        outcome
    }
}
