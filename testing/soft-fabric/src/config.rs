//! What a fabric is made of.

use std::io;
use std::net::Ipv6Addr;
use std::str::FromStr;
use std::time::Duration;

use crate::shared::{MAX_DEVICES, MAX_OBJECTS, MAX_PATHS};

/// A fabric's starting state. The default is one InfiniBand device and one path that takes no time.
///
/// It parses from a list of path rates in MB/s, such as `240,240,240,60` or `unlimited`.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// 1 to 256 paths, shared by all devices and processes.
    pub paths: Vec<PathConfig>,
    pub link_layer: LinkLayer,
    pub placement: Placement,
    /// 1 to 16 devices, `soft0` onwards, with one port each. Every process sees the same ones.
    pub devices: usize,
    pub limits: Limits,
    /// How long after a queue pair enters the error state its requests are flushed.
    pub flush_delay: Duration,
    /// How long each firmware command takes. Creating or modifying a queue pair and creating or
    /// destroying a completion queue are one command each, and destroying a queue pair is two.
    /// A device runs eight at once, and the rest queue.
    pub firmware_time: Duration,
}

/// One full-duplex path.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PathConfig {
    /// In each direction.
    pub rate: Rate,
    /// One way.
    pub delay: Duration,
}

/// How fast a path carries payload. The default is unlimited.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rate {
    /// Zero stands for unlimited.
    pub(crate) bytes_per_second: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LinkLayer {
    #[default]
    InfiniBand,
    /// GIDs 0 and 1 are link-local, 2 and 3 are IPv4; the odd ones are RoCE v2.
    Roce,
}

/// How a pair of queue pairs gets its path, when its first end becomes ready to receive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Placement {
    /// The path with the fewest live pairs; the lowest on a tie. On a fabric of one device, those
    /// that share its completion queue count first. A pair stops counting once either end is in
    /// error, reset or destroyed.
    #[default]
    Spread,
    /// A hash of the seed, the first end's flow label and both GIDs. Without a label, the queue
    /// pair numbers stand in for the GIDs.
    Hash { seed: u64 },
}

/// What every device offers to each process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub max_qp: u32,
    pub max_qp_wr: u32,
    pub max_cqe: u32,
    pub max_mr: u32,
    /// Zero for a device without shared receive queues.
    pub max_srq: u32,
    pub max_srq_wr: u32,
    /// Zero for a device without inline data.
    pub max_inline_data: u32,
}

/// What a path does to packets, in both directions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Fault {
    #[default]
    None,
    /// Nothing passes. Senders retry by their timers, and fail when the retries run out.
    Silent,
    /// Data lands and receives complete, but the sender never hears of it.
    LoseAcks,
}

/// One entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gid {
    pub address: Ipv6Addr,
    pub kind: GidType,
    /// The index of the network interface behind it, or 0.
    pub interface: u32,
}

/// The values are those of `enum ibv_gid_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GidType {
    InfiniBand = 0,
    RoceV1 = 1,
    RoceV2 = 2,
}

pub(crate) fn invalid(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, message)
}

impl Rate {
    pub const UNLIMITED: Self = Self {
        bytes_per_second: 0,
    };

    /// A megabyte is 1,000,000 bytes.
    ///
    /// # Panics
    /// If the rate is not positive; [`Fault::Silent`] is how to stop a path.
    pub fn megabytes_per_second(rate: f64) -> Self {
        assert!(rate > 0.0, "a path's rate must be positive, not {rate}");
        Self {
            bytes_per_second: (rate * 1e6).ceil() as u64,
        }
    }

    /// `None` if unlimited.
    pub fn as_megabytes_per_second(self) -> Option<f64> {
        (self != Self::UNLIMITED).then(|| self.bytes_per_second as f64 / 1e6)
    }
}

impl FromStr for Rate {
    type Err = io::Error;

    fn from_str(text: &str) -> io::Result<Self> {
        let text = text.trim();
        match text.parse::<f64>() {
            Ok(rate) if rate > 0.0 && rate.is_finite() => Ok(Self::megabytes_per_second(rate)),
            _ if text.eq_ignore_ascii_case("unlimited") => Ok(Self::UNLIMITED),
            _ => Err(invalid(format!(
                "`{text}` is not a path rate: give a positive number of MB/s, or `unlimited`"
            ))),
        }
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_qp: MAX_OBJECTS as u32,
            max_qp_wr: 32_768,
            max_cqe: (1 << 22) - 1,
            max_mr: MAX_OBJECTS as u32,
            max_srq: MAX_OBJECTS as u32,
            max_srq_wr: 32_767,
            max_inline_data: 512,
        }
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            paths: vec![PathConfig::default()],
            link_layer: LinkLayer::default(),
            placement: Placement::default(),
            devices: 1,
            limits: Limits::default(),
            flush_delay: Duration::from_micros(200),
            firmware_time: Duration::ZERO,
        }
    }
}

impl Config {
    /// Gives every path this one-way delay.
    #[must_use]
    pub fn with_delay(mut self, delay: Duration) -> Self {
        for path in &mut self.paths {
            path.delay = delay;
        }
        self
    }

    pub(crate) fn check(&self) -> io::Result<()> {
        let counts = [
            ("paths", self.paths.len(), MAX_PATHS),
            ("devices", self.devices, MAX_DEVICES),
        ];
        for (what, count, most) in counts {
            if !(1..=most).contains(&count) {
                return Err(invalid(format!(
                    "a fabric has 1 to {most} {what}, not {count}"
                )));
            }
        }
        Ok(())
    }
}

impl FromStr for Config {
    type Err = io::Error;

    fn from_str(rates: &str) -> io::Result<Self> {
        let paths = rates
            .split(',')
            .filter(|rate| !rate.trim().is_empty())
            .map(|rate| {
                Ok(PathConfig {
                    rate: rate.parse()?,
                    delay: Duration::ZERO,
                })
            })
            .collect::<io::Result<_>>()?;
        let config = Self {
            paths,
            ..Self::default()
        };
        config.check()?;
        Ok(config)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_parse_as_people_type_them() {
        let config: Config = " 240, 0.5,,Unlimited,\r\n".parse().unwrap();
        let rates: Vec<_> = config
            .paths
            .iter()
            .map(|path| path.rate.as_megabytes_per_second())
            .collect();
        assert_eq!(rates, [Some(240.0), Some(0.5), None]);
    }

    #[test]
    fn bad_rates_are_named() {
        let too_many = "1,".repeat(257);
        for (text, said) in [
            ("240,fast", "`fast`"),
            ("0", "`0`"),
            ("-1", "`-1`"),
            ("nan", "`nan`"),
            ("", "not 0"),
            (&too_many, "not 257"),
        ] {
            let error = text.parse::<Config>().unwrap_err().to_string();
            assert!(error.contains(said), "{error}");
        }
    }
}
