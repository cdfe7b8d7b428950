//! Completion queues and RC queue pairs.

use std::io;
use std::mem::MaybeUninit;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use crate::context::Context;
use crate::library::{check, created, provided};
use crate::memory::Domain;
use crate::sys::*;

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

    /// Adds as many completions as `into` has room for without growing.
    #[inline]
    pub fn poll(&self, into: &mut Vec<ibv_wc>) -> io::Result<()> {
        let room = into.spare_capacity_mut();
        // SAFETY: the queue is live, and it writes no more entries than it is told to.
        let count = unsafe {
            (self.poll)(
                self.raw.as_ptr(),
                room.len() as i32,
                room.as_mut_ptr().cast(),
            )
        };
        if count < 0 {
            return Err(broken(count));
        }
        // SAFETY: so many have been written.
        unsafe { into.set_len(into.len() + count as usize) };
        Ok(())
    }
}

#[cold]
fn broken(code: i32) -> io::Error {
    io::Error::other(format!("the provider returned {code}"))
}

/// One that cannot be destroyed is leaked. The provider owns its memory, so that does no harm.
impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pairs hold the queue, so none is left.
        unsafe { (self.context.library.ibv_destroy_cq)(self.raw.as_ptr()) };
    }
}

pub struct QueuePair {
    raw: NonNull<ibv_qp>,
    post_send: PostSend,
    post_recv: PostRecv,
    granted: ibv_qp_cap,
    domain: Arc<Domain>,
    completions: Arc<CompletionQueue>,
    is_released: bool,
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
            completions: completions.clone(),
            is_released: false,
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

    /// What the driver reports as the flow label, once it is connected. It waits for firmware.
    pub fn flow_label(&self) -> io::Result<u32> {
        let query = self.domain.context.library.ibv_query_qp;
        let (mut attributes, mut init) = (ibv_qp_attr::default(), ibv_qp_init_attr::default());
        // SAFETY: the queue pair is live and the outputs are of the right types.
        check(unsafe {
            query(
                self.raw.as_ptr(),
                &mut attributes,
                IBV_QP_AV as i32,
                &mut init,
            )
        })?;
        Ok(attributes.ah_attr.grh.flow_label)
    }

    /// The provider's options for enhanced connection establishment, if it has any.
    pub fn ece(&self) -> Option<ibv_ece> {
        let query = self.domain.context.library.ibv_query_ece?;
        let mut options = ibv_ece::default();
        // SAFETY: the queue pair is live and the output is of the right type.
        check(unsafe { query(self.raw.as_ptr(), &mut options) }).ok()?;
        Some(options)
    }

    /// Offers the peer's options, before the queue pair is made ready to receive.
    pub fn set_ece(&self, mut options: ibv_ece) -> io::Result<()> {
        let set = provided(self.domain.context.library.ibv_set_ece)?;
        // SAFETY: the queue pair is live and the argument is of the right type.
        check(unsafe { set(self.raw.as_ptr(), &mut options) })
    }

    /// On an error, some first part of the chain may have been posted.
    ///
    /// # Safety
    /// `chain` is a valid list, and the memory that it names stays valid until it completes or
    /// the queue pair is destroyed.
    #[inline]
    pub unsafe fn post_send(&self, chain: *mut ibv_send_wr) -> io::Result<()> {
        let mut refused = MaybeUninit::uninit();
        // SAFETY: the queue pair is live, and the caller answers for the chain.
        check(unsafe { (self.post_send)(self.raw.as_ptr(), chain, refused.as_mut_ptr()) })
    }

    /// Posts `count` receives without buffers, which immediates use up.
    pub fn post_receives(&self, list: &mut EmptyReceives, count: usize) -> io::Result<()> {
        list.chains(count).try_for_each(|chain| {
            let mut refused = MaybeUninit::uninit();
            // SAFETY: the queue pair is live, and the chain names no memory.
            check(unsafe { (self.post_recv)(self.raw.as_ptr(), chain, refused.as_mut_ptr()) })
        })
    }

    /// After an error it may go on working, and is leaked with what it uses.
    pub fn destroy(mut self) -> io::Result<()> {
        self.release()
    }

    fn release(&mut self) -> io::Result<()> {
        if std::mem::replace(&mut self.is_released, true) {
            return Ok(());
        }
        let context = &self.domain.context;
        // SAFETY: the queue pair is live, and this is its only owner.
        let code = unsafe { (context.library.ibv_destroy_qp)(self.raw.as_ptr()) };
        context.check_release(code).inspect_err(|_| {
            let failed = ibv_qp_attr {
                qp_state: IBV_QPS_ERR,
                ..Default::default()
            };
            // It is the next best thing, but firmware that refused one command proves nothing by it.
            let _ = self.modify(failed, IBV_QP_STATE);
            std::mem::forget((self.domain.clone(), self.completions.clone()));
        })
    }
}

/// For a queue pair that has been given no memory. Any other is ended by `destroy`.
impl Drop for QueuePair {
    fn drop(&mut self) {
        let _ = self.release();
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
