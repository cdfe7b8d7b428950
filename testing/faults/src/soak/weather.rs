//! When troubles come and go.

use std::time::{Duration, Instant};

use anyhow::Result;
use rand::RngExt;

use super::ground::{Ground, Trouble};
use super::plan::Dice;

/// From a blink that nothing notices to some seconds, each doubling as likely as the next.
pub fn spell(dice: &mut Dice) -> Duration {
    Duration::from_secs_f64(dice.random_range(-6.0..2.5f64).exp2())
}

#[derive(Default)]
pub struct Weather {
    /// Each with the time of its mending.
    troubles: Vec<(Trouble, Instant)>,
}

impl Weather {
    pub fn worsen(&mut self, ground: &Ground, dice: &mut Dice) -> Result<(Trouble, Duration)> {
        let (trouble, spell) = (Trouble::pick(dice), spell(dice));
        self.troubles.push((trouble, Instant::now() + spell));
        ground.set(trouble, true)?;
        Ok((trouble, spell))
    }

    pub fn mend_what_is_due(&mut self, ground: &Ground) -> Result<()> {
        let now = Instant::now();
        let mut due = self.troubles.extract_if(.., |&mut (_, end)| end <= now);
        due.try_for_each(|(trouble, _)| ground.set(trouble, false))
    }
}
