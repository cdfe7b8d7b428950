//! The devices as a host numbers them.
//!
//! Up to v8 a host sees a card's ports already fused. From v9 on it sees each port, followed by
//! the devices that it has asked to be fused.

use std::ffi::{CString, c_int};
use std::sync::{Mutex, OnceLock};

use braid::{
    Error, ErrorKind, MAX_GROUP, MAX_MESSAGE, Network, Properties, Result, Transport, lock,
};
use braid_abi::slots::Members;
use braid_abi::{Logger, Status, memory, v12};

use crate::guard::{guard, invalid, output};
use crate::handles::MAX_COMMS;

/// Hosts keep device numbers in seven bits.
const MAX_DEVICES: usize = 128;

static NETWORK: OnceLock<Network> = OnceLock::new();

static FUSED: Mutex<Fused> = Mutex::new(Fused {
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
    Cards,
    Ports,
}

impl Numbering {
    pub const fn of(version: u8) -> Self {
        if version < 9 {
            Self::Cards
        } else {
            Self::Ports
        }
    }

    fn all(self, network: &Network, even_unlisted: bool) -> Result<Vec<usize>> {
        if self == Self::Cards {
            static CARDS: OnceLock<Result<Vec<usize>>> = OnceLock::new();
            return CARDS.get_or_init(|| network.cards()).clone();
        }
        let fused = lock(&FUSED);
        let listed = fused
            .devices
            .iter()
            .filter(|_| fused.listed || even_unlisted);
        Ok((0..network.physical_devices())
            .chain(listed.copied())
            .collect())
    }

    /// The network's number for one of the host's.
    pub fn resolve(self, device: c_int) -> Result<(&'static Network, usize)> {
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

/// Trouble is logged and leaves no devices, because some hosts crash if `init` fails.
/// `is_first` says that no other communicator is using the plugin.
pub fn open(logger: Option<Logger>, is_first: bool) {
    let _ = guard(|| {
        crate::logger::install(logger);
        let mut fused = lock(&FUSED);
        fused.listed &= !is_first;
        if NETWORK.get().is_none() {
            let network = Network::open()?;
            NETWORK.get_or_init(|| network);
        }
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
        match network.fuse(&members?)? {
            Some(made) => *device = list(made, network.physical_devices())? as c_int,
            None => allowed = false,
        }
        Ok(())
    });
    // The user's own choice draws no warning.
    if allowed {
        status
    } else {
        Status::INVALID_USAGE
    }
}

fn list(made: usize, physical: usize) -> Result<usize> {
    if made < physical {
        return Ok(made);
    }
    let mut fused = lock(&FUSED);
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
    static KEPT: Mutex<Vec<CString>> = Mutex::new(Vec::new());
    let mut kept = lock(&KEPT);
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
    Ok(v12::Properties {
        name: kept(&found.name),
        pci_path: found.pci_path.as_deref().map_or(std::ptr::null(), kept),
        guid: found.guid,
        ptr_support: memory::HOST
            | bit(found.peer_memory, memory::GPU)
            | bit(found.dma_buf, memory::DMA_BUF),
        reg_is_global: (network.transport() == Transport::Verbs).into(),
        force_flush: 0,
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
