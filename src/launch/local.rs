//! Ranks that a program starts itself, on its own machine.

use std::net::{Ipv4Addr, SocketAddr};

use socket2::{Domain, Socket, Type};

use super::Launch;
use super::root::Root;
use crate::error::{Doing, Result, error};
use crate::random;
use crate::settings::launcher::LOCAL_LAUNCH;

/// Describes a job whose ranks are this process's children or threads. It starts nothing.
///
/// It reserves a loopback port for rank 0, so keep it until the ranks have met.
#[derive(Debug)]
pub struct LocalLaunch {
    size: usize,
    job: u64,
    port: u16,
    /// Bound but not listening: rank 0 may bind beside it, and the kernel gives the port to nobody.
    _reservation: Socket,
}

impl LocalLaunch {
    /// A job of `size` ranks.
    pub fn new(size: usize) -> Result<Self> {
        Launch::of("", 0, size)?;
        let reserve = || {
            let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
            socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())?;
            // Only now, or the kernel might choose a port that another job has reserved.
            socket.set_reuse_address(true)?;
            let address = socket.local_addr()?.as_socket();
            std::io::Result::Ok((address.map_or(0, |address| address.port()), socket))
        };
        let (port, _reservation) = reserve().doing("reserve a port on loopback")?;
        Ok(Self {
            size,
            job: u64::from_le_bytes(random::bytes()?),
            port,
            _reservation,
        })
    }

    /// The variables with which a child's [`Launch::from_environment`] finds that it is `rank`.
    pub fn environment(&self, rank: usize) -> Vec<(String, String)> {
        let value = format!("{rank},{},{},{}", self.size, self.port, self.job);
        vec![(LOCAL_LAUNCH.into(), value)]
    }

    /// The same for a rank in this process.
    pub fn launch(&self, rank: usize) -> Result<Launch> {
        launch(rank, self.size, self.port, self.job)
    }
}

pub(super) fn read(value: &str) -> Result<Launch> {
    let parse = || {
        let mut fields = value.split(',');
        Some(launch(
            fields.next()?.parse().ok()?,
            fields.next()?.parse().ok()?,
            fields.next()?.parse().ok()?,
            fields.next()?.parse().ok()?,
        ))
    };
    parse().ok_or_else(|| {
        error!(
            InvalidArgument,
            "{LOCAL_LAUNCH}={value:?} was not set by braid"
        )
    })?
}

fn launch(rank: usize, size: usize, port: u16, job: u64) -> Result<Launch> {
    Ok(Launch {
        local_rank: Some(rank),
        local_size: Some(size),
        job,
        root: Some(Root::at(Ipv4Addr::LOCALHOST, port)),
        ..Launch::of("a local launch", rank, size)?
    })
}
