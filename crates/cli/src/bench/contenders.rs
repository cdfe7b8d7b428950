//! The plugins and policies that run side by side, each in processes of its own.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use braid::launch::{Launch, LocalLaunch};

use super::Options;
use super::tally::Tally;
use crate::job::local_interface;
use crate::measure::Operation;
use crate::ranks::{Membership, RankProcesses};
use crate::results::Series;
use crate::text::distinct;

/// What `--plugin` calls the braid inside this program.
const BUILT_IN: &str = "built-in";

pub struct Contender {
    pub processes: RankProcesses,
    pub series: Series,
    /// One for each size.
    pub tallies: Vec<Tally>,
}

pub struct Starter<'a> {
    pub options: &'a Options,
    pub membership: &'a Membership,
    pub launch: Option<&'a Launch>,
}

impl Starter<'_> {
    /// Also returns each rank's host.
    pub fn start(&self) -> Result<(Vec<Contender>, Vec<String>)> {
        let options = self.options;
        let default = options.default_plugin();
        let paths = options.plugin.iter().chain(&default);
        let libraries = or_default(paths.map(|path| library(path)));
        let policies = options.policy.iter().flat_map(|list| &list.0);
        let policies = or_default(policies.map(|&policy| Some(policy)));
        let (mut contenders, mut hosts) = (Vec::new(), Vec::new());
        for library in &libraries {
            for &policy in &policies {
                let (mut contender, found) = self.start_one(library.as_deref(), policy)?;
                // Only the root has heard what the plugin is called.
                let is_braid = self
                    .membership
                    .broadcast(contender.series.plugin == "braid")?;
                contender.series.policy = policy.filter(|_| is_braid).map(Into::into);
                contender.series.label = label(&contender.series, &libraries);
                contenders.push(contender);
                hosts = found;
                if !is_braid {
                    break;
                }
            }
        }
        let plugins = contenders.iter().map(|one| &*one.series.plugin);
        let has_settings = !options.policy.is_empty() || options.lanes.is_some();
        ensure!(
            !has_settings
                || !self.membership.is_root()
                || plugins.clone().any(|name| name == "braid"),
            "--policy and --lanes are braid's settings, and this plugin is {}",
            plugins.collect::<Vec<_>>().join(", ")
        );
        Ok((contenders, hosts))
    }

    fn start_one(
        &self,
        library: Option<&Path>,
        policy: Option<&str>,
    ) -> Result<(Contender, Vec<String>)> {
        let (options, size) = (self.options, self.membership.size);
        let on_endpoints = options.op != Operation::Send;
        let program = std::env::current_exe().context("finding this program")?;
        let local = (on_endpoints && self.launch.is_none()).then(|| LocalLaunch::new(size));
        let local = local.transpose()?;
        let mut processes = RankProcesses::start(self.membership, |rank| {
            let mut command = Command::new(&program);
            command
                .args(["rank", "--"])
                .args(library)
                .envs(policy.map(|policy| ("NCCL_BRAID_POLICY", policy)))
                .envs(
                    options
                        .lanes
                        .map(|lanes| ("NCCL_BRAID_LANES", lanes.to_string())),
                )
                .envs(local.iter().flat_map(|local| local.environment(rank)));
            if self.launch.is_none() {
                // By these, `braid top` tells the ranks apart.
                command.env("RANK", rank.to_string());
                command.env("WORLD_SIZE", size.to_string());
            }
            if self
                .launch
                .is_none_or(|launch| launch.local_size() == Some(size))
            {
                command.env("NCCL_SOCKET_IFNAME", local_interface());
            }
            command
        })?;
        let device = |rank| {
            let on_machine = self.launch.and_then(Launch::local_rank).unwrap_or(rank);
            options.device.0[on_machine % options.device.0.len()]
        };
        let introductions = match on_endpoints {
            true => processes.join(device, options.job.root.as_deref(), options.job.timeout)?,
            false => processes.open(device)?,
        };

        let mut series = Series {
            library: library.map(|path| path.to_string_lossy().into()),
            device_index: device(0),
            ..Series::default()
        };
        let mut hosts = Vec::new();
        for introduction in introductions {
            let carrier = introduction.carrier;
            ensure!(
                introduction.can_drill || options.drill.is_none(),
                "--drill needs a plugin that exports braidKillLane, and {} does not",
                series.library.unwrap_or(carrier.plugin)
            );
            if hosts.is_empty() {
                (series.plugin, series.transport) = (carrier.plugin, carrier.transport);
                series.lanes = carrier.lanes;
            }
            series.devices.push(carrier.device);
            hosts.push(introduction.host);
        }
        let contender = Contender {
            processes,
            series,
            tallies: Vec::new(),
        };
        Ok((contender, hosts))
    }
}

fn library(path: &Path) -> Option<PathBuf> {
    // The loader would look for a bare file name everywhere but here.
    let found = || path.canonicalize().unwrap_or_else(|_| path.into());
    (!path.as_os_str().eq_ignore_ascii_case(BUILT_IN)).then(found)
}

/// Each choice once; with none, the one that leaves it to braid.
fn or_default<T: PartialEq>(choices: impl Iterator<Item = Option<T>>) -> Vec<Option<T>> {
    let mut choices = distinct(choices);
    if choices.is_empty() {
        choices.push(None);
    }
    choices
}

/// The least that tells a series from the others.
fn label(series: &Series, libraries: &[Option<PathBuf>]) -> String {
    let source = match &series.library {
        _ if libraries.len() == 1 => {
            return series.policy.as_ref().unwrap_or(&series.plugin).clone();
        }
        None => BUILT_IN,
        Some(path) => {
            let name = Path::new(path).file_name();
            let namesakes = libraries.iter().flatten();
            let is_unique = namesakes.filter(|other| other.file_name() == name).count() == 1;
            let short = name.and_then(|name| name.to_str()).filter(|_| is_unique);
            short.unwrap_or(path)
        }
    };
    match &series.policy {
        Some(policy) => format!("{source} {policy}"),
        None => source.into(),
    }
}
