//! `braid bench --memory`, run as a user runs it.

use std::path::Path;
use std::process::Command;

use braid_soft_fabric::{Fabric, install_library};

use crate::{OLD_STAND_INS, RUNTIMES, STAND_INS, assert_says};

/// A short checked run over TCP on loopback.
fn bench(flags: &str, runtimes: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_braid"));
    command
        .args("bench --check --iterations 10 --min-size 40001 --max-size 40001".split(' '))
        .args(flags.split(' '))
        .env_clear()
        .env("LD_LIBRARY_PATH", runtimes)
        .env("NCCL_SOCKET_IFNAME", "lo")
        .env("NCCL_BRAID_TRANSPORT", "tcp");
    command
}

/// The same on a soft fabric. Also returns the number of RDMA reads, which only flushes make.
fn over_verbs(flags: &str, runtimes: &Path) -> (String, u64) {
    let fabric = Fabric::create(&"unlimited,unlimited".parse().unwrap()).unwrap();
    let library = std::env::current_exe()
        .unwrap()
        .with_file_name("libsoft_fabric.so");
    install_library(&library, runtimes).unwrap();
    let mut command = bench(flags, runtimes);
    let said = success(
        command
            .envs(fabric.env(runtimes))
            .env("NCCL_BRAID_TRANSPORT", "verbs"),
    );
    assert_eq!(fabric.counters().violations, 0);
    (said, fabric.counters().reads[0])
}

#[track_caller]
fn success(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let said = String::from_utf8(output.stdout).unwrap();
    assert_says(&said, "Every byte arrived intact");
    said
}

#[track_caller]
fn failure(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(matches!(output.status.code(), Some(1 | 2)), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn device_memory_travels_as_a_dma_buf_and_is_flushed() {
    for (runtime, _) in RUNTIMES {
        let (said, reads) = over_verbs(&format!("--memory {runtime} --gpu 0,2"), &STAND_INS);
        assert_says(
            &said,
            "GPU 0 (Stand-in 0), registered as a dma-buf\nreceiver: device",
        );
        assert_says(&said, "GPU 2 (Stand-in 2), registered as a dma-buf");
        assert!(reads >= 30, "{reads} flushes for 30 messages");
    }
}

#[test]
fn each_side_has_its_own_memory() {
    let (said, reads) = over_verbs("--memory HIP,ze --placement pinned,Shared", &STAND_INS);
    assert_says(
        &said,
        "sender:   pinned memory on HIP GPU 0 (Stand-in 0), registered as host",
    );
    assert_says(
        &said,
        "receiver: shared memory on Level Zero GPU 0 (Stand-in 0), staged",
    );
    assert_eq!(reads, 0);
    let (said, _) = over_verbs("--memory host,cuda --placement plain", &STAND_INS);
    assert_says(
        &said,
        "sender:   host memory\nreceiver: plain memory on CUDA",
    );
}

#[test]
fn a_runtime_without_dma_buf_is_staged() {
    let causes = [
        "lacks cuMemGetHandleForAddressRange",
        "lacks hsa_amd_portable_export_dmabuf",
        "exported no dma-buf",
    ];
    if ["nvidia_peermem", "nv_mem", "amdgpu"]
        .iter()
        .any(|module| Path::new("/sys/module").join(module).exists())
    {
        return braid_skip::inapplicable("this machine may have a peer-memory module");
    }
    for ((runtime, _), cause) in RUNTIMES.into_iter().zip(causes) {
        let (said, _) = over_verbs(&format!("--memory {runtime}"), &OLD_STAND_INS);
        assert_says(&said, "staged through host memory");
        assert_says(&said, cause);
    }
}

#[test]
fn tcp_stages_and_says_so() {
    let said = success(&mut bench("--memory cuda", &STAND_INS));
    assert_says(
        &said,
        "staged through host memory because the network device takes host memory only",
    );
}

#[test]
fn the_check_reads_the_device_itself() {
    let said = failure(bench("--memory host,hip", &STAND_INS).env("STAND_IN_DAMAGE", "1"));
    assert_says(&said, "message 0 arrived damaged: byte 40000");
}

#[test]
fn a_missing_runtime_is_named() {
    for (runtime, library) in RUNTIMES {
        let opened = braid::gpu::Gpu::open(runtime.parse().unwrap(), 0);
        if !opened.is_err_and(|error| error.to_string().starts_with("cannot load")) {
            braid_skip::inapplicable(format_args!("this machine has {runtime}"));
            continue;
        }
        let mut command = bench(&format!("--memory {runtime}"), Path::new(""));
        assert_says(
            &failure(command.env_remove("LD_LIBRARY_PATH")),
            &format!("{library}: cannot open"),
        );
    }
}

#[test]
fn bad_choices_are_refused() {
    for (flags, words) in [
        ("--memory metal", "choose from cuda, hip, ze or host"),
        ("--memory cuda,cuda,cuda", "give one value, or two"),
        ("--memory cuda --placement vram", "no placement 'vram'"),
        ("--memory cuda --gpu first", "not a list of GPU numbers"),
        (
            "--memory cuda --gpu 0,7",
            "rank 1: there is no GPU 7: CUDA sees 3",
        ),
        ("--gpu 1", "need --memory"),
    ] {
        assert_says(&failure(&mut bench(flags, &STAND_INS)), words);
    }
}
