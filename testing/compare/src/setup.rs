//! The two sides of a row, and what each is given to run on.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use braid_faults::Network;
use braid_real_nccl::{Build, Net, Plan, parse_setting};
use braid_soft_fabric::{Config, Fabric, LinkLayer, Placement};

use crate::contender::Contender;
use crate::ground::Ground;
use crate::peer::{Program, Settings};
use crate::rows::{Measure, Row};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, clap::ValueEnum)]
pub enum Side {
    Peer,
    Braid,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::Peer, Self::Braid];

    fn program(self, row: &Row) -> Program {
        match self {
            Self::Peer => row.peer.program,
            Self::Braid => Program::Braid,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Peer => "peer",
            Self::Braid => "braid",
        }
    }
}

/// Equal for two rows' sides if they are the same program with the same settings and ground.
#[derive(PartialEq, Eq, Hash)]
pub struct Identity(Program, Ground, [Settings; 2], Side);

impl Identity {
    pub fn of(row: &Row, side: Side) -> Self {
        let own = match side {
            Side::Peer => row.peer.settings,
            Side::Braid => &[],
        };
        Self(side.program(row), row.ground, [row.settings, own], side)
    }
}

/// Where the contenders are, and what is added to a row's settings.
#[derive(Debug, clap::Args)]
pub struct Setup {
    #[command(flatten)]
    pub build: Build,

    /// A setting for braid's side, over the row's own; inherited NCCL_* settings are dropped
    #[arg(long = "set", value_name = "NAME=VALUE", value_parser = parse_setting)]
    settings: Vec<(String, String)>,
}

impl Setup {
    /// Names the first file that a side needs and lacks.
    pub fn check(&self, row: &Row, side: Side) -> Result<()> {
        self.library(side.program(row))?;
        if row.measure.needs_command() {
            self.build.braid_command()?;
        }
        if let Measure::Job(_) = row.measure {
            self.library(row.peer.program)?;
            self.build.nccl_job()?;
        }
        if !row.ground.is_tcp() {
            // Without it, both sides would quietly use the machine's real libibverbs.
            self.build.libibverbs()?;
        }
        Ok(())
    }

    fn library(&self, program: Program) -> Result<Option<PathBuf>> {
        match program {
            Program::Nccl { version, .. } => self.build.nccl(version).map(Some),
            Program::Braid => self.build.braid_library().map(Some),
            Program::Other => Ok(None),
        }
    }

    /// A job of the newest NCCL with no settings, which has yet to be given its ground.
    pub fn plain_job(&self) -> Plan {
        Plan {
            build: self.build.clone(),
            ..Plan::new(braid_real_nccl::NEWEST, braid_real_nccl::Ground::Loopback)
        }
    }

    /// The same, for one side of a row.
    pub fn job(&self, row: &Row, side: Side) -> Plan {
        let net = if side == Side::Peer {
            Net::Own
        } else {
            Net::Braid
        };
        Plan {
            settings: self.settings(row, side),
            ..self.plain_job().over(net)
        }
    }

    /// The row's, and then the side's own.
    fn settings(&self, row: &Row, side: Side) -> Vec<(String, String)> {
        let owned = |all: Settings| Vec::from_iter(all.iter().map(|&(k, v)| (k.into(), v.into())));
        let own = match side {
            Side::Peer => owned(row.peer.settings),
            Side::Braid => self.settings.clone(),
        };
        [owned(row.settings), own].concat()
    }

    /// Lays fresh ground for one side of a row.
    pub fn enter(&self, row: &Row, side: Side, round: u16) -> Result<Contender> {
        let (transport, fabric) = match row.ground.is_tcp() {
            false => ("verbs", Some(fabric(row.ground, round)?)),
            true => ("tcp", None),
        };
        let network = row.ground.has_namespaces();
        let network = network
            .then(|| Network::new(&row.ground.rates()))
            .transpose()?;
        if let (Some(network), Ground::Routed(_)) = (&network, row.ground) {
            network.deal_by_chance()?;
        }
        let mut environment: Vec<(OsString, OsString)> = Vec::new();
        let fixed = [
            ("NCCL_SOCKET_IFNAME", "lo"),
            ("NCCL_BRAID_TRANSPORT", transport),
        ];
        environment.extend(fixed.map(|(k, v)| (k.into(), v.into())));
        // Its two devices stand for two machines.
        if let Ground::Spines(_) = row.ground {
            environment.push(("NCCL_BRAID_STANDBY".into(), "0".into()));
        }
        if let Some(fabric) = &fabric {
            let directory = self.build.soft_fabric.canonicalize()?;
            // NCCL would otherwise prefer a real libibverbs.so to the stand-in's libibverbs.so.1.
            let library = self.build.libibverbs()?.into();
            environment.push(("NCCL_IBVERBS_LIB".into(), library));
            environment.extend(fabric.env(directory).map(|(k, v)| (k.into(), v)));
        }
        let settings = self.settings(row, side).into_iter();
        environment.extend(settings.map(|(k, v)| (k.into(), v.into())));
        let mut source = Vec::new();
        if let Some(library) = self.library(side.program(row))? {
            source.push(library.canonicalize()?.into());
        }
        if let Program::Nccl { symbol, .. } = side.program(row) {
            source.push(symbol.into());
        }
        Ok(Contender {
            has_two_nics: matches!(row.ground, Ground::Spines(_)),
            source,
            environment,
            fabric,
            network,
        })
    }
}

fn fabric(ground: Ground, round: u16) -> Result<Fabric> {
    let mut config: Config = ground.paths().parse()?;
    config.devices = ground.members();
    if let Ground::Delayed(_, micros) = ground {
        config = config.with_delay(Duration::from_micros(micros));
    }
    if let Ground::Cards(_) = ground {
        config.devices = 4;
    }
    if let Ground::Spines(_) = ground {
        (config.devices, config.firmware_time) = (2, Duration::from_micros(500));
    }
    if let Ground::Hashed(_) | Ground::Spines(_) = ground {
        config.link_layer = LinkLayer::Roce;
        config.placement = Placement::Hash { seed: round.into() };
    }
    Ok(Fabric::create_nameless(&config)?)
}
