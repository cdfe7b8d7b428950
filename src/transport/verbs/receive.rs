//! The receive half's queue pairs.

use braid_verbs::sys::{IBV_WC_RECV_RDMA_WITH_IMM, ibv_wc};

use super::immediate;
use super::lane::{Lane, Purpose};
use super::lanes::{Chores, QueuePairs};
use crate::error::{Error, Result, error};
use crate::lane_set::LaneSet;
use crate::transport::{Glance, Inbox, Posted, ReceiveLanes, Target, Whole};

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

impl Chores for Receiving {
    #[inline]
    fn has_chores(&self) -> bool {
        self.has_chores
    }
}

pub type ReceiveQueues = QueuePairs<Receiving>;

/// The length of the piece that is next on the lane.
#[inline(always)]
fn length_of(index: usize, lane: &Lane, completion: &ibv_wc) -> u32 {
    match u32::from_be(completion.imm_data) & immediate::APART {
        0 => completion.byte_len,
        _ => lane.control_memory().read_length(index, lane.immediates),
    }
}

#[inline(never)]
fn deliver(index: usize, lane: &Lane, completion: &ibv_wc, inbox: &mut impl Inbox) -> Result<()> {
    let immediate = u32::from_be(completion.imm_data);
    if completion.opcode != IBV_WC_RECV_RDMA_WITH_IMM || immediate & immediate::RESERVED != 0 {
        return Err(error!(Remote, "the peer sent something that is no piece"));
    }
    let length = length_of(index, lane, completion);
    inbox.arrived(index, immediate::decode(immediate, length))
}

#[inline(always)]
fn deliver_whole(index: usize, lane: &Lane, completion: &ibv_wc, inbox: &mut impl Inbox) -> bool {
    completion.opcode == IBV_WC_RECV_RDMA_WITH_IMM
        && immediate::of_whole(u32::from_be(completion.imm_data)).is_some_and(
            #[inline(always)]
            |(credit, buffer)| {
                inbox.arrived_whole(index, credit, buffer, length_of(index, lane, completion))
            },
        )
}

impl ReceiveQueues {
    /// Also finds out how many credits can follow before the queue is full or one must be signalled.
    #[inline(never)]
    fn post_checked(&mut self, index: usize, number: u32) -> bool {
        let posted = self.post_control(
            index,
            Purpose::Control,
            self.credits.transfer(number),
            false,
        );
        if let Some(lane) = self.lanes.get_mut(index) {
            let unsignalled = lane.posted().wrapping_neg() & lane.batch_mask;
            lane.allow(unsignalled.min(lane.room().saturating_sub(1)));
        }
        posted
    }

    #[inline(never)]
    fn do_chores(&mut self) -> Result<()> {
        self.replenish();
        self.half.has_chores = !self.half.low.is_empty();
        self.half.error.take().map_or(Ok(()), Err)
    }

    /// Posts receives in place of those used, then tells the sender.
    fn replenish(&mut self) {
        for index in self.half.low.iter() {
            let Some(lane) = self.lanes.get_mut(index).filter(|lane| lane.is_working()) else {
                self.half.low.remove(index);
                continue;
            };
            let epoch = lane.epoch;
            let granted = lane
                .immediates
                .wrapping_add(self.resources.shape.depth as u32 - 1);
            let missing = granted.wrapping_sub(lane.granted) as usize;
            lane.granted = granted;
            if let Some(receives) = &mut lane.receives
                && let Err(cause) = lane.end.queue_pair.post_receives(receives, missing)
            {
                self.refused(index, cause);
            }
            let grant = self.resources.control.store_grant(index, epoch, granted);
            if self.post_control(index, Purpose::Control, grant, false) {
                self.half.low.remove(index);
            }
        }
    }
}

impl ReceiveLanes for ReceiveQueues {
    #[inline(always)]
    fn store_credit(&mut self, number: u32, targets: impl ExactSizeIterator<Item = Target>) {
        self.credits.store(number, targets);
    }

    #[inline(always)]
    fn post_credit(&mut self, lane: usize, number: u32, _urgent: bool) -> bool {
        self.post_checked(lane, number)
    }

    #[inline(always)]
    fn offer(&mut self, index: usize, number: u32, target: Target) -> Posted {
        let credit = self.credits.store(number, [target].into_iter());
        let Some(lane) = self.lanes.get_mut(index).filter(|lane| lane.may_post()) else {
            std::hint::cold_path();
            return Posted::of(self.post_checked(index, number), self);
        };
        lane.usual.source.addr = lane.control.0 + u64::from(credit.from);
        lane.usual.work.remote_addr = lane.peer_control.0.wrapping_add(credit.to.into());
        if let Err(cause) = lane.post_usual() {
            self.refused(index, cause);
            return Posted::Refused;
        }
        Posted::Yes
    }

    #[inline(always)]
    fn glance(&mut self, whole: &Whole) -> Glance<(usize, u32)> {
        self.glance_for(
            #[inline(always)]
            |index, lane, completion| {
                let length = match u32::from_be(completion.imm_data)
                    ^ immediate::encode(whole.credit.into(), 0, 1)
                {
                    0 => completion.byte_len,
                    immediate::APART => {
                        std::hint::cold_path();
                        lane.control_memory().read_length(index, lane.immediates)
                    }
                    _ => return None,
                };
                let immediates = lane.immediates.wrapping_add(1);
                let is_usual = completion.opcode == IBV_WC_RECV_RDMA_WITH_IMM
                    && length < whole.below
                    && immediates & lane.batch_mask != 0;
                is_usual.then(|| {
                    lane.immediates = immediates;
                    (index, length)
                })
            },
        )
    }

    #[inline(always)]
    fn poll(&mut self, inbox: &mut impl Inbox) -> Result<()> {
        self.poll_pieces(
            #[inline(always)]
            |index, lane, completion, half| {
                if !deliver_whole(index, lane, completion, inbox)
                    && let Err(error) = deliver(index, lane, completion, inbox)
                {
                    half.on_error(error);
                }
                lane.immediates = lane.immediates.wrapping_add(1);
                if lane.immediates & lane.batch_mask == 0 {
                    half.on_batch_used(index);
                }
            },
        );
        if self.half.has_chores {
            self.do_chores()
        } else {
            Ok(())
        }
    }
}
