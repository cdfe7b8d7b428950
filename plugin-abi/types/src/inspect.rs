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

/// `struct ncclIbCastResiliencyState`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct ResiliencyState {
    pub recovery_enabled: bool,
    pub in_progress: bool,
    pub outstanding_requests: c_int,
    pub outstanding_recovery: c_int,
    pub ndevs: c_int,
    /// Each is one of [`member_state`].
    pub dev_state: [c_int; 4],
    pub recovery_count: [c_int; 4],
}

pub mod member_state {
    use std::ffi::c_int;

    pub const OK: c_int = 0;
    pub const ERROR: c_int = 1;
    pub const RECOVERING: c_int = 2;
    pub const RECOVERED: c_int = 4;
    pub const FAILED: c_int = 5;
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
    /// 1 if it is not up because it is not needed now.
    pub spare: u64,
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

/// `ncclIbCastGetResiliencyState`.
pub type GetResiliencyState =
    unsafe extern "C" fn(comm: *mut c_void, out: *mut ResiliencyState) -> Status;

/// `ncclIbCastGetRepostCount`.
pub type GetRepostCount = unsafe extern "C" fn(comm: *mut c_void, out: *mut c_int) -> Status;

/// `braidGetLaneCount`.
pub type GetLaneCount = unsafe extern "C" fn(comm: *mut c_void, out: *mut c_int) -> Status;

/// `braidGetLaneStats`.
pub type GetLaneStats = unsafe extern "C" fn(
    comm: *mut c_void,
    lane: c_int,
    out: *mut LaneStats,
    out_size: usize,
) -> Status;

/// `braidKillLane`.
pub type KillLane = unsafe extern "C" fn(comm: *mut c_void, lane: c_int) -> Status;

const _: () = assert!(size_of::<SchedState>() == 1048 && size_of::<ResiliencyState>() == 48);
