//! One network namespace.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::thread;

use anyhow::{Result, ensure};

pub(super) struct Namespace(File);

impl Namespace {
    pub(super) fn new() -> io::Result<Self> {
        let create = || {
            // SAFETY: no memory is involved, and only this short-lived thread moves.
            match unsafe { libc::unshare(libc::CLONE_NEWNET) } {
                0 => File::open("/proc/thread-self/ns/net").map(Self),
                _ => Err(io::Error::last_os_error()),
            }
        };
        thread::spawn(create).join().expect("it does not panic")
    }

    pub(super) fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    pub(super) fn enter(&self, command: &mut Command) -> io::Result<()> {
        let namespace = self.0.try_clone()?;
        // SAFETY: setns is safe to call between fork and exec.
        unsafe {
            command.pre_exec(move || {
                match libc::setns(namespace.as_raw_fd(), libc::CLONE_NEWNET) {
                    0 => Ok(()),
                    _ => Err(io::Error::last_os_error()),
                }
            });
        }
        Ok(())
    }

    pub(super) fn run(&self, script: &str) -> Result<String> {
        let mut shell = Command::new("sh");
        self.enter(shell.args(["-ec", script]).stdin(Stdio::null()))?;
        let output = shell.output()?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{}", complaint.trim());
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    /// Until the kernel has noticed the carrier, an interface does not count as running.
    pub(super) fn await_carrier(&self, interface: &str, present: bool) -> Result<()> {
        let count = u8::from(present);
        let script = format!(
            "for _ in $(seq 500); do
                 [ $(ip link show dev {interface} | grep -c 'state UP') = {count} ] && exit; sleep 0.01
             done; echo 'the carrier of {interface} did not change' >&2; exit 1"
        );
        self.run(&script).map(drop)
    }
}
