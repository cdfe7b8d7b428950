//! Two ranks on fresh ground. Each rank is this binary again, running the same case.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, FromRawFd};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use braid_faults::{Calls, Cause, ENDLESS, End, Lane, Network, Rank, Status, Work};
use braid_host::{Plugin, log};
use braid_soft_fabric::{Config, Fabric, Fault};

/// Set in the ranks.
const MARKER: &str = "BRAID_FAULTS_RANK";

/// How long any one step may take. Only a failing case waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

pub const PATHS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy {
    /// `adaptive`, with lanes on demand. The others have four from the start.
    Defaults,
    Adaptive,
    Cast,
    /// Splits, so that a message depends on every lane.
    Even,
}

#[must_use]
pub struct Plan {
    pub fabric: Option<Config>,
    pub work: Work,
    settings: Vec<(&'static str, String)>,
    descriptors: Option<[u64; 2]>,
}

impl Plan {
    /// Lane *i* is on path *i*, and so are its replacements.
    pub fn verbs(policy: Policy) -> Self {
        let (name, split) = match policy {
            Policy::Defaults | Policy::Adaptive => ("adaptive", 0),
            Policy::Cast => ("cast", 0),
            Policy::Even => ("even", 1),
        };
        let plan = Self {
            fabric: Some("40,40,40,40".parse().unwrap()),
            work: Work {
                connections: 1,
                size: 256 << 10,
                varied: true,
                check: true,
                members: 1,
            },
            settings: Vec::from_iter(
                (policy == Policy::Adaptive).then(|| ("NCCL_BRAID_LANES", "4".into())),
            ),
            descriptors: None,
        };
        plan.set("NCCL_BRAID_TRANSPORT", "verbs")
            .set("NCCL_BRAID_POLICY", name)
            .set("NCCL_IB_SPLIT_DATA_ON_QPS", split)
    }

    pub fn tcp(policy: Policy) -> Self {
        let plan = Self {
            fabric: None,
            ..Self::verbs(policy)
        };
        plan.set("NCCL_BRAID_TRANSPORT", "tcp")
    }

    pub fn set(mut self, name: &'static str, value: impl ToString) -> Self {
        self.settings.push((name, value.to_string()));
        self
    }

    /// Each end's `ulimit -n`.
    pub fn descriptors(mut self, limits: [u64; 2]) -> Self {
        self.descriptors = Some(limits);
        self
    }

    pub fn fabric(mut self, change: impl FnOnce(&mut Config)) -> Self {
        change(self.fabric.as_mut().unwrap());
        self
    }

    /// Connects over loopback.
    pub fn start(self) -> Scene {
        self.spawn().connected()
    }

    /// Connects between namespaces; `None` if the case has to be skipped.
    pub fn start_apart(self) -> Option<Scene> {
        self.start_across(&[40.0; PATHS])
    }

    /// The same, with paths of these MB/s.
    pub fn start_across(self, rates: &[f64]) -> Option<Scene> {
        self.spawn_across(rates).map(Scene::connected)
    }

    /// Does not connect yet.
    pub fn spawn_across(self, rates: &[f64]) -> Option<Scene> {
        serve_if_rank();
        if let Some(reason) = Network::obstacle() {
            braid_skip::lacking(reason);
            return None;
        }
        let network = Network::new(rates).unwrap();
        Some(self.spawn_on(Some(network)))
    }

    /// Does not connect yet.
    pub fn spawn(self) -> Scene {
        serve_if_rank();
        self.spawn_on(None)
    }

    fn spawn_on(self, network: Option<Network>) -> Scene {
        let fabric = self.fabric.map(|config| Fabric::create(&config).unwrap());
        let logs = [nameless_file(), nameless_file()];
        let [sender, receiver] = [End::Sender, End::Receiver].map(|end| {
            let mut command = Command::new("prlimit");
            command.args(
                (self.descriptors).map(|limits| format!("--nofile={}", limits[end as usize])),
            );
            command.arg("--").arg(std::env::current_exe().unwrap());
            command.args(["--exact", &case_name(), "--nocapture", "--include-ignored"]);
            braid_faults::forget_host_settings(&mut command);
            command.env(MARKER, "1").env("NCCL_SOCKET_IFNAME", "lo");
            command.envs(self.settings.iter().cloned());
            if let Some(fabric) = &fabric {
                command.envs(fabric.env(built("soft-fabric/libibverbs.so.1").parent().unwrap()));
            }
            if let Some(network) = &network {
                network.enter(end, &mut command).unwrap();
            }
            let log = || logs[end as usize].try_clone().unwrap();
            command.stdout(log()).stderr(log());
            Rank::spawn(command).unwrap()
        });
        Scene {
            sender,
            receiver,
            work: self.work,
            fabric,
            network,
            logs,
        }
    }
}

fn case_name() -> String {
    thread::current().name().unwrap().into()
}

pub fn built(path: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../../build")
        .join(path);
    assert!(path.exists(), "{} is missing: run make", path.display());
    path
}

fn serve_if_rank() {
    if std::env::var_os(MARKER).is_some() {
        log::echo(log::INFO);
        let library = built("lib/libnccl-net-braid.so");
        // SAFETY: the library is braid, and is loaded first.
        let (plugin, calls) = unsafe { (Plugin::load(&library).unwrap(), Calls::find(&library)) };
        panic!("{:?}", braid_faults::serve(plugin, calls));
    }
}

fn nameless_file() -> File {
    // SAFETY: the name is a C string, and the descriptor is new.
    unsafe {
        let fd = libc::memfd_create(c"log".as_ptr(), libc::MFD_CLOEXEC);
        assert!(fd >= 0, "memfd_create: {}", std::io::Error::last_os_error());
        File::from_raw_fd(fd)
    }
}

#[track_caller]
pub fn until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "waited in vain for {what}");
        pause(5);
    }
}

pub fn pause(milliseconds: u64) {
    thread::sleep(Duration::from_millis(milliseconds));
}

pub struct Scene {
    pub sender: Rank,
    pub receiver: Rank,
    work: Work,
    fabric: Option<Fabric>,
    network: Option<Network>,
    logs: [File; 2],
}

impl Scene {
    pub fn connect(&self) {
        self.connect_more(self.work.connections);
    }

    pub fn connect_more(&self, connections: usize) {
        let work = Work {
            connections,
            ..self.work
        };
        braid_faults::connect(&self.sender, &self.receiver, work).unwrap();
    }

    pub fn connected(self) -> Self {
        self.connect();
        self.status(End::Sender);
        self.status(End::Receiver);
        self
    }

    pub fn fabric(&self) -> &Fabric {
        self.fabric.as_ref().unwrap()
    }

    pub fn network(&self) -> &Network {
        self.network.as_ref().unwrap()
    }

    pub fn rank(&self, end: End) -> &Rank {
        [&self.sender, &self.receiver][end as usize]
    }

    pub fn set_all_paths(&self, fault: Fault) {
        (0..PATHS).for_each(|path| self.fabric().set_fault(path, fault));
    }

    /// Panics if the rank has failed.
    #[track_caller]
    pub fn status(&self, end: End) -> Status {
        let status = self.rank(end).status().unwrap();
        assert!(status.failure.is_none(), "{end:?}: {status:?}");
        status
    }

    /// Waits on the sender's lanes, for as long as both ranks are well.
    #[track_caller]
    pub fn until_lanes(&self, what: &str, mut condition: impl FnMut(&[Lane]) -> bool) {
        let start = Instant::now();
        loop {
            self.status(End::Receiver);
            let lanes = self.lanes();
            if condition(&lanes) {
                return;
            }
            assert!(
                start.elapsed() < PATIENCE,
                "waited in vain for {what}: {lanes:?}"
            );
            pause(5);
        }
    }

    pub fn lanes(&self) -> Vec<Lane> {
        self.status(End::Sender).lanes
    }

    pub fn allow(&self, messages: u64) {
        self.receiver.allow(messages).unwrap();
        self.sender.allow(messages).unwrap();
    }

    #[track_caller]
    pub fn until_finished(&self, messages: u64) {
        until("messages to finish", || {
            let ends = [End::Sender, End::Receiver].map(|end| self.status(end));
            ends.iter().all(|end| end.finished >= messages)
        });
    }

    /// Streams from now on, and waits for several windows that are posted later than this call.
    #[track_caller]
    pub fn flow(&self) {
        let posted = self.status(End::Sender).posted;
        self.allow(ENDLESS);
        self.until_finished(posted + 64);
    }

    /// Ends the stream with nothing in flight, and returns the number of messages.
    #[track_caller]
    pub fn drain(&self) -> u64 {
        self.allow(0);
        let posted = [End::Sender, End::Receiver].map(|end| self.status(end).posted);
        let messages = posted[0].max(posted[1]);
        self.allow(messages);
        self.until_finished(messages);
        messages
    }

    /// Lets the lanes be measured, so that a message leaves at once and needs no acknowledgement to
    /// go on. Returns the number of messages so far.
    #[track_caller]
    pub fn warm_up(&self) -> u64 {
        self.flow();
        self.drain()
    }

    /// Shows that the connection still works, and closes it.
    #[track_caller]
    pub fn finish(self) {
        self.flow();
        self.drain();
        for end in [End::Sender, End::Receiver] {
            self.rank(end).close_when_done().unwrap();
            self.status(end);
        }
    }

    /// Waits for result 6, and returns the one warning that contains `words`.
    #[track_caller]
    pub fn remote_error(&self, end: End, words: &str) -> String {
        let failure = || self.rank(end).status().unwrap().failure;
        until("an error", || failure().is_some());
        let failure = failure().unwrap();
        assert_eq!(failure.cause, Cause::RemoteError, "{failure:?}");
        let mut lines = self.warnings(end, words);
        assert_eq!(lines.len(), 1, "{end:?} warns once of '{words}'");
        lines.remove(0)
    }

    pub fn log(&self, end: End) -> String {
        let fd = self.logs[end as usize].as_raw_fd();
        fs::read_to_string(format!("/proc/self/fd/{fd}")).unwrap()
    }

    pub fn warnings(&self, end: End, words: &str) -> Vec<String> {
        let log = self.log(end);
        let wanted = |line: &&str| line.starts_with("WARN") && line.contains(words);
        log.lines().filter(wanted).map(Into::into).collect()
    }
}

impl Drop for Scene {
    fn drop(&mut self) {
        // The runner shows these only if the case fails.
        for end in [End::Sender, End::Receiver] {
            println!("{end:?}'s log:{}", self.log(end));
        }
        if let Some(fabric) = self.fabric.as_ref().filter(|_| !thread::panicking()) {
            assert_eq!(fabric.counters().violations, 0, "the verbs were misused");
        }
    }
}
