//! The calls on groups.

use std::fmt;
use std::time::{Duration, Instant};

use zerocopy::{FromBytes, IntoBytes};

use super::collective::{StepError, Vector};
use super::messenger::Messenger;
use super::notices::{Notices, Rosters};
use super::roster::{Roster, Seal};
use super::wire::{self, Call, News};
use super::{Element, Group, MAX_ELEMENT, MAX_GROUPS, Number, Progress, Reduction};
use crate::endpoint::{Endpoint, Peer};
use crate::error::{Error, Result, error};
use crate::launch::Meeting;

/// How long a wait lasts before it looks for notices. They grow, so that a long one sleeps.
const FIRST_WAIT: Duration = Duration::from_millis(10);
const LONGEST_WAIT: Duration = Duration::from_millis(160);

/// One rank's part in a job: its groups, and the endpoint context that carries their collectives.
///
/// Every member of a group makes the same collective calls on it, in the same order. Each takes a
/// timeout, where `None` is for ever and zero does what can be done without waiting. After
/// [`Progress::TimedOut`] the same call goes on where it stopped, and any other on that group is
/// refused. Different groups are independent.
///
/// If a member dies, leaves or makes a different call, the collective fails on all members with an
/// error that names its rank, and later calls on that group repeat the error.
pub struct Job {
    messenger: Messenger,
    rosters: Rosters,
    notices: Notices,
}

impl Job {
    /// Exchanges addresses with all ranks of `meeting`, which is not needed afterwards, and commits
    /// [`Group::ALL`]. The job holds context number `context` of `endpoint` until it is dropped;
    /// for collectives on several threads, make a job for each.
    pub fn new(
        meeting: &mut Meeting,
        endpoint: &Endpoint,
        context: usize,
        timeout: Duration,
    ) -> Result<Self> {
        let messenger = Messenger::introduce(meeting, endpoint, context, timeout)
            .inspect_err(|error| meeting.abort(&error.to_string()))?;
        let all = Roster::new(Group::ALL, (0..meeting.size()).collect());
        let mut job = Self {
            messenger,
            rosters: Rosters::from([(Group::ALL, all)]),
            notices: Notices::new()?,
        };
        match job.commit(Group::ALL, Some(timeout))? {
            Progress::Done => Ok(job),
            Progress::TimedOut => Err(error!(
                Remote,
                "the ranks met, but their endpoints did not connect within {timeout:.1?}"
            )),
        }
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.messenger.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.messenger.peers.len()
    }

    /// Where `rank` is in the endpoint's address table, for transfers on its other contexts.
    pub fn peer(&self, rank: usize) -> Result<Peer> {
        let found = self.messenger.peers.get(rank).map(|context| context.peer);
        let size = self.size();
        found.ok_or_else(|| error!(InvalidArgument, "a job of {size} ranks has no rank {rank}"))
    }

    /// Makes an empty group. All its members give the same `number`, which none of them has used
    /// for another group of this job. Other ranks take no part.
    pub fn create(&mut self, number: u32) -> Result<Group> {
        let group = Group(number.into());
        if self.rosters.contains_key(&group) || self.notices.deleted.contains_key(&group) {
            return Err(error!(InvalidArgument, "{group} has been created before"));
        }
        if self.rosters.len() > MAX_GROUPS {
            return Err(error!(
                InvalidUsage,
                "a rank has at most {MAX_GROUPS} groups"
            ));
        }
        self.rosters.insert(group, Roster::new(group, Vec::new()));
        Ok(group)
    }

    /// Adds a rank, in any order, until the commit begins.
    pub fn add(&mut self, group: Group, rank: usize) -> Result<()> {
        self.peer(rank)?;
        let roster = find(&mut self.rosters, group)?;
        if roster.seal.is_some() {
            return Err(error!(
                InvalidUsage,
                "{group} cannot change after its commit"
            ));
        }
        match roster.ranks.binary_search(&rank) {
            Ok(_) => return Err(error!(InvalidArgument, "rank {rank} is already in {group}")),
            Err(place) => roster.ranks.insert(place, rank),
        }
        Ok(())
    }

    /// The ranks in `group`, ascending. Their count is its size.
    pub fn members(&self, group: Group) -> Result<&[usize]> {
        let roster = self.rosters.get(&group).ok_or_else(|| unknown(group))?;
        Ok(&roster.ranks)
    }

    /// The collective that makes `group` usable. It checks that all members added the same ranks.
    pub fn commit(&mut self, group: Group, timeout: Option<Duration>) -> Result<Progress> {
        self.messenger.context.check_process()?;
        let (roster, rank) = (find(&mut self.rosters, group)?, self.messenger.rank);
        if roster.sequence > 0 {
            return Ok(Progress::Done);
        }
        let membership = wire::membership(&roster.ranks);
        if roster.seal.is_none() {
            let outside = |_| error!(InvalidUsage, "rank {rank} has not added itself to {group}");
            let me = roster.ranks.binary_search(&rank).map_err(outside)?;
            roster.seal = Some(Seal { me, membership });
            // Members that disagree have different schedules, and might never meet in a step.
            if let Some(next) = roster.successor() {
                self.messenger
                    .tell(next, group, News::Proposal { membership });
            }
            (self.notices).catch_up(group, &mut self.messenger, &mut self.rosters);
            self.notices.read(&mut self.messenger, &mut self.rosters)?;
        }
        self.synchronize(group, Call::Commit { membership }, timeout)
    }

    /// Frees `group` on this rank without waiting for the others. A collective that this rank has
    /// not finished fails for them.
    pub fn delete(&mut self, group: Group) -> Result<()> {
        if group == Group::ALL {
            return Err(error!(InvalidArgument, "{group} cannot be deleted"));
        }
        let roster = self.rosters.remove(&group).ok_or_else(|| unknown(group))?;
        if let Some(seal) = roster.seal {
            self.notices.deleted.insert(group, seal.membership);
        }
        leave(&mut self.messenger, roster);
        Ok(())
    }

    /// Ends on no member before all have begun it.
    pub fn barrier(&mut self, group: Group, timeout: Option<Duration>) -> Result<Progress> {
        self.synchronize(group, Call::Barrier, timeout)
    }

    /// Replaces each of `values` with its minimum, maximum or sum over all members. Every member
    /// gets the same bits.
    ///
    /// After a timeout, leave `values` as they are and pass them again: the front of a long vector
    /// may already hold its result.
    pub fn allreduce<T: Number>(
        &mut self,
        group: Group,
        reduction: Reduction,
        values: &mut [T],
        timeout: Option<Duration>,
    ) -> Result<Progress> {
        let combine = |left: &mut [T], right: &[T]| reduction.apply(left, right);
        self.reduce(group, Some(reduction), combine, values, timeout)
    }

    /// Like [`allreduce`](Self::allreduce), with a function that sets `left` to `left ∘ right`.
    ///
    /// It must be associative and give the same bits on every rank. It need not be commutative:
    /// `left` always stands for lower ranks than `right`.
    pub fn allreduce_with<T: Element>(
        &mut self,
        group: Group,
        mut function: impl FnMut(&mut T, &T),
        values: &mut [T],
        timeout: Option<Duration>,
    ) -> Result<Progress> {
        let combine = |left: &mut [T], right: &[T]| {
            let pairs = left.iter_mut().zip(right);
            pairs.for_each(|(left, right)| function(left, right));
        };
        self.reduce(group, None, combine, values, timeout)
    }

    fn reduce<T: Element>(
        &mut self,
        group: Group,
        reduction: Option<Reduction>,
        mut combine: impl FnMut(&mut [T], &[T]),
        values: &mut [T],
        timeout: Option<Duration>,
    ) -> Result<Progress> {
        let size = size_of::<T>();
        if size > MAX_ELEMENT {
            return Err(error!(
                InvalidArgument,
                "an element has at most {MAX_ELEMENT} bytes, not {size}"
            ));
        }
        let call = Call::allreduce::<T>(reduction, values.len());
        let combine = &mut |left: &mut [u8], right: &[u8]| {
            let whole = "buffers start on a page, and ranges on an element";
            let left = <[T]>::mut_from_bytes(left).expect(whole);
            combine(left, <[T]>::ref_from_bytes(right).expect(whole));
        };
        let bytes = values.as_mut_bytes();
        self.run(group, call, Vector { bytes, combine }, timeout)
    }

    fn synchronize(
        &mut self,
        group: Group,
        call: Call,
        timeout: Option<Duration>,
    ) -> Result<Progress> {
        let nothing = Vector {
            bytes: &mut [],
            combine: &mut |_, _| {},
        };
        self.run(group, call, nothing, timeout)
    }

    fn run(
        &mut self,
        group: Group,
        call: Call,
        mut vector: Vector,
        timeout: Option<Duration>,
    ) -> Result<Progress> {
        self.messenger.context.check_process()?;
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let left = || deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let (mut wait, mut is_late) = (FIRST_WAIT, false);
        let cause = loop {
            let roster = find(&mut self.rosters, group)?;
            let place = (call, roster.admit(call)?.me);
            if let Some(error) = roster.failure() {
                break StepError::Other(error.clone());
            }
            if is_late {
                return Ok(Progress::TimedOut);
            }
            let patience = &mut || left().map_or(wait, |left| left.min(wait));
            match roster.advance(&mut self.messenger, place, &mut vector, patience) {
                Ok(true) => return Ok(Progress::Done),
                Ok(false) => self.notices.read(&mut self.messenger, &mut self.rosters)?,
                Err(cause) => break cause,
            }
            wait = LONGEST_WAIT.min(wait * 2);
            is_late = left() == Some(Duration::ZERO);
        };
        Err(self.fail(group, cause))
    }

    #[cold]
    fn fail(&mut self, group: Group, cause: StepError) -> Error {
        let seen = match cause {
            StepError::Other(error) => error,
            StepError::Lost(rank, cause) => {
                self.messenger.drain(rank);
                let me = self.messenger.rank;
                error!(
                    Remote,
                    "rank {rank} has died or cannot be reached from rank {me}: {cause}"
                )
            }
        };
        // Without notices, what this rank saw is the best that it knows.
        let _ = self.notices.read(&mut self.messenger, &mut self.rosters);
        let Some(roster) = self.rosters.get_mut(&group) else {
            return seen;
        };
        let error = roster.failure().cloned().unwrap_or(seen);
        roster.withdraw(&mut self.messenger, &error);
        self.messenger.flush();
        error
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if self.messenger.context.is_inherited() {
            return;
        }
        // A rank that proposes other members still gets its answer.
        let _ = self.notices.read(&mut self.messenger, &mut self.rosters);
        self.notices.close(&mut self.messenger);
        for roster in std::mem::take(&mut self.rosters).into_values() {
            leave(&mut self.messenger, roster);
        }
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Job(rank {} of {})", self.rank(), self.size())
    }
}

fn find(rosters: &mut Rosters, group: Group) -> Result<&mut Roster> {
    rosters.get_mut(&group).ok_or_else(|| unknown(group))
}

fn unknown(group: Group) -> Error {
    error!(InvalidArgument, "{group} does not exist on this rank")
}

fn leave(messenger: &mut Messenger, mut roster: Roster) {
    let error = error!(Remote, "rank {} has left {}", messenger.rank, roster.group);
    if roster.pending.is_some() {
        roster.withdraw(messenger, &error);
    } else if let Some(next) = roster.successor().filter(|_| !roster.has_failed) {
        // It passes this on if it ever begins another collective.
        messenger.tell_failure(next, roster.group, roster.sequence, &error);
    }
}
