//! What a job that has ended was waiting for, by the records of its processes on this machine.

use std::cmp::Reverse;

use super::verdict::{Cause, Finding, Verdict, seconds};
use crate::clock::MILLISECOND;
use crate::telemetry::live::{Awaited, Process, ProcessState};
use crate::telemetry::who::{Who, shortened};

/// A launcher kills a job's ranks within so many milliseconds, so one that ended earlier ended by itself.
const OUTLIVED_BY: u64 = 5000;

fn who(process: &Process) -> Who {
    let origin = &process.snapshot.origin;
    Who {
        rank: origin.rank,
        host: shortened(&origin.host),
        pid: origin.pid,
    }
}

pub fn judge_record(processes: &[Process]) -> Verdict {
    let all = processes
        .iter()
        .flat_map(|it| it.snapshot.waits.iter().map(move |wait| (it, wait)));
    let is_waiting = |rank: Option<u32>| {
        all.clone()
            .any(|(it, _)| rank.is_some() && who(it).rank == rank)
    };
    let mut waits = Vec::from_iter(all.clone());
    waits.sort_by_key(|(_, it)| {
        (
            it.awaited < Awaited::Network,
            is_waiting(it.peer_rank),
            Reverse(it.milliseconds),
        )
    });
    let mut findings: Vec<Finding> = Vec::new();
    for (process, wait) in waits {
        let (own, time) = (
            who(process),
            seconds(wait.milliseconds.saturating_mul(MILLISECOND)),
        );
        let peer = wait.who();
        let (cause, summary) = match wait.awaited {
            Awaited::Gone => (
                Cause::DeadRank,
                format!("{peer} went without a goodbye to {own}. Read its log, and dmesg there."),
            ),
            Awaited::Acknowledgement => (
                Cause::FrozenRank,
                format!(
                    "At the end, {own} had waited {time} for {peer} to acknowledge its data. That rank was frozen, or the link was very slow."
                ),
            ),
            Awaited::Network => (
                Cause::DeadLink,
                format!(
                    "At the end, nothing had passed between {own} and {peer} for {time}. Check both ports, and the switches between."
                ),
            ),
            Awaited::Data | Awaited::Credit => (
                Cause::LateRank,
                format!(
                    "At the end, {own} had waited {time} for {peer}. Ask there, since that may have been waiting too."
                ),
            ),
        };
        if findings
            .iter()
            .all(|it| (it.rank, &it.host) != (peer.rank, &peer.host))
        {
            findings.push(Finding {
                peer: Some(own),
                // A record has only one machine's view, and a launcher kills ranks in any order.
                sure: false,
                ..Finding::new(cause, &peer, summary)
            });
        }
    }
    let crashed = processes
        .iter()
        .filter(|it| it.state == ProcessState::Crashed);
    let first = crashed
        .filter(|it| it.snapshot.waits.is_empty())
        .min_by_key(|it| it.snapshot.written_ms);
    if let Some(process) = first {
        let who = who(process);
        let summary = format!(
            "{who} was killed or crashed while it waited for nobody. Read its log, and dmesg."
        );
        let outlived = process.snapshot.written_ms.saturating_add(OUTLIVED_BY);
        let is_awaited = |it: &Finding| (it.rank, &it.host) == (who.rank, &who.host);
        if findings.first().is_none_or(is_awaited)
            || all.clone().all(|(it, _)| it.snapshot.written_ms > outlived)
        {
            findings.insert(
                0,
                Finding {
                    sure: false,
                    ..Finding::new(Cause::DeadRank, &who, summary)
                },
            );
        }
    }
    Verdict {
        findings,
        answered: processes.len() as u32,
        waiting: processes
            .iter()
            .filter(|it| !it.snapshot.waits.is_empty())
            .count() as u32,
        unreached: Vec::new(),
    }
}
