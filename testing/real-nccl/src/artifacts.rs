//! Where things are that `make` has built or fetched.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

const PLUGIN: &str = "lib/libnccl-net-braid.so";
const COMMAND: &str = "bin/braid";
const SOFT_FABRIC: &str = "soft-fabric";
const REAL_NCCL: &str = "real-nccl";
const PEERS: &str = "peers";

#[derive(Clone, Debug, clap::Args)]
pub struct Build {
    /// braid's plugin library
    #[arg(long = "library", value_name = "PATH", default_value_os_t = in_build(PLUGIN))]
    pub plugin: PathBuf,

    /// The braid command, for puts, collectives and jobs
    #[arg(long, value_name = "PATH", default_value_os_t = in_build(COMMAND))]
    pub command: PathBuf,

    /// Holds the soft fabric as libibverbs.so.1 and libibverbs.so
    #[arg(long, value_name = "DIR", default_value_os_t = in_build(SOFT_FABRIC))]
    pub soft_fabric: PathBuf,

    /// Holds the stand-in GPU and nccl-job
    #[arg(long, value_name = "DIR", default_value_os_t = in_build(REAL_NCCL))]
    pub real_nccl: PathBuf,

    /// Where ci/install-peers put NCCL
    #[arg(long, value_name = "DIR", default_value_os_t = in_build(PEERS))]
    pub peers: PathBuf,
}

fn in_build(name: &str) -> PathBuf {
    Path::new("build").join(name)
}

/// Each file comes as its full path, or else as an error that names the command which makes it.
impl Build {
    pub fn at(directory: &Path) -> Self {
        Self {
            plugin: directory.join(PLUGIN),
            command: directory.join(COMMAND),
            soft_fabric: directory.join(SOFT_FABRIC),
            real_nccl: directory.join(REAL_NCCL),
            peers: directory.join(PEERS),
        }
    }

    pub fn braid_library(&self) -> Result<PathBuf> {
        existing(&self.plugin, "make")
    }

    pub fn braid_command(&self) -> Result<PathBuf> {
        existing(&self.command, "make")
    }

    pub fn libibverbs(&self) -> Result<PathBuf> {
        existing(
            &self.soft_fabric.join("libibverbs.so.1"),
            "make soft-fabric",
        )
    }

    pub fn nccl_job(&self) -> Result<PathBuf> {
        existing(&self.real_nccl.join("nccl-job"), "make real-nccl")
    }

    pub fn cudart(&self) -> Result<PathBuf> {
        existing(&self.real_nccl.join("gpu/libcudart.so"), "make real-nccl")
    }

    pub fn nccl(&self, release: &str) -> Result<PathBuf> {
        let library = self
            .peers
            .join(release)
            .join("nvidia/nccl/lib/libnccl.so.2");
        existing(&library, &format!("RELEASES={release} ci/install-peers"))
    }
}

fn existing(file: &Path, remedy: &str) -> Result<PathBuf> {
    let missing = || format!("there is no {}; run {remedy}", file.display());
    let file = file.exists().then_some(file).with_context(missing)?;
    Ok(std::path::absolute(file)?)
}
