use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use tempfile::tempdir;

use super::super::folder::{COUNTERS, DRAFT, EVENTS, Folder, OLDER_EVENTS, PREFIX};
use super::super::live::{self, Event, ProcessState, Query, Reading};
use super::super::memfd::Memfd;
use super::super::store::{LOG_BYTES, Store, make_private_directory};
use super::super::{Gauge, sweep};
use super::{Half, ends, ledger};
use crate::settings::Settings;

const MINUTE: Duration = Duration::from_secs(60);

fn write(store: &mut Store, more_events: Vec<Event>) -> std::io::Result<()> {
    let mut ledger = ledger();
    let _half = Half::open(&mut ledger, "node2", 1);
    let counters = serde_json::to_vec(&ledger.update(false))?;
    ledger.events.unlogged.extend(more_events);
    store.write(&counters, &ledger.origin, &mut ledger.events.unlogged)
}

fn folder(root: &Path, id: u32) -> PathBuf {
    root.join(format!("{PREFIX}{id}"))
}

fn written(root: &Path, id: u32) -> (Store, PathBuf) {
    let mut store = Store::new(Some(root.into()), &id.to_string());
    write(&mut store, vec![]).unwrap();
    (store, folder(root, id))
}

fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < MINUTE / 2, "it never came to hold");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Another test's child may have the lock for a moment.
fn await_release(folder: &Path) {
    eventually(|| !Folder::open(folder).unwrap().is_held());
}

fn backdate(folder: &Path, by: Duration) {
    for path in [&folder.join(COUNTERS), folder] {
        let file = File::open(path).unwrap();
        file.set_modified(SystemTime::now() - by).unwrap();
    }
}

fn read(root: &Path) -> Reading {
    let query = Query {
        directories: vec![root.into()],
        ..Query::default()
    };
    live::read(&query).unwrap()
}

fn states(root: &Path) -> Vec<ProcessState> {
    read(root).processes.iter().map(|each| each.state).collect()
}

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().permissions().mode() & 0o777
}

/// What a reader finds of a job with no directory to go by.
fn posted(job: &str) -> Vec<live::Process> {
    let mut all = live::read(&Query::default()).unwrap().processes;
    all.retain(|each| each.snapshot.origin.job == job);
    all
}

#[test]
fn a_memfd_is_always_found_whole_and_once_until_it_is_withdrawn() {
    let (id, mut ledger) = (format!("{}-b", std::process::id()), ledger());
    ledger.origin.job.clone_from(&id);
    let _half = Half::open(&mut ledger, "node2", 128);
    let counters = serde_json::to_vec(&ledger.update(false)).unwrap();
    let mut memfd = Memfd::new(&id);
    memfd.post(&counters).unwrap();
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| (0..20).for_each(|_| assert_eq!(posted(&id).len(), 1)));
        while !reader.is_finished() {
            memfd.post(&counters).unwrap();
        }
    });
    memfd.withdraw();
    eventually(|| posted(&id).is_empty());
}

#[test]
fn shared_files_are_for_all_to_read_and_stay_for_a_week() {
    let top = tempdir().unwrap();
    let root = top.path().join("log/braid");
    let (store, folder) = written(&root, 1);
    let paths = [&root, &folder, &folder.join(COUNTERS), &folder.join(EVENTS)];
    assert_eq!(paths.map(|path| mode(path)), [0o755, 0o755, 0o644, 0o644]);
    assert_eq!(states(&root), [ProcessState::Running]);
    backdate(&folder, 2 * sweep::RETENTION);
    sweep::sweep(&root, false);
    backdate(&folder, MINUTE);
    assert_eq!(states(&root), [ProcessState::Stalled]);
    drop(store);
    await_release(&folder);
    assert_eq!(states(&root), [ProcessState::Crashed]);

    for (age, stays) in [
        (sweep::RETENTION - MINUTE, true),
        (sweep::RETENTION + MINUTE, false),
    ] {
        backdate(&folder, age);
        sweep::sweep(&root, false);
        assert_eq!((folder.exists(), states(&root)), (stays, vec![]));
    }
}

#[test]
fn a_shared_directory_keeps_only_the_newest_of_many() {
    let root = tempdir().unwrap();
    for id in 0..sweep::KEPT as u32 + 5 {
        let folder = folder(root.path(), id);
        fs::create_dir(&folder).unwrap();
        fs::write(folder.join(COUNTERS), "").unwrap();
        backdate(&folder, MINUTE * (2 + id));
    }
    sweep::sweep(root.path(), false);
    assert_eq!(root.path().read_dir().unwrap().count(), sweep::KEPT);
    assert!(folder(root.path(), 0).exists());
}

#[test]
fn the_event_log_is_bounded_and_keeps_whole_lines() {
    let root = tempdir().unwrap();
    let (mut store, folder) = written(root.path(), 1);
    let event = |number: u32| Event {
        text: format!("{number:0500}"),
        ..Event::default()
    };
    write(&mut store, (0..2000).map(event).collect()).unwrap();
    let logs = [OLDER_EVENTS, EVENTS].map(|name| fs::read_to_string(folder.join(name)).unwrap());
    assert!(logs.iter().all(|log| log.len() as u64 <= LOG_BYTES));
    let number = |line| {
        serde_json::from_str::<Event>(line)
            .unwrap()
            .text
            .parse()
            .unwrap()
    };
    let numbers: Vec<u32> = logs
        .iter()
        .flat_map(|log| log.lines())
        .map(number)
        .collect();
    assert!(numbers.len() > 400 && numbers.iter().copied().eq(numbers[0]..2000));
}

#[test]
fn no_link_is_followed_to_write_read_or_remove() {
    let (root, elsewhere) = (tempdir().unwrap(), tempdir().unwrap());
    let precious = elsewhere.path().join(COUNTERS);
    fs::write(&precious, "precious").unwrap();
    symlink(elsewhere.path(), folder(root.path(), 1)).unwrap();
    assert!(write(&mut Store::new(Some(root.path().into()), "1"), vec![]).is_err());

    let (mut store, folder) = written(root.path(), 2);
    for name in [DRAFT, EVENTS, COUNTERS] {
        let _ = fs::remove_file(folder.join(name));
        symlink(&precious, folder.join(name)).unwrap();
    }
    assert!(write(&mut store, vec![]).is_err());
    let reading = read(root.path());
    assert_eq!((reading.processes.len(), reading.problems.len()), (0, 2));
    Folder::open(&folder).unwrap().remove();
    assert_eq!(elsewhere.path().read_dir().unwrap().count(), 1);
    assert_eq!(fs::read_to_string(precious).unwrap(), "precious");
}

#[test]
fn a_folder_that_someone_removes_is_made_again() {
    let root = tempdir().unwrap();
    let (mut store, folder) = written(root.path(), 1);
    fs::remove_dir_all(folder).unwrap();
    assert!(write(&mut store, vec![]).is_err());
    write(&mut store, vec![]).unwrap();
    assert_eq!(states(root.path()), [ProcessState::Running]);
}

#[test]
fn a_bad_file_is_named_and_hides_no_other() {
    let root = tempdir().unwrap();
    let (_sound, _) = written(root.path(), 1);
    let (_other, folder) = written(root.path(), 2);
    let file = folder.join(COUNTERS);
    let whole = fs::read_to_string(&file).unwrap();
    let mut twice = live::parse(whole.as_bytes()).unwrap();
    twice.links.push(twice.links[0].clone());
    let assert_passed_over = |words| {
        let Reading {
            processes,
            problems,
        } = read(root.path());
        assert!(
            processes.len() == 1 && problems[0].contains(words),
            "{problems:?}"
        );
    };
    for (text, words) in [
        (whole[..100].to_owned(), "it is damaged"),
        (r#"{"format": 2}"#.into(), "it has format 2"),
        (" ".repeat(5 << 20), "larger than 4 MiB"),
        (serde_json::to_string(&twice).unwrap(), "a link twice"),
    ] {
        fs::write(&file, text).unwrap();
        assert_passed_over(words);
    }
    fs::remove_file(&file).unwrap();
    nix::unistd::mkfifo(&file, nix::sys::stat::Mode::S_IRWXU).unwrap();
    assert_passed_over("not a plain file");
}

#[test]
fn a_forked_child_neither_holds_nor_closes_its_parents_files() {
    let root = tempdir().unwrap();
    let directory = root.path().to_str().unwrap();
    let (settings, _) = Settings::with(&[
        ("NCCL_BRAID_TELEMETRY_DIR", directory),
        ("NCCL_BRAID_JOB", directory),
    ]);
    let gauge = Gauge::new(&settings, (ends("node2"), None), vec!["mlx5_0".into()], 1);
    eventually(|| states(root.path()) == [ProcessState::Running]);
    // SAFETY: the child only runs our exit handler, and waits to be killed.
    let child = unsafe {
        let child = libc::fork();
        if child == 0 {
            super::super::publisher::finish_all();
            libc::raise(libc::SIGSTOP);
            libc::_exit(0);
        }
        assert_eq!(libc::waitpid(child, &mut 0, libc::WUNTRACED), child);
        child
    };
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        assert!(!states(root.path())[0].has_ended());
        assert_eq!(posted(directory).len(), 1);
        drop(gauge);
        let folder = Folder::list(root.path()).unwrap().next().unwrap();
        await_release(&folder);
        eventually(|| posted(directory).is_empty());
        assert_eq!(states(root.path()), [ProcessState::Closed]);
    }));
    // SAFETY: the process is our child.
    unsafe {
        libc::kill(child, libc::SIGKILL);
        libc::waitpid(child, std::ptr::null_mut(), 0);
    }
    outcome.unwrap();
}

#[test]
fn the_record_keeps_only_so_many_folders_and_bytes() {
    let kept = |count: u32, bytes| {
        let root = tempdir().unwrap();
        for id in 0..count {
            let folder = folder(root.path(), id);
            fs::create_dir(&folder).unwrap();
            File::create(folder.join(COUNTERS))
                .unwrap()
                .set_len(bytes)
                .unwrap();
            backdate(&folder, MINUTE * (2 + id));
        }
        sweep::sweep(root.path(), true);
        assert!(folder(root.path(), 0).exists());
        root.path().read_dir().unwrap().count()
    };
    assert_eq!(
        [kept(300, 1), kept(20, sweep::RECORD_BYTES / 8)],
        [sweep::KEPT_IN_RECORD, 8]
    );
}

#[test]
fn a_link_or_a_directory_that_others_can_enter_is_no_place_for_the_record() {
    let top = tempdir().unwrap();
    let [own, open, link] = ["own", "open", "link"].map(|name| top.path().join(name));
    fs::create_dir(&open).unwrap();
    fs::set_permissions(&open, fs::Permissions::from_mode(0o755)).unwrap();
    symlink(&own, &link).unwrap();
    assert_eq!(
        [&own, &own, &open, &link].map(|it| make_private_directory(it).is_ok()),
        [true, true, false, false]
    );
    assert_eq!(mode(&own), 0o700);
}
