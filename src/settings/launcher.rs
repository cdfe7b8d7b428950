//! What each launcher leaves in the environment.

use crate::error::{Result, error};

/// Set by a `LocalLaunch`: the rank, the size, the port and the job's identity.
pub const LOCAL_LAUNCH: &str = "BRAID_LOCAL_LAUNCH";

/// The variables of one launcher.
pub struct Launcher {
    pub name: &'static str,
    /// Is set only by this launcher.
    pub mark: &'static str,
    pub rank: &'static str,
    pub size: &'static str,
    pub local_rank: &'static str,
    pub local_size: &'static str,
    /// Together the same on all ranks of a job, and different in another.
    pub job: &'static [&'static str],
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

const OPEN_MPI: Launcher = Launcher {
    name: "Open MPI",
    mark: "OMPI_COMM_WORLD_SIZE",
    rank: "OMPI_COMM_WORLD_RANK",
    size: "OMPI_COMM_WORLD_SIZE",
    local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
    local_size: "OMPI_COMM_WORLD_LOCAL_SIZE",
    // Before version 5 the namespace has only 16 bits of its own; the key is random.
    job: &["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"],
};

pub const MPICH: Launcher = Launcher {
    name: "MPICH",
    mark: "MPI_LOCALNRANKS",
    rank: "PMI_RANK",
    size: "PMI_SIZE",
    local_rank: "MPI_LOCALRANKID",
    local_size: "MPI_LOCALNRANKS",
    job: &[],
};

/// A batch script has `SLURM_PROCID` and `SLURM_NTASKS` too, but is no rank.
pub const SRUN: Launcher = Launcher {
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
    OPEN_MPI,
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

/// In the same order, with the launchers that give a rank but no size.
const RANKS: [&str; 7] = [
    LOCAL_LAUNCH,
    TORCHRUN.rank,
    OPEN_MPI.rank,
    MPICH.rank,
    "PMIX_RANK",
    SRUN.rank,
    "JOB_COMPLETION_INDEX",
];

/// A scheduler's name for a job is the one that operators know.
const SCHEDULED_JOBS: [&str; 3] = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"];

const LAUNCHED_JOBS: [&str; 3] = [TORCHRUN.mark, "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"];

/// Looks variables up.
#[derive(Clone, Copy)]
pub struct Environment<'a>(pub &'a dyn Fn(&str) -> Option<String>);

impl Environment<'_> {
    pub const OWN: Environment<'static> =
        Environment(&|name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()));

    pub fn text(&self, name: &str) -> Option<String> {
        let text = self.0(name)?.trim().to_owned();
        (!text.is_empty()).then_some(text)
    }

    pub fn number(&self, name: &str) -> Result<Option<usize>> {
        let parse = |text: String| {
            text.parse()
                .map_err(|_| error!(InvalidArgument, "{name}={text:?}: expected a whole number"))
        };
        self.text(name).map(parse).transpose()
    }

    /// The launcher that started this process as a rank.
    pub fn launcher(&self) -> Option<&'static Launcher> {
        LAUNCHERS
            .iter()
            .find(|launcher| self.text(launcher.mark).is_some())
    }

    /// For a label, any rank is better than none, so this passes over what does not parse.
    pub fn rank_label(&self) -> Option<u32> {
        let rank = |name| self.text(name)?.split(',').next()?.parse().ok();
        RANKS.into_iter().find_map(rank)
    }

    /// Tells apart launches that have one label.
    pub fn launch(&self) -> String {
        let names = LAUNCHERS.iter().flat_map(|it| it.job);
        let local = (self.text(LOCAL_LAUNCH)).and_then(|it| Some(it.split_once(',')?.1.into()));
        Vec::from_iter(names.filter_map(|it| self.text(it)).chain(local)).join(" ")
    }

    /// What an operator calls the job.
    pub fn job_label(&self, host: &str) -> Option<String> {
        // torchrun says "none" unless it is given an id.
        let named = |name| self.text(name).filter(|text| text != "none");
        (SCHEDULED_JOBS.into_iter().find_map(named))
            .or_else(|| named("KUBERNETES_SERVICE_HOST").map(|_| job_of_pod(host).into()))
            .or_else(|| LAUNCHED_JOBS.into_iter().find_map(named))
    }
}

/// Indexed jobs, stateful sets and Kubeflow name a pod `job[-role]-index`.
fn job_of_pod(pod: &str) -> &str {
    let is_index = |text: &str| text.parse::<u32>().is_ok();
    let Some((name, _)) = pod.rsplit_once('-').filter(|(_, last)| is_index(last)) else {
        return pod;
    };
    let without = |role| name.strip_suffix(role);
    ["-worker", "-master"]
        .into_iter()
        .find_map(without)
        .unwrap_or(name)
}
