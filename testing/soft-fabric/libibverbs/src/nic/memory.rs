//! Protection domains, registrations, and copies between processes.

use braid_soft_fabric::shared::MAX_OBJECTS;

use super::dma_buf::DmaBuf;
use super::objects::{Mr, Pd};
use super::site::{Result, Site};
use super::state::Nic;

impl Nic {
    pub fn alloc_pd(&mut self, context: u32) -> Result<u32> {
        self.pds.check_room(u32::MAX)?;
        self.contexts[context].users += 1;
        Ok(self.pds.insert(|_| Pd { context, users: 0 }))
    }

    pub fn dealloc_pd(&mut self, pd: u32) -> Result<()> {
        self.check_unused("ibv_dealloc_pd", self.pds[pd].users)?;
        self.contexts[self.pds.remove(pd).context].users -= 1;
        Ok(())
    }

    pub fn has_dma_buf(&self, pd: u32) -> bool {
        let device = self.contexts[self.pds[pd].context].device;
        self.site.shared.devices[device].has_dma_buf.get() != 0
    }

    /// Returns the lkey. `address` is where the fabric reaches the bytes: within `dma_buf`, if any.
    pub fn register(
        &mut self,
        pd: u32,
        address: u64,
        length: u64,
        iova: u64,
        access: u32,
        dma_buf: Option<DmaBuf>,
    ) -> Result<u32> {
        let Site { shared, me, index } = self.site;
        self.mrs.check_room(shared.limits().max_mr)?;
        let is_dma_buf = dma_buf.is_some();
        let locked_bytes = if is_dma_buf { 0 } else { length };
        if self.locked_bytes + locked_bytes > shared.locked_bytes.get() {
            return Err(libc::ENOMEM);
        }
        self.locked_bytes += locked_bytes;
        let handle = self.mrs.insert(|_| Mr {
            pd,
            locked_bytes,
            _dma_buf: dma_buf,
        });
        self.pds[pd].users += 1;
        self.registrations = self.registrations % 511 + 1;
        // Neither another process's key nor a stale one matches.
        let lkey = (index as u32) << 25 | self.registrations << 16 | handle;
        let slot = &me.mrs[handle as usize];
        slot.access.set(access);
        slot.pd.set(pd);
        slot.device
            .set(self.contexts[self.pds[pd].context].device as u32);
        slot.is_dma_buf.set(is_dma_buf.into());
        slot.is_direct.set(0);
        me.totals.registrations.add(1);
        slot.address.set(address);
        slot.iova.set(iova);
        slot.length.set(length);
        me.mr_end.set(me.mr_end.get().max(handle + 1));
        slot.lkey.set(lkey);
        Ok(lkey)
    }

    /// No access begins after this. One may still be under way in another process.
    pub fn withdraw_mr(&mut self, lkey: u32) {
        self.site.me.mrs[lkey as usize % MAX_OBJECTS].lkey.set(0);
    }

    pub fn free_mr(&mut self, lkey: u32) {
        let mr = self.mrs.remove(lkey % MAX_OBJECTS as u32);
        self.pds[mr.pd].users -= 1;
        self.locked_bytes -= mr.locked_bytes;
    }
}
