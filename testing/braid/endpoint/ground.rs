//! Runs a case in a process of its own, since the environment chooses the transport.

use std::io::{Read, Seek};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use braid_soft_fabric::{Config, Fabric, PathConfig};

const ROLE: &str = "BRAID_TEST_ROLE";
const CASE_TIME: Duration = Duration::from_secs(150);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ground {
    Tcp,
    /// Four paths that take no time.
    SoftFabric,
}

pub fn role() -> Option<String> {
    std::env::var(ROLE).ok()
}

/// The running case again, in a process that has this role.
pub fn again_as(role: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let case = std::thread::current().name().unwrap().to_owned();
    command.args(["--exact", &case, "--nocapture", "--test-threads=2"]);
    command.env(ROLE, role);
    command
}

pub fn on(ground: Ground, case: impl FnOnce()) {
    if role().is_some() {
        return case();
    }
    let mut command = again_as("case");
    for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("NCCL_")) {
        command.env_remove(name);
    }
    command.env("NCCL_SOCKET_IFNAME", "lo");
    command.env("NCCL_BRAID_TRANSPORT", "tcp");
    let fabric = (ground == Ground::SoftFabric).then(|| {
        let libraries = Path::new(env!("CARGO_MANIFEST_DIR")).join("build/soft-fabric");
        assert!(libraries.is_dir(), "run `make soft-fabric` first");
        let config = Config {
            paths: vec![PathConfig::default(); 4],
            ..Config::default()
        };
        let fabric = Fabric::create(&config).unwrap();
        command.envs(fabric.env(libraries));
        command.env("NCCL_BRAID_TRANSPORT", "verbs");
        fabric
    });

    let mut log = tempfile::tempfile().unwrap();
    command.stdout(log.try_clone().unwrap());
    command.stderr(log.try_clone().unwrap());
    let (mut child, start) = (command.spawn().unwrap(), Instant::now());
    while child.try_wait().unwrap().is_none() && start.elapsed() < CASE_TIME {
        std::thread::sleep(Duration::from_millis(10));
    }
    child.kill().unwrap();
    let (status, mut said) = (child.wait().unwrap(), String::new());
    log.rewind().unwrap();
    log.read_to_string(&mut said).unwrap();
    assert!(status.success(), "{status}\n{said}");
    assert!(said.contains("1 passed"), "the case did not run:\n{said}");
    if let Some(fabric) = fabric {
        assert_eq!(fabric.counters().violations, 0, "{said}");
    }
}
