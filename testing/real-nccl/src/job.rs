//! Directing the ranks of a job.

use std::collections::BTreeMap;
use std::process::Stdio;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use braid_faults::{Cluster, Network};
use braid_process::Child;
use braid_soft_fabric::Fabric;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::de::DeserializeOwned;

use crate::protocol::{Answer, Lateness, Order, Training};
use crate::shapes::Calls;
use crate::site::{Site, Wires};
use crate::{Failure, Log, Operation, Plan, Work};

const REPLY_TIME: Duration = Duration::from_secs(60);
const DEAD: &str = "a rank has died";

/// Its processes are killed when it is dropped.
///
/// Orders are for the newest communicator. An error from a rank holds its [`Failure`].
pub struct Job {
    /// Those that live, by their numbers at the start.
    processes: BTreeMap<usize, Child>,
    ranks_in_each: usize,
    communicators: usize,
    rounds: usize,
    pub(crate) lines_told: BTreeMap<usize, usize>,
    pub(crate) site: Site,
}

impl Plan {
    /// Starts the ranks, and makes a communicator of them all.
    pub fn start(&self) -> Result<Job> {
        let mut job = Job::spawn(self)?;
        job.init()?;
        Ok(job)
    }

    /// The report of `braid doctor` on a rank's machine.
    pub fn doctor(&self, release: &str) -> Result<serde_json::Value> {
        let site = Site::new(self)?;
        let mut doctor = site.command_for(self.build.braid_command()?, "doctor", 0)?;
        doctor
            .args(["--json", "--release", release])
            .env_remove("RANK");
        let output = doctor.stdout(Stdio::piped()).output()?;
        serde_json::from_slice(&output.stdout).with_context(|| site.log(0).0)
    }
}

impl Job {
    /// Operations that are not timed, in which connections are made and buffers grow.
    const WARM_UP: usize = 3;

    fn spawn(plan: &Plan) -> Result<Self> {
        let site = Site::new(plan)?;
        let mut processes = BTreeMap::new();
        for (number, setup) in site.setups()?.iter().enumerate() {
            let process = Child::spawn(site.command(number)?).context("starting a rank")?;
            process.channel().set_timeout(REPLY_TIME)?;
            process.channel().send(setup).context(DEAD)?;
            processes.insert(number, process);
        }
        Ok(Self {
            ranks_in_each: plan.ranks / processes.len(),
            processes,
            communicators: 0,
            rounds: 0,
            lines_told: BTreeMap::new(),
            site,
        })
    }

    /// Adds a communicator of all ranks that live.
    pub fn init(&mut self) -> Result<()> {
        let first = self.processes.values().next().context("no rank lives")?;
        first.channel().send(&[Order::NewId]).context(DEAD)?;
        let id: Vec<Vec<u8>> = self.judge(Self::hear(first, 1))?;
        let ranks = self.processes.len() * self.ranks_in_each;
        self.tell_each(|rank| Order::Init {
            id: id[0].clone(),
            rank,
            ranks,
        });
        self.communicators += 1;
        self.judge::<()>(self.answers()).map(drop)
    }

    /// Adds seven communicators. NCCL connects ranks when they first talk, so each of the eight does
    /// an allreduce and an all-to-all. Returns how long the seven took.
    pub fn open_many(&mut self) -> Result<Duration> {
        let talk = |job: &mut Self| {
            job.run(Operation::Allreduce.of(1 << 10))?;
            job.run(Operation::AllToAll.of(64 << 10)).map(drop)
        };
        talk(self)?;
        let start = Instant::now();
        (1..8).try_for_each(|_| self.init().and_then(|()| talk(self)))?;
        Ok(start.elapsed())
    }

    /// Adds a communicator of the ranks that have the same remainder by `parts`.
    pub fn split(&mut self, parts: usize) -> Result<()> {
        self.communicators += 1;
        self.order(Order::Split { parts })
    }

    pub fn destroy(&mut self) -> Result<()> {
        self.communicators -= 1;
        self.order(Order::Destroy)
    }

    pub fn abort(&mut self) -> Result<()> {
        self.communicators -= 1;
        self.order(Order::Abort)
    }

    /// Calls `ncclCommRegister` for an input and an output of this size, which later work must fit.
    pub fn register(&mut self, bytes: usize) -> Result<()> {
        self.order(Order::Register { bytes })
    }

    /// Runs and checks it, with fresh data.
    pub fn run(&mut self, work: Work) -> Result<Duration> {
        self.begin(work)?;
        self.finish().with_context(|| work.to_string())
    }

    /// Launches it, and does not wait.
    pub fn begin(&mut self, work: Work) -> Result<()> {
        self.rounds += 1;
        let (round, patience) = (self.rounds, self.site.plan.patience);
        self.order(Order::Prepare { work, round })?;
        self.tell_each(|_| Order::Launch { patience });
        Ok(())
    }

    /// Waits for what has begun, and checks it. The time is from the first rank's launch until the
    /// last has its result.
    pub fn finish(&mut self) -> Result<Duration> {
        let times: Vec<[Duration; 2]> = self.judge(self.answers())?;
        self.order(Order::Check)?;
        let times = times.as_flattened().iter();
        let (first, last) = times
            .clone()
            .min()
            .zip(times.max())
            .context("no rank lives")?;
        Ok(*last - *first)
    }

    /// Waits for what has begun and is meant to fail. `None` for a rank on which it did not.
    pub fn failures(&mut self) -> Vec<Option<Failure>> {
        self.answers().into_iter().map(Result::err).collect()
    }

    /// Has the ranks go through so many steps by themselves, and does not wait.
    pub(crate) fn begin_training(&self, work: Work, steps: usize, lateness: Option<Lateness>) {
        let patience = self.site.plan.patience;
        self.tell_each(|_| {
            Order::Train(Training {
                work,
                steps,
                patience,
                lateness,
            })
        });
    }

    pub(crate) fn finish_training(&self) -> Result<()> {
        self.judge::<()>(self.answers()).map(drop)
    }

    pub fn signal(&self, process: usize, signal: Signal) -> Result<()> {
        let pid = self.processes[&process].pid();
        let pid = (self.site.hosts.as_ref()).map_or(Ok(pid), |hosts| hosts.program_of(pid))?;
        Ok(kill(Pid::from_raw(pid as i32), signal)?)
    }

    /// What the `braid` command prints on that process's machine, for a user with no settings.
    pub fn braid(&self, process: usize, words: &str) -> Result<String> {
        let mut braid = (self.site).command_beside(process, &self.site.plan.build.braid_command()?);
        let output = braid.args(words.split(' ')).output()?;
        ensure!(
            output.status.success(),
            "braid {words}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(String::from_utf8(output.stdout)?)
    }

    pub fn warm_up(&mut self, work: Work) -> Result<()> {
        (0..Self::WARM_UP).try_for_each(|_| self.run(work).map(drop))
    }

    /// The bandwidth in MB/s of `count` operations, each waited for, after a warm-up.
    pub fn bandwidth(&mut self, work: Work, count: usize) -> Result<f64> {
        self.warm_up(work)?;
        let times = (0..count).map(|_| self.run(work));
        let seconds = times.sum::<Result<Duration>>()?.as_secs_f64();
        Ok((work.bytes * work.times * count) as f64 / seconds / 1e6)
    }

    /// The first rank's since the last time, if the plan [records](Plan::records) them.
    pub fn take_calls(&mut self) -> Result<Calls> {
        self.tell_each(|_| Order::TakeCalls);
        let calls: Vec<Option<Calls>> = self.judge(self.answers())?;
        calls.into_iter().flatten().next().context("no calls")
    }

    pub fn set_patience(&mut self, patience: Duration) {
        self.site.plan.patience = patience;
    }

    pub fn kill(&mut self, process: usize) {
        self.processes.remove(&process);
    }

    /// Destroys every communicator. It fails if another network than the plan's has carried any
    /// connection, or if the verbs were misused.
    pub fn end(mut self) -> Result<Log> {
        while self.communicators > 0 {
            self.destroy()?;
        }
        let meant = self.site.plan.carrier();
        for process in self.processes() {
            let log = self.log(process);
            let carriers: Vec<_> = log.carriers().collect();
            let is_meant = !carriers.is_empty() && carriers.iter().all(|&name| name == meant);
            ensure!(is_meant, "NCCL was to use {meant}, but used {carriers:?}");
        }
        if let Some(fabric) = self.fabric_if_any() {
            let is_proper = fabric.counters().violations == 0;
            ensure!(is_proper, "the verbs were misused\n{}", self.remarks());
        }
        Ok(self.log(0))
    }

    /// Those that live.
    pub fn processes(&self) -> impl Iterator<Item = usize> {
        self.processes.keys().copied()
    }

    pub fn log(&self, process: usize) -> Log {
        self.site.log(process)
    }

    /// The lanes that its processes have told of.
    pub fn fences(&self) -> usize {
        let count = |process| self.log(process).0.matches(") was fenced").count();
        self.processes().map(count).sum()
    }

    /// # Panics
    /// On any ground but [`crate::Ground::Verbs`].
    pub fn fabric(&self) -> &Fabric {
        self.fabric_if_any().expect("the job is on a soft fabric")
    }

    pub fn fabric_if_any(&self) -> Option<&Fabric> {
        match &self.site.wires {
            Wires::Fabric(fabric) => Some(fabric),
            _ => None,
        }
    }

    /// # Panics
    /// On any ground but [`crate::Ground::Routed`].
    pub fn network(&self) -> &Network {
        match &self.site.wires {
            Wires::Routed(network) => network,
            _ => panic!("the job is not between routed namespaces"),
        }
    }

    /// # Panics
    /// On any ground but [`crate::Ground::TwoNetworks`].
    pub fn cluster(&self) -> &Cluster {
        match &self.site.wires {
            Wires::TwoNetworks(cluster) => cluster,
            _ => panic!("the job is not on two networks"),
        }
    }

    /// Launches it, and waits until the soft fabric has carried a quarter of its size.
    pub fn begin_midway(&mut self, work: Work) -> Result<()> {
        let carried = |job: &Self| -> u64 {
            let paths = job.fabric().counters().paths;
            paths.iter().map(|path| path.bytes).sum()
        };
        let goal = carried(self) + work.bytes as u64 / 4;
        self.begin(work)?;
        let deadline = Instant::now() + self.site.plan.patience;
        while carried(self) < goal {
            ensure!(
                Instant::now() < deadline,
                "nothing moves\n{}",
                self.remarks()
            );
            thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    fn order(&self, order: Order) -> Result<()> {
        self.tell_each(|_| order.clone());
        self.judge::<()>(self.answers()).map(drop)
    }

    fn tell_each(&self, order: impl Fn(usize) -> Order) {
        let mut orders = (0..).map(order);
        for process in self.processes.values() {
            // A process that has died shows when it is to answer.
            let _ = process
                .channel()
                .send(&Vec::from_iter(orders.by_ref().take(self.ranks_in_each)));
        }
    }

    fn answers(&self) -> Vec<Answer> {
        let hear = |process| Self::hear(process, self.ranks_in_each);
        self.processes.values().flat_map(hear).collect()
    }

    fn hear(process: &Child, ranks: usize) -> Vec<Answer> {
        let silence = |error: anyhow::Error| vec![Err(error.into()); ranks];
        let answers = process
            .channel()
            .receive()
            .context("a rank does not answer");
        answers
            .and_then(|answers| answers.context(DEAD))
            .unwrap_or_else(silence)
    }

    /// A rank that is stuck may only be waiting for one with a better story.
    fn judge<T: DeserializeOwned>(&self, answers: Vec<Answer>) -> Result<Vec<T>> {
        let failures = answers.iter().enumerate();
        let failures = failures.filter_map(|(rank, answer)| Some((rank, answer.as_ref().err()?)));
        if let Some((rank, failure)) = failures.min_by_key(|(_, why)| **why == Failure::Stuck) {
            let story = format!("{}\nrank {rank}", self.remarks());
            return Err(anyhow::Error::new(failure.clone()).context(story));
        }
        let values = answers.into_iter().flatten().map(serde_json::from_value);
        Ok(values.collect::<Result<_, _>>()?)
    }

    fn remarks(&self) -> String {
        let remarks = |process| format!("\n--- process {process}\n{}", self.log(process).remarks());
        self.processes().map(remarks).collect()
    }
}
