//! Flows that are queue pairs, made and joined as lanes are, and flooded with RDMA writes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use braid_verbs::sys::*;
use braid_verbs::{CompletionQueue, Region, status_text};
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, IntoBytes};

use super::flow::{Fate, Flow, Pace, Speed, Step, untried};
use crate::device::Port;
use crate::error::{Doing, Result};
use crate::locks::PerProcess;
use crate::memory::Arena;
use crate::verbs::{End, LaneAddress, Resources, Service, Shape, Wanted};

const SMALL_WRITE: u32 = 8;
/// The largest path MTU.
const FULL_WRITE: u32 = 4096;
const FLOOD_WRITE: u32 = 64 << 10;
/// Lasts 0.16 ms at 800 Gb/s, which is longer than a nap.
const FLOOD_DEPTH: u32 = 256;
/// Writes posted between looks at the clock.
const BATCH: u32 = 32;
const NAP: Duration = Duration::from_micros(50);
const ROCE_V2_PORT: u16 = 4791;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Greeting {
    /// One `LaneAddress` after another.
    ends: Vec<u8>,
    /// The address and key of the memory that takes the writes.
    sink: (u64, u32),
}

impl Greeting {
    fn ends(&self) -> Step<&[LaneAddress]> {
        <[LaneAddress]>::ref_from_bytes(&self.ends).map_err(|_| untried("a damaged greeting"))
    }
}

/// Registered memory whose content nobody reads.
struct Scratch {
    region: Region,
    arena: Arena,
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if self.region.deregister().is_err() {
            std::mem::forget(self.arena.clone());
        }
    }
}

impl Scratch {
    fn new(port: &Port, bytes: usize) -> Result<Self> {
        let arena = Arena::new(bytes).doing("map memory")?;
        let mut access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
        if port.settings.relaxed_ordering != 0 {
            access |= IBV_ACCESS_RELAXED_ORDERING;
        }
        // SAFETY: the memory outlives the region, and only NICs touch it.
        let region = unsafe { Region::new(&port.domain, arena.address(), bytes, access) };
        let name = &port.properties.name;
        let region = region.doing(format_args!("register {bytes} bytes on {name}"))?;
        Ok(Self { region, arena })
    }
}

pub fn try_registering(port: &Port, bytes: usize) -> Result<()> {
    Scratch::new(port, bytes).map(drop)
}

struct Shared {
    resources: Arc<Resources>,
    /// The source of writes, then their sink.
    scratch: Scratch,
}

pub struct VerbsProber {
    pub port: Arc<Port>,
    shared: PerProcess<Option<Result<Arc<Shared>>>>,
}

impl VerbsProber {
    pub fn new(port: Arc<Port>) -> Self {
        let shared = PerProcess::new();
        Self { port, shared }
    }

    pub fn offer(&self, labels: &[Option<u32>]) -> Step<(Ends, Greeting)> {
        let service = Service::of_sender(&self.port.settings, None);
        let services = labels.iter().map(|&label| service.with_flow_label(label));
        let ends = self.ends(services.collect(), FLOOD_DEPTH)?;
        let offer = ends.greeting();
        Ok((ends, offer))
    }

    pub fn answer(&self, offer: &Greeting) -> Step<(Ends, Greeting)> {
        let service = |end| Service::of_receiver(&self.port.settings, end);
        let mut ends = self.ends(offer.ends()?.iter().map(service).collect(), 1)?;
        ends.join(offer)?;
        let answer = ends.greeting();
        Ok((ends, answer))
    }

    fn ends(&self, services: Vec<Service>, depth: u32) -> Step<Ends> {
        let port = &self.port;
        port.address()
            .map_err(|why| Fate::Silent(why.to_string()))?;
        let open = || {
            let smallest = Shape { lanes: 1, depth: 8 };
            Ok(Arc::new(Shared {
                resources: Resources::create(std::slice::from_ref(port), smallest)?,
                scratch: Scratch::new(port, 2 * FLOOD_WRITE as usize)?,
            }))
        };
        let shared = self.shared.lock().get_or_insert_with(open).clone();
        let shared = shared.map_err(untried)?;
        let count = services.len().max(1) as u32;
        let most = (port.limits.max_qp_wr as u32).min(port.limits.max_cqe as u32 / count);
        let depth = depth.min(most).max(1);
        let completions = CompletionQueue::new(port.domain.context(), count * depth)
            .doing(format_args!("create a completion queue on {port}"))
            .map_err(untried)?;
        let end = |service| {
            let wanted = Wanted {
                sends: depth,
                receives: 1,
                access: IBV_ACCESS_REMOTE_WRITE,
            };
            End::new(&shared.resources, 0, Some(&completions), wanted, service).map(Some)
        };
        let ends = services.into_iter().map(end).collect::<Result<_>>();
        Ok(Ends {
            ends: ends.map_err(untried)?,
            completions,
            shared,
            depth,
        })
    }
}

/// One side's queue pairs for a trial.
pub struct Ends {
    /// First, so that they are destroyed before their memory. A finished flow's is `None`.
    ends: Vec<Option<End>>,
    completions: Arc<CompletionQueue>,
    shared: Arc<Shared>,
    depth: u32,
}

impl Ends {
    fn greeting(&self) -> Greeting {
        let addresses: Vec<_> = self.ends.iter().flatten().map(|end| end.address).collect();
        let Scratch { region, arena } = &self.shared.scratch;
        let sink = arena.address() + u64::from(FLOOD_WRITE);
        Greeting {
            ends: addresses.as_bytes().to_vec(),
            sink: (sink, region.remote_key()),
        }
    }

    /// On RoCE this resolves the peer's address, which fails alike for every label.
    fn join(&mut self, peer: &Greeting) -> Step<()> {
        let mut pairs = self.ends.iter_mut().flatten().zip(peer.ends()?);
        pairs
            .try_for_each(|(end, peer)| end.join(peer))
            .map_err(|cause| Fate::Silent(format!("cannot connect a queue pair: {cause}")))
    }

    pub fn measure(mut self, answer: &Greeting, pace: Pace) -> Step<Vec<Flow>> {
        self.join(answer)?;
        let ends = self.ends.iter().flatten();
        let labels: Vec<_> = ends.map(|end| (end.flow_label(), end.udp_port())).collect();
        let reached = self.reach(answer, pace.patience)?;
        let flows = reached.into_iter().zip(labels).enumerate();
        let flows = flows.map(|(flow, (reached, (label, port)))| {
            let speed = reached.and_then(|()| self.flood(flow, answer, pace.window));
            // What it still has queued must not slow the next.
            self.ends[flow] = None;
            Flow {
                label: label.unwrap_or(0),
                ports: port.map(|port| [port, ROCE_V2_PORT]),
                fate: speed.map_or_else(|fate| fate, Fate::Passed),
            }
        });
        Ok(flows.collect())
    }

    fn write(&self, flow: usize, length: u32, peer: &Greeting) -> Step<()> {
        let Some(end) = &self.ends[flow] else {
            return Ok(());
        };
        let Scratch { region, arena } = &self.shared.scratch;
        let mut from = ibv_sge {
            addr: arena.address(),
            length,
            lkey: region.local_key(),
        };
        let mut request = ibv_send_wr {
            wr_id: flow as u64,
            sg_list: &mut from,
            num_sge: 1,
            opcode: IBV_WR_RDMA_WRITE,
            send_flags: IBV_SEND_SIGNALED,
            remote_addr: peer.sink.0,
            rkey: peer.sink.1,
            ..Default::default()
        };
        // SAFETY: it reads only the scratch memory, which outlives the queue pair.
        let posted = unsafe { end.queue_pair.post_send(&mut request) };
        posted.doing("post a write").map_err(untried)
    }

    /// Gives `hear` the flow and outcome of every waiting completion.
    fn poll(&self, mut hear: impl FnMut(usize, Step<()>)) -> Step<()> {
        let mut batch = Vec::with_capacity(32);
        loop {
            let polled = self.completions.poll(&mut batch);
            polled.doing("poll for completions").map_err(untried)?;
            if batch.is_empty() {
                return Ok(());
            }
            for completion in batch.drain(..) {
                let outcome = match completion.status {
                    IBV_WC_SUCCESS => Ok(()),
                    status => Err(Fate::Silent(format!(
                        "error {status}, {}",
                        status_text(status)
                    ))),
                };
                hear(completion.wr_id as usize, outcome);
            }
        }
    }

    /// Has every flow pass a small packet and then a full-sized one.
    fn reach(&mut self, peer: &Greeting, patience: Duration) -> Step<Vec<Step<()>>> {
        let count = self.ends.len();
        let mut states = vec![Err(Fate::Silent("no answer".into())); count];
        let mut waiting = vec![true; count];
        (0..count).try_for_each(|flow| self.write(flow, SMALL_WRITE, peer))?;
        let mut since = Instant::now();
        while waiting.contains(&true) {
            // The clock comes first, so that time spent off the processor accuses nobody.
            let is_late = since.elapsed() > patience;
            let mut heard = Vec::new();
            self.poll(|flow, outcome| heard.push((flow, outcome)))?;
            if heard.is_empty() && is_late {
                break;
            } else if heard.is_empty() {
                std::thread::sleep(NAP.max(since.elapsed() / 8));
            }
            for (flow, outcome) in heard {
                let small_passed = states[flow] == Err(Fate::OnlySmall);
                waiting[flow] = outcome.is_ok() && !small_passed;
                if waiting[flow] {
                    states[flow] = Err(Fate::OnlySmall);
                    self.write(flow, FULL_WRITE, peer)?;
                    since = Instant::now();
                } else if outcome.is_ok() || !small_passed {
                    states[flow] = outcome;
                }
            }
        }
        Ok(states)
    }

    fn flood(&self, flow: usize, peer: &Greeting, window: Duration) -> Step<Speed> {
        let start = Instant::now();
        let (mut posted, mut done, mut waited) = (0, 0, Duration::ZERO);
        // When the queue was last known to have work.
        let mut mark = start;
        loop {
            let was_empty = posted == done;
            let room = (self.depth - (posted - done)).min(BATCH);
            (0..room).try_for_each(|_| self.write(flow, FLOOD_WRITE, peer))?;
            posted += room;
            if was_empty {
                mark = Instant::now();
            } else if room == 0 {
                std::thread::sleep(NAP);
            }
            let now = Instant::now();
            let mut health = Ok(());
            self.poll(|heard, outcome| match outcome {
                _ if heard != flow => {}
                Ok(()) => done += 1,
                failure if health.is_ok() => health = failure,
                Err(_) => {}
            })?;
            health?;
            if done < posted {
                waited += now - mark;
                mark = now;
            }
            if now - start >= window {
                let unit = u64::from(FLOOD_WRITE);
                let bytes = u64::from(done) * unit;
                return Ok(Speed::new(bytes, unit, start.elapsed(), waited));
            }
        }
    }
}
