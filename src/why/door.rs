//! How a question gets into a process on the same machine: by a Unix socket with an abstract name, which
//! needs no directory and goes with its process. Only its own user and root are let in.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::mpsc;
use std::time::Duration;

use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::geteuid;
use socket2::{Domain, SockAddr, SockRef, Socket, Type};

use super::clues::Absence;
use super::inquiry::{Inquiry, Message, Question, Reply, WINDOW};
use super::verdict::{Verdict, judge};
use crate::error::{Doing, Result};
use crate::fork::Withheld;
use crate::machine::host_name;
use crate::settings::launcher::Environment;
use crate::telemetry::who::{Who, shortened};
use crate::{clock, random, threads};

const PREFIX: &str = "braid-why";

/// Of a message's JSON. A set-up socket's frames have room for it.
pub const MAX_MESSAGE: usize = 48 << 10;
const MAX_QUESTION: usize = 256;

/// The processes of one machine that are asked.
const MAX_MATES: usize = 32;

/// A process of this machine that takes questions.
#[derive(Clone, Debug)]
pub struct Local {
    pub who: Who,
    /// Its user, and digests of its job's label and launch.
    job: (u32, u64, u64),
    name: String,
}

impl Local {
    pub fn is_of_job(&self, label: &str) -> bool {
        self.job.1 == digest(label)
    }

    fn parse(name: &str) -> Option<Self> {
        let [PREFIX, user, job, launch, rank, pid, _] = Vec::from_iter(name.split('/'))[..] else {
            return None;
        };
        Some(Self {
            who: Who {
                rank: rank.parse().ok(),
                host: shortened(&host_name()),
                pid: pid.parse().ok()?,
            },
            job: (user.parse().ok()?, job.parse().ok()?, launch.parse().ok()?),
            name: name.into(),
        })
    }

    /// A process that is stopped lets the connection in, and says nothing.
    fn call(&self, question: Question, mut hear: impl FnMut(Reply)) -> io::Result<()> {
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        socket.set_write_timeout(Some(Duration::from_nanos(WINDOW)))?;
        socket.connect(&SockAddr::unix(format!("\0{}", self.name))?)?;
        let mut caller = Caller::new(socket.into());
        // Anybody can take a name.
        if caller.user() != Some(self.job.0) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        caller.say(&Message::Ask(question));
        for _ in 0..2 {
            if let Some(Message::Reply(_, reply)) = caller.hear(MAX_MESSAGE, 4 * WINDOW) {
                hear(reply);
            }
        }
        Ok(())
    }
}

/// FNV-1a, which is the same in every build.
fn digest(label: &str) -> u64 {
    let mix = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    label.bytes().fold(0xcbf2_9ce4_8422_2325, mix)
}

/// By job, those in this network namespace that this user may ask.
pub fn find() -> Vec<Vec<Local>> {
    let sockets = std::fs::read("/proc/net/unix").unwrap_or_default();
    let (sockets, user) = (String::from_utf8_lossy(&sockets), geteuid());
    let names = sockets
        .lines()
        .filter_map(|line| Some(line.split_once(" @")?.1));
    let found = names
        .filter_map(Local::parse)
        .filter(|it| user.is_root() || it.job.0 == user.as_raw());
    // An accepted stream is listed under its listener's name.
    let by_name = BTreeMap::from_iter(found.map(|it| (it.name.clone(), it)));
    let all = Vec::from_iter(by_name.into_values());
    all.chunk_by(|a, b| a.job == b.job).map(Vec::from).collect()
}

pub struct Door {
    pub listener: Withheld<UnixListener>,
    own: Local,
}

impl Door {
    pub fn open(who: &Who, job: &str) -> Result<Self> {
        let rank = who.rank.map_or("-".into(), |rank| rank.to_string());
        // A pid alone is not unique among containers.
        let salt = u32::from_ne_bytes(random::bytes()?);
        let job @ (user, label, launch) = (
            geteuid().as_raw(),
            digest(job),
            digest(&Environment::OWN.launch()),
        );
        let name = format!(
            "{PREFIX}/{user}/{label}/{launch}/{rank}/{}/{salt:x}",
            who.pid
        );
        let listen = || {
            let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
            listener.set_nonblocking(true).map(|()| listener)
        };
        let listener = Withheld::new(listen().doing("listen for braid why")?);
        let who = who.clone();
        Ok(Self {
            listener,
            own: Local { who, job, name },
        })
    }

    /// `None` if nobody waits. The inner one is `None` for a stranger, who is turned away.
    pub fn admit(&self) -> Option<Option<Caller>> {
        let caller = Caller::new(self.listener.accept().ok()?.0);
        Some(Some(caller).filter(|it| [Some(0), Some(self.own.job.0)].contains(&it.user())))
    }

    pub fn mates(&self) -> Vec<Local> {
        let all = find().into_iter().flatten();
        all.filter(|it| it.job == self.own.job && it.name != self.own.name)
            .collect()
    }
}

/// A stream of messages, one on each line.
pub struct Caller {
    stream: Withheld<UnixStream>,
    unread: Vec<u8>,
}

impl Caller {
    fn new(stream: UnixStream) -> Self {
        let (stream, unread) = (Withheld::new(stream), Vec::new());
        Self { stream, unread }
    }

    fn user(&self) -> Option<u32> {
        getsockopt(&self.stream, sockopt::PeerCredentials)
            .ok()
            .map(|it| it.uid())
    }

    /// It never waits: the socket has room for all that one question draws.
    pub fn say(&self, message: &Message) {
        let line = [
            serde_json::to_vec(message).unwrap_or_default(),
            b"\n".into(),
        ]
        .concat();
        let flags = libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT;
        let _ = SockRef::from(&self.stream).send_with_flags(&line, flags);
    }

    /// `None` if it is too long, too late or no message.
    fn hear(&mut self, longest: usize, patience: clock::Nanos) -> Option<Message> {
        let deadline = clock::now() + patience;
        while !self.unread.contains(&b'\n') {
            let left = deadline
                .checked_sub(clock::now())
                .filter(|_| self.unread.len() < longest)?;
            self.stream
                .set_read_timeout(Some(Duration::from_nanos(left)))
                .ok()?;
            let mut chunk = [0; 4096];
            let count = (&*self.stream)
                .read(&mut chunk)
                .ok()
                .filter(|&count| count > 0)?;
            self.unread.extend(&chunk[..count]);
        }
        let end = self.unread.iter().position(|&byte| byte == b'\n')?;
        serde_json::from_slice(&Vec::from_iter(self.unread.drain(..=end))).ok()
    }

    pub fn hear_question(&mut self) -> Option<Question> {
        match self.hear(MAX_QUESTION, WINDOW)? {
            Message::Ask(question) => Some(question),
            _ => None,
        }
    }
}

/// Each on a thread of its own, which gives `hear` the neighbour's number and its replies.
pub fn ask_mates(
    inquiry: &mut Inquiry,
    mates: &[Local],
    hear: impl Fn(usize, Reply) + Clone + Send + 'static,
) {
    for mate in mates.iter().take(MAX_MATES) {
        let (number, question) = inquiry.ask(mate.who.clone(), clock::now());
        let (mate, own) = (mate.clone(), hear.clone());
        let call = move || {
            let _ = mate.call(question, |reply| own(number, reply));
            // This counts only if it has hung up without a word, and so is not frozen.
            own(number, Reply::Refused);
        };
        if threads::spawn("braid why", call).is_err() {
            hear(number, Reply::Refused);
        }
    }
}

/// Asks these processes of one job, and through them all of it.
pub fn ask(processes: &[Local]) -> Result<Verdict> {
    let question = Question::new(u64::from_ne_bytes(random::bytes()?));
    let mut inquiry = Inquiry::new(question, clock::now()).expect("a new question has time");
    let (tell, replies) = mpsc::channel();
    let own = tell.clone();
    ask_mates(&mut inquiry, processes, move |number, reply| {
        drop(own.send((number, reply)))
    });
    while let Some(due) = inquiry.review(clock::now(), |_| Absence::Frozen) {
        let wait = Duration::from_nanos(due.saturating_sub(clock::now()));
        if let Ok((number, reply)) = replies.recv_timeout(wait) {
            inquiry.on_reply(number, reply, clock::now());
        }
    }
    Ok(judge(&inquiry.into_clues()))
}
