//! A child process that never outlives its parent.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{self, Command, ExitStatus};

use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getpid, getppid};

use crate::Channel;

/// Killed when dropped, and when the thread that started it ends for any reason.
pub struct Child {
    process: process::Child,
    channel: Channel,
}

impl Child {
    /// The command must open [`Channel::to_parent`].
    pub fn spawn(mut command: Command) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let (channel, parent) = (Channel::new(ours)?, getpid());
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
        let process = command.spawn()?;
        Ok(Self { process, channel })
    }

    pub fn channel(&self) -> &Channel {
        &self.channel
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    pub fn signal(&self, signal: Signal) {
        // It cannot fail: the id is the child's, alive or dead, until it is reaped.
        let _ = kill(Pid::from_raw(self.process.id() as i32), signal);
    }

    /// Ends it. One that has closed its channel by exiting keeps its own status.
    pub fn reap(mut self) -> io::Result<ExitStatus> {
        self.end()
    }

    fn end(&mut self) -> io::Result<ExitStatus> {
        self.process.kill()?;
        self.process.wait()
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.end();
    }
}
