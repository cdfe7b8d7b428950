//! What the two halves do alike with their queue pairs.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use braid_verbs::sys::*;
use braid_verbs::{Completions, Poller, status_text};

use super::control::{CreditRing, Transfer};
use super::lane::{Lane, Purpose, Request, RequestId};
use super::resources::{Member, Resources};
use crate::clock::{self, MILLISECOND, Nanos};
use crate::lane_table::LaneTable;
use crate::transport::{Glance, LaneFailure, LaneId, Lanes, Note, Pulse};

const POLL_BATCH: usize = 16;

pub trait Chores {
    /// Whether the next poll has more to do than take completions.
    fn has_chores(&self) -> bool {
        false
    }
}

/// `Half` is the state that only a sender or only a receiver has.
pub struct QueuePairs<Half> {
    pub(super) lanes: LaneTable<Lane>,
    pub(super) resources: Arc<Resources>,
    /// For control writes, but a receiver's usual credits.
    spare: Request,
    pub(super) failures: VecDeque<LaneFailure>,
    pub(super) credits: CreditRing,
    /// The first member's completions, and those of the others.
    queue: Poller,
    other_queues: Box<[Poller]>,
    completions: Completions<POLL_BATCH>,
    /// How many of those a glance has left for a poll; negative if the queue is broken. That poll
    /// follows within the call, since it may not look at the queue again and a fence's must.
    kept: i32,
    notes_sent: u64,
    notes_seen: Box<[u64]>,
    pub(super) half: Half,
}

impl<Half> QueuePairs<Half> {
    pub fn new(resources: Arc<Resources>) -> Self
    where
        Half: Default,
    {
        let count = resources.shape.lanes;
        let poller = |member: &Member| Poller::new(&member.completions);
        Self {
            lanes: LaneTable::empty(),
            // SAFETY: the ring and `resources` are kept together.
            credits: unsafe { resources.control.credits() },
            queue: poller(&resources.members[0]),
            other_queues: resources.members[1..].iter().map(poller).collect(),
            kept: 0,
            resources,
            spare: Request::write(),
            failures: VecDeque::new(),
            completions: Completions::default(),
            notes_sent: 0,
            notes_seen: vec![0; count + 1].into(),
            half: Half::default(),
        }
    }

    /// `false` if the lane has no room, or is not working.
    pub(super) fn post_control(
        &mut self,
        index: usize,
        purpose: Purpose,
        transfer: Transfer,
        signalled: bool,
    ) -> bool {
        let Some(lane) = self.lanes.get_mut(index) else {
            return false;
        };
        // Credits leave a slot, so that a lane full of them can still be probed.
        if lane.room() <= u32::from(!signalled) {
            return false;
        }
        // Only a completion frees slots, so now and then one is asked for.
        let signalled = signalled || lane.posted() & lane.batch_mask == 0;

        if let Err(cause) = lane.post_control(&mut self.spare, purpose, transfer, signalled) {
            self.refused(index, cause);
        }
        true
    }

    /// Part of the chain may be on its way, so the request counts as posted and the fence sorts it out.
    #[cold]
    #[inline(never)]
    pub(super) fn refused(&mut self, index: usize, cause: io::Error) {
        if let Some(lane) = self.lanes.get_mut(index) {
            let evidence = format!("the device refused a request: {cause}");
            fail(lane, index, evidence, false, &mut self.failures);
        }
    }

    /// Polls in the hope of one completion, of a piece, which `take` accepts.
    #[inline(always)]
    pub(super) fn glance_for<T>(
        &mut self,
        take: impl FnOnce(usize, &mut Lane, &ibv_wc) -> Option<T>,
    ) -> Glance<T> {
        let count = self.queue.poll(&mut self.completions);
        if count == 0 {
            return Glance::Nothing;
        }
        let completion = &self.completions.entries()[0];
        let id = RequestId(completion.wr_id);
        let index = id.lane();
        if (count as u32 ^ 1) | (completion.status ^ IBV_WC_SUCCESS) == 0
            && let Some(lane) = self.lanes.get_mut(index)
            && lane.awaits(id)
            && let Some(taken) = take(index, lane, completion)
        {
            return Glance::Only(taken);
        }
        std::hint::cold_path();
        self.kept = count;
        Glance::Unsure
    }

    /// Takes all completions, and passes on those of pieces that succeeded.
    #[inline(always)]
    pub(super) fn poll_pieces(
        &mut self,
        mut on_piece: impl FnMut(usize, &mut Lane, &ibv_wc, &mut Half),
    ) {
        let (mut queue, mut others) = (&self.queue, self.other_queues.iter());
        let mut count = std::mem::take(&mut self.kept);
        loop {
            if count == 0 {
                count = queue.poll(&mut self.completions);
            }
            let Some(completions) = self.completions.entries().get(..count as usize) else {
                return queue_broken(count, &mut self.failures);
            };
            for completion in completions {
                let id = RequestId(completion.wr_id);
                let Some(lane) = self.lanes.get_mut(id.lane()) else {
                    continue;
                };
                if completion.status == IBV_WC_SUCCESS && lane.awaits(id) {
                    on_piece(id.lane(), lane, completion, &mut self.half);
                } else if lane.owns(id) {
                    other_completion(lane, id, completion, &mut self.failures);
                }
            }
            if std::mem::take(&mut count) < POLL_BATCH as i32 {
                let Some(other) = others.next() else { return };
                queue = other;
            }
        }
    }
}

#[inline(never)]
fn other_completion(
    lane: &mut Lane,
    id: RequestId,
    completion: &ibv_wc,
    failures: &mut VecDeque<LaneFailure>,
) {
    if completion.status == IBV_WC_SUCCESS {
        lane.retired = id.position();
        if id.is_for(Purpose::Probe)
            && let Some(sent) = lane.probed_at.take()
        {
            lane.round_trip = clock::now().saturating_sub(sent).max(1);
        }
    } else {
        let status = completion.status;
        // These say that the request itself was wrong, so it would fail on any lane.
        let fatal = matches!(
            status,
            IBV_WC_LOC_LEN_ERR
                | IBV_WC_LOC_PROT_ERR
                | IBV_WC_LOC_ACCESS_ERR
                | IBV_WC_REM_ACCESS_ERR
                | IBV_WC_REM_INV_REQ_ERR
        );
        if lane.is_working() || fatal {
            let evidence = format!(
                "{} (status {status}, vendor error {})",
                status_text(status),
                completion.vendor_err
            );
            fail(lane, id.lane(), evidence, fatal, failures);
        }
    }
}

fn fail(
    lane: &mut Lane,
    index: usize,
    evidence: String,
    fatal: bool,
    failures: &mut VecDeque<LaneFailure>,
) {
    lane.leave_work();
    failures.push_back(LaneFailure {
        lane: index,
        evidence,
        fatal,
    });
}

#[cold]
fn queue_broken(code: i32, failures: &mut VecDeque<LaneFailure>) {
    // Completions may have been lost, so no count could be trusted.
    let evidence = format!("its completion queue cannot be polled: the provider returned {code}");
    failures.push_back(LaneFailure {
        lane: 0,
        evidence,
        fatal: true,
    });
}

impl<Half: Chores> Lanes for QueuePairs<Half> {
    type Lane = Lane;

    const COPIES: bool = false;
    const PATIENCE: Nanos = 32 * MILLISECOND;

    #[inline]
    fn now(&self) -> Nanos {
        clock::now()
    }

    fn count(&self) -> usize {
        self.resources.shape.lanes
    }

    fn install(&mut self, id: LaneId, lane: Lane) {
        self.lanes.insert(id.lane, lane);
    }

    fn remove(&mut self, lane: usize) -> Option<Lane> {
        self.lanes.remove(lane)
    }

    /// Destroying is the one way to stop a queue pair that providers agree on. In the error state
    /// ionic drops completions and rxe may never flush a marker.
    fn stop(&mut self, lane: usize) {
        self.lanes.remove(lane);
    }

    fn probe(&mut self, index: usize, full: bool) {
        let Some(lane) = self.lanes.get(index) else {
            return;
        };
        if lane.probed_at.is_some() {
            return;
        }
        let now = clock::now();
        let transfer = if full {
            Transfer::FULL_PROBE
        } else {
            Transfer::EMPTY
        };
        if self.post_control(index, Purpose::Probe, transfer, true)
            && let Some(lane) = self.lanes.get_mut(index)
        {
            lane.probed_at = Some(now);
        }
    }

    fn pulse(&mut self, lane: usize) -> Pulse {
        self.lanes
            .get(lane)
            .map_or_else(Pulse::default, |lane| Pulse {
                heard: lane.retired.into(),
                waiting: lane.posted() != lane.retired,
                round_trip: lane.round_trip,
            })
    }

    fn send_note(&mut self, lane: usize, note: &Note) {
        self.notes_sent += 1;
        let transfer = self.resources.control.store_note(note, self.notes_sent);
        self.post_control(lane, Purpose::Control, transfer, true);
    }

    fn take_notes(&mut self, into: &mut Vec<Note>) {
        self.resources
            .control
            .read_notes(&mut self.notes_seen, into);
    }

    /// Reports the failures that the state of the ports implies.
    fn begin_upkeep(&mut self) {
        let members = &self.resources.members;
        let is_down = |member: &Member| member.port.is_down.load(Ordering::Relaxed);
        if members
            .iter()
            .all(|member| member.port.has_died.load(Ordering::Relaxed))
        {
            let evidence = "its device has had a fatal error".into();
            self.failures.push_back(LaneFailure {
                lane: 0,
                evidence,
                fatal: true,
            });
        }
        // With nowhere else to go, a lane had better wait for its port.
        if !members.iter().any(is_down)
            || members.iter().all(is_down)
            || !members[0].port.settings.failover
        {
            return;
        }
        for index in 0..self.resources.shape.lanes {
            if let Some(lane) = self
                .lanes
                .get_mut(index)
                .filter(|lane| lane.is_working() && is_down(lane.end.member()))
            {
                fail(
                    lane,
                    index,
                    "its port went down".into(),
                    false,
                    &mut self.failures,
                );
            }
        }
    }

    #[inline]
    fn can_glance(&self) -> bool {
        self.kept == 0 && self.other_queues.is_empty() && !self.half.has_chores()
    }

    #[inline]
    fn has_failures(&self) -> bool {
        !self.failures.is_empty()
    }

    fn take_failure(&mut self) -> Option<LaneFailure> {
        self.failures.pop_front()
    }

    fn port_changes(&self) -> u64 {
        self.resources
            .members
            .iter()
            .map(|member| member.port.changes.load(Ordering::Relaxed))
            .sum()
    }
}
