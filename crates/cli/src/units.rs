//! Sizes and times, as people type and read them.

use std::time::Duration;

use parse_size::Config;

/// The largest message that a host sends.
pub const MAX_SIZE: usize = 1 << 30;
const MAX_DURATION: Duration = Duration::from_secs(7 * 24 * 3600);

/// Reads `4096`, `64K`, `64 KiB`, `1m` or `1.5MB`. Every prefix is a power of 1024.
pub fn parse_size(text: &str) -> Result<usize, String> {
    let expected = "expected a size such as 4096, 64K, 64KiB or 1m";
    // The library would round a part of a byte away, so it is given only the unit.
    let (number, unit) = split_unit(text).ok_or(expected)?;
    let unit = Config::new().with_binary().parse_size(format!("1{unit}"));
    let bytes = number * unit.map_err(|_| expected)? as f64;
    if !(1.0..=MAX_SIZE as f64).contains(&bytes) {
        return Err("a message is from 1 B to 1 GiB".into());
    }
    if bytes.fract() != 0.0 {
        return Err("that is not a whole number of bytes".into());
    }
    Ok(bytes as usize)
}

/// Reads `250ms`, `2s`, `5m`, `1h30m` or `2d`. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let expected = "expected a time such as 250ms, 2s or 5m";
    // To the library `M` is a month, and `.5s` or a fraction that does not come out even is wrong.
    let (number, unit) = match split_unit(text) {
        Some((number, unit)) if unit.is_empty() => (number, "1s".into()),
        Some((number, unit)) => (number, format!("1{unit}")),
        None => (1.0, text.to_ascii_lowercase()),
    };
    let unit = humantime::parse_duration(&unit).map_err(|_| expected)?;
    let seconds = number * unit.as_nanos() as f64 / 1e9;
    if !(1e-3..=MAX_DURATION.as_secs_f64()).contains(&seconds) {
        return Err("a time is from 1ms to 168h".into());
    }
    Ok(Duration::from_secs_f64(seconds))
}

/// `None` unless it is one number and at most one word.
fn split_unit(text: &str) -> Option<(f64, String)> {
    let text = text.trim();
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit = text[number.len()..].to_ascii_lowercase();
    let number = number.trim_end();
    let is_plain = number.chars().all(|c| c.is_ascii_digit() || c == '.');
    Some((number.parse().ok().filter(|_| is_plain)?, unit))
}

/// In the largest unit that keeps the number whole.
pub fn format_size(bytes: usize) -> String {
    [(30, "GiB"), (20, "MiB"), (10, "KiB")]
        .into_iter()
        .find(|(shift, _)| bytes > 0 && bytes.trailing_zeros() >= *shift)
        .map_or_else(
            || format!("{bytes} B"),
            |(shift, unit)| format!("{} {unit}", bytes >> shift),
        )
}

/// With at least three significant digits, and commas between thousands.
pub fn format_number(value: f64) -> String {
    match value {
        ..1.0 => format!("{value:.3}"),
        ..10.0 => format!("{value:.2}"),
        ..100.0 => format!("{value:.1}"),
        _ => {
            let mut digits = format!("{value:.0}");
            for at in (1..digits.len()).rev().skip(2).step_by(3) {
                digits.insert(at, ',');
            }
            digits
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for text in [
            "65536",
            "64K",
            "64k",
            "64KiB",
            "64kb",
            " 64 KiB\r\n",
            "65536B",
        ] {
            assert_eq!(parse_size(text), Ok(65536), "{text:?}");
        }
        assert_eq!(parse_size("1m"), Ok(1 << 20));
        assert_eq!(parse_size("1.5M"), Ok(3 << 19));
        assert_eq!(parse_size("1G"), Ok(MAX_SIZE));
        for text in [
            "",
            "K",
            "-1",
            "0",
            "1.5",
            "1e3",
            "2G",
            "1073741825",
            "1.2.3",
            "4é",
            "inf",
        ] {
            assert!(parse_size(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn times_are_read_as_people_type_them() {
        for text in ["90", "90s", "90 S", "1.5m", "1.5min", "90000ms", "0.025h"] {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(90)), "{text}");
        }
        for text in ["", "0", "-1s", "soon", "8 days", "169h", "nan"] {
            assert!(parse_duration(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn days_and_several_units_are_read() {
        for text in ["2d", "2 days", "48H", "1d 23h60m"] {
            assert_eq!(parse_duration(text), Ok(Duration::from_hours(48)), "{text}");
        }
    }

    #[test]
    fn spellings_that_the_libraries_read_otherwise_keep_their_meaning() {
        for text in ["512K", "512KB", ".5M", "512.k", "512\tKi"] {
            assert_eq!(parse_size(text), Ok(512 << 10), "{text:?}");
        }
        for (text, milliseconds) in [
            ("5M", 300_000),
            (".5s", 500),
            ("2.", 2000),
            ("0.001h", 3600),
            ("1MS", 1),
        ] {
            assert_eq!(
                parse_duration(text),
                Ok(Duration::from_millis(milliseconds)),
                "{text}"
            );
        }
    }

    #[test]
    fn figures_are_written_exactly_enough() {
        let sizes = [16, 1024, 1536, 3 << 19, 2 << 20].map(format_size);
        assert_eq!(sizes, ["16 B", "1 KiB", "1536 B", "1536 KiB", "2 MiB"]);
        let numbers = [0.1234, 8.126, 99.94, 955.4, 1572.0, 1234567.0].map(format_number);
        assert_eq!(
            numbers,
            ["0.123", "8.13", "99.9", "955", "1,572", "1,234,567"]
        );
    }
}
