//! The phrases that the table and the page share.

use std::collections::BTreeSet;

use super::format::total;
use super::{Drill, Results, Series, Setup};
use crate::text::counted;
use crate::units::{format_number, format_size};

/// With more lanes than this, the range of their shares stands for them.
const MAX_LANES_LISTED: usize = 8;

pub fn figure(value: Option<f64>) -> String {
    value.map_or("-".into(), format_number)
}

pub fn shares(lane_bytes: &[u64]) -> String {
    let total = total(lane_bytes);
    let percent = |bytes: &u64| 100.0 * *bytes as f64 / total;
    match (lane_bytes.iter().min(), lane_bytes.iter().max()) {
        _ if total == 0.0 => "-".into(),
        (Some(least), Some(most)) if lane_bytes.len() > MAX_LANES_LISTED => {
            format!("{:.1} to {:.1}", percent(least), percent(most))
        }
        _ => {
            let shares = lane_bytes
                .iter()
                .map(|bytes| format!("{:2.0}", percent(bytes)));
            shares.collect::<Vec<_>>().join(" ")
        }
    }
}

impl Series {
    pub(super) fn carrier(&self) -> String {
        let mut words = self.plugin.clone();
        if let Some(transport) = &self.transport {
            words += &format!(" over {transport}");
        }
        words += &format!(", device {} ({})", self.device_index, self.devices[0]);
        let others = self.devices.iter().collect::<BTreeSet<_>>().len() - 1;
        if others > 0 {
            words += &format!(" and {others} more");
        }
        if let Some(lanes) = self.lanes {
            words += &format!(", {}", counted(lanes.max(0) as usize, "lane"));
        }
        words
    }

    pub(super) fn place(&self, setup: &Setup, rank: usize) -> String {
        format!(
            "rank {rank} ({}, {})",
            setup.hosts[rank], self.devices[rank]
        )
    }

    /// Where to look, at the largest size.
    pub(super) fn slowest_pair(&self, setup: &Setup) -> Option<String> {
        let row = self.rows.last()?;
        let pair = row.slowest.as_ref()?;
        let median = row.megabytes_per_second.filter(|&rate| rate > 0.0)?;
        Some(format!(
            "at {}: {} to {}, {:.0}% of the median.",
            format_size(row.size),
            self.place(setup, pair.from),
            self.place(setup, pair.to),
            100.0 * pair.megabytes_per_second? / median
        ))
    }
}

impl Results {
    /// What carried the messages, if all series agree.
    pub(super) fn carrier(&self) -> Option<String> {
        let first = self.series.first()?.carrier();
        let agree = self.series.iter().all(|series| series.carrier() == first);
        agree.then_some(first)
    }

    /// As it could be typed into a shell again.
    pub(super) fn command_line(&self) -> String {
        let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_./,:=".contains(letter);
        let quote = |word: &String| match !word.is_empty() && word.chars().all(is_plain) {
            true => word.clone(),
            false => format!("'{}'", word.replace('\'', r"'\''")),
        };
        self.command.iter().map(quote).collect::<Vec<_>>().join(" ")
    }

    pub(super) fn when(&self) -> String {
        self.started.replace('T', " ").replace('Z', " UTC")
    }

    pub(super) fn title(&self) -> String {
        let parts = self.carrier().into_iter().chain(self.setup.phrases());
        parts.collect::<Vec<_>>().join(", ")
    }
}

impl Setup {
    /// Leaves out what is usual.
    pub(super) fn phrases(&self) -> Vec<String> {
        let machines: BTreeSet<_> = self.hosts.iter().collect();
        let mut phrases = vec![match &self.launcher {
            None => counted(self.hosts.len(), "local rank"),
            Some(launcher) => format!(
                "{} on {} ({launcher})",
                counted(self.hosts.len(), "rank"),
                counted(machines.len(), "machine")
            ),
        }];
        let mut add = |unusual: bool, phrase| phrases.extend(unusual.then_some(phrase));
        add(self.operation != "send", self.operation.clone());
        if let Some(pairing) = &self.pairing {
            let pairs = format!("{} ({pairing})", counted(self.pairs, "pair"));
            add(self.hosts.len() > 2 || self.pairs > 1, pairs);
        }
        add(self.flood, format!("{} in flight", self.in_flight));
        add(self.duplex, "full duplex".into());
        let completion = format!("{} completion", self.completion);
        add(self.completion != "handle", completion);
        let register = format!("{} registration", self.register);
        add(self.register != "before", register);
        add(
            self.buffers != self.in_flight,
            counted(self.buffers, "buffer"),
        );
        add(!self.warm_up, "no warm-up".into());
        phrases
    }

    pub(super) fn is_collective(&self) -> bool {
        self.pairing.is_none()
    }

    /// How to read the figures.
    pub(super) fn notes(&self) -> Vec<&'static str> {
        let sends = self.operation == "send";
        let (paired, alone) = (!self.is_collective(), self.hosts.len() == 1);
        let notes = [
            (
                self.ping_pong && sends && !alone,
                "Latency is half a round trip.",
            ),
            (
                self.ping_pong && sends && alone,
                "Latency is one way, from the rank to itself.",
            ),
            (
                self.ping_pong && !sends && paired,
                "Latency is that of one whole operation.",
            ),
            (!paired, "Figures are those of the slowest rank."),
            (
                self.operation == "allreduce",
                "Bandwidth is the vector's size divided by the median latency.",
            ),
            (self.duplex, "Rates are the sum of both directions."),
            (
                self.pairs > 1,
                "Figures are the median pair's, except the highest p99 and the slowest pair's lanes.",
            ),
            (
                self.checked && self.operation != "barrier",
                "Every byte arrived intact. The figures include the time to check them.",
            ),
            (
                self.checked && self.operation == "barrier",
                "No rank left a barrier early.",
            ),
        ];
        let apt = notes.into_iter().filter(|(applies, _)| *applies);
        apt.map(|(_, note)| note).collect()
    }
}

impl Drill {
    pub(super) fn heading(&self) -> String {
        format!(
            "lane {} from rank {} to rank {} killed at {:.2} s, in a flood of {} messages",
            self.lane,
            self.timeline.from,
            self.timeline.to,
            self.killed_seconds,
            format_size(self.timeline.size)
        )
    }

    pub(super) fn outcome(&self) -> [String; 3] {
        let megabytes = |bytes: u64| match bytes {
            0 => "none".into(),
            1..1000 => format!("{bytes} B"),
            _ => format!("{} MB", format_number(bytes as f64 / 1e6)),
        };
        [
            format!(
                "The longest stall was {} ms after the kill, and {} ms before it.",
                format_number(self.stall_ms),
                format_number(self.stall_before_ms)
            ),
            match self.restored_seconds {
                Some(at) => format!(
                    "The lane was replaced within {} ms.",
                    format_number((at - self.killed_seconds).max(0.0) * 1e3)
                ),
                None => "The lane had not been replaced when the drill ended.".into(),
            },
            format!(
                "All {} were verified, of which {} had to be sent again.",
                megabytes(self.verified_bytes),
                megabytes(self.resent_bytes)
            ),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_are_listed_or_given_as_a_range() {
        assert_eq!(shares(&[240, 240, 240, 60]), "31 31 31  8");
        assert_eq!(shares(&[]), "-");
        assert_eq!(shares(&[1, 1, 1, 1, 1, 1, 1, 1, 12]), "5.0 to 60.0");
    }
}
