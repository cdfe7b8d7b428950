//! What real jobs publish, and what they leave behind.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use braid_soft_fabric::{Config, Fabric, Fault, install_library};
use serde_json::Value;
use tempfile::tempdir;

use crate::{assert_promtool_accepts, braid, printed, printed_once, sum};

pub const LONG_BENCH: &str = "bench --only flood --min-size 256K --max-size 256K --duration 200s";
const DIRECTORY: &str = "NCCL_BRAID_TELEMETRY_DIR";

/// Dropping it kills the benchmark, and with it the ranks.
pub struct Job(Child);

impl Job {
    pub fn start(command: &mut Command) -> Self {
        Self(command.stdout(Stdio::null()).spawn().unwrap())
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn reader(words: &str, directory: &Path) -> Command {
    let mut command = braid(words);
    command.arg("--dir").arg(directory);
    command
}

/// The state and number of each lane, in the order shown.
fn lanes(top: &str) -> Vec<(&str, &str)> {
    let rows = top
        .lines()
        .skip_while(|row| !row.starts_with("STATE"))
        .skip(1);
    let lanes = rows.map_while(|row| {
        let mut cells = row.split_whitespace();
        Some((
            cells.next()?,
            cells.find(|cell| cell.starts_with('#'))?.split_once('.')?.1,
        ))
    });
    lanes.collect()
}

#[test]
fn a_standby_shows_for_as_long_as_it_stands_in() {
    let (libraries, shared) = (tempdir().unwrap(), tempdir().unwrap());
    let library = std::env::current_exe()
        .unwrap()
        .with_file_name("libsoft_fabric.so");
    install_library(&library, libraries.path()).unwrap();
    let config = Config {
        devices: 2,
        .."20".parse().unwrap()
    };
    let fabric = Fabric::create(&config).unwrap();
    let _job = Job::start(
        braid(LONG_BENCH)
            .args(["--device", "0"])
            .env("NCCL_BRAID_TRANSPORT", "verbs")
            .envs(fabric.env(libraries.path()))
            .env(DIRECTORY, shared.path()),
    );
    let [mut top, mut metrics] = ["top", "metrics"].map(|words| reader(words, shared.path()));
    let borrowing = |text: &str| sum(text, "braid_connections_on_standby", &[]);
    printed_once(&mut top, |text| !lanes(text).is_empty());

    fabric.set_port_up(0, false);
    printed_once(&mut top, |text| {
        let stands_in = |row: &str| row.starts_with("standby") && row.contains("soft1 ->");
        text.lines().any(stands_in) && text.contains("is on a standby, through soft1")
    });
    let text = printed_once(&mut metrics, |text| borrowing(text) >= 2.0);
    assert_eq!(sum(&text, "braid_nic_faulty_peers", &["soft0"]), 1.0);
    assert_promtool_accepts(&text);

    fabric.set_port_up(0, true);
    printed_once(&mut metrics, |text| borrowing(text) == 0.0);
    printed_once(&mut top, |text| text.contains("is back on its own NICs"));
}

#[test]
fn a_slow_and_then_a_dead_path_show_and_outlive_a_crash() {
    let (libraries, shared) = (tempdir().unwrap(), tempdir().unwrap());
    let library = std::env::current_exe()
        .unwrap()
        .with_file_name("libsoft_fabric.so");
    install_library(&library, libraries.path()).unwrap();
    let fabric = Fabric::create(&"20,20,20,2".parse().unwrap()).unwrap();
    let job = Job::start(
        braid(LONG_BENCH)
            .env("NCCL_BRAID_TRANSPORT", "verbs")
            .env("NCCL_BRAID_LANES", "4")
            .envs(fabric.env(libraries.path()))
            .env("SLURM_JOB_ID", "4711")
            .env(DIRECTORY, shared.path()),
    );
    let [mut top, mut metrics] = ["top", "metrics"].map(|words| reader(words, shared.path()));
    let of_sender = |text: &str, name, lane, more| {
        sum(
            text,
            name,
            &[r#"job="4711",rank="0""#, r#"direction="send""#, lane, more],
        )
    };
    let (dead, slow) = (r#"lane="1""#, r#"lane="3""#);

    printed_once(&mut top, |text| {
        matches!(lanes(text)[..], [("slow", "3"), ("up", _), ..])
    });
    printed_once(&mut metrics, |text| {
        let share = of_sender(text, "braid_lane_share_ratio", slow, "");
        of_sender(text, "braid_lane_state", slow, r#"state="slow""#) == 1.0 && share < 0.15
    });

    fabric.set_fault(1, Fault::Silent);
    let shows_both = |text: &str| {
        let lanes = lanes(text);
        lanes.first() == Some(&("down", "1")) && lanes.contains(&("slow", "3"))
    };
    printed_once(&mut top, shows_both);
    let text = printed_once(&mut metrics, |text| {
        of_sender(text, "braid_lane_state", slow, r#"state="slow""#) == 1.0
            && of_sender(text, "braid_lane_state", dead, r#"state="down""#) == 1.0
            && of_sender(text, "braid_lane_resent_bytes_total", dead, "") > 0.0
    });
    assert!(of_sender(&text, "braid_lane_failovers_total", dead, "") >= 1.0);
    assert_promtool_accepts(&text);

    drop(job);
    let text = printed_once(&mut top, |text| !text.contains("running"));
    assert!(text.contains("down (crashed)"), "{text}");
    let folders = shared
        .path()
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let log: String = folders
        .map(|folder| fs::read_to_string(folder.join("events.jsonl")).unwrap())
        .collect();
    let events: Vec<Value> = log
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    let time_of = |kind: &str, lane| {
        let fits = |event: &&Value| {
            event["kind"] == kind
                && event["job"] == "4711"
                && event["text"].as_str().unwrap().contains(lane)
        };
        let times = events
            .iter()
            .filter(fits)
            .map(|event| event["time"].as_str().unwrap());
        times.max().unwrap_or_else(|| panic!("no {kind} in: {log}"))
    };
    assert!(time_of("opened", "") < time_of("slow", "lane 3"));
    assert!(time_of("opened", "") < time_of("fenced", "lane 1"));
}

#[test]
fn the_last_counters_of_the_two_ends_agree() {
    let shared = tempdir().unwrap();
    printed(
        braid("bench --min-size 64K --max-size 64K --iterations 100").env(DIRECTORY, shared.path()),
    );
    let text = printed(&mut reader("metrics", shared.path()));
    let bytes = |direction| sum(&text, "braid_lane_bytes_total", &[direction]);
    assert!(bytes("\"send\"") >= 100.0 * 65536.0, "{text}");
    assert_eq!(bytes("\"send\""), bytes("\"receive\""), "{text}");
    assert_eq!(
        sum(&text, "braid_process_info", &[r#"state="closed""#]),
        2.0,
        "{text}"
    );
    assert_eq!(
        sum(&text, "braid_connection_failures_total", &[]),
        0.0,
        "{text}"
    );
}

#[test]
fn by_default_a_job_is_seen_only_by_its_user_and_leaves_a_record() {
    let name = format!("private-{}", std::process::id());
    let job = Job::start(braid(LONG_BENCH).env("NCCL_BRAID_JOB", &name));
    let mut top = braid(&format!("top --job {name}"));
    printed_once(&mut top, |text| lanes(text).len() >= 8);
    if nix::unistd::geteuid().is_root() {
        // Another user may not be able to enter the build directory.
        let place = tempdir().unwrap();
        fs::set_permissions(&place, fs::Permissions::from_mode(0o755)).unwrap();
        let copy = place.path().join("braid");
        printed(Command::new("cp").arg(top.get_program()).arg(&copy));
        let text = printed(
            Command::new(copy)
                .args(top.get_args())
                .uid(65534)
                .gid(65534),
        );
        assert!(text.starts_with("No job found"), "{text}");
    } else {
        braid_skip::lacking("the look as another user needs root");
    }
    drop(job);
    printed_once(&mut top, |text| text.contains("crashed"));
    let record = format!("/var/tmp/braid-{}", nix::unistd::geteuid());
    assert_eq!(
        fs::metadata(record).unwrap().permissions().mode() & 0o777,
        0o700
    );
}

#[test]
fn nothing_is_written_with_telemetry_off() {
    let shared = tempdir().unwrap();
    let mut bench = braid("bench --max-size 16 --iterations 10");
    printed(
        bench
            .env(DIRECTORY, shared.path())
            .env("NCCL_BRAID_TELEMETRY", "0"),
    );
    assert_eq!(shared.path().read_dir().unwrap().count(), 0);
}

/// What a benchmark says if its directory, or else the record's, is on a file system with one page,
/// which is taken.
fn on_tiny_file_system(options: &str, directory: Option<&Path>) -> Option<String> {
    let place = directory.unwrap_or("/var/tmp".as_ref());
    let after_mounting = |then: &str| {
        let script = format!(
            "mount -t tmpfs -o size=4k none \"$1\" && echo > \"$1/filler\" && \
             mount -o remount,bind,{options} \"$1\" && {then}"
        );
        let mut command = Command::new("unshare");
        command
            .args(["--map-root-user", "--mount", "sh", "-c", &script])
            .args([env!("CARGO_BIN_EXE_braid").as_ref(), place])
            .env_clear()
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
            .envs([
                ("NCCL_SOCKET_IFNAME", "lo"),
                ("NCCL_BRAID_TRANSPORT", "tcp"),
                ("NCCL_DEBUG", "WARN"),
            ])
            .envs(directory.map(|it| (DIRECTORY, it)));
        command
    };
    if !after_mounting("true")
        .output()
        .is_ok_and(|output| output.status.success())
    {
        braid_skip::lacking("this user cannot make a mount namespace");
        return None;
    }
    let bench = "\"$0\" bench --only flood --max-size 16 --duration 1500ms --check 2>&1";
    Some(printed(&mut after_mounting(bench)))
}

#[test]
fn a_job_warns_once_and_runs_on_if_its_directory_is_full_or_read_only() {
    for (options, cause) in [("rw", "No space left"), ("ro", "Read-only")] {
        let Some(said) = on_tiny_file_system(options, Some(tempdir().unwrap().path())) else {
            return;
        };
        let is_warning =
            |line: &&str| line.contains("cannot write telemetry") && line.contains(cause);
        assert_eq!(
            said.lines().filter(is_warning).count(),
            2,
            "one for each rank: {said}"
        );
        let said = on_tiny_file_system(options, None).unwrap();
        assert!(
            !said.contains("telemetry"),
            "nobody asked for the record: {said}"
        );
    }
}
