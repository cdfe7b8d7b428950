//! What the two halves do alike with their queue pairs.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use arrayvec::ArrayVec;
use braid_verbs::sys::*;
use braid_verbs::{CompletionQueue, status_text};

use super::control::Transfer;
use super::lane::{Lane, Purpose, RequestId};
use super::resources::{Member, Resources};
use crate::clock::{self, MILLISECOND, Nanos};
use crate::limits::MAX_MEMBERS;
use crate::transport::{LaneFailure, LaneId, Lanes, Note, Pulse};

const POLL_BATCH: usize = 16;

/// Work requests are large and mostly zero, so they are made once and only their few fields change.
pub(super) struct Chain {
    requests: [ibv_send_wr; 2],
    sources: [ibv_sge; 2],
}

// SAFETY: its pointers are set before each post and point only into itself.
unsafe impl Send for Chain {}
// SAFETY: nothing is read through a shared reference.
unsafe impl Sync for Chain {}

/// One RDMA write.
#[derive(Clone, Copy)]
pub(super) struct Write {
    pub source: ibv_sge,
    pub target: (u64, u32),
    pub immediate: Option<u32>,
    pub signalled: bool,
    /// The source's length, or 0 if the processor must not read it.
    pub readable: u32,
}

impl Chain {
    #[inline(always)]
    fn fill(&mut self, index: usize, lane: &mut Lane, purpose: Purpose, write: Write) {
        lane.posted = lane.posted.wrapping_add(1);
        self.sources[index] = write.source;
        let request = &mut self.requests[index];
        request.wr_id = lane.request_id(purpose).0;
        request.sg_list = &raw mut self.sources[index];
        // To some NICs an entry of length 0 means 2 GiB.
        request.num_sge = (write.source.length > 0).into();
        (request.remote_addr, request.rkey) = write.target;
        request.opcode = IBV_WR_RDMA_WRITE;
        if let Some(immediate) = write.immediate {
            request.opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
            request.imm_data = immediate.to_be();
        }
        let inline = (1..=lane.inline_limit).contains(&write.readable);
        request.send_flags = if inline { IBV_SEND_INLINE } else { 0 };
        if write.signalled {
            request.send_flags |= IBV_SEND_SIGNALED;
        }
    }

    /// Posts `last`, after `first` if there is one, with one doorbell. Sources are registered, and
    /// the connection keeps them so until the write completes or the lane is gone.
    #[inline(always)]
    pub fn post(
        &mut self,
        lane: &mut Lane,
        purpose: Purpose,
        first: Option<Write>,
        last: Write,
    ) -> io::Result<()> {
        if let Some(first) = first {
            self.fill(0, lane, Purpose::Control, first);
        }
        self.fill(1, lane, purpose, last);
        let requests = self.requests.as_mut_ptr();
        // SAFETY: both requests are filled in if they are used, the second ends the list, and the
        // memory that they name stays registered as said above.
        unsafe {
            if first.is_some() {
                (*requests).next = requests.add(1);
            }
            lane.end
                .queue_pair
                .post_send(requests.add(first.is_none().into()))
        }
    }
}

impl Write {
    #[inline]
    pub fn of_control(lane: &Lane, transfer: Transfer, signalled: bool) -> Self {
        let addr = lane.control.0 + u64::from(transfer.from);
        Self {
            source: ibv_sge {
                addr,
                length: transfer.length,
                lkey: lane.control.1,
            },
            target: (
                lane.peer_control.0.wrapping_add(transfer.to.into()),
                lane.peer_control.1,
            ),
            immediate: None,
            signalled,
            readable: transfer.length,
        }
    }
}

/// `Half` is the state that only a sender or only a receiver has.
pub struct QueuePairs<Half> {
    pub(super) lanes: Box<[Option<Lane>]>,
    pub(super) resources: Arc<Resources>,
    pub(super) chain: Chain,
    pub(super) failures: VecDeque<LaneFailure>,
    /// One for each member.
    queues: ArrayVec<Arc<CompletionQueue>, MAX_MEMBERS>,
    completions: [ibv_wc; POLL_BATCH],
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
        Self {
            lanes: (0..count).map(|_| None).collect(),
            queues: resources
                .members
                .iter()
                .map(|member| member.completions.clone())
                .collect(),
            resources,
            chain: Chain {
                requests: Default::default(),
                sources: Default::default(),
            },
            failures: VecDeque::new(),
            completions: Default::default(),
            notes_sent: 0,
            notes_seen: vec![0; count + 1].into(),
            half: Half::default(),
        }
    }

    /// `false` if the lane has no room, or is not working.
    #[inline(always)]
    pub(super) fn post_control(
        &mut self,
        index: usize,
        purpose: Purpose,
        transfer: Transfer,
        signalled: bool,
    ) -> bool {
        let Some(lane) = &mut self.lanes[index] else {
            return false;
        };
        // Credits leave a slot, so that a lane full of them can still be probed.
        if !lane.has_room(1 + u32::from(!signalled)) {
            return false;
        }
        // Only a completion frees slots, so now and then one is asked for.
        let signalled = signalled || lane.posted & lane.batch_mask == 0;
        let write = Write::of_control(lane, transfer, signalled);
        if let Err(cause) = self.chain.post(lane, purpose, None, write) {
            refused(lane, index, cause, &mut self.failures);
        }
        true
    }

    /// Takes all completions, and passes on the successful ones that are for `wanted`.
    #[inline(always)]
    pub(super) fn poll_for(
        &mut self,
        wanted: Purpose,
        mut on_success: impl FnMut(usize, &mut Lane, &ibv_wc, &mut Half),
    ) {
        let mut member = 0;
        while let Some(queue) = self.queues.get(member) {
            let completions = match queue.poll(&mut self.completions) {
                Ok(completions) => completions,
                Err(cause) => return queue_broken(cause, &mut self.failures),
            };
            member += usize::from(completions.len() < POLL_BATCH);
            for completion in completions {
                let id = RequestId(completion.wr_id);
                let Some(Some(lane)) = self.lanes.get_mut(id.lane()) else {
                    continue;
                };
                if completion.status == IBV_WC_SUCCESS && lane.made(id, wanted) {
                    on_success(id.lane(), lane, completion, &mut self.half);
                } else if lane.owns(id) {
                    other_completion(lane, id, completion, &mut self.failures);
                }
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

/// Part of the chain may be on its way, so the request counts as posted and the fence sorts it out.
#[cold]
pub(super) fn refused(
    lane: &mut Lane,
    index: usize,
    cause: io::Error,
    failures: &mut VecDeque<LaneFailure>,
) {
    fail(
        lane,
        index,
        format!("the device refused a request: {cause}"),
        false,
        failures,
    );
}

#[cold]
fn queue_broken(cause: io::Error, failures: &mut VecDeque<LaneFailure>) {
    // Completions may have been lost, so no count could be trusted.
    let evidence = format!("its completion queue cannot be polled: {cause}");
    failures.push_back(LaneFailure {
        lane: 0,
        evidence,
        fatal: true,
    });
}

impl<Half> Lanes for QueuePairs<Half> {
    type Lane = Lane;

    const COPIES: bool = false;
    const PATIENCE: Nanos = 32 * MILLISECOND;

    #[inline]
    fn now(&self) -> Nanos {
        clock::now()
    }

    fn count(&self) -> usize {
        self.lanes.len()
    }

    fn install(&mut self, id: LaneId, lane: Lane) {
        self.lanes[id.lane] = Some(lane);
    }

    fn remove(&mut self, lane: usize) -> Option<Lane> {
        self.lanes[lane].take()
    }

    /// Destroying is the one way to stop a queue pair that providers agree on. In the error state
    /// ionic drops completions and rxe may never flush a marker.
    fn stop(&mut self, lane: usize) {
        self.lanes[lane] = None;
    }

    fn probe(&mut self, index: usize, full: bool) {
        let Some(lane) = &self.lanes[index] else {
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
            && let Some(lane) = &mut self.lanes[index]
        {
            lane.probed_at = Some(now);
        }
    }

    fn pulse(&mut self, lane: usize) -> Pulse {
        self.lanes[lane]
            .as_ref()
            .map_or_else(Pulse::default, |lane| Pulse {
                heard: lane.retired.into(),
                waiting: lane.posted != lane.retired,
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

    fn check_ports(&mut self) {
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
        for (index, lane) in self.lanes.iter_mut().enumerate() {
            if let Some(lane) = lane
                .as_mut()
                .filter(|lane| lane.is_working() && is_down(&members[lane.member]))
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
