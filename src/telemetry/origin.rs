//! Which job and rank this process is, by its launcher's environment.

use std::path::Path;

use super::live::Origin;
use super::live::snapshot::printable;

const LONGEST_LABEL: usize = 128;

/// The innermost launcher first: torchrun or mpirun may run inside a Slurm step or a pod.
const RANKS: [&str; 7] = [
    "BRAID_LOCAL_LAUNCH",
    "RANK",
    "OMPI_COMM_WORLD_RANK",
    "PMI_RANK",
    "PMIX_RANK",
    "SLURM_PROCID",
    "JOB_COMPLETION_INDEX",
];

/// A scheduler's name for a job is the one that operators know.
const SCHEDULED_JOBS: [&str; 3] = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"];
const LAUNCHED_JOBS: [&str; 3] = [
    "TORCHELASTIC_RUN_ID",
    "PMIX_NAMESPACE",
    "OMPI_MCA_ess_base_jobid",
];

/// `job` is the setting's. The boot id is left for a thread that may read files.
pub fn of_this_process(job: Option<&str>) -> Origin {
    let program = std::env::args_os().next().unwrap_or_default();
    let program = Path::new(&program).file_name().unwrap_or_default();
    let lookup = |name: &str| Some(std::env::var_os(name)?.to_string_lossy().into_owned());
    describe(
        job,
        &program.to_string_lossy(),
        &super::host_name(),
        &lookup,
    )
}

pub fn boot_id() -> String {
    let id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
    id.unwrap_or_default().trim().into()
}

fn describe(
    job: Option<&str>,
    program: &str,
    host: &str,
    lookup: &dyn Fn(&str) -> Option<String>,
) -> Origin {
    // torchrun says "none" unless it is given an id.
    let variable = |name: &str| {
        Some(lookup(name)?.trim().to_owned()).filter(|text| !matches!(&**text, "" | "none"))
    };
    let label = |text: &str| printable(text).chars().take(LONGEST_LABEL).collect();
    let job = job
        .map(String::from)
        .or_else(|| SCHEDULED_JOBS.into_iter().find_map(variable))
        .or_else(|| variable("KUBERNETES_SERVICE_HOST").map(|_| job_of_pod(host).into()))
        .or_else(|| LAUNCHED_JOBS.into_iter().find_map(variable));
    let rank = |name| variable(name)?.split(',').next()?.parse().ok();
    Origin {
        job: label(job.as_deref().unwrap_or(program)),
        rank: RANKS.into_iter().find_map(rank),
        program: label(program),
        pid: std::process::id(),
        host: label(host),
        boot: String::new(),
        version: env!("CARGO_PKG_VERSION").into(),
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

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;

    #[rstest]
    #[case("", "train.py", None)]
    #[case("SLURM_JOB_ID=77 SLURM_PROCID=3", "77", Some(3))]
    #[case(
        "SLURM_JOB_ID=77 SLURM_PROCID=1 TORCHELASTIC_RUN_ID=x RANK=12",
        "77",
        Some(12)
    )]
    #[case("TORCHELASTIC_RUN_ID=none RANK=0", "train.py", Some(0))]
    #[case(
        "PMIX_NAMESPACE=4242 OMPI_COMM_WORLD_RANK=5 RANK=high",
        "4242",
        Some(5)
    )]
    #[case(
        "KUBERNETES_SERVICE_HOST=10.0.0.1 JOB_COMPLETION_INDEX=2",
        "llama",
        Some(2)
    )]
    #[case(
        "BRAID_LOCAL_LAUNCH=1,2,3,4 RANK=9 SLURM_JOB_ID=a\x1bb",
        "a?b",
        Some(1)
    )]
    fn labels_come_from_the_launcher(
        #[case] set: &str,
        #[case] job: &str,
        #[case] rank: Option<u32>,
    ) {
        let lookup = |name: &str| {
            let mut pairs = set.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.find(|pair| pair.0 == name).map(|pair| pair.1.into())
        };
        let origin = describe(None, "train.py", "llama-worker-2", &lookup);
        assert_eq!((&*origin.job, origin.rank), (job, rank));
        assert_eq!(describe(Some("mine"), "", "", &lookup).job, "mine");
    }
}
