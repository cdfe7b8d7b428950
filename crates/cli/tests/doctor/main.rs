//! `braid doctor`, run as an operator runs it.

mod machine;
mod namespaces;
mod soft_fabric;

use std::path::PathBuf;
use std::process::{Command, Output};

use braid_soft_fabric::{Config, Fabric, install_library};
use serde_json::Value;
use tempfile::TempDir;

/// With no inherited settings or files of the user's, and a plugin that NCCL would find.
fn doctor(flags: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_braid"));
    command
        .args(["doctor", "--for", "nccl"])
        .args(flags.split_whitespace())
        .env_clear()
        .env("NCCL_CONF_FILE", "/dev/null")
        .env("NCCL_NET_PLUGIN", built_library("libbraid_plugin.so"))
        .env("NCCL_SOCKET_IFNAME", "lo")
        .env("NCCL_BRAID_TRANSPORT", "tcp");
    command
}

/// A dependency's cdylib, which Cargo leaves beside this test.
fn built_library(name: &str) -> PathBuf {
    std::env::current_exe().unwrap().with_file_name(name)
}

struct Soft {
    fabric: Fabric,
    libraries: TempDir,
}

impl Soft {
    fn new(config: &Config) -> Self {
        let libraries = tempfile::tempdir().unwrap();
        install_library(&built_library("libsoft_fabric.so"), libraries.path()).unwrap();
        let fabric = Fabric::create(config).unwrap();
        Self { fabric, libraries }
    }

    fn doctor(&self, flags: &str) -> Command {
        let mut command = doctor(flags);
        command
            .env_remove("NCCL_BRAID_TRANSPORT")
            .envs(self.fabric.env(self.libraries.path()));
        command
    }
}

/// The JSON of a run, whose exit status has been checked against it.
struct Report(Value);

impl Report {
    #[track_caller]
    fn of(command: &mut Command) -> Self {
        Self::from_output(&command.arg("--json").output().unwrap())
    }

    #[track_caller]
    fn from_output(output: &Output) -> Self {
        let report: Value =
            serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
        let status = if report["status"] == "healthy" { 0 } else { 1 };
        assert_eq!(output.status.code(), Some(status), "{output:?}");
        Self(report)
    }

    /// Asserts that the faults and warnings are of just these kinds, and returns them.
    #[track_caller]
    fn expect<const N: usize>(&self, kinds: [&str; N]) -> [&Value; N] {
        let all = self.0["findings"].as_array().unwrap().iter();
        let found: Vec<_> = all
            .filter(|finding| finding["severity"] != "note")
            .collect();
        let [findings, probe] = [&self.0["findings"], &self.0["probe"]];
        assert!(
            found.iter().map(|finding| &finding["kind"]).eq(&kinds),
            "not {kinds:?}: {findings:#}\n{probe}"
        );
        assert_eq!(self.0["status"] == "healthy", N == 0);
        found.try_into().unwrap()
    }
}

#[track_caller]
fn assert_says(finding: &Value, words: &str) {
    let said = format!(
        "{} {}",
        finding["summary"].as_str().unwrap(),
        finding["remedy"].as_str().unwrap()
    );
    assert!(said.contains(words), "no {words:?} in: {said}");
}

/// The rank and name of each NIC that a finding blames.
fn blamed(finding: &Value) -> Vec<(u64, &str)> {
    let nics = finding["nics"].as_array().unwrap().iter();
    nics.map(|nic| (nic["rank"].as_u64().unwrap(), nic["name"].as_str().unwrap()))
        .collect()
}

fn flows(finding: &Value) -> &[Value] {
    let flows = finding["flows"].as_array().unwrap();
    assert!(!flows.is_empty(), "{finding}");
    flows
}
