//! Which NICs are unfit for lanes, and what the log is told of them.

use super::Common;
use crate::clock::{Nanos, SECOND};
use crate::lane_set::LaneSet;
use crate::proto::events::Output;
use crate::proto::transport::Lanes;
use crate::proto::wiring::{Members, Nics, RECEIVER, SENDER};
use crate::telemetry::bulletin;

/// Before this, a port may only be paused, and standbys may yet get through.
pub const WARNING_DELAY: Nanos = SECOND;

#[derive(Default)]
pub struct Fitness {
    /// By side. A receiver does not hear of the sender's.
    unfit: [Members; 2],
    /// The places that can have lanes.
    pub places: LaneSet,
    /// When that last changed.
    pub changed_at: Nanos,
    /// The subjects that this half has called broken, each with its members of this end.
    told: Vec<(String, Members)>,
}

impl Fitness {
    pub fn new(places: usize) -> Self {
        Self {
            places: LaneSet::all(places),
            ..Self::default()
        }
    }
}

impl<L: Lanes> Common<L> {
    pub(in crate::proto) fn unfit(&self, side: usize) -> Members {
        self.fitness.unfit[side]
    }

    pub(in crate::proto) fn set_unfit(&mut self, side: usize, members: Members, now: Nanos) {
        if std::mem::replace(&mut self.fitness.unfit[side], members) != members {
            self.fitness.changed_at = now;
            if self.config.failover {
                self.fitness.places = self.config.wiring.fit(self.fitness.unfit);
            }
        }
    }

    /// The known places that can have none.
    pub(in crate::proto) fn review_members(&mut self, now: Nanos) -> LaneSet {
        self.set_unfit(self.side, self.lanes.unfit_members(), now);
        LaneSet::all(self.table.known()).without(self.fitness.places)
    }

    /// Whether every member of that end's device is known to be down.
    pub(in crate::proto) fn is_down(&self, side: usize) -> bool {
        self.unfit(side).trailing_ones() as usize >= self.config.wiring.ends[side].own
    }

    pub(in crate::proto) fn raise_alarm(&mut self, now: Nanos) {
        if self.config.alarm.raise(now) {
            self.outputs.push(Output::Alarm);
        }
    }

    pub(in crate::proto) fn borrowed(&self) -> LaneSet {
        self.table.up().shared_with(self.table.standbys())
    }

    /// Warns of this end's ports that are down, and tells of whatever is back.
    pub(in crate::proto) fn tell_of_ports(&mut self, now: Nanos) {
        let (side, unfit) = (self.side, self.unfit(self.side));
        let Nics {
            host, device, own, ..
        } = &self.config.wiring.ends[side];
        if unfit == 0 && self.fitness.told.is_empty() {
            return;
        } else if self.is_down(side) {
            return self.tell_of_device(side, "went down", now);
        }
        let ports = device.split('+').take(*own).enumerate();
        for (member, port) in ports.filter(|(member, _)| unfit >> member & 1 != 0) {
            let port = format!("{host}/{port}");
            if self.fitness.tell(&port, 1 << member, now) {
                log::warn!("{port} went down; its connections use their device's other ports");
            }
        }
        if !self.table.up().is_empty() && self.borrowed().is_empty() {
            let told = &mut self.fitness.told;
            for (subject, _) in told.extract_if(.., |(_, members)| *members & unfit == 0) {
                if bulletin::is_newly_mended(&subject, now) {
                    log::info!("{subject} is back, and carries its own traffic");
                }
            }
        }
    }

    /// That end's device has failed, as `how` says.
    pub(in crate::proto) fn tell_of_device(&mut self, side: usize, how: &str, now: Nanos) {
        let is_borrowing = !self.borrowed().is_empty();
        let is_trying = !self.fit_standbys(side).is_empty() && !is_borrowing;
        let subject = self.device_name(side);
        if is_trying && now < self.fitness.changed_at + WARNING_DELAY
            || !self.fitness.tell(&subject, 0, now)
        {
            return;
        }
        let standbys = self.fit_standbys(side).join(", ");
        let why = self
            .lanes
            .why_barred()
            .unwrap_or(self.config.why_no_standby);
        match () {
            _ if is_borrowing => log::warn!("{subject} {how}; standing in for it: {standbys}"),
            _ if is_trying => log::warn!(
                "{subject} {how}, and its connections wait: no standby has got through ({standbys})"
            ),
            _ => log::warn!(
                "{subject} {how}, and its connections wait: it has no standby, since {why}"
            ),
        }
    }

    /// Both ends have moved, so either may be to blame.
    pub(in crate::proto) fn tell_of_rail(&mut self, now: Nanos) {
        let own = self.device_name(SENDER);
        if self.fitness.tell(&format!("the rail of {own}"), 0, now) {
            log::warn!(
                "{own} gets no answer from {}; standing in for it: {}",
                self.device_name(RECEIVER),
                self.fit_standbys(SENDER).join(", ")
            );
        }
    }

    fn device_name(&self, side: usize) -> String {
        let Nics { host, device, .. } = &self.config.wiring.ends[side];
        format!("{host}/{device}")
    }

    fn fit_standbys(&self, side: usize) -> Vec<&str> {
        let Nics { own, standbys, .. } = &self.config.wiring.ends[side];
        let all = standbys.iter().zip(*own..);
        let fit = all.filter(|(_, member)| self.unfit(side) >> member & 1 == 0);
        fit.map(|(name, _)| name.as_str()).collect()
    }
}

impl Fitness {
    /// Returns whether it is news.
    fn tell(&mut self, subject: &str, members: Members, now: Nanos) -> bool {
        if self.told.iter().all(|(other, _)| other != subject) {
            self.told.push((subject.into(), members));
        }
        bulletin::is_newly_broken(subject, now)
    }
}
