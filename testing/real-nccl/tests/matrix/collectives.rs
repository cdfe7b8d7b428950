//! Every operation, under each protocol and algorithm.

use anyhow::{Result, ensure};
use braid_real_nccl::{Ground, Operation, Plan, Work};

use crate::{KIB, MIB, is_at_least, play, tcp, verbs};

matrix! {
    quick verbs_by_default = every_operation(verbs(), None);
    quick verbs_ll = every_operation(verbs(), Some("LL"));
    quick verbs_ll128 = every_operation(verbs(), Some("LL128"));
    full verbs_simple = every_operation(verbs(), Some("Simple"));
    quick tcp_by_default = every_operation(tcp(), None);
    full tcp_ll = every_operation(tcp(), Some("LL"));
    full tcp_ll128 = every_operation(tcp(), Some("LL128"));
    full tcp_simple = every_operation(tcp(), Some("Simple"));
    quick verbs_tree = tree(verbs());
    full tcp_tree = tree(tcp());
    full tcp_ll128_at_length;
    full verbs_pat = pat(verbs());
    full tcp_pat = pat(tcp());
    full uneven_paths_under_each_policy;
    full between_namespaces;
    full sixteen_channels;
}

/// One element; an odd number that ends inside a cache line; more than NCCL's buffers hold.
const SIZES: [usize; 3] = [4, 64 * KIB + 4, 3 * MIB];

fn every_operation(release: &str, ground: Ground, protocol: Option<&str>) -> Result<()> {
    let mut plan = Plan::new(release, ground).ranks(3);
    if let Some(protocol) = protocol {
        plan = plan.protocol(protocol).set("NCCL_ALGO", "Ring");
    }
    play(&plan, |job| {
        for operation in Operation::ALL {
            for bytes in SIZES {
                job.run(operation.of(bytes))?;
            }
            let burst = Work {
                times: 20,
                ..operation.of(KIB)
            };
            job.run(burst)?;
        }
        Ok(())
    })
    .map(drop)
}

/// Only allreduce has a tree.
fn tree(release: &str, ground: Ground) -> Result<()> {
    for protocol in ["LL", "LL128", "Simple"] {
        let plan = Plan::new(release, ground.clone()).ranks(4);
        let plan = plan.set("NCCL_ALGO", "Tree").protocol(protocol);
        play(&plan, |job| {
            let mut all = SIZES
                .map(|bytes| Operation::Allreduce.of(bytes))
                .into_iter();
            all.try_for_each(|work| job.run(work).map(drop))
        })?;
    }
    Ok(())
}

/// The GPU polls the buffer while braid and the kernel write it, and a race there shows only rarely.
fn tcp_ll128_at_length(release: &str) -> Result<()> {
    let plan = Plan::new(release, tcp()).ranks(4).protocol("LL128");
    play(&plan.set("NCCL_ALGO", "Tree"), |job| {
        (0..100).try_for_each(|_| job.run(Operation::Allreduce.of(3 * MIB)).map(drop))
    })
    .map(drop)
}

/// NCCL's choice for small gathers and scatters between many machines.
fn pat(release: &str, ground: Ground) -> Result<()> {
    if !is_at_least(release, 23) {
        braid_skip::inapplicable("PAT came with NCCL 2.23");
        return Ok(());
    }
    let plan = Plan::new(release, ground).ranks(4);
    play(&plan.set("NCCL_ALGO", "PAT"), |job| {
        for operation in [Operation::Allgather, Operation::ReduceScatter] {
            for bytes in SIZES {
                job.run(operation.of(bytes))?;
            }
        }
        Ok(())
    })
    .map(drop)
}

/// Here pieces of one message land in any order, under a GPU that polls the payload itself.
fn uneven_paths_under_each_policy(release: &str) -> Result<()> {
    for (policy, protocol) in [("adaptive", "LL128"), ("cast", "LL"), ("even", "Simple")] {
        let plan = Plan::new(release, Ground::verbs("90,40,16,74")?)
            .set("NCCL_BRAID_POLICY", policy)
            .set("NCCL_IB_SPLIT_DATA_ON_QPS", 1)
            .protocol(protocol);
        play(&plan, |job| {
            for operation in Operation::ALL {
                job.run(operation.of(2 * MIB))?;
            }
            let paths = job.fabric().counters().paths;
            let used = paths.iter().filter(|path| path.bytes > MIB as u64);
            ensure!(used.count() > 1, "{policy} kept to one path: {paths:?}");
            Ok(())
        })?;
    }
    Ok(())
}

fn between_namespaces(release: &str) -> Result<()> {
    let plan = Plan::new(release, Ground::Routed(vec![90.0, 40.0, 16.0, 74.0]));
    play(&plan.ranks(4), |job| {
        let mut all = Operation::ALL.into_iter();
        all.try_for_each(|operation| job.run(operation.of(MIB)).map(drop))
    })
    .map(drop)
}

fn sixteen_channels(release: &str) -> Result<()> {
    for ground in [verbs(), tcp()] {
        let plan = Plan::new(release, ground).channels(16);
        let log = play(&plan, |job| {
            job.run(Operation::Allreduce.of(16 * MIB)).map(drop)
        })?;
        ensure!(log.is_none_or(|log| log.carriers().count() >= 32));
    }
    Ok(())
}
