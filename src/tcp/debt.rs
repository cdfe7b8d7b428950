//! When the receiver replies. A reply is a packet and a system call at each end, so it waits until
//! it matters.

use super::frame::{Header, WINDOW_BYTES};
use crate::clock::{MICROSECOND, Nanos};
use crate::proto::{FIRST_CREDIT, MAX_COPIES};

/// How long a credit that the sender probably does not need may wait for company.
const CREDIT_DELAY: Nanos = 200 * MICROSECOND;

/// How long what the sender will need may wait, while it has other work.
const PIPELINE_DELAY: Nanos = 100 * MICROSECOND;

/// With nothing arriving for this long, the sender may have no other work after all.
const LULL: Nanos = 20 * MICROSECOND;

#[derive(Debug, PartialEq, Eq)]
pub enum Reply {
    /// The sender can do without it for now.
    Unneeded,
    /// It may wait for the host's next call. This is the time.
    Soon(Nanos),
    Due,
}

/// The credits and acknowledgements that the sender has not been sent.
#[derive(Default)]
pub struct Debt {
    /// Those of them that it waits for, or soon will.
    pressing: u32,
    /// How many of those may wait. It is 0 unless pieces are arriving one after another.
    may_wait: u32,
    has_credits: bool,
    frames: usize,
    /// Of copied messages.
    bytes: u32,
    /// When it was first weighed, and when a lull was first seen.
    since: Option<Nanos>,
    lull_since: Option<Nanos>,
    /// The last poll found nothing, so a reply would hold nothing up.
    is_idle: bool,
    /// The newest credit that has been queued, and that has been sent.
    newest: u32,
    told: u32,
    /// Every credit after this one belongs to a receive that is still open.
    used: u32,
}

impl Debt {
    pub fn new() -> Self {
        let none = FIRST_CREDIT - 1;
        Self {
            newest: none,
            told: none,
            used: none,
            ..Self::default()
        }
    }

    pub fn on_credit(&mut self, number: u32, urgent: bool) {
        // One that is not the next was lost with its lane, and holds up all that follow it.
        if number != self.newest.wrapping_add(1) {
            self.may_wait = 0;
        }
        (self.newest, self.has_credits, self.is_idle) = (number, true, false);
        if urgent {
            self.pressing += 1;
        } else {
            // A message that came early may have finished it.
            self.on_used(number);
        }
        self.frames += 1;
    }

    pub fn on_piece(&mut self, header: &Header) {
        self.frames += 1;
        if !header.is_awaited() {
            self.bytes = self.bytes.saturating_add(header.length.get());
            self.on_used(self.newest);
            self.may_wait = 0;
            return;
        }
        self.on_used(header.credit.get());
        self.pressing += 1;
        // Each message owes an acknowledgement and a credit, so this replies when the sender has used
        // half of the credits that it holds. They are open receives too, so the host will call again.
        let held = self.told.wrapping_sub(self.used) as i32;
        self.may_wait = match header.is_pipelined() {
            true => 2 * held.max(0) as u32,
            false => 0,
        };
    }

    fn on_used(&mut self, credit: u32) {
        if credit.wrapping_sub(self.used) as i32 > 0 {
            self.used = credit;
        }
    }

    pub fn on_poll(&mut self, has_read: bool) {
        self.is_idle = !has_read;
        if has_read {
            self.lull_since = None;
        }
    }

    /// Makes a reply due at once.
    pub fn call_in(&mut self) {
        (self.pressing, self.may_wait) = (self.pressing + 1, 0);
    }

    pub fn weigh(&mut self, clock: impl FnOnce() -> Nanos) -> Reply {
        let is_pressing = self.pressing > 0;
        // The sender's window is refilled well before it runs dry.
        let refills = self.frames >= MAX_COPIES / 2 || self.bytes >= WINDOW_BYTES / 4;
        if refills || is_pressing && self.pressing >= self.may_wait {
            return Reply::Due;
        } else if !(is_pressing || self.has_credits && self.is_idle) {
            return Reply::Unneeded;
        }
        let now = clock();
        let age = now - *self.since.get_or_insert(now);
        let lull = match self.is_idle {
            true => now - *self.lull_since.get_or_insert(now),
            false => 0,
        };
        match is_pressing {
            true if age < PIPELINE_DELAY && lull < LULL => Reply::Soon(now),
            false if age < CREDIT_DELAY => Reply::Unneeded,
            _ => Reply::Due,
        }
    }

    /// A reply has left.
    pub fn settle(&mut self) {
        *self = Self {
            may_wait: self.may_wait,
            newest: self.newest,
            told: self.newest,
            used: self.used,
            ..Self::default()
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::Message;
    use crate::tcp::frame::Destination;

    const SOON: Reply = Reply::Soon(0);

    /// The sender has been told of this many receives.
    fn told(receives: u32) -> Debt {
        let mut debt = Debt::new();
        (0..receives).for_each(|index| debt.on_credit(FIRST_CREDIT + index, true));
        assert_eq!(debt.weigh(|| 0), Reply::Due);
        debt.settle();
        debt
    }

    fn arrive(debt: &mut Debt, receive: u32, pipelined: bool) -> Reply {
        let message = Message {
            destination: Destination {
                credit: FIRST_CREDIT + receive,
                ..Destination::default()
            },
            ..Message::default()
        };
        debt.on_piece(&Header::of_piece(&message, 0, 1).pipelined(pipelined));
        debt.on_poll(true);
        debt.weigh(|| 0)
    }

    #[test]
    fn a_sender_with_nothing_else_to_do_is_answered_at_once() {
        assert_eq!(arrive(&mut told(8), 0, false), Reply::Due);
        assert_eq!(arrive(&mut told(2), 1, true), Reply::Due);
    }

    #[test]
    fn a_pipeline_is_answered_before_it_runs_out_of_credits() {
        let mut debt = told(8);
        let replies = [0, 1, 2, 3, 4].map(|receive| {
            let reply = arrive(&mut debt, receive, true);
            debt.on_credit(FIRST_CREDIT + 8 + receive, true);
            reply
        });
        assert_eq!(replies, [SOON, SOON, SOON, SOON, Reply::Due]);
    }

    #[test]
    fn waiting_ends_with_a_lull_an_age_or_a_lost_credit() {
        let endings: [fn(&mut Debt) -> Nanos; 3] = [
            |debt| {
                debt.on_poll(false);
                assert_eq!(debt.weigh(|| 0), SOON);
                LULL
            },
            |_| PIPELINE_DELAY,
            |debt| {
                debt.on_credit(FIRST_CREDIT + 3, true);
                0
            },
        ];
        for ending in endings {
            let mut debt = told(8);
            assert_eq!(arrive(&mut debt, 0, true), SOON);
            let now = ending(&mut debt);
            assert_eq!(debt.weigh(|| now), Reply::Due);
        }
    }

    #[test]
    fn a_small_credit_waits_for_an_idle_spell() {
        let mut debt = Debt::new();
        debt.on_credit(FIRST_CREDIT, false);
        debt.on_poll(false);
        assert_eq!(debt.weigh(|| 0), Reply::Unneeded);
        assert_eq!(debt.weigh(|| CREDIT_DELAY), Reply::Due);
    }
}
