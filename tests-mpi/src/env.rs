//! The settings of one case.

use std::collections::BTreeMap;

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
