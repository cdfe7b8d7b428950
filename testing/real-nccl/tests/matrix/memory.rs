//! GPU memory that the NIC reaches directly. Its addresses fault if braid touches them.

use anyhow::{Result, ensure};
use braid_real_nccl::GpuDirect::{self, DmaBuf, PeerMemory};
use braid_real_nccl::{Job, Operation, Plan};
use braid_soft_fabric::PEER_MEMORY;

use crate::{MIB, is_at_least, play, verbs};

matrix! {
    quick dma_buf_with_flush = with_flush(DmaBuf);
    full peer_memory_with_flush = with_flush(PeerMemory);
    full dma_buf_registered_buffers = registered_buffers(DmaBuf);
    quick peer_memory_registered_buffers = registered_buffers(PeerMemory);
    quick dma_buf_shared_buffer = shared_buffer(DmaBuf);
    full peer_memory_shared_buffer = shared_buffer(PeerMemory);
}

const SIZES: [usize; 2] = [4, 2 * MIB + 4];

/// Returns the size of each registration of GPU memory.
fn run_all(job: &mut Job, how: GpuDirect) -> Result<Vec<u64>> {
    for operation in Operation::ALL {
        for bytes in SIZES {
            job.run(operation.of(bytes))?;
        }
    }
    let mut regions = job.fabric().memory_regions();
    regions.retain(|region| PEER_MEMORY.contains(&(region.address as usize)));
    let is_as_meant = regions
        .iter()
        .all(|region| region.is_dma_buf == (how == DmaBuf));
    ensure!(!regions.is_empty() && is_as_meant, "{regions:?}");
    Ok(regions.iter().map(|region| region.length).collect())
}

fn with_flush(release: &str, how: GpuDirect) -> Result<()> {
    for protocol in ["Simple", "LL128"] {
        let plan = Plan::new(release, verbs()).gpu_direct(how);
        play(&plan.protocol(protocol), |job| {
            run_all(job, how)?;
            ensure!(job.fabric().counters().reads[0] > 0, "nothing was flushed");
            Ok(())
        })?;
    }
    Ok(())
}

fn registered_buffers(release: &str, how: GpuDirect) -> Result<()> {
    const BYTES: usize = 7 * MIB;
    if !is_at_least(release, if how == DmaBuf { 24 } else { 20 }) {
        braid_skip::inapplicable("this NCCL does not register a user's buffer with a NIC so");
        return Ok(());
    }
    let plan = Plan::new(release, verbs()).gpu_direct(how);
    play(&plan.protocol("Simple"), |job| {
        job.register(BYTES)?;
        let sizes = run_all(job, how)?;
        ensure!(sizes.contains(&(BYTES as u64)), "only {sizes:?}");
        let before = job.fabric().counters().registrations;
        (0..3).try_for_each(|_| job.run(Operation::SendRecv.of(SIZES[1])).map(drop))?;
        let anew = job.fabric().counters().registrations - before;
        ensure!(anew == 0, "registered receives pinned {anew} times");
        Ok(())
    })
    .map(drop)
}

/// NCCL registers one buffer on every connection for sends and receives, each time by a new dma-buf.
fn shared_buffer(release: &str, how: GpuDirect) -> Result<()> {
    let plan = Plan::new(release, verbs())
        .gpu_direct(how)
        .ranks(3)
        .channels(2);
    play(&plan.protocol("Simple"), |job| {
        job.run(Operation::AllToAll.of(MIB))?;
        let mut regions = job.fabric().memory_regions();
        regions.retain(|region| PEER_MEMORY.contains(&(region.address as usize)));
        let places = regions.iter().map(|region| (region.pid, region.address));
        let distinct = std::collections::BTreeSet::from_iter(places).len();
        ensure!(distinct > 0 && distinct == regions.len(), "{regions:?}");
        Ok(())
    })
    .map(drop)
}
