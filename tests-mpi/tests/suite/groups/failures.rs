use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use braid::endpoint::{EARLY_BYTES, MAX_INJECT};
use braid::group::{Group, Job, MAX_ELEMENT, MAX_GROUPS, Reduction};
use braid_tests_mpi::Ground::{Tcp, Verbs};
use braid_tests_mpi::{Env, Ground, Rank, on_ranks};
use rstest::rstest;

use super::{LONG, NO_TIME, committed, create, done, join, says};

/// Each survivor exits the moment it has its error, and must not be blamed by the next.
#[rstest]
#[case(Tcp, 7, 0, None)]
#[case(Tcp, 7, 3, Some(1))]
#[case(Tcp, 5, 4, Some(50_000))]
#[case(Verbs, 6, 1, None)]
#[case(Verbs, 4, 2, Some(50_000))]
fn a_dead_member_is_named_on_every_survivor(
    #[case] ground: Ground,
    #[case] ranks: usize,
    #[case] victim: usize,
    #[case] length: Option<usize>,
) {
    on_ranks(ranks, ground, Env::default(), |rank| {
        let job = &mut join(rank);
        rank.leave_mpi();
        if rank.index == victim {
            rank.exit();
        }
        let survivors: Vec<_> = (0..ranks).filter(|&rank| rank != victim).collect();
        let others = committed(job, 0, &survivors);
        done(job.barrier(others, LONG));
        for _ in 0..2 {
            let outcome = match length {
                Some(length) => {
                    job.allreduce(Group::ALL, Reduction::Sum, &mut vec![1.0; length], LONG)
                }
                None => job.barrier(Group::ALL, LONG),
            };
            says(outcome, &format!("rank {victim} has died"));
        }
        rank.exit();
    });
}

#[test]
fn mistakes_are_named_and_harm_no_other_group() {
    on_ranks(5, Tcp, Env::default(), |rank| {
        let job = &mut join(rank);
        for mistake in [
            bad_arguments,
            one_member_has_another_list,
            an_outsider_counts_itself_in,
            different_calls,
            a_member_leaves,
            a_function_panics,
        ] {
            mistake(rank, job);
            let mut count = [1];
            done(job.allreduce(Group::ALL, Reduction::Sum, &mut count, LONG));
            assert_eq!(count, [5]);
        }
    });
}

/// Each group leaves a step that is never received, and together they exceed the early room.
#[test]
fn what_failed_groups_leave_behind_blocks_nothing() {
    on_ranks(2, Tcp, Env::default(), |rank| {
        let job = &mut join(rank);
        for number in 0..2 * (EARLY_BYTES / MAX_INJECT) as u32 {
            let group = committed(job, number, &[0, 1]);
            if rank.index == 0 {
                let sum = job.allreduce(group, Reduction::Sum, &mut [1u32; MAX_INJECT / 4], LONG);
                says(sum, "rank 1 has left");
            }
            job.delete(group).unwrap();
        }
        done(job.barrier(Group::ALL, LONG));
    });
}

const ALL: [usize; 5] = [0, 1, 2, 3, 4];

fn bad_arguments(rank: &Rank, job: &mut Job) {
    let group = job.create(1).unwrap();
    says(job.create(1), "group 1 has been created before");
    says(job.add(group, 5), "has no rank 5");
    says(job.commit(group, LONG), "has not added itself");
    says(job.barrier(group, LONG), "group 1 has not been committed");
    job.add(group, rank.index).unwrap();
    says(job.add(group, rank.index), "is already in group 1");
    done(job.commit(group, NO_TIME));
    says(job.add(group, (rank.index + 1) % 5), "cannot change");
    let huge = job.allreduce_with::<[u8; MAX_ELEMENT + 1]>(group, |_, _| {}, &mut [], LONG);
    says(huge, "an element has at most");
    job.delete(group).unwrap();
    says(job.barrier(group, LONG), "group 1 does not exist");
    says(job.create(1), "group 1 has been created before");
    says(job.delete(Group::ALL), "cannot be deleted");
    let many = (1000..).take(MAX_GROUPS).map(|n| job.create(n).unwrap());
    let many: Vec<_> = many.collect();
    says(job.create(2), "at most 1024 groups");
    many.into_iter()
        .for_each(|group| job.delete(group).unwrap());
}

fn one_member_has_another_list(rank: &Rank, job: &mut Job) {
    let lists: [&[usize]; 3] = [&[0, 1, 2, 3], &[3, 4], &[1, 3]];
    for (number, odd) in (10..).zip(lists) {
        let group = create(job, number, if rank.index == 3 { odd } else { &ALL });
        says(
            job.commit(group, LONG),
            "disagree about the members of group",
        );
        says(
            job.barrier(group, LONG),
            "disagree about the members of group",
        );
    }
}

fn an_outsider_counts_itself_in(rank: &Rank, job: &mut Job) {
    if rank.index == 4 {
        let group = create(job, 20, &ALL);
        says(job.commit(group, LONG), "ranks 0 and 4 disagree");
    } else {
        let group = committed(job, 20, &ALL[..4]);
        done(job.barrier(group, LONG));
    }
}

fn different_calls(rank: &Rank, job: &mut Job) {
    type Call = fn(&mut Job, Group) -> braid::Result<braid::group::Progress>;
    let usual: Call = |job, group| job.allreduce(group, Reduction::Sum, &mut [1u32; 2], LONG);
    let odd: [Call; 5] = [
        |job, group| job.allreduce(group, Reduction::Max, &mut [1u32; 2], LONG),
        |job, group| job.allreduce(group, Reduction::Sum, &mut [1f32; 2], LONG),
        |job, group| job.allreduce(group, Reduction::Sum, &mut [1u32; 3], LONG),
        |job, group| job.allreduce(group, Reduction::Sum, &mut [1u32; 90_000], LONG),
        |job, group| job.barrier(group, LONG),
    ];
    for (culprit, odd) in odd.into_iter().enumerate() {
        let group = committed(job, 30 + culprit as u32, &ALL);
        let call = if rank.index == culprit { odd } else { usual };
        let error = call(job, group).unwrap_err().to_string();
        assert!(error.contains("made another call"), "{error}");
        assert!(error.contains(&format!("rank {culprit} ")), "{error}");
    }
}

fn a_member_leaves(rank: &Rank, job: &mut Job) {
    let group = committed(job, 40, &ALL);
    done(job.barrier(group, LONG));
    if rank.index == 2 {
        job.delete(group).unwrap();
    } else {
        says(job.barrier(group, LONG), "rank 2 has left group 40");
    }
}

fn a_function_panics(rank: &Rank, job: &mut Job) {
    let group = committed(job, 50, &ALL);
    if rank.index == 0 {
        let unwind = |_: &mut u8, _: &u8| resume_unwind(Box::new(()));
        let call = || job.allreduce_with(group, unwind, &mut [0], LONG);
        assert!(catch_unwind(AssertUnwindSafe(call)).is_err());
    }
    let again = job.allreduce_with(group, |_, _| {}, &mut [0u8], LONG);
    says(again, "rank 0's reducing function panicked");
}
