//! Open RDMA ports.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use braid_verbs::sys::*;
use braid_verbs::{Context, Domain, GidEntry, GidType, Route};

use super::Vendor;

use super::neighbours::Neighbours;
use super::survey::{self, Chosen, Found, LinkLayer};
use super::{Gpus, Properties, gid};
use crate::error::{Doing, Result, error};
use crate::locks::PerProcess;
use crate::settings::Settings;

pub struct Port {
    pub properties: Properties,
    pub domain: Arc<Domain>,
    pub number: u8,
    pub link_layer: LinkLayer,
    pub route: Route,
    pub gpus: Gpus,
    pub limits: ibv_device_attr,
    pub neighbours: Neighbours,
    pub vendor: Vendor,
    /// Counts events that changed the port's state or addresses.
    pub changes: AtomicU64,
    /// By the last event, or the last query since.
    pub is_down: AtomicBool,
    /// The device has had a fatal error, or has been removed.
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

    pub fn gid(&self) -> GidEntry {
        self.later_gid.lock().unwrap_or(self.first_gid)
    }

    pub fn is_roce_v2(&self) -> bool {
        self.gid().kind == Some(GidType::RoceV2)
    }

    /// Its GID, as last seen.
    pub fn ip(&self) -> IpAddr {
        gid::ip(&self.gid())
    }

    /// Its packets can reach the same peers, and its registrations the same memory.
    pub fn can_stand_in_for(&self, own: &Self) -> bool {
        let is_same =
            Arc::ptr_eq(self.domain.context(), own.domain.context()) && self.number == own.number;
        let kind = |port: &Self| {
            (
                port.link_layer,
                port.route,
                port.gid().kind,
                port.ip().is_ipv4(),
            )
        };
        !is_same && kind(self) == kind(own)
    }

    /// For when events may have been missed. It may wait for firmware.
    pub fn look_again(&self) {
        let attributes = self.domain.context().port(self.number);
        let is_active = attributes.is_ok_and(|it| it.state == IBV_PORT_ACTIVE);
        (self.is_down).store(!is_active || self.is_dead(), Ordering::Relaxed);
    }

    /// As `has_died`, even before the event has come. It may wait for firmware.
    pub fn is_dead(&self) -> bool {
        if self.domain.context().is_removed() {
            self.has_died.store(true, Ordering::Relaxed);
        }
        self.has_died.load(Ordering::Relaxed)
    }

    pub fn address(&self) -> Result<PortAddress> {
        let name = &self.properties.name;
        let context = self.domain.context();
        let attributes = context
            .port(self.number)
            .doing(format_args!("query {name}"))?;
        if attributes.state != IBV_PORT_ACTIVE || self.has_died.load(Ordering::Relaxed) {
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
        gpus: Gpus,
        settings: &Arc<Settings>,
    ) -> Result<Self> {
        let Chosen {
            mut properties,
            link_layer,
            route,
            gid,
            ..
        } = chosen;
        let first_gid = gid.map_err(|why| error!(System, "{why}"))?;
        let limits = context
            .attributes()
            .doing(format_args!("query {}", properties.name))?;
        let domain = Domain::new(context).doing(format_args!("use {}", properties.name))?;
        properties.peer_memory = gpus.peer_memory;
        properties.dma_buf = domain.supports_dma_buf(route);
        Ok(Self {
            properties,
            domain,
            number,
            link_layer,
            route,
            gpus,
            limits,
            neighbours: Neighbours::new(),
            vendor: Vendor::of(limits.vendor_id),
            changes: AtomicU64::new(0),
            is_down: AtomicBool::new(false),
            has_died: AtomicBool::new(false),
            settings: settings.clone(),
            first_gid,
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

fn gid_table(context: &Context, port: u8, attributes: &ibv_port_attr) -> Vec<GidEntry> {
    let slots = (0..=u8::MAX).take(attributes.gid_tbl_len.max(0) as usize);
    slots.filter_map(|index| context.gid(port, index)).collect()
}

fn ports_of(device: braid_verbs::Listed) -> std::io::Result<Vec<(Found, Arc<Context>)>> {
    let context = device.context?;
    let limits = context.attributes()?;
    // The kernel may name the function and yet refuse to register through it.
    let can_register =
        || Domain::new(&context).is_ok_and(|it| it.supports_dma_buf(Route::DataDirect));
    let direct_path = context.data_direct_path().filter(|_| can_register());
    let port = |number| {
        let queried = context.port(number);
        let failure = queried.as_ref().err().map(ToString::to_string);
        let attributes = queried.unwrap_or_default();
        let found = Found {
            device: device.name.clone(),
            number,
            has_siblings: true,
            vendor: Vendor::of(limits.vendor_id),
            guid: limits.sys_image_guid,
            is_iwarp: context.is_iwarp(),
            gids: gid_table(&context, number, &attributes),
            attributes,
            failure,
            direct_path: direct_path.clone(),
            sysfs: context.sysfs().to_owned(),
        };
        (found, context.clone())
    };
    let mut ports = Vec::from_iter((1..=limits.phys_port_cnt).map(port));
    let is_single = ports.len() == 1;
    let all = ports.iter_mut().map(|(found, _)| found);
    let mut live = all.filter(|it| is_single || it.attributes.state == IBV_PORT_ACTIVE);
    if let (Some(only), None) = (live.next(), live.next()) {
        only.has_siblings = false;
    }
    Ok(ports)
}

/// A device in net_ib's order.
pub struct Listed {
    /// Its place among what was found.
    pub found: usize,
    pub properties: Properties,
    pub port: Result<Arc<Port>>,
}

impl Listed {
    /// As NCCL is shown it. Its speed keeps NCCL off an unusable port, but only under a name of its
    /// own: NCCL keeps the first speed that it hears for a name, and its GIN lists the ports first.
    pub fn offered(&self) -> Properties {
        let mut properties = self.properties.clone();
        if self.port.is_err() {
            properties.name += "_unusable";
            properties.megabits = 1;
        }
        properties
    }
}

#[derive(Default)]
pub struct Inventory {
    pub listed: Vec<Listed>,
    /// Every port, usable or not.
    pub found: Vec<Found>,
    /// Why the settings or their state keep ports off the list, by their places in `found`.
    pub passed_over: Vec<(usize, String)>,
    /// Why hardware could not be listed or opened.
    pub failures: Vec<String>,
    pub warnings: Vec<String>,
    pub gpus: Gpus,
}

impl Inventory {
    pub fn usable(&self) -> impl Iterator<Item = &Arc<Port>> {
        self.listed.iter().flat_map(|it| &it.port)
    }

    /// Why each port that is meant to work does not.
    pub fn troubles(&self) -> Vec<String> {
        let unusable = self.listed.iter().filter_map(|it| it.port.as_ref().err());
        (self.failures.iter().cloned())
            .chain(unusable.map(ToString::to_string))
            .collect()
    }

    pub fn losses(&self, settings: &Settings) -> Vec<super::Loss> {
        let ports = Vec::from_iter(self.usable().map(|port| &port.properties));
        super::losses(&ports, self.gpus, settings)
    }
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
    let gpus = Gpus::find("/".as_ref(), settings);
    let open = |chosen: Chosen| {
        let (place, properties) = (chosen.found, chosen.properties.clone());
        let port = Port::open(
            &contexts[place],
            found[place].number,
            chosen,
            gpus,
            settings,
        );
        Listed {
            found: place,
            properties,
            port: port.map(Arc::new),
        }
    };
    Inventory {
        listed: selection.chosen.into_iter().map(open).collect(),
        gpus,
        found,
        passed_over: selection.passed_over,
        failures,
        warnings: selection.warnings,
    }
}
