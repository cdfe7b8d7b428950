//! What `braid top` shows: the jobs, what ails them, their lanes from worst to best, and the latest events.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use braid::live::{Connection, Direction, Lane, LaneState, Origin, Process, ProcessState, Reading};
use comfy_table::{CellAlignment, Table, presets};

use super::causes::{self, Senders};
use crate::units::format_number;

const NOTHING_FOUND: &str = "No job found. --since looks further back. Those of other users show if they \
                             set NCCL_BRAID_TELEMETRY_DIR and --dir names it.";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tone {
    Plain,
    Heading,
    Warning,
    Alarm,
}

pub struct Line {
    pub tone: Tone,
    pub text: String,
}

pub fn line(tone: Tone, text: impl Into<String>) -> Line {
    Line {
        tone,
        text: text.into(),
    }
}

/// `height` is the screen's, if there is one.
pub fn lines(reading: &Reading, most_lanes: Option<usize>, height: Option<usize>) -> Vec<Line> {
    let processes = &reading.processes;
    let senders = Senders::of(processes);
    let (mut head, mut foot) = (jobs(processes, &senders), events(processes));
    let mut causes = causes::troubles(processes, &senders);
    causes.extend(causes::waits(processes));
    if processes.is_empty() {
        head = vec![line(Tone::Plain, NOTHING_FOUND)];
    }
    if let Some(height) = height {
        head.truncate(2.max(height / 4));
        causes.truncate(height / 5);
        foot.drain(..foot.len().saturating_sub(height / 5));
        let problems = reading.problems.iter().take(2);
        foot.extend(problems.map(|problem| line(Tone::Warning, problem)));
    }
    if !causes.is_empty() {
        head.push(line(Tone::Plain, ""));
        head.extend(causes);
    }
    // Two blank lines, the heading and the count of the rest.
    let room = height.map(|height| height.saturating_sub(head.len() + foot.len() + 4));
    let most = most_lanes.into_iter().chain(room).min();
    for part in [lanes(processes, most.unwrap_or(usize::MAX)), foot] {
        if !part.is_empty() {
            head.push(line(Tone::Plain, ""));
            head.extend(part);
        }
    }
    head
}

/// Columns from `numbers.start` to `numbers.end` are aligned right.
fn table(
    heading: &[&str],
    numbers: std::ops::Range<usize>,
    rows: Vec<(Tone, Vec<String>)>,
) -> Vec<Line> {
    let (tones, rows): (Vec<_>, Vec<_>) = rows.into_iter().unzip();
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(heading)
        .add_rows(rows);
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        if numbers.contains(&index) {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    let tones = [Tone::Heading].into_iter().chain(tones);
    tones
        .zip(table.lines())
        .map(|(tone, text)| line(tone, text.trim_end()))
        .collect()
}

fn jobs(processes: &[Process], senders: &Senders) -> Vec<Line> {
    let mut jobs = BTreeMap::<_, Vec<_>>::new();
    for process in processes {
        let key = (
            process.state.has_ended(),
            &process.snapshot.origin.job,
            name(process.state),
        );
        jobs.entry(key).or_default().push(process);
    }
    let row = |((has_ended, job, state), ranks): ((bool, &String, &str), Vec<&Process>)| {
        let links = || ranks.iter().flat_map(|rank| &rank.snapshot.links);
        let lanes = || links().flat_map(|link| &link.lanes);
        let rate = |direction| {
            let links = links().filter(|link| link.ends.direction == direction);
            let rates = links
                .flat_map(|link| &link.lanes)
                .map(|lane| lane.recent.bytes_per_second);
            megabytes((ranks[0].state == ProcessState::Running).then(|| sum(rates)))
        };
        let each_once = || {
            let all = ranks
                .iter()
                .flat_map(|rank| rank.snapshot.links.iter().map(move |link| (rank, link)));
            all.filter_map(|(rank, link)| senders.counts(rank, &link.ends).then_some(link))
        };
        let slow = sum(lanes().map(|lane| lane.slow));
        let down = sum(each_once()
            .flat_map(|link| &link.lanes)
            .map(|lane| lane.down));
        let failed = sum(each_once().map(|link| link.failed_connections));
        let tone = match ranks[0].state {
            ProcessState::Crashed => Tone::Alarm,
            _ if failed > 0 || down > 0 => Tone::Alarm,
            ProcessState::Stalled => Tone::Warning,
            _ if slow > 0 && !has_ended => Tone::Warning,
            _ => Tone::Plain,
        };
        let counts = [
            ranks.len() as u64,
            sum(each_once().map(|link| link.open_connections)),
            failed,
            down,
            slow,
            sum(lanes().map(|lane| lane.counters.failovers)),
        ];
        let cells = [job.clone(), state.into()]
            .into_iter()
            .chain(counts.map(|count| count.to_string()));
        (
            tone,
            cells
                .chain([Direction::Send, Direction::Receive].map(rate))
                .collect(),
        )
    };
    let heading = [
        "JOB",
        "STATE",
        "RANKS",
        "CONNS",
        "FAILED",
        "DOWN",
        "SLOW",
        "FAILOVERS",
        "MB/s OUT",
        "MB/s IN",
    ];
    table(&heading, 2..10, jobs.into_iter().map(row).collect())
}

fn lanes(processes: &[Process], most: usize) -> Vec<Line> {
    let mut all = Vec::new();
    let mut unlisted = 0;
    for process in processes {
        unlisted = process
            .snapshot
            .omitted_connections
            .saturating_add(unlisted);
        for connection in &process.snapshot.connections {
            let lanes = connection.lanes.iter().enumerate();
            // Of a process that has gone, only what may explain it.
            let matters = |lane: &Lane| {
                !process.state.has_ended()
                    || lane.state > LaneState::Up
                    || lane.counters.failovers > 0
            };
            // Most of a standby's places, and those before them, are never used.
            let is_unused =
                |lane: &Lane| lane.state == LaneState::Spare && lane.counters.bytes == 0;
            let lanes = lanes.filter(|(_, lane)| matters(lane) && !is_unused(lane));
            all.extend(lanes.map(|(index, lane)| (process, connection, index, lane)));
        }
    }
    if all.is_empty() {
        return Vec::new();
    }
    all.sort_by_cached_key(|&(process, .., lane)| {
        (process.state.has_ended(), Reverse(lane.badness()))
    });
    let heading = [
        "STATE",
        "JOB",
        "RANK",
        "LINK",
        "LANE",
        "MB/s",
        "SHARE",
        "SPEED",
        "RTT p50",
        "RTT p99",
        "FAILOVERS",
        "RESENT",
        "BYTES",
        "FLOW",
    ];
    let mut lines = table(
        &heading,
        4..13,
        all.iter().take(most).map(lane_row).collect(),
    );
    let mut rest = Vec::new();
    rest.extend((all.len() > most).then(|| format!("{} more lanes", all.len() - most)));
    rest.extend((unlisted > 0).then(|| format!("{unlisted} connections that fare better")));
    if !rest.is_empty() {
        lines.push(line(Tone::Plain, format!("and {}", rest.join(", and "))));
    }
    lines
}

fn lane_row(
    &(process, connection, index, lane): &(&Process, &Connection, usize, &Lane),
) -> (Tone, Vec<String>) {
    let (tone, state) = match lane.state {
        LaneState::Spare => (Tone::Plain, "spare"),
        LaneState::Up if lane.standby => (Tone::Warning, "standby"),
        LaneState::Up => (Tone::Plain, "up"),
        LaneState::Slow => (Tone::Warning, "slow"),
        LaneState::Down => (Tone::Alarm, "down"),
        _ => (Tone::Alarm, "failed"),
    };
    let state = match process.state {
        ProcessState::Running => state.into(),
        other => format!("{state} ({})", name(other)),
    };
    let (origin, recent) = (&process.snapshot.origin, lane.recent);
    let mut ends = connection.ends.clone();
    ends.device.clone_from(&lane.port);
    let is_sender = ends.direction == Direction::Send;
    let if_sender = |text: String| if is_sender { text } else { "-".into() };
    let cells = vec![
        state,
        origin.job.clone(),
        origin
            .rank
            .map_or_else(|| format!("pid {}", origin.pid), |rank| rank.to_string()),
        ends.with_rank(connection.peer_rank),
        format!("#{}.{index}", connection.number),
        megabytes(Some(recent.bytes_per_second)),
        format!("{:.0}%", 100.0 * recent.share.clamp(0.0, 1.0)),
        megabytes(recent.speed),
        time(recent.rtt_p50_ns),
        time(recent.rtt_p99_ns),
        if_sender(lane.counters.failovers.to_string()),
        if_sender(bytes(lane.counters.resent_bytes)),
        bytes(lane.counters.bytes),
        lane.flow.clone(),
    ];
    (tone, cells)
}

/// Oldest first.
fn events(processes: &[Process]) -> Vec<Line> {
    let mut all = Vec::new();
    for process in processes {
        let origin = &process.snapshot.origin;
        let who = who(origin);
        for event in &process.snapshot.events {
            let tone = match &*event.kind {
                "opened" | "closed" => continue,
                "fenced" | "down" | "failed" => Tone::Alarm,
                "slow" | "standby" => Tone::Warning,
                _ => Tone::Plain,
            };
            all.push(line(
                tone,
                format!("{} {} {who}: {}", event.time, origin.job, event.text),
            ));
        }
    }
    all.sort_by(|a, b| a.text.cmp(&b.text));
    all
}

pub fn who(origin: &Origin) -> String {
    (origin.rank).map_or(format!("pid {}", origin.pid), |rank| format!("rank {rank}"))
}

pub fn name(state: ProcessState) -> &'static str {
    match state {
        ProcessState::Running => "running",
        ProcessState::Stalled => "stalled",
        ProcessState::Closed => "closed",
        _ => "crashed",
    }
}

/// The numbers come from files that anyone may have written.
pub fn sum(numbers: impl Iterator<Item = u64>) -> u64 {
    numbers.fold(0, u64::saturating_add)
}

fn megabytes(per_second: Option<u64>) -> String {
    match per_second {
        None => "-".into(),
        Some(0) => "0".into(),
        Some(rate) => format_number(rate as f64 / 1e6),
    }
}

fn time(nanos: Option<u64>) -> String {
    nanos.map_or("-".into(), |nanos| scaled(nanos, &["ns", "µs", "ms", "s"]))
}

fn bytes(count: u64) -> String {
    scaled(count, &["B", "kB", "MB", "GB", "TB", "PB"])
}

/// Each unit is a thousand of the one before.
fn scaled(count: u64, units: &[&str]) -> String {
    match (count.max(1).ilog10() as usize / 3).min(units.len() - 1) {
        0 => format!("{count} {}", units[0]),
        step => format!(
            "{} {}",
            format_number(count as f64 / 1e3f64.powi(step as i32)),
            units[step]
        ),
    }
}
