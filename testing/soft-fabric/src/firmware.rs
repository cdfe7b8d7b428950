//! Slow and failing control calls: firmware commands and the resolution of neighbours.

use std::ffi::CStr;
use std::time::Duration;

use crate::Fabric;
use crate::fabric::nanoseconds;

/// How long Linux tries to resolve a neighbour.
pub const NEIGHBOUR_TIMEOUT: Duration = Duration::from_secs(1);

impl Fabric {
    /// See [`Config::firmware_time`](crate::Config::firmware_time). It applies to commands issued
    /// from now on.
    pub fn set_firmware_time(&self, time: Duration) {
        self.shared.firmware_ns.set(nanoseconds(time));
    }

    /// While a device's firmware is stalled none of its commands ends, so a test can act in the
    /// middle of one without timing anything.
    pub fn set_firmware_stalled(&self, device: usize, stalled: bool) {
        let firmware = &self.shared.devices()[device].firmware;
        firmware.stalled.set(stalled.into());
    }

    /// How many commands all processes have issued to a device, whether finished or not.
    pub fn firmware_commands(&self, device: usize) -> u64 {
        self.shared.devices()[device].firmware.issued.get()
    }

    /// Makes `device` a neighbour that cannot be resolved: a move to RTR that is addressed to it
    /// blocks for `timeout` (see [`NEIGHBOUR_TIMEOUT`]), fails with `ETIMEDOUT` and changes
    /// nothing. Connected queue pairs, and those that connect to themselves, are not affected.
    pub fn set_unresolvable(&self, device: usize, timeout: Option<Duration>) {
        let word = timeout.map_or(0, |timeout| nanoseconds(timeout) + 1);
        self.shared.devices()[device].unresolvable_ns.set(word);
    }

    /// How many moves to RTR have begun to wait for it so.
    pub fn unresolved_waits(&self, device: usize) -> u64 {
        self.shared.devices()[device].unresolved_waits.get()
    }

    /// Until set to `None`, `ibv_destroy_qp` on a device fails with `errno` at the end of its first
    /// command. The queue pair goes on working.
    pub fn set_destroy_qp_error(&self, device: usize, errno: Option<i32>) {
        let firmware = &self.shared.devices()[device].firmware;
        firmware.destroy_qp_errno.set(errno.unwrap_or(0) as u32);
    }

    /// Until set to `None`, `ibv_dereg_mr` on a device fails with `errno`. The keys stay valid.
    pub fn set_dereg_mr_error(&self, device: usize, errno: Option<i32>) {
        let firmware = &self.shared.devices()[device].firmware;
        firmware.dereg_mr_errno.set(errno.unwrap_or(0) as u32);
    }
}

/// How many firmware commands the calling thread has issued, whatever time they took. A wait for
/// an unresolvable neighbour counts as one. `None` unless this process has loaded the stand-in
/// library.
pub fn thread_firmware_commands() -> Option<u64> {
    const SONAME: &CStr = c"libibverbs.so.1";
    const COUNTER: &CStr = c"soft_fabric_thread_commands";
    // SAFETY: `RTLD_NOLOAD` runs no new code. Only the stand-in has the symbol, with this
    // signature, and the handle keeps it loaded for the call.
    unsafe {
        let library = libc::dlopen(SONAME.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if library.is_null() {
            return None;
        }
        let counter: Option<extern "C" fn() -> u64> =
            std::mem::transmute(libc::dlsym(library, COUNTER.as_ptr()));
        let count = counter.map(|counter| counter());
        libc::dlclose(library);
        count
    }
}
