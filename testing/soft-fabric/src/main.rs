//! `soft-fabric run`: runs a command on a fresh fabric.

use std::error::Error;
use std::ffi::{OsString, c_int};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::str::FromStr;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Duration;

use braid_soft_fabric::{Config, Fabric, LinkLayer, Placement};

const USAGE: &str = "\
Runs a command on a fresh modelled RDMA fabric.

Usage: soft-fabric run [OPTIONS] --lib-dir DIR -- COMMAND...

  --lib-dir DIR      Holds libsoft_fabric.so under the name libibverbs.so.1
  --paths RATES      Each path's rate in MB/s, as in 240,240,240,60 [default: unlimited]
  --delay-us N       Every path's one-way delay [default: 0]
  --firmware-us N    The time of each firmware command [default: 0]
  --roce             RoCE rather than InfiniBand
  --placement RULE   How queue pairs get paths: spread or hash [default: spread]
  --seed N           For --placement hash [default: 0]
  --devices N        1 to 16 [default: 1]

Exits as the command does, or with 1 if it succeeded but misused the verbs.";

type Result<T> = std::result::Result<T, Box<dyn Error>>;

struct Run {
    config: Config,
    lib_dir: PathBuf,
    command: Command,
}

fn number<T: FromStr>(option: &str, value: &str) -> Result<T> {
    value
        .trim()
        .parse()
        .map_err(|_| format!("{option} takes a whole number, not `{value}`").into())
}

/// `None` asks for the usage text.
fn parse(mut arguments: impl Iterator<Item = OsString>) -> Result<Option<Run>> {
    match arguments.next().as_deref().and_then(|word| word.to_str()) {
        Some("run") => {}
        Some("-h" | "--help" | "help") => return Ok(None),
        _ => return Err("expected `run`; see --help".into()),
    }
    let mut config = Config::default();
    let (mut lib_dir, mut delay, mut hash, mut seed) = (None, 0, false, 0);
    while let Some(argument) = arguments.next() {
        let argument = argument.to_string_lossy();
        let (option, attached) = match argument.split_once('=') {
            Some((option, value)) => (option, Some(value.to_owned())),
            None => (&*argument, None),
        };
        let value = || {
            attached
                .or_else(|| arguments.next()?.into_string().ok())
                .ok_or_else(|| format!("{option} needs a value"))
        };
        match option {
            "--" => break,
            "-h" | "--help" => return Ok(None),
            "--lib-dir" => lib_dir = Some(PathBuf::from(value()?)),
            "--paths" => config.paths = value()?.parse::<Config>()?.paths,
            "--delay-us" => delay = number(option, &value()?)?,
            "--firmware-us" => {
                config.firmware_time = Duration::from_micros(number(option, &value()?)?)
            }
            "--roce" => config.link_layer = LinkLayer::Roce,
            "--seed" => seed = number(option, &value()?)?,
            "--devices" => config.devices = number(option, &value()?)?,
            "--placement" => match value()?.trim().to_lowercase().as_str() {
                "spread" => hash = false,
                "hash" => hash = true,
                other => return Err(format!("--placement is spread or hash, not `{other}`").into()),
            },
            _ => {
                return Err(
                    format!("unknown option `{option}`; the command goes after `--`").into(),
                );
            }
        }
    }
    if hash {
        config.placement = Placement::Hash { seed };
    }
    let mut command = Command::new(arguments.next().ok_or("no command after `--`")?);
    command.args(arguments);
    Ok(Some(Run {
        config: config.with_delay(Duration::from_micros(delay)),
        lib_dir: lib_dir.ok_or("--lib-dir is required")?,
        command,
    }))
}

static CHILD: AtomicI32 = AtomicI32::new(0);
static EARLY_SIGNAL: AtomicI32 = AtomicI32::new(0);

extern "C" fn pass_on(signal: c_int) {
    match CHILD.load(Ordering::SeqCst) {
        0 => EARLY_SIGNAL.store(signal, Ordering::SeqCst),
        // SAFETY: `kill` is safe in a signal handler, and the process is our child.
        child => _ = unsafe { libc::kill(child, signal) },
    }
}

fn run(
    Run {
        config,
        lib_dir,
        mut command,
    }: Run,
) -> Result<ExitCode> {
    // Otherwise the loader would quietly fall back to the machine's real libibverbs.
    if !lib_dir.join("libibverbs.so.1").exists() {
        return Err(format!("there is no libibverbs.so.1 in {}", lib_dir.display()).into());
    }
    // Outlive the command, so as to remove the fabric's file.
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        // SAFETY: the handler makes one signal-safe call. What `nohup` ignores stays ignored.
        unsafe {
            if libc::signal(
                signal,
                pass_on as extern "C" fn(c_int) as libc::sighandler_t,
            ) == libc::SIG_IGN
            {
                libc::signal(signal, libc::SIG_IGN);
            }
        }
    }
    let fabric = Fabric::create(&config)?;
    let mut child = command
        .envs(fabric.env(lib_dir))
        .spawn()
        .map_err(|error| format!("cannot run {}: {error}", command.get_program().display()))?;
    CHILD.store(child.id() as i32, Ordering::SeqCst);
    if let signal @ 1.. = EARLY_SIGNAL.load(Ordering::SeqCst) {
        pass_on(signal);
    }
    let status = child.wait()?;
    CHILD.store(0, Ordering::SeqCst);
    let violations = fabric.counters().violations;
    if status.success() && violations != 0 {
        eprintln!("soft-fabric: the command misused the verbs {violations} times");
        return Ok(ExitCode::FAILURE);
    }
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(ExitCode::from(code.unwrap_or(1) as u8))
}

fn main() -> ExitCode {
    let result = parse(std::env::args_os().skip(1)).and_then(|parsed| match parsed {
        Some(parsed) => run(parsed),
        None => {
            println!("{USAGE}");
            Ok(ExitCode::SUCCESS)
        }
    });
    result.unwrap_or_else(|error| {
        eprintln!("soft-fabric: {error}");
        ExitCode::from(2)
    })
}
