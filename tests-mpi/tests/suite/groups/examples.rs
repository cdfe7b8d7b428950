use std::process::{Child, Command, Stdio};

use braid_tests_mpi::local_mpirun;

const ALLREDUCE: &str = env!("CARGO_BIN_EXE_allreduce-example");

fn start(command: &mut Command) -> Child {
    command.stdout(Stdio::piped()).spawn().unwrap()
}

fn lines(child: Child) -> Vec<String> {
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let text = String::from_utf8(output.stdout).unwrap();
    let mut lines: Vec<_> = text.lines().map(String::from).collect();
    lines.sort();
    lines
}

fn alone(example: &str) -> Child {
    let settings = [
        ("NCCL_BRAID_TRANSPORT", "tcp"),
        ("NCCL_SOCKET_IFNAME", "lo"),
    ];
    start(Command::new(example).env_clear().envs(settings))
}

#[test]
fn the_transfer_example_moves_its_weights() {
    let said = lines(alone(env!("CARGO_BIN_EXE_transfer-example")));
    assert_eq!(
        said,
        ["version 7 of the weights has arrived: 16777216 bytes"]
    );
}

#[test]
fn the_allreduce_example_runs_alone() {
    let due = [
        "rank 0 of 1: the last even rank is 0",
        "rank 0 of 1: the sums are [1.0, 0.0]",
    ];
    assert_eq!(lines(alone(ALLREDUCE)), due);
}

#[test]
fn the_allreduce_example_runs_as_two_jobs_at_once() {
    let jobs = [(); 2].map(|()| start(&mut local_mpirun(3, ALLREDUCE)));
    let due = [
        "rank 0 of 3: the last even rank is 2",
        "rank 0 of 3: the sums are [3.0, 3.0]",
        "rank 1 of 3: the sums are [3.0, 3.0]",
        "rank 2 of 3: the last even rank is 2",
        "rank 2 of 3: the sums are [3.0, 3.0]",
    ];
    for job in jobs {
        assert_eq!(lines(job), due);
    }
}
