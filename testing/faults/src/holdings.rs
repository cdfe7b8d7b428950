//! What a process holds of the machine.

use std::collections::HashSet;
use std::fs;

use anyhow::{Context, Result};

#[derive(Clone, Copy, Debug)]
pub struct Holdings {
    pub descriptors: usize,
    /// The local ports of its TCP sockets.
    pub ports: usize,
    /// Resident, and not backed by a file.
    pub bytes: usize,
}

impl Holdings {
    pub(crate) fn of(pid: u32) -> Result<Self> {
        let targets = fs::read_dir(format!("/proc/{pid}/fd"))?.flatten();
        let targets: Vec<_> = targets.flat_map(|it| it.path().read_link()).collect();
        let sockets: HashSet<_> = targets.iter().filter_map(|it| it.to_str()).collect();
        let table = fs::read_to_string(format!("/proc/{pid}/net/tcp"))?;
        let port = |line: &str| {
            let fields: Vec<_> = line.split_whitespace().collect();
            let is_own = sockets.contains(&*format!("socket:[{}]", fields.get(9)?));
            is_own.then(|| fields[1].to_owned())
        };
        let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
        let mut words = status.split_whitespace().skip_while(|&it| it != "RssAnon:");
        let kibibytes: usize = words.nth(1).context("no RssAnon")?.parse()?;
        Ok(Self {
            descriptors: targets.len(),
            ports: table.lines().filter_map(port).collect::<HashSet<_>>().len(),
            bytes: kibibytes << 10,
        })
    }
}
