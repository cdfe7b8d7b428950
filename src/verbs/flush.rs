//! Makes received bytes visible to a GPU. A completion can overtake the writes before it on their
//! way to GPU memory, but a read through the same NIC cannot.
//!
//! The host asks for flushes where its device needs them. It knows nothing of standbys, so what
//! they write is flushed before its receive is reported.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, mpsc};

use super::loopback::Loopback;
use super::resources::{Member, Resources};
use crate::builders::{Deferred, Strand};
use crate::clock::{self, MILLISECOND, Nanos};
use crate::error::{Error, Result, error};
use crate::limits::{MAX_MEMBERS, MAX_REQUESTS};
use crate::locks::lock;
use crate::memory::Buffer;
use crate::proto::Request;
use crate::settings::Transport;

/// Reads in a row that may fail on a port that is up. The port's event can come after the first.
const ATTEMPTS: u32 = 3;
const PAUSE: Nanos = 10 * MILLISECOND;

/// How long a read through a port that is down is waited for. On some NICs it works.
const GRACE: Nanos = 20 * MILLISECOND;

#[derive(Default)]
enum Slot {
    #[default]
    Empty,
    Building {
        _strand: Strand,
        built: Mutex<mpsc::Receiver<Result<Deferred<Loopback>>>>,
    },
    Built(Deferred<Loopback>),
}

impl Slot {
    fn build(resources: &Arc<Resources>, member: usize, is_urgent: bool) -> Self {
        let (resources, (done, built)) = (resources.clone(), mpsc::channel());
        let make = move || Loopback::new(&resources, member).map(Deferred::new);
        let _strand = Strand::default();
        _strand.run(is_urgent, move || drop(done.send(make())));
        let built = Mutex::new(built);
        Self::Building { _strand, built }
    }

    /// `None` means "not yet".
    fn get(&mut self) -> Result<Option<&mut Loopback>> {
        if let Self::Building { built, .. } = self {
            let outcome = lock(built).try_recv();
            match outcome {
                Ok(loopback) => *self = Self::Built(loopback?),
                Err(mpsc::TryRecvError::Empty) => {}
                Err(mpsc::TryRecvError::Disconnected) => *self = Self::Empty,
            }
        }
        Ok(match self {
            Self::Built(loopback) => Some(loopback),
            Self::Empty | Self::Building { .. } => None,
        })
    }
}

/// What reads through one member.
#[derive(Default)]
struct Reader {
    slot: Slot,
    /// The port's count of changes when the loopback was asked for.
    changes: u64,
    /// Since the last read that completed.
    failures: u32,
    rests_until: Nanos,
    /// Why the last loopback could not be made, as when the port has lost its address.
    obstacle: Option<Error>,
    /// When a flush first waited for the port while it was down, or had no loopback to give.
    stalled_since: Option<Nanos>,
}

/// What a flush has yet to get from a member.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Debt {
    None,
    Read,
    /// That so many of its loopback's reads complete.
    Completion(u64),
}

struct Flush {
    number: u16,
    target: Buffer,
    debts: [Debt; MAX_MEMBERS],
}

pub struct Flusher {
    resources: Arc<Resources>,
    readers: Vec<Reader>,
    flushes: VecDeque<Flush>,
    /// Those of them that are for standbys, by their receives.
    unreported: Vec<(Request, u16)>,
    next_number: u16,
    failure: Option<Error>,
}

impl Flusher {
    pub fn new(resources: Arc<Resources>) -> Self {
        let reader = |(index, member): (usize, &Member)| Reader {
            changes: member.port.changes.load(Ordering::Relaxed),
            slot: match member.is_standby || member.port.settings.skip_flush {
                true => Slot::Empty,
                false => Slot::build(&resources, index, false),
            },
            ..Reader::default()
        };
        Self {
            readers: resources.members.iter().enumerate().map(reader).collect(),
            resources,
            flushes: VecDeque::with_capacity(MAX_REQUESTS),
            unreported: Vec::new(),
            next_number: 0,
            failure: None,
        }
    }

    /// Returns the flush's number. `target` is a buffer just received.
    pub fn start(&mut self, target: Buffer) -> Result<u16> {
        if self.flushes.len() - self.unreported.len() == MAX_REQUESTS {
            return Err(error!(
                InvalidUsage,
                "there are already {MAX_REQUESTS} flushes that have not been tested"
            ));
        }
        let number = self.add(target, false);
        self.advance().map(|()| number)
    }

    /// Whether a receive whose pieces have all arrived may be reported. `target` is one of its buffers.
    pub fn settle(&mut self, receive: Request, target: Buffer) -> Result<bool> {
        let known = self.unreported.iter().position(|(it, _)| *it == receive);
        let place = known.unwrap_or_else(|| {
            let number = self.add(target, true);
            self.unreported.push((receive, number));
            self.unreported.len() - 1
        });
        let is_done = self.test(self.unreported[place].1)?;
        if is_done {
            self.unreported.swap_remove(place);
        }
        Ok(is_done)
    }

    /// A standby has a loopback for as long as it has lanes, or owes a read.
    pub fn follow_standbys(&mut self) {
        let members = self.resources.members.iter().enumerate();
        for (index, member) in members.filter(|(_, it)| it.is_standby) {
            let reader = &mut self.readers[index];
            if !member.has_lanes() {
                if self.unreported.is_empty() {
                    reader.slot = Slot::Empty;
                }
            } else if matches!(reader.slot, Slot::Empty) && reader.rests_until == 0 {
                reader.changes = member.port.changes.load(Ordering::Relaxed);
                reader.slot = Slot::build(&self.resources, index, true);
            }
        }
    }

    fn add(&mut self, target: Buffer, is_for_standbys: bool) -> u16 {
        let mut number = self.next_number;
        // Numbers wrap, and an old flush must not answer for a new one.
        while self.flushes.iter().any(|flush| flush.number == number) {
            number = number.wrapping_add(1);
        }
        self.next_number = number.wrapping_add(1);
        let mut flush = Flush {
            number,
            target,
            debts: [Debt::None; MAX_MEMBERS],
        };
        for (index, member) in self.resources.members.iter().enumerate() {
            if member.is_standby == is_for_standbys && member.take_had_lane() {
                flush.debts[index] = Debt::Read;
            }
        }
        self.flushes.push_back(flush);
        number
    }

    /// A finished flush is forgotten.
    pub fn test(&mut self, number: u16) -> Result<bool> {
        let place = self.flushes.iter().position(|flush| flush.number == number);
        let place = place.ok_or_else(|| {
            error!(
                InvalidArgument,
                "the flush is unknown, or has already been reported finished"
            )
        })?;
        self.advance()?;
        let is_read = |flush: &Flush| flush.debts == [Debt::None; MAX_MEMBERS];
        // An earlier flush may be the one that covers a lost member's last writes.
        let done = self.flushes.iter().take(place + 1).all(is_read);
        if done {
            self.flushes.remove(place);
        }
        Ok(done)
    }

    fn advance(&mut self) -> Result<()> {
        if self.failure.is_none() {
            self.failure = (0..self.readers.len())
                .try_for_each(|member| self.advance_member(member))
                .err();
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn advance_member(&mut self, index: usize) -> Result<()> {
        if self.flushes.iter().all(|it| it.debts[index] == Debt::None) {
            return Ok(());
        }
        let member = &self.resources.members[index];
        let changes = member.port.changes.load(Ordering::Relaxed);
        let is_down = member.is_unfit();
        // After a flap its address may have gone, and it would retry in vain for half a minute.
        if !is_down && std::mem::replace(&mut self.readers[index].changes, changes) != changes {
            self.restart(index, Debt::Read);
        }
        if let Err(why) = self.read(index, is_down) {
            self.restart(index, Debt::Read);
            let reader = &mut self.readers[index];
            reader.failures += u32::from(!is_down);
            reader.rests_until = clock::now() + PAUSE;
            if reader.failures == ATTEMPTS {
                return Err(why);
            }
            log::info!("{why}; it is tried again");
        }
        let is_owed = |flush: &Flush| flush.debts[index] != Debt::None;
        if (is_down || self.readers[index].obstacle.is_some()) && self.flushes.iter().any(is_owed) {
            return self.wait_for_port(index);
        }
        self.readers[index].stalled_since = None;
        Ok(())
    }

    fn read(&mut self, index: usize, is_down: bool) -> Result<()> {
        let reader = &mut self.readers[index];
        if matches!(reader.slot, Slot::Empty) && !is_down && clock::now() >= reader.rests_until {
            reader.slot = Slot::build(&self.resources, index, true);
        }
        let loopback = match reader.slot.get() {
            Ok(Some(loopback)) => loopback,
            Ok(None) => return Ok(()),
            Err(why) => {
                (reader.slot, reader.obstacle) = (Slot::Empty, Some(why));
                reader.rests_until = clock::now() + PAUSE;
                return Ok(());
            }
        };
        reader.obstacle = None;
        if loopback.completed < loopback.posted {
            loopback.poll()?;
        }
        for Flush { target, debts, .. } in &mut self.flushes {
            match debts[index] {
                Debt::Completion(count) if count <= loopback.completed => {
                    (debts[index], reader.failures) = (Debt::None, 0);
                }
                Debt::Read if loopback.has_room() => {
                    loopback.read(target.span.address(), target.keys[index])?;
                    debts[index] = Debt::Completion(loopback.posted);
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// A member is excused once its lanes are destroyed: it writes no more, and its last writes were
    /// on the bus before the firmware commands that destroyed them.
    #[cold]
    fn wait_for_port(&mut self, index: usize) -> Result<()> {
        let (member, now) = (&self.resources.members[index], clock::now());
        let waited = now - *self.readers[index].stalled_since.get_or_insert(now);
        if waited >= GRACE && !member.has_lanes() {
            self.restart(index, Debt::None);
            self.readers[index].stalled_since = None;
        } else if waited >= member.port.settings.outage_timeout(Transport::Verbs) {
            let why = (self.readers[index].obstacle.as_ref())
                .map_or_else(|| format!("{} stays down", member.port), Error::to_string);
            return Err(error!(System, "GPU memory cannot be flushed: {why}"));
        }
        Ok(())
    }

    /// Drops a member's loopback, and puts `debt` in place of what it owed.
    #[cold]
    fn restart(&mut self, index: usize, debt: Debt) {
        self.readers[index].slot = Slot::Empty;
        let debts = self.flushes.iter_mut().map(|it| &mut it.debts[index]);
        debts
            .filter(|it| **it != Debt::None)
            .for_each(|it| *it = debt);
    }
}
