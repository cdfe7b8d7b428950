//! `braid shakedown` on a soft fabric, with a stand-in GPU and NCCL's real net_ib.

use std::path::Path;
use std::process::{Command, Output};

use braid_soft_fabric::{Fabric, install_library};
use serde_json::Value;
use tempfile::TempDir;

use crate::{STAND_INS, assert_says};

const BRAID: &str = env!("CARGO_BIN_EXE_braid");
const NCCL: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../../build/peers/2.32.3/nvidia/nccl/lib/libnccl.so.2"
);

fn isolated(program: &str, words: &str, directory: &TempDir) -> Command {
    let mut command = Command::new(program);
    command
        .args(words.split(' '))
        .current_dir(directory)
        .env_clear()
        .env("HOME", directory.path())
        .env("PATH", "/usr/bin:/bin")
        .env("NCCL_SOCKET_IFNAME", "lo");
    command
}

/// The fabric lasts as long as what is returned.
fn put_on_fabric(command: &mut Command) -> Fabric {
    let fabric = Fabric::create(&"unlimited,unlimited".parse().unwrap()).unwrap();
    let library = std::env::current_exe().unwrap();
    install_library(&library.with_file_name("libsoft_fabric.so"), &STAND_INS).unwrap();
    command.envs(fabric.env(&*STAND_INS));
    fabric
}

/// Returns the report's steps, having held the screen and the exit status against them.
fn steps(command: &mut Command, directory: &TempDir) -> [Value; 5] {
    let output @ Output { status, .. } = &command.output().unwrap();
    let text = std::fs::read(directory.path().join("braid-shakedown.json"));
    let text = text.unwrap_or_else(|cause| panic!("{cause}: {output:?}"));
    let mut report: Value = serde_json::from_slice(&text).unwrap();
    assert_eq!(report["format"], "braid-shakedown");
    let steps: [Value; 5] = serde_json::from_value(report["steps"].take()).unwrap();
    for step in &steps {
        let screen = String::from_utf8_lossy(&output.stdout);
        assert_says(&screen, step["summary"].as_str().unwrap());
    }
    let has_failed = steps.iter().any(|step| step["outcome"] == "failed");
    assert_eq!(status.code(), Some(has_failed.into()), "{output:?}");
    steps
}

#[track_caller]
fn assert_step(step: &Value, outcome: &str, words: &str) {
    assert_says(step["summary"].as_str().unwrap(), words);
    assert_eq!(step["outcome"], outcome, "{}", step["summary"]);
}

#[test]
fn under_mpirun_every_step_runs_and_one_report_has_it_all() {
    if !Path::new(NCCL).exists() || !Path::new("/usr/bin/mpirun").exists() {
        return braid_skip::lacking("it needs mpirun, and NCCL from ci/install-peers");
    }
    let directory = TempDir::new().unwrap();
    let launcher = "--allow-run-as-root --oversubscribe --bind-to none --timeout 300 --mca plm \
        isolated --mca oob_tcp_if_include lo -np 2";
    let mut command = isolated("mpirun", launcher, &directory);
    command.args([BRAID, "shakedown", "--memory", "CUDA", "--nccl", NCCL]);
    let fabric = put_on_fabric(&mut command);
    let [machines, data, gpu_direct, bandwidth, failover] = steps(&mut command, &directory);

    assert_eq!(machines["output"]["ranks"][1]["transport"], "verbs");
    assert_step(
        &data,
        "passed",
        "25 sizes up to 16 MiB, both ways, over verbs",
    );
    assert_says(data["logs"][1].as_str().unwrap(), "NET/braid");
    assert_step(&gpu_direct, "passed", "registered as a dma-buf");
    // Its outcome is a matter of speed.
    assert_says(bandwidth["summary"].as_str().unwrap(), "of net_ib's");
    assert_eq!(bandwidth["output"]["series"][1]["plugin"], "IB");
    assert_step(&failover, "passed", "replaced after");
    assert_eq!(fabric.counters().violations, 0);
}

#[test]
fn a_step_that_fails_says_why_and_the_others_still_run() {
    let directory = TempDir::new().unwrap();
    let words = "shakedown --ranks 2 --memory hip --nccl /missing/libnccl.so.2";
    let mut command = isolated(BRAID, words, &directory);
    let fabric = put_on_fabric(&mut command);
    fabric.set_dma_buf(0, false);
    let [_, data, gpu_direct, bandwidth, failover] = steps(&mut command, &directory);
    assert_step(&data, "passed", "every byte right");
    assert_step(&gpu_direct, "failed", "staged through host memory because");
    assert_step(&bandwidth, "failed", "/missing/libnccl.so.2");
    assert_step(&failover, "passed", "replaced after");
}

#[test]
fn nccls_file_of_settings_holds_and_tcp_skips_what_needs_rdma() {
    let directory = TempDir::new().unwrap();
    let file = directory.path().join("nccl.conf");
    std::fs::write(&file, "NCCL_IB_DISABLE=1\n").unwrap();
    let mut command = isolated(BRAID, "shakedown --ranks 2", &directory);
    let _fabric = put_on_fabric(command.env("NCCL_CONF_FILE", file));
    let [_, data, gpu_direct, bandwidth, failover] = steps(&mut command, &directory);
    assert_step(&data, "passed", "over TCP");
    assert_step(&gpu_direct, "skipped", "it needs RDMA");
    assert_step(&bandwidth, "skipped", "it needs RDMA");
    assert_step(&failover, "passed", "replaced after");
}

#[test]
fn a_wrong_start_is_refused_before_anything_runs() {
    let directory = TempDir::new().unwrap();
    for (words, cause) in [
        ("shakedown", "takes two ranks"),
        ("shakedown --ranks 3", "takes two ranks"),
        (
            "shakedown --ranks 2 --output /missing/a",
            "write /missing/a",
        ),
    ] {
        let output = isolated(BRAID, words, &directory).output().unwrap();
        assert_eq!((output.status.code(), &*output.stdout), (Some(1), &[][..]));
        assert_says(&String::from_utf8_lossy(&output.stderr), cause);
    }
}
