//! A child process that never outlives its parent, and talks to it in lines of JSON.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::thread;

use nix::sys::{prctl, signal::Signal};
use nix::unistd::{getpid, getppid};
use serde::de::DeserializeOwned;

/// Killed when dropped, and when the thread that started it ends for any reason.
pub(crate) struct Process {
    child: Child,
    /// The other end is the child's standard input.
    pub socket: UnixStream,
}

impl Process {
    /// `hear` gets each message of the child on another thread, and `None` once it has gone.
    pub fn spawn<M: DeserializeOwned>(
        mut command: Command,
        mut hear: impl FnMut(Option<M>) + Send + 'static,
    ) -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        let lines = BufReader::new(socket.try_clone()?).lines();
        let parent = getpid();
        command.stdin(OwnedFd::from(theirs));
        // SAFETY: these calls are safe between fork and exec.
        unsafe {
            command.pre_exec(move || {
                prctl::set_pdeathsig(Signal::SIGKILL)?;
                // The parent may have died before that took effect.
                if getppid() == parent {
                    Ok(())
                } else {
                    Err(io::ErrorKind::Interrupted.into())
                }
            });
        }
        let process = Self {
            child: command.spawn()?,
            socket,
        };
        thread::Builder::new().spawn(move || {
            lines
                .map_while(|line| serde_json::from_str(&line.ok()?).ok())
                .for_each(|message| hear(Some(message)));
            hear(None);
        })?;
        Ok(process)
    }

    /// A process that has closed its socket by exiting keeps its own status.
    pub fn reap(&mut self) -> io::Result<ExitStatus> {
        self.child.kill()?;
        self.child.wait()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.reap();
    }
}

/// `NCCL_SOCKET_IFNAME` for ranks that are all on this machine: they stay off the network unless
/// the user says otherwise.
pub(crate) fn local_interface() -> OsString {
    named_or_loopback(std::env::var_os("NCCL_SOCKET_IFNAME"))
}

fn named_or_loopback(inherited: Option<OsString>) -> OsString {
    inherited
        .filter(|name| !name.as_encoded_bytes().trim_ascii().is_empty())
        .unwrap_or_else(|| "lo".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ranks_use_loopback_unless_an_interface_is_named() {
        assert_eq!(named_or_loopback(None), "lo");
        assert_eq!(named_or_loopback(Some(" \r".into())), "lo");
        assert_eq!(named_or_loopback(Some("=ib0".into())), "=ib0");
    }
}
