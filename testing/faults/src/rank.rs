//! The parent's handle on a rank.

use std::io::{self, BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Order, Status, Work, write_line};

const REPLY_TIME: Duration = Duration::from_secs(60);

/// Killed when dropped, and when the thread that started it ends.
pub struct Rank {
    process: Child,
    socket: UnixStream,
}

/// Starts the set-up. A rank's next status shows how it went.
pub fn connect(sender: &Rank, receiver: &Rank, work: Work) -> Result<()> {
    let handle = receiver.ask(Order::Listen(work))?;
    sender.tell(Order::Connect(work, handle))
}

impl Rank {
    /// The command must take orders from its standard input, as [`crate::serve`] does.
    pub fn spawn(mut command: Command) -> Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_read_timeout(Some(REPLY_TIME))?;
        command.stdin(OwnedFd::from(theirs));
        // SAFETY: prctl is safe to call between fork and exec.
        unsafe {
            command.pre_exec(
                || match libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) {
                    0 => Ok(()),
                    _ => Err(io::Error::last_os_error()),
                },
            );
        }
        let process = command.spawn().context("starting a rank")?;
        Ok(Self { process, socket })
    }

    /// Lets it post this many messages in all; at first, none. With nothing to post or test, a rank
    /// does not call the plugin.
    pub fn allow(&self, messages: u64) -> Result<()> {
        self.tell(Order::Allow(messages))
    }

    /// Whether it tests what it has posted, as it does at first.
    pub fn set_testing(&self, testing: bool) -> Result<()> {
        self.tell(Order::Test(testing))
    }

    /// Has it close the connection as soon as all that it is allowed has finished. It lives on.
    pub fn close_when_done(&self) -> Result<()> {
        self.tell(Order::Close)
    }

    /// Answered after every earlier order has been taken.
    pub fn status(&self) -> Result<Status> {
        self.ask(Order::Status)
    }

    /// When each message finished, by [`crate::now`].
    pub fn timeline(&self) -> Result<Vec<Duration>> {
        let nanoseconds: Vec<u64> = self.ask(Order::Timeline)?;
        Ok(nanoseconds.into_iter().map(Duration::from_nanos).collect())
    }

    pub fn kill(&self) {
        self.signal(libc::SIGKILL);
    }

    /// As a debugger would.
    pub fn set_stopped(&self, stopped: bool) {
        self.signal(if stopped {
            libc::SIGSTOP
        } else {
            libc::SIGCONT
        });
    }

    /// How a rank ended that has closed its socket.
    pub(crate) fn reap(mut self) -> io::Result<ExitStatus> {
        self.process.kill()?;
        self.process.wait()
    }

    pub(crate) fn socket(&self) -> &UnixStream {
        &self.socket
    }

    fn signal(&self, signal: libc::c_int) {
        // SAFETY: no memory is involved, and the id is the child's until `drop` reaps it.
        unsafe { libc::kill(self.process.id() as libc::pid_t, signal) };
    }

    pub fn tell(&self, order: impl Serialize) -> Result<()> {
        write_line(&self.socket, &order).context("a rank has died")
    }

    fn ask<T: DeserializeOwned>(&self, order: Order) -> Result<T> {
        self.tell(order)?;
        self.hear()
    }

    /// The answer to the one order that awaits one.
    pub fn hear<T: DeserializeOwned>(&self) -> Result<T> {
        let mut line = String::new();
        let read = BufReader::new(&self.socket).read_line(&mut line);
        read.context("a rank does not answer")?;
        serde_json::from_str(&line).context("a rank has died")
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
