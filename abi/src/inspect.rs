//! The inspect API: plain exports beside the table, declared for C in `braid_inspect.h`.

use std::ffi::{c_int, c_void};

use crate::Status;

pub const MAX_LANES: usize = 128;

/// `struct ncclIbCastSchedState`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct SchedState {
    pub nqps: c_int,
    pub qp_index: c_int,
    pub init_tot_tokens: c_int,
    pub init_qp_tokens: [c_int; MAX_LANES],
    pub active_tot_tokens: c_int,
    pub active_qp_tokens: [c_int; MAX_LANES],
    pub split_data_min: u32,
    pub sched_init: bool,
    pub sched_enable: bool,
    pub do_wrr: bool,
    pub split_data: bool,
}

/// `struct braidLaneStats`. Fields are only ever appended; the caller passes the size it knows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct LaneStats {
    /// Payload bytes sent (send half) or received (receive half) on this lane.
    pub bytes: u64,
    pub pieces: u64,
    /// The scheduler's estimate; 0 where it has none.
    pub rtt_ns: u64,
    /// Sent again on other lanes after this lane's fences.
    pub resent_bytes: u64,
    pub fences: u32,
    /// 1 if the lane carries traffic now.
    pub up: u32,
}

/// `ncclIbCastGetSchedState`.
pub type GetSchedState = unsafe extern "C" fn(comm: *mut c_void, out: *mut SchedState) -> Status;

/// `ncclIbCastSetTokens`.
pub type SetTokens =
    unsafe extern "C" fn(comm: *mut c_void, tokens: *const c_int, lanes: c_int) -> Status;

/// `ncclIbCastSetSchedParms`.
pub type SetSchedParms = unsafe extern "C" fn(
    comm: *mut c_void,
    sched_enable: bool,
    do_wrr: bool,
    split_data: bool,
    split_data_min: u32,
) -> Status;

/// `braidGetLaneCount`.
pub type GetLaneCount = unsafe extern "C" fn(comm: *mut c_void, out: *mut c_int) -> Status;

/// `braidGetLaneStats`.
pub type GetLaneStats = unsafe extern "C" fn(
    comm: *mut c_void,
    lane: c_int,
    out: *mut LaneStats,
    out_size: usize,
) -> Status;

const _: () = assert!(size_of::<SchedState>() == 1048);
