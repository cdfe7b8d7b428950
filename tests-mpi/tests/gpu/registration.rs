//! What is offered, shared and refused.

use braid_host::abi::memory::DMA_BUF;
use braid_host::{Buffer, Comm, Registration};
use braid_tests_mpi::{BLANK, Env, Ground, KIB, Rank, on_ranks};

use crate::{flush, gpu_region, on_one_device, on_two_devices};

/// This rank's registrations of dma-bufs, by device.
fn dma_bufs(rank: &Rank) -> Vec<usize> {
    let all = rank.fabric().memory_regions().into_iter();
    all.filter(|mr| mr.is_dma_buf && mr.pid == std::process::id())
        .map(|mr| mr.device)
        .collect()
}

#[test]
fn part_of_a_dma_buf_is_registered_at_its_offset() {
    on_one_device(Env::default(), |rank| {
        let link = rank.link();
        for range in [64 * KIB..65 * KIB, 8200..20_001, 5..6] {
            let buffer = Buffer::dma_buf(128 * KIB);
            let region = link.registrar().register(&buffer, range.clone()).unwrap();
            link.finish(link.start(&region, range.clone()));
            assert_eq!(flush(&link, &region, range), !link.sends());
            rank.barrier();
        }
        assert_eq!(dma_bufs(rank), []);
    });
}

#[test]
fn an_address_used_again_gets_the_new_memory() {
    on_one_device(Env::default(), |rank| {
        let link = rank.link();
        let old = gpu_region(&link, 64 * KIB);
        let _same = Comm::register(&link, old.buffer()).unwrap();
        assert_eq!(dma_bufs(rank), [0]);
        link.one(&old, 64 * KIB);
        old.buffer().set(.., BLANK);

        // The old registration is still held, so the cache has a stale entry to offer.
        let new = Comm::register(&link, &old.buffer().dma_buf_at_same_address()).unwrap();
        assert_eq!(new.buffer().as_ptr(), old.buffer().as_ptr());
        link.one(&new, 64 * KIB);
        assert_eq!(old.buffer().check_set(.., BLANK), Ok(()));
        rank.barrier();
    });
}

#[test]
fn a_fused_device_offers_dma_buf_only_if_every_member_does() {
    on_two_devices(|rank| {
        rank.arrange(|fabric| fabric.set_dma_buf(1, false));
        let plugin = rank.plugin();
        let fused = plugin.fuse(&[0, 1]).unwrap();
        let offered =
            [0, 1, fused].map(|device| plugin.properties(device).unwrap().ptr_support & DMA_BUF);
        assert_eq!(offered, [DMA_BUF, 0, 0]);

        let link = rank.link_on(fused);
        assert!(Comm::register(&link, &Buffer::dma_buf(KIB)).is_err());
        rank.expect_warning(&["cannot register", "soft1"]);
        assert_eq!(dma_bufs(rank), []);
        link.one(&link.register(KIB), KIB);
        rank.barrier();
    });
}

#[rstest::rstest]
fn a_gpu_address_that_nothing_can_reach_is_refused(
    #[values(Ground::SoftInfiniBand, Ground::Tcp)] ground: Ground,
) {
    on_ranks(2, ground, Env::default(), |rank| {
        let (link, buffer) = (rank.link(), Buffer::dma_buf(KIB));
        assert!(
            link.registrar()
                .register_as(&buffer, .., Registration::Gpu)
                .is_err()
        );
        rank.expect_warning(&[if ground.is_tcp() {
            "only host memory"
        } else {
            "GPU"
        }]);
        assert_eq!(Comm::register(&link, &buffer).is_err(), ground.is_tcp());
        rank.take_warnings();
        link.one(&link.register(KIB), KIB);
        rank.barrier();
    });
}
