//! The inspect calls that describe failures.

use std::path::Path;

use braid_host::Comm;
use braid_host::abi::inspect::{GetRepostCount, GetResiliencyState, ResiliencyState};
use libloading::Library;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resiliency {
    /// What the state call and the repost call returned.
    pub results: [i32; 2],
    pub in_progress: bool,
    pub outstanding_requests: i32,
    pub outstanding_recovery: i32,
    /// Each member's state and count of recoveries.
    pub members: Vec<(i32, i32)>,
    pub reposts: i32,
}

pub struct Calls {
    state: GetResiliencyState,
    reposts: GetRepostCount,
}

impl Calls {
    /// # Safety
    /// The library must be loaded as a plugin, and be the one whose comms are read.
    pub unsafe fn find(library: &Path) -> Option<Self> {
        // SAFETY: it is already loaded and stays so, and these symbols have these types.
        unsafe {
            let library = Library::new(library.as_os_str()).ok()?;
            Some(Self {
                state: *library.get("ncclIbCastGetResiliencyState").ok()?,
                reposts: *library.get("ncclIbCastGetRepostCount").ok()?,
            })
        }
    }

    pub(crate) fn read(&self, comm: &Comm) -> Resiliency {
        let (mut state, mut reposts) = (ResiliencyState::default(), -1);
        // SAFETY: the comm is open and this library's, and both outputs are valid.
        let results = unsafe {
            [
                (self.state)(comm.raw(), &mut state).0,
                (self.reposts)(comm.raw(), &mut reposts).0,
            ]
        };
        let members = state.dev_state.into_iter().zip(state.recovery_count);
        Resiliency {
            results,
            in_progress: state.in_progress,
            outstanding_requests: state.outstanding_requests,
            outstanding_recovery: state.outstanding_recovery,
            members: members.take(state.ndevs as usize).collect(),
            reposts,
        }
    }
}
