//! Flow control and congestion control, which a test applies by hand.

use std::time::Duration;

use crate::fabric::nanoseconds;
use crate::shared::{now, split_qp_number};
use crate::{Fabric, Rate};

impl Fabric {
    /// Nothing leaves the device's port for this long, and nothing is lost.
    pub fn pause_port(&self, device: usize, time: Duration) {
        let until = now() + nanoseconds(time);
        self.shared.devices()[device].paused_until.set(until);
    }

    /// Holds what one queue pair sends to this rate, whatever its path has room for.
    pub fn throttle(&self, queue_pair: u32, rate: Rate) {
        let (process, index) = split_qp_number(queue_pair).expect("a queue pair's number");
        let slot = &self.shared.processes[process].qps[index];
        slot.throttle.set(rate.bytes_per_second);
    }
}
