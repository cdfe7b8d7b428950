//! Completion queues and RC queue pairs.

use std::io;
use std::mem::MaybeUninit;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use crate::library::{check, created, provided};
use crate::sys::*;
use crate::{Context, Domain};

pub struct CompletionQueue {
    raw: NonNull<ibv_cq>,
    poll: PollCq,
    context: Arc<Context>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for CompletionQueue {}
// SAFETY: as above.
unsafe impl Sync for CompletionQueue {}

impl CompletionQueue {
    pub fn new(context: &Arc<Context>, entries: u32) -> io::Result<Arc<Self>> {
        let poll = provided(context.fields().ops.poll_cq)?;
        let create = context.library.ibv_create_cq;
        let entries = i32::try_from(entries).map_err(io::Error::other)?;
        // SAFETY: the context is open, and a queue needs no channel.
        let raw =
            created(unsafe { create(context.raw.as_ptr(), entries, null_mut(), null_mut(), 0) })?;
        Ok(Arc::new(Self {
            raw,
            poll,
            context: context.clone(),
        }))
    }

    /// Fills the start of `into` and returns that part.
    #[inline]
    pub fn poll<'a, const N: usize>(&self, into: &'a mut [ibv_wc; N]) -> io::Result<&'a [ibv_wc]> {
        // SAFETY: the queue is live and there is room for `N` entries.
        let count = unsafe { (self.poll)(self.raw.as_ptr(), N as i32, into.as_mut_ptr()) };
        into.get(..count as usize)
            .ok_or_else(|| io::Error::from_raw_os_error(libc::EIO))
    }
}

/// A completion queue, with all that a poll needs at hand.
pub struct Poller {
    raw: NonNull<ibv_cq>,
    poll: PollCq,
    _queue: Arc<CompletionQueue>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Poller {}
// SAFETY: as above.
unsafe impl Sync for Poller {}

impl Poller {
    pub fn new(queue: &Arc<CompletionQueue>) -> Self {
        Self {
            raw: queue.raw,
            poll: queue.poll,
            _queue: queue.clone(),
        }
    }

    /// Fills the start of `into` and returns how many entries that is, or a negative number.
    #[inline(always)]
    pub fn poll<const N: usize>(&self, into: &mut Completions<N>) -> i32 {
        // SAFETY: the queue is live and there is room for `N` entries.
        unsafe { (self.poll)(self.raw.as_ptr(), N as i32, into.0.as_mut_ptr()) }
    }
}

/// Room for a poll's entries.
pub struct Completions<const N: usize>(Box<[ibv_wc; N]>);

impl<const N: usize> Default for Completions<N> {
    fn default() -> Self {
        Self(Box::new(std::array::from_fn(|_| ibv_wc::default())))
    }
}

impl<const N: usize> Completions<N> {
    /// The address is read afresh. Most polls find nothing, and keeping it in a register across
    /// them would cost each a save and a restore.
    #[inline(always)]
    pub fn entries(&self) -> &[ibv_wc; N] {
        // SAFETY: a box of a sized type is a pointer to it, and this one is borrowed.
        unsafe { (&raw const self.0).cast::<&[ibv_wc; N]>().read_volatile() }
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pairs hold the queue, so none is left.
        unsafe { (self.context.library.ibv_destroy_cq)(self.raw.as_ptr()) };
    }
}

/// Dropping it ends the NIC's use of all memory through it.
pub struct QueuePair {
    raw: NonNull<ibv_qp>,
    post_send: PostSend,
    post_recv: PostRecv,
    granted: ibv_qp_cap,
    domain: Arc<Domain>,
    _completions: Arc<CompletionQueue>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for QueuePair {}
// SAFETY: as above.
unsafe impl Sync for QueuePair {}

impl QueuePair {
    pub fn new(
        domain: &Arc<Domain>,
        completions: &Arc<CompletionQueue>,
        wanted: ibv_qp_cap,
    ) -> io::Result<Self> {
        let operations = &domain.context.fields().ops;
        let post_send = provided(operations.post_send)?;
        let post_recv = provided(operations.post_recv)?;
        let mut init = ibv_qp_init_attr {
            send_cq: completions.raw.as_ptr(),
            recv_cq: completions.raw.as_ptr(),
            cap: wanted,
            qp_type: IBV_QPT_RC,
            ..Default::default()
        };
        let create = domain.context.library.ibv_create_qp;
        // SAFETY: the domain and the queue are live, and the result holds both.
        let raw = created(unsafe { create(domain.raw.as_ptr(), &mut init) })?;
        Ok(Self {
            raw,
            post_send,
            post_recv,
            granted: init.cap,
            domain: domain.clone(),
            _completions: completions.clone(),
        })
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is live.
        unsafe { (*self.raw.as_ptr()).qp_num }
    }

    /// The capacities that the provider gave, which are at least those asked for.
    pub fn granted(&self) -> &ibv_qp_cap {
        &self.granted
    }

    /// `mask` holds the `IBV_QP_*` bits of the attributes to apply.
    pub fn modify(&self, mut attributes: ibv_qp_attr, mask: u32) -> io::Result<()> {
        let modify = self.domain.context.library.ibv_modify_qp;
        // SAFETY: the queue pair is live, and the attributes hold no pointer.
        check(unsafe { modify(self.raw.as_ptr(), &mut attributes, mask as i32) })
    }

    /// The provider's options for enhanced connection establishment, if it has any.
    pub fn options(&self) -> Option<ibv_ece> {
        let query = self.domain.context.library.ibv_query_ece?;
        let mut options = ibv_ece::default();
        // SAFETY: the queue pair is live and the output is of the right type.
        check(unsafe { query(self.raw.as_ptr(), &mut options) }).ok()?;
        Some(options)
    }

    /// Offers the peer's options, before the queue pair is made ready to receive.
    pub fn set_options(&self, mut options: ibv_ece) -> io::Result<()> {
        let set = provided(self.domain.context.library.ibv_set_ece)?;
        // SAFETY: the queue pair is live and the argument is of the right type.
        check(unsafe { set(self.raw.as_ptr(), &mut options) })
    }

    /// On an error, some first part of the chain may have been posted.
    ///
    /// # Safety
    /// `chain` is a valid list, and the memory that it names stays valid until it completes or
    /// the queue pair is dropped.
    #[inline]
    pub unsafe fn post_send(&self, chain: *mut ibv_send_wr) -> io::Result<()> {
        let mut refused = MaybeUninit::uninit();
        // SAFETY: the queue pair is live, and the caller answers for the chain.
        check(unsafe { (self.post_send)(self.raw.as_ptr(), chain, refused.as_mut_ptr()) })
    }

    /// Posts `count` receives without buffers, which immediates use up.
    pub fn post_empty_receives(&self, id: u64, count: usize) -> io::Result<()> {
        self.post_receives(&mut EmptyReceives::new(id), count)
    }

    /// The same, from a list that is made once.
    pub fn post_receives(&self, list: &mut EmptyReceives, count: usize) -> io::Result<()> {
        list.chains(count).try_for_each(|chain| {
            let mut refused = MaybeUninit::uninit();
            // SAFETY: the queue pair is live, and the chain names no memory.
            check(unsafe { (self.post_recv)(self.raw.as_ptr(), chain, refused.as_mut_ptr()) })
        })
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: the queue pair is live, and this is its only owner.
        unsafe { (self.domain.context.library.ibv_destroy_qp)(self.raw.as_ptr()) };
    }
}

/// A list of receives without buffers, all with one id.
pub struct EmptyReceives(Vec<ibv_recv_wr>);

// SAFETY: its pointers lead only into itself.
unsafe impl Send for EmptyReceives {}
// SAFETY: nothing is read through a shared reference.
unsafe impl Sync for EmptyReceives {}

impl EmptyReceives {
    pub fn new(id: u64) -> Self {
        const LENGTH: usize = 64;
        let mut list = vec![
            ibv_recv_wr {
                wr_id: id,
                ..Default::default()
            };
            LENGTH
        ];
        let first = list.as_mut_ptr();
        for index in 1..LENGTH {
            // SAFETY: both entries are within the list, whose memory never moves.
            unsafe { (*first.add(index - 1)).next = first.add(index) };
        }
        Self(list)
    }

    /// Tails of the list that together have `count` receives.
    fn chains(&mut self, count: usize) -> impl Iterator<Item = *mut ibv_recv_wr> {
        let (first, longest) = (self.0.as_mut_ptr(), self.0.len());
        let tail = move |posted: usize| first.wrapping_add(longest.saturating_sub(count - posted));
        (0..count).step_by(longest).map(tail)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_count_of_empty_receives_is_chained_exactly() {
        let mut list = EmptyReceives::new(7);
        for count in [0, 1, 63, 64, 65, 128, 511] {
            let mut receives = Vec::new();
            for mut next in list.chains(count) {
                // SAFETY: a chain stays within the list.
                while let Some(receive) = unsafe { next.as_ref() } {
                    receives.push((receive.wr_id, receive.num_sge));
                    next = receive.next;
                }
            }
            assert_eq!(receives, vec![(7, 0); count]);
        }
    }
}
