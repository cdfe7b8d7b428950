//! Single messages of every awkward size.

use std::collections::BTreeSet;

use braid_host::{Code, Pattern, Region};
use braid_tests_mpi::{Ground::*, *};
use rstest::rstest;

use super::failure;

const GUARD: usize = 256;

cases!(every policy: every_size_arrives_between_intact_guards);

pub fn every_size_arrives_between_intact_guards(rank: &Rank, lanes: usize) {
    let (inline, cut, adaptive_routing) = (64, 128, 8 * KIB);
    let (copy_limit, scratch, window) = (16 * KIB, 20 * KIB, 128 * KIB);
    let split = 64 * KIB * lanes;
    let largest = scaled(64 * MIB, MIB);
    let thresholds = [
        1,
        inline,
        cut,
        cut * lanes,
        4096,
        adaptive_routing,
        adaptive_routing * lanes,
    ];
    let sizes: BTreeSet<usize> = (thresholds.into_iter())
        .chain([copy_limit, scratch, 64 * KIB, window, split])
        .flat_map(|threshold| [threshold - 1, threshold, threshold + 1])
        .chain([MIB - 129, largest])
        .filter(|&size| size <= largest)
        .collect();

    let link = rank.link();
    assert_eq!(link.lane_count(), Ok(lanes as i32));
    let region = link.register(largest + 4 * KIB);
    for (index, &size) in sizes.iter().enumerate() {
        // The two ends are misaligned differently.
        let offset = [0, 1, 7, 127, 129][(index + rank.index) % 5];
        guarded(&link, &region, offset, size, size);
        if size < MIB {
            guarded(&link, &region, offset, size, size + 1 + index * 37);
        }
    }
    guarded(&link, &region, 3, 0, MIB);
    guarded(&link, &region, 3, 1, MIB);

    let carried = link.total(|lane| lane.bytes);
    assert!(carried >= largest as u64, "the lanes count {carried} bytes");
}

/// Sends `size` bytes into a receive of `room`, and checks that no other byte changes.
fn guarded(link: &MpiLink, region: &Region, offset: usize, size: usize, room: usize) {
    let (buffer, pattern) = (region.buffer(), Pattern((size + room) as u64));
    let start = GUARD + offset;
    let (message, end) = (start..start + size, start + room + GUARD);
    let mut request = if link.sends() {
        // Not `BLANK`, or bytes sent by mistake would pass for the receiver's guards.
        buffer.set(..start, 0x11);
        buffer.fill(message.clone(), pattern);
        buffer.set(message.end..end, 0x11);
        link.post(region, message.clone(), 5)
    } else {
        buffer.set(..end, BLANK);
        link.post(region, start..start + room, 5)
    };
    link.wait(&mut request);
    let case = format!("{size} bytes into {room} at offset {offset}");
    let guard = if link.sends() { 0x11 } else { BLANK };
    assert_eq!(request.sizes(), [size as i32], "{case}");
    assert_eq!(buffer.check(message.clone(), pattern), Ok(()), "{case}");
    assert_eq!(buffer.check_set(..start, guard), Ok(()), "before {case}");
    assert_eq!(
        buffer.check_set(message.end..end, guard),
        Ok(()),
        "after {case}"
    );
}

#[rstest]
fn other_link_layers_carry_every_size(#[values(SoftRoce, TcpV6)] ground: Ground) {
    let env = Env::default().lanes(4).policy(Policy::CastSplit);
    on_ranks(2, ground, env, |rank| {
        every_size_arrives_between_intact_guards(rank, 4)
    });
}

#[rstest]
fn the_senders_lane_count_rules(#[values(Verbs, Tcp)] ground: Ground) {
    on_ranks(2, ground, Env::default().lanes(8), |rank| {
        if rank.index == SENDER {
            rank.set("NCCL_BRAID_LANES", 3);
        }
        let link = rank.link();
        assert_eq!(link.lane_count(), Ok(3));
        link.batch(&link.register(MIB), 0, 16, 64 * KIB);
    });
}

#[rstest]
fn a_long_send_is_shortened(#[values(Verbs)] ground: Ground, #[values(1, 4)] lanes: usize) {
    on_ranks(
        2,
        ground,
        Env::default().lanes(lanes).policy(Policy::CastSplit),
        |rank| {
            let link = rank.link();
            for (size, room) in [(1, 0), (65, 64), (20_000, 8193), (MIB, 300_001)] {
                let region = link.register(size);
                if link.sends() {
                    region.buffer().fill(.., Pattern(1));
                }
                let mut request = link.post(&region, 0..if link.sends() { size } else { room }, 0);
                link.wait(&mut request);
                assert_eq!(request.sizes(), [room as i32]);
                if !link.sends() {
                    assert_eq!(region.buffer().check(..room, Pattern(1)), Ok(()));
                    assert_eq!(region.buffer().check_set(room.., BLANK), Ok(()));
                }
            }
        },
    );
}

#[rstest]
fn a_long_send_is_invalid_usage_on_tcp(
    #[values(1, 4)] lanes: usize,
    #[values((65, 64), (MIB, 300_001))] sizes: (usize, usize),
    #[values(true, false)] receive_first: bool,
) {
    let (size, room) = sizes;
    on_ranks(
        2,
        Tcp,
        Env::default().lanes(lanes).policy(Policy::CastSplit),
        |rank| {
            let link = rank.link();
            let region = link.register(size);
            if let Some(sender) = link.sender() {
                region.buffer().fill(.., Pattern(1));
                let attempt = || sender.isend(region.span(..), 0).transpose();
                let early = if receive_first { None } else { attempt() };
                rank.barrier();
                rank.barrier();
                // The sender may learn of the mistake, or be done before anyone can know.
                if let Ok(mut request) = early.unwrap_or_else(|| until_some("isend", attempt)) {
                    until("the send to end", || link.test(&mut request) != Ok(false));
                }
            } else {
                rank.barrier();
                let mut request = link.post(&region, 0..room, 0);
                rank.barrier();
                assert_eq!(failure(&link, &mut request), Code::InvalidUsage);
                assert_eq!(region.buffer().check_set(room.., BLANK), Ok(()));
            }
            // Whichever end finds the mistake names both sizes.
            let names_both = |line: &String| {
                [size, room]
                    .iter()
                    .all(|bytes| line.contains(&bytes.to_string()))
            };
            let named = rank.take_warnings().iter().any(names_both);
            assert!(rank.share(SENDER, named) | rank.share(RECEIVER, named));
        },
    );
}
