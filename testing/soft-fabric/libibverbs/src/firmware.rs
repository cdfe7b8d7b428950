//! What a control call waits for: firmware, and a neighbour. Callers hold no lock, so other
//! threads' posts and polls go on.

use std::cell::Cell;
use std::net::Ipv6Addr;
use std::thread::sleep;
use std::time::Duration;

use braid_soft_fabric::shared::{Device, GID_TABLE_LEN, Shared, U32};
use braid_verbs::sys::ibv_ah_attr;

use crate::nic::{Result, now};

const STALL_CHECK: Duration = Duration::from_micros(200);

thread_local! {
    static COMMANDS: Cell<u64> = const { Cell::new(0) };
}

pub fn thread_commands() -> u64 {
    COMMANDS.get()
}

/// Issues one command and sleeps until it ends.
pub fn command(shared: &Shared, device: &Device) {
    let firmware = &device.firmware;
    COMMANDS.set(COMMANDS.get() + 1);
    firmware.issued.add(1);
    if let duration @ 1.. = shared.firmware_ns.get() {
        let start = now();
        sleep(Duration::from_nanos(firmware.book(start, duration) - start));
    }
    while firmware.stalled.get() != 0 {
        sleep(STALL_CHECK);
    }
}

/// Fails if a test has put an errno in `word`.
pub fn injected(word: &U32) -> Result<()> {
    match word.get() {
        0 => Ok(()),
        errno => Err(errno as i32),
    }
}

/// Blocks and fails if `address` is that of an unresolvable device.
pub fn resolve(shared: &Shared, address: &ibv_ah_attr) -> Result<()> {
    for (index, device) in shared.devices().iter().enumerate() {
        if let Some(timeout) = device.unresolvable_ns.get().checked_sub(1)
            && is_addressed(index, device, address)
        {
            COMMANDS.set(COMMANDS.get() + 1);
            device.unresolved_waits.add(1);
            sleep(Duration::from_nanos(timeout));
            return Err(libc::ETIMEDOUT);
        }
    }
    Ok(())
}

fn is_addressed(index: usize, device: &Device, address: &ibv_ah_attr) -> bool {
    if address.is_global == 0 {
        return address.dlid == Device::lid(index);
    }
    let wanted = Ipv6Addr::from(address.grh.dgid.raw);
    (0..GID_TABLE_LEN).any(|slot| device.gid(slot).is_some_and(|gid| gid.address == wanted))
}
