//! `braid env`: the variables by which NCCL or RCCL finds the library.

mod format;
pub(crate) mod hosts;
pub(crate) mod library;

use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use crate::text::complain;
use format::{Format, SEARCH_PATH, Variable};

pub const EXAMPLES: &str = "\
Examples:
  eval \"$(braid env)\"                           For the jobs that this shell starts
  eval \"$(braid env --strict)\"                  They fail at start rather than run without braid
  mpirun -np 16 braid env --strict -- ./train   For each rank, on its own machine
  braid env --format fish | source
  braid env --format conf >> ~/.nccl.conf

NCCL_NET_PLUGIN is the library's full path. NCCL up to 2.20, NCCL 2.27.3 and their RCCL releases
take no path, so it is the name `braid` if one of them is found installed. Every release takes the
name, as long as LD_LIBRARY_PATH reaches the job.";

const NAME: &str = "braid";
/// NCCL 2.27 and later pass over a longer item of `NCCL_NET_PLUGIN`.
const LONGEST_PATH: usize = 254;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Make a job fail at start rather than fall back to another transport
    #[arg(long)]
    strict: bool,

    /// What will read the output
    #[arg(long, ignore_case = true, default_value = "sh")]
    format: Format,

    /// Give NCCL_NET_PLUGIN as a name, for a host that takes no path
    #[arg(long, conflicts_with = "by_path")]
    by_name: bool,

    /// Give NCCL_NET_PLUGIN as a path, whichever hosts are installed
    #[arg(long)]
    by_path: bool,

    /// The library, or its directory [default: the one installed with this command]
    #[arg(long, value_name = "PATH")]
    library: Option<PathBuf>,

    /// Run this with the variables set, instead of printing them
    #[arg(last = true, conflicts_with = "format")]
    command: Vec<OsString>,
}

pub fn run(options: &Options) -> Result<()> {
    if let [program, arguments @ ..] = &options.command[..] {
        let mut command = Command::new(program);
        let cause = command.args(arguments).envs(variables(options)?).exec();
        return Err(cause).with_context(|| format!("running {program:?}"));
    }
    let format = options.format;
    let text = variables(options).and_then(|all| format.text(&all));
    let text = text.inspect_err(|_| print_failure(format, options.strict))?;
    Ok(io::stdout().write_all(text.as_bytes())?)
}

/// Lets `eval` fail for a command line that was not understood.
pub fn refuse(arguments: &[OsString]) {
    let has = |wanted: &str| {
        arguments
            .iter()
            .any(|word| word.eq_ignore_ascii_case(wanted))
    };
    if !["--", "conf", "--format=conf"].into_iter().any(has) {
        print_failure(Format::Sh, has("--strict"));
    }
}

/// A script that ignores the failure still gets a strict job, which then fails in its turn.
fn print_failure(format: Format, is_strict: bool) {
    if !io::stdout().is_terminal() {
        let strict = format.text(strictness(is_strict).as_slice());
        let text = strict.unwrap_or_default() + format.failure();
        let _ = io::stdout().write_all(text.as_bytes());
    }
}

fn strictness(is_strict: bool) -> Option<Variable> {
    is_strict.then(|| ("NCCL_NET", NAME.into()))
}

fn variables(options: &Options) -> Result<Vec<Variable>> {
    let library = match &options.library {
        Some(path) => library::named(path)?,
        None => library::find()?,
    };
    let place = Place::new(&library)?;
    let mut all = vec![
        ("NCCL_NET_PLUGIN", plugin(options, &place)?.into()),
        // Otherwise NCCL 2.28 and 2.29 forget the plugin once its last communicator is gone.
        ("NCCL_NET_PLUGIN_REF_COUNT", "1".into()),
    ];
    all.extend(strictness(options.strict));
    if let Ok(directory) = place.by_name() {
        all.push((SEARCH_PATH, search_path_with(directory)?));
    }
    let forced = std::env::var("NCCL_NET").unwrap_or_default();
    if !options.strict && !forced.is_empty() && !forced.eq_ignore_ascii_case(NAME) {
        complain(format_args!(
            "warning: NCCL_NET={forced:?} makes jobs pass over braid; unset it or add --strict"
        ));
    }
    Ok(all)
}

fn plugin<'a>(options: &Options, place: &Place<'a>) -> Result<&'a str> {
    let against_path = match place.by_path() {
        by_path if options.by_path => return by_path,
        _ if options.by_name => None,
        Ok(path) => match hosts::one_that_takes_no_path() {
            Some(host) => Some(format!("{} takes no path", host.display())),
            None => return Ok(path),
        },
        Err(obstacle) => Some(obstacle.to_string()),
    };
    let directory = match (place.by_name(), against_path) {
        (Err(against_name), Some(against_path)) => bail!("{against_path}, and {against_name}"),
        (directory, _) => directory?,
    };
    if options.format == Format::Conf {
        complain(format_args!(
            "warning: the plugin is given by name, so jobs need {directory} on {SEARCH_PATH}"
        ));
    }
    Ok(NAME)
}

/// The library's path, and the two ways in which a host may be led to it.
struct Place<'a>(&'a str);

impl<'a> Place<'a> {
    fn new(library: &'a Path) -> Result<Self> {
        let path = library.to_str();
        let path = path.with_context(|| format!("the path {library:?} is not UTF-8"))?;
        for token in ["ORIGIN", "LIB", "PLATFORM"] {
            ensure!(
                !path.contains(&format!("${token}")) && !path.contains(&format!("${{{token}}}")),
                "the dynamic loader would replace ${token} in {path}"
            );
        }
        Ok(Self(path))
    }

    fn by_path(&self) -> Result<&'a str> {
        let path = self.0;
        ensure!(!path.contains(','), "NCCL would cut {path} at its comma");
        ensure!(
            path.len() <= LONGEST_PATH,
            "{path} is longer than the {LONGEST_PATH} bytes that NCCL takes"
        );
        Ok(path)
    }

    /// The directory for the loader to search.
    fn by_name(&self) -> Result<&'a str> {
        let (path, file) = (self.0, library::FILE);
        let directory = path.strip_suffix(&format!("/{file}"));
        let directory = directory.with_context(|| format!("the name finds only a {file}"))?;
        ensure!(
            !directory.contains([':', ';']),
            "{SEARCH_PATH} cannot hold {directory}, which has a colon or semicolon"
        );
        Ok(directory)
    }
}

/// The directory first and once. An empty item would mean the working directory.
fn search_path_with(directory: &str) -> Result<String> {
    let current = std::env::var_os(SEARCH_PATH).unwrap_or_default();
    let current = current.to_str().context("LD_LIBRARY_PATH is not UTF-8")?;
    let mut items = vec![directory];
    items.extend(
        current
            .split(':')
            .filter(|&item| !item.is_empty() && item != directory),
    );
    Ok(items.join(":"))
}
