//! Finds this process's place, and the root address, from its launcher's variables.

use super::root::Root;
use super::{Launch, fingerprint, local};
use crate::error::{Result, error};
use crate::settings::Settings;
use crate::settings::launcher::{Environment, LOCAL_LAUNCH, Launcher, MPICH, SRUN};

impl Launch {
    /// Reads what a launcher left in the environment; `None` if no launcher started this process.
    ///
    /// The first of these that is present counts: a [`LocalLaunch`](super::LocalLaunch),
    /// `torchrun`, Open MPI's `mpirun`, MPICH's, `srun`, another PMI launcher, and plain `RANK` and
    /// `WORLD_SIZE`.
    ///
    /// The root address is `NCCL_BRAID_ROOT`. Without it, it is on loopback if all ranks are on
    /// this machine, and otherwise on `MASTER_ADDR` or the first node of the Slurm step.
    pub fn from_environment() -> Result<Option<Self>> {
        let (settings, _) = Settings::from_environment();
        read(Environment::OWN.0, settings.launch_root.as_deref())
    }
}

pub(super) fn read(
    lookup: &dyn Fn(&str) -> Option<String>,
    root: Option<&str>,
) -> Result<Option<Launch>> {
    let environment = Environment(lookup);
    if let Some(value) = environment.text(LOCAL_LAUNCH) {
        return local::read(&value).map(Some);
    }
    let Some(launcher) = environment.launcher() else {
        return Ok(None);
    };
    let mut launch = place(launcher, environment)?;
    if let Some(root) = root {
        let named = |cause| error!(InvalidArgument, "NCCL_BRAID_ROOT: {cause}");
        return launch.with_root(root).map(Some).map_err(named);
    }
    if launch.local_size == Some(launch.size) {
        if launch.job == 0 && launcher.rank == MPICH.rank {
            launch.job = launching_process(launcher.rank);
        }
        launch.root = Some(Root::on_loopback(launch.job));
    } else if let Some(host) = first_host(launcher, environment) {
        launch = launch.with_root(&host)?;
    }
    Ok(Some(launch))
}

fn place(launcher: &Launcher, environment: Environment) -> Result<Launch> {
    let required = |name| {
        let missing = || {
            error!(
                InvalidArgument,
                "{} is set, but {name} is not", launcher.mark
            )
        };
        environment.number(name)?.ok_or_else(missing)
    };
    let mut launch = Launch::of(
        launcher.name,
        required(launcher.rank)?,
        required(launcher.size)?,
    )
    .map_err(|why| {
        error!(
            InvalidArgument,
            "{} and {}: {why}", launcher.rank, launcher.size
        )
    })?;
    launch.local_rank = environment.number(launcher.local_rank)?;
    launch.local_size = if launcher.mark == SRUN.mark {
        let node = environment.number("SLURM_NODEID")?.unwrap_or(0);
        let counts = environment.text(launcher.local_size);
        counts.and_then(|counts| tasks_on_node(&counts, node))
    } else {
        environment.number(launcher.local_size)?
    };
    let parts = launcher
        .job
        .iter()
        .filter_map(|name| environment.text(name));
    let identity = parts.collect::<Vec<_>>().join("\n");
    if !identity.is_empty() {
        launch.job = fingerprint(identity.bytes());
    }
    Ok(launch)
}

fn first_host(launcher: &Launcher, environment: Environment) -> Option<String> {
    environment.text("MASTER_ADDR").or_else(|| {
        let nodes = environment.text("SLURM_STEP_NODELIST");
        nodes
            .filter(|_| launcher.mark == SRUN.mark)
            .map(|nodes| first_node(&nodes))
    })
}

/// Slurm writes counts like `2(x3),1`.
fn tasks_on_node(counts: &str, mut node: usize) -> Option<usize> {
    for item in counts.split(',') {
        let (tasks, repeats) = item.split_once("(x").unwrap_or((item, "1)"));
        match node.checked_sub(repeats.strip_suffix(')')?.parse().ok()?) {
            Some(rest) => node = rest,
            None => return tasks.parse().ok(),
        }
    }
    None
}

/// Slurm writes nodes like `rack[1-2]-gpu[07-09,12],login`.
fn first_node(nodes: &str) -> String {
    let mut name = String::new();
    let (mut in_range, mut past_first) = (false, false);
    for letter in nodes.chars() {
        match letter {
            '[' => in_range = true,
            ']' => (in_range, past_first) = (false, false),
            ',' | '-' if in_range => past_first = true,
            ',' => break,
            _ if !past_first => name.push(letter),
            _ => {}
        }
    }
    name
}

/// MPICH names no job, but on one machine its ranks descend from one process: the nearest that
/// was itself started without `variable`. Wrapper scripts lie between.
fn launching_process(variable: &str) -> u64 {
    let prefix = format!("{variable}=");
    let parent_if_rank = |process: u32| {
        let variables = std::fs::read(format!("/proc/{process}/environ")).ok()?;
        let mut variables = variables.split(|&byte| byte == 0);
        variables.find(|entry| entry.starts_with(prefix.as_bytes()))?;
        let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?;
        parent.trim().parse().ok()
    };
    let mut process = std::os::unix::process::parent_id();
    while let Some(parent) = parent_if_rank(process) {
        process = parent;
    }
    fingerprint(process.to_le_bytes())
}
