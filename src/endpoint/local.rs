//! This end of every link: the endpoint, and one of its contexts.

use std::sync::{Arc, Mutex};

use super::address::{Address, PeerContext, Table};
use super::pipe::Pipe;
use super::sleep::Bell;
use crate::error::{Result, error};
use crate::settings::Transport;
use crate::setup::Network;

/// What is needed to connect.
pub(super) struct LocalEndpoint {
    pub network: Arc<Network>,
    pub device: usize,
    pub address: Address,
    pub table: Mutex<Table>,
}

impl LocalEndpoint {
    pub fn check_gpu(&self, on_gpu: bool) -> Result<()> {
        if on_gpu && self.network.transport() == Transport::Tcp {
            return Err(error!(InvalidArgument, "TCP carries only host memory"));
        }
        Ok(())
    }
}

/// A connection that a peer has made.
pub(super) struct Arrival {
    pub from: PeerContext,
    pub is_bulk: bool,
    pub pipe: Pipe,
}

/// How other threads reach a context without waiting for it.
pub(super) struct LocalContext {
    pub endpoint: Arc<LocalEndpoint>,
    pub context: usize,
    pub bell: Arc<Bell>,
    pub arrivals: Mutex<Vec<Arrival>>,
}
