//! Matches sends to credits. No send goes before its credit, so only the oldest is ever read.

use crate::error::Result;
use crate::proto::{FIRST_CREDIT, Group, Matcher, Message, SendLanes};

/// The posted buffer that a message is written to.
#[derive(Clone, Copy, Debug, Default)]
pub struct Destination {
    pub credit: u32,
    pub buffer: u8,
}

pub struct InOrder {
    /// That of the credit before `next`.
    group: Group,
    next: u32,
    /// The connection's, until it has been logged that a message was shortened.
    name: Option<String>,
}

impl InOrder {
    #[cold]
    fn on_shortened(&mut self, sent: u32, room: u32) {
        if let Some(name) = self.name.take() {
            log::info!("{name}: a message of {sent} bytes was shortened to its receive of {room}");
        }
    }
}

impl<L: SendLanes<Destination = Destination>> Matcher<L> for InOrder {
    fn new(name: &str) -> Result<Self> {
        Ok(Self {
            group: Group::default(),
            next: FIRST_CREDIT,
            name: Some(name.into()),
        })
    }

    fn next_credit(&self) -> u32 {
        self.next
    }

    #[inline]
    fn claim(
        &mut self,
        lanes: &mut L,
        message: &mut Message<Destination>,
        tag: i32,
        _: impl FnOnce(u32) -> bool,
    ) -> Result<bool> {
        if self.group.is_filled() {
            if !lanes.credit(self.next, &mut self.group.credit) {
                return Ok(false);
            }
            self.group.open();
            self.next = self.next.wrapping_add(1);
        }
        let Some(buffer) = self.group.take(tag) else {
            return Ok(false);
        };
        let target = self.group.credit[buffer];
        message.destination = Destination {
            credit: self.next.wrapping_sub(1),
            buffer: buffer as u8,
        };
        // As in net_ib.
        if message.source.len() > target.size {
            self.on_shortened(message.source.len(), target.size);
            message.source = message.source.prefix(target.size);
        }
        Ok(true)
    }

    fn claimed(&mut self, _: &Message<Destination>) -> &mut Group {
        &mut self.group
    }
}
