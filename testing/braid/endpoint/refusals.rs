//! Bad input gets an error that names its cause, and changes nothing.

use braid::endpoint::{
    Access, Address, Atomic, Counter, Endpoint, Envelope, Filter, Key, Kind, MAX_CONTEXTS,
    MAX_INJECT, MAX_PARTS,
};
use braid::{ErrorKind, Network};
use rstest::rstest;

use crate::ground::{Ground, on};
use crate::pair::*;

#[rstest]
fn a_wrong_key_range_or_right_touches_no_memory(
    #[values(Ground::Tcp, Ground::SoftFabric)] ground: Ground,
) {
    on(ground, || {
        const SIZE: usize = 5 << 20;
        let pair = Pair::new(1);
        let ((mut near, mut far), to) = (pair.contexts(0), pair.to_far.context(0));
        let [ours, theirs] = [1, 2].map(|seed| holding(&pattern(seed, SIZE)));
        let expose = |access| pair.far.expose(&theirs, access).unwrap();
        let [open, readable, writable] =
            [Access::ReadWrite, Access::Read, Access::Write].map(expose);
        let revoked = expose(Access::ReadWrite).key();
        let elsewhere = pair.near.expose(&ours, Access::ReadWrite).unwrap();

        let mut refused = 0;
        for size in [8, SIZE] {
            let slice = [ours.slice(..size)];
            let wrong_for_all = [
                (revoked.at(0), "key is unknown"),
                (elsewhere.key().at(0), "key is unknown"),
                (open.key().at(SIZE - size + 1), "not within the region"),
                (open.key().at(usize::MAX - 7), "not within the region"),
            ];
            for (place, why) in wrong_for_all {
                let put = near.put(to, place, &slice, Some(1)).unwrap();
                let get = near.get(to, place, &slice).unwrap();
                let add = near.atomic(to, place, Atomic::Sum, &[1u64; 2]);
                let (add, offset_fits) = (add.unwrap(), size == SIZE && place == open.key().at(1));
                says(failed(&mut near, put), why);
                says(failed(&mut near, get), why);
                says(
                    failed(&mut near, add),
                    if offset_fits { "not aligned" } else { why },
                );
                refused += 3;
            }
            let (read_only, write_only) = (readable.key().at(0), writable.key().at(0));
            let forbidden = [
                near.put(to, read_only, &slice, None),
                near.get(to, write_only, &slice),
                near.atomic(to, read_only, Atomic::Swap, &[0u32]),
                near.fetch_atomic(to, write_only, Atomic::Sum, &[1u32], ours.slice(..4)),
                near.fetch_atomic(to, read_only, Atomic::Sum, &[1u32], ours.slice(..4)),
            ];
            for operation in forbidden {
                let error = failed(&mut near, operation.unwrap());
                assert_eq!(error.kind(), ErrorKind::InvalidArgument);
                says(error, "not exposed for that access");
                refused += 1;
            }
        }
        near.inject_put(to, revoked.at(0), b"lost", None).unwrap();
        let got = near.wait_any(PATIENCE).unwrap();
        assert_eq!((got.operation, got.kind), (None, Kind::Put));
        says(got.into_result().unwrap_err(), "key is unknown");

        assert!(contents(&ours) == pattern(1, SIZE) && contents(&theirs) == pattern(2, SIZE));
        assert!(far.wait_any(AT_ONCE).is_none());
        assert_eq!(counted(&mut near, Counter::Transmit, 0), (0, refused + 1));
        assert_eq!(counted(&mut far, Counter::Served, 0), (0, refused + 1));
        let get = near.get(to, readable.key().at(0), &[ours.all()]).unwrap();
        done(&mut near, get);
        assert!(contents(&ours) == pattern(2, SIZE));
    });
}

#[test]
fn an_address_of_another_version_is_refused_with_both() {
    on(Ground::Tcp, || {
        let mut address = endpoint(1).address().to_bytes().to_vec();
        let ours = address[8];
        for theirs in [ours + 1, ours - 1] {
            address[8] = theirs;
            let words =
                format!("version {theirs} of braid's protocol, and this process version {ours}");
            says(Address::from_bytes(&address).unwrap_err(), &words);
            // Another version's need not have our length.
            address.push(0);
        }
    });
}

#[test]
fn a_bad_address_in_a_batch_fails_alone() {
    on(Ground::Tcp, || {
        let (own, other) = (endpoint(1), endpoint(1));
        let good = other.address().to_bytes();
        let mut damaged = good;
        damaged[Address::BYTES - braid::Handle::BYTES] ^= 1;
        let batch: [&[u8]; 5] = [&good, &[0; Address::BYTES], &good[1..], &damaged, &good];
        let peers = own.insert_all(batch);
        says(
            peers[1].clone().unwrap_err(),
            "address 1: the bytes are not",
        );
        says(
            peers[2].clone().unwrap_err(),
            &format!(
                "address 2: an endpoint's address has {} bytes, not {}",
                good.len(),
                good.len() - 1
            ),
        );
        says(peers[3].clone().unwrap_err(), "address 3");
        let peer = peers[4].clone().unwrap();
        assert_eq!(peers[0].clone().unwrap(), peer);
        let mut context = own.context(0).unwrap();
        context
            .inject(peer.context(0), Envelope::PLAIN, b"hi")
            .unwrap();
        assert_eq!(take(&mut other.context(0).unwrap(), Filter::PLAIN).1, b"hi");
    });
}

#[test]
fn bad_arguments_are_refused_at_once() {
    on(Ground::Tcp, || {
        for contexts in [0, MAX_CONTEXTS + 1] {
            let opened = Endpoint::open(Network::open().unwrap(), 0, contexts);
            says(opened.unwrap_err(), "1 to 256 contexts");
        }
        says(
            Endpoint::open(Network::open().unwrap(), 9, 1).unwrap_err(),
            "no device 9",
        );
        says(
            Key::from_bytes(&[0; Key::BYTES]).unwrap_err(),
            "not a region's key",
        );

        let (pair, region) = (Pair::new(2), blank(64));
        let ((mut near, mut far), to) = (pair.contexts(0), pair.to_far.context(0));
        let exposed = pair.far.expose(&region, Access::ReadWrite).unwrap();
        let (place, plain, old) = (exposed.key().at(0), Envelope::PLAIN, region.slice(..4));
        let foreign = far.receive(Filter::PLAIN, &[]).unwrap();
        let own = near.receive(Filter::PLAIN, &[]).unwrap();
        let (too_many, too_long) = ([region.all(); MAX_PARTS + 1], [0; MAX_INJECT + 1]);
        let absent = pair.to_far.context(2);
        let refusals = [
            (pair.near.context(2).err(), "no context 2"),
            (pair.near.context(0).err(), "context 0 is in use"),
            (region.write(60, &[0; 5]).err(), "60..65 are not within"),
            (region.read(usize::MAX, &mut [0]).err(), "not within"),
            (region.load::<u64>(4).err(), "not aligned"),
            (near.send(absent, plain, &[]).err(), "which has 2 contexts"),
            (
                near.receive(Filter::PLAIN.sent_by(absent), &[]).err(),
                "which has 2 contexts",
            ),
            (
                near.send(pair.to_near.context(0), plain, &[]).err(),
                "another endpoint's",
            ),
            (
                near.send(to, plain, &[region.slice(1..65)]).err(),
                "not within a region of 64",
            ),
            (
                near.receive(Filter::PLAIN, &[region.slice(65..)]).err(),
                "not within",
            ),
            (near.get(to, place, &too_many).err(), "at most 16 slices"),
            (
                near.inject(to, plain, &too_long).err(),
                "at most 8192 bytes",
            ),
            (
                near.inject_put(to, place, &too_long, None).err(),
                "at most 8192 bytes",
            ),
            (
                near.atomic(to, place, Atomic::Xor, &[1f32]).err(),
                "Xor on f32: the pair is not",
            ),
            (
                near.atomic(to, place, Atomic::Read, &[1]).err(),
                "needs fetch_atomic",
            ),
            (
                near.atomic(to, place, Atomic::CompareSwap, &[1]).err(),
                "needs compare_swap",
            ),
            (
                near.atomic::<u32>(to, place, Atomic::Sum, &[]).err(),
                "1 to 4096 bytes, not 0",
            ),
            (
                near.atomic(to, place, Atomic::Sum, &[1u32; 1025]).err(),
                "not 4100",
            ),
            (
                near.fetch_atomic(to, place, Atomic::Sum, &[1u64], old)
                    .err(),
                "their slice 4",
            ),
            (
                near.compare_swap(to, place, &[1, 2], &[3], old).err(),
                "2 expected values",
            ),
            (near.wait(foreign, None).err(), "another context's"),
            (near.kill_lane(to, 0).err(), "no connection"),
        ];
        for (error, words) in refusals {
            says(error.expect(words), words);
        }
        assert!(!Atomic::And.supports::<f64>() && Atomic::CompareSwap.supports::<f64>());
        assert!(near.wait(own, AT_ONCE).unwrap().is_none());
        assert_eq!(counted(&mut near, Counter::Transmit, 0), (0, 0));
    });
}

#[test]
fn memory_that_cannot_be_registered_fails_only_its_transfer() {
    on(Ground::SoftFabric, || {
        const TOO_MUCH: usize = 64 << 20;
        let fabric = braid_soft_fabric::Fabric::attach().unwrap();
        fabric.set_locked_memory_limit(Some(TOO_MUCH as u64 / 2));
        let pair = Pair::new(1);
        let ((mut near, mut far), to) = (pair.contexts(0), pair.to_far.context(0));
        let (huge, fine) = (blank(TOO_MUCH), holding(&pattern(1, LARGE)));
        let (causes, [at_near, at_far]) = (["locked-memory limit", "the peer"], [0, 1]);
        for (ours, theirs, blamed) in [(&huge, &fine, at_near), (&fine, &huge, at_far)] {
            let exposed = pair.far.expose(theirs, Access::ReadWrite).unwrap();
            let (place, slice) = (exposed.key().at(0), [ours.slice(..LARGE)]);
            let receive = far
                .receive(Filter::PLAIN, &[theirs.slice(..LARGE)])
                .unwrap();
            let put = near.put(to, place, &slice, None);
            let get = near.get(to, place, &slice);
            for operation in [put, get, near.send(to, Envelope::PLAIN, &slice)] {
                says(failed(&mut near, operation.unwrap()), causes[blamed]);
            }
            says(failed(&mut far, receive), causes[1 - blamed]);
        }
        let send = near.send(to, Envelope::PLAIN, &[fine.all()]).unwrap();
        assert!(take(&mut far, Filter::PLAIN).1 == pattern(1, LARGE));
        done(&mut near, send);
    });
}
