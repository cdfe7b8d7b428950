//! Grouped receives, matched by tag.

use std::ops::Range;
use std::time::{Duration, Instant};

use braid_host::{MAX_GROUP, Pattern, Region, Request};
use braid_tests_mpi::{Ground::*, *};
use fastrand::Rng;
use rstest::rstest;

const SLOT: usize = 320 * KIB;
const SIZES: [usize; 10] = [
    0,
    1,
    64,
    129,
    4000,
    8193,
    16 * KIB,
    16 * KIB + 1,
    70_001,
    300_000,
];
const GROUPS_IN_FLIGHT: usize = 3;

/// One buffer of a group. Both ranks draw the same ones.
#[derive(Clone, Debug)]
struct Member {
    tag: i32,
    start: usize,
    size: usize,
    room: usize,
    pattern: Pattern,
}

impl Member {
    fn new(slot: usize, tag: i32, size: usize, rng: &mut Rng) -> Self {
        let room = size + rng.usize(..3) * 333;
        Self {
            tag,
            start: slot * SLOT + rng.usize(..128),
            size,
            room,
            pattern: Pattern(rng.u64(..)),
        }
    }

    fn message(&self) -> Range<usize> {
        self.start..self.start + self.size
    }

    fn send(&self, link: &MpiLink, region: &Region) -> Request {
        region.buffer().fill(self.message(), self.pattern);
        link.post(region, self.message(), self.tag)
    }
}

fn post_group(link: &MpiLink, region: &Region, group: &[Member]) -> Request {
    let buffers = group.iter().map(|member| {
        let room = member.start..member.start + member.room;
        region.buffer().set(room.start..=room.end, BLANK);
        (region.span(room), member.tag)
    });
    let request = link
        .receiver()
        .unwrap()
        .irecv_group(&buffers.collect::<Vec<_>>());
    request.unwrap().expect("irecv gave no request")
}

fn check_group(link: &MpiLink, region: &Region, group: &[Member], mut request: Request) {
    link.wait(&mut request);
    let sizes: Vec<_> = group.iter().map(|member| member.size as i32).collect();
    assert_eq!(request.sizes(), sizes, "{group:?}");
    for member in group {
        let rest = member.message().end..=member.start + member.room;
        assert_eq!(
            region.buffer().check(member.message(), member.pattern),
            Ok(()),
            "{member:?}"
        );
        assert_eq!(region.buffer().check_set(rest, BLANK), Ok(()), "{member:?}");
    }
}

/// A random order, except that the nth send with a tag is for the nth buffer with it.
fn sending_order(group: &[Member], rng: &mut Rng) -> Vec<Member> {
    let mut tags: Vec<_> = group.iter().map(|member| member.tag).collect();
    rng.shuffle(&mut tags);
    let mut left = group.to_vec();
    let first_with = |tag| left.remove(left.iter().position(|member| member.tag == tag).unwrap());
    tags.into_iter().map(first_with).collect()
}

cases!(every policy: shuffled_groups_match_by_tag);

pub fn shuffled_groups_match_by_tag(rank: &Rank, lanes: usize) {
    let link = rank.link();
    let region = link.register(GROUPS_IN_FLIGHT * MAX_GROUP * SLOT);
    let mut rng = Rng::with_seed(lanes as u64);
    for round in 0..scaled(24, 8) {
        let mut groups = Vec::new();
        for group in 0..GROUPS_IN_FLIGHT {
            let mut tags = [0, 1, 2, 3, 70_000, -1, i32::MIN, i32::MAX];
            rng.shuffle(&mut tags);
            let members = (0..=(round + group * 3) % MAX_GROUP).map(|index| {
                let repeats = round % 3 == 2;
                let tag = if repeats { rng.i32(0..3) } else { tags[index] };
                Member::new(
                    group * MAX_GROUP + index,
                    tag,
                    rng.choice(SIZES).unwrap(),
                    &mut rng,
                )
            });
            groups.push(members.collect::<Vec<_>>());
        }
        let order: Vec<_> = groups
            .iter()
            .flat_map(|group| sending_order(group, &mut rng))
            .collect();
        if link.sends() {
            let requests: Vec<_> = order
                .iter()
                .map(|member| member.send(&link, &region))
                .collect();
            for (member, mut request) in order.iter().zip(requests) {
                link.wait(&mut request);
                assert_eq!(request.sizes(), [member.size as i32], "{member:?}");
            }
        } else {
            let requests: Vec<_> = groups
                .iter()
                .map(|group| post_group(&link, &region, group))
                .collect();
            for (group, request) in groups.iter().zip(requests) {
                check_group(&link, &region, group, request);
            }
        }
    }
}

#[rstest]
fn a_send_waits_for_a_buffer_with_its_tag(#[values(Verbs, Tcp)] ground: Ground) {
    on_ranks(2, ground, Env::default(), |rank| {
        let link = rank.link();
        let region = link.register(3 * SLOT);
        let mut rng = Rng::with_seed(0);
        // Too large to be copied, which on TCP would need no buffer.
        let [a, b, c] = [0, 1, 2].map(|slot| Member::new(slot, slot as i32, 70_001, &mut rng));
        let groups = [vec![a.clone(), b.clone()], vec![c.clone()]];
        if let Some(sender) = link.sender() {
            let refused = |member: &Member| {
                let request = sender.isend(region.span(member.message()), member.tag);
                request.unwrap().is_none()
            };
            assert!(refused(&b), "no receive is posted");
            rank.barrier();
            let second = b.send(&link, &region);
            assert!(refused(&b), "its buffer is taken");
            if !ground.is_tcp() {
                assert!(refused(&c), "its buffer is in the next group");
            }
            for mut request in [second, a.send(&link, &region), c.send(&link, &region)] {
                link.wait(&mut request);
            }
        } else {
            rank.barrier();
            let requests = groups
                .each_ref()
                .map(|group| post_group(&link, &region, group));
            for (group, request) in groups.iter().zip(requests) {
                check_group(&link, &region, group, request);
            }
        }
    });
}

#[rstest]
fn small_tcp_sends_finish_before_their_receives_are_posted(#[values(1, 2, 4, 128)] lanes: usize) {
    on_ranks(
        2,
        Tcp,
        Env::default().lanes(lanes).policy(Policy::CastSplit),
        |rank| {
            let link = rank.link();
            let region = link.register(2 * MAX_GROUP * SLOT);
            let mut rng = Rng::with_seed(lanes as u64);
            let arrived = || link.total(|lane| lane.pieces);
            for round in 0..20 {
                // Tags 0 to 2 are small and go early. Tag 3 is large, and tag 0 ends with a large one.
                let members: Vec<_> = (0..2 * MAX_GROUP)
                    .map(|slot| match slot {
                        2 | 9 => Member::new(slot, 3, 300_000, &mut rng),
                        15 => Member::new(slot, 0, 70_001, &mut rng),
                        _ => Member::new(
                            slot,
                            rng.i32(0..3),
                            rng.choice([0, 1, 129, 2000]).unwrap(),
                            &mut rng,
                        ),
                    })
                    .collect();
                let (small, large): (Vec<_>, Vec<_>) = members
                    .iter()
                    .cloned()
                    .partition(|member| member.size < 16 * KIB);
                let small = sending_order(&small, &mut rng);
                let earlier = arrived();
                rank.barrier();
                if link.sends() {
                    for member in small {
                        link.wait(&mut member.send(&link, &region));
                        region.buffer().set(member.message(), BLANK);
                    }
                    rank.barrier();
                    let requests: Vec<_> = large
                        .iter()
                        .map(|member| member.send(&link, &region))
                        .collect();
                    requests
                        .into_iter()
                        .for_each(|mut request| link.wait(&mut request));
                } else {
                    rank.barrier();
                    // Sometimes they are already held when their receives come, and sometimes not.
                    if round % 5 == 0 {
                        until("the early messages", || {
                            arrived() >= earlier + small.len() as u64
                        });
                    }
                    let groups = members.chunks(MAX_GROUP);
                    let requests: Vec<_> = groups
                        .clone()
                        .map(|group| post_group(&link, &region, group))
                        .collect();
                    for (group, request) in groups.zip(requests) {
                        check_group(&link, &region, group, request);
                    }
                }
            }
        },
    );
}

#[rstest]
fn early_tcp_sends_stop_at_the_window_and_resume(#[values(0, 100, 16 * KIB)] size: usize) {
    on_ranks(2, Tcp, Env::default(), |rank| {
        let link = rank.link();
        let region = link.register(size);
        let mut early = 0;
        if let Some(sender) = link.sender() {
            loop {
                region.buffer().fill(.., Pattern(early));
                // A send is also refused, for a moment, while the monitor thread is there.
                let start = Instant::now();
                let posted = until_some("isend", || {
                    let expired = start.elapsed() > Duration::from_millis(500);
                    let request = sender.isend(region.span(..), 0).unwrap();
                    (expired || request.is_some()).then_some(request)
                });
                let Some(mut request) = posted else { break };
                link.wait(&mut request);
                early += 1;
                assert!(
                    early <= 256 && early as usize * size <= 128 * KIB,
                    "{early} went early"
                );
            }
            assert!(early >= 7, "only {early} went early");
        }
        let total = rank.share(SENDER, early) * 3;
        for number in early..total {
            if link.sends() {
                region.buffer().fill(.., Pattern(number));
            }
            link.wait(&mut link.post(&region, 0..size, 0));
            assert_eq!(region.buffer().check(.., Pattern(number)), Ok(()));
        }
    });
}
