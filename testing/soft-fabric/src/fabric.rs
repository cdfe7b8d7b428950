//! A handle on a fabric: its creation, and changes while it runs.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use crate::config::invalid;
use crate::shared::{Device, GID_TABLE_LEN, Mapping, PortEvent, Shared};
use crate::{Config, Fault, Gid, GidType, Limits, LinkLayer, Placement, Rate};

/// The environment variable that names a fabric's file.
pub const FABRIC_VARIABLE: &str = "SOFT_FABRIC";

/// The addresses that a modelled GPU may claim, far from anything that Linux maps by itself. It
/// keeps their bytes one length of this range higher. See [`Fabric::set_peer_memory`].
pub const PEER_MEMORY: Range<usize> = 1 << 45..(1 << 45) + (1 << 37);

/// A fabric. The handle that created it removes its file when dropped.
///
/// Methods panic if given a path, device or GID index that does not exist.
pub struct Fabric {
    pub(crate) shared: Mapping,
    file: PathBuf,
    _remover: Option<Remover>,
    /// All that keeps a nameless fabric's file.
    _anchor: Option<File>,
}

struct Remover(PathBuf);

impl Drop for Remover {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

impl Fabric {
    /// Creates a fabric in a sparse file under `/dev/shm`, or the temporary directory if that is small.
    pub fn create(config: &Config) -> io::Result<Self> {
        config.check()?;
        let (file, remover) = new_file(&roomy_directory())?;
        let fabric = Self {
            shared: Mapping::create(&file)?,
            file: remover.0.clone(),
            _remover: Some(remover),
            _anchor: None,
        };
        let shared = &fabric.shared;
        shared.creator_pid.set(std::process::id());
        fabric.set_locked_memory_limit(None);
        if let Placement::Hash { seed } = config.placement {
            shared.places_by_hash.set(1);
            shared.hash_seed.set(seed);
        }
        shared.path_count.set(config.paths.len() as u32);
        for (index, path) in config.paths.iter().enumerate() {
            fabric.set_rate(index, path.rate);
            fabric.set_delay(index, path.delay);
            fabric.set_largest_packet(index, None);
        }
        shared.device_count.set(config.devices as u32);
        for device in 0..config.devices {
            fabric.set_link_layer(device, config.link_layer);
            fabric.set_mtu(device, 4096);
            fabric.set_dma_buf(device, true);
            fabric.set_card(device, device);
        }
        fabric.set_limits(config.limits);
        fabric.set_flush_delay(config.flush_delay);
        fabric.set_firmware_time(config.firmware_time);
        shared.magic.set(Shared::MAGIC);
        Ok(fabric)
    }

    /// As [`Self::create`], but its file has no name, so that even a kill leaves nothing behind.
    pub fn create_nameless(config: &Config) -> io::Result<Self> {
        let anchor = File::open(Self::create(config)?.file())?;
        let path = format!("/proc/{}/fd/{}", std::process::id(), anchor.as_raw_fd());
        Ok(Self {
            _anchor: Some(anchor),
            ..Self::open(path)?
        })
    }

    /// Opens the fabric that `SOFT_FABRIC` names.
    pub fn attach() -> io::Result<Self> {
        let file = std::env::var_os(FABRIC_VARIABLE).ok_or_else(|| {
            invalid(format!(
                "{FABRIC_VARIABLE} is not set; use `soft-fabric run`"
            ))
        })?;
        Self::open(file)
    }

    /// Opens the fabric in `file`.
    pub fn open(file: impl Into<PathBuf>) -> io::Result<Self> {
        let file = file.into();
        Ok(Self {
            shared: Mapping::open(&file)?,
            file,
            _remover: None,
            _anchor: None,
        })
    }

    /// The value for `SOFT_FABRIC`.
    pub fn file(&self) -> &Path {
        &self.file
    }

    /// The variables that put a child process on this fabric. `lib_dir` holds the stand-in
    /// library under libibverbs' names (see [`install_library`]), and goes in front of this
    /// process's `LD_LIBRARY_PATH`.
    pub fn env(&self, lib_dir: impl AsRef<Path>) -> [(&'static str, OsString); 2] {
        let lib_dir = lib_dir.as_ref();
        let mut search = std::path::absolute(lib_dir)
            .unwrap_or_else(|_| lib_dir.into())
            .into_os_string();
        if let Some(rest) = std::env::var_os("LD_LIBRARY_PATH").filter(|rest| !rest.is_empty()) {
            search.push(":");
            search.push(rest);
        }
        [
            (FABRIC_VARIABLE, self.file.clone().into()),
            ("LD_LIBRARY_PATH", search),
        ]
    }

    pub fn set_rate(&self, path: usize, rate: Rate) {
        self.shared.paths()[path]
            .bytes_per_second
            .set(rate.bytes_per_second);
    }

    /// Sets a path's one-way delay.
    pub fn set_delay(&self, path: usize, delay: Duration) {
        self.shared.paths()[path].delay_ns.set(nanoseconds(delay));
    }

    /// Breaks a path, or heals it with [`Fault::None`].
    pub fn set_fault(&self, path: usize, fault: Fault) {
        self.shared.paths()[path].set_fault(fault);
    }

    /// Of the next write on `path` that is longer than `bytes`, only that many land. The path
    /// then becomes [`Fault::Silent`].
    pub fn cut_next_write(&self, path: usize, bytes: u32) {
        self.shared.paths()[path].cut.set(u64::from(bytes) + 1);
    }

    /// Takes a device's port down or brings it up, and sends the event to every process. While
    /// it is down, only queue pairs that are connected to themselves work on it.
    pub fn set_port_up(&self, device: usize, up: bool) {
        if self.shared.devices()[device].set_trouble(Device::DOWN, !up) {
            self.shared
                .announce(device, if up { PortEvent::Up } else { PortEvent::Down });
        }
    }

    /// Has a port lose every packet while it still reports an active link, as behind a switch port
    /// in the wrong VLAN.
    pub fn set_port_silent(&self, device: usize, silent: bool) {
        self.shared.devices()[device].set_trouble(Device::SILENT, silent);
    }

    /// Reads one of the 32 entries of a device's GID table.
    pub fn gid(&self, device: usize, index: usize) -> Option<Gid> {
        self.shared.devices()[device].gid(index)
    }

    /// Fills or empties an entry, and sends the event to every process. Queue pairs that were
    /// connected through the old entry go silent.
    pub fn set_gid(&self, device: usize, index: usize, gid: Option<Gid>) {
        self.shared.devices()[device].set_gid(index, gid);
        self.shared.announce(device, PortEvent::GidChange);
    }

    /// Also starts the device's GID table afresh. Call it before any process looks at the device.
    pub fn set_link_layer(&self, device: usize, link_layer: LinkLayer) {
        let gids = first_gids(device, link_layer);
        let device = &self.shared.devices()[device];
        device.is_roce.set((link_layer == LinkLayer::Roce).into());
        for slot in 0..GID_TABLE_LEN {
            device.set_gid(slot, gids.get(slot).copied());
        }
    }

    /// Sets a port's active MTU: 256, 512, 1024, 2048 or, as at first, 4096 bytes.
    pub fn set_mtu(&self, device: usize, bytes: u32) {
        let code = (1..=5).find(|code| 128 << code == bytes);
        let code = code.unwrap_or_else(|| panic!("{bytes} bytes is not an MTU"));
        self.shared.devices()[device].mtu.set(code);
    }

    /// Makes a device a port of the card that has the device `first`: they report the same system
    /// image GUID. Call it before any process looks at the device.
    pub fn set_card(&self, device: usize, first: usize) {
        self.shared.devices()[device]
            .system_image
            .set(Device::guid(first));
    }

    /// Without it, `ibv_reg_dmabuf_mr` fails with `EOPNOTSUPP`. Devices start with it.
    pub fn set_dma_buf(&self, device: usize, supported: bool) {
        self.shared.devices()[device]
            .has_dma_buf
            .set(supported.into());
    }

    /// Has `ibv_reg_mr` take addresses in [`PEER_MEMORY`], as it does with a peer-memory module.
    pub fn set_peer_memory(&self, supported: bool) {
        self.shared.has_peer_memory.set(supported.into());
    }

    /// The ECE option bits that a device supports. With none, as at first, `ibv_query_ece` and
    /// `ibv_set_ece` fail with `EOPNOTSUPP`.
    pub fn set_ece(&self, device: usize, options: u32) {
        self.shared.devices()[device].ece_options.set(options);
    }

    /// The next `count` moves to RTR, in any process, fail with `errno` and change nothing.
    pub fn fail_next_connects(&self, count: u32, errno: i32) {
        self.shared.connect_errno.set(errno as u32);
        self.shared.failing_connects.set(count);
    }

    /// The next `count` RDMA reads that a device issues complete with `REM_OP_ERR`.
    pub fn fail_next_reads(&self, device: usize, count: u32) {
        self.shared.devices()[device].failing_reads.set(count);
    }

    /// A registration that takes its process's total above `bytes` fails with `ENOMEM`. As in the
    /// kernel, memory counts each time it is registered, and dma-bufs do not count.
    pub fn set_locked_memory_limit(&self, bytes: Option<u64>) {
        self.shared.locked_bytes.set(bytes.unwrap_or(u64::MAX));
    }

    /// Has a path drop packets with more payload than `bytes`, as a switch with a small MTU does.
    pub fn set_largest_packet(&self, path: usize, bytes: Option<u32>) {
        self.shared.paths()[path]
            .largest_packet
            .set(bytes.unwrap_or(u32::MAX));
    }

    /// Applies to objects created from now on.
    pub fn set_limits(&self, limits: Limits) {
        self.shared.set_limits(limits);
    }

    /// See [`Config::flush_delay`].
    pub fn set_flush_delay(&self, delay: Duration) {
        self.shared.flush_delay_ns.set(nanoseconds(delay));
    }
}

/// Makes `lib_dir` fit for [`Fabric::env`], by linking libibverbs' and libmlx5's names in it to
/// `library`, a built `libsoft_fabric.so`. Several processes may do so at once.
pub fn install_library(library: &Path, lib_dir: &Path) -> io::Result<()> {
    let library = library.canonicalize().map_err(|error| {
        io::Error::new(
            error.kind(),
            format!("cannot find {}: {error}", library.display()),
        )
    })?;
    fs::create_dir_all(lib_dir)?;
    for name in [
        "libibverbs.so.1",
        "libibverbs.so",
        "libmlx5.so.1",
        "libmlx5.so",
    ] {
        let link = lib_dir.join(unique_name());
        symlink(&library, &link)?;
        fs::rename(link, lib_dir.join(name))?;
    }
    Ok(())
}

/// Capped at some years, so that sums of times cannot overflow.
pub(crate) fn nanoseconds(duration: Duration) -> u64 {
    duration.as_nanos().min(1 << 58) as u64
}

fn unique_name() -> String {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    format!(
        "soft-fabric-{}-{}",
        std::process::id(),
        COUNT.fetch_add(1, Ordering::Relaxed)
    )
}

/// Containers often have a `/dev/shm` of 64 MiB, and filling it would end in SIGBUS.
fn roomy_directory() -> PathBuf {
    const ENOUGH: u128 = 1 << 30;
    let mut space = std::mem::MaybeUninit::<libc::statvfs>::uninit();
    // SAFETY: the struct is read only once the call has filled it.
    let is_roomy = unsafe {
        libc::access(c"/dev/shm".as_ptr(), libc::W_OK) == 0
            && libc::statvfs(c"/dev/shm".as_ptr(), space.as_mut_ptr()) == 0
            && u128::from(space.assume_init().f_bavail) * u128::from(space.assume_init().f_frsize)
                >= ENOUGH
    };
    if is_roomy {
        "/dev/shm".into()
    } else {
        std::env::temp_dir()
    }
}

fn new_file(directory: &Path) -> io::Result<(File, Remover)> {
    loop {
        let path = directory.join(unique_name());
        match File::options()
            .read(true)
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&path)
        {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            result => return result.map(|file| (file, Remover(path))),
        }
    }
}

fn first_gids(device: usize, link_layer: LinkLayer) -> Vec<Gid> {
    const LOOPBACK_INTERFACE: u32 = 1;
    let link_local = Ipv6Addr::from_bits(0xfe80 << 112 | u128::from(Device::guid(device)));
    if link_layer == LinkLayer::InfiniBand {
        return vec![Gid {
            address: link_local,
            kind: GidType::InfiniBand,
            interface: 0,
        }];
    }
    let ipv4 = Ipv4Addr::new(192, 0, 2, device as u8 + 1).to_ipv6_mapped();
    [link_local, ipv4]
        .into_iter()
        .flat_map(|address| {
            [GidType::RoceV1, GidType::RoceV2].map(|kind| Gid {
                address,
                kind,
                interface: LOOPBACK_INTERFACE,
            })
        })
        .collect()
}
