//! What the kernel says of a network interface by ioctl, which, unlike sysfs, always answers for
//! this process's network namespace.

use std::ffi::{CStr, c_char};
use std::os::fd::AsRawFd;

use socket2::{Domain, Socket, Type};
use zerocopy::IntoBytes;

const GET_SET_SIZES: u32 = 0x37;
const GET_STRINGS: u32 = 0x1b;
const GET_STATISTICS: u32 = 0x1d;
const STATISTICS_SET: u32 = 1;
const NAME_BYTES: usize = 32;

/// # Safety
/// `data` is null, or points to all that `command` reads and writes.
unsafe fn ask(interface: &str, command: libc::c_ulong, data: *mut u32) -> Option<libc::ifreq> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None).ok()?;
    // SAFETY: all zeroes is a valid `ifreq`.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    let name = &mut request.ifr_name[..libc::IFNAMSIZ - 1];
    for (place, byte) in name.iter_mut().zip(interface.bytes()) {
        *place = byte as c_char;
    }
    request.ifr_ifru.ifru_data = data.cast();
    // SAFETY: the request is valid, and the caller answers for `data`.
    let status = unsafe { libc::ioctl(socket.as_raw_fd(), command as _, &mut request) };
    (status == 0).then_some(request)
}

pub fn mtu(interface: &str) -> Option<u32> {
    // SAFETY: this command takes no data, and answers in that field.
    unsafe {
        let answer = ask(interface, libc::SIOCGIFMTU, std::ptr::null_mut())?;
        answer.ifr_ifru.ifru_mtu.try_into().ok()
    }
}

/// What `ethtool -S` prints.
pub fn statistics(interface: &str) -> Option<Vec<(String, u64)>> {
    let ethtool = |head: &[u32], room: usize| {
        let mut payload = head.to_vec();
        payload.resize(head.len() + room.div_ceil(4), 0);
        // SAFETY: each caller below leaves room for the whole answer.
        unsafe { ask(interface, libc::SIOCETHTOOL, payload.as_mut_ptr()) }?;
        Some(payload)
    };
    let count = ethtool(&[GET_SET_SIZES, 0, 1 << STATISTICS_SET, 0], 4)?[4];
    // The kernel writes as many as there are by then, and a driver may add queues meanwhile.
    let most = 4 * count as usize + 4096;
    let names = ethtool(&[GET_STRINGS, STATISTICS_SET, count], most * NAME_BYTES)?;
    let values = ethtool(&[GET_STATISTICS, count], most * 8)?;
    if [names[2], values[1]] != [count; 2] {
        return None;
    }
    let names = names[3..].as_bytes().chunks(NAME_BYTES).map(|name| {
        let name = CStr::from_bytes_until_nul(name).map_or(name, CStr::to_bytes);
        String::from_utf8_lossy(name).trim().to_owned()
    });
    let (values, _) = values[2..].as_bytes().as_chunks();
    let values = values.iter().copied().map(u64::from_ne_bytes);
    Some(names.zip(values).take(count as usize).collect())
}
