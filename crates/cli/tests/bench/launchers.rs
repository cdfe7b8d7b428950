//! Ranks that a launcher starts. Only `mpirun` is real; the others are their environments.

use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, SocketAddr};
use std::process::{Child, Command, Output, Stdio};
use std::time::Duration;

use braid::launch::{Launch, Meeting};
use serde_json::Value;
use socket2::{Domain, Socket, Type};

use crate::{BRAID, assert_fails_saying, assert_says, bench, isolated, items, skipped_without};

const SHORT: &str = "--check --iterations 5 --max-size 32";

/// A port on loopback at which nobody listens, and only a rank 0 can.
struct Root(Socket);

impl Root {
    fn reserve() -> Self {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        let any_port = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
        socket.bind(&any_port.into()).unwrap();
        socket.set_reuse_address(true).unwrap();
        Self(socket)
    }

    fn address(&self) -> SocketAddr {
        self.0.local_addr().unwrap().as_socket().unwrap()
    }

    /// One of the ranks that are told only their number and how many they are.
    fn rank(&self, rank: usize, size: usize, flags: &str) -> Child {
        let mut command = bench(&format!("--root {} {flags}", self.address()));
        command.env("RANK", rank.to_string());
        start(command.env("WORLD_SIZE", size.to_string()))
    }
}

fn start(command: &mut Command) -> Child {
    let command = command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command.spawn().unwrap()
}

fn finish<const N: usize>(ranks: [Child; N]) -> [Output; N] {
    ranks.map(|rank| rank.wait_with_output().unwrap())
}

/// Only rank 0 prints.
fn printed(outputs: &[Output]) -> String {
    for (rank, output) in outputs.iter().enumerate() {
        assert!(output.status.success(), "{outputs:?}");
        assert_eq!(output.stdout.is_empty(), rank > 0, "{outputs:?}");
    }
    String::from_utf8(outputs[0].stdout.clone()).unwrap()
}

#[test]
fn under_mpirun_rank_0_reports_every_pair() {
    if skipped_without("mpirun") {
        return;
    }
    for op in ["send", "put"] {
        let output = isolated(
            "mpirun",
            "--allow-run-as-root --oversubscribe --bind-to none --timeout 120 --mca plm isolated \
             --mca oob_tcp_if_include lo -np 3",
        )
        .env("HOME", env!("CARGO_TARGET_TMPDIR"))
        .args([BRAID, "bench", "--json", "--op", op, "--pairing=all"])
        .arg("--policy=even,adaptive")
        .args(SHORT.split(' '))
        .output();
        let results: Value = serde_json::from_str(&printed(&[output.unwrap()])).unwrap();
        assert_eq!(results["setup"]["launcher"], "Open MPI");
        let series = items(&results["series"]).iter();
        let pairs: Vec<_> = series.map(|one| items(&one["pairs"]).len()).collect();
        assert_eq!(pairs, [6, 6]);
    }
}

#[test]
fn the_ranks_of_srun_and_torchrun_find_each_other() {
    let srun = "SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=? SLURM_LOCALID=? SLURM_STEP_ID=0 \
                SLURM_STEP_TASKS_PER_NODE=2 SLURM_JOB_ID=#";
    let torchrun = "TORCHELASTIC_RUN_ID=# RANK=? LOCAL_RANK=? WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 \
                    MASTER_ADDR=localhost MASTER_PORT=29500";
    for (launcher, variables, op) in [("srun", srun, "send"), ("torchrun", torchrun, "allreduce")] {
        let rank = |rank| {
            let job = std::process::id().to_string();
            let variables = variables.replace('?', rank).replace('#', &job);
            let variables = variables.split(' ').filter_map(|one| one.split_once('='));
            start(bench(SHORT).args(["--op", op]).envs(variables))
        };
        let table = printed(&finish(["0", "1"].map(rank)));
        assert_says(&table, &format!("2 ranks on 1 machine ({launcher})"));
        assert_says(&table, "Every byte arrived intact");
    }
}

#[test]
fn a_missing_rank_is_named() {
    let root = Root::reserve();
    let ranks = [0, 2].map(|rank| root.rank(rank, 3, "--timeout 3s"));
    for output in finish(ranks) {
        assert_fails_saying(&output, "rank 1 of 3 did not join");
    }
}

#[test]
fn a_wrong_root_address_is_named() {
    let root = Root::reserve();
    let [output] = finish([root.rank(1, 2, "--timeout 1s")]);
    let words = format!("did not find rank 0 at the root address {}", root.address());
    assert_fails_saying(&output, &words);

    let launched = |flags| {
        bench(flags)
            .env("RANK", "1")
            .env("WORLD_SIZE", "2")
            .output()
    };
    for (flags, words) in [
        ("--root localhost:99999", "is not host, host:port"),
        ("", "need a root address"),
        ("--ranks 4", "has already started 2"),
    ] {
        assert_fails_saying(&launched(flags).unwrap(), words);
    }
}

#[test]
fn a_rank_of_another_release_is_refused_and_both_releases_are_named() {
    let patience = Duration::from_secs(30);
    let own = env!("CARGO_PKG_VERSION");
    let words = format!("rank 1 runs braid 9.8.7, and rank 0 runs braid {own}");
    for command in ["bench", "doctor"] {
        let root = Root::reserve();
        let address = root.address().to_string();
        let mut command = isolated(BRAID, &format!("{command} --root {address}"));
        let first = start(command.envs([("RANK", "0"), ("WORLD_SIZE", "2")]));
        let mut meeting = Meeting::join(&Launch::new(1, 2, &address).unwrap(), patience).unwrap();
        let greeted = meeting.gather(br#"["9.8.7", 0]"#, patience);
        let told = greeted
            .and_then(|_| meeting.gather(b"", patience))
            .and_then(|_| meeting.scatter(&[], patience));
        assert_says(&told.unwrap_err().to_string(), &words);
        assert_fails_saying(&finish([first])[0], &words);
    }
}

#[test]
fn one_ranks_trouble_is_told_to_all() {
    for (flags, words) in [
        (["", "--max-size 64"], "rank 1 was started with other flags"),
        (["", "--device 3"], "rank 1: there is no device 3"),
        (
            ["--html /missing/page.html", ""],
            "write /missing/page.html",
        ),
    ] {
        let root = Root::reserve();
        for output in finish([0, 1].map(|rank| root.rank(rank, 2, flags[rank]))) {
            assert_fails_saying(&output, words);
        }
    }
}

#[test]
fn a_rank_that_runs_another_command_is_named() {
    let root = Root::reserve();
    let mut doctor = isolated(BRAID, &format!("doctor --root {}", root.address()));
    doctor.envs([("RANK", "1"), ("WORLD_SIZE", "2")]);
    for output in finish([root.rank(0, 2, ""), start(&mut doctor)]) {
        assert_fails_saying(&output, "rank 1 is running another command");
    }
}

#[test]
fn a_rank_that_dies_in_the_run_is_named() {
    let root = Root::reserve();
    // Rank 1 rests, so no connection tells of its death.
    let flags = "--pairing first-last --duration 60s --max-size 16";
    let mut ranks = [0, 1, 2].map(|rank| root.rank(rank, 3, flags));
    let mut lines = BufReader::new(ranks[0].stdout.as_mut().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().contains("MB/s")));
    ranks[1].kill().unwrap();
    let [first, _, last] = finish(ranks);
    assert_fails_saying(&first, "rank 1 has died or left");
    assert_fails_saying(&last, "measuring bandwidth at 16 B");
}
