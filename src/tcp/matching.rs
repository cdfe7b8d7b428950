//! Matches sends to credits, where a small message is copied and need not wait for its own.

use super::frame::{COPY_LIMIT, Destination};
use super::ring::Ring;
use super::window::Window;
use crate::error::{Doing, Result};
use crate::limits::MAX_REQUESTS;
use crate::proto::{FIRST_CREDIT, Group, MAX_COPIES, Matcher, Message, SendLanes, too_long};

/// What matching needs of a sender's streams.
pub trait CopyLanes: SendLanes<Destination = Destination> {
    /// Reads what has come. Acknowledgements wait for `poll`.
    fn fetch_credits(&mut self);

    /// Whether all that has been posted will leave without further calls.
    fn has_written_all(&self) -> bool;
}

pub struct EarlyMatcher {
    window: Window,
    /// Those from `oldest` up to `next` have been read, and `oldest` is unfilled.
    groups: Ring<Group, MAX_REQUESTS>,
    oldest: u32,
    next: u32,
    /// Stands for the receive of a message that goes early.
    unknown: Group,
    name: String,
}

impl EarlyMatcher {
    fn group(&mut self, number: u32) -> &mut Group {
        self.groups.at(number)
    }

    fn skip_filled(&mut self) {
        while self.oldest != self.next && self.group(self.oldest).is_filled() {
            self.oldest = self.oldest.wrapping_add(1);
        }
    }

    /// Reads the credits that have come, and gives early messages their buffers, as the receiver does.
    fn absorb(&mut self, lanes: &impl SendLanes) -> Result<()> {
        while (self.next.wrapping_sub(self.oldest) as usize) < MAX_REQUESTS {
            let group = self.groups.at(self.next);
            if !lanes.credit(self.next, &mut group.credit) {
                break;
            }
            self.next = self.next.wrapping_add(1);
            group.open();
            for buffer in 0..group.credit.len() {
                let target = group.credit[buffer];
                match self.window.match_early(target.tag) {
                    Some(size) if size > target.size => {
                        return Err(too_long(&self.name, size, target.size));
                    }
                    Some(_) => _ = group.take(target.tag),
                    None => {}
                }
            }
            self.skip_filled();
        }
        Ok(())
    }

    /// Takes a buffer of a credit that has been read. Returns the credit and the buffer.
    fn take(&mut self, tag: i32) -> Option<(u32, usize)> {
        let oldest = self.oldest;
        let taken = (0..self.next.wrapping_sub(oldest)).find_map(|ahead| {
            let number = oldest.wrapping_add(ahead);
            Some((number, self.group(number).take(tag)?))
        });
        self.skip_filled();
        taken
    }

    fn go_early(&mut self, message: &mut Message<Destination>, tag: i32) -> Option<()> {
        let (copy, early) = self.window.copy_early(message.source, tag, self.next)?;
        message.source = copy.span;
        message.destination = Destination {
            early: Some(early),
            copy: Some(copy.entry),
            ..Destination::default()
        };
        self.unknown.open();
        Some(())
    }
}

impl<L: CopyLanes> Matcher<L> for EarlyMatcher {
    const COPIES: usize = MAX_COPIES;

    fn new(name: &str) -> Result<Self> {
        let mut unknown = Group::default();
        unknown.credit.push(Default::default());
        Ok(Self {
            window: Window::new().doing("map the send window")?,
            groups: Ring::new(),
            oldest: FIRST_CREDIT,
            next: FIRST_CREDIT,
            unknown,
            name: name.into(),
        })
    }

    fn next_credit(&self) -> u32 {
        self.next
    }

    fn claim(
        &mut self,
        lanes: &mut L,
        message: &mut Message<Destination>,
        tag: i32,
        may_be_cut: impl FnOnce(u32) -> bool,
    ) -> Result<bool> {
        let size = message.source.len();
        let may_copy = size <= COPY_LIMIT && !may_be_cut(size);
        let mut taken = self.take(tag);
        if taken.is_none() {
            // Only credits free a window that is full of early messages.
            if !may_copy || !self.window.has_room(size) {
                lanes.fetch_credits();
            }
            self.absorb(lanes)?;
            taken = self.take(tag);
        }
        let Some((credit, buffer)) = taken else {
            return Ok(may_copy && self.go_early(message, tag).is_some());
        };
        // As in NCCL's socket transport.
        let room = self.group(credit).credit[buffer].size;
        if size > room {
            return Err(too_long(&self.name, size, room));
        }
        let copy = may_copy.then(|| self.window.copy(message.source)).flatten();
        message.destination = Destination {
            credit,
            buffer: buffer as u8,
            early: None,
            copy: copy.as_ref().map(|copy| copy.entry),
        };
        message.source = copy.map_or(message.source, |copy| copy.span);
        Ok(true)
    }

    fn claimed(&mut self, message: &Message<Destination>) -> &mut Group {
        match message.destination.early {
            Some(_) => &mut self.unknown,
            None => self.group(message.destination.credit),
        }
    }

    fn on_tick(&mut self, lanes: &L) -> Result<()> {
        self.absorb(lanes)
    }

    fn is_copy(message: &Message<Destination>) -> bool {
        message.destination.copy.is_some()
    }

    fn have_copies_left(lanes: &L) -> bool {
        lanes.has_written_all()
    }

    fn has_awaited_copy(&self) -> bool {
        self.window.has_awaited()
    }

    fn on_copy_delivered(&mut self, copy: &Message<Destination>) {
        (copy.destination.copy).inspect(|&entry| self.window.acknowledge(entry));
    }
}
