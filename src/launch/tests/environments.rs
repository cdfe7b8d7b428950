use rstest::rstest;

use crate::error::Result;
use crate::launch::root::Root;
use crate::launch::{Launch, LocalLaunch, launchers};

const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4 \
    OMPI_COMM_WORLD_LOCAL_RANK=0 OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE=77";
const MPICH: &str = "PMI_RANK=2 PMI_SIZE=4 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2";
const TORCHRUN: &str = "TORCHELASTIC_RUN_ID=none RANK=2 WORLD_SIZE=4 LOCAL_RANK=0 \
    LOCAL_WORLD_SIZE=2 MASTER_ADDR=first MASTER_PORT=29500";
const SRUN: &str = "SLURM_JOB_ID=9 SLURM_STEP_ID=0 SLURM_PROCID=7 SLURM_STEP_NUM_TASKS=8 \
    SLURM_LOCALID=1 SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=3(x2),2 \
    SLURM_STEP_NODELIST=rack[1-2]-gpu[07-09,12],login";

/// Of two values for a name, the later counts.
fn read(variables: &[&str], root: Option<&str>) -> Result<Option<Launch>> {
    let lookup = |name: &str| {
        let pairs = variables.iter().flat_map(|list| list.split(' '));
        let mut pairs = pairs.filter_map(|pair| pair.split_once('='));
        pairs.rfind(|pair| pair.0 == name).map(|pair| pair.1.into())
    };
    launchers::read(&lookup, root)
}

fn launch(variables: &[&str]) -> Launch {
    read(variables, None).unwrap().unwrap()
}

fn root(variables: &[&str]) -> String {
    launch(variables).root().unwrap().to_string()
}

#[rstest]
#[case(&[OPEN_MPI], "Open MPI", 2, 4, Some((0, 2)))]
#[case(&[MPICH], "MPICH", 2, 4, Some((0, 2)))]
#[case(&[TORCHRUN], "torchrun", 2, 4, Some((0, 2)))]
#[case(&[SRUN], "srun", 7, 8, Some((1, 2)))]
#[case(&[SRUN, "PMI_RANK=7 PMI_SIZE=8"], "srun", 7, 8, Some((1, 2)))]
#[case(&[SRUN, "SLURM_NODEID=1"], "srun", 7, 8, Some((1, 3)))]
#[case(&[SRUN, OPEN_MPI], "Open MPI", 2, 4, Some((0, 2)))]
#[case(&[SRUN, MPICH], "MPICH", 2, 4, Some((0, 2)))]
#[case(&[SRUN, OPEN_MPI, TORCHRUN], "torchrun", 2, 4, Some((0, 2)))]
#[case(&["PMI_RANK=1 PMI_SIZE=3"], "a PMI launcher", 1, 3, None)]
#[case(&["RANK=1\r WORLD_SIZE=\t3 LOCAL_RANK="], "RANK and WORLD_SIZE", 1, 3, None)]
fn the_innermost_launcher_is_read(
    #[case] variables: &[&str],
    #[case] name: &str,
    #[case] rank: usize,
    #[case] size: usize,
    #[case] local: Option<(usize, usize)>,
) {
    let launch = launch(variables);
    assert_eq!(launch.launcher(), name);
    assert_eq!((launch.rank(), launch.size()), (rank, size));
    assert_eq!(launch.local_rank().zip(launch.local_size()), local);
}

#[test]
fn a_shell_or_a_batch_script_is_no_rank() {
    for variables in ["", "SLURM_JOB_ID=9 SLURM_PROCID=0 SLURM_NTASKS=8"] {
        assert!(read(&[variables], Some("first")).unwrap().is_none());
    }
}

#[test]
fn a_local_launch_wins_over_a_launcher_and_its_root() {
    let local = LocalLaunch::new(3).unwrap();
    let (name, value) = &local.environment(1)[0];
    let child = read(&[TORCHRUN, &format!("{name}={value}")], Some("first"));
    let (child, here) = (child.unwrap().unwrap(), local.launch(1).unwrap());
    assert_eq!((child.rank(), child.size()), (1, 3));
    assert_eq!((child.job, child.root), (here.job, here.root));
}

#[rstest]
#[case("WORLD_SIZE=4", "WORLD_SIZE is set, but RANK is not")]
#[case(
    "RANK=4 WORLD_SIZE=4",
    "RANK and WORLD_SIZE: a job of 4 ranks has no rank 4"
)]
#[case("RANK=0 WORLD_SIZE=0", "1 to 16384 ranks, not 0")]
#[case("RANK=0 WORLD_SIZE=99999", "1 to 16384 ranks, not 99999")]
#[case("RANK=-1 WORLD_SIZE=4", "RANK=\"-1\": expected a whole number")]
#[case("BRAID_LOCAL_LAUNCH=1,2", "was not set by braid")]
fn a_bad_variable_is_named(#[case] variables: &str, #[case] complaint: &str) {
    let error = read(&[variables], None).unwrap_err().to_string();
    assert!(error.contains(complaint), "{error}");
}

/// Ranks of different builds must derive the same address, so these are pinned.
#[test]
fn the_root_is_the_setting_then_loopback_then_the_launchers_first_host() {
    let given = read(&[TORCHRUN], Some("given:5")).unwrap().unwrap();
    assert_eq!(given.root().unwrap().to_string(), "given:5");
    assert_eq!(
        root(&[TORCHRUN, "LOCAL_WORLD_SIZE=4"]),
        "127.46.224.249:63265"
    );
    assert_eq!(root(&[TORCHRUN]), "first:63265");
    assert_eq!(root(&[SRUN]), "rack1-gpu07:61134");
    let error = launch(&[OPEN_MPI]).root().unwrap_err().to_string();
    assert!(error.contains("set NCCL_BRAID_ROOT"), "{error}");
}

#[rstest]
#[case(TORCHRUN, "LOCAL_WORLD_SIZE=4", "RANK=1", "MASTER_PORT=29501")]
#[case(
    SRUN,
    "SLURM_STEP_TASKS_PER_NODE=8 SLURM_NODEID=0",
    "SLURM_PROCID=1",
    "SLURM_STEP_ID=1"
)]
#[case(
    OPEN_MPI,
    "OMPI_COMM_WORLD_LOCAL_SIZE=4",
    "OMPI_COMM_WORLD_RANK=1",
    "PMIX_NAMESPACE=78"
)]
fn local_jobs_have_roots_of_their_own(
    #[case] launcher: &str,
    #[case] local: &str,
    #[case] other_rank: &str,
    #[case] other_job: &str,
) {
    let ours = root(&[launcher, local]);
    assert!(ours.starts_with("127."), "{ours}");
    assert_eq!(root(&[launcher, local, other_rank]), ours);
    assert_ne!(root(&[launcher, local, other_job]), ours);
}

#[rstest]
#[case(" Node-1.example : 29600\r\n", Some("node-1.example:29600"))]
#[case("10.0.0.1", Some("10.0.0.1:61000"))]
#[case("[fd00::1]:7", Some("[fd00::1]:7"))]
#[case("[fd00::1]", Some("[fd00::1]:61000"))]
#[case("fd00::1", Some("[fd00::1]:61000"))]
#[case("", None)]
#[case(":7", None)]
#[case("node:", None)]
#[case("node:0", None)]
#[case("node:65536", None)]
#[case("tcp://node:7", None)]
#[case("two words", None)]
fn root_addresses_are_read_as_typed(#[case] text: &str, #[case] meaning: Option<&str>) {
    let root = Root::parse(text, 0).ok().map(|root| root.to_string());
    assert_eq!(root.as_deref(), meaning);
}
