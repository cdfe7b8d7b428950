//! `nccl-job record`.

use anyhow::Result;
use braid_real_nccl::Operation::{AllToAll, Allgather, Allreduce, SendRecv};
use braid_real_nccl::Plan;
use braid_real_nccl::shapes::Shape;

const SIZES: [usize; 4] = [1 << 10, 64 << 10, 1 << 20, 16 << 20];

pub fn print(mut plan: Plan) -> Result<()> {
    plan.records = true;
    for protocol in ["LL", "LL128", "Simple"] {
        let mut job = plan.clone().protocol(protocol).start()?;
        for operation in [Allreduce, Allgather, SendRecv, AllToAll] {
            for work in SIZES.map(|bytes| operation.of(bytes)) {
                // The first run of each also makes connections and loads kernels.
                job.run(work)?;
                job.take_calls()?;
                job.run(work)?;
                let shape = Shape {
                    work,
                    protocol: protocol.into(),
                    ranks: plan.ranks,
                    calls: job.take_calls()?,
                };
                println!("{}", serde_json::to_string(&shape)?);
            }
        }
        job.end()?;
    }
    Ok(())
}
