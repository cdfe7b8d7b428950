//! The files that a run leaves.

use std::io::{self, Write};

use anyhow::{Error, Result, anyhow, bail};

use super::Options;
use crate::results::{Destination, Results, csv, page};

type Render = fn(&Results) -> Result<Vec<u8>>;

#[derive(Default)]
pub struct Outputs(Vec<(&'static str, Destination, Render)>);

impl Outputs {
    /// Refuses now what could not be written after the run.
    pub fn check(options: &Options) -> Result<Self> {
        let wanted: [(_, _, Render); 3] = [
            ("--json", &options.json, |results| {
                Ok((serde_json::to_string(results)? + "\n").into())
            }),
            ("--csv", &options.csv, csv::render),
            ("--html", &options.html, |results| {
                Ok(page::of_run(results).into())
            }),
        ];
        let mut outputs = Vec::new();
        for (flag, path, render) in wanted {
            let Some(path) = path else { continue };
            let destination = Destination::check(path)?;
            match outputs.iter().find(|(_, taken, _)| *taken == destination) {
                Some((other, Destination::Stdout, _)) => {
                    bail!("{other} and {flag} cannot both be printed; give one of them a file")
                }
                Some((other, ..)) => bail!("{other} and {flag} both name {}", path.display()),
                None => outputs.push((flag, destination, render)),
            }
        }
        Ok(Self(outputs))
    }

    pub fn take_stdout(&self) -> bool {
        self.0.iter().any(|(_, to, _)| *to == Destination::Stdout)
    }

    /// One that fails does not stop the others.
    pub fn write(&self, results: &Results, stdout: &mut impl Write) -> Result<()> {
        let mut outcome = Ok(());
        for (flag, destination, render) in &self.0 {
            let bytes = render(results)?;
            if let Err(error) = destination.write(&bytes, stdout) {
                // A reader such as `head` has seen all that it wants.
                let has_left =
                    error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe);
                let error = match destination {
                    Destination::Stdout if has_left => error,
                    _ => rescue(&bytes, flag.trim_start_matches('-'), error),
                };
                outcome = Err(match outcome {
                    Ok(()) => error,
                    Err(earlier) => anyhow!("{earlier:#}; {error:#}"),
                });
            }
        }
        outcome
    }

    /// Where the table goes.
    pub fn screen<W: Write>(&self, out: W) -> Screen<W> {
        Screen {
            out,
            is_expendable: !self.0.is_empty(),
            failure: Ok(()),
        }
    }
}

/// A run may have taken an hour, so what cannot go to its place goes to the temporary directory.
fn rescue(bytes: &[u8], ending: &str, error: Error) -> Error {
    let save = || {
        let ending = format!(".{ending}");
        let mut builder = tempfile::Builder::new();
        let mut file = builder.prefix("braid-bench-").suffix(&ending).tempfile()?;
        file.write_all(bytes)?;
        io::Result::Ok(file.keep()?.1)
    };
    match save() {
        Ok(path) => anyhow!("{error:#}; saved it as {} instead", path.display()),
        Err(_) => error,
    }
}

/// While there are files to write, a reader that leaves does not end the run.
pub struct Screen<W> {
    out: W,
    is_expendable: bool,
    failure: io::Result<()>,
}

impl<W: Write> Screen<W> {
    fn attempt(&mut self, step: impl FnOnce(&mut W) -> io::Result<()>) -> io::Result<()> {
        if !self.is_expendable {
            return step(&mut self.out);
        }
        if self.failure.is_ok() {
            self.failure = step(&mut self.out);
        }
        Ok(())
    }

    /// Gives the error that was put off.
    pub fn finish(self) -> io::Result<()> {
        self.failure
    }
}

impl<W: Write> Write for Screen<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.attempt(|out| out.write_all(bytes))?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.attempt(W::flush)
    }
}
