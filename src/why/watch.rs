//! What one process sees of its own halves while a question is out. It costs nothing until then.

use std::collections::{BTreeMap, BTreeSet};

use super::clues::{
    Absence, BusyLink, Clues, End, Fault, Harm, MOMENTS, Stance, Stepper, Stop, Suspect,
};
use super::{WINDOW, Who, choose};
use crate::clock::{MICROSECOND, MILLISECOND, Nanos, SECOND, Stamp};
use crate::proto::Posture;
use crate::telemetry::live::Awaited;
use crate::telemetry::who::shortened;

/// Below this, a link has carried too little to have a speed.
const LEAST_BYTES: u64 = 32 << 10;

/// So much of each piece's time is put down to latency, beside its path's round trip, so that
/// small messages do not make a link slow.
const LATENCY: Nanos = 25 * MICROSECOND;

/// The part of the time that a link must be busy to matter. A tree's links take turns.
const BUSY: f64 = 0.15;

/// A shorter wait may be the collective's own, or the scheduler's.
const STALL: Nanos = 10 * MILLISECOND;

/// Since the question came.
fn moment(nth: usize) -> Nanos {
    (nth + 1) as Nanos * WINDOW / MOMENTS as Nanos
}

/// A half that has waited for so long, in all or at once, tells its peer.
const LONG_WAIT: Nanos = WINDOW / 8;

/// A half's two ends, its own first.
#[derive(Clone, Debug)]
pub struct Link {
    pub ends: [End; 2],
    pub is_sender: bool,
}

impl Link {
    pub fn new(own: Who, device: &str, peer: Who, peer_device: &str, is_sender: bool) -> Self {
        let end = |who, device: &str| End {
            who,
            device: shortened(device),
        };
        let ends = [end(own, device), end(peer, peer_device)];
        Self { ends, is_sender }
    }

    pub fn peer(&self) -> &Who {
        &self.ends[1].who
    }
}

/// How a half's posture began, and how it is now.
struct Seen {
    link: Link,
    first: Posture,
    last: Posture,
    /// The time of the last sample that showed a change.
    moved_at: Option<Nanos>,
    /// How long it has been stalled with a request open.
    waited: Nanos,
    /// Its peer has said that it waits for it.
    is_awaited: bool,
}

impl Seen {
    fn is_still(&self) -> bool {
        self.moved_at.is_none()
    }

    /// Unlike one that came to a stop while it was watched.
    fn is_moving(&self) -> bool {
        self.moved_at > Some(WINDOW / 2)
    }

    fn is_sending(&self) -> bool {
        matches!(self.last.wait, Some((Awaited::Acknowledgement, _))) && !self.last.has_ended
    }

    fn is_stuck(&self) -> bool {
        self.is_still() && self.first.wait.is_some() && self.last.wait.is_some()
    }

    fn fault(&self) -> Option<Fault> {
        let Self {
            first, last, link, ..
        } = self;
        let harm = match last.blocked_for {
            Some(time) if time >= SECOND / 2 && !last.is_forsaken => Harm::Blocked,
            _ if last.is_on_standby => Harm::OnStandby,
            _ if first.lacks_lane && last.lacks_lane => Harm::LacksLane,
            _ => return None,
        };
        let mut ends = link.ends.clone();
        if last.is_down == [false, true] || last.is_down == [false; 2] && !link.is_sender {
            ends.reverse();
        }
        Some(Fault {
            harm,
            ends,
            is_pinned: last.is_down != [false; 2],
            lasted: last.blocked_for.unwrap_or(0),
        })
    }
}

/// The samples in which a link had something in transit.
#[derive(Clone, Copy, Default)]
struct Busy {
    samples: f64,
    /// Its part of its port in those.
    part: f64,
    round_trip: Nanos,
}

pub struct Watch {
    halves: Vec<Seen>,
    samples: u32,
    sampled_at: Nanos,
    tell_at: Nanos,
    /// How long it has been stalled, having sent its part.
    ready: Nanos,
    /// At the moments so far.
    stops: Vec<Option<Stop>>,
    held_up: [bool; MOMENTS],
    /// By each link's two ends.
    busy: BTreeMap<[End; 2], Busy>,
}

impl Watch {
    pub fn new(halves: impl IntoIterator<Item = (Link, Posture)>) -> Self {
        let seen = |(link, first)| Seen {
            link,
            first,
            last: first,
            moved_at: None,
            waited: 0,
            is_awaited: false,
        };
        Self {
            halves: halves.into_iter().map(seen).collect(),
            samples: 0,
            sampled_at: 0,
            tell_at: 0,
            stops: Vec::new(),
            held_up: [false; _],
            ready: 0,
            busy: BTreeMap::new(),
        }
    }

    pub fn on_awaited(&mut self, half: usize) {
        self.halves[half].is_awaited = true;
    }

    /// `postures` are in the order of the halves, and `lasted` is the time since the question came.
    pub fn sample(&mut self, postures: impl IntoIterator<Item = Posture>, lasted: Nanos) {
        self.samples += 1;
        let since = std::mem::replace(&mut self.sampled_at, lasted);
        let stalled_after = |moved_at: Option<Nanos>| {
            lasted.saturating_sub(since.max(moved_at.unwrap_or(0) + STALL))
        };
        for (half, posture) in self.halves.iter_mut().zip(postures) {
            if (half.last.acted_at, half.last.pieces) != (posture.acted_at, posture.pieces) {
                half.moved_at = Some(lasted);
            }
            half.waited += posture.wait.map_or(0, |_| stalled_after(half.moved_at));
            half.last = posture;
        }
        self.sample_links();
        let moved_at = match self.live().any(Seen::is_sending) {
            true => Some(lasted),
            false => self.halves.iter().filter_map(|it| it.moved_at).max(),
        };
        let stance = self.stance(|_| true);
        if stance == Stance::Waiting {
            self.ready += stalled_after(moved_at);
        }
        while let Some(past) = lasted.checked_sub(moment(self.stops.len()))
            && self.stops.len() < MOMENTS
        {
            let stop = Stop {
                is_behind: self.is_behind(stance),
                quiet_for: self.stopped_at(false).age() as i64 - past as i64,
            };
            let is_stalled = lasted - past >= moved_at.unwrap_or(0) + STALL;
            self.held_up[self.stops.len()] = is_stalled && stance == Stance::Waiting;
            self.stops.push(is_stalled.then_some(stop));
        }
    }

    fn sample_links(&mut self) {
        let live = self.halves.iter().filter(|it| !it.last.has_ended);
        let busy = live.filter_map(|it| Some((&it.link.ends, it.last.transit?)));
        for port in Vec::from_iter(BTreeMap::from_iter(busy)).chunk_by(|a, b| a.0[0] == b.0[0]) {
            for &(ends, round_trip) in port {
                let busy = self.busy.entry(ends.clone()).or_default();
                busy.samples += 1.0;
                busy.part += 1.0 / port.len() as f64;
                busy.round_trip = round_trip;
            }
        }
    }

    /// The places of the halves whose peers are to hear that they are awaited. There are some at the start, and
    /// again halfway, when a wait in every step has shown.
    pub fn take_awaited(&mut self) -> Vec<usize> {
        if self.tell_at > self.sampled_at.min(WINDOW / 2) {
            return Vec::new();
        }
        self.tell_at += WINDOW / 2;
        let waited = |it: &Seen| {
            let age = it.last.wait.map_or(0, |(_, since)| since.age());
            Some(it.waited.max(age)).filter(|&time| time >= LONG_WAIT)
        };
        let mut places = choose(self.halves.iter().map(|it| (it.link.peer(), waited(it))));
        places.retain(|&it| waited(&self.halves[it]).is_some());
        places
    }

    fn live(&self) -> impl Iterator<Item = &Seen> + Clone {
        self.halves.iter().filter(|it| !it.last.has_ended)
    }

    fn last_act(&self, only_sends: bool) -> Stamp {
        let halves = self.live().filter(|it| it.link.is_sender || !only_sends);
        halves.map(|it| it.last.acted_at).max().unwrap_or_default()
    }

    /// Receives are posted ahead of the kernel, so sends say more, unless the rank has launched nothing.
    fn stopped_at(&self, is_idle: bool) -> Stamp {
        self.last_act(!is_idle && self.last_act(true) > Stamp::default())
    }

    /// A rank that also receives joins a collective by posting, so it has not if its last act was a send.
    fn is_behind(&self, stance: Stance) -> bool {
        let receives = self
            .live()
            .any(|it| !it.link.is_sender && it.last.acted_at > Stamp::default());
        stance == Stance::Idle && receives && self.last_act(true) == self.last_act(false)
    }

    /// By the waits of the halves that count.
    fn stance(&self, counts: impl Fn(&Seen) -> bool) -> Stance {
        let sent_at = self.last_act(true);
        let waits = self
            .live()
            .filter(|it| counts(it))
            .filter_map(|it| it.last.wait);
        let stance = |wait| match wait {
            (Awaited::Data, posted_at) if posted_at > sent_at => Stance::Mute,
            _ => Stance::Waiting,
        };
        waits.map(stance).max().unwrap_or(Stance::Idle)
    }

    /// `age` gives the time since a stamp.
    pub fn finish(
        &self,
        who: &Who,
        has_mates: bool,
        lasted: Nanos,
        age: impl Fn(Stamp) -> Nanos,
    ) -> Clues {
        let forsaken = self.halves.iter().filter(|it| it.last.is_forsaken);
        let mut clues = Clues {
            answered: 1,
            waiting: self.live().any(Seen::is_stuck).into(),
            moving: self.live().any(|it| it.is_moving()).into(),
            absent: Vec::from_iter(forsaken.map(|it| (Absence::Dead, it.link.peer().clone()))),
            faults: self.live().filter_map(Seen::fault).collect(),
            ..Clues::default()
        };
        // A half with something of its own under way is waiting for the network, whatever its peer thinks.
        let mut owing = self
            .live()
            .filter(|it| it.is_awaited && it.is_still() && it.last.wait.is_none());
        let stance = match self.halves.is_empty() {
            true => Stance::Unseen,
            false => self.stance(Seen::is_stuck),
        };
        let owing = owing.next();
        if owing.is_some()
            || has_mates && stance != Stance::Waiting && self.live().all(Seen::is_still)
        {
            clues.suspects.push(Suspect {
                who: who.clone(),
                stance,
                awaited_on: owing.map_or_else(String::new, |it| it.link.ends[0].device.clone()),
                has_mates,
                is_behind: self.is_behind(stance),
                quiet_for: age(self.stopped_at(stance == Stance::Idle && !has_mates)) as i64
                    - lasted as i64,
                slack: 0,
            });
        }
        let ready = (100 * self.ready / self.sampled_at.max(1)) as u8;
        if clues.moving > 0 {
            clues.held_up = self.held_up;
            clues.steppers.push(Stepper {
                who: who.clone(),
                ready,
                is_awaited: self.live().any(|it| it.is_awaited),
                stops: std::array::from_fn(|it| *self.stops.get(it)?),
                has_mates,
            });
        }
        let has_moved =
            |sends| (self.live()).any(|it| it.link.is_sender == sends && it.is_moving());
        if has_moved(true) && has_moved(false) {
            clues.readiness.insert(ready, 1);
        }
        self.time_links(&mut clues, lasted);
        let mut bounded = Clues::default();
        bounded.add(clues, 0, 0);
        bounded
    }

    fn time_links(&self, clues: &mut Clues, lasted: Nanos) {
        let mut carried = BTreeMap::<_, (u64, u64, bool, bool)>::new();
        // Within a machine, a link may be many times as fast as any wire.
        let leaves =
            |it: &&Seen| it.link.is_sender && it.link.ends[0].who.host != it.link.peer().host;
        for half in self.live().filter(leaves) {
            let (bytes, pieces, is_moving, is_sending) =
                carried.entry(&half.link.ends).or_default();
            *bytes += half.last.bytes.saturating_sub(half.first.bytes);
            *pieces += half.last.pieces.saturating_sub(half.first.pieces);
            *is_moving |= half.is_moving();
            *is_sending |= half.is_sending();
        }
        for (ends, (bytes, pieces, is_moving, is_sending)) in carried {
            let busy = self.busy.get(ends).copied().unwrap_or_default();
            let time = |samples: f64| samples / f64::from(self.samples.max(1)) * lasted as f64;
            let latency = pieces as f64 * (LATENCY + busy.round_trip) as f64;
            let load = (time(busy.samples) - latency) / lasted as f64;
            let is_busy = load >= BUSY;
            // One that was never seen busy may have been so between two samples.
            let speed = bytes as f64 / time(if busy.part > 0.0 { busy.part } else { 1.0 }) * 1e9;
            let is_timed = is_moving && (bytes >= LEAST_BYTES || is_busy && bytes > 0);
            if is_timed {
                *clues.speeds.entry((2.0 * speed.log2()) as u8).or_default() += 1;
            }
            if is_timed && is_busy || is_sending && !is_moving {
                let (ends, speed) = (ends.clone(), is_moving.then_some(speed as u64));
                clues.busy_links.push(BusyLink {
                    ends,
                    speed,
                    is_saturated: load >= 0.5,
                });
            }
        }
        let peers = |sends| {
            let moved = self
                .live()
                .filter(|it| it.link.is_sender == sends && !it.is_still());
            BTreeSet::from_iter(moved.map(|it| it.link.peer())).len() as u32
        };
        clues.funnel = peers(false) / peers(true).max(1);
    }
}
