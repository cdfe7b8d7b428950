//! Each version of the table, as NCCL's own loader presents it.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr::{null_mut, without_provenance_mut};

use braid_host::abi::slots::Opaque;
use braid_host::abi::{HANDLE_BYTES, Status, v12};
use braid_host::{Buffer, Pattern};
use braid_tests_mpi::nccl::Communicator;
use braid_tests_mpi::{Ground::*, *};
use rstest::rstest;

use super::connections::loop_back;
use super::{closing, groups, memory, requests, sizes};

#[rstest]
fn traffic_conforms(
    #[values(6, 7, 8, 9, 10, 11, 12)] version: u8,
    #[values(SoftInfiniBand, Tcp)] ground: Ground,
) {
    on_ranks(2, ground, Env::default().lanes(4).table(version), |rank| {
        sizes::every_size_arrives_between_intact_guards(rank, 4);
        groups::shuffled_groups_match_by_tag(rank, 4);
        requests::full_queues_and_long_streams(rank, 4);
        memory::deregistering_stops_a_receive_in_flight(rank, 4);
        closing::closing_abandons_requests_in_flight(rank, 4);
    });
}

pub fn properties(host: &Communicator, device: c_int) -> v12::Properties {
    let mut properties = MaybeUninit::<v12::Properties>::uninit();
    // SAFETY: any bytes are valid properties. Hosts do not zero them either.
    unsafe {
        properties.as_mut_ptr().write_bytes(0xa5, 1);
        let status = (host.table.get_properties)(device, properties.as_mut_ptr());
        assert_eq!(status, Status::SUCCESS);
        properties.assume_init()
    }
}

#[rstest]
fn every_host_sees_the_same_devices(#[values(SoftInfiniBand, Tcp)] ground: Ground) {
    on_ranks(1, ground, Env::default().devices(2), |rank| {
        let (count, name) = if ground.is_tcp() {
            (1, "lo")
        } else {
            (2, "soft1")
        };
        let newest = Communicator::new(12, None).plugin.properties(count - 1);
        let newest = newest.unwrap();
        assert_eq!((newest.name.as_str(), newest.max_recvs), (name, 8));
        assert!(ground.is_tcp() || newest.speed == 100_000 && newest.guid != 0);
        for version in 6..=12 {
            let host = Communicator::new(version, None);
            assert_eq!(host.plugin.name(), "braid");
            assert_eq!(host.plugin.devices(), Ok(count), "v{version}");
            let mut expected = newest.clone();
            expected.reg_is_global = (version >= 8 && !rank.ground.is_tcp()).into();
            assert_eq!(
                host.plugin.properties(count - 1),
                Ok(expected),
                "v{version}"
            );

            let seen = properties(&host, count - 1);
            assert_eq!(
                (seen.members.count, seen.members.devices[0]),
                (1, count - 1)
            );
            assert_eq!((seen.force_flush, seen.max_multi_request_size), (0, 1));
            assert_eq!((seen.rail_id, seen.plane_id), (-1, -1));
            assert!(version < 9 || seen.max_p2p_bytes == i32::MAX as usize);
            assert_eq!(host.table.make_v_device.is_some(), version >= 9);
            assert!(host.table.irecv_consumed.is_none());
        }
    });
}

/// Some hosts crash after an `init` that fails.
#[test]
fn init_succeeds_without_devices() {
    let env = Env::default().set("NCCL_SOCKET_IFNAME", "=absent0");
    on_ranks(1, Tcp, env, |rank| {
        for version in 6..=12 {
            let host = Communicator::new(version, None);
            assert_eq!(host.plugin.devices(), Ok(0));
            host.finalize();
        }
        let warnings = rank.take_warnings();
        assert!(
            warnings
                .iter()
                .any(|line| line.contains("NCCL_SOCKET_IFNAME"))
        );
    });
}

#[test]
fn hints_and_foreign_contexts_are_harmless() {
    on_ranks(1, SoftInfiniBand, Env::default(), |_| {
        for version in [11, 12] {
            let host = Communicator::new(version, None);
            let mut attributes = [-1i32; 11];
            let mut foreign = [0x5au8; 64];
            // SAFETY: the attributes have their 44 bytes, and contexts are opaque.
            unsafe {
                let set = host.table.set_net_attr.unwrap();
                assert_eq!(
                    set(host.context, attributes.as_mut_ptr().cast()),
                    Status::SUCCESS
                );
                for context in [null_mut(), foreign.as_mut_ptr().cast()] {
                    assert_eq!((host.table.finalize)(context), Status::SUCCESS);
                }
            }
            assert_eq!(foreign, [0x5a; 64]);
            loop_back(host.plugin);
            host.finalize();
        }
    });
}

/// A connection made by hand, with one registered buffer at each end.
struct Ends {
    table: &'static v12::Table,
    comms: [Opaque; 2],
    buffers: [Buffer; 2],
    mhandles: [Opaque; 2],
}

impl Ends {
    /// `devComm` points at nothing, so touching it would crash.
    fn new(host: &Communicator, len: usize) -> Self {
        let (table, context, device_comm) = (host.table, host.context, without_provenance_mut(8));
        let (mut listener, mut comms, mut mhandles) =
            (null_mut(), [Opaque::default(); 2], [null_mut(); 2]);
        let mut bytes = [0u8; HANDLE_BYTES + 1];
        // Not aligned, as in NCCL's loopback callers.
        let handle = bytes[1..].as_mut_ptr().cast();
        let buffers = [Buffer::new(len), Buffer::new(len)];
        let succeeds = |status| assert_eq!(status, Status::SUCCESS);
        // SAFETY: the handle, the outputs and the buffers are valid.
        unsafe {
            succeeds((table.listen)(context, 0, handle, &mut listener));
            until("connecting", || {
                if comms[SENDER].is_null() {
                    succeeds((table.connect)(
                        context,
                        0,
                        handle,
                        &mut comms[SENDER],
                        device_comm,
                    ));
                }
                if comms[RECEIVER].is_null() {
                    succeeds((table.accept)(listener, &mut comms[RECEIVER], device_comm));
                }
                !comms.contains(&null_mut())
            });
            succeeds((table.close_listen)(listener));
            for end in [RECEIVER, SENDER] {
                let data = buffers[end].as_ptr().cast();
                succeeds((table.reg_mr)(comms[end], data, len, 1, &mut mhandles[end]));
            }
        }
        Self {
            table,
            comms,
            buffers,
            mhandles,
        }
    }

    /// The request holds the hint that its completion is optional.
    fn post(&self, end: usize, mut size: usize) -> Result<Opaque, Status> {
        let (comm, mut mhandle) = (self.comms[end], self.mhandles[end]);
        let mut data = self.buffers[end].as_ptr().cast();
        let (mut request, mut profiler) = (without_provenance_mut(1), null_mut());
        // SAFETY: the plugin checks the size against the registration.
        let status = unsafe {
            match end {
                SENDER => (self.table.isend)(comm, data, size, 0, mhandle, profiler, &mut request),
                _ => (self.table.irecv)(
                    comm,
                    1,
                    &mut data,
                    &mut size,
                    &mut 0,
                    &mut mhandle,
                    &mut profiler,
                    &mut request,
                ),
            }
        };
        assert_ne!(request.addr(), 1, "the hint was left in place");
        (status == Status::SUCCESS).then_some(request).ok_or(status)
    }

    fn test(&self, request: Opaque) -> Option<usize> {
        let (mut done, mut size) = (0, -1);
        // SAFETY: the request is unfinished, and has one buffer.
        let status = unsafe { (self.table.test)(request, &mut done, &mut size) };
        assert_eq!(status, Status::SUCCESS);
        (done != 0).then_some(size as usize)
    }

    fn carry(&self, size: usize, room: usize) {
        let pattern = Pattern(size as u64);
        self.buffers[SENDER].fill(..size, pattern);
        let receive = self.post(RECEIVER, room).unwrap();
        assert_eq!(self.test(receive), None, "done before anything was sent");
        let send = until_some("isend", || {
            Some(self.post(SENDER, size).unwrap()).filter(|request| !request.is_null())
        });
        let mut sizes = [None; 2];
        until("both halves", || {
            sizes = [
                sizes[0].or_else(|| self.test(receive)),
                sizes[1].or_else(|| self.test(send)),
            ];
            !sizes.contains(&None)
        });
        assert_eq!(sizes, [Some(size); 2]);
        assert_eq!(self.buffers[RECEIVER].check(..size, pattern), Ok(()));
    }
}

#[rstest]
fn optional_completions_still_complete_and_dev_comm_is_untouched(
    #[values(SoftInfiniBand, Tcp)] ground: Ground,
) {
    on_ranks(1, ground, Env::default(), |_| {
        for version in 6..=12 {
            let ends = Ends::new(&Communicator::new(version, None), 600 * KIB);
            for size in [0, 128, 600 * KIB] {
                ends.carry(size, 600 * KIB);
            }
        }
    });
}

#[rstest]
fn sizes_above_the_stated_limit_are_refused_not_truncated(
    #[values(SoftInfiniBand, Tcp)] ground: Ground,
) {
    on_ranks(1, ground, Env::default(), |rank| {
        for version in 9..=12 {
            let host = Communicator::new(version, None);
            let limit = properties(&host, 0).max_p2p_bytes;
            let ends = Ends::new(&host, 4096);
            for size in [limit + 1, (1 << 32) + 1] {
                for end in [SENDER, RECEIVER] {
                    // While the monitor has the connection, any call gets "not yet".
                    let post = || Some(ends.post(end, size)).filter(|it| *it != Ok(null_mut()));
                    assert_eq!(
                        braid_tests_mpi::until_some("an answer", post),
                        Err(Status::INVALID_ARGUMENT)
                    );
                    rank.expect_warning(&[&size.to_string(), &limit.to_string()]);
                }
            }
            ends.carry(100, 4096);
        }
    });
}

#[rstest]
#[ignore = "it needs 4 GiB of memory"]
fn the_largest_message_arrives(#[values(SoftInfiniBand, Tcp)] ground: Ground) {
    on_ranks(1, ground, Env::default(), |_| {
        let host = Communicator::new(9, None);
        let limit = properties(&host, 0).max_p2p_bytes;
        Ends::new(&host, limit).carry(limit, limit);
    });
}
