//! A comm's lanes and scheduler, through the inspect API.

use std::ffi::c_int;

use braid_abi::inspect::{LaneStats, MAX_LANES, SchedState};

use crate::error::check;
use crate::inspect::{
    GET_LANE_COUNT, GET_LANE_STATS, GET_SCHED_STATE, KILL_LANE, SET_SCHED_PARMS, SET_TOKENS,
};
use crate::{Comm, Error, Inspect, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SchedParms {
    pub sched_enable: bool,
    pub do_wrr: bool,
    pub split_data: bool,
    pub split_data_min: u32,
}

/// Each gives [`Error::Missing`] if the plugin lacks the function.
impl Comm {
    /// Token entries that the plugin does not write are 0.
    pub fn sched_state(&self) -> Result<SchedState> {
        let get = exported(self.inspect().get_sched_state, GET_SCHED_STATE)?;
        let mut state = SchedState {
            nqps: 0,
            qp_index: 0,
            init_tot_tokens: 0,
            init_qp_tokens: [0; MAX_LANES],
            active_tot_tokens: 0,
            active_qp_tokens: [0; MAX_LANES],
            split_data_min: 0,
            sched_init: false,
            sched_enable: false,
            do_wrr: false,
            split_data: false,
        };
        // SAFETY: the comm is open and the output is valid.
        check(GET_SCHED_STATE, unsafe { get(self.raw(), &mut state) })?;
        Ok(state)
    }

    pub fn set_tokens(&self, tokens: &[c_int]) -> Result<()> {
        let set = exported(self.inspect().set_tokens, SET_TOKENS)?;
        let lanes = tokens.len().try_into().unwrap_or(c_int::MAX);
        // SAFETY: the comm is open and there are that many tokens.
        check(SET_TOKENS, unsafe {
            set(self.raw(), tokens.as_ptr(), lanes)
        })
    }

    pub fn set_sched_parms(&self, parms: SchedParms) -> Result<()> {
        let set = exported(self.inspect().set_sched_parms, SET_SCHED_PARMS)?;
        // SAFETY: the comm is open.
        let status = unsafe {
            set(
                self.raw(),
                parms.sched_enable,
                parms.do_wrr,
                parms.split_data,
                parms.split_data_min,
            )
        };
        check(SET_SCHED_PARMS, status)
    }

    pub fn lane_count(&self) -> Result<c_int> {
        let get = exported(self.inspect().get_lane_count, GET_LANE_COUNT)?;
        let mut count = 0;
        // SAFETY: the comm is open and the output is valid.
        check(GET_LANE_COUNT, unsafe { get(self.raw(), &mut count) })?;
        Ok(count)
    }

    /// One entry for each lane.
    pub fn lane_stats(&self) -> Result<Vec<LaneStats>> {
        let get = exported(self.inspect().get_lane_stats, GET_LANE_STATS)?;
        (0..self.lane_count()?)
            .map(|lane| {
                let mut stats = LaneStats::default();
                // SAFETY: the comm is open and the output has the stated size.
                let status = unsafe { get(self.raw(), lane, &mut stats, size_of::<LaneStats>()) };
                check(GET_LANE_STATS, status).map(|()| stats)
            })
            .collect()
    }

    /// Fails a working lane, as a drill.
    pub fn kill_lane(&self, lane: c_int) -> Result<()> {
        let kill = exported(self.owner.plugin.kill_lane, KILL_LANE)?;
        // SAFETY: the comm is open.
        check(KILL_LANE, unsafe { kill(self.raw(), lane) })
    }

    fn inspect(&self) -> &Inspect {
        &self.owner.plugin.inspect
    }
}

fn exported<F>(function: Option<F>, name: &'static str) -> Result<F> {
    function.ok_or(Error::Missing(name))
}
