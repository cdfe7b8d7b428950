//! How a lane's life ends: giving it up, and what the receiver then says of it.

use super::{Life, Phase, RETRY_LIMIT, Recovery, STABLE};
use crate::clock::{MILLISECOND, Nanos, SECOND};
use crate::connection::Common;
use crate::connection::pacing::{Repeat, backoff};
use crate::connection::send::traffic::Traffic;
use crate::error::error;
use crate::transport::{Note, Parting, SendLanes};

/// The longest that a flapping lane is kept down.
const HOLD_DOWN_LIMIT: Nanos = 16 * SECOND;

/// The least time between warnings about one lane.
const WARNING_PACE: Nanos = 60 * SECOND;

/// So many failed attempts in a row are worth a line in the log.
const PERSISTENT_FAILURES: u32 = 6;

impl Recovery {
    pub(super) fn on_note<L: SendLanes>(
        &mut self,
        note: Note,
        common: &mut Common<L>,
        traffic: &mut Traffic,
        now: Nanos,
    ) {
        match note {
            Note::Final(id, pieces) => self.lanes[id.lane].last_count = Some((id.epoch, pieces)),
            Note::Goodbye(parting) => self.on_goodbye(parting, common, traffic, now),
            Note::Farewell => common.on_farewell(),
            _ if common.ended.is_some() => {}
            _ if note
                .subject()
                .is_some_and(|id| self.lanes[id.lane].epoch != id.epoch) => {}
            Note::Ready(id) => match &mut self.lanes[id.lane].phase {
                Phase::Probing { ready, .. } => *ready = true,
                Phase::Up { .. } => common.say(Note::Open(id)),
                _ => {}
            },
            Note::Suspect(id) => self.give_up(
                id.lane,
                "the receiver found it dead".into(),
                common,
                traffic,
                now,
            ),
            Note::Count(id, pieces) if matches!(self.lanes[id.lane].phase, Phase::Fencing(_)) => {
                self.on_count(id.lane, pieces, common, traffic, now);
            }
            Note::Count(..) | Note::Open(_) | Note::Fence(..) | Note::Nudge => {}
        }
    }

    /// Sends whose acknowledgement was lost still finish, by the receiver's last counts.
    fn on_goodbye<L: SendLanes>(
        &mut self,
        parting: Parting,
        common: &mut Common<L>,
        traffic: &mut Traffic,
        now: Nanos,
    ) {
        if common.ended.is_some() {
            common.on_goodbye(parting);
            return;
        }
        // On a lane the goodbye can overtake them. It will be repeated.
        if self.lanes.iter().any(|life| life.last_count.is_none()) {
            return;
        }
        let error = common.on_goodbye(parting);
        traffic.advance(&mut common.lanes, false);
        common.break_down(error);
        for (lane, life) in self.lanes.iter().enumerate() {
            if let Some((_, pieces)) = life.last_count.filter(|&(epoch, _)| epoch == life.epoch) {
                // More may have been acknowledged than the receiver had polled, or the lane was
                // already settled by a fence.
                let _ = traffic.accept_count(lane, pieces, now);
            }
        }
    }

    fn on_count<L: SendLanes>(
        &mut self,
        lane: usize,
        pieces: u64,
        common: &mut Common<L>,
        traffic: &mut Traffic,
        now: Nanos,
    ) {
        let name = &common.config.name;
        if let Err([known, posted]) = traffic.accept_count(lane, pieces, now) {
            common.break_down(error!(
                Remote,
                "{name}: the peer counts {pieces} pieces on lane {lane}, but {known} were acknowledged and \
                 {posted} sent; its NIC may have lost data"
            ));
            return;
        }
        let resent = traffic.evacuate(lane);
        let life = &mut self.lanes[lane];
        life.follows_fault = !std::mem::take(&mut life.retiring);
        if !life.follows_fault {
            log::info!(
                "{name}: lane {lane} stays slow, and is replaced in the hope of another path"
            );
            life.phase = Phase::Down {
                since: now,
                until: now,
            };
            return;
        }
        traffic.stats_mut(lane).fences += 1;
        traffic.scheduler.on_fault(now);
        let level = match life.warned {
            Some(warned) if now < warned + WARNING_PACE => log::Level::Info,
            _ => {
                life.warned = Some(now);
                log::Level::Warn
            }
        };
        let Life { ends, evidence, .. } = &life;
        log::log!(
            level,
            "{name}: lane {lane} ({ends}) was fenced: {evidence}; {resent} bytes go again on other lanes, \
             and it will be replaced"
        );
        let hold_down = if life.flaps == 0 {
            0
        } else {
            backoff(50 * MILLISECOND, life.flaps, HOLD_DOWN_LIMIT)
        };
        life.phase = Phase::Down {
            since: now,
            until: now + hold_down,
        };
    }

    /// Starts the fence of a lane that is up, or drops one that never was.
    pub(super) fn give_up<L: SendLanes>(
        &mut self,
        lane: usize,
        evidence: String,
        common: &mut Common<L>,
        traffic: &mut Traffic,
        now: Nanos,
    ) {
        let life = &mut self.lanes[lane];
        match life.phase {
            Phase::Probing { .. } => {
                let evidence = format!("{evidence} ({})", life.ends);
                self.abandon(lane, evidence, common, now);
            }
            Phase::Up { since } => {
                if let Some(error) = common.unrecoverable(lane, &evidence, false) {
                    common.break_down(error);
                    return;
                }
                life.retiring &= traffic.pieces_on(lane) == 0;
                let flapped = life.follows_fault && !life.retiring && now < since + STABLE;
                life.flaps = if flapped { life.flaps + 1 } else { 0 };
                (life.phase, life.evidence) = (Phase::Fencing(Repeat::default()), evidence);
                common.up.remove(lane);
                traffic.scheduler.exclude(lane);
                common.lanes.stop(lane);
            }
            _ => {}
        }
    }

    pub(super) fn abandon<L: SendLanes>(
        &mut self,
        lane: usize,
        evidence: String,
        common: &mut Common<L>,
        now: Nanos,
    ) {
        common.discard(lane);
        let life = &mut self.lanes[lane];
        life.phase = Phase::Down {
            since: now,
            until: now + backoff(10 * MILLISECOND, life.failures, RETRY_LIMIT),
        };
        life.failures += 1;
        if life.failures == PERSISTENT_FAILURES {
            log::info!(
                "{}: lane {lane} cannot be rebuilt yet: {evidence}",
                common.config.name
            );
        }
        life.evidence = evidence;
        self.failed = Some((self.failed.map_or(now, |(first, ..)| first), now, lane));
    }
}
