//! The processes in which one side of a row runs.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use braid_faults::{End, Network};
use braid_host::Plugin;
use braid_soft_fabric::Fabric;

/// One side of a row, on its own ground.
pub struct Contender {
    /// The arguments of a [`Source`].
    pub source: Vec<OsString>,
    pub environment: Vec<(OsString, OsString)>,
    pub fabric: Option<Fabric>,
    pub network: Option<Network>,
    /// Each end of a stream has one of the fabric's devices, and so its firmware, to itself.
    pub has_two_nics: bool,
}

impl Contender {
    pub fn library(&self) -> Result<&Path> {
        let library = self.source.first().context("this side is no plugin")?;
        Ok(library.as_ref())
    }

    /// Completes a command that runs one of this program's hidden subcommands.
    pub fn equip(&self, mut command: Command) -> Command {
        command.args(&self.source);
        self.with_environment(command)
    }

    /// Completes a command that starts both of its ends itself.
    pub fn on_loopback(&self, mut command: Command) -> Result<Command> {
        if let Some(network) = &self.network {
            network.enter(End::Sender, &mut command)?;
        }
        Ok(self.with_environment(command))
    }

    fn with_environment(&self, mut command: Command) -> Command {
        for (name, _) in std::env::vars_os() {
            let text = name.to_string_lossy();
            let is_setting = text.starts_with("NCCL_") || text.starts_with("RCCL_");
            if is_setting && !text.starts_with("NCCL_DEBUG") {
                command.env_remove(name);
            }
        }
        command.envs(self.environment.iter().cloned());
        command
    }

    /// A figure from a run that misused the verbs is worth nothing.
    pub fn leave(self) -> Result<()> {
        let violations = self.fabric.map_or(0, |fabric| fabric.counters().violations);
        ensure!(violations == 0, "the verbs were misused {violations} times");
        Ok(())
    }
}

/// The plugin that a child process loads.
#[derive(Debug, clap::Args)]
pub struct Source {
    library: PathBuf,
    /// One of NCCL's own tables, if the library is NCCL.
    symbol: Option<String>,
}

impl Source {
    pub fn load(&self) -> Result<Plugin> {
        // SAFETY: the user named these libraries as braid and as NCCL.
        unsafe {
            match &self.symbol {
                Some(symbol) => braid_nccl_internals::Nccl::load(&self.library)?.transport(symbol),
                None => Ok(Plugin::load(&self.library)?),
            }
        }
    }
}
