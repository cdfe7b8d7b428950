//! One line in the log when something breaks and one when it is mended, however many connections
//! notice and however often it flaps.

use std::collections::BTreeMap;

use crate::clock::{Nanos, SECOND};
use crate::locks::PerProcess;

/// From one line about a subject until it may be said to be broken again.
const PACE: Nanos = 60 * SECOND;

/// A fault that nobody has mentioned for so long may have been mended unseen.
const STALE: Nanos = 10 * SECOND;

static BULLETIN: PerProcess<Bulletin> = PerProcess::new();

#[derive(Default)]
struct Bulletin(BTreeMap<String, Entry>);

struct Entry {
    told_at: Nanos,
    /// `None` once it has been said to be mended.
    mentioned_at: Option<Nanos>,
}

impl Bulletin {
    fn on_broken(&mut self, subject: &str, now: Nanos) -> bool {
        if let Some(entry) = self.0.get_mut(subject) {
            let mentioned_at = entry.mentioned_at.as_mut();
            let is_known = mentioned_at.is_some_and(|at| now < std::mem::replace(at, now) + STALE);
            if is_known || now < entry.told_at + PACE {
                return false;
            }
        }
        let entry = Entry {
            told_at: now,
            mentioned_at: Some(now),
        };
        self.0.insert(subject.into(), entry);
        true
    }

    fn on_mended(&mut self, subject: &str, now: Nanos) -> bool {
        let entry = (self.0.get_mut(subject)).filter(|entry| entry.mentioned_at.is_some());
        let mend = |entry: &mut Entry| (entry.told_at, entry.mentioned_at) = (now, None);
        entry.map(mend).is_some()
    }
}

/// Whether to say so. A caller that goes on asking is told to if the fault outlasts the pace.
pub fn is_newly_broken(subject: &str, now: Nanos) -> bool {
    BULLETIN.lock().on_broken(subject, now)
}

pub fn is_newly_mended(subject: &str, now: Nanos) -> bool {
    BULLETIN.lock().on_mended(subject, now)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_fault_is_told_once_and_so_is_its_end() {
        let mut bulletin = Bulletin::default();
        let told = (0..500).filter(|second| bulletin.on_broken("a", second * SECOND));
        assert_eq!(Vec::from_iter(told), [0]);
        assert!(bulletin.on_broken("b", 500 * SECOND));
        assert!(bulletin.on_mended("a", 500 * SECOND));
        // Another connection is a little slower to go back.
        assert!(!bulletin.on_broken("a", 501 * SECOND));
        assert!(!bulletin.on_mended("a", 501 * SECOND));
    }

    #[test]
    fn a_fault_that_comes_again_is_told_again_at_its_pace() {
        let mut bulletin = Bulletin::default();
        assert!(bulletin.on_broken("a", 0) && bulletin.on_mended("a", SECOND));
        let told = (2..500).filter(|second| bulletin.on_broken("a", second * SECOND));
        assert_eq!(Vec::from_iter(told), [61]);
        assert!(bulletin.on_broken("a", 600 * SECOND), "mended unseen");
    }
}
