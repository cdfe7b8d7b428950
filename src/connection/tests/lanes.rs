//! Lanes that do what a test tells them to, also what no transport should.

use std::collections::VecDeque;

use crate::clock::{Nanos, SECOND};
use crate::error::Result;
use crate::transport::{
    Announcement, Credit, Inbox, LaneFailure, LaneId, Lanes, Message, Note, Pulse, ReceiveLanes,
    SendLanes, Target,
};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Posts {
    #[default]
    Taken,
    Refused,
    FindNoRoom,
}

#[derive(Default)]
pub struct Scripted {
    pub now: Nanos,
    pub posts: Posts,
    /// The lane of each delivery that the next poll reports.
    pub deliveries: Vec<usize>,
    /// For each lane, the pieces that have been posted and delivered.
    counts: Vec<[u64; 2]>,
    /// Each is answered by an empty message at the next poll.
    credits: Vec<u32>,
    failures: VecDeque<LaneFailure>,
}

impl Scripted {
    pub fn new(lanes: usize) -> Self {
        Self {
            counts: vec![[0; 2]; lanes],
            ..Self::default()
        }
    }

    pub fn deliver_one_each(&mut self) {
        for (lane, [posted, delivered]) in self.counts.iter_mut().enumerate() {
            if delivered < posted {
                *delivered += 1;
                self.deliveries.push(lane);
            }
        }
    }

    fn has_room(&mut self, lane: usize) -> bool {
        if self.posts == Posts::Refused {
            self.failures.push_back(LaneFailure {
                lane,
                evidence: "refused".into(),
                fatal: false,
            });
        }
        self.posts != Posts::FindNoRoom
    }
}

impl Lanes for Scripted {
    type Lane = ();

    const COPIES: bool = false;
    const PATIENCE: Nanos = SECOND;

    fn now(&self) -> Nanos {
        self.now
    }

    fn count(&self) -> usize {
        self.counts.len()
    }

    fn install(&mut self, _: LaneId, _: ()) {}

    fn remove(&mut self, _: usize) -> Option<()> {
        None
    }

    fn stop(&mut self, _: usize) {}

    fn probe(&mut self, _: usize, _: bool) {}

    fn pulse(&mut self, lane: usize) -> Pulse {
        let [posted, delivered] = self.counts[lane];
        Pulse {
            heard: delivered,
            waiting: delivered < posted,
            round_trip: 0,
        }
    }

    fn send_note(&mut self, _: usize, _: &Note) {}

    fn take_notes(&mut self, _: &mut Vec<Note>) {}

    fn has_failures(&self) -> bool {
        !self.failures.is_empty()
    }

    fn take_failure(&mut self) -> Option<LaneFailure> {
        self.failures.pop_front()
    }
}

impl SendLanes for Scripted {
    /// Every credit is here, for one buffer of any size.
    fn credit(&self, _: u32, into: &mut Credit) -> bool {
        *into = Credit::from_iter([Target {
            size: u32::MAX,
            ..Target::default()
        }]);
        true
    }

    fn post(&mut self, lane: usize, _: &Message, _: u32, _: u32) -> bool {
        let has_room = self.has_room(lane);
        self.counts[lane][0] += u64::from(has_room);
        has_room
    }

    fn poll(&mut self, mut delivered: impl FnMut(usize, Nanos)) {
        for lane in self.deliveries.drain(..) {
            delivered(lane, self.now);
        }
    }
}

impl ReceiveLanes for Scripted {
    fn store_credit(&mut self, _: u32, _: impl ExactSizeIterator<Item = Target>) {}

    fn post_credit(&mut self, lane: usize, number: u32, _: bool) -> bool {
        let has_room = self.has_room(lane);
        self.credits.extend(has_room.then_some(number));
        has_room
    }

    fn poll(&mut self, inbox: &mut impl Inbox) -> Result<()> {
        self.credits.drain(..).try_for_each(|credit| {
            let piece = Announcement {
                credit: credit as u16,
                buffer: 0,
                pieces: 1,
                length: 0,
            };
            inbox.arrived(0, piece)
        })
    }
}
