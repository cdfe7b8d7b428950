//! How often `braid why` is right, and whether it keeps quiet about a healthy job.

use std::collections::BTreeMap;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use braid_real_nccl::Plan;
use braid_real_nccl::mishaps::{Case, Pattern, Scene, stay_healthy};

pub fn score(plan: &Plan, seeds: impl Iterator<Item = u64>) -> Result<()> {
    let mut scores = BTreeMap::<_, [usize; 3]>::new();
    for seed in seeds {
        let case = Case::draw(seed);
        let outcome = case
            .play(plan)
            .with_context(|| format!("seed {seed}: {case}"))?;
        let word = if outcome.is_right { "right" } else { "MISSED" };
        let said = outcome.finding.map_or("nothing".into(), |it| it.summary);
        println!(
            "{seed}: {word} after {:.1?}: {case}\n    {said}",
            outcome.took
        );
        outcome
            .blunder
            .iter()
            .for_each(|it| println!("    SURE AND WRONG: {it}"));
        for row in [case.cause(), "all"] {
            let [all, right, blunders] = scores.entry(row).or_default();
            *all += 1;
            *right += usize::from(outcome.is_right);
            *blunders += usize::from(outcome.blunder.is_some());
        }
    }
    for (cause, [all, right, blunders]) in scores {
        println!("{cause}: {right} of {all} right, {blunders} sure and wrong");
    }
    Ok(())
}

/// The jobs run at once, so that each loads the other's cores.
pub fn watch_healthy(plan: &Plan, time: Duration) -> Result<()> {
    let watch = |(ground, rdma_devices, pattern)| {
        let hosts = vec![0, 0, 1, 2, 2];
        let scene = Scene {
            hosts,
            rdma_devices,
            pattern,
            bytes: 512 << 10,
        };
        let (questions, alarms) = stay_healthy(plan, &scene, time)?;
        println!("{ground}: {questions} questions, {} alarms", alarms.len());
        alarms.iter().for_each(|it| println!("    {it}"));
        ensure!(alarms.is_empty(), "a healthy job drew alarms on {ground}");
        Ok(())
    };
    thread::scope(|scope| {
        let grounds = [("verbs", 2, Pattern::Tree), ("TCP", 0, Pattern::Ring)];
        let jobs = grounds.map(|it| scope.spawn(move || watch(it)));
        jobs.into_iter()
            .try_for_each(|it| it.join().expect("it does not panic"))
    })
}
