//! RDMA ports.

use std::fmt;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};

use braid_verbs::sys::*;
use braid_verbs::{Context, Domain, GidEntry, GidType};

use super::{Properties, UNKNOWN_MEGABITS, gid, pci_path};
use crate::error::{Doing, Result, error};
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

pub struct Port {
    pub properties: Properties,
    pub domain: Arc<Domain>,
    pub number: u8,
    pub link_layer: LinkLayer,
    pub limits: ibv_device_attr,
    /// Queue pairs that this process's connections have reserved.
    pub reserved_queue_pairs: AtomicUsize,
    /// Counts events that changed the port's state or addresses.
    pub changes: AtomicU64,
    gid: Mutex<GidEntry>,
}

/// Where a port is now. It can change, so each new lane asks again.
#[derive(Clone, Copy, Debug)]
pub struct PortAddress {
    pub lid: u16,
    pub gid: GidEntry,
    /// One of `IBV_MTU_*`.
    pub mtu: u32,
    pub needs_global_route: bool,
}

impl Port {
    pub fn is_roce_v2(&self) -> bool {
        self.gid.lock().unwrap_or_else(PoisonError::into_inner).kind == Some(GidType::RoceV2)
    }

    pub fn address(&self) -> Result<PortAddress> {
        let name = &self.properties.name;
        let context = self.domain.context();
        let attributes = context
            .port(self.number)
            .doing(format_args!("query {name}"))?;
        if attributes.state != IBV_PORT_ACTIVE {
            return Err(error!(System, "{name} is down"));
        }
        let mut known = self.gid.lock().unwrap_or_else(PoisonError::into_inner);
        if context.gid(self.number, known.index) != Some(*known) {
            // After a flap the address may be back in another slot, or have been replaced.
            let table = gid_table(context, self.number, &attributes);
            let moved = table
                .iter()
                .find(|e| (e.gid, e.kind) == (known.gid, known.kind));
            let replaced = || {
                table
                    .iter()
                    .find(|e| (e.index, e.kind) == (known.index, known.kind))
            };
            *known = *moved.or_else(replaced).ok_or_else(|| {
                error!(System, "{name} has lost its GID {}", gid::describe(&known))
            })?;
        }
        Ok(PortAddress {
            lid: attributes.lid,
            gid: *known,
            mtu: attributes.active_mtu,
            needs_global_route: self.link_layer == LinkLayer::Roce
                || attributes.flags & IBV_QPF_GRH_REQUIRED != 0,
        })
    }

    fn open(context: &Arc<Context>, name: String, number: u8, settings: &Settings) -> Result<Self> {
        let limits = context.attributes().doing(format_args!("query {name}"))?;
        let attributes = context.port(number).doing(format_args!("query {name}"))?;
        if attributes.state != IBV_PORT_ACTIVE {
            return Err(error!(System, "{name} is down"));
        }
        let (link_layer, gid) = if attributes.link_layer == IBV_LINK_LAYER_ETHERNET {
            (
                LinkLayer::Roce,
                gid::choose(&gid_table(context, number, &attributes), settings),
            )
        } else {
            (
                LinkLayer::InfiniBand,
                context.gid(number, 0).ok_or("it has no GID".into()),
            )
        };
        let gid = gid.map_err(|why| error!(System, "{name} is unusable: {why}"))?;
        let domain = Domain::new(context).doing(format_args!("use {name}"))?;
        let properties = Properties {
            name,
            pci_path: pci_path(context.sysfs()),
            guid: limits.sys_image_guid,
            port: number.into(),
            megabits: megabits(context, number, &attributes),
        };
        Ok(Self {
            properties,
            domain,
            number,
            link_layer,
            limits,
            reserved_queue_pairs: AtomicUsize::new(0),
            changes: AtomicU64::new(0),
            gid: Mutex::new(gid),
        })
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let gid = gid::describe(&self.gid.lock().unwrap_or_else(PoisonError::into_inner));
        write!(
            f,
            "{} ({}, GID {gid})",
            self.properties.name, self.link_layer
        )
    }
}

fn gid_table(context: &Context, port: u8, attributes: &ibv_port_attr) -> Vec<GidEntry> {
    let slots = (0..=u8::MAX).take(attributes.gid_tbl_len.max(0) as usize);
    slots.filter_map(|index| context.gid(port, index)).collect()
}

fn megabits(context: &Context, port: u8, attributes: &ibv_port_attr) -> u32 {
    // sysfs first: the queried speed has no code for the newest links.
    let rate = std::fs::read_to_string(context.sysfs().join(format!("ports/{port}/rate")));
    let gigabits = rate
        .ok()
        .and_then(|rate| rate.split(' ').next()?.parse::<f64>().ok());
    let by_bit = |bits: u8, values: &[u32]| values.get(bits.trailing_zeros() as usize).copied();
    let queried = || {
        let speeds = [
            2_500, 5_000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000,
        ];
        let lanes = by_bit(attributes.active_width, &[1, 4, 8, 12, 2])?;
        Some(lanes * by_bit(attributes.active_speed, &speeds)?)
    };
    let from_sysfs = gigabits
        .map(|gigabits| (gigabits * 1000.0) as u32)
        .filter(|&rate| rate > 0);
    from_sysfs.or_else(queried).unwrap_or(UNKNOWN_MEGABITS)
}

/// Returns the usable ports, and for all other RDMA hardware the reason that it is passed over.
pub fn find_ports(settings: &Settings) -> (Vec<Arc<Port>>, Vec<String>) {
    let mut ports = Vec::new();
    let mut passed_over = Vec::new();
    let devices = braid_verbs::list_devices().unwrap_or_else(|why| {
        let has_hardware = std::fs::read_dir("/sys/class/infiniband")
            .is_ok_and(|mut entries| entries.next().is_some());
        log::info!("no verbs: {why}");
        passed_over.extend(has_hardware.then(|| why.to_string()));
        Vec::new()
    });
    for device in devices {
        let opened = device
            .context
            .and_then(|context| Ok((context.attributes()?, context)));
        let (limits, context) = match opened {
            Ok(opened) => opened,
            Err(cause) => {
                passed_over.push(format!("cannot open {}: {cause}", device.name));
                continue;
            }
        };
        for number in 1..=limits.phys_port_cnt {
            let name = match limits.phys_port_cnt {
                1 => device.name.clone(),
                _ => format!("{}:{number}", device.name),
            };
            if !settings.hca.admits(&device.name, Some(number)) {
                passed_over.push(format!("NCCL_IB_HCA leaves out {name}"));
                continue;
            }
            match Port::open(&context, name, number, settings) {
                Ok(port) => ports.push(Arc::new(port)),
                Err(why) => passed_over.push(why.to_string()),
            }
        }
    }
    ports.truncate(MAX_PORTS);
    (ports, passed_over)
}
