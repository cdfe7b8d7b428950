//! Plays seeded plans, and judges how they end. The hosts and the loans check safety on the way.

use std::collections::BTreeMap;
use std::panic::catch_unwind;
use std::rc::Rc;
use std::sync::Arc;

use super::dice::Dice;
use super::hosts::{Parcel, Receiving, Requests, Sending};
use super::model::Model;
use super::network::Fault;
use super::plan::{Cue, Deed, Ending, OUTAGE_TIMEOUT, Plan, Trouble};
use super::process::Simulation;
use super::tcp::Streams;
use super::trace;
use super::verbs::QueuePairs;
use super::world::{DAWN, Place, RECEIVER, SENDER, World};
use crate::clock::{Nanos, SECOND};
use crate::error::{Error, ErrorKind};
use crate::harness::connection::calls_peer_a_liar;
use crate::proto::{Budget, Config, Flows, Half};
use crate::settings::Settings;

const QUICK_SCHEDULES: u64 = 2000;

/// How long a half may wait in vain once nothing is wrong, beyond the outage timeout.
const GRACE: Nanos = 30 * SECOND;

/// How long a closed half tries to say goodbye.
const LINGER: Nanos = 10 * SECOND;

struct Play<M: Model> {
    plan: Plan,
    simulation: Simulation<M, Sending, Receiving>,
    budgets: [Arc<Budget>; 2],
    /// What has been cued, by time.
    agenda: BTreeMap<(Nanos, usize), Deed>,
    /// When something was last done to the connection, or a request last finished.
    last_change: Nanos,
    ended_at: Option<Nanos>,
    has_had_trouble: bool,
    /// Some trouble may outlast a goodbye.
    has_long_trouble: bool,
}

/// Runs the same code on either process.
macro_rules! process {
    ($play:expr, $side:expr, |$process:ident| $body:expr) => {
        if $side == SENDER {
            let $process = &mut $play.simulation.senders[0];
            $body
        } else {
            let $process = &mut $play.simulation.receivers[0];
            $body
        }
    };
}

fn place(side: usize) -> Place {
    Place {
        connection: 0,
        side,
    }
}

impl<M: Model> Play<M> {
    fn new(plan: Plan, receives: Rc<[Vec<Parcel>]>, mut dice: Dice) -> Self {
        let mut world = World::new(dice.fork(), plan.fabric.clone());
        (world.polling, world.loans) = (plan.polling, Some(Default::default()));
        let [near, far] = [SENDER, RECEIVER]
            .map(|side| Requests::new(plan.habits[side], dice.fork(), plan.lingers[side]));
        let hosts = (Sending::new(near, &receives), Receiving::new(far, receives));
        let settings = Settings::with(&plan.settings).0;
        let widths = plan.widths();
        let configs = plan.limits.map(|limit| Config {
            failover: settings.failover,
            outage_timeout: OUTAGE_TIMEOUT,
            budget: Budget::new(limit, 1),
            flows: vec![Flows::new(plan.fabric.hashed && !M::IS_STREAM)],
            wiring: plan.wiring(),
            ..Config::alone("simulated", widths.least, widths.places)
        });
        let budgets = configs.each_ref().map(|config| config.budget.clone());
        let mut simulation = Simulation::new(world);
        simulation.connect(&settings, (widths, 100_000), configs, hosts);
        Self {
            has_long_trouble: plan.cues.iter().any(|cue| cue.delay >= LINGER),
            has_had_trouble: plan.bereaved != [false; 2],
            plan,
            simulation,
            budgets,
            agenda: BTreeMap::new(),
            last_change: DAWN,
            ended_at: None,
        }
    }

    fn set_trouble(&mut self, trouble: Trouble, on: bool) {
        if let Trouble::Stopped(side) = trouble {
            process!(self, side, |process| process.is_stopped = on);
            let mut world = self.simulation.world.borrow_mut();
            world.stir_host(place(side));
            return world.stir_monitor(place(side));
        }
        if let Trouble::Shortage(side) = trouble {
            return self.budgets[side].on_shortage(self.simulation.now());
        }
        self.has_had_trouble = true;
        let is_dark = matches!(self.plan.ending, Some(Ending::Blackout { .. }));
        if is_dark && self.ended_at.is_some() && !on {
            return;
        }
        let world = &mut *self.simulation.world.borrow_mut();
        let (paths, healthy) = (&mut world.fabric.paths, &self.plan.fabric.paths);
        let fault = |fault| if on { fault } else { Fault::None };
        let mut cuts_socket = false;
        match trouble {
            Trouble::Path(..) if is_dark && self.ended_at.is_some() => {}
            Trouble::Path(path, kind) => paths[path].fault = fault(kind),
            Trouble::Delay(path, by) => {
                paths[path].delay = healthy[path].delay + by * u64::from(on)
            }
            Trouble::Slowdown(path) => {
                paths[path].rate = healthy[path].rate / if on { 100.0 } else { 1.0 };
            }
            Trouble::Broken(lane, side) => {
                world.fabric.failing_builds = if on { 3 } else { 0 };
                let latest = world.wires.iter().rposition(|wire| wire.id.lane == lane);
                latest
                    .filter(|_| on)
                    .inspect(|&wire| world.break_end(wire, side));
            }
            Trouble::Outage { socket, port_event } => {
                paths
                    .iter_mut()
                    .for_each(|path| path.fault = fault(Fault::Silent));
                cuts_socket = socket;
                if port_event {
                    world.port_event(place(SENDER));
                }
            }
            Trouble::Nic {
                side,
                member,
                port_event,
            } => {
                let set = |members: u8, on: bool| members & !(1 << member) | u8::from(on) << member;
                world.fabric.nics.dead[side] = set(world.fabric.nics.dead[side], on);
                if let Some(nic) = world
                    .node(place(side))
                    .nic
                    .clone()
                    .filter(|_| port_event || !on)
                {
                    nic.unfit.update(|members| set(members, on));
                    world.port_event(place(side));
                }
            }
            Trouble::SocketCut => cuts_socket = true,
            Trouble::SocketReset if on => world.reset_socket(0),
            Trouble::SocketReset | Trouble::Stopped(_) | Trouble::Shortage(_) => {}
        }
        if cuts_socket {
            world.set_socket_cut(0, on);
        }
    }

    fn finish(&mut self, ending: Ending) {
        match ending {
            // That is no excuse for the peer to miss anything.
            Ending::Close(side)
                if process!(self, side, |process| process.host.requests.is_done) =>
            {
                return process!(self, side, |process| process.close());
            }
            Ending::Close(side) => process!(self, side, |process| process.close()),
            Ending::Kill(side) => process!(self, side, |process| process.kill()),
            Ending::Deregister(side) => {
                process!(self, side, |process| process
                    .host
                    .requests
                    .will_deregister = true);
                self.simulation.world.borrow_mut().stir_host(place(side));
            }
            Ending::Blackout { socket } => {
                let port_event = false;
                self.set_trouble(Trouble::Outage { socket, port_event }, true);
            }
        }
        self.ended_at = Some(self.simulation.now());
    }

    /// Runs until `is_over`, and panics if nothing has changed for too long.
    fn run_until(&mut self, goal: &str, is_over: impl Fn(&mut Self) -> bool) {
        let mut finished = 0;
        while !is_over(self) {
            let (sender, receiver) = (&self.simulation.senders[0], &self.simulation.receivers[0]);
            let (now, received) = (self.simulation.now(), receiver.host.requests.finished);
            let total = received + sender.host.requests.finished;
            if std::mem::replace(&mut finished, total) != total {
                self.last_change = now;
            }
            let is_ready = sender.is_ready && receiver.is_ready;
            while let Some(cue) = self
                .plan
                .cues
                .pop_if(|cue| is_ready && cue.after <= received)
            {
                let key = (now + cue.delay, self.plan.cues.len());
                self.agenda.insert(key, cue.deed);
            }
            let deadline = self.last_change + OUTAGE_TIMEOUT + GRACE;
            let next = self.agenda.first_key_value().map(|(&(time, _), _)| time);
            if self.simulation.step(next.unwrap_or(deadline)) {
                continue;
            }
            let Some((_, deed)) = self.agenda.pop_first() else {
                panic!("a hang: it never came to pass that {goal}");
            };
            self.last_change = self.simulation.now();
            log::info!("{deed:?}");
            match deed {
                Deed::Begin(trouble) => self.set_trouble(trouble, true),
                Deed::End(trouble) => self.set_trouble(trouble, false),
                Deed::Finish(ending) => self.finish(ending),
            }
        }
    }

    fn failure(&mut self, side: usize) -> Option<(Error, Nanos)> {
        process!(self, side, |process| process.failure.clone())
    }

    fn is_fragile(&self) -> bool {
        self.has_had_trouble && self.plan.settings.contains(&("NCCL_BRAID_FAILOVER", "0"))
    }

    fn judge_failure(&mut self, side: usize, error: &Error, time: Nanos) {
        let aborted = self.plan.ending == Some(Ending::Deregister(side));
        assert!(
            error.kind() == ErrorKind::Remote || aborted && error.kind() == ErrorKind::InvalidUsage,
            "side {side} got an error of kind {:?}: {error}",
            error.kind()
        );
        assert!(
            !calls_peer_a_liar(&error.to_string()),
            "side {side}: {error}"
        );
        // The receiver has all and has left, and nothing could carry its last counts.
        let goodbye_was_lost = side == SENDER
            && self.simulation.receivers[0].host.requests.is_done
            && self.simulation.receivers[0].half.is_none()
            && self.has_long_trouble;
        let is_dark = matches!(self.plan.ending, Some(Ending::Blackout { .. }));
        let peer_is_closed = process!(self, 1 - side, |process| process.is_closed);
        let is_hasty = is_dark && !peer_is_closed && time < DAWN + OUTAGE_TIMEOUT;
        let has_cause = self.ended_at.is_some_and(|ended| ended <= time) && !is_hasty;
        assert!(
            has_cause || self.is_fragile() || goodbye_was_lost,
            "side {side} failed for no good reason: {error}"
        );
    }

    fn play(mut self) {
        if let [
            Cue {
                deed: Deed::Finish(Ending::Kill(side)),
                ..
            },
        ] = self.plan.cues[..]
        {
            self.check_death_is_noticed(1 - side);
        }
        self.run_until("both hosts were done or got an error", |play| {
            [SENDER, RECEIVER].into_iter().all(|side| {
                process!(play, side, |process| process.is_closed
                    || process.host.requests.is_done)
            })
        });
        for side in [SENDER, RECEIVER] {
            if let Some((error, time)) = self.failure(side) {
                log::info!("side {side} failed: {error}");
                self.judge_failure(side, &error, time);
            }
        }
        let can_mend = self.plan.ending.is_none() && self.plan.bereaved == [false; 2];
        if self.plan.lingers == [true; 2] && can_mend && !self.is_fragile() {
            self.check_lanes();
        }
        self.simulation.senders[0].close();
        self.simulation.receivers[0].close();
        self.run_until("both halves finished", |play| {
            play.simulation.senders[0].half.is_none() && play.simulation.receivers[0].half.is_none()
        });
        self.simulation.receivers[0].host.requests.check_abandoned();
        let room = self.budgets.each_ref().map(|it| it.room(Nanos::MAX));
        assert_eq!(
            room,
            self.plan.limits.map(|limit| limit / 2),
            "a share was not returned"
        );
    }

    fn check_death_is_noticed(&mut self, survivor: usize) {
        self.run_until("the peer was killed", |play| play.ended_at.is_some());
        self.simulation.run_for(SECOND);
        let knows = process!(self, survivor, |process| {
            let half = process.half.as_ref();
            half.is_none_or(|half| half.lock().half.common().check().is_err())
        });
        assert!(knows, "a killed peer went unnoticed for a second");
    }

    /// On an idle connection every lane comes back. On a healthy one none was ever fenced.
    fn check_lanes(&mut self) {
        self.run_until("every lane was up again", |play| {
            play.agenda.is_empty()
                && [SENDER, RECEIVER].into_iter().all(|side| {
                    let lanes = process!(play, side, |process| process.lane_stats());
                    play.is_fragile() || lanes.iter().all(|it| it.up && !it.standby || it.spare)
                })
        });
        let lanes = self.simulation.senders[0].lane_stats();
        let fences: u32 = lanes.iter().map(|lane| lane.fences).sum();
        assert!(
            self.has_had_trouble || self.plan.crawls() || fences == 0,
            "{fences} fences without a fault"
        );
        if self.plan.idles && !self.is_fragile() {
            self.simulation.run_for(75 * SECOND);
            self.last_change = self.simulation.now();
            for side in [SENDER, RECEIVER] {
                let lanes = process!(self, side, |process| process.lane_stats());
                let (first, rest) = lanes.split_at(self.plan.widths().least);
                let is_narrow = first.iter().all(|it| it.up) && rest.iter().all(|it| it.spare);
                assert!(is_narrow, "side {side} has long been idle with {lanes:?}");
            }
        }
    }
}

fn play(seed: u64) {
    let mut dice = Dice::new(seed);
    let (plan, receives) = Plan::draw(&mut dice);
    log::info!("{} receives under {plan:?}", receives.len());
    match plan.streams {
        true => Play::<Streams>::new(plan, receives, dice).play(),
        false => Play::<QueuePairs>::new(plan, receives, dice).play(),
    }
}

fn number_from(variable: &str) -> Option<u64> {
    let text = std::env::var(variable).ok()?;
    let number = text.trim().parse();
    Some(number.unwrap_or_else(|_| panic!("{variable}={text:?}: expected a whole number")))
}

#[test]
fn fault_schedules_end_well() {
    if let Some(seed) = number_from("BRAID_SIM_SEED") {
        trace::start();
        return play(seed);
    }
    let count = number_from("BRAID_SIM_SCHEDULES").unwrap_or(QUICK_SCHEDULES);
    let fails = |&seed: &u64| {
        let outcome = catch_unwind(|| play(seed));
        outcome
            .inspect_err(|_| println!("that was seed {seed}"))
            .is_err()
    };
    let workers = std::thread::available_parallelism().map_or(1, usize::from);
    let work = |first: u64| (first..count).step_by(workers).filter(fails).take(10);
    let failed: Vec<u64> = std::thread::scope(|scope| {
        let spawn = |first| scope.spawn(move || work(first).collect::<Vec<_>>());
        let threads: Vec<_> = (0..workers as u64).map(spawn).collect();
        threads
            .into_iter()
            .flat_map(|thread| thread.join().unwrap())
            .collect()
    });
    assert!(
        failed.is_empty(),
        "replay each with BRAID_SIM_SEED: {failed:?}"
    );
    println!("{count} fault schedules passed");
}
