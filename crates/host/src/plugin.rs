//! Loading and initialising a plugin, and listing its devices.

use std::ffi::{c_int, c_void};
use std::path::Path;

use braid_abi::inspect::KillLane;
use braid_abi::{v8, v12};

use crate::error::{check, written_int};
use crate::ffi::STALE_INT;
use crate::ffi::{garbage, open, symbol, text};
use crate::inspect::KILL_LANE;
use crate::table::on_table;
use crate::{Error, Inspect, Nccl, Result, Table, log};

/// An initialised plugin. It stays loaded and initialised until the process ends.
#[derive(Clone, Copy)]
pub struct Plugin {
    pub(crate) table: Table,
    /// What a v12 `init` returned.
    pub(crate) context: *mut c_void,
    pub(crate) inspect: Inspect,
    pub(crate) kill_lane: Option<KillLane>,
}

// SAFETY: hosts use one context from many threads.
unsafe impl Send for Plugin {}
// SAFETY: as above.
unsafe impl Sync for Plugin {}

#[derive(Clone, Debug, PartialEq)]
pub struct Properties {
    pub name: String,
    pub pci_path: Option<String>,
    pub guid: u64,
    pub ptr_support: c_int,
    pub reg_is_global: c_int,
    /// Mbit/s.
    pub speed: c_int,
    pub port: c_int,
    /// Microseconds.
    pub latency: f32,
    pub max_comms: c_int,
    pub max_recvs: c_int,
    pub net_device_type: c_int,
    pub net_device_version: c_int,
}

impl Plugin {
    /// Opens a library as NCCL does and initialises its newest table that this crate knows. Of NCCL
    /// itself, that is net_ib.
    ///
    /// # Safety
    /// The library's code runs in this process and must keep the plugin contract.
    pub unsafe fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        // SAFETY: the caller vouches for the library, which is never closed, and these symbols have
        // these types.
        unsafe {
            let library = &*open(path)?;
            let table = symbol(library, "ncclNetPlugin_v12")
                .map(Table::V12)
                .or_else(|| symbol(library, "ncclNetPlugin_v8").map(Table::V8));
            let Some(table) = table else {
                return match Nccl::load(path) {
                    Err(Error::Missing(_)) => Err(Error::Load(format!(
                        "{} exports neither ncclNetPlugin_v8 nor ncclNetPlugin_v12",
                        path.display()
                    ))),
                    nccl => nccl?.transport(Nccl::NET_IB),
                };
            };
            Ok(Self {
                kill_lane: symbol(library, KILL_LANE),
                ..Self::new(table, Inspect::find(library))?
            })
        }
    }

    /// Initialises a table that is already in memory, with [`log`]'s logger.
    ///
    /// # Safety
    /// The functions must keep the plugin contract, and all belong to one plugin.
    pub unsafe fn new(table: Table, inspect: Inspect) -> Result<Self> {
        let logger = Some(log::logger());
        let mut context = std::ptr::null_mut();
        // SAFETY: the caller vouches for the table. The configuration lives as long as the context.
        let status = unsafe {
            match table {
                Table::V8(table) => (table.init)(logger),
                Table::V12(table) => {
                    static mut CONFIG: v12::Config = v12::Config { traffic_class: -1 };
                    (table.init)(&mut context, 1, &raw mut CONFIG, logger, None)
                }
            }
        };
        check("init", status)?;
        Ok(Self {
            table,
            context,
            inspect,
            kill_lane: None,
        })
    }

    /// Adds `braidKillLane` to a plugin from [`Plugin::new`].
    ///
    /// # Safety
    /// The function must belong to this plugin.
    pub unsafe fn with_kill_lane(self, kill_lane: KillLane) -> Self {
        Self {
            kill_lane: Some(kill_lane),
            ..self
        }
    }

    pub fn can_kill_lanes(&self) -> bool {
        self.kill_lane.is_some()
    }

    pub fn table(&self) -> Table {
        self.table
    }

    /// The raw table, if it is a v8 one.
    pub fn v8(&self) -> Option<&'static v8::Table> {
        match self.table {
            Table::V8(table) => Some(table),
            Table::V12(_) => None,
        }
    }

    /// The raw inspect functions.
    pub fn inspect(&self) -> &Inspect {
        &self.inspect
    }

    pub fn name(&self) -> String {
        // SAFETY: a table's name is a C string.
        unsafe { text(on_table!(self.table, table => table.name)) }.unwrap_or_default()
    }

    pub fn devices(&self) -> Result<c_int> {
        let mut count = STALE_INT;
        // SAFETY: the output is valid.
        let status = unsafe { on_table!(self.table, table => (table.devices)(&mut count)) };
        check("devices", status)?;
        written_int("devices", "the count", count)
    }

    /// Makes one device of up to eight, and returns its number.
    pub fn fuse(&self, devices: &[c_int]) -> Result<c_int> {
        let call = "makeVDevice";
        let Table::V12(v12::Table {
            make_v_device: Some(make),
            ..
        }) = self.table
        else {
            return Err(Error::Missing(call));
        };
        let mut members = v12::Members {
            count: devices.len() as c_int,
            devices: [0; 8],
        };
        members.devices[..devices.len()].copy_from_slice(devices);
        let mut device = STALE_INT;
        // SAFETY: both pointers are valid.
        check(call, unsafe { make(&mut device, &mut members) })?;
        written_int(call, "the device", device)
    }

    /// Numbers that the plugin does not write come back as `0xa5` bytes.
    pub fn properties(&self, device: c_int) -> Result<Properties> {
        let call = "getProperties";
        // SAFETY: any bytes are valid properties, and the names are read only once written.
        unsafe {
            on_table!(self.table, table => {
                let mut raw = garbage();
                check(call, (table.get_properties)(device, &mut raw))?;
                if raw.name == garbage() || raw.pci_path == garbage() {
                    return Err(Error::Contract { call, output: "name or pciPath" });
                }
                Ok(Properties {
                    name: text(raw.name).unwrap_or_default(),
                    pci_path: text(raw.pci_path),
                    guid: raw.guid,
                    ptr_support: raw.ptr_support,
                    reg_is_global: raw.reg_is_global,
                    speed: raw.speed,
                    port: raw.port,
                    latency: raw.latency,
                    max_comms: raw.max_comms,
                    max_recvs: raw.max_recvs,
                    net_device_type: raw.net_device_type,
                    net_device_version: raw.net_device_version,
                })
            })
        }
    }
}
