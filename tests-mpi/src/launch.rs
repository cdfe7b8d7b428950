//! MPI starts once in a process, so each case runs itself again under `mpirun`.

use std::net::{Ipv6Addr, UdpSocket};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use braid_skip::{inapplicable, lacking};
use braid_soft_fabric::{FABRIC_VARIABLE, Fabric};

use crate::env::{DEVICES, NAMESPACE, TABLE};
use crate::options::{flag, host_file, option};
use crate::rank::PASSED;
use crate::{Env, Ground, Rank, built, library, scaled};

/// Set in the ranks.
const MARKER: &str = "BRAID_TEST_RANK";

const COMMON_OPTIONS: &str = "--allow-run-as-root --oversubscribe --bind-to none \
    --timeout 600 --mca pml ob1 --mca osc sm --mca coll basic,libnbc,self \
    --mca mpi_yield_when_idle 1 --mca odls_base_sigkill_timeout 0";
const LOCAL_OPTIONS: &str = "--mca plm isolated --mca btl self,vader --mca oob_tcp_if_include lo";
const CLUSTER_OPTIONS: &str = "--map-by node --mca btl self,vader,tcp";

/// Puts each rank under this command, whose errors fail the case.
const VALGRIND: &str = "BRAID_TEST_VALGRIND";
const MEMCHECK: &str = "valgrind --quiet --error-exitcode=99 --fair-sched=yes \
    --read-inline-info=no --num-callers=40 --show-leak-kinds=definite --errors-for-leak-kinds=definite";

/// Runs `body` on each of `ranks` new processes. Call it once, from the test's own thread.
///
/// The case fails if any rank panics or dies, if the plugin logs a warning that the body does not
/// take, or if the soft fabric sees the verbs misused.
pub fn on_ranks(ranks: usize, ground: Ground, env: Env, body: impl FnOnce(&Rank)) {
    if std::env::var_os(MARKER).is_some() {
        Rank::run(ground, body);
    }
    if is_skipped(ground, &env) {
        return;
    }
    let fabric = ground.fabric().map(|mut config| {
        config.devices = env.0.get(DEVICES).map_or(1, |count| count.parse().unwrap());
        Fabric::create(&config).expect("creating the soft fabric")
    });
    let mut variables = ground.env();
    if let Some(version) = option(TABLE) {
        variables = variables.set(TABLE, version);
    }
    if let Some(fabric) = &fabric {
        let stand_in = built("soft-fabric/libibverbs.so.1");
        for (name, value) in fabric.env(stand_in.parent().unwrap()) {
            variables = variables.set(name, value.display());
        }
    }
    variables.0.extend(env.0);

    let output = mpirun(ranks, &variables)
        .output()
        .expect("starting mpirun, from Open MPI");
    let said = [output.stdout, output.stderr].concat();
    let said = String::from_utf8_lossy(&said);
    let passed = said.matches(PASSED).count();
    assert!(
        output.status.success() && passed == ranks,
        "{passed} of {ranks} ranks passed; mpirun ended with {}\n{variables:?}\n{said}",
        output.status
    );
    // For `--nocapture`.
    print!("{}", said.replace(&format!("{PASSED}\n"), ""));
    let violations = fabric.map_or(0, |fabric| fabric.counters().violations);
    assert_eq!(violations, 0, "the verbs were misused:\n{said}");
}

fn case_name() -> String {
    let thread = std::thread::current();
    thread.name().expect("the test's own thread").into()
}

fn in_namespace(command: &str) -> Command {
    let mut unshare = Command::new("unshare");
    let script = format!("PATH=$PATH:/usr/sbin; ip link set lo up; {command}; exec \"$@\"");
    unshare.args(["--map-root-user", "--net", "sh", "-ec", &script, "sh"]);
    unshare
}

/// Says why the case cannot run, if it cannot.
fn is_skipped(ground: Ground, env: &Env) -> bool {
    let namespace = env.0.get(NAMESPACE);
    let is_refused = |command: &String| {
        let trial = in_namespace(command).arg("true").output();
        !trial.is_ok_and(|trial| trial.status.success())
    };
    match (ground, host_file()) {
        (_, Some(_)) if namespace.is_some() => {
            inapplicable("a network namespace does not span machines")
        }
        (Ground::SoftInfiniBand | Ground::SoftRoce, Some(_)) => {
            inapplicable("it needs the soft fabric, which does not span machines")
        }
        (Ground::TcpV6, Some(_)) => inapplicable("the cluster need not have IPv6"),
        _ if namespace.is_some_and(is_refused) => {
            lacking("it needs unshare, ip, and the right to make a network namespace")
        }
        (Ground::TcpV6, None) if UdpSocket::bind((Ipv6Addr::LOCALHOST, 0)).is_err() => {
            lacking("loopback has no IPv6 address")
        }
        _ => return false,
    }
    true
}

/// A command that runs `program` over TCP, on ranks of this machine.
pub fn local_mpirun(ranks: usize, program: &str) -> Command {
    let mut command = Command::new("mpirun");
    isolate(&mut command);
    command.args(COMMON_OPTIONS.split_whitespace());
    command.args(LOCAL_OPTIONS.split_whitespace());
    command.envs(Ground::Tcp.env().set("NCCL_SOCKET_IFNAME", "lo").0);
    command.args(["-np", &ranks.to_string(), program]);
    command
}

/// A case states all its settings, so none is inherited.
fn isolate(command: &mut Command) {
    // By default all share one directory, and an `mpirun` that loses the race to make it fails.
    static RUNS: AtomicU32 = AtomicU32::new(0);
    let run = RUNS.fetch_add(1, Ordering::Relaxed);
    let own = std::env::temp_dir().join(format!("ompi.braid.{}.{run}", std::process::id()));
    command.env("OMPI_MCA_orte_top_session_dir", own);
    command.stdin(Stdio::null());
    for (name, _) in std::env::vars_os() {
        if [b"NCCL_", b"RCCL_"].map(|prefix| name.as_encoded_bytes().starts_with(prefix))
            != [false; 2]
        {
            command.env_remove(name);
        }
    }
}

fn mpirun(ranks: usize, variables: &Env) -> Command {
    let mut command = Command::new("mpirun");
    if let Some(furnish) = variables.0.get(NAMESPACE) {
        command = in_namespace(furnish);
        command.arg("mpirun");
    }
    isolate(&mut command);
    command.args(COMMON_OPTIONS.split_whitespace());
    match host_file() {
        Some(file) => {
            let file = Path::new(&file)
                .canonicalize()
                .unwrap_or_else(|cause| panic!("BRAID_TEST_HOSTFILE={file}: {cause}"));
            command.arg("--hostfile").arg(&file);
            command.args(["-x", &format!("BRAID_TEST_HOSTFILE={}", file.display())]);
            command.args(CLUSTER_OPTIONS.split_whitespace());
        }
        None => {
            command.args(LOCAL_OPTIONS.split_whitespace());
            // Probing for accelerators is a quarter of the launch.
            command.env("HWLOC_PLUGINS_PATH", "");
        }
    }
    let has_fabric = variables.0.contains_key(FABRIC_VARIABLE);
    let variables = variables
        .clone()
        .set(MARKER, 1)
        .set("BRAID_TEST_LIBRARY", library().display())
        .set("BRAID_TEST_SMALL", scaled(0, 1));
    for (name, value) in variables.0 {
        command.args(["-x", &format!("{name}={value}")]);
    }
    command.args(["-np", &ranks.to_string()]);
    if flag(VALGRIND) {
        command.args(MEMCHECK.split_whitespace());
        // The search for pointers would read all 11 GiB of a soft fabric's sparse file.
        command.arg(match has_fabric {
            true => "--leak-check=no",
            false => "--leak-check=full",
        });
        let known = Path::new(env!("CARGO_MANIFEST_DIR")).join("valgrind.supp");
        command.arg(format!("--suppressions={}", known.display()));
    }
    command.arg(std::env::current_exe().expect("the test's own path"));
    command.args(["--exact", &case_name(), "--nocapture", "--include-ignored"]);
    command
}
