//! The connections between one of our contexts and one of a peer's, from the first dial to the end.

use super::bulk::Bulk;
use super::control::{Inbox, Outbox};
use super::operations::{Slot, Stage};
use super::session::Session;
use super::tables::Tables;
use crate::clock::{self, Nanos, SECOND};
use crate::endpoint::PeerContext;
use crate::endpoint::dial::Dial;
use crate::endpoint::local::LocalContext;
use crate::endpoint::pipe::Pipe;
use crate::endpoint::sleep::{Need, PollSet};
use crate::endpoint::wire::{Header, kind, violation};
use crate::error::{Error, Result, error};

/// How long the other connections may go on delivering once one has ended.
const DRAIN_TIME: Nanos = 5 * SECOND;

/// Control messages that are read before their answers leave and other links have a turn.
const BATCH: usize = 32;

pub struct PeerLink {
    inbox: Option<Inbox>,
    pub session: Session,
    control_dial: Option<Box<Dial>>,
    bulk_dial: Option<Box<Dial>>,
    /// Why nothing more can begin, and until when what is on its way may still arrive.
    ending: Option<(Error, Nanos)>,
}

impl PeerLink {
    pub fn new(index: usize, peer: PeerContext, local: &LocalContext) -> Result<Box<Self>> {
        Ok(Box::new(Self {
            inbox: None,
            session: Session::new(index, peer),
            control_dial: Some(Dial::new(&local.endpoint, local.context, peer, false)?),
            bulk_dial: None,
            ending: None,
        }))
    }

    pub fn ending(&self) -> Option<&Error> {
        self.ending.as_ref().map(|(why, _)| why)
    }

    /// Closing our control connection tells the peer.
    fn end(&mut self, why: Error) {
        (self.control_dial, self.bulk_dial) = (None, None);
        self.session.outbox = Outbox::default();
        self.ending.get_or_insert((why, clock::now() + DRAIN_TIME));
    }

    /// Takes a connection that the peer has made.
    pub fn attach(&mut self, mut pipe: Pipe, is_bulk: bool, local: &LocalContext) {
        pipe.report_to(&local.bell);
        let session = &mut self.session;
        match is_bulk {
            _ if self.ending.is_some() => {}
            true if session.bulk_in.pipe.is_none() => session.bulk_in.pipe = Some(pipe),
            false if self.inbox.is_none() => match Inbox::new(pipe) {
                Ok(inbox) => {
                    self.inbox = Some(inbox);
                    session.outbox.push(Header::new(kind::WELCOME, 0), &[]);
                }
                Err(why) => self.end(why),
            },
            _ => self.end(violation("a second connection")),
        }
    }

    /// Returns whether anything happened, or why the link is over. Reading stops as soon as
    /// `awaited` has finished.
    pub fn advance(&mut self, tables: &mut Tables, awaited: Option<Slot>) -> Result<bool> {
        let mut worked = false;
        if self.is_dialling() {
            match self.dial(&tables.local) {
                Ok(connected) => worked |= connected,
                Err(why) => self.end(why),
            }
        }
        for _ in 0..BATCH {
            let Some(inbox) = &mut self.inbox else { break };
            match inbox.next() {
                Ok(Some(frames)) => self.session.on_frames(frames, tables)?,
                Ok(None) => break,
                Err(why) => {
                    self.inbox = None;
                    self.end(why);
                }
            }
            worked = true;
            if awaited.is_some_and(|slot| tables.operations[slot].stage == Stage::Finished) {
                break;
            }
        }
        // The peer hears what we await before we spend time on payload.
        worked |= self.flush(tables);
        let mut moved = self.advance_bulk(|session| &mut session.bulk_out, tables);
        moved |= self.advance_bulk(|session| &mut session.bulk_in, tables);
        if moved {
            self.flush(tables);
        }
        let Session {
            bulk_in, bulk_out, ..
        } = &self.session;
        let may_deliver = self.inbox.is_some() || bulk_in.is_flying() || bulk_out.is_flying();
        match &self.ending {
            Some((why, until)) if !may_deliver || clock::now() >= *until => Err(why.clone()),
            _ => Ok(worked || moved),
        }
    }

    /// Starts what can be started and lets frames leave. Returns whether anything happened.
    pub fn flush(&mut self, tables: &mut Tables) -> bool {
        let mut worked = false;
        while self.ending.is_none() {
            let session = &mut self.session;
            worked |= session.start_queued(tables);
            let mut posted = Ok(false);
            if !session.pulls.is_empty() {
                session.send_pulls(tables);
                // The receives go first, so that the sender finds a credit there.
                posted = session.bulk_in.post();
            }
            match posted.and_then(|_| session.outbox.flush()) {
                Ok(true) if session.has_queued() => worked = true,
                Ok(flushed) => return worked || flushed,
                Err(why) => self.end(why),
            }
        }
        worked
    }

    fn advance_bulk(&mut self, end: fn(&mut Session) -> &mut Bulk, tables: &mut Tables) -> bool {
        let (session, mut worked) = (&mut self.session, false);
        if !end(session).is_busy() {
            return false;
        }
        let mut advance = || {
            while let Some((purpose, flaw)) = end(session).take_finished(&mut worked)? {
                session.on_moved(purpose, flaw, tables);
            }
            end(session).post()
        };
        match advance() {
            Ok(posted) => worked || posted,
            Err(why) => {
                end(&mut self.session).pipe = None;
                self.end(why);
                true
            }
        }
    }

    fn is_dialling(&self) -> bool {
        let session = &self.session;
        let needs_bulk = session.is_asked_for_bulk && session.bulk_out.pipe.is_none();
        self.ending.is_none() && (!session.is_welcome || self.control_dial.is_some() || needs_bulk)
    }

    /// Returns whether a connection was made.
    fn dial(&mut self, local: &LocalContext) -> Result<bool> {
        let session = &mut self.session;
        if let Some(mut pipe) = Dial::poll(&mut self.control_dial)? {
            pipe.report_to(&local.bell);
            return session.outbox.connect(pipe).map(|()| true);
        }
        // With no connection from the peer yet, only ours can show that it has gone.
        let has_ended = |pipe: &Pipe| pipe.connection.status().ended;
        if self.inbox.is_none() && session.outbox.pipe().is_some_and(has_ended) {
            return Err(error!(Remote, "it closed or failed while connecting"));
        }
        if session.is_asked_for_bulk && session.bulk_out.pipe.is_none() {
            if self.bulk_dial.is_none() {
                self.bulk_dial = Some(Dial::new(
                    &local.endpoint,
                    local.context,
                    session.peer,
                    true,
                )?);
            }
            if let Some(mut pipe) = Dial::poll(&mut self.bulk_dial)? {
                pipe.report_to(&local.bell);
                session.bulk_out.pipe = Some(pipe);
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn pipes(&self) -> impl Iterator<Item = &Pipe> {
        let session = &self.session;
        let control = [session.outbox.pipe(), self.inbox.as_ref().map(Inbox::pipe)];
        let bulk = [&session.bulk_out.pipe, &session.bulk_in.pipe].map(Option::as_ref);
        control.into_iter().chain(bulk).flatten()
    }

    pub fn sweep(&mut self) {
        let Session {
            bulk_in, bulk_out, ..
        } = &mut self.session;
        let pipes = bulk_in.pipe.iter_mut().chain(&mut bulk_out.pipe);
        pipes.for_each(Pipe::sweep);
    }

    /// Only a connection with requests is watched, since only a request's test reads its sockets.
    pub fn watch(&self, poll_set: &mut PollSet) {
        let Session {
            outbox,
            bulk_in,
            bulk_out,
            ..
        } = &self.session;
        let mut watch = |pipe: Option<&Pipe>, is_busy: bool, need| {
            if let Some(pipe) = pipe.filter(|_| is_busy) {
                pipe.watch(poll_set, need);
            }
        };
        watch(self.inbox.as_ref().map(Inbox::pipe), true, Need::Polling);
        watch(outbox.pipe(), outbox.is_busy(), Need::Polling);
        watch(bulk_in.pipe.as_ref(), bulk_in.is_busy(), Need::Polling);
        watch(bulk_out.pipe.as_ref(), bulk_out.is_busy(), Need::Timing);
        // A send that was put off may have read the acknowledgement that a test needs, or the reverse.
        let is_sending = outbox.is_busy() || bulk_out.is_busy();
        if is_sending || self.is_dialling() || self.ending.is_some() {
            poll_set.need(Need::Polling);
        }
    }
}
