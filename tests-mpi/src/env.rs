//! The settings of one case.

use std::collections::BTreeMap;

pub(crate) const TABLE: &str = "BRAID_TEST_TABLE";
pub(crate) const DEVICES: &str = "BRAID_TEST_DEVICES";
pub(crate) const NAMESPACE: &str = "BRAID_TEST_NAMESPACE";

/// Every way in which the conformance suite has messages routed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy {
    Adaptive,
    Cast,
    CastSplit,
    Even,
    EvenSplit,
}

/// Environment variables for every rank. They override those of the ground.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Env(pub(crate) BTreeMap<String, String>);

impl Env {
    pub fn set(mut self, name: &str, value: impl ToString) -> Self {
        self.0.insert(name.into(), value.to_string());
        self
    }

    pub fn lanes(self, lanes: usize) -> Self {
        self.set("NCCL_BRAID_LANES", lanes)
    }

    /// Has [`crate::Rank::plugin`] reach this version's table through NCCL's own loader.
    pub fn table(self, version: u8) -> Self {
        self.set(TABLE, version)
    }

    /// How many devices a soft fabric has, instead of one.
    pub fn devices(self, count: usize) -> Self {
        self.set(DEVICES, count)
    }

    /// Puts the ranks in a new network namespace, which this shell command furnishes.
    pub fn namespace(self, command: &str) -> Self {
        self.set(NAMESPACE, command)
    }

    pub fn policy(self, policy: Policy) -> Self {
        let (name, split) = match policy {
            Policy::Adaptive => ("adaptive", 0),
            Policy::Cast => ("cast", 0),
            Policy::CastSplit => ("cast", 1),
            Policy::Even => ("even", 0),
            Policy::EvenSplit => ("even", 1),
        };
        self.set("NCCL_BRAID_POLICY", name)
            .set("NCCL_IB_SPLIT_DATA_ON_QPS", split)
    }
}
