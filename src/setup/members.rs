//! Chooses the transport and its ports or interfaces, and says what is left out or lost.

use std::sync::Arc;

use crate::device::{Feature, Interface, Inventory, take_inventory};
use crate::machine::host_name;
use crate::runtime::Member;
use crate::settings::{Settings, Transport};

pub fn find_members(
    settings: &Arc<Settings>,
    interfaces: Vec<Interface>,
) -> (Transport, Vec<Member>) {
    let tries_verbs = settings.transport != Some(Transport::Tcp) && !settings.verbs_disabled;
    let inventory = match tries_verbs {
        true => take_inventory(settings),
        false => Inventory::default(),
    };
    inventory.warnings.iter().for_each(|it| log::warn!("{it}"));
    let has_ports = inventory.usable().next().is_some();
    let passed_over = inventory.passed_over.iter().map(|(_, why)| why.clone());
    let reasons = Vec::from_iter(inventory.troubles().into_iter().chain(passed_over)).join("; ");
    let transport = settings.transport.unwrap_or(match has_ports {
        true => Transport::Verbs,
        false => Transport::Tcp,
    });
    let Some(first) = interfaces.first() else {
        log::warn!(
            "no running IP interface fits NCCL_SOCKET_IFNAME and NCCL_SOCKET_FAMILY, so there are no devices"
        );
        return (transport, Vec::new());
    };

    if transport == Transport::Tcp {
        if !reasons.is_empty() {
            // Whatever NCCL_DEBUG is: the job would run, many times slower, and nobody would know why.
            let line = format!(
                "braid: {} has RDMA hardware but is using TCP: {reasons}\n",
                host_name()
            );
            let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
        }
        let member = |(index, interface)| Member::new(index, interface, None);
        return (
            transport,
            interfaces.into_iter().enumerate().map(member).collect(),
        );
    } else if has_ports {
        return (transport, of_ports(inventory, first, settings));
    }
    match reasons.as_str() {
        _ if settings.verbs_disabled => {
            log::warn!("NCCL_BRAID_TRANSPORT is verbs, but NCCL_IB_DISABLE is set")
        }
        "" => log::warn!(
            "NCCL_BRAID_TRANSPORT is verbs, but there is no RDMA device or no libibverbs"
        ),
        why => log::warn!("NCCL_BRAID_TRANSPORT is verbs, but no port is usable: {why}"),
    }
    (transport, Vec::new())
}

fn of_ports(inventory: Inventory, interface: &Interface, settings: &Settings) -> Vec<Member> {
    inventory
        .troubles()
        .iter()
        .for_each(|why| log::warn!("{why}"));
    (inventory.passed_over.iter()).for_each(|(_, why)| log::info!("passed over: {why}"));
    for loss in inventory.losses(settings) {
        let level = match loss.feature {
            Feature::Failover => log::Level::Info,
            // Any other host says for itself whether it uses GPU memory.
            _ if settings.nccl_release.is_none() => log::Level::Info,
            _ => log::Level::Warn,
        };
        log::log!(level, "{}. {}", loss.summary, loss.remedy);
    }
    let listed = inventory.listed.into_iter();
    let numbered = listed.filter(|it| it.port.is_ok() || settings.nccl_release.is_some());
    let members = numbered
        .enumerate()
        .map(|(index, it)| match it.port.clone() {
            Ok(port) => Member::new(index, interface.clone(), Some(port)),
            Err(why) => Member::unusable(index, interface.clone(), it.offered(), why),
        });
    members.collect()
}
