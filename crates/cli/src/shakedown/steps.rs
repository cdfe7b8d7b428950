//! What each step runs, and what it must show.

use std::iter::zip;

use serde::Deserialize;
use serde_json::Value;

use super::Options;
use super::report::{Report, Verdict};
use crate::env::{hosts, library};
use crate::measure::STAGED;
use crate::results::{Results, Row, Series};
use crate::text::counted;
use crate::units::{format_number, format_size};

/// The least of net_ib's bandwidth that passes. It leaves room for the noise of a short run.
const ENOUGH: f64 = 0.8;
const CHECKED: &str = "--check --duplex --min-size 1 --max-size 16M --duration 50ms";

#[derive(Clone, Copy)]
pub enum Step {
    Machines,
    Data,
    GpuDirect,
    Bandwidth,
    Failover,
}

pub enum Plan {
    Run(Vec<String>),
    Skip(&'static str),
}

impl Step {
    pub const ALL: [Self; 5] = [
        Self::Machines,
        Self::Data,
        Self::GpuDirect,
        Self::Bandwidth,
        Self::Failover,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Machines => "machines",
            Self::Data => "data",
            Self::GpuDirect => "gpudirect",
            Self::Bandwidth => "bandwidth",
            Self::Failover => "failover",
        }
    }

    pub fn plan(self, options: &Options, earlier: &Report) -> Plan {
        let words = |text: &str| Vec::from_iter(text.split(' ').map(String::from));
        let bench =
            |flags: &str| words(&format!("bench --json --device {} {flags}", options.device));
        let machine = &earlier.output(Self::Machines)["ranks"][0];
        let is_tcp = earlier.output(Self::Data)["series"][0]["transport"] == "TCP";
        Plan::Run(match self {
            Self::Machines => words("doctor --json --fail-on fault"),
            Self::Data => bench(CHECKED),
            Self::GpuDirect | Self::Bandwidth if is_tcp => {
                return Plan::Skip("it needs RDMA, and braid uses TCP here");
            }
            Self::GpuDirect => {
                let memory = match (&options.memory, machine["gpu"].as_str()) {
                    (Some(named), _) => named,
                    (None, Some("AMD")) => "hip",
                    (None, Some(_)) => "cuda",
                    (None, None) => return Plan::Skip("no GPU was found; name one with --memory"),
                };
                bench(&format!(
                    "{CHECKED} --memory {memory} --gpu {}",
                    options.gpu
                ))
            }
            Self::Bandwidth => {
                let Some(nccl) = options.nccl.clone().or_else(hosts::nccl_to_measure) else {
                    return Plan::Skip(
                        "there is no net_ib to measure; run `pip install --no-deps --target DIR \
                         nvidia-nccl-cu12` and give --nccl DIR/nvidia/nccl/lib/libnccl.so.2",
                    );
                };
                let own = library::installed().unwrap_or("built-in".into());
                let plugins = [own, nccl].map(|path| format!("--plugin={}", path.display()));
                let flags = "--min-size 4K --max-size 16M";
                [bench(flags), plugins.into()].concat()
            }
            Self::Failover => bench("--drill --only flood --min-size 1M --max-size 1M"),
        })
    }

    /// `None` if the output is not what the step's command prints.
    pub fn judge(self, output: &Value) -> Option<Verdict> {
        let results = || Results::deserialize(output).ok();
        match self {
            Self::Machines => of_findings(output["findings"].as_array()?),
            Self::Data => of_data(results()?.series.first()?),
            Self::GpuDirect => of_gpu_direct(&results()?),
            Self::Bandwidth => of_bandwidth(results()?.series.first_chunk()?),
            Self::Failover => of_drill(results()?.series.first()?),
        }
    }
}

fn of_findings(findings: &[Value]) -> Option<Verdict> {
    let count = |kind: &str| findings.iter().filter(|it| it["severity"] == kind).count();
    let (faults, warnings) = (count("fault"), count("warning"));
    let mut summary = [counted(faults, "fault"), counted(warnings, "warning")].join(" and ");
    if faults + warnings > 0 {
        summary += &format!("; the worst: {}", findings[0]["summary"].as_str()?);
    }
    Some(Verdict::new(faults == 0, summary))
}

/// A wrong byte would have ended the benchmark.
fn of_data(series: &Series) -> Option<Verdict> {
    let summary = format!(
        "every byte right at {} up to {}, both ways, over {} between {}",
        counted(series.rows.len(), "size"),
        format_size(series.rows.last()?.size),
        series.transport.as_ref()?,
        series.devices.join(" and ")
    );
    Some(Verdict::new(true, summary))
}

fn of_gpu_direct(results: &Results) -> Option<Verdict> {
    let memory = results.setup.memory.as_ref()?;
    let staged = zip(0.., memory).find(|(_, how)| how.contains(STAGED));
    Some(match staged {
        Some((rank, how)) => Verdict::failed(format!("rank {rank} has {how}")),
        None => Verdict::new(true, format!("every byte right in {}", memory[0])),
    })
}

fn of_bandwidth([own, peer]: &[Series; 2]) -> Option<Verdict> {
    let best = |series: &Series| {
        let rates = series
            .rows
            .iter()
            .filter_map(|row| row.megabytes_per_second);
        rates.max_by(f64::total_cmp)
    };
    let latency = |rows: &[Row]| Some(format_number(rows.first()?.latency_median_us?));
    let (ours, theirs) = (best(own)?, best(peer)?);
    let summary = format!(
        "{} MB/s on {}, {:.2} of net_ib's {} on {}; {} takes {} us against {}",
        format_number(ours),
        own.devices.first()?,
        ours / theirs,
        format_number(theirs),
        peer.devices.first()?,
        format_size(own.rows.first()?.size),
        latency(&own.rows)?,
        latency(&peer.rows)?,
    );
    Some(Verdict::new(ours >= ENOUGH * theirs, summary))
}

fn of_drill(series: &Series) -> Option<Verdict> {
    let drill = series.drill.as_ref()?;
    let ending = match drill.restored_seconds {
        Some(at) => format!(
            "replaced after {} ms",
            format_number((at - drill.killed_seconds) * 1e3)
        ),
        None => "never replaced".into(),
    };
    let summary = format!(
        "every byte right; the lane that was stopped stalled traffic for {} ms, and was {ending}",
        format_number(drill.stall_ms)
    );
    Some(Verdict::new(drill.restored_seconds.is_some(), summary))
}

#[cfg(test)]
mod tests {
    use super::super::report::Outcome;
    use super::*;

    #[test]
    fn bandwidth_fails_well_below_net_ibs() {
        let series = |rate| Series {
            devices: vec!["mlx5_0".into()],
            rows: vec![Row {
                megabytes_per_second: Some(rate),
                latency_median_us: Some(3.0),
                ..Row::default()
            }],
            ..Series::default()
        };
        let outcome = |rate| of_bandwidth(&[rate, 100.0].map(series)).unwrap().outcome;
        assert_eq!(
            [79.0, 81.0].map(outcome),
            [Outcome::Failed, Outcome::Passed]
        );
    }
}
