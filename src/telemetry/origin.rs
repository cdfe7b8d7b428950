//! Which job and rank this process is, by its launcher's environment.

use std::path::Path;

use super::live::Origin;
use crate::machine::host_name;
use crate::settings::launcher::Environment;
use crate::text::printable;

const LONGEST_LABEL: usize = 128;

/// `job` is the setting's. The boot id is left for a thread that may read files.
pub fn of_this_process(job: Option<&str>) -> Origin {
    let program = std::env::args_os().next().unwrap_or_default();
    let program = Path::new(&program).file_name().unwrap_or_default();
    describe(
        job,
        &program.to_string_lossy(),
        &host_name(),
        Environment::OWN,
    )
}

fn describe(job: Option<&str>, program: &str, host: &str, environment: Environment) -> Origin {
    let label = |text: &str| printable(text).chars().take(LONGEST_LABEL).collect();
    let job = job
        .map(String::from)
        .or_else(|| environment.job_label(host));
    Origin {
        job: label(job.as_deref().unwrap_or(program)),
        rank: environment.rank_label(),
        program: label(program),
        pid: std::process::id(),
        host: label(host),
        boot: String::new(),
        version: env!("CARGO_PKG_VERSION").into(),
    }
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
        let origin = describe(None, "train.py", "llama-worker-2", Environment(&lookup));
        assert_eq!((&*origin.job, origin.rank), (job, rank));
        assert_eq!(
            describe(Some("mine"), "", "", Environment(&lookup)).job,
            "mine"
        );
    }
}
