//! A verbs lane is an offer and an answer on the set-up socket.

use std::collections::BTreeMap;
use std::sync::{Arc, Once};

use super::{Builder, Site};
use crate::clock::Nanos;
use crate::connection::Input;
use crate::error::{Result, error};
use crate::setup::wire::{Frame, LaneEnd};
use crate::transport::LaneId;
use crate::transport::verbs::{Lane, LaneAddress, LaneSettings, Resources};

fn built(id: LaneId, lane: Lane, peer: &LaneAddress) -> Input<Lane> {
    if let Some([own, theirs]) = lane.mtu_mismatch(peer) {
        static WARNING: Once = Once::new();
        WARNING.call_once(|| {
            log::warn!(
                "this end's MTU is {own} and a peer's is {theirs} ({peer}); using the smaller"
            )
        });
    }
    let ends = format!("{} to {peer}", lane.address());
    Input::Built(id, lane, ends)
}

pub struct Offerer {
    resources: Arc<Resources>,
    settings: LaneSettings,
    /// Of our device and of the peer's.
    members: [usize; 2],
    /// An offer waits for its answer however long the peer's process takes.
    unanswered: BTreeMap<usize, (LaneEnd, Lane)>,
}

impl Offerer {
    pub fn new(resources: Arc<Resources>, settings: LaneSettings, members: [usize; 2]) -> Self {
        Self {
            resources,
            settings,
            members,
            unanswered: BTreeMap::new(),
        }
    }

    fn take(&mut self, id: LaneId) -> Option<Lane> {
        self.unanswered
            .get(&id.lane)
            .filter(|(offer, _)| offer.id() == id)?;
        self.unanswered.remove(&id.lane).map(|(_, lane)| lane)
    }
}

impl Builder<Lane> for Offerer {
    fn begin(&mut self, id: LaneId, site: &mut Site<Lane>) {
        let [own, theirs] = self.members.map(|members| id.lane % members);
        match Lane::offer(&self.resources, id, own, self.settings) {
            Ok(lane) => {
                let offer = LaneEnd::new(id, theirs, lane.address());
                site.socket.queue(&Frame::Offer(offer));
                self.unanswered.insert(id.lane, (offer, lane));
            }
            Err(why) => site.inputs.push(Input::BuildFailed(id, why)),
        }
    }

    fn on_frame(&mut self, frame: Frame, site: &mut Site<Lane>) {
        match frame {
            Frame::Answer(answer) => {
                let id = answer.id();
                site.inputs.extend(self.take(id).map(
                    |mut lane| match lane.join(&answer.address) {
                        Ok(()) => built(id, lane, &answer.address),
                        Err(why) => Input::BuildFailed(id, why),
                    },
                ));
            }
            Frame::Decline(id, why) => {
                site.inputs.extend(
                    self.take(id)
                        .map(|_| Input::BuildFailed(id, error!(Remote, "the peer says: {why}"))),
                );
            }
            _ => {}
        }
    }

    fn advance(&mut self, site: &mut Site<Lane>) -> Option<Nanos> {
        if site.socket.renewed {
            self.unanswered
                .values()
                .for_each(|(offer, _)| site.socket.queue(&Frame::Offer(*offer)));
        }
        None
    }
}

pub struct Answerer {
    resources: Arc<Resources>,
    settings: LaneSettings,
    /// Each lane's latest epoch and what was said to it, in case its offer is repeated.
    replies: Vec<Option<(u32, Frame)>>,
}

impl Answerer {
    pub fn new(resources: Arc<Resources>, settings: LaneSettings, lanes: usize) -> Self {
        Self {
            resources,
            settings,
            replies: vec![None; lanes],
        }
    }

    fn answer(&self, offer: &LaneEnd, site: &mut Site<Lane>) -> Result<Frame> {
        let (id, member) = (offer.id(), offer.for_member.get() as usize);
        let lane = Lane::answer(&self.resources, id, member, self.settings, &offer.address)?;
        let answer = LaneEnd::new(id, 0, lane.address());
        site.inputs.push(built(id, lane, &offer.address));
        Ok(Frame::Answer(answer))
    }
}

impl Builder<Lane> for Answerer {
    fn on_frame(&mut self, frame: Frame, site: &mut Site<Lane>) {
        let Frame::Offer(offer) = frame else { return };
        let id = offer.id();
        match self.replies.get(id.lane) {
            Some(Some((epoch, reply))) if *epoch == id.epoch => site.socket.queue(reply),
            Some(latest) if latest.as_ref().is_none_or(|(epoch, _)| *epoch < id.epoch) => {
                let reply = self
                    .answer(&offer, site)
                    .unwrap_or_else(|why| Frame::Decline(id, why.to_string()));
                site.socket.queue(&reply);
                self.replies[id.lane] = Some((id.epoch, reply));
            }
            _ => {}
        }
    }
}
