//! A verbs lane is an offer and an answer on the set-up socket.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Once};

use super::{Builder, Site};
use crate::clock::{MILLISECOND, Nanos};
use crate::connection::Input;
use crate::error::{Error, error};
use crate::settings::Settings;
use crate::setup::device::Plan;
use crate::setup::wire::{Frame, LaneEnd};
use crate::transport::LaneId;
use crate::transport::verbs::{Lane, LaneAddress, Resources, Service};

/// Why a lane could not be joined, and whether the settings say to try again.
struct Setback {
    why: Error,
    passing: bool,
}

fn join(lane: &mut Lane, peer: &LaneAddress) -> Result<(), Setback> {
    lane.join(peer).map_err(|cause| Setback {
        // On RoCE, joining times out if the peer's address cannot be resolved.
        passing: cause.kind() == io::ErrorKind::TimedOut || lane.port().settings.join_retries_all,
        why: error!(
            System,
            "cannot connect a queue pair on {} to {peer}: {cause}",
            lane.port()
        ),
    })
}

fn built(id: LaneId, lane: Lane, peer: &LaneAddress) -> Input<Lane> {
    let own = lane.address();
    if own.mtu_bytes() != peer.mtu_bytes() {
        static WARNING: Once = Once::new();
        WARNING.call_once(|| {
            log::warn!(
                "the MTUs of this end ({own}) and of a peer ({peer}) differ; using the smaller"
            )
        });
    }
    Input::Built(id, lane, format!("{own} to {peer}"))
}

/// An offer waits for its answer however long the peer's process takes.
struct Offer {
    end: LaneEnd,
    lane: Lane,
    setbacks: u32,
    /// When to make it again.
    again: Option<Nanos>,
}

pub struct Offerer {
    resources: Arc<Resources>,
    settings: Arc<Settings>,
    service: Service,
    plan: Plan,
    offers: BTreeMap<usize, Offer>,
}

impl Offerer {
    pub fn new(
        resources: Arc<Resources>,
        settings: Arc<Settings>,
        traffic_class: Option<u8>,
        plan: Plan,
    ) -> Self {
        Self {
            resources,
            service: Service::of_sender(&settings, traffic_class),
            settings,
            plan,
            offers: BTreeMap::new(),
        }
    }

    fn settle(
        &mut self,
        id: LaneId,
        site: &mut Site<Lane>,
        attempt: impl FnOnce(&mut Lane) -> Result<LaneAddress, Setback>,
    ) {
        let Some(mut offer) = self.offers.remove(&id.lane) else {
            return;
        };
        if offer.end.id() == id && offer.again.is_none() {
            match attempt(&mut offer.lane) {
                Ok(peer) => return site.inputs.push(built(id, offer.lane, &peer)),
                Err(Setback { passing: true, .. })
                    if offer.setbacks < self.settings.join_retries =>
                {
                    offer.setbacks += 1;
                    offer.again = Some(
                        site.now
                            + u64::from(offer.setbacks)
                                * self.settings.join_pause_millis
                                * MILLISECOND,
                    );
                }
                Err(Setback { why, .. }) => return site.inputs.push(Input::BuildFailed(id, why)),
            }
        }
        self.offers.insert(id.lane, offer);
    }
}

impl Builder<Lane> for Offerer {
    fn begin(&mut self, id: LaneId, site: &mut Site<Lane>) {
        let [own, theirs] = self.plan[id.lane];
        match Lane::for_sender(&self.resources, id, own, self.service) {
            Ok(lane) => {
                let end = LaneEnd::new(id, theirs, lane.address());
                site.socket.queue(&Frame::Offer(end));
                self.offers.insert(
                    id.lane,
                    Offer {
                        end,
                        lane,
                        setbacks: 0,
                        again: None,
                    },
                );
            }
            Err(why) => site.inputs.push(Input::BuildFailed(id, why)),
        }
    }

    fn on_frame(&mut self, frame: Frame, site: &mut Site<Lane>) {
        match frame {
            Frame::Answer(answer) => self.settle(answer.id(), site, |lane| {
                join(lane, &answer.address).map(|()| answer.address)
            }),
            Frame::Decline { id, passing, why } => {
                self.settle(id, site, |_| {
                    Err(Setback {
                        why: error!(Remote, "the peer says: {why}"),
                        passing,
                    })
                });
            }
            _ => {}
        }
    }

    fn advance(&mut self, site: &mut Site<Lane>) -> Option<Nanos> {
        for offer in self.offers.values_mut() {
            if offer.again.take_if(|again| site.now >= *again).is_some() || site.socket.renewed {
                site.socket.queue(&Frame::Offer(offer.end));
            }
        }
        self.offers.values().filter_map(|offer| offer.again).min()
    }
}

pub struct Answerer {
    resources: Arc<Resources>,
    settings: Arc<Settings>,
    /// Each lane's latest answer, in case its offer is repeated.
    answers: Vec<Option<LaneEnd>>,
}

impl Answerer {
    pub fn new(resources: Arc<Resources>, settings: Arc<Settings>, lanes: usize) -> Self {
        Self {
            resources,
            settings,
            answers: vec![None; lanes],
        }
    }

    fn answer(&self, offer: &LaneEnd, site: &mut Site<Lane>) -> Result<LaneEnd, Setback> {
        let (id, member) = (offer.id(), offer.for_member.get() as usize);
        let lane = Lane::for_receiver(&self.resources, id, member, &self.settings, &offer.address);
        let mut lane = lane.map_err(|why| Setback {
            why,
            passing: false,
        })?;
        join(&mut lane, &offer.address)?;
        let answer = LaneEnd::new(id, 0, lane.address());
        site.inputs.push(built(id, lane, &offer.address));
        Ok(answer)
    }
}

impl Builder<Lane> for Answerer {
    fn on_frame(&mut self, frame: Frame, site: &mut Site<Lane>) {
        let Frame::Offer(offer) = frame else { return };
        let id = offer.id();
        let reply = match self.answers.get(id.lane) {
            Some(Some(answer)) if answer.id() == id => Frame::Answer(*answer),
            Some(latest) if latest.is_none_or(|answer| answer.id().epoch < id.epoch) => {
                match self.answer(&offer, site) {
                    Ok(answer) => Frame::Answer(*self.answers[id.lane].insert(answer)),
                    Err(Setback { why, passing }) => Frame::Decline {
                        id,
                        passing,
                        why: why.to_string(),
                    },
                }
            }
            _ => return,
        };
        site.socket.queue(&reply);
    }
}
