//! What a seed decides: a fabric, a connection, its messages, and what goes wrong.

use std::rc::Rc;

use super::dice::Dice;
use super::hosts::{Habits, LARGEST, Parcel};
use super::network::{Fabric, Fault, Path};
use super::world::Polling;
use crate::clock::{MICROSECOND, MILLISECOND, Nanos, SECOND};
use crate::limits::{MAX_GROUP, MAX_LANES};
use crate::proto::Wiring;
use crate::schedule::Widths;
use crate::settings::{Settings, Transport};

/// Longer than all passing troubles of a plan together.
pub const OUTAGE_TIMEOUT: Nanos = 40 * SECOND;

/// Something that passes, or that leaves a way round.
#[derive(Clone, Copy, Debug)]
pub enum Trouble {
    Path(usize, Fault),
    /// A path's packets arrive this much later.
    Delay(usize, Nanos),
    Slowdown(usize),
    /// An error completion or a reset, on this lane and side.
    Broken(usize, usize),
    /// Every path is silent. The socket may be too, and the ports may say so.
    Outage {
        socket: bool,
        port_event: bool,
    },
    /// A member of this side passes nothing. A verbs port may say so.
    Nic {
        side: usize,
        member: usize,
        port_event: bool,
    },
    SocketCut,
    SocketReset,
    /// This side runs out of what lanes are made of, and so calls extra ones in.
    Shortage(usize),
    /// This side's process, monitor and all.
    Stopped(usize),
}

/// Something that the connection does not survive. The number is a side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Close(usize),
    Deregister(usize),
    Kill(usize),
    /// Every path is dead for good, and perhaps the socket.
    Blackout {
        socket: bool,
    },
}

#[derive(Clone, Copy, Debug)]
pub enum Deed {
    Begin(Trouble),
    End(Trouble),
    Finish(Ending),
}

/// Timed from when the receiver has finished `after` receives, so that it meets traffic.
#[derive(Clone, Copy, Debug)]
pub struct Cue {
    pub after: usize,
    pub delay: Nanos,
    pub deed: Deed,
}

#[derive(Debug)]
pub struct Plan {
    pub streams: bool,
    pub lanes: usize,
    /// If the settings allow.
    is_on_demand: bool,
    /// How many lanes each side's system allows.
    pub limits: [usize; 2],
    /// Hosts that stay do so for long enough that lanes are given back.
    pub idles: bool,
    pub settings: Vec<(&'static str, &'static str)>,
    pub fabric: Fabric,
    /// Of each side.
    pub standbys: [usize; 2],
    /// The sides whose own NIC dies for good.
    pub bereaved: [bool; 2],
    pub polling: Polling,
    pub habits: [Habits; 2],
    /// Whether each host keeps its half open when it is done.
    pub lingers: [bool; 2],
    pub cues: Vec<Cue>,
    pub ending: Option<Ending>,
}

impl Plan {
    /// Also returns the receives.
    pub fn draw(dice: &mut Dice) -> (Self, Rc<[Vec<Parcel>]>) {
        let streams = dice.one_in(2);
        let lanes = match dice.one_in(150) {
            true => MAX_LANES,
            false => 1 + dice.below(8),
        };
        // Lanes that are busy for long enough are replaced for being slow.
        let is_laden = dice.one_in(16);
        // Like messages on like paths go untimed.
        let is_steady = !streams && !is_laden && dice.one_in(8);
        let receives = match is_steady {
            true => steady_receives(),
            false => draw_receives(dice, streams, is_laden),
        };
        let mut plan = Self {
            streams,
            lanes,
            is_on_demand: lanes < MAX_LANES && !dice.one_in(4),
            limits: [(); 2].map(|()| dice.pick(&[4, 12, 1 << 16, 1 << 16, 1 << 16, 1 << 16])),
            idles: dice.one_in(4),
            settings: draw_settings(dice),
            fabric: draw_fabric(dice, lanes, streams, is_laden),
            standbys: dice.pick(&[
                [0, 0],
                [0, 0],
                [0, 0],
                [1, 1],
                [3, 3],
                [2, 0],
                [0, 1],
                [1, 3],
            ]),
            bereaved: [false; 2],
            polling: Polling {
                latency: dice.spread(100, 20 * MICROSECOND),
                absence: dice.pick(&[0, 0, 50 * MICROSECOND, 3 * MILLISECOND]),
            },
            habits: [(); 2].map(|()| Habits {
                in_flight: dice.pick(&[1, 2, 8, 8, 32, 256]),
                tests_any: dice.one_in(3),
                naps: dice.pick(&[4, 30, 1000]).max(receives.len() / 12),
                longest_nap: dice.pick(&[MILLISECOND, 50 * MILLISECOND, SECOND]),
            }),
            lingers: dice.pick(&[
                [false; 2],
                [false; 2],
                [true, false],
                [false, true],
                [true; 2],
            ]),
            cues: Vec::new(),
            ending: None,
        };
        if is_steady {
            plan.fabric.paths = vec![Path::new(250.0, MICROSECOND); lanes];
            plan.polling.absence = 0;
        }
        if is_laden || is_steady {
            plan.settings[0].1 = "adaptive";
            plan.fabric.hashed = is_laden;
            for habits in &mut plan.habits {
                habits.in_flight = habits.in_flight.max(32);
            }
        }
        if lanes == MAX_LANES || !Settings::with(&plan.settings).0.failover {
            plan.standbys = [0; 2];
        }
        plan.fabric.nics.places = plan.wiring().places;
        plan.fabric.nics.has_rails = dice.one_in(2);
        plan.draw_deaths(dice, receives.len());
        plan.draw_cues(dice, receives.len());
        (plan, receives)
    }

    /// A laden connection on streams goes on to try more than its usual `lanes`.
    pub fn widths(&self) -> Widths {
        let settings = Settings::with(&self.settings).0;
        let most = self.lanes << u32::from(self.streams);
        match self.is_on_demand && settings.has_lanes_on_demand(Transport::Tcp) {
            true => Widths::on_demand(self.lanes.div_ceil(4), self.lanes, most),
            false => Widths::fixed(self.lanes),
        }
    }

    pub fn wiring(&self) -> Wiring {
        Wiring::plain(self.widths().places, self.standbys)
    }

    /// Own NICs that never come back, where a standby leaves a way round. Some die before set-up.
    fn draw_deaths(&mut self, dice: &mut Dice, receives: usize) {
        let can_move = self.standbys.map(|count| count > 0);
        let has_way =
            |side: usize| can_move[side] && (can_move[1 - side] || !self.fabric.nics.has_rails);
        self.bereaved = [0, 1].map(|side| has_way(side) && dice.one_in(3));
        let after = dice.below(receives);
        for side in (0..2).filter(|&side| self.bereaved[side]) {
            let (member, port_event) = (0, dice.one_in(2));
            let deed = Deed::Begin(Trouble::Nic {
                side,
                member,
                port_event,
            });
            let delay = dice.spread(100, 200 * MILLISECOND);
            self.fabric.nics.dead[side] |= u8::from(dice.one_in(6));
            self.cues.push(Cue { after, delay, deed });
        }
    }

    /// Whether a lane may get under 0.5 MB/s. A 16 KiB piece then outlasts the patience of verbs,
    /// and nothing tells the lane from a dead one.
    pub fn crawls(&self) -> bool {
        let mut paths = self.fabric.paths.iter();
        paths.any(|path| path.rate < 0.5 * self.lanes as f64)
    }

    fn draw_cues(&mut self, dice: &mut Dice, receives: usize) {
        let mut moment = (0, 0);
        let mut next_moment = |dice: &mut Dice, is_first: bool| {
            moment = match is_first || dice.one_in(3) {
                // Often at the very end, where it meets the close.
                true if dice.one_in(4) => (receives.saturating_sub(1 + dice.below(3)), 0),
                true => (dice.below(receives), 0),
                false => (
                    moment.0,
                    moment.1 + dice.spread(50 * MICROSECOND, SECOND / 2),
                ),
            };
            (moment.0, moment.1 + dice.spread(100, 100 * MICROSECOND))
        };
        let mut may_be_long = true;
        for index in 0..dice.pick(&[0, 1, 1, 2, 2, 3, 4, 6]) {
            let trouble = self.draw_trouble(dice);
            let (after, mut delay) = next_moment(dice, index == 0);
            let flaps = dice.pick(&[1, 1, 1, 1, 5]);
            for _ in 0..flaps {
                let duration = match trouble {
                    Trouble::Stopped(_) if dice.one_in(30) => 60 * SECOND,
                    _ if dice.one_in(25) && std::mem::take(&mut may_be_long) => 12 * SECOND,
                    _ => dice.spread(MILLISECOND, 2 * SECOND / flaps),
                };
                for deed in [Deed::Begin(trouble), Deed::End(trouble)] {
                    self.cues.push(Cue { after, delay, deed });
                    delay += duration;
                }
                delay -= duration - duration.min(SECOND);
            }
        }
        if dice.one_in(4) {
            let side = dice.below(2);
            let ending = match dice.below(16) {
                0 => Ending::Blackout { socket: side == 0 },
                1..6 => Ending::Close(side),
                6..11 => Ending::Deregister(side),
                _ => Ending::Kill(side),
            };
            let (after, delay) = next_moment(dice, self.cues.is_empty());
            let deed = Deed::Finish(ending);
            self.cues.push(Cue { after, delay, deed });
            self.ending = Some(ending);
        }
        self.cues.sort_by_key(|cue| std::cmp::Reverse(cue.after));
    }

    fn draw_trouble(&self, dice: &mut Dice) -> Trouble {
        // Credits start on the first.
        let path = dice.below(self.fabric.paths.len()) * usize::from(!dice.one_in(3));
        let side = dice.below(2);
        let member = dice.below(1 + self.standbys[side]) * dice.below(2);
        if self.standbys != [0; 2] && dice.one_in(2) && (member > 0 || !self.bereaved[side]) {
            let port_event = dice.one_in(2);
            return Trouble::Nic {
                side,
                member,
                port_event,
            };
        }
        match dice.below(18) {
            0 | 1 => Trouble::Path(path, Fault::Silent),
            2 | 3 => Trouble::Path(path, Fault::LosesAcknowledgements),
            4 | 5 => Trouble::Path(path, Fault::LosesTowards(side)),
            6 => Trouble::Path(path, Fault::SilentAfter(dice.below(12) as u32)),
            7 | 8 => Trouble::Delay(path, dice.spread(10 * MILLISECOND, SECOND)),
            9 => Trouble::Slowdown(path),
            10 | 11 => Trouble::Broken(dice.below(self.lanes), side),
            12 => Trouble::Outage {
                socket: dice.one_in(2),
                port_event: dice.one_in(2),
            },
            13 => Trouble::SocketCut,
            14 => Trouble::SocketReset,
            15 => Trouble::Stopped(side),
            _ => Trouble::Shortage(side),
        }
    }
}

fn draw_settings(dice: &mut Dice) -> Vec<(&'static str, &'static str)> {
    let policy = dice.pick(&["adaptive", "adaptive", "cast", "even"]);
    let mut settings = vec![("NCCL_BRAID_POLICY", policy)];
    if dice.one_in(2) {
        settings.push(("NCCL_IB_SPLIT_DATA_ON_QPS", "1"));
        settings.push(("NCCL_IB_QP_SCHED_SPLIT_DATA_MIN", "256"));
    }
    if dice.one_in(40) {
        settings.push(("NCCL_BRAID_FAILOVER", "0"));
    }
    settings
}

fn draw_fabric(dice: &mut Dice, lanes: usize, streams: bool, is_laden: bool) -> Fabric {
    let paths = dice.pick(&[1, 2, 4, lanes.min(8), lanes.min(8)]);
    let (rate, delay) = (dice.spread(200, 50_000), dice.spread(1000, 100_000));
    let rate = if is_laden { 8 } else { rate };
    let path = |_| Path::new((rate / dice.pick(&[1, 1, 2, 8])) as f64, delay);
    Fabric {
        paths: (0..paths).map(path).collect(),
        funnel: None,
        hashed: dice.one_in(2),
        burst: dice.pick(&[2048, 8192, 32768]),
        retry_time: match streams {
            true => 200 * MILLISECOND,
            false => dice.pick(&[MILLISECOND, 67 * MILLISECOND, 4295 * MILLISECOND]),
        },
        socket_buffer: dice.pick(&[4 << 10, 64 << 10, 1 << 20]),
        failing_builds: 0,
        command_time: match streams {
            true => 0,
            false => dice.pick(&[0, MILLISECOND / 2, 2 * MILLISECOND, 50 * MILLISECOND]),
        },
        apart_above: dice.pick(&[8192, u32::MAX]),
        nics: Default::default(),
    }
}

fn steady_receives() -> Rc<[Vec<Parcel>]> {
    let parcel = |number| Parcel {
        number,
        tag: 0,
        size: 4096,
        room: 4096,
    };
    (1..=600).map(|number| vec![parcel(number)]).collect()
}

fn draw_receives(dice: &mut Dice, streams: bool, is_laden: bool) -> Rc<[Vec<Parcel>]> {
    // The long runs go round the ring of credits, and past the wrap of their numbers.
    let (count, largest) = match dice.one_in(10) {
        _ if is_laden => (500, 16 << 10),
        true => (520 + dice.below(300), dice.pick(&[256, 1024])),
        false => (1 + dice.below(50), dice.pick(&[4096, 40_000, LARGEST])),
    };
    let (widest, tags) = dice.pick(&[(1, 1), (1, 1), (1, 3), (3, 2), (MAX_GROUP, MAX_GROUP)]);
    let widest = if count >= 500 { widest.min(2) } else { widest };
    let mut number = 0;
    let mut parcel = |dice: &mut Dice| {
        let room = match dice.below(12) {
            0 => 0,
            1..5 => largest - dice.below(200) as u32,
            _ => dice.spread(16, largest.into()) as u32,
        };
        let size = match dice.below(12) {
            0 => 0,
            1 | 2 => dice.below(room as usize + 1) as u32,
            // Verbs shortens it.
            3 if !streams => (room + 1000).min(LARGEST),
            _ => room,
        };
        number += 1;
        Parcel {
            number,
            tag: dice.below(tags) as i32 - 1,
            size,
            room,
        }
    };
    let receive = |_| (0..=dice.below(widest)).map(|_| parcel(dice)).collect();
    (0..count).map(receive).collect()
}
