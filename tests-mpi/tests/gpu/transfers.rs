//! Payload arrives whole, whatever its size, place and fate on the way.

use braid_host::Pattern;
use braid_soft_fabric::Fault;
use braid_tests_mpi::{BLANK, Env, KIB, MIB, Policy, Policy::*};
use rstest::rstest;

use crate::{flush, gpu_region, on_one_device};

/// The one buffer of the group that is in host memory.
const HOST_TAG: usize = 7;

#[rstest]
#[case(1, Even)]
#[case(4, Adaptive)]
#[case(4, CastSplit)]
#[case(128, EvenSplit)]
fn sizes_offsets_and_groups(#[case] lanes: usize, #[case] policy: Policy) {
    on_one_device(Env::default().lanes(lanes).policy(policy), |rank| {
        let link = rank.link();
        let region = gpu_region(&link, 2 * MIB);
        for size in [
            0,
            1,
            2,
            8,
            63,
            64,
            65,
            127,
            129,
            512,
            4097,
            64 * KIB,
            MIB + 3,
        ] {
            for start in [0, 4095] {
                let range = start..start + size;
                region.buffer().set(.., BLANK);
                link.finish(link.start(&region, range.clone()));
                flush(&link, &region, range.clone());
                assert_eq!(region.buffer().check_set(..start, BLANK), Ok(()));
                assert_eq!(region.buffer().check_set(range.end.., BLANK), Ok(()));
            }
        }
        link.batch(&region, 3, 256, 5);

        // One group mixes host memory with GPU memory, and its sends come in reverse.
        let host = link.register(2 * MIB);
        let sizes = [1, 200_000, 0, 17, 4096, 3, 64, 70_001];
        let slot = |tag: usize| {
            (
                [&region, &host][usize::from(tag == HOST_TAG)],
                tag * 256 * KIB..tag * 256 * KIB + sizes[tag],
            )
        };
        if let Some(comm) = link.receiver() {
            let spans: Vec<_> = (0..8).map(|tag| slot(tag).0.span(slot(tag).1)).collect();
            let group: Vec<_> = spans.iter().copied().zip(0..).collect();
            let mut request = comm.irecv_group(&group).unwrap().unwrap();
            link.wait(&mut request);
            assert_eq!(request.sizes(), sizes.map(|size| size as i32));
            link.wait(&mut comm.iflush(&spans).unwrap().expect("a flush"));
            for (tag, (region, range)) in (0..8).map(slot).enumerate() {
                assert_eq!(region.buffer().check(range, Pattern(tag as u64)), Ok(()));
            }
        } else {
            let send = |tag| {
                let (region, range) = slot(tag);
                region.buffer().fill(range.clone(), Pattern(tag as u64));
                link.post(region, range, tag as i32)
            };
            for mut request in (0..8).rev().map(send).collect::<Vec<_>>() {
                link.wait(&mut request);
            }
        }
        rank.barrier();
    });
}

#[rstest]
fn a_path_fails_in_the_middle(#[values(Fault::Silent, Fault::LoseAcks)] fault: Fault) {
    let env = Env::default()
        .lanes(4)
        .policy(EvenSplit)
        .set("NCCL_IB_TIMEOUT", 12);
    on_one_device(env, |rank| {
        let (link, fabric) = (rank.link(), rank.fabric());
        let region = gpu_region(&link, 2 * MIB);
        for round in 0..6 {
            if round == 2 && link.sends() {
                match fault {
                    Fault::Silent => fabric.cut_next_write(1, 10_001),
                    _ => fabric.set_fault(1, fault),
                }
            }
            link.batch(&region, 0, 8, 256 * KIB);
            assert_eq!(flush(&link, &region, 0..MIB), !link.sends());
        }
        rank.barrier();
        let warnings = rank.take_warnings();
        assert!(!link.sends() || !warnings.is_empty(), "no lane failed");
        rank.leave_mpi();
        rank.take_warnings();
        rank.exit();
    });
}
