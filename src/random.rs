//! The kernel's random numbers, for tokens, sequence numbers and flow labels.

use crate::error::{Result, error};

pub fn bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|why| error!(System, "cannot get random bytes: {why}"))?;
    Ok(bytes)
}
