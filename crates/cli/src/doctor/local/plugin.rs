//! Whether the host would find braid's library, and use it.

use std::ffi::{CStr, CString, c_char};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::Host;
use super::environment::Environment;
use crate::doctor::finding::{Finding, Kind, Severity};
use crate::env::{hosts, library};

const OUR_NAME: &str = "braid";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Library {
    pub path: String,
    /// The name in its table.
    pub name: String,
    /// The version of its newest table.
    pub table: u32,
}

/// Opens a library as the host does, and calls nothing in it.
pub fn open(file: &str) -> Result<Library, String> {
    let file = CString::new(file).map_err(|_| "the name has a NUL".to_owned())?;
    // SAFETY: the user's jobs load this library too. It is never closed, and every table starts
    // with a pointer to its name.
    unsafe {
        let text = |text: *const c_char| match text.is_null() {
            true => String::new(),
            false => CStr::from_ptr(text).to_string_lossy().into_owned(),
        };
        let library = libc::dlopen(file.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL);
        if library.is_null() {
            return Err(text(libc::dlerror()));
        }
        let newest = (6..=12).rev().find_map(|version| {
            let symbol = CString::new(format!("ncclNetPlugin_v{version}")).ok()?;
            let table = libc::dlsym(library, symbol.as_ptr());
            (!table.is_null()).then_some((version, table))
        });
        let (version, table) =
            newest.ok_or_else(|| format!("{file:?} has no ncclNetPlugin table"))?;
        let mut place: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(table, &mut place);
        Ok(Library {
            path: text(place.dli_fname),
            name: text(*table.cast()),
            table: version,
        })
    }
}

type Open<'a> = &'a dyn Fn(&str) -> Result<Library, String>;

/// Returns the plugins that load, in the host's order, and why each other does not.
fn load(host: Host, items: Option<&str>, open: Open) -> (Vec<Library>, Vec<String>) {
    let stem = host.stem();
    let attempts: Vec<_> = match items {
        None => vec![open(&format!("lib{stem}-net.so"))],
        Some(none) if none.eq_ignore_ascii_case("none") => Vec::new(),
        Some(items) => {
            let attempt = |item: &str| {
                open(item).or_else(|as_given| {
                    let is_file = item.contains('/') || item.contains(".so");
                    let short = open(&format!("lib{stem}-net-{item}.so"));
                    short.map_err(|as_short| if is_file { as_given } else { as_short })
                })
            };
            items
                .split(',')
                .filter(|item| !item.is_empty())
                .map(attempt)
                .collect()
        }
    };
    let failures = attempts.iter().filter_map(|attempt| attempt.clone().err());
    (
        attempts.iter().flatten().cloned().collect(),
        failures.collect(),
    )
}

/// Returns the plugin that the host would use.
pub fn search(
    host: Host,
    environment: &Environment,
    open: Open,
) -> (Option<Library>, Vec<Finding>) {
    let items = environment.text("NCCL_NET_PLUGIN");
    let (loaded, failures) = load(host, items, open);
    let forced = environment.get("NCCL_NET");
    let allows = |name: &str| forced.is_none_or(|forced| forced.text.eq_ignore_ascii_case(name));
    let used = loaded.iter().find(|library| allows(&library.name)).cloned();

    let mut findings = Vec::new();
    if let Some(forced) = forced.filter(|_| !allows(OUR_NAME)) {
        findings.push(Finding::new(
            Severity::Warning,
            Kind::PluginBypassed,
            format!("NCCL_NET={:?} makes {host} pass over braid", forced.text),
            format!("Remove it from {}, or set NCCL_NET=braid.", forced.source),
        ));
    }
    if loaded.iter().all(|library| library.name != OUR_NAME) {
        let (severity, outcome) = match (&used, forced) {
            (None, Some(_)) if allows(OUR_NAME) => {
                (Severity::Fault, "fail to start, as NCCL_NET=braid".into())
            }
            (Some(other), _) => (
                Severity::Warning,
                format!("use {} from {}", other.name, other.path),
            ),
            (None, _) => (Severity::Warning, "quietly use its own transports".into()),
        };
        let cause = match (items, failures.is_empty()) {
            (None, _) => "NCCL_NET_PLUGIN is not set".into(),
            (Some(items), true) => format!("NCCL_NET_PLUGIN is {items:?}"),
            (Some(items), false) => {
                format!("NCCL_NET_PLUGIN is {items:?}; {}", failures.join("; "))
            }
        };
        findings.push(Finding::new(
            severity,
            Kind::PluginNotLoaded,
            format!("{host} would not load braid ({cause}), and would {outcome}"),
            how_to_load(host, items, open),
        ));
    } else if let Some(other) = used
        .as_ref()
        .filter(|used| used.name != OUR_NAME && forced.is_none())
    {
        findings.push(Finding::new(
            Severity::Warning,
            Kind::PluginBypassed,
            format!(
                "{} comes before braid in NCCL_NET_PLUGIN, so {host} would use it",
                other.name
            ),
            "Put braid first, or set NCCL_NET=braid.",
        ));
    }
    (used, findings)
}

fn how_to_load(host: Host, items: Option<&str>, open: Open) -> String {
    let (ours, mut steps) = (library::find().ok(), Vec::new());
    match items {
        Some(OUR_NAME) => {}
        Some(items) if items.trim() == OUR_NAME => {
            steps.push("remove the space or carriage return from NCCL_NET_PLUGIN".into());
        }
        _ => steps.push("set NCCL_NET_PLUGIN=braid".to_owned()),
    }
    let file = format!("lib{}-net-braid.so", host.stem());
    if steps.is_empty() || open(&file).is_err() {
        steps.push(match ours.as_deref().and_then(Path::parent) {
            Some(directory) => format!("add {} to LD_LIBRARY_PATH", directory.display()),
            None => format!("add the directory of {file} to LD_LIBRARY_PATH"),
        });
    }
    let by_hand = steps.join(" and ");
    match ours {
        Some(_) => {
            format!("Run eval \"$(braid env)\" before the job. Or, for every rank, {by_hand}.")
        }
        None => format!("For every rank, {by_hand}."),
    }
}

/// [`search`] opens a path as most hosts do, which says nothing of those that take none.
pub fn check_path(used: Option<&Library>, environment: &Environment) -> Option<Finding> {
    used.filter(|library| library.name == OUR_NAME)?;
    let given = environment.text("NCCL_NET_PLUGIN");
    given.filter(|items| items.contains('/'))?;
    let old = hosts::one_that_takes_no_path()?;
    Some(Finding::new(
        Severity::Warning,
        Kind::PluginNotLoaded,
        format!(
            "NCCL_NET_PLUGIN is a path, which {} does not take",
            old.display()
        ),
        "If jobs use that release, run eval \"$(braid env --by-name)\" before them.",
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The name of the plugin in use, and the findings, on a machine with two plugins.
    fn searched(host: Host, variables: &[(&str, &str)]) -> (Option<String>, Vec<Finding>) {
        let open = |file: &str| {
            let name = match file {
                "libnccl-net-braid.so" | "/opt/braid.so" => "braid",
                "libnccl-net.so" | "libnccl-net-ofi.so" => "Libfabric",
                _ => return Err(format!("{file}: not found")),
            };
            let (path, name) = (file.into(), name.into());
            Ok(Library {
                path,
                name,
                table: 12,
            })
        };
        let (used, findings) = search(host, &Environment::new(variables.iter().copied()), &open);
        (used.map(|library| library.name), findings)
    }

    #[test]
    fn braid_is_found_by_every_spelling_that_the_host_takes() {
        for (plugin, net) in [
            ("braid", ""),
            ("braid", "BRAID"),
            ("libnccl-net-braid.so", ""),
            ("/opt/braid.so", ""),
            ("absent,,braid,ofi", ""),
            ("ofi,braid", "braid"),
        ] {
            let found = searched(
                Host::Nccl,
                &[("NCCL_NET_PLUGIN", plugin), ("NCCL_NET", net)],
            );
            assert_eq!(found, (Some("braid".into()), vec![]), "{plugin}");
        }
    }

    #[test]
    fn each_way_of_losing_braid_is_explained() {
        use Severity::{Fault, Warning};
        for (host, plugin, net, severity, said) in [
            (
                Host::Nccl,
                "",
                "",
                Warning,
                "use Libfabric from libnccl-net.so",
            ),
            (Host::Nccl, "none", "", Warning, "quietly use its own"),
            (
                Host::Nccl,
                "braid",
                "IB",
                Warning,
                "NCCL_NET=\"IB\" makes NCCL pass over",
            ),
            (
                Host::Nccl,
                "ofi,braid",
                "",
                Warning,
                "Libfabric comes before braid",
            ),
            (Host::Nccl, "braid\r", "", Warning, "carriage return"),
            (
                Host::Nccl,
                "/no/braid.so",
                "braid",
                Fault,
                "; /no/braid.so: not found",
            ),
            (
                Host::Rccl,
                "braid",
                "",
                Warning,
                "librccl-net-braid.so: not found",
            ),
        ] {
            let (used, findings) =
                searched(host, &[("NCCL_NET_PLUGIN", plugin), ("NCCL_NET", net)]);
            assert_ne!(used.as_deref(), Some("braid"));
            let [finding] = &findings[..] else {
                panic!("{findings:?}")
            };
            assert_eq!(finding.severity, severity, "{finding:?}");
            assert!(
                (finding.summary.clone() + &finding.remedy).contains(said),
                "{finding:?}"
            );
        }
    }
}
