//! The network interface of local ranks.

use std::ffi::OsString;

/// `NCCL_SOCKET_IFNAME` for ranks that are all on this machine: they stay off the network unless
/// the user says otherwise.
pub(crate) fn local_interface() -> OsString {
    named_or_loopback(std::env::var_os("NCCL_SOCKET_IFNAME"))
}

fn named_or_loopback(inherited: Option<OsString>) -> OsString {
    inherited
        .filter(|name| !name.as_encoded_bytes().trim_ascii().is_empty())
        .unwrap_or_else(|| "lo".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ranks_use_loopback_unless_an_interface_is_named() {
        assert_eq!(named_or_loopback(None), "lo");
        assert_eq!(named_or_loopback(Some(" \r".into())), "lo");
        assert_eq!(named_or_loopback(Some("=ib0".into())), "=ib0");
    }
}
