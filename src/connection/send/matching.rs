//! Matches sends to credits: the nth send with a tag takes the nth buffer with that tag.

use std::hint::cold_path;

use super::window::Window;
use crate::limits::MAX_REQUESTS;
use crate::schedule::Route;
use crate::transport::{Credit, Destination, FIRST_CREDIT, Glance, SendLanes, only, surely};

#[derive(Clone, Default)]
pub struct Group {
    pub credit: Credit,
    pub route: Route,
    /// A bit for each buffer that no send has taken.
    unfilled: u8,
}

impl Group {
    #[inline(always)]
    fn open(&mut self) {
        self.unfilled = ((1u32 << self.credit.len()) - 1) as u8;
    }

    /// Takes the first unfilled buffer with this tag.
    #[inline(always)]
    fn take(&mut self, tag: i32) -> Option<usize> {
        let is_unfilled = |buffer: usize| self.unfilled >> buffer & 1 != 0;
        let mut targets = self.credit.iter().enumerate();
        let (buffer, _) =
            targets.find(|&(buffer, target)| target.tag == tag && is_unfilled(buffer))?;
        self.unfilled &= !(1 << buffer);
        Some(buffer)
    }
}

/// A buffer that a send has taken.
#[derive(Clone, Copy)]
pub struct Claim {
    pub number: u32,
    pub buffer: usize,
}

pub struct Matcher {
    /// Where a send never goes before its credit, only the oldest unfilled group is ever read.
    only: Group,
    only_number: u32,
    /// Elsewhere, those from `oldest` up to `next` have been read, and `oldest` is unfilled.
    groups: Box<[Group]>,
    oldest: u32,
    next: u32,
}

impl Matcher {
    pub fn new<L: SendLanes>() -> Self {
        Self {
            only: Group::default(),
            only_number: FIRST_CREDIT.wrapping_sub(1),
            groups: vec![Group::default(); if L::COPIES { MAX_REQUESTS } else { 0 }].into(),
            oldest: FIRST_CREDIT,
            next: FIRST_CREDIT,
        }
    }

    /// The first credit that has not been read.
    pub fn next(&self) -> u32 {
        self.next
    }

    /// A group stays as it is until another credit is read.
    #[inline(always)]
    pub fn group<L: SendLanes>(&mut self, number: u32) -> &mut Group {
        match L::COPIES {
            true => &mut self.groups[number as usize % MAX_REQUESTS],
            false => &mut self.only,
        }
    }

    #[inline(always)]
    fn read_next<L: SendLanes>(&mut self, lanes: &L) -> Option<&mut Group> {
        let number = self.next;
        if !lanes.credit(number, &mut self.group::<L>(number).credit) {
            return None;
        }
        self.next = number.wrapping_add(1);
        let group = self.group::<L>(number);
        group.route = Route::Undecided;
        Some(group)
    }

    fn skip_filled<L: SendLanes>(&mut self) {
        while self.oldest != self.next && self.group::<L>(self.oldest).unfilled == 0 {
            self.oldest = self.oldest.wrapping_add(1);
        }
    }

    /// Reads the credits that have come, and gives early messages their buffers, as the receiver
    /// does. The error has the sizes of a message and of a buffer that is too short for it.
    pub fn absorb<L: SendLanes>(&mut self, lanes: &L, window: &mut Window) -> Result<(), [u32; 2]> {
        while (self.next.wrapping_sub(self.oldest) as usize) < MAX_REQUESTS
            && let Some(group) = self.read_next(lanes)
        {
            group.open();
            for (buffer, target) in group.credit.iter().enumerate() {
                match window.match_early(target.tag) {
                    Some(size) if size > target.size => return Err([size, target.size]),
                    Some(_) => group.unfilled &= !(1 << buffer),
                    None => {}
                }
            }
            self.skip_filled::<L>();
        }
        Ok(())
    }

    /// The usual claims, where nothing goes before its credit: a credit's only buffer, or the next
    /// of a group.
    #[inline(always)]
    pub fn claim_usual<L: SendLanes>(
        &mut self,
        lanes: &L,
        tag: i32,
        size: u32,
        into: &mut Destination,
    ) -> Glance<()> {
        let fits = |wanted: i32, room: u32| wanted == tag && size <= room;
        if self.only.unfilled == 0 {
            let number = self.next;
            only!(lanes.lone_credit(number, fits, into));
            self.next = number.wrapping_add(1);
            return Glance::Only(());
        }
        cold_path();
        let unfilled = self.only.unfilled;
        let buffer = unfilled.trailing_zeros() as usize;
        let target = self.only.credit.get(buffer);
        let target = surely!(target.filter(|target| fits(target.tag, target.size)));
        *into = target.destination(self.only_number, buffer);
        self.only.unfilled = unfilled & (unfilled - 1);
        Glance::Only(())
    }

    /// The route and the number of the buffers that came with the last usual claim.
    #[inline(always)]
    pub fn last_route(&mut self) -> (&mut Route, usize) {
        if self.only_number != self.next.wrapping_sub(1) {
            self.only.route = Route::Undecided;
            return (&mut self.only.route, 1);
        }
        (&mut self.only.route, self.only.credit.len())
    }

    /// Takes the buffer for a send, if its credit is here.
    #[inline(always)]
    pub fn claim<L: SendLanes>(&mut self, lanes: &L, tag: i32) -> Option<Claim> {
        if L::COPIES {
            let oldest = self.oldest;
            let claim = (0..self.next.wrapping_sub(oldest)).find_map(|ahead| {
                let number = oldest.wrapping_add(ahead);
                let buffer = self.group::<L>(number).take(tag)?;
                Some(Claim { number, buffer })
            });
            self.skip_filled::<L>();
            return claim;
        }
        if self.only.unfilled == 0 {
            self.read_next(lanes)?.open();
            self.only_number = self.next.wrapping_sub(1);
        }
        let (number, buffer) = (self.only_number, self.only.take(tag)?);
        Some(Claim { number, buffer })
    }
}
