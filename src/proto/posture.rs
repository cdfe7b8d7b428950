//! What a half is waiting for, as far as it can tell by itself.

use super::common::Common;
use super::transport::Lanes;
use super::wiring::SENDER;
use crate::clock::{Nanos, Stamp};
use crate::telemetry::live::Awaited;

#[derive(Clone, Copy, Debug, Default)]
pub struct Posture {
    /// What its oldest request lacks, and since when.
    pub wait: Option<(Awaited, Stamp)>,
    /// When its host last sent, or posted a receive.
    pub acted_at: Stamp,
    /// If the network holds some of its data: the round trip of an empty path, where that is known.
    pub transit: Option<Nanos>,
    /// All that it has delivered.
    pub bytes: u64,
    pub pieces: u64,
    /// For how long none of its lanes has been answered.
    pub blocked_for: Option<Nanos>,
    /// This end's device, and the peer's, has no port.
    pub is_down: [bool; 2],
    pub is_on_standby: bool,
    /// A lane was fenced for a fault, and has no replacement yet.
    pub lacks_lane: bool,
    /// The peer has gone without a goodbye.
    pub is_forsaken: bool,
    pub has_ended: bool,
}

impl Posture {
    /// What best explains a standstill, and for how long it has.
    pub fn awaited(&self) -> Option<(Awaited, Nanos)> {
        let request = self.wait.map(|(what, since)| (what, since.age()));
        match self.blocked_for {
            _ if self.is_forsaken => Some((Awaited::Gone, request.map_or(0, |(_, age)| age))),
            Some(time) => Some((Awaited::Network, time)),
            None => request,
        }
    }
}

impl<L: Lanes> Common<L> {
    /// All but what it has carried.
    pub(super) fn posture(&self, wait: Option<(Awaited, Stamp)>) -> Posture {
        let mut own = self.table.iter().take(self.table.width);
        Posture {
            wait: wait.filter(|_| !self.is_endpoint),
            blocked_for: self.blocked_for(L::now()),
            is_down: [self.side, 1 - self.side].map(|side| self.is_down(side)),
            is_on_standby: !self.borrowed().is_empty(),
            lacks_lane: self.side == SENDER && own.any(|it| it.fences > it.recoveries),
            is_forsaken: self.seems_gone() && !self.has_parted(),
            has_ended: self.ended.is_some(),
            ..Posture::default()
        }
    }
}
