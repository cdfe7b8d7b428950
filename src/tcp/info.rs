//! What the kernel knows of a stream.

use std::mem::offset_of;
use std::os::fd::{AsRawFd, BorrowedFd};

use zerocopy::{FromBytes, FromZeros, IntoBytes};

/// The parts of the kernel's `tcp_info` that we read; `libc` has only its oldest fields.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct Info {
    _states: [u8; 3],
    pub unanswered_probes: u8,
    _options: [u32; 3],
    pub segment_bytes: u32,
    _receive_segment: u32,
    pub unacknowledged_segments: u32,
    _times: [u32; 10],
    pub round_trip_micros: u32,
    _congestion: [u32; 7],
    pub retransmits: u32,
    _pacing: [u64; 2],
    pub bytes_acknowledged: u64,
    _received: [u32; 4],
    pub unsent_bytes: u32,
    pub shortest_round_trip_micros: u32,
    _rates: [u32; 4],
    /// With bytes to send or unacknowledged; `u64::MAX` before Linux 4.10, which also lacks the next.
    pub busy_micros: u64,
    pub receiver_limited_micros: u64,
    _deliveries: [u32; 11],
    /// Stays 0 before Linux 5.4.
    pub peer_window: u32,
}

const _: () = {
    assert!(offset_of!(Info, round_trip_micros) == 68);
    assert!(offset_of!(Info, retransmits) == 100);
    assert!(offset_of!(Info, bytes_acknowledged) == 120);
    assert!(offset_of!(Info, unsent_bytes) == 144);
    assert!(offset_of!(Info, busy_micros) == 168);
    assert!(offset_of!(Info, peer_window) == 228);
};

impl Info {
    /// A failure reads as an idle stream.
    pub fn of(socket: BorrowedFd) -> Self {
        let mut info = Self::new_zeroed();
        info.busy_micros = u64::MAX;
        let mut length = size_of::<Self>() as libc::socklen_t;
        let (fd, into) = (socket.as_raw_fd(), info.as_mut_bytes().as_mut_ptr().cast());
        // SAFETY: `length` is the size of `info`. What the kernel does not know stays as it is.
        unsafe { libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, into, &mut length) };
        info
    }

    pub fn has_delivered_all(&self) -> bool {
        self.unacknowledged_segments == 0 && self.unsent_bytes == 0
    }
}
