//! Copies of small messages, kept until the receiver has consumed them.
//!
//! The receiver holds an early message at the same offset of a window of its own, so room here is
//! room there, and it never has to stop reading.

use std::collections::VecDeque;

use super::frame::{Early, WINDOW_BYTES};
use crate::memory::{Arena, Span};
use crate::proto::MAX_COPIES;

struct Entry {
    /// Where it ends, counting all bytes since the window was last empty.
    end: u64,
    size: u32,
    /// The tag of an early message whose credit has not come.
    unmatched: Option<i32>,
    acknowledged: bool,
}

pub struct Copy {
    pub span: Span,
    pub entry: u32,
    offset: u32,
}

pub struct Window {
    arena: Arena,
    entries: VecDeque<Entry>,
    first_entry: u32,
    start: u64,
    unmatched: usize,
    next_early: u32,
}

impl Window {
    pub fn new() -> std::io::Result<Self> {
        Ok(Self {
            arena: Arena::new(WINDOW_BYTES as usize)?,
            entries: VecDeque::with_capacity(MAX_COPIES),
            first_entry: 0,
            start: 0,
            unmatched: 0,
            next_early: 0,
        })
    }

    pub fn has_room(&self, size: u32) -> bool {
        self.position(size).is_some()
    }

    /// Where a message would begin, if there is room. None wraps round the end.
    fn position(&self, size: u32) -> Option<u64> {
        let (size, capacity) = (u64::from(size), u64::from(WINDOW_BYTES));
        let end = self.entries.back().map_or(self.start, |entry| entry.end);
        let begin = if end % capacity + size > capacity {
            end.next_multiple_of(capacity)
        } else {
            end
        };
        (self.entries.len() < MAX_COPIES && begin + size - self.start <= capacity).then_some(begin)
    }

    pub fn copy(&mut self, source: Span) -> Option<Copy> {
        let size = source.len();
        let begin = self.position(size)?;
        let offset = (begin % u64::from(WINDOW_BYTES)) as u32;
        // SAFETY: the half that owns the window is the only one to write to its streams, and a stream
        // lets go of its worker when it leaves the half.
        let span = unsafe { self.arena.span() }.part(offset, size)?;
        span.fill_from(source);
        let entry = self.first_entry.wrapping_add(self.entries.len() as u32);
        self.entries.push_back(Entry {
            end: begin + u64::from(size),
            size,
            unmatched: None,
            acknowledged: false,
        });
        Some(Copy {
            span,
            entry,
            offset,
        })
    }

    /// Copies a message that leaves before its credit, which is `from_credit` or later.
    pub fn copy_early(
        &mut self,
        source: Span,
        tag: i32,
        from_credit: u32,
    ) -> Option<(Copy, Early)> {
        let copy = self.copy(source)?;
        self.entries.back_mut()?.unmatched = Some(tag);
        self.unmatched += 1;
        let early = Early {
            number: self.next_early,
            from_credit,
            tag,
            offset: copy.offset,
        };
        self.next_early = self.next_early.wrapping_add(1);
        Some((copy, early))
    }

    /// Gives a buffer to the oldest early message with its tag, and returns that message's size.
    pub fn match_early(&mut self, tag: i32) -> Option<u32> {
        if self.unmatched == 0 {
            return None;
        }
        let entry = self
            .entries
            .iter_mut()
            .find(|entry| entry.unmatched == Some(tag))?;
        entry.unmatched = None;
        let size = entry.size;
        self.unmatched -= 1;
        self.release();
        Some(size)
    }

    /// Whether a message has its credit, and no acknowledgement.
    pub fn has_awaited(&self) -> bool {
        (self.entries.iter()).any(|entry| !entry.acknowledged && entry.unmatched.is_none())
    }

    pub fn acknowledge(&mut self, entry: u32) {
        self.entries[entry.wrapping_sub(self.first_entry) as usize].acknowledged = true;
        self.release();
    }

    /// A message has been consumed once it and all before it have both arrived and been posted.
    fn release(&mut self) {
        while let Some(entry) = self
            .entries
            .front()
            .filter(|e| e.acknowledged && e.unmatched.is_none())
        {
            self.start = entry.end;
            self.entries.pop_front();
            self.first_entry = self.first_entry.wrapping_add(1);
        }
        if self.entries.is_empty() {
            self.start = 0;
        }
    }
}
