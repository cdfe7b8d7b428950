//! Registers memory with every NIC that may come to carry it. It cannot wait for a fault, since the
//! host closes a dma-buf straight after the call.

use arrayvec::ArrayVec;

use super::device::Member;
use super::shared::Facts;
use crate::error::{Result, error};
use crate::limits::MAX_MEMBERS;
use crate::memory::{Duty, Lease, Range, Registered, Use};
use crate::verbs::Resources;

type Leases = ArrayVec<Lease, MAX_MEMBERS>;

impl Facts {
    /// A standby that fails is barred, and `has_barred` set. That fails the call only if it was the last hope.
    ///
    /// # Safety
    /// As for `Connection::register`.
    #[inline]
    pub(super) unsafe fn register(
        &self,
        range: Range,
        has_barred: &mut bool,
    ) -> Result<Registered> {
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
        let mut leases = Leases::new();
        let members = self.device.members().iter().filter(|_| length > 0);
        for verbs in members.filter_map(|it| it.verbs.as_ref()) {
            // SAFETY: the caller's promise.
            leases.push(match unsafe { verbs.cache.lease(range, Duty::Own) } {
                Ok(lease) => lease,
                Err(why) if self.device.nics().len() == 1 || !verbs.port.is_dead() => {
                    return Err(why);
                }
                Err(_) => Lease::NONE,
            });
        }
        if self.device.nics().len() > 1 {
            // SAFETY: the caller's promise.
            *has_barred = unsafe { self.borrow_all(range, &mut leases) }?;
        }
        // SAFETY: the caller's promise.
        Ok(unsafe { Registered::new(address, length, memory.is_on_gpu(), leases) })
    }

    /// # Safety
    /// As for `register`.
    unsafe fn borrow_all(&self, range: Range, leases: &mut Leases) -> Result<bool> {
        let Some(resources) = self.resources.as_ref().filter(|_| range.length > 0) else {
            return Ok(false);
        };
        let mut has_barred = false;
        for standby in self.device.standbys() {
            // SAFETY: the caller's promise.
            let lease = unsafe { self.borrow(resources, leases.len(), standby, range) };
            has_barred |= lease.is_none();
            leases.push(lease.unwrap_or(Lease::NONE));
        }
        match leases.iter().all(Lease::is_none) {
            true => Err(error!(
                System,
                "cannot register memory: {} has had a fatal error, and no standby is left",
                self.device.properties.name
            )),
            false => Ok(has_barred),
        }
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
        let duty = match resources.is_needed(member) {
            true => Duty::StandingIn,
            false => Duty::Standby,
        };
        // SAFETY: the caller's promise.
        let lease = unsafe { verbs.cache.lease(range, duty) }.and_then(|lease| {
            if is_on_gpu {
                let tried = lease.try_once(|key| verbs.reach.try_read(range.address, key));
                resources.on_reach_tried(member, tried)?;
            }
            Ok(lease)
        });
        let bar = |why| resources.bar(member, format!("{name} cannot reach the memory: {why}"));
        lease.map_err(bar).ok()
    }
}
