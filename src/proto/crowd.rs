//! What the silences of many lanes say together.
//!
//! One lane that is silent may be very slow. But slow lanes come out of their silences at scattered
//! times, so if many are silent and none comes out, they are dead.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::clock::Nanos;

/// A silence is long once it has lasted this fraction of what a slow lane's could.
pub const LONG: Nanos = 8;

/// The verdict waits until so many would have come out, were all as slow as lanes can be.
const EXPECTED: Nanos = 12;

/// Counts its lane among the silent ones while it is held.
pub type Member = Arc<()>;

/// The lanes between two NICs.
#[derive(Debug, Default)]
pub struct Crowd {
    silent: Member,
    revived_at: AtomicU64,
    /// How long that lane had been silent.
    revived_after: AtomicU64,
}

impl Crowd {
    pub fn join(&self) -> Member {
        self.silent.clone()
    }

    /// A lane has been heard after a long silence.
    pub fn on_revived(&self, now: Nanos, silence: Nanos) {
        self.revived_after.store(silence, Relaxed);
        self.revived_at.fetch_max(now, Relaxed);
    }

    /// The silence that a lane last came out of, if that was after `since`.
    pub fn outlasted(&self, since: Nanos) -> Nanos {
        match self.revived_at.load(Relaxed) > since {
            true => self.revived_after.load(Relaxed),
            false => 0,
        }
    }

    /// What is left of the `leeway` of a lane that has been silent `since` then.
    pub fn shorten(&self, leeway: Nanos, since: Nanos) -> Nanos {
        let silent = Arc::strong_count(&self.silent) as Nanos - 1;
        match self.revived_at.load(Relaxed) > since {
            true => leeway,
            false => leeway.min(leeway / LONG + leeway / silent.max(1) * EXPECTED),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_many_lanes_of_which_none_comes_out_get_less_leeway() {
        let crowd = Crowd::default();
        let among = |count| {
            let _members = Vec::from_iter((0..count).map(|_| crowd.join()));
            crowd.shorten(4800, 10)
        };
        assert_eq!([0, 12, 96].map(among), [4800, 4800, 1200]);
        crowd.on_revived(10, 7);
        assert_eq!(among(96), 1200);
        crowd.on_revived(11, 7);
        assert_eq!(among(96), 4800);
        assert_eq!([10, 11].map(|since| crowd.outlasted(since)), [7, 0]);
    }
}
