//! The course of a soak: phases of churn and faults, and calms in which the survivors are measured.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use braid_process::Event;
use rand::seq::IteratorRandom;
use rand::{RngExt, SeedableRng};

use super::connections::{Connections, Rank, Totals};
use super::faults::{ActiveFaults, random_duration};
use super::flow::HANG;
use super::ground::Ground;
use super::plan::{LARGEST, LIFELONG, SeededRng};
use super::pool::{SURVIVORS, VICTIMS, WorkerPool};
use super::protocol::{Id, Instruction, Order, Report, Spec};
use super::usage::Usage;
use super::{Plan, Transport};
use crate::{ENDLESS, End};

/// Connections besides the lifelong ones that are open at any time in a phase.
const SHORT_LIVED: usize = 24;

const PHASES: u32 = 10;
const SHORTEST_PHASE: Duration = Duration::from_secs(20);

/// Closed halves may take 10 s to say goodbye.
const SETTLING: Duration = Duration::from_secs(15);

const TICK: Duration = Duration::from_millis(10);

struct Director<'a> {
    plan: &'a Plan,
    // Before the ground, so that the workers go first.
    pool: WorkerPool<'a>,
    ground: Ground,
    faults: ActiveFaults,
    connections: Connections,
    rng: SeededRng,
    next_id: Id,
    /// A victim that has been stopped, and until when.
    stopped: Option<(Rank, Instant)>,
    measured: [Option<Usage>; 2],
}

/// Prints a line for each calm. An error is a wrong byte, a hang, a crash, a leak or a connection
/// that failed without cause.
pub fn run(plan: &Plan) -> Result<Totals> {
    let mut director = Director {
        plan,
        pool: WorkerPool::new(plan)?,
        ground: Ground::new(plan.transport, plan.seed)?,
        faults: ActiveFaults::default(),
        connections: Connections::default(),
        rng: SeededRng::seed_from_u64(plan.seed),
        next_id: 0,
        stopped: None,
        measured: [None; 2],
    };
    println!("{}: on {}", plan.transport, director.ground.name());
    director.direct()?;
    director.pool.check_logs()?;
    let violations = director.ground.violations();
    ensure!(violations == 0, "the verbs were misused {violations} times");
    let totals = director.connections.totals;
    // Only an outage of some seconds may defeat a set-up, and few faults are that.
    ensure!(
        totals.unconnected <= totals.faults / 4 + SHORT_LIVED as u64,
        "too many set-ups failed: {totals}"
    );
    Ok(totals)
}

impl Director<'_> {
    fn direct(&mut self) -> Result<()> {
        for rank in SURVIVORS.into_iter().chain(VICTIMS) {
            self.pool.spawn(rank, &self.ground, &mut self.rng)?;
        }
        // What a process sets up once, at its first connection, is no leak.
        self.open_lifelong(1)?;
        self.wait_for_open(0)?;
        let at_rest = self.settle("at rest", None, Usage::check_at_rest)?;
        self.open_lifelong(ENDLESS)?;

        let phases = self.plan.duration.div_duration_f64(SHORTEST_PHASE) as u32;
        let phases = phases.clamp(1, PHASES);
        let mut warm = None;
        for phase in 1..=phases {
            self.churn(self.plan.duration / phases)?;
            self.wait_for_open(LIFELONG)?;
            if phases > 2 {
                let when = format!("calm {phase} of {phases}");
                let usage = self.settle(&when, warm, Usage::check_in_calm)?;
                warm = warm.or((phase == 2).then_some(usage));
            }
        }

        let lifelong = self
            .connections
            .open
            .values()
            .filter(|e| e.spec.rounds == ENDLESS);
        ensure!(
            lifelong.count() == LIFELONG,
            "a lifelong connection is lost"
        );
        for (&id, entry) in &self.connections.open {
            self.instruct(id, &entry.ranks, Instruction::Halt)?;
        }
        self.wait_for_open(0)?;
        self.settle("at rest", Some(at_rest), Usage::check_at_rest)?;
        Ok(())
    }

    fn churn(&mut self, length: Duration) -> Result<()> {
        let start = Instant::now();
        let mut next_fault = start;
        while start.elapsed() < length {
            if self.connections.open.len() < LIFELONG + SHORT_LIVED {
                self.open_short_lived()?;
            }
            if Instant::now() >= next_fault {
                self.inject_fault()?;
                next_fault = Instant::now() + Duration::from_millis(self.rng.random_range(0..1500));
            }
            self.handle_reports(TICK)?;
        }
        Ok(())
    }

    fn inject_fault(&mut self) -> Result<()> {
        let victim = VICTIMS[self.rng.random_range(0..VICTIMS.len())];
        match self.rng.random_range(0..10) {
            0 if self.pool.is_present(victim) => {
                self.pool.kill(victim);
                self.connections.totals.kills += 1;
            }
            1 if self.stopped.is_none() => {
                self.pool.set_stopped(victim, true);
                self.stopped = Some((victim, Instant::now() + random_duration(&mut self.rng)));
            }
            1..4 => {
                if let Some((&id, entry)) = self.connections.open.iter().choose(&mut self.rng) {
                    let rank = entry.ranks[self.rng.random_range(0..2)];
                    let kill = Instruction::KillLane(self.rng.random());
                    self.pool.note((id, rank, kill));
                    self.instruct(id, &[rank], kill)?;
                }
            }
            _ => {
                let fault = self.faults.inject(&self.ground, &mut self.rng)?;
                self.pool.note(fault);
                self.connections.totals.faults += 1;
            }
        }
        Ok(())
    }

    fn open_lifelong(&mut self, rounds: u64) -> Result<()> {
        for number in 0..LIFELONG {
            let spec = Spec {
                largest: LARGEST[number / 2],
                rounds,
                device: number,
                closes_early: None,
                ..self.random_spec()
            };
            self.open(spec, [SURVIVORS[number % 2], SURVIVORS[1 - number % 2]])?;
        }
        // Set-up is not a fault's target here.
        self.handle_reports(Duration::from_secs(2))
    }

    fn open_short_lived(&mut self) -> Result<()> {
        let sender = self.rng.random_range(0..4);
        let receiver = sender ^ 1 ^ (self.rng.random_range(0..2) << 1);
        let spec = self.random_spec();
        match self.pool.is_present(sender) && self.pool.is_present(receiver) {
            true => self.open(spec, [sender, receiver]),
            false => Ok(()),
        }
    }

    fn random_spec(&mut self) -> Spec {
        let rng = &mut self.rng;
        let largest = LARGEST[rng.random_range(0..LARGEST.len())];
        let most_rounds = ((128 << 20) / largest as u64).min(4096);
        let rounds = 1 + (rng.random_range(0..most_rounds) >> rng.random_range(0..8));
        let leaver = [End::Sender, End::Receiver][rng.random_range(0..2)];
        self.next_id += 1;
        Spec {
            id: self.next_id,
            seed: rng.random(),
            largest,
            rounds,
            device: rng.random_range(0..6),
            closes_early: (rng.random_ratio(1, 6)).then(|| (leaver, rng.random_range(0..rounds))),
        }
    }

    fn open(&mut self, spec: Spec, ranks: [Rank; 2]) -> Result<()> {
        self.pool.note((spec, ranks));
        self.connections.begin(spec, ranks);
        (self.pool).tell(ranks[End::Receiver as usize], Order::Listen(spec))
    }

    fn instruct(&self, id: Id, ranks: &[Rank], instruction: Instruction) -> Result<()> {
        (ranks.iter()).try_for_each(|&rank| self.pool.tell(rank, Order::Half(id, instruction)))
    }

    /// Handles the workers' reports for this long, and ends what has lasted its time.
    fn handle_reports(&mut self, length: Duration) -> Result<()> {
        let start = Instant::now();
        while start.elapsed() < length {
            self.faults.repair_what_is_due(&self.ground)?;
            if let Some((rank, _)) = self.stopped.take_if(|(_, end)| *end <= Instant::now()) {
                self.pool.set_stopped(rank, false);
            }
            match self.pool.receive(TICK)? {
                Some((rank, Event::Message(report))) => self.handle(rank, report)?,
                // All that it had to say has been heard.
                Some((rank, Event::Gone)) => {
                    for (id, listener) in self.connections.on_kill(rank)? {
                        self.instruct(id, &[listener], Instruction::StopListening)?;
                    }
                    self.pool.spawn(rank, &self.ground, &mut self.rng)?;
                }
                None => {}
            }
        }
        Ok(())
    }

    fn handle(&mut self, rank: Rank, report: Report) -> Result<()> {
        match report {
            Report::NoDevice => {
                ensure!(
                    self.connections.totals.faults > 0,
                    "the plugin has no device"
                );
                self.pool.kill(rank);
            }
            Report::Listening(id, _) if self.connections.may_fail(id) => {}
            Report::Listening(id, handle) => {
                let entry = self
                    .connections
                    .open
                    .get_mut(&id)
                    .context("a stray listener")?;
                let sender = End::Sender as usize;
                entry.is_live[sender] = true;
                (self.pool).tell(entry.ranks[sender], Order::Connect(entry.spec, handle))?;
            }
            Report::Halted(id, rounds) => {
                let entry = self.connections.open.get_mut(&id).context("a stray half")?;
                entry.halted_at.push(rounds);
                if let ([first, second], ranks) = (&entry.halted_at[..], entry.ranks) {
                    let last_round = *first.max(second);
                    self.instruct(id, &ranks, Instruction::EndAfter(last_round))?;
                }
            }
            Report::Ended(id, outcome, carried) => {
                if let Some(listener) = self.connections.on_end(id, rank, outcome, carried)? {
                    self.instruct(id, &[listener], Instruction::StopListening)?;
                }
            }
            Report::Measured(usage) => {
                self.measured[rank] = Some(match self.plan.transport {
                    Transport::Verbs => usage,
                    Transport::Tcp => usage.besides_streams(),
                });
            }
        }
        Ok(())
    }

    /// A half reports its own hang, so this limit is for a worker that is stuck in a call.
    fn wait_until(&mut self, is_over: impl Fn(&Self) -> bool) -> Result<()> {
        let start = Instant::now();
        while !is_over(self) {
            let open = self.connections.open.keys();
            ensure!(start.elapsed() < 2 * HANG, "a hang, with {open:?} open");
            self.handle_reports(TICK)?;
        }
        Ok(())
    }

    fn wait_for_open(&mut self, count: usize) -> Result<()> {
        self.wait_until(|this| this.connections.open.len() <= count)
    }

    fn measure(&mut self) -> Result<[Usage; 2]> {
        self.measured = [None; 2];
        (SURVIVORS.iter()).try_for_each(|&rank| self.pool.tell(rank, Order::Measure))?;
        self.wait_until(|this| this.measured.iter().all(Option::is_some))?;
        Ok(self.measured.map(Option::unwrap))
    }

    /// Measures the survivors once closed connections have had time to go.
    fn settle(
        &mut self,
        when: &str,
        earlier: Option<[Usage; 2]>,
        check: fn(Usage, Usage) -> Result<()>,
    ) -> Result<[Usage; 2]> {
        let start = Instant::now();
        (SURVIVORS.iter()).try_for_each(|&rank| self.pool.tell(rank, Order::CheckIdle))?;
        // A measurement has the lane counts of the one before.
        self.measure()?;
        loop {
            self.handle_reports(Duration::from_secs(1))?;
            let usage = self.measure()?;
            let verdict = earlier.map(|earlier| {
                SURVIVORS.iter().try_for_each(|&rank| {
                    check(usage[rank], earlier[rank]).with_context(|| format!("worker {rank}"))
                })
            });
            let is_before_faults = self.connections.totals.faults == 0;
            let is_settled = verdict.as_ref().map_or(is_before_faults, Result::is_ok);
            if is_settled || start.elapsed() >= SETTLING {
                let (transport, [first, second]) = (self.plan.transport, usage);
                println!("{transport}: {when}: {first} | {second}");
                return verdict.unwrap_or(Ok(())).map(|()| usage);
            }
        }
    }
}
