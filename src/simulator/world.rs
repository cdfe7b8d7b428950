//! The virtual clock, what is due on it, and all that lies outside the two halves.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use super::dice::Dice;
use super::firmware::Firmware;
use super::loans::Loans;
use super::network::{Fabric, Signal, Wire};
use super::socket::Socket;
use crate::clock::{MICROSECOND, Nanos, SECOND, VIRTUAL_TIME};
pub use crate::harness::connection::{RECEIVER, SENDER};
use crate::verbs::model::ModelNic;

/// A real clock never reads 0.
pub const DAWN: Nanos = 1000 * SECOND;

pub type Shared = Rc<RefCell<World>>;

/// One half of one connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub connection: usize,
    pub side: usize,
}

impl Place {
    pub fn peer(self) -> Self {
        Self {
            side: 1 - self.side,
            ..self
        }
    }
}

/// The two threads that call a half.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Thread {
    Host,
    Monitor,
}

enum Event {
    Wire(usize, usize, Signal),
    Wake(Place, Thread),
}

/// How promptly a waiting host sees what has happened.
#[derive(Clone, Copy, Debug)]
pub struct Polling {
    pub latency: Nanos,
    /// The longest that it looks away, which it does for about half of the time. 0 is never.
    pub absence: Nanos,
}

impl Polling {
    pub const STEADY: Self = Self {
        latency: MICROSECOND / 4,
        absence: 0,
    };
}

/// What the world keeps for a half.
#[derive(Default)]
pub struct Node {
    /// `None` on TCP.
    pub nic: Option<Rc<ModelNic>>,
    /// The monitor has more than a timer to wake for.
    pub signalled: bool,
    alarms: [Option<Nanos>; 2],
    away_until: Nanos,
    present_until: Nanos,
}

pub struct World {
    pub now: Nanos,
    pub dice: Dice,
    pub fabric: Fabric,
    pub firmware: [Firmware; 2],
    pub wires: Vec<Wire>,
    pub sockets: Vec<Socket>,
    /// `None` if only sizes travel, and no bytes.
    pub loans: Option<Loans>,
    pub polling: Polling,
    nodes: Vec<[Node; 2]>,
    /// By time, and then in the order of scheduling.
    agenda: BTreeMap<(Nanos, u64), Event>,
    serial: u64,
}

impl World {
    pub fn new(dice: Dice, fabric: Fabric) -> Self {
        VIRTUAL_TIME.set(Some(DAWN));
        Self {
            now: DAWN,
            dice,
            fabric,
            firmware: Default::default(),
            wires: Vec::new(),
            sockets: Vec::new(),
            loans: None,
            polling: Polling::STEADY,
            nodes: Vec::new(),
            agenda: BTreeMap::new(),
            serial: 0,
        }
    }

    pub fn add_connection(&mut self) -> usize {
        self.nodes.push(Default::default());
        let delay = self.dice.spread(20 * MICROSECOND, 500 * MICROSECOND);
        self.sockets.push(Socket::new(delay));
        self.nodes.len() - 1
    }

    pub fn node(&mut self, place: Place) -> &mut Node {
        &mut self.nodes[place.connection][place.side]
    }

    fn set_time(&mut self, time: Nanos) {
        self.now = time;
        VIRTUAL_TIME.set(Some(time));
    }

    /// A port of the half's NIC has changed its state.
    pub fn port_event(&mut self, place: Place) {
        (self.node(place).nic.as_ref()).inspect(|nic| nic.port_changes.update(|count| count + 1));
        self.stir_monitor(place);
    }

    fn schedule(&mut self, time: Nanos, event: Event) {
        self.serial += 1;
        self.agenda.insert((time, self.serial), event);
    }

    pub fn signal(&mut self, time: Nanos, wire: usize, side: usize, signal: Signal) {
        self.schedule(time, Event::Wire(wire, side, signal));
    }

    /// Only a thread's earliest alarm is kept, so it sets the next each time it runs.
    pub fn wake(&mut self, place: Place, thread: Thread, time: Nanos) {
        let time = time.max(self.now);
        let alarm = &mut self.node(place).alarms[thread as usize];
        if alarm.is_none_or(|alarm| time < alarm) {
            *alarm = Some(time);
            self.schedule(time, Event::Wake(place, thread));
        }
    }

    /// There is something for the host to find when it next polls.
    pub fn stir_host(&mut self, place: Place) {
        self.wake(place, Thread::Host, self.now + self.polling.latency);
    }

    pub fn stir_monitor(&mut self, place: Place) {
        self.node(place).signalled = true;
        let latency = self.dice.spread(10 * MICROSECOND, 200 * MICROSECOND);
        self.wake(place, Thread::Monitor, self.now + latency);
    }

    /// When a host that is looking away comes back.
    fn host_return(&mut self, place: Place) -> Option<Nanos> {
        let (now, longest) = (self.now, self.polling.absence);
        if longest > 0 && now >= self.node(place).present_until {
            let [away, present] = [(); 2].map(|()| self.dice.below(longest as usize) as Nanos);
            let node = self.node(place);
            (node.away_until, node.present_until) = (now + away, now + away + present + 1);
        }
        Some(self.node(place).away_until).filter(|&back| back > now)
    }

    /// Runs the network until a thread is due, or else to `limit`.
    pub fn next_thread(&mut self, limit: Nanos) -> Option<(Place, Thread)> {
        while let Some(due) = self.agenda.first_entry().filter(|due| due.key().0 <= limit) {
            let ((time, _), event) = due.remove_entry();
            self.set_time(time);
            match event {
                Event::Wire(wire, side, signal) => self.on_signal(wire, side, signal),
                Event::Wake(place, thread) => {
                    let alarm = &mut self.node(place).alarms[thread as usize];
                    if alarm.take_if(|alarm| *alarm == time).is_none() {
                        continue;
                    }
                    match (thread == Thread::Host).then(|| self.host_return(place)) {
                        Some(Some(back)) => self.wake(place, thread, back),
                        _ => return Some((place, thread)),
                    }
                }
            }
        }
        self.set_time(self.now.max(limit));
        None
    }
}
