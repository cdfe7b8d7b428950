//! The recordings of how NCCL calls a plugin.

use anyhow::ensure;
use braid_real_nccl::shapes::{self, Calls, Post};
use braid_real_nccl::{NEWEST, Operation, Plan};

use crate::{MIB, alone, play, verbs};

/// The bytes in each direction. Unlike the times, they repeat.
fn posts(calls: &Calls) -> Vec<&(usize, Post)> {
    let connections = calls.connections.iter();
    let mut posts: Vec<_> = connections
        .flat_map(|(count, connection)| std::iter::repeat_n(&connection.posts, *count))
        .flatten()
        .collect();
    posts.sort();
    posts
}

#[test]
fn both_recordings_have_every_case() {
    for recording in [shapes::on_stand_in(), shapes::on_h100()] {
        assert_eq!(recording.len(), 48);
        for shape in recording {
            let sent = posts(&shape.calls)
                .into_iter()
                .map(|(count, post)| match post {
                    Post::Send(bytes) => count * bytes,
                    Post::Receive(_) => 0,
                });
            assert!(sent.sum::<usize>() >= shape.work.bytes, "{shape:?}");
        }
    }
}

#[test]
fn nccl_still_calls_as_recorded() {
    let work = Operation::Allreduce.of(MIB);
    let mut recording = shapes::on_stand_in().into_iter();
    let shape = recording.find(|shape| shape.work == work && shape.protocol == "Simple");
    let shape = shape.unwrap();
    let mut plan = Plan::new(NEWEST, verbs()).ranks(shape.ranks);
    plan.records = true;
    alone(|| {
        play(&plan.protocol(&shape.protocol), |job| {
            job.run(work)?;
            let calls = job.take_calls()?;
            ensure!(posts(&calls) == posts(&shape.calls), "{calls:?}");
            Ok(())
        })
        .map(drop)
    });
}
