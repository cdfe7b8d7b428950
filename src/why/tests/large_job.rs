//! A question in a job of 16,000 ranks, under a virtual clock. The desk's threads and sockets are modelled.

use std::collections::BTreeMap;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{Half, clues_of, who};
use crate::clock::{MICROSECOND, Nanos, SECOND};
use crate::telemetry::live::Awaited;
use crate::why::verdict::judge;
use crate::why::{Absence, Cause, Inquiry, Question, Reply, Verdict, WINDOW, choose};

const RANKS: usize = 16_000;
const EACH: usize = 8;

/// The command itself takes part under this number.
const COMMAND: usize = RANKS;

#[derive(Clone, Copy, Debug)]
enum Pattern {
    /// One, so that a machine has only two neighbours.
    Ring,
    Tree,
    /// Each with 64 others, and with the culprit.
    AllToAll,
}

impl Pattern {
    /// Over the network.
    fn peers(self, rank: usize, culprit: usize) -> Vec<usize> {
        let around = |step| [(rank + step) % RANKS, (rank + RANKS - step) % RANKS];
        let machine = rank / EACH;
        let mut peers = match self {
            Self::Ring => around(1).into(),
            Self::Tree if !rank.is_multiple_of(EACH) => Vec::new(),
            Self::Tree => [
                machine.saturating_sub(1) / 2,
                2 * machine + 1,
                2 * machine + 2,
            ]
            .map(|it| it * EACH)
            .into(),
            Self::AllToAll if rank == culprit => Vec::from_iter(0..RANKS),
            Self::AllToAll => (1..=32)
                .flat_map(|it| around(it * 199))
                .chain([culprit])
                .collect(),
        };
        peers.retain(|&it| it < RANKS && it / EACH != machine);
        peers
    }
}

/// A rank, and its number for a neighbour.
type Slot = (usize, usize);

enum Event {
    Ask(Slot, Question, bool),
    Reply(usize, Reply),
    Tell(Vec<usize>),
    Awaited,
    Watched,
    Due,
}

#[derive(Default)]
struct Rank {
    inquiry: Option<Inquiry>,
    parent: Option<Slot>,
    is_watching: bool,
    halves: Vec<Half>,
    due: Nanos,
}

struct Job {
    pattern: Pattern,
    culprit: usize,
    is_frozen: bool,
    ranks: Vec<Rank>,
    events: BTreeMap<(Nanos, usize), (usize, Event)>,
    random: ChaCha8Rng,
    now: Nanos,
    messages: usize,
    serial: usize,
}

impl Job {
    fn at(&mut self, time: Nanos, rank: usize, event: Event) {
        self.serial += 1;
        self.events.insert((time, self.serial), (rank, event));
    }

    /// With the time that it takes to wake a thread or to start one.
    fn send(&mut self, to: usize, event: Event) {
        self.messages += 1;
        let delay = self.random.random_range(100..400) * MICROSECOND;
        self.at(self.now + delay, to, event);
    }

    fn ask(&mut self, rank: usize, other: usize, is_mate: bool) {
        let inquiry = self.ranks[rank].inquiry.as_mut().unwrap();
        let (number, question) = inquiry.ask(who(other, EACH), self.now);
        self.send(other, Event::Ask((rank, number), question, is_mate));
    }

    fn on_question(&mut self, rank: usize, from: Slot, question: Question, is_from_mate: bool) {
        let is_known = self.ranks[rank].parent.is_some();
        let Some(inquiry) = Inquiry::new(question, self.now).filter(|_| !is_known) else {
            let reply = if is_known {
                Reply::Taken
            } else {
                Reply::Refused
            };
            return self.send(from.0, Event::Reply(from.1, reply));
        };
        self.send(from.0, Event::Reply(from.1, Reply::Joined));
        let (peers, culprit) = (self.pattern.peers(rank, self.culprit), self.culprit);
        let waits_for = |peer| {
            rank != culprit && (peer == culprit || !matches!(self.pattern, Pattern::AllToAll))
        };
        let half = |&peer: &usize| {
            let wait = waits_for(peer).then_some(Awaited::Data);
            Half::new(who(rank, EACH), who(peer, EACH), rank == culprit, wait)
        };
        let halves = Vec::from_iter(peers.iter().map(half));
        let chosen = choose(
            halves
                .iter()
                .map(|it| (it.link.peer(), it.posture.wait.map(|_| SECOND))),
        );
        let asked = Vec::from_iter(chosen.iter().map(|&it| peers[it]));
        let awaited = Vec::from_iter(asked.iter().copied().filter(|&it| waits_for(it)));
        // Only what a clue can come from is kept, to save memory.
        let halves = halves
            .into_iter()
            .filter(|it| rank == culprit || it.posture.wait.is_some());
        self.ranks[rank] = Rank {
            inquiry: Some(inquiry),
            parent: Some(from),
            is_watching: true,
            halves: halves.collect(),
            due: 0,
        };
        asked
            .into_iter()
            .for_each(|peer| self.ask(rank, peer, false));
        let mates = (rank / EACH * EACH..).take(if is_from_mate { 0 } else { EACH });
        mates
            .filter(|&it| it != rank)
            .for_each(|mate| self.ask(rank, mate, true));
        for time in [0, WINDOW / 2] {
            self.at(self.now + time, rank, Event::Tell(awaited.clone()));
        }
        self.at(self.now + WINDOW, rank, Event::Watched);
    }

    fn run(&mut self, machine: usize) -> Verdict {
        self.ranks[COMMAND].inquiry = Inquiry::new(Question::new(1), 0);
        (0..EACH).for_each(|it| self.ask(COMMAND, machine * EACH + it, true));
        while let Some(((now, _), (rank, event))) = self.events.pop_first() {
            self.now = now;
            let own = &mut self.ranks[rank];
            match (event, &mut own.inquiry) {
                _ if self.is_frozen && rank == self.culprit => {}
                (Event::Ask(from, question, is_from_mate), _) => {
                    self.on_question(rank, from, question, is_from_mate)
                }
                (Event::Tell(peers), _) => {
                    (peers.into_iter()).for_each(|peer| self.send(peer, Event::Awaited))
                }
                (Event::Awaited, _) if rank == self.culprit => own.halves[0].is_awaited = true,
                (Event::Reply(number, reply), Some(inquiry)) => {
                    inquiry.on_reply(number, reply, now)
                }
                (Event::Watched, Some(inquiry)) => {
                    inquiry.add_own(clues_of(&who(rank, EACH), &own.halves, true));
                    own.is_watching = false;
                }
                _ => {}
            }
            if let Some(verdict) = self.review(rank) {
                return verdict;
            }
        }
        panic!("the command never got its answer")
    }

    fn review(&mut self, rank: usize) -> Option<Verdict> {
        let own = &mut self.ranks[rank];
        match own.inquiry.as_mut()?.review(self.now, |_| Absence::Frozen) {
            Some(due) if std::mem::replace(&mut own.due, due) != due => {
                self.at(due, rank, Event::Due)
            }
            None if !own.is_watching => {
                let clues = own.inquiry.take()?.into_clues();
                let Some((parent, number)) = own.parent else {
                    return Some(judge(&clues));
                };
                self.send(parent, Event::Reply(number, Reply::Done(clues.into())));
            }
            _ => {}
        }
        None
    }
}

#[test]
fn the_farthest_of_16000_ranks_is_named_within_five_seconds() {
    use Pattern::*;
    for (pattern, is_frozen) in [(Ring, false), (Ring, true), (Tree, true), (AllToAll, false)] {
        let culprit = RANKS / 2;
        let mut job = Job {
            pattern,
            culprit,
            is_frozen,
            ranks: Vec::from_iter((0..=RANKS).map(|_| Rank::default())),
            events: BTreeMap::new(),
            random: ChaCha8Rng::seed_from_u64(1),
            now: 0,
            messages: 0,
            serial: 0,
        };
        let Verdict {
            findings, answered, ..
        } = job.run(0);
        println!(
            "{pattern:?}: {answered} answered in {} ms, with {} messages",
            job.now / 1_000_000,
            job.messages
        );
        let cause = if is_frozen {
            Cause::FrozenRank
        } else {
            Cause::LateRank
        };
        assert_eq!(
            (findings[0].cause, findings[0].rank),
            (cause, Some(culprit as u32))
        );
        assert!(job.now < 5 * SECOND && job.messages <= 32 * RANKS);
    }
}
