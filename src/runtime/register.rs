//! Registers memory with every NIC that may come to carry it. It cannot wait for a fault, since the
//! host closes a dma-buf straight after the call.

use arrayvec::ArrayVec;

use super::device::Member;
use super::shared::Facts;
use crate::error::{Result, error};
use crate::memory::{Lease, Range, Registered, Use};
use crate::verbs::Resources;

impl Facts {
    /// Also returns whether a standby has been barred. That never fails the call, unless it was the last hope.
    ///
    /// # Safety
    /// As for `Connection::register`.
    #[inline]
    pub(super) unsafe fn register(&self, range: Range) -> Result<(Registered, bool)> {
        let Range {
            address,
            length,
            memory,
            ..
        } = range;
        let end = address.checked_add(length);
        if length > 0 && (address == 0 || end.is_none_or(|end| end > i64::MAX as u64)) {
            return Err(error!(
                InvalidArgument,
                "cannot register {length} bytes at {address:#x}"
            ));
        } else if memory.is_on_gpu() && self.resources.is_none() {
            return Err(error!(InvalidArgument, "TCP carries only host memory"));
        }
        let (mut leases, mut has_barred) = (ArrayVec::<Lease, _>::new(), false);
        if let Some(resources) = self.resources.as_ref().filter(|_| length > 0) {
            let mut refusal = None;
            for verbs in self.device.members().iter().flat_map(|it| &it.verbs) {
                // SAFETY: the caller's promise.
                leases.push(match unsafe { verbs.cache.lease(range, false) } {
                    Ok(lease) => lease,
                    Err(why) if verbs.port.is_dead() => {
                        refusal = Some(why);
                        Lease::NONE
                    }
                    Err(why) => return Err(why),
                });
            }
            for standby in self.device.standbys() {
                // SAFETY: the caller's promise.
                let lease = unsafe { self.borrow(resources, leases.len(), standby, range) };
                has_barred |= lease.is_none();
                leases.push(lease.unwrap_or(Lease::NONE));
            }
            if let Some(why) = refusal.filter(|_| leases.iter().all(Lease::is_none)) {
                return Err(why);
            }
        }
        // SAFETY: the caller's promise.
        let registered = unsafe { Registered::new(address, length, memory.is_on_gpu(), leases) };
        Ok((registered, has_barred))
    }

    /// `None` if that bars the standby.
    ///
    /// # Safety
    /// As for `register`.
    unsafe fn borrow(
        &self,
        resources: &Resources,
        member: usize,
        standby: &Member,
        range: Range,
    ) -> Option<Lease> {
        let Some(verbs) = standby
            .verbs
            .as_ref()
            .filter(|_| !resources.is_barred(member))
        else {
            return Some(Lease::NONE);
        };
        let (name, is_on_gpu) = (&standby.properties.name, range.memory.is_on_gpu());
        if is_on_gpu && range.purpose == Use::Receive && !self.device.lets_write_to_gpu(standby) {
            let why = format!(
                "{name} is on another PCI switch, from which it may write to the GPU only with NCCL_PROTO=^LL128"
            );
            resources.bar(member, why);
            return None;
        }
        // SAFETY: the caller's promise.
        let lease = unsafe { verbs.cache.lease(range, true) }.and_then(|lease| {
            if is_on_gpu {
                lease.try_once(|key| verbs.reach.try_read(range.address, key))?;
            }
            Ok(lease)
        });
        let bar = |why| resources.bar(member, format!("{name} cannot reach the memory: {why}"));
        lease.map_err(bar).ok()
    }
}
