//! What several settings imply together: the policy, the number of lanes, the devices and the outage timeout.

use super::{Policy, Settings, Transport};
use crate::clock::{Nanos, SECOND};
use crate::limits::MAX_LANES;

impl Settings {
    pub fn policy(&self) -> Policy {
        self.chosen_policy
            .unwrap_or(if self.cast_setting().is_some() {
                Policy::Cast
            } else {
                Policy::Adaptive
            })
    }

    fn inherited_lanes(&self, transport: Transport) -> Option<usize> {
        match (transport, self.socket_threads, self.sockets_per_thread) {
            (Transport::Verbs, ..) => self.queue_pairs,
            // IB-CAST's profiles name their lane count this way, whatever carries them.
            (Transport::Tcp, None, None) => {
                self.queue_pairs.filter(|_| self.cast_setting().is_some())
            }
            (Transport::Tcp, threads, sockets) => {
                Some((threads.unwrap_or(1) * sockets.unwrap_or(1)).max(1))
            }
        }
    }

    fn cast_setting(&self) -> Option<&str> {
        self.in_effect()
            .iter()
            .filter_map(|each| Some(each.given.as_ref()?.0))
            .find(|name| name.contains("_IB_QP_SCHED_"))
    }

    /// Lanes of a connection whose larger end has `members` ports or interfaces.
    pub fn lanes(&self, transport: Transport, members: usize, flows_are_capped: bool) -> usize {
        let per_member = self
            .inherited_lanes(transport)
            .unwrap_or(if flows_are_capped { 16 } else { 4 });
        self.chosen_lanes
            .unwrap_or(per_member * members)
            .min(MAX_LANES)
    }

    /// Whether a connection's lanes come and go with its traffic: nothing has fixed their number, and
    /// nothing forbids changing them.
    pub fn has_lanes_on_demand(&self, transport: Transport) -> bool {
        let fixed = self.chosen_lanes.or(self.inherited_lanes(transport));
        self.policy() == Policy::Adaptive && self.failover && fixed.is_none()
    }

    /// For a device that has no neighbour in use.
    pub fn why_no_standby(&self, failover: bool) -> &'static str {
        match (failover, self.standby) {
            (false, _) => "NCCL_BRAID_FAILOVER is 0",
            (true, false) => "NCCL_BRAID_STANDBY is 0",
            (true, true) => "no other NIC of its kind is usable and allowed",
        }
    }

    pub fn excludes_ll128(&self) -> bool {
        (self.protocols.as_ref()).is_some_and(|text| self.would_exclude_ll128(text))
    }

    /// NCCL reads `NCCL_PROTO` anew for each communicator, so a program may have changed it.
    pub fn still_excludes_ll128(&self) -> bool {
        let now = || std::env::var("NCCL_PROTO").unwrap_or_default();
        self.excludes_ll128() && self.would_exclude_ll128(&now())
    }

    /// From 2.24 on it is `list;collective:list;...`, where a `^` turns a list round. Without a first plain
    /// list, some collective keeps its default.
    fn would_exclude_ll128(&self, text: &str) -> bool {
        if text.contains(';') && self.nccl_release < Some(22_400) {
            return false;
        }
        let entries = Vec::from_iter(text.split(';').map(str::trim).filter(|it| !it.is_empty()));
        let excludes = |entry: &&str| {
            let list = entry.rsplit(':').next().unwrap_or(entry).trim();
            let mut names = list.trim_start_matches('^').split(',');
            match list.starts_with('^') {
                // Older releases pass over a name with a space beside it.
                true => names.any(|name| name.eq_ignore_ascii_case("LL128")),
                false => names.all(|name| !name.trim().eq_ignore_ascii_case("LL128")),
            }
        };
        entries.first().is_some_and(|it| !it.contains(':')) && entries.iter().all(excludes)
    }

    /// As that release's net_ib does, since NCCL's GIN opens NICs by the plugin's numbers.
    pub fn sorts_by_pci(&self) -> bool {
        (self.pci_order).unwrap_or(self.nccl_release.is_none_or(|code| code >= 22_907))
    }

    /// 0 to 2, as the setting has it. A host must export its dma-bufs for that path, and must be able to
    /// hear that it has to flush.
    pub fn data_direct(&self) -> u8 {
        match self.nccl_release {
            Some(..22_700) => 0,
            release => self.data_direct.unwrap_or(release.is_some().into()),
        }
    }

    /// Warns of settings meant for NCCL's own transports that take away what braid is for.
    pub fn inherited_warnings(&self, transport: Transport) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.chosen_lanes.is_none() && self.inherited_lanes(transport) == Some(1) {
            let name = match (transport, self.socket_threads.or(self.sockets_per_thread)) {
                (Transport::Tcp, Some(_)) => "NCCL_SOCKET_NTHREADS × NCCL_NSOCKS_PERTHREAD",
                _ => "NCCL_IB_QPS_PER_CONNECTION",
            };
            warnings.push(format!(
                "{name} leaves one lane, so there is no other to move traffic to; \
                 unset it or set NCCL_BRAID_LANES"
            ));
        }
        if let (None, Some(name)) = (self.chosen_policy, self.cast_setting()) {
            warnings.push(format!(
                "{name} selects the cast policy in place of adaptive; set NCCL_BRAID_POLICY to say which you want"
            ));
        }
        warnings
    }

    pub fn outage_timeout(&self, transport: Transport) -> Nanos {
        const NEVER: Nanos = Nanos::MAX / 4;
        let retries = match transport {
            Transport::Verbs if self.ack_timeout == 0 => NEVER,
            Transport::Verbs => (4096 << self.ack_timeout) * (u64::from(self.retry_count) + 1),
            Transport::Tcp => 0,
        };
        (self.outage_seconds * SECOND).max(retries)
    }
}
