//! The cost of one message: both ends in one process, on a fabric that takes no time.
//!
//! Each figure is the difference between two runs of different lengths, so that whatever is done
//! only once drops out.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread::yield_now;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use braid_host::{Buffer, Pattern, Plugin, RecvComm, SendComm, Span};

use crate::contender::Contender;

/// A multiple of every ring and signalling interval in use, so that periodic work is averaged.
const MESSAGES: u64 = 4096;
const TIME_LIMIT: Duration = Duration::from_secs(120);
const LOOP_NAME: &str = "compare_exchange_messages";

/// Leaves callgrind's profile of 8,192 messages in the file `profile`.
pub fn instructions(contender: &Contender, size: usize, profile: &Path) -> Result<f64> {
    let parts = profile.with_extension("parts");
    // An interrupted run may have left its dumps.
    let _ = fs::remove_dir_all(&parts);
    fs::create_dir_all(&parts).with_context(|| parts.display().to_string())?;
    let mut output_flag = std::ffi::OsString::from("--callgrind-out-file=");
    output_flag.push(parts.join("out"));
    let program = std::env::current_exe()?;
    let mut valgrind = Command::new("valgrind");
    valgrind
        .args(["--quiet", "--tool=callgrind", "--separate-threads=yes"])
        .args(["--fair-sched=yes", "--compress-strings=no"])
        // In this order: the first would otherwise turn collection off at the start.
        .args(["--toggle-collect=soft_fabric_op_*", "--collect-atstart=yes"])
        .arg(format!("--dump-before={LOOP_NAME}"))
        .arg(format!("--dump-after={LOOP_NAME}"))
        .arg(output_flag)
        .arg(&program);
    run(
        contender,
        valgrind,
        size,
        &[MESSAGES, MESSAGES, 2 * MESSAGES],
    )?;

    // Each run makes two dumps, of the main thread: what came before it, then the run itself.
    // The first run only warms up.
    let read = |dump: u32| {
        let path = parts.join(format!("out.{dump}-01"));
        fs::read_to_string(&path).with_context(|| path.display().to_string())
    };
    let (short, long) = (read(4)?, read(6)?);
    let difference = outside(&program, &long)? - outside(&program, &short)?;
    // callgrind_annotate would take the cost of a call made before the dump for the caller's own.
    fs::write(profile, long.replace("\ncalls=0 ", "\ncalls=1 "))?;
    fs::remove_dir_all(parts)?;
    Ok(difference / MESSAGES as f64)
}

pub fn doorbells(contender: &Contender, size: usize) -> Result<f64> {
    let fabric = contender
        .fabric
        .as_ref()
        .context("doorbells need the soft fabric")?;
    let rung = |messages| -> Result<f64> {
        let before = fabric.counters().doorbells;
        run(
            contender,
            Command::new(std::env::current_exe()?),
            size,
            &[messages],
        )?;
        Ok((fabric.counters().doorbells - before) as f64)
    };
    Ok((rung(2 * MESSAGES)? - rung(MESSAGES)?) / MESSAGES as f64)
}

fn run(contender: &Contender, mut command: Command, size: usize, runs: &[u64]) -> Result<()> {
    command.args(["exchange", &format!("--size={size}")]);
    command.args(runs.iter().map(|messages| format!("--messages={messages}")));
    let status = match contender
        .equip(command)
        .stdout(Stdio::from(std::io::stderr()))
        .status()
    {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            bail!("counting instructions needs valgrind (Debian: apt-get install valgrind)")
        }
        status => status?,
    };
    ensure!(status.success(), "the exchange failed ({status})");
    Ok(())
}

/// The instructions in a dump, less those of `program`: the host's loop would only dilute a ratio.
fn outside(program: &Path, dump: &str) -> Result<f64> {
    let (mut inside, mut outside) = (0, 0);
    let mut is_inside = false;
    let mut lines = dump.lines();
    while let Some(line) = lines.next() {
        if let Some(object) = line.strip_prefix("ob=") {
            is_inside = Path::new(object) == program;
        } else if line.starts_with("calls=") {
            // The next line repeats the cost of the function that was called.
            lines.next();
        } else if let Some(total) = line.strip_prefix("totals:") {
            ensure!(
                inside > 0 && inside + outside == total.trim().parse::<u64>()?,
                "callgrind's profile does not add up"
            );
            return Ok(outside as f64);
        } else if line.starts_with(|c: char| c.is_ascii_digit() || "+-*".contains(c)) {
            let cost: u64 = line.split(' ').nth(1).unwrap_or("0").parse()?;
            *if is_inside { &mut inside } else { &mut outside } += cost;
        }
    }
    bail!("callgrind's profile is cut short")
}

/// The child process: one run of messages for each count.
pub fn exchange(load: impl FnOnce() -> Result<Plugin>, size: usize, runs: &[u64]) -> Result<()> {
    // SAFETY: no memory is involved. The signal ends a hang at no cost to the loop.
    unsafe { libc::alarm(TIME_LIMIT.as_secs() as u32) };
    braid_host::log::echo(braid_host::log::WARN);
    let (sender, receiver) = load()?.pair(0, TIME_LIMIT)?;
    let source = sender.register(&Buffer::new(size))?;
    let target = receiver.register(&Buffer::new(size))?;
    for (seed, &messages) in (0..).zip(runs) {
        source.buffer().fill(.., Pattern(seed));
        compare_exchange_messages(
            &sender,
            source.span(..),
            &receiver,
            target.span(..),
            messages,
        )?;
        target.buffer().check(.., Pattern(seed))?;
    }
    Ok(())
}

/// Receive, send, test, test. callgrind knows this function as [`LOOP_NAME`].
///
/// valgrind runs one thread at a time. Without yielding, a call that meets a plugin's own thread
/// would be repeated, and counted, for a whole time slice.
#[inline(never)]
#[unsafe(no_mangle)]
fn compare_exchange_messages(
    sender: &SendComm,
    source: Span,
    receiver: &RecvComm,
    target: Span,
    messages: u64,
) -> braid_host::Result<()> {
    for _ in 0..messages {
        let mut receive = loop {
            if let Some(request) = receiver.irecv(target, 0)? {
                break request;
            }
            yield_now();
        };
        let mut send = loop {
            if let Some(request) = sender.isend(source, 0)? {
                break request;
            }
            yield_now();
        };
        while !(sender.test(&mut send)? & receiver.test(&mut receive)?) {
            yield_now();
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const DUMP: &str = "\
summary: 133
ob=/bin/host
fn=loop
12 30
cob=/lib/plugin.so
cfn=isend
calls=2 40
+1 100
* 3
ob=/lib/plugin.so
fn=isend
40 60
-2 40
totals: 133
";

    #[test]
    fn only_the_plugins_own_instructions_count() {
        let host = Path::new("/bin/host");
        assert_eq!(outside(host, DUMP).unwrap(), 100.0);
        assert!(outside(Path::new("/bin/other"), DUMP).is_err());
        assert!(outside(host, &DUMP.replace("-2 40\n", "")).is_err());
        assert!(outside(host, &DUMP.replace("totals: 133\n", "")).is_err());
    }
}
