//! Null, stale and out-of-range arguments, passed to the raw table.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::{null_mut, without_provenance_mut};

use braid_host::abi::{HANDLE_BYTES, Status, memory, v8};
use braid_tests_mpi::{Ground::*, *};
use rstest::rstest;

type Opaque = *mut c_void;

const NULL: Opaque = null_mut();

/// The call gives invalid argument, and says why.
#[track_caller]
fn refused(rank: &Rank, status: Status) {
    assert_eq!(status, Status::INVALID_ARGUMENT);
    rank.expect_warning(&[]);
}

/// As [`refused`], and the call's output is made null.
#[track_caller]
fn refused_with_null(rank: &Rank, call: impl FnOnce(*mut Opaque) -> Status) {
    let mut output = without_provenance_mut(0x5a58);
    refused(rank, call(&mut output));
    assert_eq!(output, NULL, "the output");
}

fn table(rank: &Rank) -> &'static v8::Table {
    // SAFETY: the symbol is a v8 table, in a library that `plugin` keeps loaded.
    unsafe {
        rank.plugin();
        let library = libloading::Library::new(library()).unwrap();
        *library.get::<&v8::Table>("ncclNetPlugin_v8").unwrap()
    }
}

#[rstest]
fn set_up_calls(#[values(Verbs, Tcp)] ground: Ground) {
    on_ranks(1, ground, Env::default(), |rank| {
        let (plugin, table) = (rank.plugin(), table(rank));
        let mut properties = MaybeUninit::uninit();
        let (closed, _) = plugin.listen(0).unwrap();
        let stale = closed.raw();
        closed.close().unwrap();
        let (listener, mut good) = plugin.listen(0).unwrap();
        let good: Opaque = good.0.as_mut_ptr().cast();
        let mut scratch = [0u8; HANDLE_BYTES];
        let scratch: Opaque = scratch.as_mut_ptr().cast();
        // SAFETY: each pointer is valid, or is one that the plugin promises to refuse.
        unsafe {
            refused(rank, (table.devices)(null_mut()));
            refused(rank, (table.get_properties)(0, null_mut()));
            for device in [-1, plugin.devices().unwrap(), c_int::MAX] {
                refused(
                    rank,
                    (table.get_properties)(device, properties.as_mut_ptr()),
                );
                refused_with_null(rank, |out| (table.listen)(device, scratch, out));
                refused_with_null(rank, |out| (table.connect)(device, good, out, null_mut()));
            }
            refused_with_null(rank, |out| (table.listen)(0, NULL, out));
            refused(rank, (table.listen)(0, scratch, null_mut()));
            refused_with_null(rank, |out| (table.connect)(0, NULL, out, null_mut()));
            refused(rank, (table.connect)(0, good, null_mut(), null_mut()));
            for listener in [NULL, stale] {
                refused_with_null(rank, |out| (table.accept)(listener, out, null_mut()));
            }
            refused(rank, (table.accept)(listener.raw(), null_mut(), null_mut()));
            refused(rank, (table.close_listen)(stale));
            for close in [table.close_send, table.close_recv, table.close_listen] {
                assert_eq!(close(NULL), Status::SUCCESS);
            }
            assert_eq!((table.dereg_mr)(NULL, NULL), Status::SUCCESS);
        }
        // A handle that no listener wrote.
        for byte in [0, 0xff] {
            let error = plugin
                .connect(0, &mut braid_host::Handle([byte; HANDLE_BYTES]))
                .err()
                .unwrap();
            assert!(
                matches!(
                    error.code(),
                    Some(braid_host::Code::InvalidArgument | braid_host::Code::InvalidUsage)
                ),
                "{error}"
            );
            rank.expect_warning(&["handle"]);
        }
        super::connections::loop_back(plugin);
    });
}

#[rstest]
fn data_path_calls(#[values(Verbs, Tcp)] ground: Ground) {
    on_ranks(2, ground, Env::default(), |rank| {
        let table = table(rank);
        let closed = rank.link();
        let stale_comm = closed.raw();
        closed.close();
        let (link, other) = (rank.link(), rank.link());
        let opposite = rank.connect(RECEIVER, SENDER).unwrap();
        let stale_handle = link.register(KIB).raw();
        let (region, foreign) = (link.register(KIB), other.register(KIB));
        let finished = link.start(&region, 0..KIB);
        let stale_request = finished.request.raw();
        link.finish(finished);
        let (comm, handle) = (link.raw(), region.raw());
        let data: Opaque = region.buffer().as_ptr().cast();

        // SAFETY: each pointer is valid, or is one that the plugin promises to refuse.
        unsafe {
            for comm in [NULL, stale_comm] {
                refused_with_null(rank, |out| {
                    (table.reg_mr)(comm, data, KIB, memory::HOST, out)
                });
            }
            refused_with_null(rank, |out| {
                (table.reg_mr)(comm, NULL, KIB, memory::HOST, out)
            });
            refused_with_null(rank, |out| {
                (table.reg_mr)(comm, data, usize::MAX, memory::HOST, out)
            });
            refused_with_null(rank, |out| (table.reg_mr)(comm, data, KIB, 64, out));
            refused(
                rank,
                (table.reg_mr)(comm, data, KIB, memory::HOST, null_mut()),
            );
            refused(rank, (table.dereg_mr)(comm, stale_handle));
            refused(rank, (table.dereg_mr)(comm, foreign.raw()));
            refused(rank, (table.dereg_mr)(stale_comm, handle));
            assert_eq!((table.dereg_mr)(comm, NULL), Status::SUCCESS);

            let post = |comm, mut data, mut size, mut handle, out| match link.sends() {
                true => (table.isend)(comm, data, size, 0, handle, out),
                false => (table.irecv)(comm, 1, &mut data, &mut size, &mut 0, &mut handle, out),
            };
            for comm in [NULL, stale_comm, opposite.raw()] {
                refused_with_null(rank, |out| post(comm, data, 8, handle, out));
            }
            for handle in [NULL, stale_handle, foreign.raw()] {
                refused_with_null(rank, |out| post(comm, data, 8, handle, out));
            }
            for (offset, size) in [
                (0, -1),
                (0, 1025),
                (1, 1024),
                (-1, 8),
                (1024, 1),
                (0, c_int::MAX),
            ] {
                refused_with_null(rank, |out| {
                    post(comm, data.wrapping_byte_offset(offset), size, handle, out)
                });
            }
            refused_with_null(rank, |out| post(comm, NULL, 8, handle, out));
            refused(rank, post(comm, data, 8, handle, null_mut()));

            if !link.sends() {
                let (mut buffers, mut sizes, mut tags, mut handles) =
                    ([data; 9], [8; 9], [0; 9], [handle; 9]);
                let (buffers, handles) = (buffers.as_mut_ptr(), handles.as_mut_ptr());
                let (sizes, tags) = (sizes.as_mut_ptr(), tags.as_mut_ptr());
                for count in [-1, 0, 9] {
                    refused_with_null(rank, |out| {
                        (table.irecv)(comm, count, buffers, sizes, tags, handles, out)
                    });
                }
                refused_with_null(rank, |out| {
                    (table.irecv)(comm, 1, null_mut(), sizes, tags, handles, out)
                });
                refused_with_null(rank, |out| {
                    (table.irecv)(comm, 1, buffers, null_mut(), tags, handles, out)
                });
                refused_with_null(rank, |out| {
                    (table.irecv)(comm, 1, buffers, sizes, null_mut(), handles, out)
                });
                refused_with_null(rank, |out| {
                    (table.irecv)(comm, 1, buffers, sizes, tags, null_mut(), out)
                });
                refused_with_null(rank, |out| {
                    (table.iflush)(NULL, 1, buffers, sizes, handles, out)
                });
            }

            // It may well take the stale request's place.
            let mut live = link.start(&region, 0..KIB);
            for request in [NULL, stale_request] {
                let mut done = 77;
                refused(rank, (table.test)(request, &mut done, null_mut()));
                assert_eq!(done, 0);
            }
            refused(
                rank,
                (table.test)(live.request.raw(), null_mut(), null_mut()),
            );
            link.wait(&mut live.request);
            link.finish(live);

            // Older hosts ask for no sizes.
            let sizeless = link.post(&region, 0..KIB, 0);
            until("a request", || {
                let mut done = 77;
                assert_eq!(
                    (table.test)(sizeless.raw(), &mut done, null_mut()),
                    Status::SUCCESS
                );
                done == 1
            });

            let close = if link.sends() {
                table.close_send
            } else {
                table.close_recv
            };
            refused(rank, close(stale_comm));
            refused(rank, close(opposite.raw()));
        }
        link.one(&region, KIB);
        opposite.one(&opposite.register(KIB), KIB);
    });
}
