//! What the two halves do alike with their queue pairs.

use std::collections::VecDeque;
use std::io;

use braid_verbs::status_text;
use braid_verbs::sys::*;

use super::batch::CreditBatch;
use super::control::{ControlMemory, Record};
use super::lane::{Lane, Purpose, RequestId, Write};
use super::nic::{Nic, QueuePair};
use crate::clock::{self, MILLISECOND, Nanos};
use crate::lane_set::LaneSet;
use crate::proto::{LaneFailure, LaneId, Lanes, Members, Note, Pulse};

/// Empty while its lane is down.
type Place<Q> = Option<Box<Lane<Q>>>;

/// Either half's.
pub struct QueuePairs<N: Nic> {
    pub(super) lanes: Box<[Place<N::QueuePair>]>,
    pub(super) nic: N,
    pub(super) control: ControlMemory,
    pub(super) failures: Failures,
    /// A receiver's lanes that have used up enough receives to be worth a doorbell.
    pub(super) low: LaneSet,
    pub(super) batch: CreditBatch,
    notes_sent: u64,
    notes_seen: Box<[u64]>,
}

#[derive(Default)]
pub(super) struct Failures(VecDeque<LaneFailure>);

impl Failures {
    #[cold]
    fn add(&mut self, lane: usize, evidence: String, fatal: bool) {
        self.0.push_back(LaneFailure {
            lane,
            evidence,
            fatal,
        });
    }

    /// Part of a chain may be on its way, so it counts as posted and the fence sorts it out.
    #[cold]
    pub fn on_refusal(&mut self, index: usize, lane: &mut Lane<impl QueuePair>, cause: io::Error) {
        lane.stop_working();
        self.add(
            index,
            format!("the device refused a request: {cause}"),
            false,
        );
    }

    /// Completions may have been lost. Later ones are ignored, so that each lane's count covers a first
    /// part of its pieces, as a fence requires.
    #[cold]
    pub fn on_broken_queue(&mut self, lanes: &mut [Place<impl QueuePair>], cause: io::Error) {
        for (index, lane) in lanes.iter_mut().enumerate() {
            let Some(lane) = lane else { continue };
            if lane.is_working() {
                self.add(
                    index,
                    format!("its completion queue cannot be polled: {cause}"),
                    false,
                );
            }
            lane.go_deaf();
        }
    }

    /// Returns the lane of a completion, if it is a success for `purpose`. It deals with any other.
    #[inline]
    pub fn sort<'a, Q: QueuePair>(
        &mut self,
        lanes: &'a mut [Place<Q>],
        completion: &ibv_wc,
        purpose: Purpose,
    ) -> Option<(usize, &'a mut Lane<Q>)> {
        let id = RequestId(completion.wr_id);
        let lane = lanes.get_mut(id.lane())?.as_deref_mut()?;
        if completion.status == IBV_WC_SUCCESS && id.0 as u32 == lane.id_for(purpose) {
            return Some((id.lane(), lane));
        }
        self.on_other(lane, completion);
        None
    }

    #[cold]
    fn on_other(&mut self, lane: &mut Lane<impl QueuePair>, completion: &ibv_wc) {
        let (id, status) = (RequestId(completion.wr_id), completion.status);
        if !lane.owns(id) {
            return;
        }
        if status == IBV_WC_SUCCESS {
            lane.retired = id.position();
            if let Some(sent) = lane.probed_at.take_if(|_| id.is_for(Purpose::Probe)) {
                lane.round_trip = clock::now().saturating_sub(sent).max(1);
            }
            return;
        }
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
            lane.stop_working();
            let (text, vendor) = (status_text(status), completion.vendor_err);
            let evidence = format!("{text} (status {status}, vendor error {vendor})");
            self.add(id.lane(), evidence, fatal);
        }
    }
}

impl<N: Nic> QueuePairs<N> {
    pub fn new(nic: N) -> Self {
        let count = nic.shape().lanes;
        Self {
            lanes: (0..count).map(|_| None).collect(),
            control: nic.control().clone(),
            nic,
            failures: Failures::default(),
            low: LaneSet::EMPTY,
            batch: CreditBatch::default(),
            notes_sent: 0,
            notes_seen: vec![0; count + 1].into(),
        }
    }

    fn on_lanes_changed(&mut self) {
        let members = self
            .lanes
            .iter()
            .flatten()
            .map(|lane| 1 << lane.terms.member);
        (self.nic).set_members_in_use(members.fold(0, |all, member| all | member));
    }

    /// `false` if the lane has no room, or is not working.
    #[inline]
    pub(super) fn post_control(
        &mut self,
        index: usize,
        purpose: Purpose,
        record: Record,
        is_signalled: bool,
    ) -> bool {
        // Credits leave a slot, so that a lane full of them can still be probed.
        let lane = self.lanes[index].as_deref_mut();
        let Some(lane) = lane.filter(|lane| lane.room() > u32::from(!is_signalled)) else {
            return false;
        };
        let write = Write {
            // Only a completion frees slots, so now and then one is asked for.
            is_signalled: is_signalled || lane.posted & lane.batch_mask == 0,
            ..lane.control_write(record, purpose)
        };
        if let Err(cause) = lane.post([write]) {
            self.failures.on_refusal(index, lane, cause);
        }
        true
    }
}

impl<N: Nic> Lanes for QueuePairs<N> {
    type Lane = Box<Lane<N::QueuePair>>;

    const PATIENCE: Nanos = 32 * MILLISECOND;

    #[inline]
    fn now() -> Nanos {
        clock::now()
    }

    fn count(&self) -> usize {
        self.lanes.len()
    }

    fn install(&mut self, id: LaneId, lane: Self::Lane) {
        self.lanes[id.lane] = Some(lane);
        self.on_lanes_changed();
    }

    fn remove(&mut self, lane: usize) -> Option<Self::Lane> {
        self.batch.forget(lane);
        self.lanes[lane].take().inspect(|_| self.on_lanes_changed())
    }

    fn probe(&mut self, index: usize, full: bool) {
        let record = match full {
            true => {
                self.post_control(index, Purpose::Control, Record::EMPTY, true);
                Record::FULL_PROBE
            }
            false => Record::EMPTY,
        };
        let now = clock::now();
        if (self.lanes[index].as_ref()).is_some_and(|lane| lane.probed_at.is_none())
            && self.post_control(index, Purpose::Probe, record, true)
            && let Some(lane) = &mut self.lanes[index]
        {
            lane.probed_at = Some(now);
        }
    }

    fn pulse(&mut self, lane: usize) -> Pulse {
        (self.lanes[lane].as_ref()).map_or_else(Pulse::default, |lane| Pulse {
            heard: lane.retired.into(),
            waiting: lane.posted != lane.retired,
            round_trip: lane.round_trip,
            queueing: 0,
        })
    }

    fn send_note(&mut self, lane: usize, note: &Note) {
        self.notes_sent += 1;
        let record = self.control.store_note(note, self.notes_sent);
        self.post_control(lane, Purpose::Control, record, true);
    }

    fn take_notes(&mut self, into: &mut Vec<Note>) {
        self.control.read_notes(&mut self.notes_seen, into);
    }

    fn on_tick(&mut self) {
        if self.nic.has_died() {
            (self.failures).add(0, "its device has had a fatal error".into(), true);
        }
    }

    #[inline]
    fn has_failures(&self) -> bool {
        !self.failures.0.is_empty()
    }

    fn take_failure(&mut self) -> Option<LaneFailure> {
        self.failures.0.pop_front()
    }

    fn port_changes(&self) -> u64 {
        self.nic.port_changes()
    }

    fn unfit_members(&self) -> Members {
        self.nic.unfit_members()
    }

    fn why_barred(&self) -> Option<&str> {
        self.nic.why_barred()
    }
}
