//! The course of a soak: storms of churn and faults, and calms in which the survivors are measured.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use braid_process::Event;
use rand::seq::IteratorRandom;
use rand::{RngExt, SeedableRng};

use super::books::{Books, Seat, Totals};
use super::crew::{Crew, MORTALS, SURVIVORS};
use super::flow::HANG;
use super::ground::Ground;
use super::plan::{Dice, LARGEST, LIFELONG};
use super::protocol::{Id, Instruction, Order, Report, Terms};
use super::usage::Usage;
use super::weather::{Weather, spell};
use super::{Plan, Transport};
use crate::{ENDLESS, End};

/// Connections besides the lifelong ones that are open at any time in a storm.
const PASSING: usize = 24;

const STORMS: u32 = 10;
const SHORTEST_STORM: Duration = Duration::from_secs(20);

/// Closed halves may take 10 s to say goodbye.
const SETTLING: Duration = Duration::from_secs(15);

const TICK: Duration = Duration::from_millis(10);

struct Director<'a> {
    plan: &'a Plan,
    // Before the ground, so that the workers go first.
    crew: Crew<'a>,
    ground: Ground,
    weather: Weather,
    books: Books,
    dice: Dice,
    next_id: Id,
    /// A mortal that has been stopped, and until when.
    stopped: Option<(Seat, Instant)>,
    measured: [Option<Usage>; 2],
}

/// Prints a line for each calm. An error is a wrong byte, a hang, a crash, a leak or a connection
/// that failed without cause.
pub fn run(plan: &Plan) -> Result<Totals> {
    let mut director = Director {
        plan,
        crew: Crew::new(plan)?,
        ground: Ground::new(plan.transport, plan.seed)?,
        weather: Weather::default(),
        books: Books::default(),
        dice: Dice::seed_from_u64(plan.seed),
        next_id: 0,
        stopped: None,
        measured: [None; 2],
    };
    println!("{}: on {}", plan.transport, director.ground.name());
    director.direct()?;
    director.crew.check_logs()?;
    let violations = director.ground.violations();
    ensure!(violations == 0, "the verbs were misused {violations} times");
    let totals = director.books.totals;
    // Only an outage of some seconds may defeat a set-up, and few troubles are that.
    ensure!(
        totals.unconnected <= totals.troubles / 4 + PASSING as u64,
        "too many set-ups failed: {totals}"
    );
    Ok(totals)
}

impl Director<'_> {
    fn direct(&mut self) -> Result<()> {
        for seat in SURVIVORS.into_iter().chain(MORTALS) {
            self.crew.hire(seat, &self.ground, &mut self.dice)?;
        }
        // What a process sets up once, at its first connection, is no leak.
        self.open_lifelong(1)?;
        self.wait_for_open(0)?;
        let at_rest = self.settle("at rest", None, Usage::check_at_rest)?;
        self.open_lifelong(ENDLESS)?;

        let storms = self.plan.duration.div_duration_f64(SHORTEST_STORM) as u32;
        let storms = storms.clamp(1, STORMS);
        let mut warm = None;
        for storm in 1..=storms {
            self.storm(self.plan.duration / storms)?;
            self.wait_for_open(LIFELONG)?;
            if storms > 2 {
                let when = format!("calm {storm} of {storms}");
                let usage = self.settle(&when, warm, Usage::check_in_calm)?;
                warm = warm.or((storm == 2).then_some(usage));
            }
        }

        let lifelong = self
            .books
            .open
            .values()
            .filter(|e| e.terms.rounds == ENDLESS);
        ensure!(
            lifelong.count() == LIFELONG,
            "a lifelong connection is lost"
        );
        for (&id, entry) in &self.books.open {
            self.instruct(id, &entry.seats, Instruction::Halt)?;
        }
        self.wait_for_open(0)?;
        self.settle("at rest", Some(at_rest), Usage::check_at_rest)?;
        Ok(())
    }

    fn storm(&mut self, length: Duration) -> Result<()> {
        let start = Instant::now();
        let mut next_blow = start;
        while start.elapsed() < length {
            if self.books.open.len() < LIFELONG + PASSING {
                self.open_passing()?;
            }
            if Instant::now() >= next_blow {
                self.strike()?;
                next_blow = Instant::now() + Duration::from_millis(self.dice.random_range(0..1500));
            }
            self.attend(TICK)?;
        }
        Ok(())
    }

    fn strike(&mut self) -> Result<()> {
        let mortal = MORTALS[self.dice.random_range(0..MORTALS.len())];
        match self.dice.random_range(0..10) {
            0 if self.crew.is_present(mortal) => {
                self.crew.kill(mortal);
                self.books.totals.kills += 1;
            }
            1 if self.stopped.is_none() => {
                self.crew.set_stopped(mortal, true);
                self.stopped = Some((mortal, Instant::now() + spell(&mut self.dice)));
            }
            1..4 => {
                if let Some((&id, entry)) = self.books.open.iter().choose(&mut self.dice) {
                    let seat = entry.seats[self.dice.random_range(0..2)];
                    let kill = Instruction::KillLane(self.dice.random());
                    self.crew.note((id, seat, kill));
                    self.instruct(id, &[seat], kill)?;
                }
            }
            _ => {
                let trouble = self.weather.worsen(&self.ground, &mut self.dice)?;
                self.crew.note(trouble);
                self.books.totals.troubles += 1;
            }
        }
        Ok(())
    }

    fn open_lifelong(&mut self, rounds: u64) -> Result<()> {
        for number in 0..LIFELONG {
            let terms = Terms {
                largest: LARGEST[number / 2],
                rounds,
                device: number,
                walks_out: None,
                ..self.random_terms()
            };
            self.open(terms, [SURVIVORS[number % 2], SURVIVORS[1 - number % 2]])?;
        }
        // Set-up is not a trouble's target here.
        self.attend(Duration::from_secs(2))
    }

    fn open_passing(&mut self) -> Result<()> {
        let sender = self.dice.random_range(0..4);
        let receiver = sender ^ 1 ^ (self.dice.random_range(0..2) << 1);
        let terms = self.random_terms();
        match self.crew.is_present(sender) && self.crew.is_present(receiver) {
            true => self.open(terms, [sender, receiver]),
            false => Ok(()),
        }
    }

    fn random_terms(&mut self) -> Terms {
        let dice = &mut self.dice;
        let largest = LARGEST[dice.random_range(0..LARGEST.len())];
        let most_rounds = ((128 << 20) / largest as u64).min(4096);
        let rounds = 1 + (dice.random_range(0..most_rounds) >> dice.random_range(0..8));
        let leaver = [End::Sender, End::Receiver][dice.random_range(0..2)];
        self.next_id += 1;
        Terms {
            id: self.next_id,
            seed: dice.random(),
            largest,
            rounds,
            device: dice.random_range(0..6),
            walks_out: (dice.random_ratio(1, 6)).then(|| (leaver, dice.random_range(0..rounds))),
        }
    }

    fn open(&mut self, terms: Terms, seats: [Seat; 2]) -> Result<()> {
        self.crew.note((terms, seats));
        self.books.begin(terms, seats);
        (self.crew).tell(seats[End::Receiver as usize], Order::Listen(terms))
    }

    fn instruct(&self, id: Id, seats: &[Seat], instruction: Instruction) -> Result<()> {
        (seats.iter()).try_for_each(|&seat| self.crew.tell(seat, Order::Half(id, instruction)))
    }

    /// Handles the workers' reports for this long, and ends what has lasted its time.
    fn attend(&mut self, length: Duration) -> Result<()> {
        let start = Instant::now();
        while start.elapsed() < length {
            self.weather.mend_what_is_due(&self.ground)?;
            if let Some((seat, _)) = self.stopped.take_if(|(_, end)| *end <= Instant::now()) {
                self.crew.set_stopped(seat, false);
            }
            match self.crew.hear(TICK)? {
                Some((seat, Event::Message(report))) => self.handle(seat, report)?,
                // All that it had to say has been heard.
                Some((seat, Event::Gone)) => {
                    for (id, listener) in self.books.on_kill(seat)? {
                        self.instruct(id, &[listener], Instruction::StopListening)?;
                    }
                    self.crew.hire(seat, &self.ground, &mut self.dice)?;
                }
                None => {}
            }
        }
        Ok(())
    }

    fn handle(&mut self, seat: Seat, report: Report) -> Result<()> {
        match report {
            Report::NoDevice => {
                ensure!(self.books.totals.troubles > 0, "the plugin has no device");
                self.crew.kill(seat);
            }
            Report::Listening(id, _) if self.books.is_excused(id) => {}
            Report::Listening(id, handle) => {
                let entry = self.books.open.get_mut(&id).context("a stray listener")?;
                let sender = End::Sender as usize;
                entry.is_live[sender] = true;
                (self.crew).tell(entry.seats[sender], Order::Connect(entry.terms, handle))?;
            }
            Report::Halted(id, rounds) => {
                let entry = self.books.open.get_mut(&id).context("a stray half")?;
                entry.halted_at.push(rounds);
                if let ([first, second], seats) = (&entry.halted_at[..], entry.seats) {
                    let last_round = *first.max(second);
                    self.instruct(id, &seats, Instruction::EndAfter(last_round))?;
                }
            }
            Report::Ended(id, outcome, carried) => {
                if let Some(listener) = self.books.on_end(id, seat, outcome, carried)? {
                    self.instruct(id, &[listener], Instruction::StopListening)?;
                }
            }
            Report::Measured(usage) => {
                self.measured[seat] = Some(match self.plan.transport {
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
            let open = self.books.open.keys();
            ensure!(start.elapsed() < 2 * HANG, "a hang, with {open:?} open");
            self.attend(TICK)?;
        }
        Ok(())
    }

    fn wait_for_open(&mut self, count: usize) -> Result<()> {
        self.wait_until(|this| this.books.open.len() <= count)
    }

    fn measure(&mut self) -> Result<[Usage; 2]> {
        self.measured = [None; 2];
        (SURVIVORS.iter()).try_for_each(|&seat| self.crew.tell(seat, Order::Measure))?;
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
        (SURVIVORS.iter()).try_for_each(|&seat| self.crew.tell(seat, Order::CheckResting))?;
        // A measurement has the lane counts of the one before.
        self.measure()?;
        loop {
            self.attend(Duration::from_secs(1))?;
            let usage = self.measure()?;
            let verdict = earlier.map(|earlier| {
                SURVIVORS.iter().try_for_each(|&seat| {
                    check(usage[seat], earlier[seat]).with_context(|| format!("worker {seat}"))
                })
            });
            let is_untroubled = self.books.totals.troubles == 0;
            let is_settled = verdict.as_ref().map_or(is_untroubled, Result::is_ok);
            if is_settled || start.elapsed() >= SETTLING {
                let (transport, [first, second]) = (self.plan.transport, usage);
                println!("{transport}: {when}: {first} | {second}");
                return verdict.unwrap_or(Ok(())).map(|()| usage);
            }
        }
    }
}
