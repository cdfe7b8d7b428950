//! Whether a message that travels alone arrives sooner for being shared out.
//!
//! The lanes' rates cannot say: lanes behind one bottleneck, such as the port, each show a part of its
//! rate while they work together. So each way is timed, and the one that loses is tried again.

use super::meter::Load;
use crate::clock::Nanos;

/// The most messages between trials. One of sharing risks little, and one of a whole message
/// several messages' time.
const SHARING_PACE: u32 = 64;
const WHOLE_PACE: u32 = 1024;

/// The first trial waits for so many, while the rates settle.
const FIRST_TRIAL: u32 = 16;

/// What is known of one size.
#[derive(Clone, Copy, Default)]
struct Verdict {
    size: u32,
    goes_whole: bool,
    /// What that way takes. It is quick to fall and slow to rise, since a late poll can only add.
    time: Nanos,
    /// Messages since the last trial, and from that to the next.
    age: u32,
    pace: u32,
}

#[derive(Clone, Copy)]
struct Flight {
    size: u32,
    is_whole: bool,
    /// The connection's, at the start.
    delivered_bytes: u64,
}

#[derive(Default)]
pub struct Payoff {
    /// By the size's highest bit. A job repeats its sizes.
    verdicts: [Verdict; 32],
    flight: Option<Flight>,
}

impl Payoff {
    /// For a message that finds the connection idle. Returns whether it goes whole.
    #[inline]
    pub fn begin(&mut self, size: u32, load: &Load) -> bool {
        let verdict = &mut self.verdicts[size.ilog2() as usize];
        if verdict.size != size {
            *verdict = Verdict {
                size,
                pace: FIRST_TRIAL,
                ..Verdict::default()
            };
        }
        verdict.age = verdict.age.saturating_add(1);
        // Sharing is the safe way, so it goes on until one such message has been timed.
        let is_whole = match verdict.goes_whole {
            true => verdict.age <= verdict.pace,
            false => verdict.age > verdict.pace && verdict.time > 0,
        };
        if is_whole && !verdict.goes_whole {
            (verdict.age, verdict.pace) = (0, (8 * verdict.pace).clamp(FIRST_TRIAL, WHOLE_PACE));
        }
        self.flight = Some(Flight {
            size,
            is_whole,
            delivered_bytes: load.delivered_bytes,
        });
        is_whole
    }

    /// The connection has fallen idle. Sharing must save an eighth, and `cost`.
    #[inline]
    pub fn end(&mut self, load: &Load, is_prompt: bool, cost: Nanos) {
        let was_alone =
            |it: &Flight| load.delivered_bytes - it.delivered_bytes == u64::from(it.size);
        let Some(flight) = self.flight.take().filter(was_alone).filter(|_| is_prompt) else {
            return;
        };
        let verdict = &mut self.verdicts[flight.size.ilog2() as usize];
        let (took, usual) = (load.polled_at.saturating_sub(load.busy_since), verdict.time);
        if flight.is_whole == verdict.goes_whole {
            verdict.time = match (1..took).contains(&usual) {
                true => usual + (took - usual).min(usual) / 4,
                false => took,
            };
            return;
        }
        let [whole, shared] = if flight.is_whole {
            [took, usual]
        } else {
            [usual, took]
        };
        if (whole <= shared + shared / 8 + cost) == flight.is_whole {
            // A verdict from one message is put to the test at once.
            (verdict.goes_whole, verdict.time) = (flight.is_whole, took);
            (verdict.age, verdict.pace) = (0, if flight.is_whole { 1 } else { FIRST_TRIAL });
        } else if verdict.goes_whole {
            (verdict.age, verdict.pace) = (0, (2 * verdict.pace).min(SHARING_PACE));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of so many messages go whole, where the two ways take these times.
    fn wholes(payoff: &mut Payoff, messages: usize, [whole, shared]: [Nanos; 2]) -> usize {
        let mut load = Load::default();
        let send = |_: &usize| {
            let is_whole = payoff.begin(4096, &load);
            load.on_queued(4096, 0);
            load.on_delivered(4096, if is_whole { whole } else { shared });
            payoff.end(&load, true, 0);
            is_whole
        };
        (0..messages).filter(send).count()
    }

    #[test]
    fn the_quicker_way_is_taken_and_a_change_is_soon_followed() {
        let mut payoff = Payoff::default();
        assert_eq!(wholes(&mut payoff, 2000, [4000, 1000]), 3);
        assert!(wholes(&mut payoff, 3000, [1000, 1000]) > 2000);
        assert!(wholes(&mut payoff, 1000, [1000, 1000]) > 980);
        assert!(wholes(&mut payoff, 1000, [4000, 1000]) <= SHARING_PACE as usize + 3);
    }

    #[test]
    fn a_pause_of_the_host_misleads_for_two_messages() {
        let mut payoff = Payoff::default();
        wholes(&mut payoff, FIRST_TRIAL as usize, [4000, 1_000_000]);
        assert_eq!(wholes(&mut payoff, 16, [4000, 1000]), 2);
    }

    #[test]
    fn a_verdict_that_cannot_be_tested_lapses() {
        let (mut payoff, load) = (Payoff::default(), Load::default());
        wholes(&mut payoff, 1000, [1000, 1000]);
        let in_company = (0..1000).filter(|_| payoff.begin(4096, &load));
        assert!(in_company.count() <= SHARING_PACE as usize);
    }
}
