//! How a half ends, and says goodbye.

use super::{Common, Goodbye};
use crate::clock::{Nanos, SECOND};
use crate::error::{Error, ErrorKind, Result, error};
use crate::proto::events::SocketState;
use crate::proto::lane_table::Phase;
use crate::proto::note::{Note, Parting};
use crate::proto::retry::Repeat;
use crate::proto::transport::Lanes;

/// How long a goodbye is repeated.
const LINGER: Nanos = 10 * SECOND;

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

    /// Whether either host has closed it, or the peer has said why it could not go on.
    pub(in crate::proto) fn has_parted(&self) -> bool {
        self.was_closed || self.peer_has_left
    }

    /// Whether the half has ended and has nothing more to say.
    pub fn is_finished(&self) -> bool {
        self.ended.is_some() && self.goodbye.is_none() && self.stops == 0
    }

    /// Whether it has ended, and a lane may still touch the buffers of unfinished requests.
    pub(in crate::proto) fn is_stopping(&self) -> bool {
        self.ended.is_some() && self.stops > 0
    }

    /// Whether it has ended, and none can.
    pub(in crate::proto) fn has_stopped(&self) -> bool {
        self.ended.is_some() && self.stops == 0 && self.stop_failure.is_none()
    }

    /// The error, if a lane could not be stopped.
    pub fn check_stops(&self) -> Result<()> {
        self.stop_failure.clone().map_or(Ok(()), Err)
    }

    /// For an unfinished request, whose buffer an error gives back to the host.
    #[cold]
    pub(in crate::proto) fn check_once_stopped(&self) -> Result<()> {
        match self.is_stopping() {
            true => Ok(()),
            false => self.check_stops().and(self.check()),
        }
    }

    pub(in crate::proto) fn aborted(&self) -> Error {
        let name = &self.config.name;
        error!(
            InvalidUsage,
            "{name}: aborted, because memory was deregistered while a transfer used it"
        )
    }

    /// Answers the peer's goodbye, and returns the error for what can now never finish.
    pub(in crate::proto) fn on_goodbye(&mut self, parting: Parting) -> Error {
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

    pub(in crate::proto) fn on_farewell(&mut self) {
        (self.peer_has_left, self.goodbye) = (true, None);
    }

    /// Ends the half and stops every lane.
    #[cold]
    pub(in crate::proto) fn fail(&mut self, error: Error, parting: Parting) -> Error {
        let now = L::now();
        for lane in 0..self.table.known() {
            self.table.enter(lane, Phase::Down, now);
            self.table[lane].lead.attempt = None;
            self.stop(lane);
        }
        self.share.give_back();
        self.watchdog.clear();
        self.end(error, parting)
    }

    /// Ends a half that has nothing in flight. Its lanes stay, to carry the goodbye.
    pub(in crate::proto) fn end(&mut self, error: Error, parting: Parting) -> Error {
        self.was_closed |= self.ended.is_none() && parting == Parting::Closed;
        if self.ended.is_none() && !self.peer_has_left {
            let deadline = L::now() + LINGER;
            self.goodbye = Some(Goodbye {
                parting,
                repeat: Repeat::default(),
                deadline,
            });
        }
        self.ended.get_or_insert(error).clone()
    }

    #[cold]
    pub fn break_down(&mut self, error: Error) -> Error {
        let parting = Parting::Failed(error.kind());
        self.fail(error, parting)
    }

    pub(in crate::proto) fn closed(&self) -> Error {
        error!(
            InvalidUsage,
            "{}: the connection is closed", self.config.name
        )
    }

    pub(super) fn postpone_goodbye(&mut self, missed: Nanos, now: Nanos) {
        if let Some(goodbye) = &mut self.goodbye {
            goodbye.deadline = (goodbye.deadline + missed).min(now + LINGER);
        }
    }

    pub(in crate::proto) fn is_goodbye_due(&mut self, now: Nanos) -> bool {
        let is_gone = self.socket == SocketState::Gone;
        let goodbye = self.goodbye.take();
        let Some(mut goodbye) = goodbye.filter(|goodbye| now < goodbye.deadline && !is_gone) else {
            return false;
        };
        let is_due = self.is_due(&mut goodbye.repeat, now);
        self.goodbye = Some(goodbye);
        is_due
    }

    pub(in crate::proto) fn say_goodbye(&mut self) {
        if let Some(Goodbye { parting, .. }) = self.goodbye {
            self.say(Note::Goodbye(parting));
        }
    }
}
