//! Hosts that distrust the connection. Each takes a buffer back the moment it may, overwrites it
//! and uses it again, and the receiver checks every byte and size.

use std::collections::{BTreeMap, VecDeque};
use std::num::NonZeroU64;
use std::rc::Rc;
use std::sync::LazyLock;

use super::calls::{self, Driver, Simulated, Sizes};
use super::dice::Dice;
use super::model::Model;
use super::process::{Activity, Host};
use super::world::{Shared, World};
use crate::clock::{MICROSECOND, Nanos};
use crate::error::Result;
use crate::harness::copy_of;
use crate::memory::{Buffer, RegionId, Span};
use crate::proto::{Receiver, Request, Sender};

pub const LARGEST: u32 = 96 << 10;
const OFFSETS: usize = 1 << 16;

/// Each message is a different stretch of this.
static TEXT: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut dice = Dice::new(0);
    let length = LARGEST as usize + OFFSETS;
    (0..length).map(|_| dice.below(255) as u8).collect()
});

/// Not a byte of `TEXT`.
static BLANK: [u8; LARGEST as usize] = [255; LARGEST as usize];

/// One message, and the buffer that it is meant for.
#[derive(Clone, Copy, Debug)]
pub struct Parcel {
    pub number: usize,
    pub tag: i32,
    pub size: u32,
    pub room: u32,
}

impl Parcel {
    fn text(self, length: u32) -> &'static [u8] {
        &TEXT[self.number * 7 % OFFSETS..][..length as usize]
    }

    fn region(self) -> RegionId {
        RegionId(NonZeroU64::MIN.saturating_add(self.number as u64 / 3 % 2))
    }
}

/// How a host paces its calls.
#[derive(Clone, Copy, Debug)]
pub struct Habits {
    pub in_flight: usize,
    pub tests_any: bool,
    /// After one call in this many that gets somewhere, it makes none for up to `longest_nap`.
    pub naps: usize,
    pub longest_nap: Nanos,
}

struct Open {
    request: Request,
    buffers: Vec<(Parcel, Span)>,
}

/// What both hosts keep.
pub struct Requests {
    habits: Habits,
    dice: Dice,
    /// Reached only through spans.
    memory: Vec<Vec<u8>>,
    free: Vec<Span>,
    open: VecDeque<Open>,
    /// Buffers that were taken back unfinished, and what they held then.
    abandoned: Vec<(Span, Vec<u8>)>,
    asleep_until: Nanos,
    pub finished: usize,
    pub is_done: bool,
    /// It stays, making no call, when it is done.
    pub lingers: bool,
    pub will_deregister: bool,
    has_deregistered: bool,
}

impl Requests {
    pub fn new(habits: Habits, dice: Dice, lingers: bool) -> Self {
        Self {
            habits,
            dice,
            memory: Vec::new(),
            free: Vec::new(),
            open: VecDeque::new(),
            abandoned: Vec::new(),
            asleep_until: 0,
            finished: 0,
            is_done: false,
            lingers,
            will_deregister: false,
            has_deregistered: false,
        }
    }

    /// Returns the whole allocation too. The one that was freed last is used first.
    fn lend(&mut self, world: &Shared, parcel: Parcel, contents: &[u8]) -> (Buffer, Span) {
        let length = contents.len() as u32;
        let fitting = self.free.iter().rposition(|span| span.len() >= length);
        let whole = fitting.map(|index| self.free.remove(index));
        let whole = whole.unwrap_or_else(|| {
            let mut bytes = vec![0; contents.len().next_power_of_two()];
            // SAFETY: `memory` keeps the allocation for as long as the half exists, and never uses it.
            let span = unsafe { Span::new(bytes.as_mut_ptr() as u64, bytes.len() as u32) };
            self.memory.push(bytes);
            span
        });
        whole.deliver(contents);
        let span = whole.prefix(length);
        let serial = world.borrow_mut().loans.get_or_insert_default().lend(span);
        let buffer = Buffer {
            span,
            keys: [serial; 4],
            region: (length > 0).then(|| parcel.region()),
        };
        (buffer, whole)
    }

    fn take_back(&mut self, world: &Shared, whole: Span, used: u32) {
        let mut world = world.borrow_mut();
        world.loans.get_or_insert_default().recall(whole.address());
        whole.deliver(&BLANK[..used as usize]);
        self.free.push(whole);
    }

    /// With `None`, every buffer.
    fn abandon(&mut self, world: &mut World, region: Option<RegionId>) {
        for &(parcel, span) in self.open.iter().flat_map(|open| &open.buffers) {
            if region.is_none_or(|region| region == parcel.region()) {
                world.loans.get_or_insert_default().recall(span.address());
                self.abandoned.push((span, copy_of(span)));
            }
        }
    }

    pub fn check_abandoned(&self) {
        for (span, bytes) in &self.abandoned {
            assert!(copy_of(*span) == *bytes, "an abandoned buffer has changed");
        }
    }

    fn has_room(&self) -> bool {
        self.open.len() < self.habits.in_flight && !self.has_deregistered
    }

    fn test<H: Simulated>(&mut self, half: &Driver<H>) -> Result<Option<(Open, Sizes)>> {
        let count = self.open.len();
        let (first, tries) = match self.habits.tests_any && count > 0 {
            true => (self.dice.below(count), count.min(4)),
            false => (0, count.min(1)),
        };
        for index in (first..first + tries).map(|index| index % count) {
            if let Some(sizes) = calls::test(half, self.open[index].request)? {
                self.finished += 1;
                return Ok(self.open.remove(index).map(|open| (open, sizes)));
            }
        }
        Ok(None)
    }

    /// Repeats `call`, which says whether it got anywhere and whether it has posted everything.
    fn work<H: Simulated>(
        &mut self,
        half: &Driver<H>,
        world: &Shared,
        mut call: impl FnMut(&mut Self, &Driver<H>) -> Result<(bool, bool)>,
    ) -> Result<Activity> {
        let now = world.borrow().now;
        if self.will_deregister {
            let region = RegionId(NonZeroU64::MIN);
            half.lock().half.release(region);
            if half.lock().half.holds(Some(region)) {
                return Ok(Activity::Waiting);
            }
            self.will_deregister = false;
            self.abandon(&mut world.borrow_mut(), Some(region));
            (self.has_deregistered, self.lingers) = (true, false);
        }
        // A test may bring in the credit that the send before it lacked.
        let mut fruitless = 0;
        while now >= self.asleep_until && !self.is_done {
            let (progress, all_posted) = call(self, half)?;
            self.is_done = self.open.is_empty() && (all_posted || self.has_deregistered);
            fruitless = if progress { 0 } else { fruitless + 1 };
            if fruitless == 2 && !self.is_done {
                return Ok(Activity::Waiting);
            } else if progress && self.dice.one_in(self.habits.naps) {
                self.asleep_until = now + self.dice.spread(MICROSECOND, self.habits.longest_nap);
            }
        }
        Ok(match self.is_done {
            true if self.lingers => Activity::Away(Nanos::MAX),
            true => Activity::Closing,
            false => Activity::Away(self.asleep_until),
        })
    }
}

/// Keeps each tag's messages in order, and the tags in none.
pub struct Sending {
    pub requests: Requests,
    unsent: Vec<VecDeque<Parcel>>,
}

impl Sending {
    pub fn new(requests: Requests, receives: &[Vec<Parcel>]) -> Self {
        let mut by_tag = BTreeMap::<_, VecDeque<_>>::new();
        for parcel in receives.iter().flatten() {
            by_tag.entry(parcel.tag).or_default().push_back(*parcel);
        }
        Self {
            requests,
            unsent: by_tag.into_values().collect(),
        }
    }
}

impl<M: Model> Host<Sender<M>> for Sending {
    fn run(&mut self, half: &Driver<Sender<M>>, world: &Shared) -> Result<Activity> {
        let unsent = &mut self.unsent;
        self.requests.work(half, world, |requests, half| {
            let (tags, mut progress) = (unsent.len(), false);
            let first = requests.dice.below(tags.max(1));
            for tag in (first..first + tags).map(|tag| tag % tags) {
                if progress || !requests.has_room() {
                    break;
                }
                let parcel = unsent[tag][0];
                let (buffer, whole) = requests.lend(world, parcel, parcel.text(parcel.size));
                let outcome = calls::send(half, buffer, parcel.tag);
                let Ok(Some(request)) = outcome else {
                    requests.take_back(world, whole, 0);
                    outcome?;
                    continue;
                };
                let buffers = vec![(parcel, whole)];
                requests.open.push_back(Open { request, buffers });
                unsent[tag].pop_front();
                progress = true;
            }
            unsent.retain(|parcels| !parcels.is_empty());
            if (!progress || requests.dice.one_in(4))
                && let Some((open, sizes)) = requests.test(half)?
            {
                let (parcel, whole) = open.buffers[0];
                assert_eq!(sizes[..], [parcel.size.min(parcel.room)], "{parcel:?}");
                if !requests.has_deregistered {
                    requests.take_back(world, whole, parcel.size);
                }
                progress = true;
            }
            Ok((progress, unsent.is_empty()))
        })
    }

    fn on_closed(&mut self, world: &mut World) {
        self.requests.abandon(world, None);
    }
}

pub struct Receiving {
    pub requests: Requests,
    receives: Rc<[Vec<Parcel>]>,
    posted: usize,
}

impl Receiving {
    pub fn new(requests: Requests, receives: Rc<[Vec<Parcel>]>) -> Self {
        Self {
            requests,
            receives,
            posted: 0,
        }
    }
}

fn check(parcel: Parcel, whole: Span, size: u32) {
    assert_eq!(size, parcel.size.min(parcel.room), "{parcel:?}");
    let bytes = copy_of(whole.prefix(parcel.room));
    let (message, rest) = bytes.split_at(size as usize);
    assert!(message == parcel.text(size), "wrong bytes in {parcel:?}");
    assert!(*rest == BLANK[..rest.len()], "bytes beyond {parcel:?}");
}

impl<M: Model> Host<Receiver<M>> for Receiving {
    fn run(&mut self, half: &Driver<Receiver<M>>, world: &Shared) -> Result<Activity> {
        let (receives, posted) = (&self.receives, &mut self.posted);
        self.requests.work(half, world, |requests, half| {
            let mut progress = false;
            if let Some(parcels) = receives.get(*posted).filter(|_| requests.has_room()) {
                let (tagged, buffers): (Vec<_>, Vec<_>) = parcels
                    .iter()
                    .map(|&parcel| {
                        let blank = &BLANK[..parcel.room as usize];
                        let (buffer, whole) = requests.lend(world, parcel, blank);
                        ((buffer, parcel.tag), (parcel, whole))
                    })
                    .unzip();
                let outcome = calls::receive(half, &tagged);
                if let Ok(Some(request)) = outcome {
                    requests.open.push_back(Open { request, buffers });
                    (*posted, progress) = (*posted + 1, true);
                } else {
                    for (_, whole) in buffers {
                        requests.take_back(world, whole, 0);
                    }
                    outcome?;
                }
            }
            if (!progress || requests.dice.one_in(4))
                && let Some((open, sizes)) = requests.test(half)?
            {
                assert_eq!(sizes.len(), open.buffers.len());
                for ((parcel, whole), size) in open.buffers.into_iter().zip(sizes) {
                    check(parcel, whole, size);
                    if !requests.has_deregistered {
                        requests.take_back(world, whole, 0);
                    }
                }
                progress = true;
            }
            Ok((progress, *posted == receives.len()))
        })
    }

    fn on_closed(&mut self, world: &mut World) {
        self.requests.abandon(world, None);
    }
}
