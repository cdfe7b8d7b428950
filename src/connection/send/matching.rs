//! Matches sends to credits: the nth send with a tag takes the nth buffer with that tag.

use super::window::Window;
use crate::limits::MAX_REQUESTS;
use crate::schedule::Route;
use crate::transport::{Credit, FIRST_CREDIT, SendLanes};

#[derive(Clone, Default)]
pub struct Group {
    pub credit: Credit,
    pub route: Route,
    /// A bit for each buffer that no send has taken.
    unfilled: u8,
}

/// A buffer that a send has taken.
pub struct Claim<'a> {
    pub number: u32,
    pub buffer: usize,
    pub group: &'a mut Group,
}

/// Credits from `oldest` up to `next` have been read, and `oldest` has an unfilled buffer.
pub struct Matcher {
    groups: Box<[Group]>,
    oldest: u32,
    next: u32,
}

/// Where a send never goes before its credit, only the oldest unfilled group is ever read.
const fn open_groups<L: SendLanes>() -> usize {
    if L::COPIES { MAX_REQUESTS } else { 1 }
}

impl Matcher {
    pub fn new<L: SendLanes>() -> Self {
        Self {
            groups: vec![Group::default(); open_groups::<L>()].into(),
            oldest: FIRST_CREDIT,
            next: FIRST_CREDIT,
        }
    }

    /// The first credit that has not been read.
    pub fn next(&self) -> u32 {
        self.next
    }

    #[inline(always)]
    fn group<L: SendLanes>(&mut self, number: u32) -> &mut Group {
        &mut self.groups[number as usize % open_groups::<L>()]
    }

    #[inline(always)]
    fn read_next<L: SendLanes>(&mut self, lanes: &L) -> Option<&mut Group> {
        let number = self.next;
        if number.wrapping_sub(self.oldest) as usize == open_groups::<L>()
            || !lanes.credit(number, &mut self.group::<L>(number).credit)
        {
            return None;
        }
        self.next = number.wrapping_add(1);
        let group = self.group::<L>(number);
        group.unfilled = ((1u32 << group.credit.len()) - 1) as u8;
        group.route = Route::Undecided;
        Some(group)
    }

    #[inline(always)]
    fn skip_filled<L: SendLanes>(&mut self) {
        while self.oldest != self.next && self.group::<L>(self.oldest).unfilled == 0 {
            self.oldest = self.oldest.wrapping_add(1);
        }
    }

    /// Reads the credits that have come, and gives early messages their buffers, as the receiver
    /// does. The error has the sizes of a message and of a buffer that is too short for it.
    pub fn absorb<L: SendLanes>(&mut self, lanes: &L, window: &mut Window) -> Result<(), [u32; 2]> {
        while let Some(group) = self.read_next(lanes) {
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

    /// Finds the buffer for a send, without taking it.
    #[inline(always)]
    pub fn find<L: SendLanes>(&mut self, lanes: &L, tag: i32) -> Option<(u32, usize)> {
        if !L::COPIES && self.oldest == self.next {
            self.read_next(lanes)?;
        }
        let mut number = self.oldest;
        while number != self.next {
            let group = self.group::<L>(number);
            let mut targets = group.credit.iter().enumerate();
            if let Some((buffer, _)) =
                targets.find(|(buffer, t)| t.tag == tag && group.unfilled >> buffer & 1 != 0)
            {
                return Some((number, buffer));
            }
            number = number.wrapping_add(1);
        }
        None
    }

    /// Takes what `find` found.
    #[inline(always)]
    pub fn claim<L: SendLanes>(&mut self, (number, buffer): (u32, usize)) -> Claim<'_> {
        self.group::<L>(number).unfilled &= !(1 << buffer);
        self.skip_filled::<L>();
        Claim {
            number,
            buffer,
            group: self.group::<L>(number),
        }
    }
}
