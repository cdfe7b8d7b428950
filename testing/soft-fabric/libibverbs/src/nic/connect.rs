//! `ibv_modify_qp`: the legal transitions, their attributes, and the choice of a path.

use std::net::Ipv6Addr;

use braid_soft_fabric::Vendor;
use braid_soft_fabric::shared::{Device, MAX_OBJECTS, Process, QpSlot, Shared};
use braid_verbs::sys::*;

use super::objects::Qp;
use super::send::PSN_MASK;
use super::site::{Result, Site, now};
use super::state::Nic;

/// The most reads and atomics that a queue pair may ask to have in flight.
pub const MAX_READS: u8 = 16;
/// An InfiniBand port's partition keys. A RoCE port has only the first.
pub const PKEYS: [u16; 4] = [0xffff, 0x8001, 0x8002, 0x8003];

/// The attributes that a transition requires, and those that it also allows.
fn transition(from: u32, to: u32) -> Option<(u32, u32)> {
    const PORT: u32 = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    const RECEIVING: u32 = IBV_QP_AV
        | IBV_QP_PATH_MTU
        | IBV_QP_DEST_QPN
        | IBV_QP_RQ_PSN
        | IBV_QP_MAX_DEST_RD_ATOMIC
        | IBV_QP_MIN_RNR_TIMER;
    const SENDING: u32 = IBV_QP_TIMEOUT
        | IBV_QP_RETRY_CNT
        | IBV_QP_RNR_RETRY
        | IBV_QP_SQ_PSN
        | IBV_QP_MAX_QP_RD_ATOMIC;
    const RUNNING: u32 = IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER;
    Some(match (from, to) {
        (IBV_QPS_RESET, IBV_QPS_ERR) => return None,
        (_, IBV_QPS_RESET | IBV_QPS_ERR) => (0, 0),
        (IBV_QPS_RESET, IBV_QPS_INIT) => (PORT, 0),
        (IBV_QPS_INIT, IBV_QPS_INIT) => (0, PORT),
        (IBV_QPS_INIT, IBV_QPS_RTR) => (RECEIVING, IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX),
        (IBV_QPS_RTR, IBV_QPS_RTS) => (SENDING, RUNNING),
        (IBV_QPS_RTS, IBV_QPS_RTS) => (0, RUNNING),
        _ => return None,
    })
}

fn state_name(state: u32) -> &'static str {
    let names = ["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"];
    names.get(state as usize).unwrap_or(&"an unknown state")
}

/// The first attribute in `mask` whose value a NIC would not take.
fn bad_value(new: &ibv_qp_attr, mask: u32, device: &Device) -> Option<&'static str> {
    let is_roce = device.is_roce.get() != 0;
    let address = &new.ah_attr;
    let pkeys = if is_roce { 1 } else { PKEYS.len() };
    let checks = [
        (IBV_QP_PORT, new.port_num != 1, "port_num must be 1"),
        (
            IBV_QP_PKEY_INDEX,
            usize::from(new.pkey_index) >= pkeys,
            "pkey_index is beyond the table",
        ),
        (
            IBV_QP_AV,
            address.port_num != 1,
            "ah_attr.port_num must be 1",
        ),
        (
            IBV_QP_AV,
            is_roce && address.is_global == 0,
            "RoCE needs is_global and a GRH",
        ),
        (IBV_QP_AV, address.sl > 15, "sl is above 15"),
        (
            IBV_QP_AV,
            address.is_global != 0 && address.grh.flow_label >> 20 != 0,
            "flow_label is above 20 bits",
        ),
        (
            IBV_QP_PATH_MTU,
            !(IBV_MTU_256..=IBV_MTU_4096).contains(&new.path_mtu),
            "path_mtu is not an IBV_MTU value",
        ),
        (
            IBV_QP_PATH_MTU,
            new.path_mtu > device.mtu.get(),
            "path_mtu is above the port's active MTU",
        ),
        (
            IBV_QP_DEST_QPN,
            new.dest_qp_num >> 24 != 0,
            "dest_qp_num is above 24 bits",
        ),
        (
            IBV_QP_MAX_DEST_RD_ATOMIC,
            new.max_dest_rd_atomic > MAX_READS,
            "max_dest_rd_atomic is above the device's",
        ),
        (
            IBV_QP_MAX_QP_RD_ATOMIC,
            new.max_rd_atomic > MAX_READS,
            "max_rd_atomic is above the device's",
        ),
        (
            IBV_QP_MIN_RNR_TIMER,
            new.min_rnr_timer > 31,
            "min_rnr_timer is above 31",
        ),
        (IBV_QP_TIMEOUT, new.timeout > 31, "timeout is above 31"),
        (IBV_QP_RETRY_CNT, new.retry_cnt > 7, "retry_cnt is above 7"),
        (IBV_QP_RNR_RETRY, new.rnr_retry > 7, "rnr_retry is above 7"),
    ];
    checks
        .into_iter()
        .find(|&(bit, is_bad, _)| mask & bit != 0 && is_bad)
        .map(|(_, _, why)| why)
}

impl Qp {
    fn keep(&mut self, new: &ibv_qp_attr, mask: u32) {
        macro_rules! keep {
            ($($bit:ident => $field:ident),*) => {
                $(if mask & $bit != 0 {
                    self.attributes.$field = new.$field;
                })*
            };
        }
        keep!(
            IBV_QP_ACCESS_FLAGS => qp_access_flags, IBV_QP_PKEY_INDEX => pkey_index,
            IBV_QP_PORT => port_num, IBV_QP_AV => ah_attr, IBV_QP_PATH_MTU => path_mtu,
            IBV_QP_DEST_QPN => dest_qp_num, IBV_QP_RQ_PSN => rq_psn, IBV_QP_SQ_PSN => sq_psn,
            IBV_QP_MAX_DEST_RD_ATOMIC => max_dest_rd_atomic, IBV_QP_MAX_QP_RD_ATOMIC => max_rd_atomic,
            IBV_QP_MIN_RNR_TIMER => min_rnr_timer, IBV_QP_TIMEOUT => timeout,
            IBV_QP_RETRY_CNT => retry_cnt, IBV_QP_RNR_RETRY => rnr_retry
        );
        self.publish();
    }

    fn publish(&self) {
        let (slot, attributes) = (self.slot, &self.attributes);
        let address = &attributes.ah_attr;
        let route = if address.is_global != 0 {
            address.grh
        } else {
            ibv_global_route::default()
        };
        slot.access.set(attributes.qp_access_flags);
        slot.serves_reads.set(attributes.max_dest_rd_atomic.into());
        slot.mtu.set(if attributes.path_mtu == 0 {
            0
        } else {
            128 << attributes.path_mtu
        });
        slot.min_rnr_timer.set(attributes.min_rnr_timer.into());
        slot.pkey_index.set(attributes.pkey_index.into());
        slot.service_level.set(address.sl.into());
        slot.peer_lid.set(address.dlid.into());
        slot.is_global.set(address.is_global.into());
        slot.gid_index.set(route.sgid_index.into());
        slot.traffic_class.set(route.traffic_class.into());
        slot.flow_label.set(route.flow_label);
        slot.peer_gid.set(Ipv6Addr::from(route.dgid.raw));
        slot.timeout.set(attributes.timeout.into());
        slot.retry_count.set(attributes.retry_cnt.into());
    }

    pub fn clear_connection(&self) {
        self.slot.state.set(IBV_QPS_RESET);
        self.slot.peer.set(0);
        self.slot.path.set(0);
        self.slot.ece.set(0);
        self.publish();
    }
}

impl Nic {
    /// The options in force: the device's, until some are set.
    pub fn query_ece(&self, handle: u32) -> Result<u32> {
        let slot = self.qps[handle].slot;
        match self.site.device_of(slot).ece_options.get() {
            0 => Err(libc::EOPNOTSUPP),
            all => Ok(slot.ece.get().checked_sub(1).map_or(all, |set| set as u32)),
        }
    }

    /// Returns the options that the device accepts.
    pub fn set_ece(&mut self, handle: u32, options: u32) -> Result<u32> {
        self.query_ece(handle)?;
        let slot = self.qps[handle].slot;
        if !matches!(slot.state.get(), IBV_QPS_RESET | IBV_QPS_INIT) {
            return self.site.refuse(
                libc::EINVAL,
                "ibv_set_ece comes too late once a queue pair has reached RTR",
            );
        }
        let accepted = options & self.site.device_of(slot).ece_options.get();
        slot.ece.set(u64::from(accepted) + 1);
        Ok(accepted)
    }

    /// Returns the new state. RESET is only begun; see [`Self::withdraw_qp`].
    pub fn modify_qp(&mut self, handle: u32, new: &ibv_qp_attr, mask: u32) -> Result<u32> {
        let site = self.site;
        let qp = &mut self.qps[handle];
        let slot = qp.slot;
        let from = slot.state.get();
        let to = if mask & IBV_QP_STATE != 0 {
            new.qp_state
        } else {
            from
        };
        let refuse = |why: &str| {
            let (number, from, to) = (slot.number.get(), state_name(from), state_name(to));
            site.refuse(
                libc::EINVAL,
                format_args!("ibv_modify_qp of QP {number:#x} from {from} to {to}: {why}"),
            )
        };
        let Some((required, optional)) = transition(from, to) else {
            // A peer can cause the error state at any moment, so this is nobody's misuse.
            return if (from, to) == (IBV_QPS_ERR, IBV_QPS_RTS) {
                Err(libc::EINVAL)
            } else {
                refuse("no such transition")
            };
        };
        let (missing, extra) = (
            required & !mask,
            mask & !(required | optional | IBV_QP_STATE),
        );
        if missing | extra != 0 {
            return refuse(&format!(
                "the attribute mask lacks {missing:#x} and has {extra:#x} too many"
            ));
        }
        let device = site.device_of(slot);
        if let Some(why) = bad_value(new, mask, device) {
            return refuse(why);
        }
        if to == IBV_QPS_RTR && site.shared.failing_connects.take_one() {
            return Err(site.shared.connect_errno.get() as i32);
        }
        if mask & IBV_QP_AV != 0 && new.ah_attr.is_global != 0 {
            if u64::from(device.foreign_gids.get())
                .checked_shr(new.ah_attr.grh.sgid_index.into())
                .is_some_and(|bits| bits & 1 != 0)
            {
                return Err(libc::ENODEV);
            }
            slot.gid.set(
                device
                    .gid(new.ah_attr.grh.sgid_index.into())
                    .ok_or(libc::ENODATA)?
                    .address,
            );
        }
        qp.keep(new, mask);
        match (from, to) {
            (_, IBV_QPS_RESET) => self.withdraw_qp(handle),
            (_, IBV_QPS_ERR) => self.fail(handle),
            (_, IBV_QPS_INIT) => slot.state.set(to),
            (_, IBV_QPS_RTR) => {
                slot.expected_psn.set(new.rq_psn & PSN_MASK);
                site.connect(slot, new.dest_qp_num);
                slot.state.set(to);
            }
            (IBV_QPS_RTR, _) => {
                qp.sender.psn = new.sq_psn & PSN_MASK;
                if !slot.state.replace(from, to) {
                    return Err(libc::EINVAL);
                }
            }
            _ => {}
        }
        Ok(to)
    }
}

impl Site {
    fn connect(&self, qp: &QpSlot, peer_number: u32) {
        let shared = self.shared;
        let number = qp.number.get();
        if peer_number == number {
            return qp.peer.set(peer_number);
        }
        // Pairs that the dead left behind must not count.
        shared.live_processes().for_each(drop);
        // Without its turn a process can at worst choose unevenly, so it does not wait for long.
        let give_up = now() + 200_000_000;
        while !shared.placing.replace(0, 1) && now() < give_up {
            std::thread::yield_now();
        }
        qp.peer.set(peer_number);
        let peer = shared.peer_of(qp);
        if let Some(first) = peer.filter(|peer| peer.counted_on.get() != 0) {
            qp.path.set(first.path.get());
            qp.direction.set(1 - first.direction.get());
            if first.mtu.get() != qp.mtu.get() {
                let (ours, theirs) = (qp.mtu.get(), first.mtu.get());
                self.violation(format_args!("QP {number:#x} has a path MTU of {ours}, but its peer {peer_number:#x} has {theirs}"));
            }
        } else {
            let path = choose_path(shared, self.me, qp);
            // All that one process sends to another competes for the same direction.
            let process = |number| number as usize / MAX_OBJECTS;
            let direction = u32::from(process(number) > process(peer_number));
            shared.paths[path].pairs.add(1);
            qp.counted_on.set(path as u32 + 1);
            for (end, direction) in [(Some(qp), direction), (peer, 1 - direction)] {
                if let Some(end) = end {
                    end.path.set(path as u32 + 1);
                    end.direction.set(direction);
                }
            }
        }
        shared.placing.set(0);
    }
}

/// How many live pairs of `qp`'s connection each path has. A connection's queue pairs share their
/// completion queue, unless it spans devices; then each device keeps to the paths that it is dealt.
fn siblings(shared: &Shared, owner: &Process, qp: &QpSlot) -> Vec<usize> {
    let mut counts = vec![0; shared.paths().len()];
    if shared.devices().len() == 1 {
        let is_sibling = |other: &&QpSlot| other.receive_cq.get() == qp.receive_cq.get();
        let ends = owner.live_qps().filter(is_sibling);
        let ends = ends
            .flat_map(|end| [Some(end), shared.peer_of(end)])
            .flatten();
        for path in ends.filter_map(|end| end.counted_on.get().checked_sub(1)) {
            counts[path as usize] += 1;
        }
    }
    counts
}

fn choose_path(shared: &Shared, owner: &Process, qp: &QpSlot) -> usize {
    let paths = shared.paths();
    let keeps_labels =
        shared.devices[qp.device.get() as usize].vendor.get() != Vendor::Broadcom as u32;
    if shared.places_by_hash.get() == 0 && keeps_labels {
        let siblings = siblings(shared, owner, qp);
        return (0..paths.len())
            .min_by_key(|&path| (siblings[path], paths[path].pairs.get()))
            .unwrap_or(0);
    }
    let (number, peer) = (qp.number.get(), qp.peer.get());
    let label = qp.flow_label.get();
    // As in RoCE v2, a label takes the place of the queue pair numbers in the UDP source port.
    let inputs = if label == 0 || !keeps_labels {
        [number.min(peer), number.max(peer), 0]
    } else {
        let [own, theirs] = [&qp.gid, &qp.peer_gid].map(|gid| gid.get().to_bits() as u32);
        [own.min(theirs), own.max(theirs), label]
    };
    // Not std's hasher, so that a seed means the same under every Rust version.
    let hash = inputs
        .into_iter()
        .fold(mix(shared.hash_seed.get()), |hash, input| {
            mix(hash ^ u64::from(input))
        });
    (hash % paths.len() as u64) as usize
}

fn mix(mut value: u64) -> u64 {
    for _ in 0..3 {
        value = value.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        value ^= value >> 32;
    }
    value
}
