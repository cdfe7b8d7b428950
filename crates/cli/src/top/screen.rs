//! The terminal, taken over until the user quits and then left as it was.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal, raise};
use nix::sys::signalfd::SignalFd;
use nix::sys::termios::{LocalFlags, SetArg, Termios, tcgetattr, tcsetattr};

use super::view::{Line, Tone};

/// The other screen, with no cursor and no wrapping; and the way back.
const ENTER: &str = "\x1b[?1049h\x1b[?25l\x1b[?7l";
const LEAVE: &str = "\x1b[?7h\x1b[?25h\x1b[?1049l";

pub struct Screen {
    /// `None` if there is no keyboard.
    saved: Option<Termios>,
    signals: SignalFd,
    has_colour: bool,
}

impl Screen {
    pub fn open() -> io::Result<Self> {
        use Signal::*;
        let signals = SigSet::from_iter([SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP, SIGWINCH]);
        signals.thread_block()?;
        let screen = Self {
            saved: tcgetattr(io::stdin()).ok(),
            signals: SignalFd::new(&signals)?,
            has_colour: std::env::var_os("NO_COLOR").is_none_or(|text| text.is_empty()),
        };
        screen.enter()?;
        Ok(screen)
    }

    fn enter(&self) -> io::Result<()> {
        if let Some(mut modes) = self.saved.clone() {
            modes
                .local_flags
                .remove(LocalFlags::ICANON | LocalFlags::ECHO);
            tcsetattr(io::stdin(), SetArg::TCSANOW, &modes)?;
        }
        show(ENTER)
    }

    /// If it fails, the terminal has gone.
    fn leave(&self) {
        let _ = show(LEAVE);
        if let Some(modes) = &self.saved {
            let _ = tcsetattr(io::stdin(), SetArg::TCSANOW, modes);
        }
    }

    /// Rows and columns.
    fn size(&self) -> [usize; 2] {
        let mut size = libc::winsize {
            ws_row: 0,
            ws_col: 0,
            ws_xpixel: 0,
            ws_ypixel: 0,
        };
        // SAFETY: the request fills a `winsize`, or fails and leaves it.
        unsafe { libc::ioctl(libc::STDOUT_FILENO, libc::TIOCGWINSZ, &mut size) };
        match [size.ws_row, size.ws_col] {
            [0, _] | [_, 0] => [24, usize::MAX],
            known => known.map(usize::from),
        }
    }

    pub fn rows(&self) -> usize {
        self.size()[0]
    }

    pub fn draw(&mut self, lines: &[Line]) -> io::Result<()> {
        let [rows, columns] = self.size();
        let paint = |line: &Line| {
            let style = match line.tone {
                Tone::Heading => "\x1b[7m",
                Tone::Warning if self.has_colour => "\x1b[33m",
                Tone::Alarm if self.has_colour => "\x1b[31m",
                _ => "",
            };
            let text: String = line.text.chars().take(columns).collect();
            format!("\x1b[K{style}{text}\x1b[m")
        };
        let lines: Vec<_> = lines.iter().take(rows).map(paint).collect();
        show(&format!("\x1b[H{}\x1b[J", lines.join("\n")))
    }

    /// Returns when it is time to draw again, or with `false` to quit.
    pub fn wait(&mut self, limit: Duration) -> io::Result<bool> {
        let keyboard = io::stdin();
        let mut sources =
            [self.signals.as_fd(), keyboard.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let count = 1 + usize::from(self.saved.is_some());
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
            return Ok(count > 0 && !keys.iter().any(|key| b"qQ\x04".contains(key)));
        }
        Ok(true)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        self.leave();
    }
}

fn show(text: &str) -> io::Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(text.as_bytes())?;
    out.flush()
}
