//! How members learn that their group has failed, or that they disagree about it.
//!
//! A member that fails tells all who might wait for it, and they do the same, so the first cause
//! reaches everyone. Notices are read only when a wait drags on, and cost a healthy group nothing.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Group;
use super::messenger::Messenger;
use super::roster::Roster;
use super::wire::{self, MAX_NOTICE, NOTICES, News, Notice, disagreement};
use crate::endpoint::{Filter, Operation, Outcome, Region};
use crate::error::Result;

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
    pub fn read(&mut self, messenger: &mut Messenger, rosters: &mut Rosters) -> Result<()> {
        // Steps that will never be received would fill the room for early messages in the end.
        let is_over = |group| {
            let roster = rosters.get(&group);
            self.deleted.contains_key(&group) || roster.is_some_and(|roster| roster.has_failed)
        };
        (messenger.context)
            .discard_early(|tag| wire::group_of(messenger.salt, tag).is_some_and(is_over));
        loop {
            let filter = Filter::tagged(wire::tag(messenger.salt, NOTICES));
            let operation = match self.receiving {
                Some(operation) => operation,
                None => messenger.context.receive(filter, &[self.buffer.all()])?,
            };
            self.receiving = Some(operation);
            let Some(completion) = messenger.context.wait(operation, Some(Duration::ZERO))? else {
                return Ok(());
            };
            self.receiving = None;
            if let Outcome::Done = completion.outcome {
                let mut bytes = vec![0; completion.length];
                self.buffer.read(0, &mut bytes)?;
                self.act(
                    Notice::decode(&bytes, messenger.peers.len())?,
                    messenger,
                    rosters,
                );
            }
        }
    }

    /// Acts on what came before `group`'s commit began.
    pub fn catch_up(&mut self, group: Group, messenger: &mut Messenger, rosters: &mut Rosters) {
        let due = self.early.extract_if(.., |notice| notice.group == group);
        for notice in due.collect::<Vec<_>>() {
            self.act(notice, messenger, rosters);
        }
    }

    fn act(&mut self, notice: Notice, messenger: &mut Messenger, rosters: &mut Rosters) {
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
                let error = disagreement(group, messenger.rank, sender);
                messenger.tell_failure(sender, group, 0, &error);
                (0, error)
            }
            News::Failure { sequence, error } => (sequence, error),
        };
        // An outsider's mistake does not harm members who agree.
        if let Some(roster) = roster.filter(|roster| roster.has(sender)) {
            roster.fail_from(sequence, error);
        }
    }

    pub fn close(&mut self, messenger: &mut Messenger) {
        if let Some(operation) = self.receiving.take() {
            messenger.give_up(operation);
        }
    }
}
