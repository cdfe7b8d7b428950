//! What one process shows to the others, and how they learn of its death.

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::{Address, INBOX_LEN, MAX_OBJECTS, MAX_PROCESSES, RECEIVE_WORDS, U32, U64};

/// A queue pair as its peer's NIC sees it.
#[repr(C, align(64))]
pub struct QpSlot {
    /// Zero while the slot is free.
    pub number: U32,
    pub state: U32,
    /// Zero until connected.
    pub peer: U32,
    pub device: U32,
    pub pd: U32,
    pub access: U32,
    /// Zero if it refuses reads and atomics whatever `access` says.
    pub serves_reads: U32,
    pub mtu: U32,
    pub min_rnr_timer: U32,
    pub receive_cq: U32,
    /// Where its receive queue starts in [`Process::receives`].
    pub receive_queue: U32,
    /// The path plus one; zero for none.
    pub path: U32,
    pub direction: U32,
    /// The path, plus one, whose count of pairs this end has raised.
    pub counted_on: U32,
    pub pkey_index: U32,
    pub service_level: U32,
    pub peer_lid: U32,
    pub is_global: U32,
    pub gid_index: U32,
    pub traffic_class: U32,
    pub flow_label: U32,
    /// What the entry at `gid_index` held when the queue pair was connected.
    pub gid: Address,
    pub peer_gid: Address,
    pub timeout: U32,
    pub retry_count: U32,
    pub expected_psn: U32,
    /// One more than the options that `ibv_set_ece` accepted; zero if it was not called.
    pub ece: U64,
    /// The bytes a second that congestion control allows it; zero for any.
    pub throttle: U64,
    pub bytes_sent: U64,
    pub messages_sent: U64,
}

#[repr(C)]
pub struct MrSlot {
    /// Zero while the slot is free.
    pub lkey: U32,
    pub access: U32,
    pub pd: U32,
    pub device: U32,
    pub is_dma_buf: U32,
    pub is_direct: U32,
    pub address: U64,
    pub iova: U64,
    pub length: U64,
}

impl MrSlot {
    /// Makes an rkey of an lkey. They differ so that a mix-up is caught.
    pub const REMOTE: u32 = 1 << 31;
}

/// Notices from one requester's process to one responder's: a ring with a single writer.
#[repr(C, align(64))]
pub struct Inbox {
    pub written: U64,
    pub notices: [[U64; 3]; INBOX_LEN],
    pub read: U64,
}

/// These outlive the process, and the next one in its slot adds to them.
#[repr(C, align(64))]
pub struct Totals {
    pub send_requests: U64,
    pub receive_requests: U64,
    pub doorbells: U64,
    pub completions: U64,
    pub registrations: U64,
    pub retransmissions: U64,
    pub receiver_not_ready: U64,
}

/// A robust mutex that a thread of the process holds for life; the kernel frees it at death.
#[repr(C, align(64))]
pub(super) struct Pulse(UnsafeCell<libc::pthread_mutex_t>);

// SAFETY: only pthread's own functions touch the mutex.
unsafe impl Sync for Pulse {}

impl Pulse {
    pub fn try_take(&self) -> bool {
        // SAFETY: initialised when the fabric was created.
        unsafe {
            match libc::pthread_mutex_trylock(self.0.get()) {
                libc::EOWNERDEAD => libc::pthread_mutex_consistent(self.0.get()) == 0,
                result => result == 0,
            }
        }
    }

    pub fn release(&self) {
        // SAFETY: as above; a robust mutex checks its owner.
        unsafe { libc::pthread_mutex_unlock(self.0.get()) };
    }
}

#[repr(C)]
pub struct Process {
    /// A bit for each inbox that has notices, and [`super::PORT_NEWS`].
    pub news: U64,
    /// The futex on which its background thread sleeps.
    pub bell: U32,
    /// Zero while the slot is free.
    pub pid: U32,
    pub(super) pulse: Pulse,
    /// The responder and the memory that it is working on. It announces them here and then
    /// checks them; their owner withdraws them and then waits until no process names them.
    pub touching_qp: U32,
    pub touching_mr: U32,
    /// The process slot, plus one, that is in the middle of an atomic on this one's memory.
    pub atomic_holder: U32,
    pub live_cqs: U32,
    /// How much of `qps` and `mrs` has ever been used.
    pub qp_end: U32,
    pub mr_end: U32,
    pub totals: Totals,
    /// Non-zero for each completion queue that waits to be notified.
    pub armed: [U32; MAX_OBJECTS],
    pub qps: [QpSlot; MAX_OBJECTS],
    pub mrs: [MrSlot; MAX_OBJECTS],
    pub inboxes: [Inbox; MAX_PROCESSES],
    pub receives: [U64; RECEIVE_WORDS],
}

impl Process {
    pub(super) fn initialise(&self) {
        let mut attributes = MaybeUninit::uninit();
        let attributes = attributes.as_mut_ptr();
        // SAFETY: the attributes are initialised first, and nobody else has the file yet.
        unsafe {
            libc::pthread_mutexattr_init(attributes);
            libc::pthread_mutexattr_setpshared(attributes, libc::PTHREAD_PROCESS_SHARED);
            libc::pthread_mutexattr_setrobust(attributes, libc::PTHREAD_MUTEX_ROBUST);
            libc::pthread_mutex_init(self.pulse.0.get(), attributes);
            libc::pthread_mutexattr_destroy(attributes);
        }
    }

    pub fn live_qps(&self) -> impl Iterator<Item = &QpSlot> {
        self.qps[..self.qp_end.get() as usize]
            .iter()
            .filter(|qp| qp.number.get() != 0)
    }

    pub fn live_mrs(&self) -> impl Iterator<Item = &MrSlot> {
        self.mrs[..self.mr_end.get() as usize]
            .iter()
            .filter(|mr| mr.lkey.get() != 0)
    }

    pub fn tell(&self, news: u64) {
        self.news.0.fetch_or(news, SeqCst);
    }

    /// Wakes the process's background thread.
    pub fn ring(&self) {
        self.bell.add(1);
        // SAFETY: the address is that of a live word.
        unsafe { libc::syscall(libc::SYS_futex, self.bell.0.as_ptr(), libc::FUTEX_WAKE, 1) };
    }

    /// Sleeps until the bell no longer reads `heard`, for at most `limit`.
    pub fn sleep(&self, heard: u32, limit: Duration) {
        let limit = libc::timespec {
            tv_sec: limit.as_secs() as _,
            tv_nsec: limit.subsec_nanos() as _,
        };
        // SAFETY: both addresses are live for the call.
        unsafe {
            libc::syscall(
                libc::SYS_futex,
                self.bell.0.as_ptr(),
                libc::FUTEX_WAIT,
                heard,
                &raw const limit,
            )
        };
    }
}
