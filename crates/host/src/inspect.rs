//! The inspect API, which a plugin need not export.

use braid_abi::inspect;
use libloading::os::unix::Library;

use crate::ffi::symbol;

pub(crate) const GET_SCHED_STATE: &str = "ncclIbCastGetSchedState";
pub(crate) const SET_TOKENS: &str = "ncclIbCastSetTokens";
pub(crate) const SET_SCHED_PARMS: &str = "ncclIbCastSetSchedParms";
pub(crate) const GET_LANE_COUNT: &str = "braidGetLaneCount";
pub(crate) const GET_LANE_STATS: &str = "braidGetLaneStats";
pub(crate) const KILL_LANE: &str = "braidKillLane";

/// The raw functions. [`crate::Comm`] has their safe forms.
#[derive(Clone, Copy, Debug, Default)]
pub struct Inspect {
    pub get_sched_state: Option<inspect::GetSchedState>,
    pub set_tokens: Option<inspect::SetTokens>,
    pub set_sched_parms: Option<inspect::SetSchedParms>,
    pub get_lane_count: Option<inspect::GetLaneCount>,
    pub get_lane_stats: Option<inspect::GetLaneStats>,
}

impl Inspect {
    /// # Safety
    /// Any of these symbols that the library exports must have the declared type.
    pub(crate) unsafe fn find(library: &Library) -> Self {
        // SAFETY: as the caller promises.
        unsafe {
            Self {
                get_sched_state: symbol(library, GET_SCHED_STATE),
                set_tokens: symbol(library, SET_TOKENS),
                set_sched_parms: symbol(library, SET_SCHED_PARMS),
                get_lane_count: symbol(library, GET_LANE_COUNT),
                get_lane_stats: symbol(library, GET_LANE_STATS),
            }
        }
    }
}
