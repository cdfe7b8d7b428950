//! Open RDMA ports.

use std::fmt;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use braid_verbs::sys::*;
use braid_verbs::{Context, Domain, GidEntry, GidType};

use super::survey::{self, Chosen, Found, LinkLayer};
use super::{Properties, gid};
use crate::error::{Doing, Result, error};
use crate::locks::PerProcess;
use crate::settings::Settings;

/// Under `/sys`: NVIDIA's modules, then AMD's.
const PEER_MEMORY_MODULES: [&str; 6] = [
    "module/nvidia_peermem/version",
    "kernel/mm/memory_peers/nv_mem/version",
    "kernel/mm/memory_peers/nv_mem_nc/version",
    "kernel/mm/memory_peers/amdkfd/version",
    "kernel/memory_peers/amdkfd/version",
    "memory_peers/amdkfd/version",
];

pub struct Port {
    pub properties: Properties,
    pub domain: Arc<Domain>,
    pub number: u8,
    pub link_layer: LinkLayer,
    pub limits: ibv_device_attr,
    /// Counts events that changed the port's state or addresses.
    pub changes: AtomicU64,
    /// By the last event, or the last query since.
    pub is_down: AtomicBool,
    /// The device has had a fatal error, and the settings say that this should fail calls.
    pub has_died: AtomicBool,
    pub settings: Arc<Settings>,
    first_gid: GidEntry,
    /// What has replaced it. A forked child finds that out again.
    later_gid: PerProcess<Option<GidEntry>>,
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
    /// That its device allows, in all processes together.
    pub fn queue_pairs(&self) -> usize {
        self.limits.max_qp.max(0) as usize
    }

    fn gid(&self) -> GidEntry {
        self.later_gid.lock().unwrap_or(self.first_gid)
    }

    pub fn is_roce_v2(&self) -> bool {
        self.gid().kind == Some(GidType::RoceV2)
    }

    /// Its GID, as last seen.
    pub fn ip(&self) -> IpAddr {
        gid::ip(&self.gid())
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
        self.is_down.store(false, Ordering::Relaxed);
        let mut later = self.later_gid.lock();
        let known = later.get_or_insert(self.first_gid);
        if context.gid(self.number, known.index) != Some(*known) {
            let table = gid_table(context, self.number, &attributes);
            *known = gid::find_again(known, &table, &self.settings).ok_or_else(|| {
                error!(System, "{name} has lost its GID {}", gid::describe(known))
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

    fn open(
        context: &Arc<Context>,
        number: u8,
        chosen: Chosen,
        settings: &Arc<Settings>,
    ) -> Result<Self> {
        let Chosen {
            mut properties,
            link_layer,
            gid,
            ..
        } = chosen;
        let limits = context
            .attributes()
            .doing(format_args!("query {}", properties.name))?;
        let domain = Domain::new(context).doing(format_args!("use {}", properties.name))?;
        properties.peer_memory = has_peer_memory(Path::new("/sys"));
        properties.dma_buf = domain.supports_dma_buf();
        Ok(Self {
            properties,
            domain,
            number,
            link_layer,
            limits,
            changes: AtomicU64::new(0),
            is_down: AtomicBool::new(false),
            has_died: AtomicBool::new(false),
            settings: settings.clone(),
            first_gid: gid,
            later_gid: PerProcess::new(),
        })
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} ({}, GID {})",
            self.properties.name,
            self.link_layer,
            gid::describe(&self.gid())
        )
    }
}

pub(super) fn has_peer_memory(sysfs: &Path) -> bool {
    PEER_MEMORY_MODULES
        .iter()
        .any(|module| sysfs.join(module).exists())
}

fn gid_table(context: &Context, port: u8, attributes: &ibv_port_attr) -> Vec<GidEntry> {
    let slots = (0..=u8::MAX).take(attributes.gid_tbl_len.max(0) as usize);
    slots.filter_map(|index| context.gid(port, index)).collect()
}

fn ports_of(device: braid_verbs::Listed) -> std::io::Result<Vec<(Found, Arc<Context>)>> {
    let context = device.context?;
    let limits = context.attributes()?;
    let port = |number| {
        let attributes = context.port(number).unwrap_or_default();
        let found = Found {
            device: device.name.clone(),
            number,
            ports_on_device: limits.phys_port_cnt,
            guid: limits.sys_image_guid,
            is_iwarp: context.is_iwarp(),
            gids: gid_table(&context, number, &attributes),
            attributes,
            sysfs: context.sysfs().to_owned(),
        };
        (found, context.clone())
    };
    Ok((1..=limits.phys_port_cnt).map(port).collect())
}

pub struct Inventory {
    pub usable: Vec<Arc<Port>>,
    /// Every port, usable or not.
    pub found: Vec<Found>,
    /// Why the settings or their state rule ports out.
    pub passed_over: Vec<String>,
    /// Why hardware could not be listed or opened.
    pub failures: Vec<String>,
    pub warnings: Vec<String>,
}

/// Returns the usable ports, and for all other RDMA hardware the reason that it is passed over.
pub fn find_ports(settings: &Arc<Settings>) -> (Vec<Arc<Port>>, Vec<String>) {
    let inventory = take_inventory(settings);
    for warning in &inventory.warnings {
        log::warn!("{warning}");
    }
    let reasons = [inventory.failures, inventory.passed_over].concat();
    (inventory.usable, reasons)
}

pub fn take_inventory(settings: &Arc<Settings>) -> Inventory {
    let mut failures = Vec::new();
    let devices = braid_verbs::list_devices().unwrap_or_else(|why| {
        let has_hardware = std::fs::read_dir("/sys/class/infiniband")
            .is_ok_and(|mut entries| entries.next().is_some());
        log::info!("no verbs: {why}");
        failures.extend(has_hardware.then(|| why.to_string()));
        Vec::new()
    });
    let opened = devices.into_iter().filter_map(|device| {
        let name = device.name.clone();
        ports_of(device)
            .inspect_err(|cause| failures.push(format!("cannot open {name}: {cause}")))
            .ok()
    });
    let (found, contexts): (Vec<_>, Vec<_>) = opened.flatten().unzip();

    let selection = survey::select(&found, settings);
    let ports = selection.chosen.into_iter().filter_map(|chosen| {
        let opened = Port::open(
            &contexts[chosen.found],
            found[chosen.found].number,
            chosen,
            settings,
        );
        opened
            .inspect_err(|why| failures.push(why.to_string()))
            .ok()
            .map(Arc::new)
    });
    Inventory {
        usable: ports.collect(),
        found,
        passed_over: selection.passed_over,
        failures,
        warnings: selection.warnings,
    }
}
