//! The inspect API, which `include/braid_inspect.h` declares and documents.
//!
//! # Safety
//! Each pointer is null or valid as that header says, and the comm is not closed during the call.
#![allow(non_snake_case, clippy::missing_safety_doc)]

use std::ffi::c_int;

use braid::CastParameters;
use braid_abi::Status;
use braid_abi::inspect::{LaneStats, MAX_LANES, ResiliencyState, SchedState, member_state};

use crate::guard::{guard, invalid, output};
use crate::handles::{Comm, Opaque};

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclIbCastGetSchedState(comm: Opaque, out: *mut SchedState) -> Status {
    guard(|| {
        // SAFETY: see the module.
        let state = unsafe { Comm::new(comm).get() }?.cast_state();
        if out.is_null() {
            return Err(invalid("the pointer for the scheduler's state is null"));
        }
        let total = |tokens: &[u32]| tokens.iter().sum::<u32>() as c_int;
        // SAFETY: see the module. Field by field, since `out` may be uninitialised and entries
        // beyond the lanes must stay as they are.
        unsafe {
            for (lane, (&initial, &active)) in state
                .initial_tokens
                .iter()
                .zip(&state.active_tokens)
                .enumerate()
            {
                (*out).init_qp_tokens[lane] = initial as c_int;
                (*out).active_qp_tokens[lane] = active as c_int;
            }
            (*out).nqps = state.initial_tokens.len() as c_int;
            (*out).qp_index = state.cursor as c_int;
            (*out).init_tot_tokens = total(&state.initial_tokens);
            (*out).active_tot_tokens = total(&state.active_tokens);
            (*out).split_data_min = state.parameters.split_min;
            (*out).sched_init = state.initialised;
            (*out).sched_enable = state.parameters.enabled;
            (*out).do_wrr = state.parameters.round_robin;
            (*out).split_data = state.parameters.split;
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclIbCastSetTokens(
    comm: Opaque,
    tokens: *const c_int,
    lanes: c_int,
) -> Status {
    guard(|| {
        if tokens.is_null() || !(1..=MAX_LANES as c_int).contains(&lanes) {
            return Err(invalid(format_args!(
                "expected an array of 1 to {MAX_LANES} token counts"
            )));
        }
        // SAFETY: see the module.
        let (connection, tokens) = unsafe {
            (
                Comm::new(comm).get()?,
                std::slice::from_raw_parts(tokens, lanes as usize),
            )
        };
        let tokens: Result<Vec<u32>, _> =
            tokens.iter().map(|&count| u32::try_from(count)).collect();
        connection.set_cast_tokens(&tokens.map_err(|_| invalid("a token count is negative"))?)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclIbCastSetSchedParms(
    comm: Opaque,
    enabled: bool,
    round_robin: bool,
    split: bool,
    split_min: u32,
) -> Status {
    let parameters = CastParameters {
        enabled,
        round_robin,
        split,
        split_min,
    };
    // SAFETY: see the module.
    guard(|| unsafe { Comm::new(comm).get() }?.set_cast_parameters(parameters))
}

/// As in IB-CAST, there is nothing to ask of a connection without failover.
unsafe fn status_with_failover(comm: Opaque) -> braid::Result<braid::Status> {
    // SAFETY: see the module.
    let status = unsafe { Comm::new(comm).get() }?.status();
    if status.failover {
        Ok(status)
    } else {
        Err(invalid("failover is off for this connection"))
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclIbCastGetResiliencyState(
    comm: Opaque,
    out: *mut ResiliencyState,
) -> Status {
    guard(|| {
        // SAFETY: see the module.
        let (status, out) = unsafe {
            (
                status_with_failover(comm)?,
                output(out, ResiliencyState::default())?,
            )
        };
        (out.recovery_enabled, out.ndevs) = (true, status.members as c_int);
        for member in 0..status.members {
            let lanes = || {
                status
                    .lanes
                    .iter()
                    .filter(|(_, own)| *own == member)
                    .map(|(lane, _)| lane)
            };
            let recoveries = lanes().map(|lane| lane.recoveries).sum::<u32>();
            let state = match () {
                () if status.ended => member_state::FAILED,
                () if lanes().any(|lane| lane.stranded.is_some()) => member_state::ERROR,
                () if lanes()
                    .any(|lane| !lane.up && !lane.spare && lane.fences > lane.recoveries) =>
                {
                    member_state::RECOVERING
                }
                () if recoveries > 0 => member_state::RECOVERED,
                () => member_state::OK,
            };
            (out.dev_state[member], out.recovery_count[member]) = (state, recoveries as c_int);
            out.in_progress |= state == member_state::ERROR;
            out.outstanding_recovery += c_int::from(state == member_state::RECOVERING);
            out.outstanding_requests +=
                lanes().filter_map(|lane| lane.stranded).sum::<u32>() as c_int;
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclIbCastGetRepostCount(comm: Opaque, out: *mut c_int) -> Status {
    guard(|| {
        // SAFETY: see the module.
        let (status, out) = unsafe { (status_with_failover(comm)?, output(out, 0)?) };
        let pieces: u64 = status
            .lanes
            .iter()
            .map(|(lane, _)| lane.resent_pieces)
            .sum();
        *out = pieces.try_into().unwrap_or(c_int::MAX);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn braidGetLaneCount(comm: Opaque, out: *mut c_int) -> Status {
    // SAFETY: see the module.
    guard(|| unsafe { output(out, Comm::new(comm).get()?.status().lanes.len() as c_int) }.map(drop))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn braidGetLaneStats(
    comm: Opaque,
    lane: c_int,
    out: *mut LaneStats,
    out_size: usize,
) -> Status {
    guard(|| {
        // SAFETY: see the module.
        let lanes = unsafe { Comm::new(comm).get() }?.status().lanes;
        let (found, _) = lanes.get(lane as usize).ok_or_else(|| {
            invalid(format_args!(
                "there is no lane {lane}, only {}",
                lanes.len()
            ))
        })?;
        if out.is_null() {
            return Err(invalid("the pointer for a lane's figures is null"));
        }
        let stats = LaneStats {
            bytes: found.bytes,
            pieces: found.pieces,
            rtt_ns: found.rtt_ns,
            resent_bytes: found.resent_bytes,
            fences: found.fences,
            up: found.up.into(),
            spare: found.spare.into(),
        };
        let (out, known) = (out.cast::<u8>(), out_size.min(size_of::<LaneStats>()));
        // SAFETY: `out` has `out_size` bytes. Fields of a later header than ours read as 0.
        unsafe {
            out.write_bytes(0, out_size);
            out.copy_from((&raw const stats).cast(), known);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn braidKillLane(comm: Opaque, lane: c_int) -> Status {
    guard(|| {
        let lane =
            usize::try_from(lane).map_err(|_| invalid(format_args!("there is no lane {lane}")))?;
        // SAFETY: see the module.
        unsafe { Comm::new(comm).get() }?.kill_lane(lane)
    })
}
