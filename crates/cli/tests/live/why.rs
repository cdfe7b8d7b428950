//! `braid why` beside a benchmark, and what else may knock at a process's door. Real NCCL's cases have
//! the faults.

use std::io::{Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::{Duration, SystemTime};
use std::{fs, thread};

use serde_json::{Value, json};

use crate::jobs::{Job, LONG_BENCH};
use crate::sample::{SAMPLE, directory, reader};
use crate::{braid, printed, printed_once};

const QUESTION: &str = "{\"Ask\":{\"id\":7,\"time_left\":2000000000}}\n";

/// A job, its label, and the pid and door of one of its ranks.
fn start(name: &str) -> (Job, String, u64, SocketAddr) {
    let label = format!("{name}-{}", std::process::id());
    let job = Job::start(
        braid(LONG_BENCH)
            .arg("--check")
            .env("NCCL_BRAID_JOB", &label),
    );
    let top = printed_once(&mut braid(&format!("top --json --job {label}")), |it| {
        it.matches("running").count() == 2
    });
    let top: Value = serde_json::from_str(&top).unwrap();
    let pid = top["processes"][0]["snapshot"]["origin"]["pid"]
        .as_u64()
        .unwrap();
    let sockets = fs::read_to_string("/proc/net/unix").unwrap();
    let mut names = sockets
        .lines()
        .filter_map(|it| Some(it.split_once(" @")?.1));
    let is_its = |name: &&str| {
        name.starts_with("braid-why/") && name.rsplit('/').nth(1) == Some(&pid.to_string())
    };
    let door = SocketAddr::from_abstract_name(names.find(is_its).unwrap()).unwrap();
    (job, label, pid, door)
}

/// All that the process says before it hangs up.
fn knock(door: &SocketAddr, mut write: impl FnMut(&mut UnixStream)) -> String {
    let mut stream = UnixStream::connect_addr(door).unwrap();
    stream
        .set_read_timeout(Some(Duration::from_secs(30)))
        .unwrap();
    write(&mut stream);
    let mut said = String::new();
    let outcome = stream.read_to_string(&mut said).map_err(|it| it.kind());
    assert_ne!(
        outcome,
        Err(std::io::ErrorKind::WouldBlock),
        "it never hung up"
    );
    said
}

#[test]
fn bad_questions_are_turned_away_and_the_job_runs_on() {
    let (_job, label, pid, door) = start("knocked");
    let say = |text: &str| knock(&door, |stream| drop(stream.write_all(text.as_bytes())));
    for text in [
        "",
        "{",
        "GET / HTTP/1.1\r\n\r\n",
        "{\"Reply\":[7,\"Joined\"]}\n",
    ] {
        assert_eq!(say(text), "");
    }
    assert!(say(&QUESTION.replace("2000000000", &u64::MAX.to_string())).contains("Refused"));
    let endless = |stream: &mut UnixStream| {
        assert!((0..1000).any(|_| stream.write_all(&[b' '; 1 << 16]).is_err()))
    };
    assert_eq!(knock(&door, endless), "");

    if nix::unistd::geteuid().is_root() {
        let as_stranger = || {
            // SAFETY: it touches no memory, and unlike libc's wrapper changes only this thread.
            let status = unsafe { libc::syscall(libc::SYS_setresuid, 65534, 65534, 0) };
            assert_eq!(status, 0);
            say(QUESTION)
        };
        assert_eq!(
            thread::scope(|scope| scope.spawn(as_stranger).join().unwrap()),
            ""
        );
    } else {
        braid_skip::lacking("the question from another user needs root");
    }

    let answered = thread::scope(|scope| {
        let ask = |id: u32| scope.spawn(move || say(&QUESTION.replace('7', &id.to_string())));
        let flood = Vec::from_iter((0..20).map(ask)).into_iter();
        flood
            .filter_map(|it| it.join().unwrap().find("Done"))
            .count()
    });
    assert!((1..20).contains(&answered), "{answered}");

    for flag in [format!("--job {label}"), format!("--pid {pid}")] {
        printed_once(&mut braid(&format!("why {flag}")), |it| {
            it == "Nothing that braid can see is holding up the job: 2 ranks answered.\n"
        });
    }
}

#[test]
fn a_job_that_is_not_there_is_an_error() {
    let output = braid("why --job nobody-has-this-label").output().unwrap();
    assert!(
        !output.status.success() && String::from_utf8_lossy(&output.stderr).contains("no such job")
    );
}

#[test]
fn the_record_says_what_a_job_waited_for_and_names_stay_text() {
    let mut snapshot: Value = serde_json::from_str(SAMPLE).unwrap();
    snapshot["closed"] = json!(true);
    snapshot["waits"] = json!([{"awaited": "data", "milliseconds": 6800, "device": "mlx5_0", "peer": "<b>\u{1b}[2J", "peer_rank": 5}]);
    let root = directory(&[&snapshot.to_string()]);
    for words in ["why --job 4711", "top"] {
        let text = printed(&mut reader(words, &root));
        assert!(
            text.contains("waited 6.8 s for rank 5 on <b>?[2J"),
            "{text}"
        );
    }
    let answer: Value =
        serde_json::from_str(&printed(&mut reader("why --job 4711 --json", &root))).unwrap();
    let first = &answer["findings"][0];
    assert_eq!(
        json!([
            answer["format"],
            first["cause"],
            first["rank"],
            first["sure"]
        ]),
        json!([1, "late_rank", 5, false])
    );
}

#[test]
fn two_launches_with_one_label_are_two_jobs() {
    let (_first, label, pid, _) = start("twins");
    let _second =
        Job::start(braid(LONG_BENCH).envs([("NCCL_BRAID_JOB", &*label), ("SLURM_STEP_ID", "2")]));
    let answers = |flag: String, count| {
        printed_once(&mut braid(&format!("why {flag}")), |it| {
            it.matches("2 ranks answered").count() == count
        })
    };
    answers(format!("--job {label}"), 2);
    answers(format!("--pid {pid}"), 1);
}

#[test]
fn the_record_blames_a_rank_that_died_as_the_others_began_to_wait() {
    let mut dead: Value = serde_json::from_str(SAMPLE).unwrap();
    let mut waiter = dead.clone();
    dead["origin"]["rank"] = json!(77);
    dead["written_ms"] = json!(waiter["written_ms"].as_u64().unwrap() - 300_000);
    waiter["waits"] = json!([{"awaited": "data", "milliseconds": 300_000, "device": "mlx5_0", "peer": "node9", "peer_rank": 5}]);
    let root = directory(&[&dead.to_string(), &waiter.to_string()]);
    let file = fs::File::open(root.path().join("braid-live-0-0badf00d/counters.json")).unwrap();
    file.set_modified(SystemTime::now() - Duration::from_secs(300))
        .unwrap();
    let text = printed(&mut reader("why --job 4711", &root));
    assert!(
        text.lines().nth(1).unwrap().starts_with("rank 77 "),
        "{text}"
    );
}
