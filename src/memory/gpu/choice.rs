//! What a user chooses: the runtime, the GPUs and where memory lies.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result, error};

/// Parses from `cuda`, `hip` or `ze`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Runtime {
    /// NVIDIA's.
    Cuda,
    /// AMD's.
    Hip,
    /// Intel's.
    LevelZero,
}

/// Parses from its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Placement {
    /// Host memory that the runtime knows nothing of.
    Plain,
    /// Host memory that the runtime has locked for fast copies.
    Pinned,
    /// The GPU's own, which the CPU must not touch.
    Device,
    /// Moves between host and GPU on demand; CUDA and HIP call it managed.
    Shared,
}

/// GPUs for ranks to take in turn. Parses from a list such as `0,2`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GpuList(Vec<u32>);

const RUNTIMES: [(&str, Runtime); 3] = [
    ("cuda", Runtime::Cuda),
    ("hip", Runtime::Hip),
    ("ze", Runtime::LevelZero),
];
const PLACEMENTS: [(&str, Placement); 4] = [
    ("plain", Placement::Plain),
    ("pinned", Placement::Pinned),
    ("device", Placement::Device),
    ("shared", Placement::Shared),
];

fn choose<T: Copy>(what: &str, choices: &[(&str, T)], text: &str) -> Result<T> {
    let text = text.trim();
    let found = choices
        .iter()
        .find(|(name, _)| name.eq_ignore_ascii_case(text));
    found.map(|&(_, choice)| choice).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
        error!(
            InvalidArgument,
            "there is no {what} '{text}'; choose from {}",
            names.join(", ")
        )
    })
}

impl FromStr for Runtime {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        choose("GPU runtime", &RUNTIMES, text)
    }
}

impl fmt::Display for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cuda => "CUDA",
            Self::Hip => "HIP",
            Self::LevelZero => "Level Zero",
        })
    }
}

impl FromStr for Placement {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        choose("placement", &PLACEMENTS, text)
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(PLACEMENTS[*self as usize].0)
    }
}

impl GpuList {
    /// The ranks take the GPUs in turn.
    pub fn for_rank(&self, rank: usize) -> u32 {
        self.0[rank % self.0.len()]
    }
}

impl FromStr for GpuList {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let items = text
            .split(',')
            .map(str::trim)
            .filter(|item| !item.is_empty());
        match items
            .map(str::parse)
            .collect::<std::result::Result<Vec<u32>, _>>()
        {
            Ok(indices) if !indices.is_empty() => Ok(Self(indices)),
            _ => Err(error!(
                InvalidArgument,
                "'{}' is not a list of GPU numbers, such as 0,2",
                text.trim()
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn choices_parse_as_people_type_them() {
        assert_eq!(" CUDA\r\n".parse::<Runtime>().unwrap(), Runtime::Cuda);
        for (name, placement) in PLACEMENTS {
            assert_eq!(placement.to_string(), name);
            assert_eq!(name.to_uppercase().parse::<Placement>().unwrap(), placement);
        }
        let list: GpuList = " 0, 2,,\r".parse().unwrap();
        assert_eq!([0, 1, 2].map(|rank| list.for_rank(rank)), [0, 2, 0]);
        for bad in ["", ",", "-1", "0,x", "4294967296"] {
            assert!(bad.parse::<GpuList>().is_err(), "{bad}");
        }
    }
}
