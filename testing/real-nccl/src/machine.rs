//! The machine that a rank believes it is on: GPUs, and NICs on their PCI switch or on others.

use std::fs;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::resource::{Resource, setrlimit};

const LINK: &str = r#"link_speed="32.0 GT/s PCIe" link_width="16""#;

pub const GPU_SWITCH: &str = "e0:00.0";

/// A NIC's port.
pub struct Nic {
    /// Its directory under `/sys/class`.
    pub class_path: String,
    /// Its PCI function, as in `e1:00.1`.
    pub function: &'static str,
    pub switch: String,
}

/// What NCCL would otherwise read from sysfs, for `NCCL_TOPO_FILE`.
pub fn topology(gpus: usize, nics: &[Nic], has_data_direct: bool) -> String {
    let function = |bus_id: &str, class: &str, vendor: &str, device: &str| {
        format!(
            r#"<pci busid="0000:{bus_id}" class="{class}" vendor="{vendor}" device="{device}" subsystem_vendor="{vendor}" subsystem_device="0x0001" {LINK}"#
        )
    };
    let card = |bus_id: &str| function(bus_id, "0x020700", "0x15b3", "0x1021") + "/>\n";
    let switch = |bus_id: &str, below: &str| {
        format!(
            "{}>\n{below}</pci>\n",
            function(bus_id, "0x060400", "0x15b3", "0x1979")
        )
    };
    // Where the stand-in says that it is.
    let gpu = |slot| function(&format!("f{slot}:00.0"), "0x030200", "0x10de", "0x2330") + "/>\n";
    let (near, far): (Vec<_>, Vec<_>) = nics.iter().partition(|nic| nic.switch == GPU_SWITCH);
    let direct = (0..nics.len()).filter(|_| has_data_direct);
    let mut near = String::from_iter(near.iter().map(|nic| card(nic.function)));
    near.extend(direct.map(|nth| card(&format!("d{nth:x}:00.0"))));
    format!(
        r#"<system version="1">
<cpu numaid="0" arch="x86_64" vendor="GenuineIntel" familyid="6" modelid="143">
{}{}</cpu>
</system>
"#,
        switch(GPU_SWITCH, &(String::from_iter((0..gpus).map(gpu)) + &near)),
        String::from_iter(
            far.iter()
                .map(|nic| switch(&nic.switch, &card(nic.function)))
        ),
    )
}

/// Lays out in `root` as much of sysfs as leads from each NIC to its PCI function, and shows a
/// peer-memory module.
pub fn build_sysfs(root: &Path, nics: &[Nic], has_peer_memory: bool) -> Result<()> {
    let (bus, module) = (
        root.join("bus/pci"),
        root.join("kernel/mm/memory_peers/nv_mem"),
    );
    for directory in [&bus, &module, &root.join("class")] {
        fs::create_dir_all(directory)?;
    }
    if has_peer_memory {
        fs::write(module.join("version"), "1.3\n")?;
    }
    for (number, nic) in nics.iter().enumerate() {
        let direct = root.join(&braid_soft_fabric::data_direct_path(number)[1..]);
        fs::create_dir_all(&direct)?;
        symlink(&bus, direct.join("subsystem"))?;
        let Nic {
            switch, function, ..
        } = nic;
        let function = root.join(format!("devices/pci0000:00/0000:{switch}/0000:{function}"));
        let entry = root.join("class").join(&nic.class_path);
        // Each rank's own NIC lies at the same place.
        if !function.exists() {
            fs::create_dir_all(&function)?;
            symlink(&bus, function.join("subsystem"))?;
        }
        fs::create_dir_all(&entry)?;
        symlink(&function, entry.join("device"))?;
    }
    Ok(())
}

/// Has the command see what [`build_sysfs`] made, in a mount namespace of its own. It needs root.
pub fn enter_sysfs(root: &Path, command: &mut Command) {
    let mounts = ["class", "kernel/mm"].map(|name| [root, "/sys".as_ref()].map(|to| to.join(name)));
    let none = None::<&str>;
    // SAFETY: these are system calls, and paths this short are copied to the stack.
    unsafe {
        command.pre_exec(move || {
            unshare(CloneFlags::CLONE_NEWNS)?;
            mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none)?;
            for [ours, real] in &mounts {
                mount(Some(ours), real, none, MsFlags::MS_BIND, none)?;
            }
            Ok(())
        })
    };
}

/// Sets the hard limit too, up to which NCCL would raise the soft one.
pub fn limit_descriptors(limit: u64, command: &mut Command) {
    // SAFETY: it is one system call.
    unsafe { command.pre_exec(move || Ok(setrlimit(Resource::RLIMIT_NOFILE, limit, limit)?)) };
}
