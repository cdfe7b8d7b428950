//! Decides which RDMA ports to use, and how to describe them, from plain facts about them.

use std::fmt;
use std::path::PathBuf;

use braid_verbs::sys::*;
use braid_verbs::{GidEntry, Route};

use super::Vendor;
use super::gid;
use super::properties::{Properties, UNKNOWN_MEGABITS, pci_path};
use crate::settings::Settings;

const MAX_PORTS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkLayer {
    InfiniBand,
    Roce,
}

impl fmt::Display for LinkLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::InfiniBand => "InfiniBand",
            Self::Roce => "RoCE",
        })
    }
}

/// A port as libibverbs reports it.
#[derive(Clone, Default)]
pub struct Found {
    pub device: String,
    pub number: u8,
    /// Whether the device's name alone would not tell it from the others that are active.
    pub has_siblings: bool,
    pub vendor: Vendor,
    pub guid: u64,
    pub is_iwarp: bool,
    pub attributes: ibv_port_attr,
    /// Why there are no attributes.
    pub failure: Option<String>,
    /// The sysfs directory of its Data Direct function.
    pub direct_path: Option<String>,
    /// The slots that are in use.
    pub gids: Vec<GidEntry>,
    /// The device's directory, which need not exist.
    pub sysfs: PathBuf,
}

/// A port that net_ib would list. It keeps its number even if braid cannot use it.
#[derive(Clone)]
pub struct Chosen {
    /// Its place among what was found.
    pub found: usize,
    pub properties: Properties,
    pub link_layer: LinkLayer,
    pub route: Route,
    /// Or why it is unusable.
    pub gid: Result<GidEntry, String>,
}

#[derive(Default)]
pub struct Selection {
    pub chosen: Vec<Chosen>,
    /// Each other port's place among what was found, and why it is left out.
    pub passed_over: Vec<(usize, String)>,
    pub warnings: Vec<String>,
}

impl Found {
    pub fn name(&self) -> String {
        match self.has_siblings {
            false => self.device.clone(),
            true => format!("{}:{}", self.device, self.number),
        }
    }

    pub fn megabits(&self) -> u32 {
        // sysfs first: the queried speed has no code for the newest links.
        let rate = std::fs::read_to_string(self.sysfs.join(format!("ports/{}/rate", self.number)));
        let gigabits = rate
            .ok()
            .and_then(|rate| rate.split(' ').next()?.parse::<f64>().ok());
        let by_bit = |bits: u8, values: &[u32]| values.get(bits.trailing_zeros() as usize).copied();
        let queried = || {
            let speeds = [
                2_500, 5_000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000,
            ];
            let lanes = by_bit(self.attributes.active_width, &[1, 4, 8, 12, 2])?;
            Some(lanes * by_bit(self.attributes.active_speed, &speeds)?)
        };
        let from_sysfs = gigabits
            .map(|gigabits| (gigabits * 1000.0) as u32)
            .filter(|&rate| rate > 0);
        from_sysfs.or_else(queried).unwrap_or(UNKNOWN_MEGABITS)
    }

    fn choose(
        &self,
        found: usize,
        settings: &Settings,
        warnings: &mut Vec<String>,
    ) -> Result<Chosen, String> {
        let name = self.name();
        if !settings.hca.admits(&self.device, Some(self.number)) {
            return Err(format!("NCCL_IB_HCA leaves out {name}"));
        } else if let Some(cause) = &self.failure {
            return Err(format!("cannot query {name}: {cause}"));
        } else if matches!(self.attributes.state, IBV_PORT_INIT | IBV_PORT_ARMED) {
            return Err(format!(
                "{name} has a link, but no subnet manager has made it active"
            ));
        } else if self.attributes.state != IBV_PORT_ACTIVE {
            return Err(format!("{name} is down"));
        }
        // By the link layer alone: a RoCE port may have a LID too.
        let (link_layer, gid) = match self.attributes.link_layer {
            IBV_LINK_LAYER_ETHERNET if self.is_iwarp => {
                (LinkLayer::Roce, Err("it is iWARP".into()))
            }
            IBV_LINK_LAYER_ETHERNET => (LinkLayer::Roce, gid::choose_roce(&self.gids, settings)),
            IBV_LINK_LAYER_INFINIBAND => (
                LinkLayer::InfiniBand,
                gid::choose_infiniband(&self.gids, settings),
            ),
            _ => return Err(format!("{name} is neither InfiniBand nor RoCE")),
        };
        // Builders destroy queue pairs while the host polls their completion queue.
        let gid = match settings.mlx5_is_unlocked && self.vendor == Vendor::Mellanox {
            true => Err("MLX5_SINGLE_THREADED=1 turns off locks that braid's threads need".into()),
            false => gid,
        };
        let doubt = gid.as_ref().ok().and_then(|(_, doubt)| doubt.as_ref());
        warnings.extend(doubt.map(|doubt| format!("{name}: {doubt}")));
        let gid = (gid.map(|(gid, _)| gid)).map_err(|why| format!("{name} is unusable: {why}"));
        let item = settings.hca.matching_item(&self.device, Some(self.number));
        let function_path = pci_path(&self.sysfs);
        let properties = Properties {
            name,
            pci_path: function_path.clone(),
            function_path,
            guid: self.guid,
            port: self.number.into(),
            megabits: self.megabits(),
            rail: item.and_then(|item| item.rail),
            plane: item.and_then(|item| item.plane),
            ..Properties::default()
        };
        Ok(Chosen {
            found,
            properties,
            link_layer,
            route: Route::Own,
            gid,
        })
    }

    /// The devices that it is offered as.
    fn offers(&self, own: Chosen, settings: &Settings) -> Vec<Chosen> {
        let Some(path) = self
            .direct_path
            .as_ref()
            .filter(|_| settings.data_direct() > 0)
        else {
            return vec![own];
        };
        let direct = Chosen {
            properties: Properties {
                name: format!("{}_dma", own.properties.name),
                pci_path: Some(path.clone()),
                function_path: Some(path.clone()),
                must_flush: true,
                ..own.properties.clone()
            },
            route: Route::DataDirect,
            ..own.clone()
        };
        let own = Some(own).filter(|_| settings.data_direct() == 2);
        own.into_iter().chain([direct]).collect()
    }
}

pub fn select(found: &[Found], settings: &Settings) -> Selection {
    let mut selection = Selection {
        warnings: filter_warnings(found, settings),
        ..Selection::default()
    };
    for (index, port) in found.iter().enumerate() {
        match port.choose(index, settings, &mut selection.warnings) {
            Ok(chosen) => selection.chosen.extend(port.offers(chosen, settings)),
            Err(why) => selection.passed_over.push((index, why)),
        }
    }
    let chosen = &mut selection.chosen;
    for port in chosen.drain(chosen.len().min(MAX_PORTS)..) {
        let name = port.properties.name;
        let why = format!("{name} is beyond the first {MAX_PORTS} ports; choose with NCCL_IB_HCA");
        selection.passed_over.push((port.found, why));
    }
    if settings.sorts_by_pci() {
        chosen.sort_by_cached_key(|port| {
            let path = pci_path(&found[port.found].sysfs);
            (
                path.is_none(),
                path.and_then(|path| Some(path.rsplit_once('/')?.1.to_owned())),
            )
        });
    }
    // NCCL takes ports with one path for one card, and tells them apart by their numbers.
    for index in 0..chosen.len() {
        let (earlier, [port, ..]) = chosen.split_at_mut(index) else {
            break;
        };
        let Some(path) = &mut port.properties.pci_path else {
            continue;
        };
        if port.route == Route::Own {
            *path = card_path(path, settings.merge_functions);
        }
        let on_card = earlier
            .iter()
            .filter(|other| other.properties.pci_path.as_ref() == Some(path));
        port.properties.port += on_card.count() as u32;
    }
    selection
}

/// A bus id ends in `device.function`. Virtual functions overflow into the device digits.
fn card_path(path: &str, merge_virtual_functions: bool) -> String {
    let card = &path[..path.len() - "00.0".len()];
    let device = if merge_virtual_functions {
        "00"
    } else {
        &path[card.len()..][..2]
    };
    let merged = format!("{card}{device}.0");
    // In a virtual machine, unrelated devices share a bus whose device 0 is no NIC.
    let class = |path: &str| std::fs::read(format!("{path}/class")).ok();
    if std::path::Path::new(&merged).exists() && class(&merged) == class(path) {
        merged
    } else {
        path.to_owned()
    }
}

fn filter_warnings(found: &[Found], settings: &Settings) -> Vec<String> {
    let filter = &settings.hca;
    let warning = |item: &crate::settings::Item| {
        let matches = |port: &&Found| filter.item_matches(item, &port.device, Some(port.number));
        let names: Vec<_> = found
            .iter()
            .filter(matches)
            .map(|port| port.device.as_str())
            .collect();
        let name = &item.name;
        if names.is_empty() {
            (!filter.excludes).then(|| format!("NCCL_IB_HCA: {name:?} matches no port"))
        } else {
            let surprising =
                names.contains(&name.as_str()) && names.iter().any(|other| other != name);
            let names = names.join(", ");
            surprising.then(|| format!("NCCL_IB_HCA: {name:?} is a prefix, so it matches {names}; put = before the list for whole names"))
        }
    };
    // A launcher's setting also reaches machines without RDMA.
    filter
        .items
        .iter()
        .filter(|_| !found.is_empty())
        .filter_map(warning)
        .collect()
}
