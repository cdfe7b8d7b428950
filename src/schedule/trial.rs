//! Finds out whether cutting messages pays, by now and then doing the other thing.
//!
//! Each lane's own rate cannot tell. Lanes that all meet in one port, or wait for one processor,
//! look just like lanes on separate paths, yet a message is no sooner there for being cut.

use super::meter::{Load, Mark};

/// Cutting must be this much faster to be worth its pieces.
const GAIN: f64 = 1.15;

/// Each way is measured over this many messages, or twice what is queued.
const MESSAGES: u64 = 4;

/// Messages between trials. The spell grows while trials agree, and further if they are dear:
/// where cutting pays, a whole message may take several times as long.
const FIRST_SPELL: u32 = 64;
const LONGEST_WHOLE_SPELL: u32 = 1024;
const LONGEST_CUT_SPELL: u32 = 4096;

#[derive(Clone, Copy)]
enum Stage {
    Holding,
    /// Measured from the mark, over so many bytes.
    Usual(Mark, u64),
    /// What went the usual way is still being delivered.
    Changing {
        usual: f64,
        until: u64,
    },
    Other {
        usual: f64,
        since: Mark,
        bytes: u64,
    },
}

/// For messages of about one size.
#[derive(Clone, Copy)]
pub struct Trial {
    pays: bool,
    /// Messages before the next trial.
    left: u32,
    spell: u32,
    stage: Stage,
}

impl Trial {
    pub const NEW: Self = Self {
        pays: true,
        left: FIRST_SPELL,
        spell: FIRST_SPELL,
        stage: Stage::Holding,
    };

    pub const TRUSTING: Self = Self {
        left: LONGEST_CUT_SPELL,
        spell: LONGEST_CUT_SPELL,
        ..Self::NEW
    };

    /// Counts a message, if it is settled that it goes whole.
    #[inline]
    pub fn keeps_whole(&mut self) -> bool {
        let whole = !self.pays && self.left > 0;
        if whole {
            self.left -= 1;
        }
        whole
    }

    /// Counts a message, and returns whether it may be cut.
    pub fn cuts(&mut self, size: u32, load: &Load) -> bool {
        let bytes = (MESSAGES * u64::from(size)).max(2 * load.queued_bytes);
        match self.stage {
            Stage::Holding if self.left > 0 => self.left -= 1,
            Stage::Holding => self.stage = Stage::Usual(Mark::at(load), bytes),
            Stage::Usual(since, bytes) => {
                if let Some(usual) = since.rate(load, bytes, 0) {
                    let until = load.delivered_bytes + load.queued_bytes;
                    self.stage = Stage::Changing { usual, until };
                }
            }
            Stage::Changing { .. } => {}
            Stage::Other {
                usual,
                since,
                bytes,
            } => {
                if let Some(other) = since.rate(load, bytes, 0) {
                    self.conclude(usual, other);
                }
            }
        }
        if let Stage::Changing { usual, until } = self.stage
            && load.delivered_bytes >= until
        {
            let since = Mark::at(load);
            self.stage = Stage::Other {
                usual,
                since,
                bytes,
            };
        }
        self.pays == matches!(self.stage, Stage::Holding | Stage::Usual(..))
    }

    fn conclude(&mut self, usual: f64, other: f64) {
        let (cut, whole, longest) = match self.pays {
            true => (usual, other, LONGEST_CUT_SPELL),
            false => (other, usual, LONGEST_WHOLE_SPELL),
        };
        let pays = cut > GAIN * whole;
        let spell = match pays == self.pays {
            true => (4 * self.spell).min(longest),
            false => FIRST_SPELL / 2,
        };
        *self = Self {
            pays,
            left: spell,
            spell,
            stage: Stage::Holding,
        };
    }
}
