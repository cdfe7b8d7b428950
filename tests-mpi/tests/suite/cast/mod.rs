//! The `cast` policy, watched through the inspect API while real traffic flows.

mod estimates;
mod inspect;
mod routing;
mod upstream;

use std::ops::Deref;

use braid_host::abi::inspect::SchedState;
use braid_host::{Buffer, Region, SchedParms};
use braid_tests_mpi::*;

/// The bytes for each lane from which a message is split.
const SPLIT_MIN: usize = 64 * KIB;

/// Sampled on both transports: too large for TCP to copy, too small to split.
const TIMED: usize = 32 * KIB;

/// The settings that IB-CAST's tests run under.
fn profile(lanes: usize, split: u8) -> Env {
    Env::default()
        .set("NCCL_BRAID_POLICY", "cast")
        .set("RCCL_IB_QP_SCHED_ENABLE", 1)
        .set("RCCL_IB_QP_SCHED_WRR_ENABLE", 1)
        .set("RCCL_IB_QP_SCHED_WEIGHT", 0)
        .set("RCCL_IB_QP_SCHED_UPDATE_INTERVAL", 50)
        .set("RCCL_IB_QP_SCHED_RESET_INTERVAL", 60_000)
        .set("RCCL_IB_QP_SCHED_SPLIT_DATA_MIN", SPLIT_MIN)
        .set("NCCL_IB_QPS_PER_CONNECTION", lanes)
        .set("NCCL_IB_SPLIT_DATA_ON_QPS", split)
}

/// The same, with no update of the tokens during a case.
fn frozen(lanes: usize, split: u8) -> Env {
    profile(lanes, split).set("RCCL_IB_QP_SCHED_UPDATE_INTERVAL", 60_000_000)
}

/// The scheduler's state, with one entry for each lane.
#[derive(Debug, PartialEq)]
struct State(SchedState);

impl Deref for State {
    type Target = SchedState;

    fn deref(&self) -> &SchedState {
        &self.0
    }
}

impl State {
    fn init(&self) -> &[i32] {
        &self.init_qp_tokens[..self.nqps as usize]
    }

    fn active(&self) -> &[i32] {
        &self.active_qp_tokens[..self.nqps as usize]
    }

    fn parms(&self) -> (bool, bool, bool, usize) {
        (
            self.sched_enable,
            self.do_wrr,
            self.split_data,
            self.split_data_min as usize,
        )
    }
}

/// A connection and its buffer. Both ranks make every call; only the sender's scheduler is touched.
struct Probe {
    region: Region,
    link: MpiLink,
}

impl Probe {
    fn new(rank: &Rank, bytes: usize) -> Self {
        Self::on(rank.link(), bytes)
    }

    fn on(link: MpiLink, bytes: usize) -> Self {
        Self {
            region: Self::unaligned(&link, bytes),
            link,
        }
    }

    fn unaligned(link: &MpiLink, bytes: usize) -> Region {
        link.registrar()
            .register(&Buffer::new(Self::START + bytes), Self::START..)
            .unwrap()
    }

    /// Where in its page the registered memory begins.
    const START: usize = 24;

    fn swap_registration(&mut self, bytes: usize) {
        let old = std::mem::replace(&mut self.region, Self::unaligned(&self.link, bytes));
        old.deregister().unwrap();
    }

    #[track_caller]
    fn one(&self, size: usize) {
        self.batch(0, 1, size);
    }

    #[track_caller]
    fn batch(&self, offset: usize, count: usize, size: usize) {
        self.link
            .batch(&self.region, Self::START + offset, count, size);
    }

    fn start(&self, offset: usize, count: usize, size: usize) -> Vec<Transfer> {
        self.link
            .start_batch(&self.region, Self::START + offset, count, size)
    }

    /// One grouped receive, whose sends come in the order of its buffers.
    fn group(&self, sizes: &[usize]) {
        let mut end = Self::START;
        let ranges = sizes.iter().zip(0..).map(|(size, tag)| {
            end += size;
            (end - size..end, tag)
        });
        let requests: Vec<_> = match self.link.receiver() {
            Some(receiver) => {
                let group: Vec<_> = ranges
                    .map(|(range, tag)| (self.region.span(range), tag))
                    .collect();
                vec![receiver.irecv_group(&group).unwrap().unwrap()]
            }
            None => ranges
                .map(|(range, tag)| self.link.post(&self.region, range, tag))
                .collect(),
        };
        requests
            .into_iter()
            .for_each(|mut request| self.link.wait(&mut request));
    }

    /// `None` at the receiver.
    fn state(&self) -> Option<State> {
        self.link
            .sends()
            .then(|| State(self.link.sched_state().unwrap()))
    }

    fn inspect(&self, check: impl FnOnce(State)) {
        if let Some(state) = self.state() {
            check(state);
        }
    }

    fn set_tokens(&self, tokens: &[i32]) {
        if self.link.sends() {
            self.link.set_tokens(tokens).unwrap();
        }
    }

    fn set_parms(&self, sched_enable: bool, do_wrr: bool, split_data: bool, split_min: usize) {
        if self.link.sends() {
            let parms = SchedParms {
                sched_enable,
                do_wrr,
                split_data,
                split_data_min: split_min as u32,
            };
            self.link.set_sched_parms(parms).unwrap();
        }
    }

    /// The step lowers the total of active tokens by exactly `tokens`.
    #[track_caller]
    fn costs(&self, tokens: i32, step: impl FnOnce(&Self)) {
        let before = self.state();
        step(self);
        if let Some((before, after)) = before.zip(self.state()) {
            assert!(after.sched_init);
            assert_eq!(
                before.active_tot_tokens - after.active_tot_tokens,
                tokens,
                "tokens spent"
            );
        }
    }

    /// The payload on each lane, at both ends, of a step that sends `total` bytes.
    #[track_caller]
    fn carries(&self, total: usize, step: impl FnOnce(&Self)) -> Vec<usize> {
        let before = self.link.lane_stats().unwrap();
        step(self);
        // A copied send is done before its lane has delivered it.
        until_some("the lanes to count the bytes", || {
            let after = self.link.lane_stats().unwrap();
            let added = after
                .iter()
                .zip(&before)
                .map(|(after, before)| (after.bytes - before.bytes) as usize);
            Some(added.collect::<Vec<_>>()).filter(|added| added.iter().sum::<usize>() >= total)
        })
    }

    /// The lane that each of `count` messages takes, whole.
    #[track_caller]
    fn lanes_taken(&self, count: usize, size: usize) -> Vec<usize> {
        let lane_of_one = |_| {
            let bytes = self.carries(size, |probe| probe.one(size));
            let lane = bytes.iter().position(|&bytes| bytes == size);
            lane.unwrap_or_else(|| panic!("the message was cut into {bytes:?}"))
        };
        (0..count).map(lane_of_one).collect()
    }

    /// Each lane's estimate in nanoseconds, or 0.
    fn estimates(&self) -> Vec<u64> {
        self.link
            .lane_stats()
            .unwrap()
            .iter()
            .map(|lane| lane.rtt_ns)
            .collect()
    }

    fn close(self) {
        self.region.deregister().unwrap();
        self.link.close();
    }
}
