//! The system's limits that lanes run into, and words for having reached one.

use nix::sys::resource::{Resource, getrlimit};

const PORT_RANGE: &str = "/proc/sys/net/ipv4/ip_local_port_range";

/// What this process may have at once.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub descriptors: usize,
    /// Source ports, and so streams from one address to one peer process.
    pub ports: usize,
}

impl Limits {
    pub fn streams(self) -> usize {
        self.descriptors.min(self.ports)
    }

    pub fn read() -> Self {
        let descriptors = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft);
        let range = std::fs::read_to_string(PORT_RANGE).unwrap_or_default();
        let mut ends = range.split_whitespace().flat_map(str::parse::<usize>);
        let ports = ends.next().zip(ends.next());
        Self {
            descriptors: descriptors.min(i32::MAX as u64) as usize,
            ports: ports.map_or(1 << 16, |(low, high)| (high + 1).saturating_sub(low)),
        }
    }
}

/// What to add to an error's text, if the error says that something has run out.
pub fn explain(errno: i32) -> Option<String> {
    Some(match errno {
        libc::EMFILE => format!(
            "; this process may have {} descriptors, so raise `ulimit -n`",
            Limits::read().descriptors
        ),
        libc::ENFILE => "; raise fs.file-max".into(),
        libc::EADDRNOTAVAIL | libc::EADDRINUSE => format!(
            "; ip_local_port_range has {} ports, so widen it",
            Limits::read().ports
        ),
        libc::ENOMEM | libc::ENOBUFS | libc::ENOSPC => String::new(),
        _ => return None,
    })
}
