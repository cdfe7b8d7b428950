//! Sums a vector over all ranks, then finds the largest of the even ranks in a group of their own.
//!
//! ```sh
//! cargo build --release --example allreduce
//! mpirun -np 4 target/release/examples/allreduce    # or srun, torchrun --no-python, or alone
//! ```

use std::time::Duration;

use braid::Network;
use braid::endpoint::Endpoint;
use braid::group::{Group, Job, Reduction};
use braid::launch::{Launch, Meeting};

const PATIENCE: Duration = Duration::from_secs(60);

fn main() -> braid::Result<()> {
    let launch = Launch::from_environment()?.unwrap_or_else(Launch::alone);
    let mut meeting = Meeting::join(&launch, PATIENCE)?;
    let endpoint = Endpoint::open(Network::open()?, 0, 1)?;
    let mut job = Job::new(&mut meeting, &endpoint, 0, PATIENCE)?;
    let (rank, size, timeout) = (job.rank(), job.size(), Some(PATIENCE));

    let mut sums = [1.0, rank as f64];
    job.allreduce(Group::ALL, Reduction::Sum, &mut sums, timeout)?
        .or_fail()?;
    println!("rank {rank} of {size}: the sums are {sums:?}");

    if rank % 2 == 0 {
        let even = job.create(1)?;
        for member in (0..size).step_by(2) {
            job.add(even, member)?;
        }
        job.commit(even, timeout)?.or_fail()?;
        let mut largest = [rank as u32];
        job.allreduce(even, Reduction::Max, &mut largest, timeout)?
            .or_fail()?;
        println!(
            "rank {rank} of {size}: the last even rank is {}",
            largest[0]
        );
    }
    job.barrier(Group::ALL, timeout)?.or_fail()
}
