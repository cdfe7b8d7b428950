//! What each launcher leaves in the environment.

use super::root::Root;
use super::{Launch, fingerprint, local};
use crate::error::{Result, error};

/// The variables of one launcher.
struct Launcher {
    name: &'static str,
    /// Is set only by this launcher.
    mark: &'static str,
    rank: &'static str,
    size: &'static str,
    local_rank: &'static str,
    local_size: &'static str,
    /// Together the same on all ranks of a job, and different in another.
    job: &'static [&'static str],
}

const TORCHRUN: Launcher = Launcher {
    name: "torchrun",
    mark: "TORCHELASTIC_RUN_ID",
    rank: "RANK",
    size: "WORLD_SIZE",
    local_rank: "LOCAL_RANK",
    local_size: "LOCAL_WORLD_SIZE",
    // Not the address, which may be "localhost" on the first machine alone.
    job: &["TORCHELASTIC_RUN_ID", "MASTER_PORT"],
};

const MPICH: Launcher = Launcher {
    name: "MPICH",
    mark: "MPI_LOCALNRANKS",
    rank: "PMI_RANK",
    size: "PMI_SIZE",
    local_rank: "MPI_LOCALRANKID",
    local_size: "MPI_LOCALNRANKS",
    job: &[],
};

/// A batch script has `SLURM_PROCID` and `SLURM_NTASKS` too, but is no rank.
const SRUN: Launcher = Launcher {
    name: "srun",
    mark: "SLURM_STEP_NUM_TASKS",
    rank: "SLURM_PROCID",
    size: "SLURM_STEP_NUM_TASKS",
    local_rank: "SLURM_LOCALID",
    local_size: "SLURM_STEP_TASKS_PER_NODE",
    job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
};

/// Innermost first: `srun` often starts the others, whose ranks inherit its variables.
const LAUNCHERS: [Launcher; 6] = [
    TORCHRUN,
    Launcher {
        name: "Open MPI",
        mark: "OMPI_COMM_WORLD_SIZE",
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        local_size: "OMPI_COMM_WORLD_LOCAL_SIZE",
        // Before version 5 the namespace has only 16 bits of its own; the key is random.
        job: &["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"],
    },
    MPICH,
    SRUN,
    Launcher {
        name: "a PMI launcher",
        mark: "PMI_SIZE",
        job: &["PMI_JOBID"],
        ..MPICH
    },
    Launcher {
        name: "RANK and WORLD_SIZE",
        mark: "WORLD_SIZE",
        ..TORCHRUN
    },
];

struct Environment<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Environment<'_> {
    fn text(&self, name: &str) -> Option<String> {
        let text = self.0(name)?.trim().to_owned();
        (!text.is_empty()).then_some(text)
    }

    fn number(&self, name: &str) -> Result<Option<usize>> {
        let parse = |text: String| {
            text.parse()
                .map_err(|_| error!(InvalidArgument, "{name}={text:?}: expected a whole number"))
        };
        self.text(name).map(parse).transpose()
    }
}

pub(super) fn read(
    lookup: &dyn Fn(&str) -> Option<String>,
    root: Option<&str>,
) -> Result<Option<Launch>> {
    let environment = Environment(lookup);
    if let Some(value) = environment.text(local::VARIABLE) {
        return local::read(&value).map(Some);
    }
    let present = |launcher: &&Launcher| environment.text(launcher.mark).is_some();
    let Some(launcher) = LAUNCHERS.iter().find(present) else {
        return Ok(None);
    };
    let mut launch = launcher.place(&environment)?;
    if let Some(root) = root {
        let named = |cause| error!(InvalidArgument, "NCCL_BRAID_ROOT: {cause}");
        return launch.with_root(root).map(Some).map_err(named);
    }
    if launch.local_size == Some(launch.size) {
        if launch.job == 0 && launcher.rank == MPICH.rank {
            launch.job = launching_process(launcher.rank);
        }
        launch.root = Some(Root::on_loopback(launch.job));
    } else if let Some(host) = launcher.first_host(&environment) {
        launch = launch.with_root(&host)?;
    }
    Ok(Some(launch))
}

impl Launcher {
    fn place(&self, environment: &Environment) -> Result<Launch> {
        let required = |name| {
            let missing = || error!(InvalidArgument, "{} is set, but {name} is not", self.mark);
            environment.number(name)?.ok_or_else(missing)
        };
        let mut launch = Launch::of(self.name, required(self.rank)?, required(self.size)?)
            .map_err(|why| error!(InvalidArgument, "{} and {}: {why}", self.rank, self.size))?;
        launch.local_rank = environment.number(self.local_rank)?;
        launch.local_size = if self.mark == SRUN.mark {
            let node = environment.number("SLURM_NODEID")?.unwrap_or(0);
            let counts = environment.text(self.local_size);
            counts.and_then(|counts| tasks_on_node(&counts, node))
        } else {
            environment.number(self.local_size)?
        };
        let parts = self.job.iter().filter_map(|name| environment.text(name));
        let identity = parts.collect::<Vec<_>>().join("\n");
        if !identity.is_empty() {
            launch.job = fingerprint(identity.bytes());
        }
        Ok(launch)
    }

    fn first_host(&self, environment: &Environment) -> Option<String> {
        environment.text("MASTER_ADDR").or_else(|| {
            let nodes = environment.text("SLURM_STEP_NODELIST");
            nodes
                .filter(|_| self.mark == SRUN.mark)
                .map(|nodes| first_node(&nodes))
        })
    }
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
