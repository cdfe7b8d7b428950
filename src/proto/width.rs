//! How the two halves agree on a connection's width: the number of lanes that it uses.
//!
//! The sender finds room in its own budget and says `Want`. The receiver finds room in its budget
//! and answers `Allow`, which it may later lower. Each `Want` has a higher serial number, so that
//! notes which come late change nothing.

use super::budget::Share;
use super::note::Note;
use super::retry::Repeat;
use crate::clock::{MILLISECOND, Nanos, SECOND};

/// How long a sender that was refused lanes, or had to give them back, does without.
const ABSTINENCE: Nanos = 2 * SECOND;

/// Over this time, a sender that has bytes queued for half of it is busy, and one that has for under
/// an eighth is an idler.
const PERIOD: Nanos = 250 * MILLISECOND;

/// The sender's side.
#[derive(Default)]
pub struct Bid {
    serial: u32,
    /// While the last `Want` is unanswered.
    pub repeat: Option<Repeat>,
    abstains_until: Nanos,
    /// When the period began, and the connection's busy time then.
    period: (Nanos, Nanos),
    /// The share of the last period in which it was busy.
    duty: f64,
}

impl Bid {
    /// `busy` is the time for which the connection has ever had bytes queued.
    pub fn review(&mut self, share: &mut Share, wanted: usize, busy: Nanos, now: Nanos) {
        if now >= self.period.0 + PERIOD {
            self.duty = (busy - self.period.1) as f64 / (now - self.period.0) as f64;
            self.period = (now, busy);
        }
        let held = share.lanes();
        if share.is_called_in(self.duty < 0.125, now) {
            self.abstains_until = now + ABSTINENCE;
            share.claim(0, false, now);
        } else if (wanted < held || wanted > held && now >= self.abstains_until)
            && share.claim(wanted, self.duty >= 0.5, now)
        {
            // What it did with fewer lanes says little.
            (self.duty, self.period) = (1.0, (now, busy));
        }
        if share.lanes() != held {
            self.renew();
        }
    }

    fn renew(&mut self) {
        (self.serial, self.repeat) = (self.serial + 1, Some(Repeat::default()));
    }

    pub fn note(&self, share: &Share) -> Note {
        Note::Want(self.serial, share.lanes())
    }

    /// Returns whether the receiver now has room for all of the share.
    pub fn on_allow(&mut self, share: &mut Share, serial: u32, lanes: usize, now: Nanos) -> bool {
        if serial != self.serial {
            return false;
        }
        self.repeat = None;
        if lanes.max(share.first()) < share.lanes() {
            self.abstains_until = now + ABSTINENCE;
            share.claim(lanes, false, now);
            self.renew();
        }
        true
    }
}

/// The receiver's side.
#[derive(Default)]
pub struct Grant {
    serial: u32,
    /// The pieces that had arrived at the last review, and since when that many.
    progress: (u64, Nanos),
    /// While it has lowered what it allows, and the sender has not said that it knows.
    pub repeat: Option<Repeat>,
}

impl Grant {
    pub fn on_want(&mut self, share: &mut Share, serial: u32, lanes: usize, now: Nanos) {
        if serial > self.serial {
            (self.serial, self.repeat) = (serial, None);
            share.claim(lanes, !self.is_idler(now), now);
        }
    }

    /// A receiver cannot tell how long bytes were queued, but only that none come.
    fn is_idler(&self, now: Nanos) -> bool {
        now >= self.progress.1 + 4 * PERIOD
    }

    /// `pieces` is how many have ever arrived.
    pub fn review(&mut self, share: &mut Share, pieces: u64, now: Nanos) {
        if pieces != self.progress.0 {
            self.progress = (pieces, now);
        }
        if share.is_called_in(self.is_idler(now), now) {
            share.claim(0, false, now);
            self.repeat = Some(Repeat::default());
        }
    }

    pub fn note(&self, share: &Share) -> Note {
        Note::Allow(self.serial, share.lanes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::Budget;

    #[test]
    fn a_receiver_that_gets_nothing_makes_way_for_one_that_does() {
        let budget = Budget::new(10, 1);
        let [mut early, mut late] =
            [0, 1].map(|_| (Grant::default(), Share::new(budget.clone(), 1)));
        let ask = |(grant, share): &mut (Grant, Share), serial: u32, now| {
            grant.review(share, serial.into(), now);
            grant.on_want(share, serial, 4, now);
            share.lanes()
        };
        assert_eq!([ask(&mut early, 1, 0), ask(&mut late, 1, 0)], [4, 1]);
        assert_eq!(ask(&mut early, 1, SECOND / 2), 4);
        assert_eq!(
            [ask(&mut early, 1, SECOND), ask(&mut late, 2, SECOND)],
            [1, 4]
        );
    }
}
