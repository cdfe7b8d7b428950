//! Which path a pair of queue pairs takes.

use braid_soft_fabric::shared::{MAX_OBJECTS, QpSlot, Shared};

use super::{Site, now};

impl Site {
    /// Points `qp` at its peer. The first end to connect chooses the path for both.
    pub(super) fn connect(&self, qp: &QpSlot, peer_number: u32) {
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
                self.violation(format_args!(
                    "QP {number:#x} has a path MTU of {ours}, but its peer {peer_number:#x} has {theirs}"
                ));
            }
        } else {
            let path = choose_path(shared, qp);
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

fn choose_path(shared: &Shared, qp: &QpSlot) -> usize {
    let paths = shared.paths();
    if shared.places_by_hash.get() == 0 {
        return (0..paths.len())
            .min_by_key(|&path| paths[path].pairs.get())
            .unwrap_or(0);
    }
    let (number, peer) = (qp.number.get(), qp.peer.get());
    let label = qp.flow_label.get();
    // As in RoCE v2, a label takes the place of the queue pair numbers in the UDP source port.
    let inputs = if label == 0 {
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
