//! The devices as a host numbers them.
//!
//! The numbering follows that of NCCL's own transports, which has changed between its releases.

use std::ffi::{CString, c_int};

use braid::{
    Error, ErrorKind, Inherited, MAX_GROUP, MAX_MESSAGE, Network, PerProcess, Properties, Result,
    Transport,
};
use braid_abi::slots::Members;
use braid_abi::{Logger, Status, memory, v12};
use log::Level;
use once_cell::race::OnceBox;

use crate::guard::{guard, invalid, output};
use crate::handles::MAX_COMMS;
use crate::host::Host;

/// Hosts keep device numbers in seven bits.
const MAX_DEVICES: usize = 128;

static NETWORK: OnceBox<Network> = OnceBox::new();

/// Opening is too slow to hold up a fork.
static OPENING: PerProcess<()> = PerProcess::new();

static HOST: Inherited<Host> = Inherited::new(Host::UNKNOWN);

static FUSED: Inherited<Fused> = Inherited::new(Fused {
    devices: Vec::new(),
    listed: false,
});

/// The library is never unloaded, but a host that has unloaded it starts afresh and takes all that
/// `devices` counts for ports. One that has not goes on using the numbers that it has. So when all
/// communicators have gone, fused devices are no longer counted, but last until the host fuses anew.
struct Fused {
    devices: Vec<usize>,
    listed: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Numbering {
    /// Up to v7: each port, though a connection on one uses its whole card.
    PortsOfCards,
    /// v8: each card, with its ports fused.
    Cards,
    /// From v9 on: each port, then the devices that the host has asked to be fused.
    Ports,
}

impl Numbering {
    pub const fn of(version: u8) -> Self {
        match version {
            ..8 => Self::PortsOfCards,
            8 => Self::Cards,
            _ => Self::Ports,
        }
    }

    fn all(self, network: &Network, even_unlisted: bool) -> Result<Vec<usize>> {
        let ports = 0..network.physical_devices();
        match self {
            Self::PortsOfCards => return Ok(ports.collect()),
            Self::Cards => return cards(network),
            Self::Ports => {}
        }
        let host = *HOST.lock();
        let fused = FUSED.lock();
        // Interfaces that were all fused alone keep their numbers, as under the socket transport.
        let adds_nothing = network.transport() == Transport::Tcp
            && host.fuses_every_port == Some(true)
            && fused.devices.iter().all(|device| ports.contains(device));
        let is_shown = even_unlisted || fused.listed && !adds_nothing;
        let listed = fused.devices.iter().filter(|_| is_shown);
        Ok(ports.chain(listed.copied()).collect())
    }

    /// The network's number for the device that carries connections on one of the host's.
    pub fn carrier(self, device: c_int) -> Result<(&'static Network, usize)> {
        let (network, shown) = self.resolve(device)?;
        if self == Self::PortsOfCards {
            for card in cards(network)? {
                if network.properties(card)?.members.contains(&shown) {
                    return Ok((network, card));
                }
            }
        }
        Ok((network, shown))
    }

    /// The network's number for one of the host's.
    fn resolve(self, device: c_int) -> Result<(&'static Network, usize)> {
        let network = NETWORK
            .get()
            .ok_or_else(|| Error::new(ErrorKind::InvalidUsage, "init has not found any device"))?;
        let all = self.all(network, true)?;
        let found = all.get(device as usize).ok_or_else(|| {
            invalid(format_args!(
                "there is no device {device}, only {}",
                all.len()
            ))
        })?;
        Ok((network, *found))
    }
}

fn cards(network: &Network) -> Result<Vec<usize>> {
    static CARDS: OnceBox<Result<Vec<usize>>> = OnceBox::new();
    CARDS.get_or_init(|| Box::new(network.cards())).clone()
}

/// Trouble is logged and leaves no devices, because some hosts crash if `init` fails.
/// `is_first` says whether no other communicator is using the plugin.
pub fn open(host: Host, logger: Option<Logger>, is_first: impl FnOnce() -> bool) {
    let _ = guard(|| {
        crate::logger::install(logger);
        *HOST.lock() = host;
        let _one_at_a_time = OPENING.lock();
        let is_first = is_first();
        FUSED.lock().listed &= !is_first;
        NETWORK.get_or_try_init(|| Network::open_for(host.release).map(Box::new))?;
        Ok(())
    });
}

pub unsafe extern "C" fn count<const VERSION: u8>(count: *mut c_int) -> Status {
    guard(|| {
        // SAFETY: the host passes a place for the count, or null.
        let count = unsafe { output(count, 0) }?;
        if let Some(network) = NETWORK.get() {
            *count = Numbering::of(VERSION).all(network, false)?.len() as c_int;
        }
        Ok(())
    })
}

pub unsafe extern "C" fn fuse<const MOST: usize>(
    device: *mut c_int,
    members: *mut Members<MOST>,
) -> Status {
    let mut allowed = true;
    let status = guard(|| {
        // SAFETY: the host passes a place for the number and its list of members, or null.
        let (device, members) = unsafe { (output(device, -1)?, members.as_ref()) };
        let members = members.and_then(|members| members.devices.get(..members.count as usize));
        let members = members
            .filter(|members| !members.is_empty())
            .ok_or_else(|| invalid(format_args!("expected 1 to {MOST} devices to fuse")))?;
        let (network, _) = Numbering::Ports.resolve(members[0])?;
        let members: Result<Vec<_>> = members
            .iter()
            .map(|&member| Ok(Numbering::Ports.resolve(member)?.1))
            .collect();
        match number_for(network, &members?)? {
            Some(number) => *device = number as c_int,
            None => allowed = false,
        }
        Ok(())
    });
    // The host goes on with the members, so a refusal draws no warning.
    if allowed {
        status
    } else {
        Status::INVALID_USAGE
    }
}

/// Fuses them, and gives the host's number for the result. `None` refuses.
fn number_for(network: &Network, members: &[usize]) -> Result<Option<usize>> {
    let host = *HOST.lock();
    let physical = network.physical_devices();
    let first = network.properties(members[0])?;
    let made = if host.is_nccl && members.len() > 1 && first.pci_path.is_none() {
        let level = if host.insists {
            Level::Warn
        } else {
            Level::Info
        };
        let name = first.name;
        log::log!(
            level,
            "not fusing devices with {name}, since NCCL would lose one that has no PCI parent"
        );
        None
    } else {
        network.fuse(members)?
    };
    match made {
        Some(port) if port < physical && !host.may_fuse_every_port() => Ok(Some(port)),
        Some(made) => list(made, physical).map(Some),
        // At a refusal 2.25 gives up too, and 2.26 loses its first port. So each member is added
        // alone, which serves because NCCL goes by the count of devices and not by this number.
        None if host.insists || host.may_fuse_every_port() => {
            let mut numbers = members.iter().map(|&member| list(member, physical));
            numbers.try_fold(None, |first, number| Ok(first.or(Some(number?))))
        }
        None => Ok(None),
    }
}

fn list(made: usize, physical: usize) -> Result<usize> {
    let mut fused = FUSED.lock();
    if !std::mem::replace(&mut fused.listed, true) {
        fused.devices.clear();
    }
    let place = fused
        .devices
        .iter()
        .position(|&known| known == made)
        .unwrap_or(fused.devices.len());
    if physical + place >= MAX_DEVICES {
        return Err(Error::new(
            ErrorKind::InvalidUsage,
            format_args!("there are already {MAX_DEVICES} devices"),
        ));
    } else if place == fused.devices.len() {
        fused.devices.push(made);
    }
    Ok(physical + place)
}

/// Strings that the host may keep.
fn kept(text: &str) -> *const std::ffi::c_char {
    static KEPT: Inherited<Vec<CString>> = Inherited::new(Vec::new());
    let mut kept = KEPT.lock();
    let place = kept
        .iter()
        .position(|known| known.as_bytes() == text.as_bytes())
        .unwrap_or_else(|| {
            kept.push(CString::new(text).unwrap_or_default());
            kept.len() - 1
        });
    kept[place].as_ptr()
}

/// The newest form, of which every older one is a part.
pub fn describe(version: u8, device: c_int) -> Result<v12::Properties> {
    let (network, device) = Numbering::of(version).resolve(device)?;
    let found: Properties = network.properties(device)?;
    let bit = |present: bool, bit: c_int| if present { bit } else { 0 };
    let id = |id: Option<u16>| id.map_or(-1, |id| id as i16);
    let pci_path = match HOST.lock().may_fuse_every_port() {
        true => &found.function_path,
        false => &found.pci_path,
    };
    Ok(v12::Properties {
        name: kept(&found.name),
        pci_path: pci_path.as_deref().map_or(std::ptr::null(), kept),
        guid: found.guid,
        ptr_support: memory::HOST
            | bit(found.peer_memory, memory::GPU)
            | bit(found.dma_buf, memory::DMA_BUF),
        reg_is_global: (network.transport() == Transport::Verbs).into(),
        force_flush: found.must_flush.into(),
        speed: found.megabits as c_int,
        port: found.port as c_int,
        latency: 0.0,
        max_comms: MAX_COMMS as c_int,
        max_recvs: MAX_GROUP as c_int,
        net_device_type: 0,
        net_device_version: 0,
        members: Members {
            count: found.members.len() as c_int,
            devices: std::array::from_fn(|index| {
                found
                    .members
                    .get(index)
                    .map_or(0, |&member| member as c_int)
            }),
        },
        max_p2p_bytes: MAX_MESSAGE,
        max_coll_bytes: MAX_MESSAGE,
        max_multi_request_size: 1,
        rail_id: id(found.rail),
        plane_id: id(found.plane),
    })
}
