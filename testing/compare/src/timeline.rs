//! Figures from the times at which a rank's messages finished.

use std::time::Duration;

/// A rate is taken over the time that this many messages should need.
const WINDOW_MESSAGES: f64 = 40.0;

/// A rate has been reached only if it then holds, on average, for this many windows.
const HOLD_WINDOWS: u32 = 10;

pub struct Timeline {
    pub finishes: Vec<Duration>,
    pub message_size: usize,
}

impl Timeline {
    /// In MB/s.
    pub fn rate(&self, from: Duration, to: Duration) -> f64 {
        let by = |time| self.finishes.partition_point(|&finish| finish <= time);
        ((by(to) - by(from)) * self.message_size) as f64 / (to - from).as_secs_f64() / 1e6
    }

    /// The longest time without a finish, among those that end after `from`.
    pub fn longest_gap(&self, from: Duration) -> Duration {
        let gaps = self.finishes.windows(2).filter(|pair| pair[1] > from);
        let longest = gaps.map(|pair| pair[1] - pair[0]).max();
        longest.unwrap_or_default()
    }

    /// The time from `from` to the end of the first window with `rate`, if that is within `limit`.
    pub fn time_to_reach(&self, rate: f64, from: Duration, limit: Duration) -> Option<Duration> {
        let window = WINDOW_MESSAGES * self.message_size as f64 / (rate * 1e6);
        let window = Duration::from_secs_f64(window);
        let mut ends = self.finishes.iter().copied();
        let reached = ends.find(|&end| {
            (from + window..from + limit).contains(&end)
                && self.rate(end - window, end) >= rate
                && self.rate(end, end + HOLD_WINDOWS * window) >= rate
        });
        reached.map(|end| end - from)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    /// Megabytes: 1,000 a second, but for half that in the second second and one gap in the third.
    fn timeline() -> Timeline {
        let slow = (1000..2000).step_by(2);
        let times = (0..1000).chain(slow).chain(2000..2900).chain(2970..4000);
        Timeline {
            finishes: times.map(|time| time * MS).collect(),
            message_size: 1_000_000,
        }
    }

    #[test]
    fn a_gap_counts_in_full_if_it_ends_after_the_fault() {
        assert_eq!(timeline().longest_gap(2950 * MS), 71 * MS);
        assert_eq!(timeline().longest_gap(3000 * MS), MS);
    }

    #[test]
    fn a_rate_is_reached_when_a_whole_window_has_it_and_it_holds() {
        let reach = |from, limit| timeline().time_to_reach(900.0, from * MS, limit * MS);
        assert_eq!(timeline().rate(1000 * MS, 2000 * MS), 500.0);
        assert_eq!(reach(900, 1000), None);
        assert!((1030 * MS..1045 * MS).contains(&reach(1000, 2000).unwrap()));
    }
}
