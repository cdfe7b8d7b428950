//! Seeded faults in a training job, and whether `braid why` names them.

use std::fmt;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use braid_faults::{Cable, now};
use braid_soft_fabric::{Config, Rate};
use nix::sys::signal::Signal;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::Deserialize;
use serde_json::Value;

use crate::hosts::Hosts;
use crate::protocol::Lateness;
use crate::{Death, Ground, Job, Operation, Plan, Work};

/// From a fault until the answer that counts must be in, and until its question is asked.
const DEADLINE: Duration = Duration::from_secs(5);
const ASKED_AFTER: Duration = Duration::from_millis(2900);

const FOR_EVER: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    Ring,
    Tree,
    AllToAll,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mishap {
    /// By so much in every step.
    Late {
        time: Duration,
        is_on_gpu: bool,
    },
    Frozen,
    Killed,
    /// A port carries so many MB/s.
    SlowLink(f64),
    DeadLink,
    DeadNic(Death),
}

/// A job on machines of one to three ranks.
#[derive(Clone, Debug)]
pub struct Scene {
    pub hosts: Vec<usize>,
    /// On each machine. With none, it has one interface for TCP.
    pub rdma_devices: usize,
    pub pattern: Pattern,
    pub bytes: usize,
}

#[derive(Clone, Debug)]
pub struct Case {
    pub scene: Scene,
    pub mishap: Mishap,
    /// The rank that it strikes, or whose machine it does.
    pub victim: usize,
    /// The rank on whose machine the questions are asked.
    pub asker: usize,
    /// A first question comes so soon after the fault, when it may be too early to tell.
    pub haste: Duration,
}

#[derive(Debug, Deserialize)]
pub struct Finding {
    pub cause: String,
    pub rank: Option<usize>,
    pub host: String,
    pub device: Option<String>,
    pub peer: Option<Value>,
    pub summary: String,
    pub sure: bool,
}

pub struct Outcome {
    /// The first finding of the answer that counts.
    pub finding: Option<Finding>,
    pub is_right: bool,
    /// A first finding of either answer that was sure, and wrong.
    pub blunder: Option<String>,
    /// From the fault to the end of the answer that counts.
    pub took: Duration,
}

/// A machine, and the device at its end of a link.
pub type Nic = (String, String);

impl Scene {
    pub fn draw(random: &mut ChaCha8Rng) -> Self {
        const SHAPES: [&[usize]; 7] = [
            &[2, 1, 1],
            &[1, 2, 2],
            &[2, 2, 2],
            &[1, 2, 1, 1],
            &[3, 1, 2],
            &[2, 1, 2, 1, 1],
            &[2; 4],
        ];
        let shape = SHAPES[random.random_range(..SHAPES.len())]
            .iter()
            .enumerate();
        Self {
            hosts: shape.flat_map(|(host, &ranks)| vec![host; ranks]).collect(),
            rdma_devices: [0, 0, 1, 2][random.random_range(..4usize)],
            pattern: [Pattern::Ring, Pattern::Tree, Pattern::AllToAll]
                [random.random_range(..3usize)],
            bytes: 128 << 10 << random.random_range(0..4),
        }
    }

    pub fn plan(&self, base: &Plan) -> Plan {
        let mut plan = base.clone().ranks(self.hosts.len());
        plan.hosts.clone_from(&self.hosts);
        plan.ground = match self.rdma_devices * plan.host_count() {
            0 => Ground::Loopback,
            devices => Ground::Verbs(Config {
                devices,
                ..Config::default()
            }),
        };
        plan.set(
            "NCCL_ALGO",
            if self.pattern == Pattern::Tree {
                "Tree"
            } else {
                "Ring"
            },
        )
    }

    pub fn work(&self) -> Work {
        match self.pattern {
            Pattern::AllToAll => Operation::AllToAll.of(self.bytes / 4),
            _ => Operation::Allreduce.of(self.bytes),
        }
    }
}

impl Case {
    /// Seeds take the six causes in turn.
    pub fn draw(seed: u64) -> Self {
        let random = &mut ChaCha8Rng::seed_from_u64(seed);
        let scene = Scene::draw(random);
        let mishap = match seed % 6 {
            0 => Mishap::Late {
                time: match random.random() {
                    true => FOR_EVER,
                    false => Duration::from_millis(random.random_range(50..200)),
                },
                is_on_gpu: random.random(),
            },
            1 => Mishap::Frozen,
            2 => Mishap::Killed,
            3 => Mishap::SlowLink(random.random_range(0.5..2.0)),
            4 => Mishap::DeadLink,
            _ => Mishap::DeadNic([Death::PortDown, Death::Silent][random.random_range(..2usize)]),
        };
        let [victim, asker] = [(); 2].map(|()| random.random_range(..scene.hosts.len()));
        let haste = Duration::from_millis(random.random_range(0..1200));
        Self {
            scene,
            mishap,
            victim,
            asker,
            haste,
        }
    }

    pub fn cause(&self) -> &'static str {
        match self.mishap {
            Mishap::Late { .. } => "late_rank",
            Mishap::Frozen => "frozen_rank",
            Mishap::Killed => "dead_rank",
            Mishap::SlowLink(_) => "slow_link",
            Mishap::DeadLink => "dead_link",
            Mishap::DeadNic(_) => "dead_nic",
        }
    }

    /// Starts the job and strikes it. Returns the link that a fault of the network hits, and when it did.
    pub fn stage(&self, base: &Plan) -> Result<(Job, [Nic; 2], Duration)> {
        let mut job = self.scene.plan(base).start()?;
        job.warm_up(self.scene.work())?;
        let link = self.used_link(&job)?;
        let from = now() + Duration::from_millis(300);
        let lateness = match self.mishap {
            Mishap::Late { time, is_on_gpu } => Some(Lateness {
                rank: self.victim,
                from,
                time,
                is_on_gpu,
            }),
            _ => None,
        };
        job.begin_training(self.scene.work(), usize::MAX, lateness);
        thread::sleep(from.saturating_sub(now()));
        self.strike(&job, &link)?;
        Ok((job, link, now()))
    }

    pub fn play(&self, base: &Plan) -> Result<Outcome> {
        let (job, link, struck) = self.stage(base)?;
        let ask_after = |time: Duration| {
            thread::sleep((struck + time).saturating_sub(now()));
            Ok::<_, anyhow::Error>((job.why(self.asker)?.into_iter().next(), now() - struck))
        };
        let (early, last) = thread::scope(|scope| {
            let early = scope.spawn(|| ask_after(self.haste));
            let last = ask_after(ASKED_AFTER);
            (early.join().expect("it does not panic"), last)
        });
        let ((early, _), (finding, took)) = (early?, last?);
        let blunder = early
            .iter()
            .chain(&finding)
            .find(|it| it.sure && !self.is_named(it, &link));
        Ok(Outcome {
            blunder: blunder.map(|it| it.summary.clone()),
            is_right: took <= DEADLINE
                && finding.as_ref().is_some_and(|it| self.is_named(it, &link)),
            finding,
            took,
        })
    }

    /// One on which the victim's machine has sent to another, its own end first.
    fn used_link(&self, job: &Job) -> Result<[Nic; 2]> {
        let host = Hosts::name(self.scene.hosts[self.victim]);
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        for _ in 0..50 {
            let top: Value = serde_json::from_str(&job.braid(self.victim, "top --json")?)?;
            let processes = top["processes"].as_array().into_iter().flatten();
            let processes = processes.filter(|it| it["snapshot"]["origin"]["host"] == *host);
            let links = processes
                .flat_map(|it| it["snapshot"]["links"].as_array())
                .flatten();
            let has_carried =
                |link: &&Value| link["lanes"][0]["counters"]["bytes"].as_u64() > Some(4096);
            let ends = links.filter(has_carried).map(|it| &it["ends"]);
            let ends =
                Vec::from_iter(ends.filter(|it| it["direction"] == "send" && it["peer"] != *host));
            if let Some(ends) =
                ends.choose(&mut ChaCha8Rng::seed_from_u64(self.haste.as_millis() as u64))
            {
                return Ok([
                    (host, text(&ends["device"])),
                    (text(&ends["peer"]), text(&ends["peer_device"])),
                ]);
            }
            thread::sleep(Duration::from_millis(100));
        }
        anyhow::bail!("{host} has sent nothing")
    }

    fn strike(&self, job: &Job, link: &[Nic; 2]) -> Result<()> {
        let cluster = &job.site.hosts.as_ref().context("no machines")?.cluster;
        let number = |name: &str| {
            name.trim_start_matches(char::is_alphabetic)
                .parse()
                .unwrap_or(0)
        };
        let [host, other] = link.each_ref().map(|it| number(&it.0));
        let [device, other_device] = link.each_ref().map(|it| number(&it.1));
        match (self.mishap, job.fabric_if_any()) {
            (Mishap::Late { .. }, _) => {}
            (Mishap::Frozen, _) => job.signal(self.victim, Signal::SIGSTOP)?,
            (Mishap::Killed, _) => job.signal(self.victim, Signal::SIGKILL)?,
            (Mishap::SlowLink(rate), Some(fabric)) => {
                fabric.set_port_rate(device, Rate::megabytes_per_second(rate))
            }
            (Mishap::SlowLink(rate), None) => cluster.set_cable(host, Cable::Slow(rate))?,
            (Mishap::DeadLink, Some(fabric)) => fabric.cut_link(device, other_device),
            (Mishap::DeadLink, None) => cluster.cut_link(host, other)?,
            (Mishap::DeadNic(death), Some(fabric)) => death.strike(fabric, device),
            (Mishap::DeadNic(Death::Silent), None) => cluster.set_cable(host, Cable::Cut)?,
            (Mishap::DeadNic(_), None) => cluster.set_cable(host, Cable::Unplugged)?,
        }
        Ok(())
    }

    pub fn is_named(&self, finding: &Finding, link: &[Nic; 2]) -> bool {
        let is_at =
            |(host, device): &Nic| finding.host == *host && finding.device.as_ref() == Some(device);
        let ends_on =
            |(host, _): &Nic| finding.peer.as_ref().is_some_and(|it| it["host"] == **host);
        let [near, far] = link;
        finding.cause == self.cause()
            && match self.mishap {
                Mishap::DeadNic(_) => is_at(near),
                // It may be seen on only one of the port's links, which is then named by both ends.
                Mishap::SlowLink(_) => is_at(near) || ends_on(near),
                Mishap::DeadLink => is_at(near) && ends_on(far) || is_at(far) && ends_on(near),
                _ => finding.rank == Some(self.victim) && finding.host == near.0,
            }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Scene {
            hosts,
            rdma_devices,
            pattern,
            bytes,
        } = &self.scene;
        let Self {
            mishap,
            victim,
            asker,
            ..
        } = self;
        write!(
            f,
            "{mishap:.1?} at rank {victim}, asked at {asker}; {pattern:?} of {} KiB on {hosts:?} with {rdma_devices} RDMA devices",
            bytes >> 10
        )
    }
}

impl Job {
    /// The findings of `braid why` on that process's machine.
    pub fn why(&self, process: usize) -> Result<Vec<Finding>> {
        let mut answer: Value = serde_json::from_str(&self.braid(process, "why --json")?)?;
        ensure!(answer["format"] == 1, "{answer}");
        Ok(serde_json::from_value(answer["findings"].take())?)
    }
}

/// Trains in spells with rests between, and asks all the while. Returns how many questions it asked, and
/// every finding, warning and series that could raise an alert.
pub fn stay_healthy(base: &Plan, scene: &Scene, time: Duration) -> Result<(usize, Vec<String>)> {
    let mut job = scene.plan(base).start()?;
    job.warm_up(scene.work())?;
    let (end, random) = (now() + time, &mut ChaCha8Rng::seed_from_u64(0));
    let (mut questions, mut alarms) = (0, Vec::new());
    let mut ask = |job: &Job| {
        questions += 1;
        let asker = questions % scene.hosts.len();
        alarms.extend(job.why(asker)?.into_iter().map(|it| it.summary));
        let metrics = job.braid(asker, "metrics --max-processes 0")?;
        let is_watched = |line: &&str| {
            [
                "braid_nic_faulty",
                "braid_nic_blocked",
                "braid_nic_failovers",
            ]
            .iter()
            .any(|it| line.starts_with(it))
        };
        let raised = metrics
            .lines()
            .filter(is_watched)
            .filter(|it| !it.ends_with(" 0.0"));
        alarms.extend(raised.map(String::from));
        anyhow::Ok(())
    };
    while now() < end {
        job.begin_training(scene.work(), random.random_range(20..200), None);
        thread::scope(|scope| {
            let training = scope.spawn(|| job.finish_training());
            while !training.is_finished() {
                ask(&job)?;
            }
            training.join().expect("it does not panic")
        })?;
        (0..random.random_range(0..3)).try_for_each(|_| ask(&job))?;
    }
    job.destroy()?;
    for process in job.processes() {
        let log = job.log(process);
        alarms.extend(
            log.warnings()
                .into_iter()
                .filter(|it| it.contains("braid"))
                .map(String::from),
        );
    }
    job.end().map(|_| (questions, alarms))
}
