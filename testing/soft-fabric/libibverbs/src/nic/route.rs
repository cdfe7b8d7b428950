//! Whether packets pass between two queue pairs.

use braid_soft_fabric::Fault;
use braid_soft_fabric::shared::{Device, GID_TABLE_LEN, Path, Process, QpSlot, split_qp_number};
use braid_verbs::sys::*;

use super::site::Site;

/// Why a packet was not answered.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Loss {
    /// A fault, or a peer that has gone.
    #[default]
    Silence,
    /// The two ends were set up in ways that cannot work.
    Mismatch(&'static str),
}

pub struct Responder {
    pub process: &'static Process,
    pub qp: &'static QpSlot,
    /// What becomes of its answers, if they do not get back.
    pub answers_lost: Option<Loss>,
}

impl Site {
    pub(super) fn path_of(&self, qp: &QpSlot) -> Option<&'static Path> {
        Some(&self.shared.paths[qp.path.get().checked_sub(1)? as usize])
    }

    /// Runs `visit` on the queue pair that takes `qp`'s next packet. Its owner cannot flush,
    /// reset or destroy it meanwhile.
    pub(super) fn reach<T>(
        &self,
        qp: &QpSlot,
        psn: u32,
        visit: impl FnOnce(Responder) -> T,
    ) -> Result<T, Loss> {
        self.me.touching_qp.set(qp.peer.get());
        let result = self.responder(qp, psn).map(visit);
        self.me.touching_mr.set(0);
        self.me.touching_qp.set(0);
        result
    }

    fn responder(&self, qp: &QpSlot, psn: u32) -> Result<Responder, Loss> {
        let shared = self.shared;
        let (process, _) = split_qp_number(qp.peer.get())
            .ok_or(Loss::Mismatch("dest_qp_num names no queue pair"))?;
        let process = &shared.processes[process];
        if !self.is_me(process) && !shared.is_alive(process) {
            return Err(Loss::Silence);
        }
        let peer = shared.peer_of(qp).ok_or(Loss::Silence)?;
        if !matches!(peer.state.get(), IBV_QPS_RTR | IBV_QPS_RTS) {
            return Err(Loss::Silence);
        }
        let fault = self.path_of(qp).map(Path::fault);
        let is_down = |end: &QpSlot| self.device_of(end).troubles.get() != 0;
        if fault == Some(Fault::Silent) || (fault.is_some() && (is_down(qp) || is_down(peer))) {
            return Err(Loss::Silence);
        }
        let own = self.device_of(qp);
        if own.is_down() && own.loopback_needs_port.get() != 0
            || own.has(Device::DEAD)
            || own.cut_off.get() >> peer.device.get() & 1 != 0
            || own.rail.get() != self.device_of(peer).rail.get()
        {
            return Err(Loss::Silence);
        }
        self.check_address(qp, peer)?;
        if qp.pkey_index.get() != peer.pkey_index.get() {
            return Err(Loss::Mismatch("the two ends have different partition keys"));
        }
        if psn != peer.expected_psn.get() {
            return Err(Loss::Mismatch("sq_psn differs from the peer's rq_psn"));
        }
        let answers_lost = match fault {
            Some(Fault::LoseAcks) => Some(Loss::Silence),
            _ => self.check_address(peer, qp).err(),
        };
        Ok(Responder {
            process,
            qp: peer,
            answers_lost,
        })
    }

    pub(super) fn device_of(&self, qp: &QpSlot) -> &Device {
        &self.shared.devices[qp.device.get() as usize]
    }

    fn check_address(&self, from: &QpSlot, to: &QpSlot) -> Result<(), Loss> {
        let lid = Device::lid(to.device.get() as usize);
        let is_roce = self.device_of(from).is_roce.get();
        if is_roce != self.device_of(to).is_roce.get() {
            return Err(Loss::Mismatch("one end is InfiniBand and the other RoCE"));
        }
        if is_roce == 0 && from.peer_lid.get() != u32::from(lid) {
            return Err(Loss::Mismatch(
                "one end's dlid is not the LID of the other's port",
            ));
        }
        if from.is_global.get() == 0 {
            return Ok(());
        }
        let source = self.device_of(from).gid(from.gid_index.get() as usize);
        let source = source
            .filter(|gid| gid.address == from.gid.get())
            .ok_or(Loss::Mismatch(
                "one end's GID has changed since it was connected",
            ))?;
        let wanted = from.peer_gid.get();
        let mut table = (0..GID_TABLE_LEN).filter_map(|index| self.device_of(to).gid(index));
        let same_family =
            source.address.to_ipv4_mapped().is_some() == wanted.to_ipv4_mapped().is_some();
        if !same_family || !table.any(|gid| gid.address == wanted && gid.kind == source.kind) {
            return Err(Loss::Mismatch(
                "one end's dgid is not on the other's port, with the type and family of its own GID",
            ));
        }
        Ok(())
    }
}
