//! What one rank finds out by itself.

mod environment;
mod host;
mod plugin;
mod spelling;
mod view;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use braid::probe::{Machine, Survey};
use serde::{Deserialize, Serialize};

use super::finding::{Finding, Kind, Severity};
use crate::env::hosts::{self, Release};
use environment::Environment;
pub use environment::Given;
pub use host::Host;
pub use plugin::Library;
pub use view::View;

/// Settings that the host reads and that decide what becomes of braid.
pub const HOST_SETTINGS: [&str; 3] = ["NCCL_NET_PLUGIN", "NCCL_NET", "NCCL_CROSS_NIC"];

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Rank {
    pub survey: Survey,
    pub host: Host,
    /// The vendor of the machine's GPUs.
    pub gpu: Option<String>,
    /// The plugin that the host would use.
    pub library: Option<Library>,
    /// `None` if the host's release is not known.
    pub view: Option<View>,
    /// Those of braid's and [`HOST_SETTINGS`] that are set.
    pub given: BTreeMap<String, Given>,
    /// About the plugin and the settings.
    pub findings: Vec<Finding>,
}

impl Rank {
    pub fn text_of(&self, name: &str) -> Option<&str> {
        self.given.get(name).map(|given| given.text.as_str())
    }
}

/// The vendor of this machine's GPUs, and its library.
fn find_gpu() -> Option<(&'static str, Host)> {
    let gpus = [
        ("/dev/nvidiactl", "NVIDIA", Host::Nccl),
        ("/dev/kfd", "AMD", Host::Rccl),
    ];
    let mut present = gpus.into_iter().filter(|it| Path::new(it.0).exists());
    present.next().map(|(_, vendor, host)| (vendor, host))
}

/// What the host's files add to the environment, leaving out where and how much it logs.
pub fn settings_in_files() -> Vec<(String, String)> {
    let host = find_gpu().map(|(_, host)| host).unwrap_or_default();
    let (environment, _) = Environment::of_this_process(host);
    let is_added =
        |name: &&str| !name.starts_with("NCCL_DEBUG") && std::env::var_os(name).is_none();
    let names = environment.names().filter(is_added);
    Vec::from_iter(names.filter_map(|name| Some((name.into(), environment.text(name)?.into()))))
}

pub fn examine(host: Option<Host>, release: Option<Release>) -> Result<(Machine, Rank)> {
    let gpu = find_gpu();
    let host = host.or(gpu.map(|(.., host)| host)).unwrap_or_default();

    let (environment, mut findings) = Environment::of_this_process(host);
    let release = release.or_else(|| hosts::nccl_release().filter(|_| host == Host::Nccl));
    let lookup = |name: &str| environment.text(name).map(Into::into);
    let (machine, survey) = Machine::open(&lookup, release.map(|it| it.0))?;
    let (library, about_plugin) = plugin::search(host, &environment, &plugin::open);
    findings.extend(about_plugin);
    findings.extend(plugin::check_path(library.as_ref(), &environment));

    let read = survey.settings.iter().flat_map(|setting| &setting.names);
    let unused = survey.unused_settings.iter().map(|(name, _)| name);
    let known: Vec<_> = read
        .chain(unused)
        .map(String::as_str)
        .chain(HOST_SETTINGS)
        .chain(view::FUSING)
        .collect();
    findings.extend(
        environment
            .names()
            .filter_map(|name| spelling::check(name, &known)),
    );
    findings.extend(about_values(&survey, &environment));
    let given = known
        .iter()
        .filter_map(|&name| Some((name.into(), environment.get(name)?.clone())));
    let rank = Rank {
        given: given.collect(),
        gpu: gpu.map(|(vendor, _)| vendor.into()),
        view: release.map(|release| view::predict(release, &survey.numbered, &environment)),
        survey,
        host,
        library,
        findings,
    };
    Ok((machine, rank))
}

fn about_values(survey: &Survey, environment: &Environment) -> Vec<Finding> {
    let warning = |summary: &String, name: Option<&str>| {
        let remedy = match name.and_then(|name| environment.get(name)) {
            Some(given) => format!("Correct or remove the setting in {}.", given.source),
            None => "Correct or remove the setting.".into(),
        };
        Finding::new(Severity::Warning, Kind::BadSetting, summary, remedy)
    };
    let values = survey.settings.iter();
    let values = values.filter_map(|setting| {
        Some(warning(
            setting.warning.as_ref()?,
            setting.given_as.as_deref(),
        ))
    });
    let others = survey.warnings.iter().map(|summary| {
        let mut words = summary.split([' ', ':', '=', ';']);
        warning(summary, words.find(|word| word.contains("CCL_")))
    });
    let unused = survey.unused_settings.iter().filter_map(|(name, why)| {
        let remedy = format!("It can be removed from {}.", environment.get(name)?.source);
        let summary = format!("{name} is not used: {why}");
        Some(Finding::new(
            Severity::Note,
            Kind::UnusedSetting,
            summary,
            remedy,
        ))
    });
    values.chain(others).chain(unused).collect()
}
