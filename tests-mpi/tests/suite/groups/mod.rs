//! `braid::group` beside MPI's own collectives, in the same processes. The ranks find each other
//! from `mpirun`'s environment; across machines, MPI also tells them rank 0's host.

mod agreement;
mod allocations;
mod examples;
mod failures;

use braid::Network;
use braid::endpoint::Endpoint;
use braid::group::{Group, Job, Progress};
use braid::launch::{Launch, Meeting};
use braid_tests_mpi::{PATIENCE, Rank};
use mpi::traits::*;

const LONG: Option<std::time::Duration> = Some(PATIENCE);
const NO_TIME: Option<std::time::Duration> = Some(std::time::Duration::ZERO);

fn join(rank: &Rank) -> Job {
    let mut launch = Launch::from_environment().unwrap().unwrap();
    if launch.local_size() != Some(rank.count) {
        let mut host = [b' '; 256];
        let name = mpi::environment::processor_name().unwrap();
        host[..name.len()].copy_from_slice(name.as_bytes());
        rank.world()
            .process_at_rank(0)
            .broadcast_into(&mut host[..]);
        launch = launch.with_root(str::from_utf8(&host).unwrap()).unwrap();
    }
    assert_eq!((launch.rank(), launch.size()), (rank.index, rank.count));
    let mut meeting = Meeting::join(&launch, PATIENCE).unwrap();
    let endpoint = Endpoint::open(Network::open().unwrap(), 0, 2).unwrap();
    Job::new(&mut meeting, &endpoint, rank.index % 2, PATIENCE).unwrap()
}

fn create(job: &mut Job, number: u32, members: &[usize]) -> Group {
    let group = job.create(number).unwrap();
    for &member in members.iter().rev() {
        job.add(group, member).unwrap();
    }
    group
}

fn committed(job: &mut Job, number: u32, members: &[usize]) -> Group {
    let group = create(job, number, members);
    done(job.commit(group, LONG));
    group
}

#[track_caller]
fn done(outcome: braid::Result<Progress>) {
    assert_eq!(outcome.unwrap(), Progress::Done);
}

#[track_caller]
fn says<T: std::fmt::Debug>(outcome: braid::Result<T>, words: &str) {
    let error = outcome.unwrap_err().to_string();
    assert!(error.contains(words), "{error:?} lacks {words:?}");
}
