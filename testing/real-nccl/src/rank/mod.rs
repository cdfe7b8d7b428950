//! The processes of a job.
//!
//! On the stand-in GPU each holds one rank. Two processes on a real GPU would take turns on it, a
//! few milliseconds each, so there one process holds them all, as threads.

mod library;
mod recorder;
mod worker;

use std::thread;

use anyhow::{Context, Result};
use braid_nccl_internals::Nccl;
use braid_process::Channel;

use crate::protocol::{Answer, Order, RankSetup, Setup};
use library::Library;
use worker::Worker;

/// Takes orders from the socket that is its standard input, until the job closes it.
pub fn serve() -> Result<()> {
    let parent = Channel::to_parent()?;
    let setup: Setup = parent.receive()?.context("no job")?;
    let mut workers = start(&setup)?;
    while let Some(orders) = parent.receive::<Vec<Order>>()? {
        let answers: Vec<Answer> = thread::scope(|scope| {
            let threads: Vec<_> = (workers.iter_mut().zip(orders))
                .map(|(worker, order)| scope.spawn(|| worker.obey(order).map_err(Into::into)))
                .collect();
            let answers = threads.into_iter().map(|thread| thread.join());
            answers
                .map(|answer| answer.expect("a rank panicked"))
                .collect()
        });
        parent.send(&answers)?;
    }
    Ok(())
}

fn start(setup: &Setup) -> Result<Vec<Worker>> {
    if let Some(plugin) = &setup.recorded {
        recorder::install(plugin)?;
    }
    let cuda = Library::open(&setup.cudart)?;
    let start = |rank: &RankSetup| {
        // SAFETY: no thread of ours runs yet. Those of an earlier rank's NCCL are idle.
        unsafe {
            std::env::set_var("NCCL_HOSTID", &rank.machine);
            // On standard output, NCCL's lines would wait in a buffer.
            std::env::set_var("NCCL_DEBUG_FILE", &rank.log);
        }
        let worker = Worker::new(cuda, &rank.nccl)?;
        if setup.hides_release {
            // SAFETY: it is NCCL, and no other thread loads a library.
            unsafe { Nccl::load(&rank.nccl)?.hide_release() }?;
        }
        if setup.ranks.len() > 1 {
            worker.learn_machine()?;
        }
        Ok(worker)
    };
    setup.ranks.iter().map(start).collect()
}
