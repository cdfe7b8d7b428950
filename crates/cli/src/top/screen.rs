//! The terminal, taken over until the user quits and then left as it was.

use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use crossterm::cursor::{Hide, MoveTo, Show};
use crossterm::style::{Attribute, Print, SetAttribute};
use crossterm::terminal::{
    self, Clear, ClearType, DisableLineWrap, EnableLineWrap, EnterAlternateScreen,
    LeaveAlternateScreen,
};
use crossterm::{execute, queue};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal, killpg, raise};
use nix::sys::signalfd::SignalFd;
use nix::unistd::getpgrp;

use super::view::{Line, Tone};

/// `crossterm` has only the 256-colour forms, which not every console knows.
const YELLOW: &str = "\x1b[33m";
const RED: &str = "\x1b[31m";

/// In raw mode Ctrl-C, Ctrl-D, Ctrl-\ and Ctrl-Z are keys like any other.
const QUIT_KEYS: &[u8] = b"qQ\x03\x04\x1c";
const SUSPEND_KEY: u8 = 0x1a;

pub struct Screen {
    has_keyboard: bool,
    signals: SignalFd,
    has_colour: bool,
}

impl Screen {
    pub fn open() -> io::Result<Self> {
        use Signal::*;
        let signals = SigSet::from_iter([SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP, SIGWINCH]);
        signals.thread_block()?;
        let screen = Self {
            has_keyboard: io::stdin().is_terminal(),
            signals: SignalFd::new(&signals)?,
            has_colour: std::env::var_os("NO_COLOR").is_none_or(|text| text.is_empty()),
        };
        screen.enter()?;
        Ok(screen)
    }

    fn enter(&self) -> io::Result<()> {
        if self.has_keyboard {
            terminal::enable_raw_mode()?;
        }
        execute!(io::stdout(), EnterAlternateScreen, Hide, DisableLineWrap)
    }

    /// If it fails, the terminal has gone.
    fn leave(&self) {
        let _ = execute!(io::stdout(), EnableLineWrap, Show, LeaveAlternateScreen);
        let _ = terminal::disable_raw_mode();
    }

    /// Rows and columns.
    fn size(&self) -> [u16; 2] {
        match terminal::window_size().map(|size| [size.rows, size.columns]) {
            Err(_) | Ok([0, _] | [_, 0]) => [24, u16::MAX],
            Ok(known) => known,
        }
    }

    pub fn rows(&self) -> usize {
        self.size()[0].into()
    }

    pub fn draw(&mut self, lines: &[Line]) -> io::Result<()> {
        let [rows, columns] = self.size();
        // Written at once, so that it does not flicker.
        let mut frame = Vec::new();
        for (row, line) in (0..rows).zip(lines) {
            queue!(frame, MoveTo(0, row), Clear(ClearType::UntilNewLine))?;
            match line.tone {
                Tone::Heading => queue!(frame, SetAttribute(Attribute::Reverse))?,
                Tone::Warning if self.has_colour => queue!(frame, Print(YELLOW))?,
                Tone::Alarm if self.has_colour => queue!(frame, Print(RED))?,
                _ => {}
            }
            let text: String = line.text.chars().take(columns.into()).collect();
            queue!(frame, Print(text), SetAttribute(Attribute::Reset))?;
        }
        queue!(frame, Clear(ClearType::FromCursorDown))?;
        let mut out = io::stdout().lock();
        out.write_all(&frame)?;
        out.flush()
    }

    /// Returns when it is time to draw again, or with `false` to quit.
    ///
    /// `crossterm`'s events would not do: they tell of no signal but a resize, and their reader
    /// spins once the terminal has hung up.
    pub fn wait(&mut self, limit: Duration) -> io::Result<bool> {
        let keyboard = io::stdin();
        let mut sources =
            [self.signals.as_fd(), keyboard.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let count = 1 + usize::from(self.has_keyboard);
        let limit = PollTimeout::try_from(limit).unwrap_or(PollTimeout::MAX);
        match poll(&mut sources[..count], limit) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(cause) => return Err(cause.into()),
        }
        let [is_signalled, is_typed] = sources.map(|source| source.any() == Some(true));
        if is_signalled && let Some(signal) = self.signals.read_signal()? {
            match signal.ssi_signo as i32 {
                libc::SIGWINCH => {}
                libc::SIGTSTP => {
                    self.leave();
                    raise(Signal::SIGSTOP)?;
                    self.enter()?;
                }
                _ => return Ok(false),
            }
        } else if is_typed {
            let mut keys = [0; 64];
            let count = nix::unistd::read(&keyboard, &mut keys).unwrap_or(0);
            if keys.contains(&SUSPEND_KEY) {
                // As the terminal would, so that a script around this stops too.
                killpg(getpgrp(), Signal::SIGTSTP)?;
            }
            return Ok(count > 0 && !keys.iter().any(|key| QUIT_KEYS.contains(key)));
        }
        Ok(true)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        self.leave();
    }
}
