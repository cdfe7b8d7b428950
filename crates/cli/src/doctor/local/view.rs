//! The devices that the installed NCCL will have from braid, and which of them it will fuse.

use braid::probe::Numbered;
use serde::{Deserialize, Serialize};

use super::environment::Environment;
use crate::env::hosts::Release;

/// Settings by which NCCL 2.24 and later fuse more or less than a card's ports.
pub const FUSING: [&str; 2] = ["NCCL_NET_FORCE_MERGE", "NCCL_NET_MERGE_LEVEL"];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct View {
    pub release: String,
    /// In the order of their numbers.
    pub devices: Vec<String>,
    /// `None` where it depends on a setting that is not predicted.
    pub fused: Option<Vec<Vec<String>>>,
}

pub fn predict(release: Release, devices: &[Numbered], environment: &Environment) -> View {
    let [forced, level] = FUSING.map(|name| environment.text(name).filter(|_| release.0 >= 22_400));
    let is_level = |name: &str| level.is_some_and(|level| level.eq_ignore_ascii_case(name));
    let mut cards: Vec<Vec<&Numbered>> = Vec::new();
    for device in devices.iter().filter(|it| it.card.is_some()) {
        match cards.iter_mut().find(|card| card[0].card == device.card) {
            Some(card) => card.push(device),
            None => cards.push(vec![device]),
        }
    }
    // From 2.24 on NCCL asks for a whole card, which is refused if a port is unusable.
    cards.retain(|card| release.0 < 22_400 || card.iter().all(|it| it.is_usable));
    let names = |card: &Vec<&Numbered>| {
        let usable = card.iter().filter(|it| it.is_usable);
        Vec::from_iter(usable.map(|it| it.name.clone()))
    };
    let fused = cards.iter().map(names);
    let fused = fused.filter(|names| names.len() > 1 && release.0 >= 22_000 && !is_level("LOC"));
    let is_usual = forced.is_none() && (level.is_none() || is_level("LOC") || is_level("PORT"));
    View {
        release: release.to_string(),
        devices: devices.iter().map(|it| it.name.clone()).collect(),
        fused: is_usual.then(|| fused.collect()),
    }
}

impl std::fmt::Display for View {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let numbered = self.devices.iter().enumerate();
        let devices = Vec::from_iter(numbered.map(|(number, name)| format!("[{number}] {name}")));
        write!(f, "NCCL {} will see {}", self.release, devices.join(", "))?;
        match self.fused.as_deref() {
            None => write!(f, ", and fuse them by {}.", FUSING.join(" or ")),
            Some([]) => write!(f, ", and fuse none."),
            Some(fused) => {
                let fused = Vec::from_iter(fused.iter().map(|names| names.join("+")));
                write!(f, ", and fuse {}.", fused.join(", "))
            }
        }
    }
}
