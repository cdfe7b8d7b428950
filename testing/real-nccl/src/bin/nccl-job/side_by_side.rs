//! `nccl-job time`.

use std::time::Duration;

use anyhow::Result;
use braid_real_nccl::{Job, Net, Plan, Work};

const NETS: [Net; 2] = [Net::Own, Net::Braid];
/// A batch of launches lasts about this long, so that starting and waiting count for little.
const BATCH_TIME: Duration = Duration::from_millis(40);
const MOST_IN_BATCH: usize = 2000;
const BATCHES: usize = 5;

pub fn show(plan: &Plan, all: &[Work], runs: usize) -> Result<()> {
    let mut times = vec![NETS.map(|_| Vec::new()); all.len()];
    for run in 0..runs {
        for side in [run % 2, 1 - run % 2] {
            let mut job = plan.clone().over(NETS[side]).start()?;
            for (&work, times) in all.iter().zip(&mut times) {
                times[side].push(microseconds(&mut job, work)?);
            }
            job.end()?;
        }
    }
    let own = format!("{} µs", plan.clone().over(Net::Own).carrier());
    let (worst, ours) = ("worst", "braid µs");
    println!(
        "{:26}{own:>11}{worst:>11}{ours:>11}{worst:>11}  speed-up",
        ""
    );
    for (work, times) in all.iter().zip(times) {
        let [(own, own_worst), (ours, our_worst)] = times.map(median_and_worst);
        let speed_up = own / ours;
        println!("{work:26}{own:11.1}{own_worst:11.1}{ours:11.1}{our_worst:11.1}{speed_up:10.2}");
    }
    println!("The median and the worst of {runs} runs. Every element of every result was right.");
    Ok(())
}

/// Of one operation, in the median batch.
fn microseconds(job: &mut Job, work: Work) -> Result<f64> {
    let mut batch = |times: usize| {
        let time = job.run(Work { times, ..work })?;
        anyhow::Ok(time.as_secs_f64() * 1e6 / times as f64)
    };
    batch(1)?;
    let fitting = |each: f64| (BATCH_TIME.as_micros() as f64 / each) as usize;
    // Waiting is most of a short batch's time, so it takes two tries to find the size.
    let mut times = 3;
    for _ in 0..2 {
        times = fitting(batch(times)?).clamp(2, MOST_IN_BATCH);
    }
    let batches = (0..BATCHES).map(|_| batch(times)).collect::<Result<_>>()?;
    Ok(median_and_worst(batches).0)
}

fn median_and_worst(mut times: Vec<f64>) -> (f64, f64) {
    times.sort_by(f64::total_cmp);
    (times[times.len() / 2], times[times.len() - 1])
}
