//! However a run ends, it ends promptly and leaves no rank behind.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Output, Stdio};
use std::time::Duration;

use nix::pty::{Winsize, openpty};

use crate::{assert_fails_saying, bench, spy};

const PATIENCE: Duration = Duration::from_secs(30);

struct Run {
    parent: Child,
    ranks: Vec<u32>,
}

impl Run {
    /// Returns once the ranks are connected and have a minute of work ahead.
    fn start(flags: &str) -> Self {
        let mut command = bench(&format!("--duration 30s --max-size 16 {flags}"));
        let command = command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut parent = command.spawn().unwrap();
        let mut lines = BufReader::new(parent.stdout.as_mut().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().contains("MB/s")));
        Self::of(parent)
    }

    fn of(parent: Child) -> Self {
        let ranks: Vec<_> = fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
            .filter(|&process| parent_of_live(process) == Some(parent.id()))
            .collect();
        assert_eq!(ranks.len(), 2);
        Self { parent, ranks }
    }

    fn finish(mut self) -> Output {
        let ended = braid_host::retry("every process ending", PATIENCE, || {
            std::thread::sleep(Duration::from_millis(10));
            let gone = self
                .ranks
                .iter()
                .all(|&rank| parent_of_live(rank).is_none());
            Ok(self.parent.try_wait().unwrap().filter(|_| gone))
        });
        if ended.is_err() {
            let _ = self.parent.kill();
            for &rank in self
                .ranks
                .iter()
                .filter(|&&rank| parent_of_live(rank).is_some())
            {
                signal(rank, libc::SIGKILL);
            }
        }
        ended.unwrap();
        self.parent.wait_with_output().unwrap()
    }
}

fn parent_of_live(process: u32) -> Option<u32> {
    let stat = fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    fields.next().filter(|&state| state != "Z")?;
    fields.next()?.parse().ok()
}

fn signal(process: u32, signal: i32) {
    // SAFETY: no memory is involved.
    unsafe { libc::kill(process as i32, signal) };
}

#[test]
fn the_ranks_end_with_their_parent() {
    for ending in [libc::SIGTERM, libc::SIGKILL] {
        let run = Run::start("");
        // A stopped rank cannot notice anything by itself.
        signal(run.ranks[0], libc::SIGSTOP);
        signal(run.parent.id(), ending);
        assert!(!run.finish().status.success());
    }
}

#[test]
fn a_terminal_shows_progress_and_ctrl_c_there_leaves_nothing() {
    let window = Winsize {
        ws_row: 24,
        ws_col: 100,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    let terminal = openpty(&window, None).unwrap();
    let directory = tempfile::tempdir().unwrap();
    let mut command = bench("--duration 30s --max-size 32 --json r.json");
    command.current_dir(&directory).env("TERM", "xterm");
    command.stdout(terminal.slave.try_clone().unwrap());
    command.stderr(terminal.slave);
    // SAFETY: these calls are safe between fork and exec.
    unsafe {
        command.pre_exec(|| {
            libc::setsid();
            libc::ioctl(1, libc::TIOCSCTTY, 0);
            // A shell that started the tests in the background has left it ignored.
            libc::signal(libc::SIGINT, libc::SIG_DFL);
            Ok(())
        });
    }
    let parent = command.spawn().unwrap();
    drop(command);
    let (mut screen, mut shown) = (File::from(terminal.master), Vec::new());
    while !String::from_utf8_lossy(&shown).contains("left: 16 B") {
        let mut more = [0; 4096];
        let count = screen.read(&mut more).expect("no progress was shown");
        shown.extend(&more[..count]);
    }
    let run = Run::of(parent);
    screen.write_all(b"\x03").unwrap();
    assert_eq!(run.finish().status.signal(), Some(libc::SIGINT));
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
}

#[test]
fn a_killed_rank_is_named_as_the_cause() {
    for (victim, flags) in [(0, ""), (1, ""), (1, "--op put")] {
        let run = Run::start(flags);
        signal(run.ranks[victim], libc::SIGKILL);
        assert_fails_saying(&run.finish(), "died (signal: 9");
    }
}

#[test]
fn a_rank_that_closes_and_exits_is_not_blamed_for_one_that_cannot() {
    let mut command = bench("--iterations 1 --max-size 16 --plugin");
    let output = command.arg(spy()).env("SPY_CANNOT_CLOSE", "1").output();
    assert_fails_saying(&output.unwrap(), "closing: rank 1: ");
}

#[test]
fn a_hang_becomes_an_error() {
    let run = Run::start("--timeout 3s");
    signal(run.ranks[1], libc::SIGSTOP);
    assert_fails_saying(&run.finish(), "at 16 B: timed out: no progress for 3s");
}

#[test]
fn a_measurement_may_outlast_the_timeout() {
    crate::stdout_of_success(&mut bench("--max-size 1 --duration 3500ms --timeout 3s"));
}
