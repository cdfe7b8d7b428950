//! Words for statuses and events.

use std::ffi::{CStr, c_char};

use braid_verbs::sys::*;

use super::export;

export!(ibv_wc_status_str, ibv_event_type_str);

extern "C" fn ibv_wc_status_str(status: u32) -> *const c_char {
    CStr::as_ptr(match status {
        IBV_WC_SUCCESS => c"success",
        IBV_WC_LOC_LEN_ERR => c"local length error",
        IBV_WC_LOC_PROT_ERR => c"local protection error",
        IBV_WC_WR_FLUSH_ERR => c"work request flushed",
        IBV_WC_REM_INV_REQ_ERR => c"remote invalid request error",
        IBV_WC_REM_ACCESS_ERR => c"remote access error",
        IBV_WC_REM_OP_ERR => c"remote operation error",
        IBV_WC_RETRY_EXC_ERR => c"transport retry counter exceeded",
        IBV_WC_RNR_RETRY_EXC_ERR => c"RNR retry counter exceeded",
        _ => c"unknown",
    })
}

extern "C" fn ibv_event_type_str(event: u32) -> *const c_char {
    CStr::as_ptr(match event {
        IBV_EVENT_CQ_ERR => c"CQ error",
        IBV_EVENT_QP_FATAL => c"QP fatal error",
        IBV_EVENT_QP_REQ_ERR => c"QP invalid request error",
        IBV_EVENT_QP_ACCESS_ERR => c"QP access error",
        IBV_EVENT_DEVICE_FATAL => c"device fatal error",
        IBV_EVENT_PORT_ACTIVE => c"port active",
        IBV_EVENT_PORT_ERR => c"port error",
        IBV_EVENT_QP_LAST_WQE_REACHED => c"last WQE reached",
        IBV_EVENT_GID_CHANGE => c"GID table change",
        _ => c"unknown",
    })
}
