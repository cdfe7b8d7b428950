//! The counters of running jobs, for other processes to read.
//!
//! It serves `braid top` and `braid metrics`, and may change in any release. The files' format may not.

#![doc(hidden)]

pub(super) mod snapshot;

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::fcntl::OFlag;
use serde::{Deserialize, Serialize};
pub use snapshot::{
    Awaited, Connection, Counters, Direction, Ends, Event, Lane, LaneState, LinkLane, LinkTotals,
    Origin, Recent, Snapshot, Wait,
};
use snapshot::{FORMAT, MAX_LINK_LANES, MAX_LISTED_LANES, MAX_WAITS};

use super::folder::{self, COUNTERS, Folder, STALE, id_in};
use super::memfd;
use super::store::{is_private, record_directory};
use crate::error::{Doing, Result};
use crate::machine::{boot_id, host_name};
use crate::settings::Settings;
use crate::text::printable;

const LARGEST_FILE: u64 = 4 << 20;
const MAX_PROCESSES: usize = 1024;

/// What to read. The default is this machine's processes, and those that ended in the last ten minutes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Query {
    /// If there are none: the running processes that this user may look into, and `NCCL_BRAID_TELEMETRY_DIR` if that is set.
    pub directories: Vec<PathBuf>,
    pub ended_within: Duration,
    /// Also the processes of other machines that share a directory.
    pub all_hosts: bool,
    /// If there are no `directories`: also the record that this user's processes keep by default.
    pub with_record: bool,
}

impl Default for Query {
    fn default() -> Self {
        Self {
            directories: Vec::new(),
            ended_within: Duration::from_secs(600),
            all_hosts: false,
            with_record: false,
        }
    }
}

#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Reading {
    /// Living ones first, then by job and rank; 1,024 at most.
    pub processes: Vec<Process>,
    /// A line for each file that was passed over.
    pub problems: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Process {
    /// Unique, which a pid is not among containers.
    pub id: String,
    pub state: ProcessState,
    pub snapshot: Snapshot,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ProcessState {
    Running,
    /// It exists but does not write: it is stopped, or its file system is.
    Stalled,
    /// It has closed every connection, or has exited.
    Closed,
    /// It has gone without a last word.
    Crashed,
}

impl ProcessState {
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Closed | Self::Crashed)
    }
}

/// Fails only if a directory that the query names cannot be listed. Text from the files has no
/// control characters.
pub fn read(query: &Query) -> Result<Reading> {
    let mut reader = Reader {
        query,
        reading: Reading::default(),
        seen: HashSet::new(),
        boot: boot_id(),
        host: host_name(),
        has_locks: false,
    };
    if query.directories.is_empty() {
        for (id, file) in memfd::all() {
            reader.take(&id, &format!("process {id}"), || Ok((file, true)));
        }
        let named = Settings::from_environment().0.telemetry_directory;
        let record = Some(record_directory()).filter(|root| query.with_record && is_private(root));
        for root in named.filter(|root| root.exists()).into_iter().chain(record) {
            reader.take_directory(&root)?;
        }
    }
    for root in &query.directories {
        reader.take_directory(root)?;
    }
    let mut reading = reader.reading;
    if reading.processes.len() == MAX_PROCESSES {
        let line = format!("only the newest {MAX_PROCESSES} processes are read");
        reading.problems.push(line);
    }
    reading.processes.sort_by_cached_key(|process| {
        let Origin { job, rank, .. } = &process.snapshot.origin;
        (
            process.state.has_ended(),
            job.clone(),
            *rank,
            process.id.clone(),
        )
    });
    Ok(reading)
}

struct Reader<'a> {
    query: &'a Query,
    reading: Reading,
    seen: HashSet<String>,
    boot: String,
    host: String,
    /// Whether the directory that is being read is known to be on a local disk.
    has_locks: bool,
}

impl Reader<'_> {
    fn take_directory(&mut self, root: &Path) -> Result<()> {
        self.has_locks = root == record_directory();
        let paths = Folder::list(root).doing(format_args!("read the directory {root:?}"))?;
        let mut paths: Vec<_> = paths
            .filter_map(|path| Some((folder::age(&path.symlink_metadata().ok()?), path)))
            .collect();
        paths.sort();
        for (_, path) in paths {
            let id = path.file_name().and_then(|name| id_in(name.to_str()?));
            self.take(id.unwrap_or_default(), &format!("{path:?}"), || {
                let folder = Folder::open(&path)?;
                let is_held = folder.is_held();
                Ok((folder.file(COUNTERS, OFlag::O_RDONLY)?.0, is_held))
            });
        }
        Ok(())
    }

    /// `open` gives the counters, and whether their process is known to exist.
    fn take(&mut self, id: &str, place: &str, open: impl FnOnce() -> io::Result<(File, bool)>) {
        if self.reading.processes.len() == MAX_PROCESSES || !self.seen.insert(id.into()) {
            return;
        }
        match open().and_then(|(file, exists)| self.load(id, file, exists)) {
            Ok(process) => self.reading.processes.extend(process),
            // It has only begun, or has just been swept away.
            Err(cause) if cause.kind() == ErrorKind::NotFound => {}
            Err(cause) => {
                let line = printable(&format!("{place} is passed over: {cause}"));
                self.reading.problems.push(line);
            }
        }
    }

    /// `None` if the query does not ask for it.
    fn load(&self, id: &str, file: File, exists: bool) -> io::Result<Option<Process>> {
        let (age, ended_within) = (folder::age(&file.metadata()?), self.query.ended_within);
        if !exists && age > ended_within.max(STALE) {
            return Ok(None);
        }
        let mut bytes = Vec::new();
        file.take(LARGEST_FILE + 1).read_to_end(&mut bytes)?;
        let snapshot = parse(&bytes).map_err(io::Error::other)?;
        let state = match (exists, age > STALE) {
            _ if snapshot.closed => ProcessState::Closed,
            (false, _) if snapshot.origin.boot == self.boot && self.has_locks => {
                ProcessState::Crashed
            }
            // A lock does not show on another machine, or on every file system.
            (_, false) => ProcessState::Running,
            (true, true) => ProcessState::Stalled,
            (false, true) => ProcessState::Crashed,
        };
        let Origin { boot, host, .. } = &snapshot.origin;
        let is_near = self.query.all_hosts || *boot == self.boot || *host == self.host;
        let is_recent = !state.has_ended() || age <= ended_within;
        let id = id.into();
        Ok((is_near && is_recent).then_some(Process {
            id,
            state,
            snapshot,
        }))
    }
}

pub(super) fn parse(bytes: &[u8]) -> std::result::Result<Snapshot, String> {
    #[derive(Deserialize)]
    struct Header {
        format: u32,
    }
    if bytes.len() as u64 > LARGEST_FILE {
        return Err(format!("it is larger than {} MiB", LARGEST_FILE >> 20));
    }
    let damaged = |why| format!("it is damaged, or not braid's: {why}");
    let Header { format } = serde_json::from_slice(bytes).map_err(damaged)?;
    if format != FORMAT {
        return Err(format!(
            "it has format {format}, and this release reads {FORMAT}; use the job's release of braid"
        ));
    }
    let snapshot: Snapshot = serde_json::from_slice(bytes).map_err(damaged)?;
    // Readers rely on these for the number of series, and for each being unique.
    let mut ends = HashSet::new();
    let listed = snapshot
        .connections
        .iter()
        .map(|each| each.lanes.len().max(1));
    let summed = snapshot.links.iter().map(|each| each.lanes.len().max(1));
    let is_sound = snapshot.waits.len() <= MAX_WAITS
        && listed.sum::<usize>() <= MAX_LISTED_LANES
        && summed.sum::<usize>() <= MAX_LINK_LANES
        && snapshot.links.iter().all(|link| ends.insert(&link.ends));
    match is_sound {
        true => Ok(snapshot),
        false => Err("it has too many lanes, or a link twice".into()),
    }
}
