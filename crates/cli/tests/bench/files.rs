//! What a run saves is never lost or half-written, and harms nothing else.

use std::fs::{self, File, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SigHandler, Signal, signal};
use tempfile::{TempDir, tempdir};

use crate::{BRAID, assert_fails_saying, assert_says, bench, isolated, stdout_of_success};

fn bench_in(directory: &TempDir, flags: &str) -> Command {
    let mut command = bench(&format!("--iterations 5 --max-size 64 {flags}"));
    command
        .current_dir(directory)
        .env("TMPDIR", directory.path());
    command
}

fn names(directory: &TempDir) -> Vec<String> {
    let entries = fs::read_dir(directory).unwrap();
    let name = |entry: fs::DirEntry| entry.file_name().into_string().unwrap();
    let mut names: Vec<_> = entries.flatten().map(name).collect();
    names.sort();
    names
}

fn read(directory: &TempDir, name: &str) -> String {
    fs::read_to_string(directory.path().join(name)).unwrap()
}

fn report(directory: &TempDir, flags: &str) -> String {
    stdout_of_success(isolated(BRAID, &format!("report {flags}")).current_dir(directory))
}

#[test]
fn saved_results_give_the_same_table_csv_and_page_again() {
    let directory = tempdir().unwrap();
    let flags = "--ranks 4 --policy even,cast --json r.json --csv r.csv --html r.html";
    let table = stdout_of_success(&mut bench_in(&directory, flags));
    assert_eq!(names(&directory), ["r.csv", "r.html", "r.json"]);
    assert_eq!(report(&directory, "r.json"), table);
    assert_eq!(
        report(&directory, "r.json --html -"),
        read(&directory, "r.html")
    );
    assert_eq!(
        report(&directory, "r.json --csv"),
        read(&directory, "r.csv")
    );
}

#[test]
fn a_file_that_cannot_be_written_is_refused_before_the_run() {
    let directory = tempdir().unwrap();
    for (flags, words) in [
        (
            "--json missing/r.json",
            "write missing/r.json: No such file",
        ),
        ("--html .", "cannot write .: is a directory"),
        ("--csv new/", "cannot write new/"),
        ("--json r --csv ./r", "--json and --csv both name ./r"),
    ] {
        let output = bench_in(&directory, flags).output().unwrap();
        assert_fails_saying(&output, words);
        assert_eq!(output.stdout, b"", "{flags}");
    }
    assert_eq!(names(&directory), [""; 0]);
}

#[test]
fn an_old_file_outlives_a_failed_run_and_a_failed_write() {
    let directory = tempdir().unwrap();
    fs::write(directory.path().join("r.html"), "old").unwrap();
    let output = bench_in(&directory, "--html r.html --device 9").output();
    assert_fails_saying(&output.unwrap(), "no device 9");

    let mut command = bench_in(&directory, "--html r.html --csv r.csv");
    // SAFETY: both calls are safe between fork and exec.
    unsafe {
        // As on a disk that fills up.
        command.pre_exec(|| {
            signal(Signal::SIGXFSZ, SigHandler::SigIgn)?;
            Ok(setrlimit(Resource::RLIMIT_FSIZE, 2000, 2000)?)
        });
    }
    assert_fails_saying(&command.output().unwrap(), "r.html: File too large");
    assert_eq!(names(&directory), ["r.csv", "r.html"]);
    assert_eq!(read(&directory, "r.html"), "old");
    assert_eq!(read(&directory, "r.csv").lines().count(), 4);
}

#[test]
fn results_whose_place_has_gone_are_saved_elsewhere() {
    let directory = tempdir().unwrap();
    let place = directory.path().join("place");
    fs::create_dir(&place).unwrap();
    // The run waits for this pipe's reader before it writes the page.
    let pipe = directory.path().join("pipe");
    nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::S_IRWXU).unwrap();
    let mut command = bench_in(&directory, "--csv pipe --html place/r.html");
    let command = command.stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut run = command.spawn().unwrap();
    let mut lines = BufReader::new(run.stdout.as_mut().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().contains("half a round trip")));
    fs::remove_dir(place).unwrap();
    assert_eq!(read(&directory, "pipe").lines().count(), 4);

    let output = run.wait_with_output().unwrap();
    let rescued = &names(&directory)[0];
    assert_fails_saying(&output, &format!("{rescued} instead"));
    assert!(read(&directory, rescued).ends_with("</html>\n"));
}

#[test]
fn printed_results_that_meet_a_full_disk_are_saved_elsewhere() {
    let directory = tempdir().unwrap();
    let full = File::options().write(true).open("/dev/full").unwrap();
    let output = bench_in(&directory, "--json").stdout(full).output();
    let [rescued] = &names(&directory)[..] else {
        panic!("{output:?}");
    };
    assert_fails_saying(&output.unwrap(), &format!("{rescued} instead"));
    assert_says(&report(&directory, rescued), "64 B");
}

#[test]
fn a_reader_that_leaves_does_not_cost_the_results() {
    let directory = tempdir().unwrap();
    let (_, nobody_reads) = std::io::pipe().unwrap();
    let mut command = bench_in(&directory, "--json r.json");
    let output = command.stdout(nobody_reads).output().unwrap();
    assert_eq!((output.status.code(), &*output.stderr), (Some(1), &b""[..]));
    assert_says(&report(&directory, "r.json"), "64 B");
}

#[test]
fn a_full_log_changes_no_outcome() {
    let directory = tempdir().unwrap();
    let folder = directory.path().join("braid-live-1-0badf00d");
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("counters.json"), "damaged").unwrap();
    for (words, complaint, status) in [
        (
            "metrics --all-hosts --dir . --output braid.prom",
            "warning: ",
            0,
        ),
        ("doctor --root localhost", "error: ", 2),
    ] {
        let mut command = isolated(BRAID, words);
        let output = command.current_dir(&directory).output().unwrap();
        assert_says(&String::from_utf8_lossy(&output.stderr), complaint);
        command.stderr(File::options().write(true).open("/dev/full").unwrap());
        assert_eq!(command.status().unwrap().code(), Some(status), "{words}");
    }
}

#[test]
fn links_permissions_and_logs_survive() {
    let directory = tempdir().unwrap();
    let at = |name| directory.path().join(name);
    fs::write(at("private"), "old").unwrap();
    fs::set_permissions(at("private"), Permissions::from_mode(0o600)).unwrap();
    symlink("private", at("link")).unwrap();
    symlink("future", at("dangling")).unwrap();
    fs::write(at("log"), "earlier\n").unwrap();
    let log = File::options().append(true).open(at("log")).unwrap();

    let flags = "--json link --html dangling --csv /dev/stderr";
    stdout_of_success(bench_in(&directory, flags).stderr(log));
    assert_eq!(at("link").read_link().unwrap(), Path::new("private"));
    let mode = at("private").metadata().unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o600);
    assert_says(&read(&directory, "private"), "braid-bench");
    assert_says(&read(&directory, "future"), "</html>");
    assert!(read(&directory, "log").starts_with("earlier\nseries,"));
}
