//! Where a process takes the questions of `braid why`: from its own machine at a door, and from peers on
//! their circuits. Each question gets a thread, so neither the host nor the monitor waits for one.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use super::monitor::{Subscription, Watched};
use crate::clock::{self, MICROSECOND, MILLISECOND, Nanos, Stamp};
use crate::error::{Doing, Result};
use crate::locks::{PerProcess, lock};
use crate::proto::Posture;
use crate::settings::Settings;
use crate::telemetry::origin;
use crate::telemetry::who::shortened;
use crate::threads;
use crate::why::{
    self, Absence, Caller, Door, Inquiry, Link, Local, Message, Question, Reply, WINDOW, Watch, Who,
};

/// At once. Each lasts for at least the window, which bounds their rate.
const MAX_QUESTIONS: usize = 4;
const MAX_CALLERS: usize = 48;

/// A question may come again, by a longer way, after it has been answered.
const REMEMBERED: usize = 32;

/// What may wait for a question's thread. A peer that sends more is not heard.
const INBOX: usize = 1024;

/// Between samples: at least, and for each half, so that sampling takes a small part of the time.
const PACE: Nanos = 2 * MILLISECOND;
const PACE_EACH: Nanos = 40 * MICROSECOND;

static DESK: PerProcess<Weak<Desk>> = PerProcess::new();

/// A half.
pub trait Observed: Send + Sync {
    fn posture(&self) -> Posture;

    /// Has it probe its idle lanes.
    fn doubt(&self);
}

/// A circuit.
pub trait Line: Send + Sync {
    fn say(&self, message: Message);

    /// Whether the peer's machine takes what is said.
    fn is_heard(&self) -> bool;
}

/// A half's place at the desk.
pub struct Seat {
    pub link: Link,
    pub half: OnceLock<Weak<dyn Observed>>,
    line: Weak<dyn Line>,
    desk: Arc<Desk>,
}

/// Whom a process answers.
enum Asker {
    Peer(Arc<Seat>),
    Local(Caller),
}

impl Asker {
    fn reply(&self, id: u64, reply: Reply) {
        match self {
            Self::Peer(seat) => seat.say(Message::Reply(id, reply)),
            Self::Local(caller) => caller.say(&Message::Reply(id, reply)),
        }
    }
}

enum News {
    Awaited(Arc<Seat>),
    FromPeer(Arc<Seat>, Reply),
    FromMate(usize, Reply),
}

/// With the time at which each came.
type Inbox = SyncSender<(News, Nanos)>;

pub struct Desk {
    who: Who,
    seats: Mutex<Vec<Weak<Seat>>>,
    door: Option<Door>,
    /// The job's other processes on this machine, when it first connected.
    first_mates: OnceLock<Vec<Who>>,
    callers: AtomicUsize,
    /// Newest first, each with its thread's inbox while that runs.
    questions: Mutex<VecDeque<(u64, Option<Inbox>)>>,
    monitor: Subscription,
}

impl Desk {
    /// It lasts as long as the devices do.
    pub fn of(settings: &Settings) -> Result<Arc<Self>> {
        let mut known = DESK.lock();
        if let Some(desk) = known.upgrade() {
            return Ok(desk);
        }
        let (who, monitor) = (Self::who(), Subscription::new()?);
        let open = || {
            let door = Door::open(&who, &origin::of_this_process(settings.job.as_deref()).job)?;
            monitor
                .watch(&door.listener)
                .doing("watch a socket")
                .map(|()| door)
        };
        let warn = |why| log::info!("braid why cannot be asked here: {why}");
        let desk = Arc::new(Self {
            door: settings
                .telemetry
                .then(open)
                .and_then(|door| door.map_err(warn).ok()),
            who,
            seats: Mutex::default(),
            first_mates: OnceLock::new(),
            callers: AtomicUsize::new(0),
            questions: Mutex::default(),
            monitor,
        });
        desk.monitor.start(Arc::<Self>::downgrade(&desk));
        *known = Arc::downgrade(&desk);
        Ok(desk)
    }

    /// This process.
    pub fn who() -> Who {
        Who {
            rank: crate::settings::launcher::Environment::OWN.rank_label(),
            host: shortened(&crate::machine::host_name()),
            pid: std::process::id(),
        }
    }

    pub fn seat(self: Arc<Self>, link: Link, line: Weak<dyn Line>) -> Arc<Seat> {
        (self.first_mates).get_or_init(|| self.mates().into_iter().map(|it| it.who).collect());
        let (half, desk) = (OnceLock::new(), self.clone());
        let seat = Arc::new(Seat {
            link,
            half,
            line,
            desk,
        });
        let mut seats = lock(&self.seats);
        if seats.len() == seats.capacity() {
            seats.retain(|it| it.strong_count() > 0);
        }
        seats.push(Arc::downgrade(&seat));
        seat
    }

    fn mates(&self) -> Vec<Local> {
        self.door.as_ref().map(Door::mates).unwrap_or_default()
    }

    fn pass(&self, id: u64, news: News) {
        let questions = lock(&self.questions);
        if let Some((_, Some(inbox))) = questions.iter().find(|it| it.0 == id) {
            let _ = inbox.try_send((news, clock::now()));
        }
    }

    fn on_question(self: &Arc<Self>, question: Question, asker: Asker) {
        let (id, mut questions) = (question.id, lock(&self.questions));
        let is_known = questions.iter().any(|it| it.0 == id);
        let has_room = questions.iter().filter(|it| it.1.is_some()).count() < MAX_QUESTIONS;
        let Some(inquiry) = Inquiry::new(question, clock::now()).filter(|_| has_room && !is_known)
        else {
            drop(questions);
            return asker.reply(
                id,
                if is_known {
                    Reply::Taken
                } else {
                    Reply::Refused
                },
            );
        };
        let (inbox, news) = mpsc::sync_channel(INBOX);
        questions.truncate(REMEMBERED - 1);
        questions.push_front((id, Some(inbox.clone())));
        drop(questions);
        asker.reply(id, Reply::Joined);
        let own = self.clone();
        let answer = move || {
            let inquiry = own.inquire(inquiry, matches!(asker, Asker::Peer(_)), inbox, news);
            asker.reply(id, Reply::Done(inquiry.into_clues().into()));
            own.close(id);
        };
        if threads::spawn("braid why", answer).is_err() {
            self.close(id);
        }
    }

    fn close(&self, id: u64) {
        let mut questions = lock(&self.questions);
        (questions.iter_mut().filter(|it| it.0 == id)).for_each(|it| it.1 = None);
    }

    /// Whoever asked at the door has asked the rest of the machine too.
    fn inquire(
        &self,
        mut inquiry: Inquiry,
        asks_mates: bool,
        inbox: Inbox,
        news: mpsc::Receiver<(News, Nanos)>,
    ) -> Inquiry {
        let seats = Vec::from_iter(lock(&self.seats).iter().filter_map(Weak::upgrade));
        let postures = Vec::from_iter(seats.iter().map(|it| it.posture()));
        let live = Vec::from_iter((0..seats.len()).filter(|&it| !postures[it].has_ended));
        let age = |&it: &usize| {
            (
                seats[it].link.peer(),
                postures[it].wait.map(|(_, since)| since.age()),
            )
        };
        let asked = Vec::from_iter(
            why::choose(live.iter().map(age))
                .into_iter()
                .map(|it| live[it]),
        );
        for &place in &asked {
            let (_, question) = inquiry.ask(seats[place].link.peer().clone(), clock::now());
            seats[place].say(Message::Ask(question));
        }
        let mates = self.mates();
        let first_mates = self.first_mates.get().into_iter().flatten();
        let lost = first_mates.filter(|&who| mates.iter().all(|it| it.who != *who));
        lost.for_each(|who| inquiry.add_absent(who.clone(), Absence::Left));
        let hear = move |number, reply| {
            drop(inbox.try_send((News::FromMate(number, reply), clock::now())))
        };
        why::ask_mates(&mut inquiry, if asks_mates { &mates } else { &[] }, hear);
        (seats.iter().filter_map(|it| it.half())).for_each(|half| half.doubt());

        let links = seats.iter().map(|it| it.link.clone());
        let mut watch = Some(Watch::new(links.zip(postures)));
        let mut sample_at = inquiry.began;
        let place_of = |seat: &Arc<Seat>| seats.iter().position(|it| Arc::ptr_eq(it, seat));
        let why_silent = |number: usize| match asked.get(number).map(|&it| seats[it].line.upgrade())
        {
            Some(line) if !line.as_ref().is_some_and(|it| it.is_heard()) => Absence::Unreached,
            _ => Absence::Frozen,
        };
        loop {
            let now = clock::now();
            if let Some(open) = watch.as_mut().filter(|_| now >= sample_at) {
                open.sample(
                    seats.iter().map(|it| it.posture()),
                    clock::now() - inquiry.began,
                );
                for place in open.take_awaited() {
                    seats[place].say(Message::Awaited(inquiry.id()));
                }
                sample_at = now + (seats.len() as Nanos * PACE_EACH).clamp(PACE, WINDOW / 20);
                if now >= inquiry.began + WINDOW {
                    let lasted = clock::now() - inquiry.began;
                    inquiry.add_own(open.finish(&self.who, !mates.is_empty(), lasted, Stamp::age));
                    watch = None;
                }
            }
            // What has come is heard first, in case it is this thread that is late.
            let mut next = news.try_recv().ok();
            if next.is_none() {
                let due = inquiry
                    .review(now, why_silent)
                    .into_iter()
                    .chain(watch.as_ref().map(|_| sample_at));
                let Some(due) = due.min() else { return inquiry };
                next = news
                    .recv_timeout(Duration::from_nanos(due.saturating_sub(clock::now())))
                    .ok();
            }
            match next {
                Some((News::Awaited(seat), _)) => {
                    if let Some((watch, place)) = watch.as_mut().zip(place_of(&seat)) {
                        watch.on_awaited(place);
                    }
                }
                Some((News::FromPeer(seat, reply), at)) => {
                    if let Some(number) = asked.iter().position(|&it| Some(it) == place_of(&seat)) {
                        inquiry.on_reply(number, reply, at);
                    }
                }
                Some((News::FromMate(number, reply), at)) => inquiry.on_reply(number, reply, at),
                None => {}
            }
        }
    }

    fn serve(self: Arc<Self>, mut caller: Caller) {
        let own = self.clone();
        let hear = move || {
            if let Some(question) = caller.hear_question() {
                own.on_question(question, Asker::Local(caller));
            }
            own.callers.fetch_sub(1, Ordering::Relaxed);
        };
        if self.callers.fetch_add(1, Ordering::Relaxed) >= MAX_CALLERS
            || threads::spawn("braid why", hear).is_err()
        {
            self.callers.fetch_sub(1, Ordering::Relaxed);
        }
    }
}

impl Watched for Desk {
    /// However many knock, they get a few moments of every ten milliseconds.
    fn attend(&self, _: bool) -> Option<Nanos> {
        let (door, own) = (self.door.as_ref()?, DESK.lock().upgrade()?);
        for _ in 0..8 {
            door.admit()?
                .into_iter()
                .for_each(|caller| own.clone().serve(caller));
        }
        Some(clock::now() + 10 * MILLISECOND)
    }
}

impl Seat {
    fn half(&self) -> Option<Arc<dyn Observed>> {
        self.half.get()?.upgrade()
    }

    fn posture(&self) -> Posture {
        let ended = Posture {
            has_ended: true,
            ..Posture::default()
        };
        self.half().map_or(ended, |half| half.posture())
    }

    fn say(&self, message: Message) {
        self.line.upgrade().inspect(|line| line.say(message));
    }

    /// It has come on the half's circuit.
    pub fn on_message(self: &Arc<Self>, message: Message) {
        match message {
            Message::Ask(question) => self.desk.on_question(question, Asker::Peer(self.clone())),
            Message::Awaited(id) => self.desk.pass(id, News::Awaited(self.clone())),
            Message::Reply(id, reply) => self.desk.pass(id, News::FromPeer(self.clone(), reply)),
        }
    }
}
