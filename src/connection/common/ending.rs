//! How a half ends, and says goodbye.

use super::Common;
use crate::clock::{Nanos, SECOND};
use crate::connection::Link;
use crate::connection::pacing::Repeat;
use crate::error::{Error, ErrorKind, Result, error};
use crate::lane_set::LaneSet;
use crate::transport::{Lanes, Note, Parting};

/// How long a goodbye is repeated.
const LINGER: Nanos = 10 * SECOND;

pub(super) struct Goodbye {
    parting: Parting,
    repeat: Repeat,
    deadline: Nanos,
}

impl Goodbye {
    pub(super) fn postpone(&mut self, missed: Nanos, now: Nanos) {
        self.deadline = (self.deadline + missed).min(now + LINGER);
    }
}

impl<L: Lanes> Common<L> {
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.ended
            .as_ref()
            .map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Why it ended, unless that is only that a host closed it.
    pub fn failure(&self) -> Option<&Error> {
        self.ended.as_ref().filter(|_| !self.was_closed)
    }

    /// Whether the half has ended and has nothing more to say.
    pub fn is_finished(&self) -> bool {
        self.ended.is_some() && self.goodbye.is_none()
    }

    pub(in crate::connection) fn aborted(&self) -> Error {
        let name = &self.config.name;
        error!(
            InvalidUsage,
            "{name}: aborted, because memory was deregistered while a transfer used it"
        )
    }

    /// Answers the peer's goodbye, and returns the error for what can now never finish.
    pub(in crate::connection) fn on_goodbye(&mut self, parting: Parting) -> Error {
        self.say(Note::Farewell);
        self.on_farewell();
        self.was_closed |= self.ended.is_none() && parting == Parting::Closed;
        let name = &self.config.name;
        match parting {
            Parting::Closed => error!(Remote, "{name}: the peer has closed the connection"),
            Parting::Failed(ErrorKind::InvalidUsage) => error!(
                InvalidUsage,
                "{name}: a message was longer than its receive; the peer's log has the sizes"
            ),
            Parting::Failed(_) => error!(
                Remote,
                "{name}: the peer's end has failed; its log says why"
            ),
        }
    }

    pub(in crate::connection) fn on_farewell(&mut self) {
        (self.peer_has_left, self.goodbye) = (true, None);
    }

    /// Ends the half and stops every lane before it returns.
    #[cold]
    pub(in crate::connection) fn fail(&mut self, error: Error, parting: Parting) -> Error {
        self.up = LaneSet::EMPTY;
        (0..self.lanes.count()).for_each(|lane| drop(self.lanes.remove(lane)));
        self.end(error, parting)
    }

    /// Ends a half that has nothing in flight. Its lanes stay, to carry the goodbye.
    pub(in crate::connection) fn end(&mut self, error: Error, parting: Parting) -> Error {
        self.was_closed |= self.ended.is_none() && parting == Parting::Closed;
        self.allowance.revoke();
        if self.ended.is_none() && !self.peer_has_left {
            let deadline = self.lanes.now() + LINGER;
            self.goodbye = Some(Goodbye {
                parting,
                repeat: Repeat::default(),
                deadline,
            });
        }
        self.ended.get_or_insert(error).clone()
    }

    #[cold]
    pub(in crate::connection) fn break_down(&mut self, error: Error) -> Error {
        let parting = Parting::Failed(error.kind());
        self.fail(error, parting)
    }

    pub(in crate::connection) fn closed(&self) -> Error {
        error!(
            InvalidUsage,
            "{}: the connection is closed", self.config.name
        )
    }

    /// The upkeep of a half that has ended. `finals` go before each goodbye.
    pub(in crate::connection) fn take_leave(
        &mut self,
        now: Nanos,
        finals: impl Iterator<Item = Note>,
    ) {
        while self.lanes.take_failure().is_some() {}
        self.goodbye
            .take_if(|goodbye| now >= goodbye.deadline || self.link == Link::Refused);
        let Some(goodbye) = &mut self.goodbye else {
            return;
        };
        let (due, parting) = (goodbye.repeat.is_due(now), goodbye.parting);
        self.next_upkeep = self.next_upkeep.min(goodbye.repeat.due);
        if due {
            finals
                .chain([Note::Goodbye(parting)])
                .for_each(|note| self.say(note));
        }
    }
}

#[cold]
pub fn too_long(name: &str, sent: u32, room: u32) -> Error {
    error!(
        InvalidUsage,
        "{name}: a message of {sent} bytes is longer than its receive of {room}; check that all ranks \
         agree on the collective's size and on NCCL_PROTO and NCCL_ALGO"
    )
}
