//! Rank 0's side of a meeting: it admits the others, collects what they bring, and answers.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::TcpListener;
use std::time::Duration;

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use zerocopy::FromBytes;

use super::Launch;
use super::client::Client;
use super::deadline::Deadline;
use super::wire::{self, Channel, Encoded, Frame, Hello, MAX_CONTROL_BODY, VERSION, kind};
use crate::error::{Doing, Error, Result, error};
use crate::fork::Withheld;

/// Streams that have not said `Hello`. The oldest makes room, and a rank among them dials again.
const MAX_UNIDENTIFIED: usize = 128;
/// How long ranks that come after a failure are still told of it.
const LINGER: Duration = Duration::from_secs(2);
/// Its key in the epoll set. A rank's is its number, and unidentified streams have those above.
const LISTENER: u64 = 1 << 32;

#[derive(Default)]
struct RankState {
    channel: Option<Channel>,
    /// The call that the rank is in, and its bytes.
    brought: Option<(u16, Vec<u8>)>,
}

pub struct Server {
    job: u64,
    epoll: Epoll,
    listener: Option<Withheld<TcpListener>>,
    unidentified: BTreeMap<u64, Channel>,
    last_key: u64,
    /// Ranks of this job that have said `Hello`, rightly or not.
    heard: usize,
    ranks: Vec<RankState>,
    /// Ranks that have brought something.
    present: usize,
    /// A rank in the current call whose time is up.
    overdue: Option<usize>,
    /// The first thing that went wrong. It fails the next call that has not been answered.
    trouble: Option<Error>,
}

impl Server {
    pub fn open(launch: &Launch, deadline: Deadline) -> Result<Self> {
        allow_files(launch.size)?;
        let listener = Withheld::new(listen(launch)?);
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).doing("make an epoll set")?;
        let event = EpollEvent::new(EpollFlags::EPOLLIN, LISTENER);
        epoll
            .add(&listener, event)
            .doing("watch the root address")?;
        let mut server = Self {
            job: launch.job,
            epoll,
            listener: Some(listener),
            unidentified: BTreeMap::new(),
            last_key: LISTENER,
            heard: 1,
            ranks: (0..launch.size).map(|_| RankState::default()).collect(),
            present: 0,
            overdue: None,
            trouble: None,
        };
        let outcome = server.exchange(kind::HELLO, &[], deadline);
        if let Err(error) = &outcome {
            server.tell_all(error);
            let linger = Deadline::after(LINGER.min(deadline.left()));
            while server.heard < launch.size && !linger.has_passed() && server.serve(linger).is_ok()
            {
            }
        }
        outcome.map(|_| server)
    }

    pub fn exchange(&mut self, kind: u16, mine: &[u8], deadline: Deadline) -> Result<Vec<Vec<u8>>> {
        let parts = self.collect(kind, mine, deadline)?;
        let answer = match kind {
            kind::ALL_GATHER => wire::encode(kind::ANSWER, &wire::pack(&parts)),
            _ => wire::encode(kind::ANSWER, &[]),
        };
        self.answer(|_| answer.clone(), deadline)?;
        Ok(parts)
    }

    pub fn scatter(&mut self, parts: &[Vec<u8>], deadline: Deadline) -> Result<Vec<u8>> {
        self.collect(kind::SCATTER, &[], deadline)?;
        self.answer(|rank| wire::encode(kind::ANSWER, &parts[rank]), deadline)?;
        Ok(parts[0].clone())
    }

    fn collect(&mut self, kind: u16, mine: &[u8], deadline: Deadline) -> Result<Vec<Vec<u8>>> {
        self.bring(0, kind, mine.to_vec());
        self.await_all(deadline)?;
        // Before the answer, after which a rank may dial for another meeting.
        self.listener = None;
        self.unidentified.clear();
        (self.present, self.overdue) = (0, None);
        let mut parts = Vec::with_capacity(self.ranks.len());
        for (rank, state) in self.ranks.iter_mut().enumerate() {
            match state.brought.take() {
                Some((theirs, part)) if theirs == kind => parts.push(part),
                _ => {
                    return Err(error!(
                        InvalidUsage,
                        "ranks 0 and {rank} are in different calls of their meeting"
                    ));
                }
            }
        }
        Ok(parts)
    }

    fn answer(&mut self, answer: impl Fn(usize) -> Encoded, deadline: Deadline) -> Result<()> {
        for (rank, state) in self.ranks.iter_mut().enumerate() {
            if let Some(channel) = &mut state.channel {
                channel.send(answer(rank));
            }
        }
        for rank in 1..self.ranks.len() {
            while (self.ranks[rank].channel.as_ref()).is_some_and(|channel| !channel.is_flushed()) {
                if deadline.has_passed() {
                    let span = deadline.span;
                    return Err(error!(Remote, "rank {rank} did not listen for {span:.1?}"));
                }
                self.serve(deadline)?;
            }
        }
        Ok(())
    }

    pub fn tell_all(&mut self, error: &Error) {
        let failure = wire::failure(error);
        let channels = self
            .ranks
            .iter_mut()
            .filter_map(|state| state.channel.as_mut());
        channels.for_each(|channel| channel.send(failure.clone()));
        self.trouble = Some(error.clone());
    }

    fn await_all(&mut self, deadline: Deadline) -> Result<()> {
        loop {
            // Whatever has come is heard before anyone is called missing.
            while self.serve(Deadline::after(Duration::ZERO))? && !deadline.has_passed() {}
            if let Some(error) = &self.trouble {
                return Err(error.clone());
            }
            if self.present == self.ranks.len() {
                return Ok(());
            }
            if let Some(rank) = self.overdue.or(deadline.has_passed().then_some(0)) {
                return Err(self.absence(rank));
            }
            self.serve(deadline)?;
        }
    }

    fn absence(&self, waiting: usize) -> Error {
        const NAMED: usize = 16;
        let missing = (0..self.ranks.len()).filter(|&rank| self.ranks[rank].brought.is_none());
        let names: Vec<_> = missing.take(NAMED).map(|rank| rank.to_string()).collect();
        let (names, size) = (names.join(", "), self.ranks.len());
        let who = match size - self.present {
            1 => format!("rank {names}"),
            count @ ..=NAMED => format!("{count} ranks ({names})"),
            count => format!("{count} ranks ({names}, ...)"),
        };
        let what = self.listener.as_ref().map_or("come", |_| "join");
        error!(
            Remote,
            "{who} of {size} did not {what} before rank {waiting}'s timeout"
        )
    }

    /// Sleeps until something happens, and says whether anything did.
    fn serve(&mut self, deadline: Deadline) -> Result<bool> {
        let mut events = [EpollEvent::empty(); 256];
        let count = match self.epoll.wait(&mut events, deadline.for_poll()) {
            Err(nix::Error::EINTR) => return Ok(true),
            count => count.doing("wait for the other ranks")?,
        };
        for event in &events[..count] {
            match event.data() {
                LISTENER => self.accept()?,
                key @ LISTENER.. => self.read_hello(key)?,
                rank => self.read_from(rank as usize),
            }
        }
        Ok(count > 0)
    }

    fn accept(&mut self) -> Result<()> {
        for _ in 0..MAX_UNIDENTIFIED / 2 {
            let channel = match self.listener.as_ref().map(|listener| listener.accept()) {
                Some(Ok((stream, _))) => Channel::new(stream),
                Some(Err(cause)) if is_exhaustion(&cause) => {
                    return Err(cause).doing("accept a rank at the root address");
                }
                _ => break,
            };
            let Ok(channel) = channel else { continue };
            if self.unidentified.len() == MAX_UNIDENTIFIED {
                self.unidentified.pop_first();
            }
            self.last_key += 1;
            let key = self.last_key;
            (self.epoll.add(&channel.stream, edges(key))).doing("watch a rank")?;
            self.unidentified.insert(key, channel);
        }
        Ok(())
    }

    fn read_hello(&mut self, key: u64) -> Result<()> {
        let Some(mut channel) = self.unidentified.remove(&key) else {
            return Ok(());
        };
        match channel.receive(MAX_CONTROL_BODY) {
            Ok(None) => _ = self.unidentified.insert(key, channel),
            Ok(Some(frame)) if frame.kind == kind::HELLO => match self.check_hello(&frame) {
                Err(refusal) => channel.send(wire::failure(&refusal)),
                Ok(rank) => {
                    let event = &mut edges(rank as u64);
                    (self.epoll.modify(&channel.stream, event)).doing("watch a rank")?;
                    channel.send(wire::encode(kind::ADMITTED, &[]));
                    self.ranks[rank].channel = Some(channel);
                    self.bring(rank, kind::HELLO, Vec::new());
                }
            },
            _ => {}
        }
        Ok(())
    }

    /// The rank that a `Hello` may join as. A bad one from this job ends the meeting.
    fn check_hello(&mut self, frame: &Frame) -> Result<usize> {
        if !frame.body.starts_with(&self.job.to_le_bytes()) {
            return Err(error!(
                InvalidUsage,
                "another job's rank 0 listens at the root address; give each job its own"
            ));
        }
        self.heard += 1;
        let ours = self.ranks.len();
        let hello = Hello::read_from_bytes(&frame.body).ok();
        let claim = hello.map(|hello| (hello.rank.get() as usize, hello.size.get() as usize));
        let fault = match claim {
            _ if frame.version != VERSION => format!(
                "a rank meets by version {} of braid's protocol, and rank 0 by version {VERSION}; run one release on all ranks",
                frame.version
            ),
            None => "a rank's greeting is damaged".into(),
            Some((rank, size)) if size != ours || rank >= ours => {
                format!("rank {rank} says that the job has {size} ranks, and rank 0 says {ours}")
            }
            Some((rank, _)) if self.ranks[rank].brought.is_some() => {
                format!("two processes both say that they are rank {rank}")
            }
            Some((rank, _)) => return self.trouble.clone().map_or(Ok(rank), Err),
        };
        let fault = error!(InvalidUsage, "{fault}");
        Err(self.trouble.get_or_insert(fault).clone())
    }

    fn read_from(&mut self, rank: usize) {
        let limit = wire::max_contribution(self.ranks.len());
        let trouble = loop {
            let state = &mut self.ranks[rank];
            let Some(channel) = &mut state.channel else {
                return;
            };
            channel.flush();
            let frame = match channel.receive(limit) {
                Ok(Some(frame)) => frame,
                Ok(None) => return,
                Err(why) => break error!(Remote, "rank {rank} has died or left: {why}"),
            };
            match (frame.kind, state.brought.is_some()) {
                (kind::GATHER | kind::ALL_GATHER | kind::SCATTER, false) => {
                    self.bring(rank, frame.kind, frame.body);
                }
                (kind::OVERDUE, true) => self.overdue = Some(rank),
                // It crossed the answer.
                (kind::OVERDUE, false) => {}
                (kind::FAILURE, _) => break wire::read_failure(&frame.body),
                (kind, _) => {
                    break error!(
                        Remote,
                        "rank {rank} sent a frame of kind {kind} out of turn"
                    );
                }
            }
        };
        self.ranks[rank].channel = None;
        self.trouble.get_or_insert(trouble);
    }

    fn bring(&mut self, rank: usize, kind: u16, bytes: Vec<u8>) {
        self.ranks[rank].brought = Some((kind, bytes));
        self.present += 1;
    }
}

fn edges(key: u64) -> EpollEvent {
    let flags = EpollFlags::EPOLLIN | EpollFlags::EPOLLOUT | EpollFlags::EPOLLET;
    EpollEvent::new(flags, key)
}

fn is_exhaustion(cause: &std::io::Error) -> bool {
    matches!(
        cause.raw_os_error(),
        Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS | libc::ENOMEM)
    )
}

fn listen(launch: &Launch) -> Result<TcpListener> {
    let root = launch.root()?;
    let addresses = root.resolve()?;
    let is_local = launch.local_size.map(|local| local >= launch.size);
    root.listen(&addresses, is_local)
        .map_err(|cause| match cause.kind() {
            ErrorKind::AddrInUse => Client::complaint(launch, &addresses).unwrap_or_else(|| {
                error!(
                    InvalidUsage,
                    "another program holds the root address {root}; name a free port in NCCL_BRAID_ROOT"
                )
            }),
            ErrorKind::AddrNotAvailable => error!(
                InvalidUsage,
                "the root address {root} does not belong to the machine on which rank 0 runs"
            ),
            _ => error!(System, "cannot listen at the root address {root}: {cause}"),
        })
}

/// Rank 0 holds a stream to every rank, which the usual soft limit of 1024 files may not allow.
fn allow_files(ranks: usize) -> Result<()> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).doing("read the limit on open files")?;
    let ranks = ranks as u64;
    if hard <= ranks {
        return Err(error!(
            System,
            "rank 0 needs an open file for each of {ranks} ranks, but `ulimit -Hn` is {hard}"
        ));
    }
    if soft < 4 * ranks {
        setrlimit(Resource::RLIMIT_NOFILE, hard.min(soft + 4 * ranks), hard)
            .doing("raise the limit on open files")?;
    }
    Ok(())
}
