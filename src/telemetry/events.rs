//! What has happened to a process's lanes, with the time of day.

use std::fmt::Display;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::live::Event;
use crate::clock::{self, Nanos};
use crate::text::printable;

/// So many are in each snapshot.
const LATEST: usize = 16;

/// So many may wait for the log. In a storm the first are kept, since they name the cause.
const UNLOGGED: usize = 1024;

#[derive(Default)]
pub struct Events {
    pub latest: Vec<Event>,
    pub unlogged: Vec<Event>,
    fresh: Vec<(Nanos, &'static str, String)>,
    omitted: usize,
}

impl Events {
    pub fn add(&mut self, at: Nanos, kind: &'static str, text: impl Display) {
        if self.fresh.len() < UNLOGGED {
            self.fresh.push((at, kind, text.to_string()));
        } else {
            self.omitted += 1;
        }
    }

    /// Puts those that were added in order of time, and into both lists.
    pub fn settle(&mut self) {
        let (now, today) = (clock::now(), since_1970());
        if self.omitted > 0 && self.unlogged.len() < UNLOGGED {
            let count = std::mem::take(&mut self.omitted);
            let text = format!("{count} more events were not logged");
            self.fresh.push((now, "omitted", text));
        }
        self.fresh.sort_by_key(|&(at, ..)| at);
        for (at, kind, text) in self.fresh.drain(..) {
            let ago = Duration::from_nanos(now.saturating_sub(at));
            let event = Event {
                time: rfc3339(today.saturating_sub(ago)),
                kind: kind.into(),
                text: printable(&text),
            };
            self.latest.push(event.clone());
            match self.unlogged.len() <= UNLOGGED {
                true => self.unlogged.push(event),
                false => self.omitted += 1,
            }
        }
        self.latest
            .drain(..self.latest.len().saturating_sub(LATEST));
    }
}

pub fn since_1970() -> Duration {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default()
}

/// The C library's calendar takes a lock, which a fork at that moment would leave held.
fn rfc3339(time: Duration) -> String {
    let is_leap = |year: u64| year.is_multiple_of(if year.is_multiple_of(100) { 400 } else { 4 });
    let days_in = |year, month| match month {
        2 => 28 + u64::from(is_leap(year)),
        4 | 6 | 9 | 11 => 30,
        _ => 31,
    };
    let (seconds, millis) = (time.as_secs(), time.subsec_millis());
    let (mut year, mut month, mut day) = (1970, 1, seconds / 86_400 + 1);
    while day > days_in(year, month) {
        day -= days_in(year, month);
        (year, month) = (year + month / 12, month % 12 + 1);
    }
    let (hour, minute, second) = (seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
    format!("{year}-{month:02}-{day:02}T{hour:02}:{minute:02}:{second:02}.{millis:03}Z")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_follow_the_calendar() {
        for (millis, text) in [
            (0, "1970-01-01T00:00:00.000Z"),
            (951_868_799_999, "2000-02-29T23:59:59.999Z"),
            (1_798_761_599_001, "2026-12-31T23:59:59.001Z"),
            (4_107_542_400_000, "2100-03-01T00:00:00.000Z"),
        ] {
            assert_eq!(rfc3339(Duration::from_millis(millis)), text);
        }
    }

    #[test]
    fn a_storm_keeps_its_first_events_and_counts_the_rest() {
        let mut events = Events::default();
        (0..1100).for_each(|number| events.add(number, "fenced", number));
        events.settle();
        assert_eq!(
            (events.unlogged.len(), &*events.unlogged[0].text),
            (UNLOGGED + 1, "0")
        );
        assert_eq!(events.latest.len(), LATEST);
        assert_eq!(
            events.latest[LATEST - 1].text,
            "76 more events were not logged"
        );

        // The log is never written, as on a full disk.
        events.add(2000, "up", "later");
        events.settle();
        assert_eq!(events.unlogged.len(), UNLOGGED + 1);
        assert_eq!(events.latest[LATEST - 1].text, "later");
    }
}
