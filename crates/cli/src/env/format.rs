//! Variables as text for a shell or a file.

use anyhow::{Result, ensure};

pub const SEARCH_PATH: &str = "LD_LIBRARY_PATH";

pub type Variable = (&'static str, String);

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// Commands for sh, bash or zsh
    #[value(alias = "bash", alias = "zsh")]
    Sh,
    /// Commands for fish
    Fish,
    /// NAME=VALUE lines for nccl.conf or an env file, without LD_LIBRARY_PATH
    Conf,
}

impl Format {
    pub fn text(self, variables: &[Variable]) -> Result<String> {
        variables.iter().map(|one| self.line(one)).collect()
    }

    /// `eval` reports the status of the text that it runs, not of the command that printed it.
    pub fn failure(self) -> &'static str {
        match self {
            Self::Sh | Self::Fish => "false\n",
            Self::Conf => "",
        }
    }

    fn line(self, (name, value): &Variable) -> Result<String> {
        // The semicolons keep the commands apart under an `eval` without quotes.
        Ok(match self {
            Self::Sh => format!("export {name}='{}';\n", value.replace('\'', r"'\''")),
            Self::Fish => {
                let escaped = value.replace('\\', r"\\").replace('\'', r"\'");
                format!("set -gx {name} '{escaped}';\n")
            }
            // The host reads its file too late for the loader, and in an env file this machine's
            // list would replace the image's.
            Self::Conf if *name == SEARCH_PATH => String::new(),
            Self::Conf => {
                ensure!(
                    !value.contains(['\n', '\r']),
                    "a line of --format conf cannot hold {value:?}"
                );
                format!("{name}={value}\n")
            }
        })
    }
}
