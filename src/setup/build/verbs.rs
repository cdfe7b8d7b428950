//! A verbs lane is an offer and an answer on the set-up socket. Builder threads do each step that
//! waits for firmware or for a neighbour.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::factory::{LaneFactory, Replies, Site};
use crate::builders::Strand;
use crate::clock::{MILLISECOND, Nanos};
use crate::error::{Error, Result, error};
use crate::proto::{Ends, Input, LaneId, Order};
use crate::runtime::Subscription;
use crate::settings::Settings;
use crate::setup::wire::{Frame, LaneOffer};
use crate::verbs::{LaneAddress, LaneEnd, Resources, Role, Service, VerbsLane};

/// Why a lane could not be joined, and whether the settings say to try again.
struct Setback {
    why: Error,
    passing: bool,
}

impl From<Error> for Setback {
    fn from(why: Error) -> Self {
        let passing = false;
        Self { why, passing }
    }
}

fn join(end: &mut LaneEnd, peer: &LaneAddress) -> std::result::Result<(), Setback> {
    end.join(peer).map_err(|cause| Setback {
        // On RoCE, joining times out if the peer's address cannot be resolved.
        passing: cause.kind() == io::ErrorKind::TimedOut || end.port().settings.join_retries_all,
        why: error!(
            System,
            "cannot connect a queue pair on {} to {peer}: {cause}",
            end.port()
        ),
    })
}

fn built(id: LaneId, end: LaneEnd, peer: &LaneAddress) -> Result<Input<VerbsLane>> {
    static HAS_WARNED: AtomicBool = AtomicBool::new(false);
    let own = end.address();
    if own.mtu_bytes() != peer.mtu_bytes() && !HAS_WARNED.swap(true, Ordering::Relaxed) {
        log::warn!("the MTUs of this end ({own}) and of a peer ({peer}) differ; using the smaller");
    }
    let port = end.odd_udp_port().map(|port| format!(", UDP port {port}"));
    let ends = Ends {
        words: format!("{own}{} to {peer}", port.unwrap_or_default()),
        label: own.flow_label(),
    };
    Ok(Input::Built(id, end.into_lane(id, peer)?, ends))
}

fn stop(id: LaneId, lane: VerbsLane, site: &Site<VerbsLane>) {
    let reply = site.replies.sender();
    lane.stop(move |outcome| reply(Input::Stopped(id, outcome)));
}

/// By the two members that a lane joins: this end's, and the peer's.
type Strands = BTreeMap<[usize; 2], Strand>;

/// An offer waits for its answer however long the peer's process takes.
struct Offer {
    order: Order,
    end: LaneEnd,
    setbacks: u32,
    /// When to make it, unless it is waiting for its answer.
    due: Option<Nanos>,
}

impl Offer {
    fn new(order: Order, end: LaneEnd) -> Self {
        Self {
            order,
            end,
            setbacks: 0,
            due: Some(0),
        }
    }
}

pub struct Offerer {
    resources: Arc<Resources>,
    settings: Arc<Settings>,
    service: Service,
    /// For each lane, this end's member and the peer's.
    plan: Vec<[usize; 2]>,
    /// By lane. One that a builder has is not here.
    offers: BTreeMap<usize, Offer>,
    strands: Strands,
    /// Offers that builders give back: new ones, and those that could not be joined.
    returned: Replies<(Offer, Option<Setback>)>,
}

impl Offerer {
    pub fn new(
        resources: Arc<Resources>,
        settings: Arc<Settings>,
        traffic_class: Option<u8>,
        plan: Vec<[usize; 2]>,
        monitor: &Arc<Subscription>,
    ) -> Self {
        Self {
            resources,
            service: Service::of_sender(&settings, traffic_class),
            settings,
            plan,
            offers: BTreeMap::new(),
            strands: Strands::new(),
            returned: Replies::new(monitor),
        }
    }

    fn take_answered(&mut self, id: LaneId) -> Option<Offer> {
        let offer = self.offers.get(&id.lane)?;
        (offer.order.id == id && offer.due.is_none()).then(|| self.offers.remove(&id.lane))?
    }

    fn on_setback(&mut self, mut offer: Offer, setback: Setback, site: &mut Site<VerbsLane>) {
        // Later, the half must hear of it, to try other members and to time the outage.
        if !offer.order.is_first || !setback.passing || offer.setbacks >= self.settings.join_retries
        {
            return site
                .inputs
                .push(Input::BuildFailed(offer.order.id, setback.why));
        }
        offer.setbacks += 1;
        site.inputs.push(Input::BuildDelayed);
        let pause = u64::from(offer.setbacks) * self.settings.join_pause_millis * MILLISECOND;
        offer.due = Some(site.now + pause);
        self.keep(offer);
    }

    /// One that is no longer wanted may have a successor in its place.
    fn keep(&mut self, offer: Offer) {
        if offer.order.is_wanted() {
            self.offers.insert(offer.order.id.lane, offer);
        }
    }
}

impl LaneFactory for Offerer {
    type Lane = VerbsLane;

    fn build(&mut self, order: Order, site: &mut Site<VerbsLane>) {
        let (resources, members) = (self.resources.clone(), self.plan[order.id.lane]);
        let service = self
            .service
            .with_flow_label(order.label)
            .narrow_if(order.is_narrow);
        let (give_back, reply) = (self.returned.sender(), site.replies.sender());
        let strand = self.strands.entry(members).or_default();
        strand.run(order.is_urgent, move || {
            let make = || LaneEnd::new(&resources, Role::Sender, members[0], service);
            match order.is_wanted().then(make) {
                Some(Ok(end)) => give_back((Offer::new(order, end), None)),
                Some(Err(why)) => reply(Input::BuildFailed(order.id, why)),
                None => {}
            }
        });
    }

    fn stop(id: LaneId, lane: VerbsLane, site: &mut Site<VerbsLane>) {
        stop(id, lane, site);
    }

    fn on_frame(&mut self, frame: Frame, site: &mut Site<VerbsLane>) {
        match frame {
            Frame::Answer(answer) => {
                let (id, peer) = (answer.id(), answer.address);
                let Some(mut offer) = self.take_answered(id) else {
                    return;
                };
                let (give_back, reply) = (self.returned.sender(), site.replies.sender());
                let strand = self.strands.entry(self.plan[id.lane]).or_default();
                strand.run(offer.order.is_urgent, move || {
                    match join(&mut offer.end, &peer) {
                        Ok(()) => reply(
                            built(id, offer.end, &peer)
                                .unwrap_or_else(|why| Input::BuildFailed(id, why)),
                        ),
                        Err(setback) => give_back((offer, Some(setback))),
                    }
                });
            }
            Frame::Decline { id, passing, why } => {
                if let Some(offer) = self.take_answered(id) {
                    let why = error!(Remote, "the peer says: {why}");
                    self.on_setback(offer, Setback { why, passing }, site);
                }
            }
            _ => {}
        }
    }

    fn advance(&mut self, site: &mut Site<VerbsLane>) -> Option<Nanos> {
        for (offer, setback) in self.returned.take() {
            match setback {
                Some(setback) => self.on_setback(offer, setback, site),
                None => self.keep(offer),
            }
        }
        self.offers.retain(|_, offer| offer.order.is_wanted());
        for Offer {
            order, end, due, ..
        } in self.offers.values_mut()
        {
            if due.take_if(|due| site.now >= *due).is_some() || site.is_renewed {
                let mut offer =
                    LaneOffer::new(order.id, self.plan[order.id.lane][1], end.address());
                offer.is_urgent = order.is_urgent.into();
                site.frames.push(Frame::Offer(offer));
            }
        }
        self.offers.values().filter_map(|offer| offer.due).min()
    }
}

/// What the receiver has done about one lane's offers.
#[derive(Clone, Default)]
struct Answers {
    /// In case its offer is repeated.
    latest: Option<LaneOffer>,
    /// The newest offer that has not been taken up. A builder has at most one of each lane's.
    waiting: Option<LaneOffer>,
    is_building: bool,
}

type Answered = std::result::Result<(LaneOffer, Input<VerbsLane>), Setback>;

pub struct Answerer {
    resources: Arc<Resources>,
    settings: Arc<Settings>,
    lanes: Vec<Answers>,
    strands: Strands,
    answered: Replies<(LaneId, Answered)>,
}

impl Answerer {
    pub fn new(
        resources: Arc<Resources>,
        settings: Arc<Settings>,
        lanes: usize,
        monitor: &Arc<Subscription>,
    ) -> Self {
        Self {
            resources,
            settings,
            lanes: vec![Answers::default(); lanes],
            strands: Strands::new(),
            answered: Replies::new(monitor),
        }
    }
}

fn answer(resources: &Arc<Resources>, offer: &LaneOffer, service: Service) -> Answered {
    let member = offer.for_member.get() as usize;
    let mut end = LaneEnd::new(resources, Role::Receiver, member, service)?;
    join(&mut end, &offer.address)?;
    let answer = LaneOffer::new(offer.id(), 0, end.address());
    Ok((answer, built(offer.id(), end, &offer.address)?))
}

impl LaneFactory for Answerer {
    type Lane = VerbsLane;

    fn stop(id: LaneId, lane: VerbsLane, site: &mut Site<VerbsLane>) {
        stop(id, lane, site);
    }

    fn on_frame(&mut self, frame: Frame, _: &mut Site<VerbsLane>) {
        if let Frame::Offer(offer) = frame
            && let Some(Answers { waiting, .. }) = self.lanes.get_mut(offer.id().lane)
            && waiting.is_none_or(|other| other.id().epoch < offer.id().epoch)
        {
            *waiting = Some(offer);
        }
    }

    fn advance(&mut self, site: &mut Site<VerbsLane>) -> Option<Nanos> {
        for (id, answered) in self.answered.take() {
            let lane = &mut self.lanes[id.lane];
            lane.is_building = false;
            site.frames.push(match answered {
                Ok((answer, built)) => {
                    site.inputs.push(built);
                    Frame::Answer(*lane.latest.insert(answer))
                }
                Err(Setback { why, passing }) => {
                    site.inputs.push(Input::BuildFailed(id, why.clone()));
                    let why = why.to_string();
                    Frame::Decline { id, passing, why }
                }
            });
        }
        for lane in self.lanes.iter_mut().filter(|lane| !lane.is_building) {
            match (lane.waiting.take(), lane.latest) {
                (None, _) => {}
                (Some(offer), Some(answer)) if offer.id().epoch <= answer.id().epoch => {
                    site.frames.push(Frame::Answer(answer))
                }
                (Some(offer), _) => {
                    lane.is_building = true;
                    let (resources, reply) = (self.resources.clone(), self.answered.sender());
                    let service = Service::of_receiver(&self.settings, &offer.address);
                    let members = [offer.for_member.get() as usize, offer.address.member()];
                    let strand = self.strands.entry(members).or_default();
                    strand.run(offer.is_urgent != 0, move || {
                        reply((offer.id(), answer(&resources, &offer, service)))
                    });
                }
            }
        }
        None
    }
}
