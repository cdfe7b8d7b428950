//! One process's part in one question. It does no I/O, and is told the time.
//!
//! A process joins under the first that asks it, and tells later ones so. Each therefore answers once,
//! and a question costs at most three messages for each neighbour that is asked, and two for each that is awaited.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Who;
use super::clues::{Absence, Clues};
use crate::clock::{MICROSECOND, MILLISECOND, Nanos};

/// How long each process watches itself, and waits for a neighbour's first word.
pub const WINDOW: Nanos = 1500 * MILLISECOND;

/// For all of a question. Each hop leaves the next a little less, which bounds the hops too.
const TIME: Nanos = 4500 * MILLISECOND;
const HOP: Nanos = 200 * MICROSECOND;

/// The first forty hops, which are all that most jobs need, leave room for a busy machine's reply.
const EARLY_HOP: Nanos = 25 * MILLISECOND;
const EARLY: Nanos = 3500 * MILLISECOND;

/// The peers that a process asks over the network.
const FAN_OUT: usize = 8;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Question {
    pub id: u64,
    time_left: Nanos,
}

impl Question {
    pub fn new(id: u64) -> Self {
        Self {
            id,
            time_left: TIME,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reply {
    Joined,
    /// It answers to another.
    Taken,
    /// It has too many questions, or too little time is left.
    Refused,
    Done(Box<Clues>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Message {
    Ask(Question),
    /// With the question's id.
    Reply(u64, Reply),
    /// So far in that question, this half has spent much of the time waiting for the other.
    Awaited(u64),
}

/// Of halves given by their peers and the lengths of their waits: the places of those to speak on.
pub fn choose<'a>(halves: impl IntoIterator<Item = (&'a Who, Option<Nanos>)>) -> Vec<usize> {
    let mut longest = BTreeMap::new();
    for (place, (peer, age)) in halves.into_iter().enumerate() {
        let best = longest.entry(peer).or_insert((age, place));
        *best = (age, place).max(*best);
    }
    let mut all = Vec::from_iter(longest.into_values());
    all.sort_by(|a, b| b.cmp(a));
    all.into_iter()
        .take(FAN_OUT)
        .map(|(_, place)| place)
        .collect()
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Asked,
    Joined(Nanos),
    Over,
}

struct Neighbour {
    who: Who,
    asked_at: Nanos,
    stage: Stage,
}

pub struct Inquiry {
    question: Question,
    pub began: Nanos,
    neighbours: Vec<Neighbour>,
    clues: Clues,
}

impl Inquiry {
    /// `None` if there is no time to watch.
    pub fn new(question: Question, now: Nanos) -> Option<Self> {
        (WINDOW..=TIME).contains(&question.time_left).then(|| Self {
            question,
            began: now,
            neighbours: Vec::new(),
            clues: Clues::default(),
        })
    }

    pub fn id(&self) -> u64 {
        self.question.id
    }

    fn deadline(&self) -> Nanos {
        self.began + self.question.time_left
    }

    /// Returns the neighbour's number, and what to send it.
    pub fn ask(&mut self, who: Who, now: Nanos) -> (usize, Question) {
        self.neighbours.push(Neighbour {
            who,
            asked_at: now,
            stage: Stage::Asked,
        });
        let hop = if self.question.time_left > EARLY {
            EARLY_HOP
        } else {
            HOP
        };
        let question = Question {
            time_left: self.deadline().saturating_sub(now + hop),
            ..self.question
        };
        (self.neighbours.len() - 1, question)
    }

    pub fn on_reply(&mut self, neighbour: usize, reply: Reply, now: Nanos) {
        let Neighbour {
            asked_at, stage, ..
        } = &mut self.neighbours[neighbour];
        match (reply, *stage) {
            (Reply::Joined, Stage::Asked) => *stage = Stage::Joined(now),
            (Reply::Taken, Stage::Asked) => *stage = Stage::Over,
            (Reply::Refused, Stage::Asked) => self.give_up(neighbour, Absence::Unreached),
            (Reply::Done(clues), Stage::Joined(heard_at)) => {
                let slack = heard_at.saturating_sub(*asked_at) / 2;
                self.clues
                    .add(*clues, *asked_at + slack - self.began, slack);
                *stage = Stage::Over;
            }
            _ => {}
        }
    }

    fn give_up(&mut self, neighbour: usize, why: Absence) {
        self.neighbours[neighbour].stage = Stage::Over;
        self.add_absent(self.neighbours[neighbour].who.clone(), why);
    }

    pub fn add_absent(&mut self, who: Who, why: Absence) {
        let absent = vec![(why, who)];
        self.add_own(Clues {
            absent,
            ..Clues::default()
        });
    }

    pub fn add_own(&mut self, clues: Clues) {
        self.clues.add(clues, 0, 0);
    }

    /// Gives up on those that are late, and returns when the next will be. `None` once all is in.
    /// `why_silent` judges a neighbour that has not said a word.
    pub fn review(&mut self, now: Nanos, why_silent: impl Fn(usize) -> Absence) -> Option<Nanos> {
        let mut next = None;
        for number in 0..self.neighbours.len() {
            let Neighbour {
                asked_at, stage, ..
            } = self.neighbours[number];
            match stage {
                Stage::Over => {}
                Stage::Asked if now >= asked_at + WINDOW => {
                    self.give_up(number, why_silent(number))
                }
                _ if now >= self.deadline() => self.give_up(number, Absence::Unreached),
                Stage::Asked => {
                    next = Some(
                        self.deadline()
                            .min(asked_at + WINDOW)
                            .min(next.unwrap_or(Nanos::MAX)),
                    )
                }
                Stage::Joined(_) => next = next.or(Some(self.deadline())),
            }
        }
        next
    }

    pub fn into_clues(self) -> Clues {
        self.clues
    }
}
