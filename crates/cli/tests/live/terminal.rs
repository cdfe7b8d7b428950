//! `braid top` on a terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Child;

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, kill};
use nix::sys::termios::{Termios, tcgetattr};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use tempfile::TempDir;

use crate::sample::{SAMPLE, directory, reader};

/// `braid top` on a terminal of its own, once it has drawn.
struct OnTerminal {
    top: Child,
    user: File,
    terminal: OwnedFd,
    modes: Termios,
    _root: TempDir,
}

impl OnTerminal {
    fn start() -> Self {
        let root = directory(&[SAMPLE]);
        let terminal = nix::pty::openpty(None, None).unwrap();
        let modes = tcgetattr(&terminal.slave).unwrap();
        let end = || terminal.slave.try_clone().unwrap();
        let mut top = reader("top", &root);
        let top = top
            .stdin(end())
            .stdout(end())
            .process_group(0)
            .spawn()
            .unwrap();
        let (user, terminal) = (File::from(terminal.master), terminal.slave);
        let mut started = Self {
            top,
            user,
            terminal,
            modes,
            _root: root,
        };
        started.await_text("\x1b[31mdown");
        started
    }

    fn await_text(&mut self, text: &str) {
        let mut shown = Vec::new();
        while !shown.ends_with(text.as_bytes()) {
            let mut screen = [PollFd::new(self.user.as_fd(), PollFlags::POLLIN)];
            assert_eq!(poll(&mut screen, 30_000u16), Ok(1), "no {text:?}");
            let mut byte = [0];
            self.user.read_exact(&mut byte).unwrap();
            shown.extend(byte);
        }
    }

    fn id(&self) -> Pid {
        Pid::from_raw(self.top.id() as i32)
    }

    fn assert_ends_and_restores(mut self) {
        self.await_text("\x1b[?1049l");
        assert!(self.top.wait().unwrap().success());
        assert_eq!(tcgetattr(&self.terminal).unwrap(), self.modes);
    }
}

#[test]
fn on_a_terminal_top_draws_until_q_and_leaves_it_as_it_was() {
    for key in [b"q", b"\x03", b"\x04"] {
        let mut top = OnTerminal::start();
        top.user.write_all(key).unwrap();
        top.assert_ends_and_restores();
    }
}

#[test]
fn top_gives_the_terminal_back_while_it_is_suspended_and_when_it_is_terminated() {
    let mut top = OnTerminal::start();
    top.user.write_all(b"\x1a").unwrap();
    top.await_text("\x1b[?1049l");
    let status = waitpid(top.id(), Some(WaitPidFlag::WUNTRACED));
    assert_eq!(status, Ok(WaitStatus::Stopped(top.id(), Signal::SIGSTOP)));
    assert_eq!(tcgetattr(&top.terminal).unwrap(), top.modes);
    kill(top.id(), Signal::SIGCONT).unwrap();
    top.await_text("\x1b[31mdown");
    kill(top.id(), Signal::SIGTERM).unwrap();
    top.assert_ends_and_restores();
}
