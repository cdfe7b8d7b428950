//! The Prometheus series of a reading. Their names and labels are a promise to dashboards.

use std::fmt;

use braid::live::{Direction, LinkLane, LinkTotals, Process, ProcessState, Reading};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use crate::top::view::name;

pub(super) type Labels = Vec<(&'static str, String)>;

#[derive(Debug)]
enum Value {
    Counter(u64),
    Gauge(f64),
}

#[derive(Debug)]
struct Family {
    /// Without `braid_`, or a counter's `_total`.
    name: &'static str,
    help: &'static str,
    series: Vec<(Labels, Value)>,
}

#[derive(Debug, Default)]
pub(super) struct Families(Vec<Family>);

pub fn text(mut reading: Reading, most_processes: usize) -> Result<String, fmt::Error> {
    let mut all = Families::default();
    let omitted = reading.processes.len().saturating_sub(most_processes);
    super::rollups::add(&reading.processes, &mut all);
    reading.processes.truncate(most_processes);
    let version = vec![("version", env!("CARGO_PKG_VERSION").into())];
    all.gauge(
        "build_info",
        "The release of the command that wrote this.",
        &version,
        1.0,
    );
    let (none, problems) = (Labels::new(), reading.problems.len());
    all.gauge(
        "omitted_processes",
        "Processes beyond --max-processes.",
        &none,
        omitted as f64,
    );
    all.gauge(
        "unreadable_files",
        "Telemetry files that were passed over.",
        &none,
        problems as f64,
    );
    reading
        .processes
        .iter()
        .for_each(|process| all.process(process));

    let (mut registry, mut text) = (Registry::with_prefix("braid"), String::new());
    registry.register_collector(Box::new(all));
    prometheus_text::encode(&mut text, &registry)?;
    Ok(text)
}

pub(super) fn with<const N: usize>(labels: &Labels, more: [(&'static str, &str); N]) -> Labels {
    let more = more.map(|(name, value)| (name, value.into()));
    labels.iter().cloned().chain(more).collect()
}

impl Families {
    fn process(&mut self, process: &Process) {
        let origin = &process.snapshot.origin;
        let rank = origin.rank.map_or(String::new(), |rank| rank.to_string());
        let labels = with(
            &Labels::new(),
            [
                ("job", &origin.job),
                ("rank", &rank),
                ("process", &process.id),
            ],
        );
        let info = [
            ("host", &*origin.host),
            ("program", &origin.program),
            ("version", &origin.version),
            ("state", name(process.state)),
        ];
        let help = "A process, its release of braid, and whether it is running, stalled, closed or crashed.";
        self.gauge("process_info", help, &with(&labels, info), 1.0);
        let written = process.snapshot.written_ms as f64 / 1e3;
        let help = "When the process last wrote its counters.";
        self.gauge("process_written_timestamp_seconds", help, &labels, written);
        if let (Some(wait), ProcessState::Running) = (process.snapshot.waits.first(), process.state)
        {
            let rank = wait
                .peer_rank
                .map_or(String::new(), |rank| rank.to_string());
            let labels = with(&labels, [("peer", &wait.peer), ("peer_rank", &rank)]);
            let help = "The process's longest wait for a peer, if that is a second or more.";
            self.gauge(
                "wait_seconds",
                help,
                &labels,
                wait.milliseconds as f64 / 1e3,
            );
        }
        for link in &process.snapshot.links {
            self.link(&labels, link, process.state == ProcessState::Running);
        }
    }

    /// Only the counters of a process that is not running still hold.
    fn link(&mut self, labels: &Labels, link: &LinkTotals, is_running: bool) {
        let ends = &link.ends;
        let is_sender = ends.direction == Direction::Send;
        let labels = with(
            labels,
            [
                ("direction", if is_sender { "send" } else { "receive" }),
                ("device", &ends.device),
                ("peer", &ends.peer),
                ("peer_device", &ends.peer_device),
            ],
        );
        let help = "Connections that ended in an error.";
        self.counter(
            "connection_failures",
            help,
            &labels,
            link.failed_connections,
        );
        if is_running {
            self.gauge(
                "connections",
                "Open connections.",
                &labels,
                link.open_connections as f64,
            );
            let help = "Open connections that a standby NIC carries, at either end.";
            self.gauge(
                "connections_on_standby",
                help,
                &labels,
                link.on_standby as f64,
            );
        }
        for (index, lane) in link.lanes.iter().enumerate() {
            let labels = with(&labels, [("lane", &index.to_string())]);
            let counters = lane.counters;
            self.counter(
                "lane_bytes",
                "Payload bytes delivered.",
                &labels,
                counters.bytes,
            );
            if is_sender {
                let help = "Times that the lane was fenced for a fault.";
                self.counter("lane_failovers", help, &labels, counters.failovers);
                let help = "Payload bytes sent again on other lanes after those faults.";
                self.counter("lane_resent_bytes", help, &labels, counters.resent_bytes);
            }
            if is_running && link.open_connections > 0 {
                self.lane_gauges(&labels, lane, is_sender);
            }
        }
    }

    fn lane_gauges(&mut self, labels: &Labels, lane: &LinkLane, is_sender: bool) {
        let states = [("up", lane.up), ("down", lane.down), ("slow", lane.slow)];
        for (state, count) in states.into_iter().take(if is_sender { 3 } else { 2 }) {
            let help = "Open connections in which the lane is up, slow or down.";
            self.gauge(
                "lane_state",
                help,
                &with(labels, [("state", state)]),
                count as f64,
            );
        }
        let recent = lane.recent;
        let seconds = |nanos: Option<u64>| nanos.map(|nanos| nanos as f64 / 1e9);
        let gauges = [
            (
                "lane_rate_bytes_per_second",
                "Payload delivered in the last second.",
                Some(recent.bytes_per_second as f64),
            ),
            (
                "lane_share_ratio",
                "The lane's part of that, among the lanes to its peer.",
                Some(recent.share),
            ),
            (
                "lane_speed_bytes_per_second",
                "The rate while busy, in the worst connection.",
                recent.speed.map(|speed| speed as f64),
            ),
            (
                "lane_rtt_p50_seconds",
                "The median time from queueing a piece to its acknowledgement, in the worst connection.",
                seconds(recent.rtt_p50_ns),
            ),
            (
                "lane_rtt_p99_seconds",
                "The 99th percentile of that time, in the worst connection.",
                seconds(recent.rtt_p99_ns),
            ),
        ];
        for (name, help, value) in gauges {
            value.inspect(|&value| self.gauge(name, help, labels, value));
        }
    }

    fn counter(&mut self, name: &'static str, help: &'static str, labels: &Labels, value: u64) {
        self.add(name, help, (labels.clone(), Value::Counter(value)));
    }

    pub(super) fn gauge(
        &mut self,
        name: &'static str,
        help: &'static str,
        labels: &Labels,
        value: f64,
    ) {
        self.add(name, help, (labels.clone(), Value::Gauge(value)));
    }

    fn add(&mut self, name: &'static str, help: &'static str, series: (Labels, Value)) {
        match self.0.iter_mut().find(|family| family.name == name) {
            Some(family) => family.series.push(series),
            None => self.0.push(Family {
                name,
                help,
                series: vec![series],
            }),
        }
    }
}

impl Collector for Families {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for Family { name, help, series } in &self.0 {
            let kind = match series[0].1 {
                Value::Counter(_) => MetricType::Counter,
                Value::Gauge(_) => MetricType::Gauge,
            };
            let mut family = encoder.encode_descriptor(name, help, None, kind)?;
            for (labels, value) in series {
                let encoder = family.encode_family(labels)?;
                match *value {
                    Value::Counter(value) => ConstCounter::new(value).encode(encoder)?,
                    Value::Gauge(value) => ConstGauge::new(value).encode(encoder)?,
                }
            }
        }
        Ok(())
    }
}
