//! How members learn that their group has failed, or that they disagree about it.
//!
//! A member that fails tells all who might wait for it, and they do the same, so the first cause
//! reaches everyone. Notices are read only when a wait drags on, and cost a healthy group nothing.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Group;
use super::collective::Post;
use super::roster::{Roster, disagreement};
use super::schedule::neighbours;
use super::wire::{self, MAX_NOTICE, NOTICES, News, Notice, SILENCE};
use crate::endpoint::{Envelope, Filter, Operation, Outcome, Region};
use crate::error::{Error, Result};

/// For the last words of a rank that has gone to come in, and for this rank's to go out.
const LAST_WORDS: Duration = Duration::from_secs(3);
/// Notices about groups that this rank has yet to commit.
const MAX_EARLY: usize = 1 << 16;

pub type Rosters = BTreeMap<Group, Roster>;

pub struct Notices {
    buffer: Region,
    receiving: Option<Operation>,
    early: Vec<Notice>,
    /// The membership of each deleted group, whose number is never used again.
    pub deleted: BTreeMap<Group, u64>,
}

impl Notices {
    pub fn new() -> Result<Self> {
        Ok(Self {
            buffer: Region::new(MAX_NOTICE)?,
            receiving: None,
            early: Vec::new(),
            deleted: BTreeMap::new(),
        })
    }

    /// Acts on every notice that has come.
    pub fn read(&mut self, post: &mut Post, rosters: &mut Rosters) -> Result<()> {
        // Steps that will never be received would fill the room for early messages in the end.
        let is_over = |group| {
            let roster = rosters.get(&group);
            self.deleted.contains_key(&group) || roster.is_some_and(|roster| roster.has_failed)
        };
        (post.context).discard_early(|tag| wire::group_of(post.salt, tag).is_some_and(is_over));
        loop {
            let filter = Filter::tagged(wire::tag(post.salt, NOTICES));
            let operation = match self.receiving {
                Some(operation) => operation,
                None => post.context.receive(filter, &[self.buffer.all()])?,
            };
            self.receiving = Some(operation);
            let Some(completion) = post.context.wait(operation, Some(Duration::ZERO))? else {
                return Ok(());
            };
            self.receiving = None;
            if let Outcome::Done = completion.outcome {
                let mut bytes = vec![0; completion.length];
                self.buffer.read(0, &mut bytes)?;
                let notice = Notice::decode(&bytes);
                if let Some(notice) = notice.filter(|notice| notice.sender < post.peers.len()) {
                    self.act(notice, post, rosters);
                }
            }
        }
    }

    /// Acts on what came before `group`'s commit began.
    pub fn catch_up(&mut self, group: Group, post: &mut Post, rosters: &mut Rosters) {
        let due = self.early.extract_if(.., |notice| notice.group == group);
        for notice in due.collect::<Vec<_>>() {
            self.act(notice, post, rosters);
        }
    }

    fn act(&mut self, notice: Notice, post: &mut Post, rosters: &mut Rosters) {
        let Notice { group, sender, .. } = notice;
        let roster = rosters.get_mut(&group);
        let seal = roster.as_ref().and_then(|roster| roster.seal);
        let ours = seal.map(|seal| seal.membership);
        let Some(ours) = ours.or(self.deleted.get(&group).copied()) else {
            if self.early.len() < MAX_EARLY {
                self.early.push(notice);
            }
            return;
        };
        let (sequence, error) = match notice.news {
            News::Proposal { membership } if membership == ours => return,
            News::Proposal { .. } => {
                let error = disagreement(group, post.rank, sender);
                post.tell_failure(sender, group, 0, &error);
                (0, error)
            }
            News::Failure { sequence, error } => (sequence, error),
        };
        // An outsider's mistake does not harm members who agree.
        if let Some(roster) = roster.filter(|roster| roster.has(sender)) {
            roster.doom(sequence, error);
        }
    }

    pub fn close(&mut self, post: &mut Post) {
        if let Some(operation) = self.receiving.take() {
            post.give_up(operation);
        }
    }
}

impl Post {
    pub fn tell(&mut self, rank: usize, group: Group, news: News) {
        let sender = self.rank;
        let notice = Notice {
            group,
            sender,
            news,
        };
        let envelope = Envelope::tagged(wire::tag(self.salt, NOTICES));
        // A rank that cannot be reached is not waiting.
        let _ = (self.context).inject(self.peers[rank], envelope, &notice.encode());
    }

    pub fn tell_failure(&mut self, rank: usize, group: Group, sequence: u64, error: &Error) {
        let error = error.clone();
        self.tell(rank, group, News::Failure { sequence, error });
    }

    /// Tells all who might wait for this rank that its current collective will not end.
    pub fn withdraw(&mut self, roster: &mut Roster, error: &Error) {
        if let Some(collective) = roster.pending.take() {
            collective.abandon(self);
        }
        roster.doom(roster.sequence, error.clone());
        roster.has_failed = true;
        let Some(seal) = roster.seal else { return };
        for member in neighbours(roster.ranks.len(), seal.me) {
            self.tell_failure(roster.ranks[member], roster.group, roster.sequence, error);
        }
    }

    /// A rank that seems dead may only have left after passing on a notice, which names the real
    /// cause. A receive from it fails only after all that it said has been delivered.
    pub fn hear_out(&mut self, rank: usize) {
        let filter = Filter::tagged(wire::tag(self.salt, SILENCE)).sent_by(self.peers[rank]);
        if let Ok(operation) = self.context.receive(filter, &[])
            && let Ok(None) = self.context.wait(operation, Some(LAST_WORDS))
        {
            self.give_up(operation);
        }
    }

    /// So that the caller may exit at once, and its neighbours still learn why.
    pub fn flush(&mut self) {
        self.context.flush(Some(LAST_WORDS));
    }

    pub fn give_up(&mut self, operation: Operation) {
        // Either fails only for an operation that has been forgotten already.
        let _ = self.context.cancel(operation);
        let _ = self.context.detach(operation);
    }
}
