//! The endpoint, from its opening until the last of its contexts has gone.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use super::accept::Acceptor;
use super::address::Table;
use super::engine::Engine;
use super::local::{LocalContext, LocalEndpoint};
use super::progress::Running;
use super::shared::{ContextState, Shared};
use super::sleep::Bell;
use super::{Access, Address, Context, Exposed, Key, MAX_CONTEXTS, Peer, Region};
use crate::error::{Error, Result, error};
use crate::fork::Birth;
use crate::locks::lock;
use crate::setup::Network;

/// One address on one device, with its contexts, its address table and its exposed regions.
///
/// It closes when it and all its contexts have been dropped. That waits up to 5 s for what has
/// been sent or put to leave, and abandons all else.
pub struct Endpoint(Arc<Running>);

impl Endpoint {
    /// Listens on a device of the network, with 1 to [`MAX_CONTEXTS`] contexts. A context that no
    /// peer uses costs almost nothing.
    pub fn open(network: impl Into<Arc<Network>>, device: usize, contexts: usize) -> Result<Self> {
        if !(1..=MAX_CONTEXTS).contains(&contexts) {
            return Err(error!(
                InvalidArgument,
                "an endpoint has 1 to {MAX_CONTEXTS} contexts, not {contexts}"
            ));
        }
        let (network, bell) = (network.into(), Bell::new()?);
        let (listener, handle) = network.listen_asleep(device, bell.clone().into())?;
        let endpoint = Arc::new(LocalEndpoint {
            network,
            device,
            address: Address::new(handle, contexts),
            table: Mutex::new(Table::new()),
        });
        let state = |context| {
            let local = Arc::new(LocalContext {
                endpoint: endpoint.clone(),
                context,
                bell: Bell::new()?,
                arrivals: Mutex::default(),
            });
            Ok(ContextState {
                engine: Mutex::new(Engine::new(local.clone())),
                local,
                unattended: AtomicBool::new(true),
                is_held: AtomicBool::new(false),
            })
        };
        let shared = Arc::new(Shared {
            contexts: (0..contexts).map(state).collect::<Result<_>>()?,
            endpoint,
            bell: Bell::new()?,
            birth: Birth::now(),
        });
        let running = Running::start(shared, Acceptor::new(listener, bell))?;
        Ok(Self(Arc::new(running)))
    }

    /// What peers insert in their tables.
    pub fn address(&self) -> Address {
        self.0.shared.endpoint.address
    }

    /// Enters a peer in the address table, without connecting to it. The same address always gives
    /// the same peer, even one that was entered because it connected to us. Our own address serves.
    pub fn insert(&self, address: &Address) -> Peer {
        self.0.shared.assert_process();
        lock(&self.0.shared.endpoint.table).insert(address)
    }

    /// Enters the bytes of many addresses. A bad one fails alone, and its error has its index.
    pub fn insert_all(&self, addresses: impl IntoIterator<Item: AsRef<[u8]>>) -> Vec<Result<Peer>> {
        let insert = |(index, bytes): (usize, _)| match Address::from_bytes(AsRef::as_ref(&bytes)) {
            Ok(address) => self
                .0
                .shared
                .check_process()
                .map(|()| self.insert(&address)),
            Err(why) => Err(Error::new(
                why.kind(),
                format_args!("address {index}: {why}"),
            )),
        };
        addresses.into_iter().enumerate().map(insert).collect()
    }

    /// Takes a context, which has one holder at a time. Peers may address it before it is taken.
    pub fn context(&self, index: usize) -> Result<Context> {
        self.0.shared.check_process()?;
        let contexts = &self.0.shared.contexts;
        match contexts.get(index) {
            None => Err(error!(
                InvalidArgument,
                "there is no context {index}, only {}",
                contexts.len()
            )),
            Some(state) if state.is_held.swap(true, Ordering::Acquire) => {
                Err(error!(InvalidUsage, "context {index} is in use"))
            }
            Some(_) => Ok(Context::new(self.0.clone(), index)),
        }
    }

    /// Opens a region to the peers that are given its key, through any context. GPU memory needs
    /// verbs, and takes no atomics.
    pub fn expose(&self, region: &Region, access: Access) -> Result<Exposed> {
        let shared = &self.0.shared;
        shared.check_process()?;
        let key = Key {
            secret: u64::from_ne_bytes(crate::random::bytes()?),
            on_gpu: region.is_on_gpu(),
        };
        shared.endpoint.check_gpu(key.on_gpu)?;
        shared.each_engine(|engine| {
            engine
                .exposures()
                .insert(key.secret, region.clone(), access)
        });
        Ok(Exposed {
            key,
            shared: Arc::downgrade(shared),
        })
    }

    /// Closes it now, or gives it back if any of its contexts is still held.
    pub fn close(self) -> std::result::Result<(), Self> {
        Arc::try_unwrap(self.0).map(drop).map_err(Self)
    }
}

impl std::fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Endpoint").field(&self.address()).finish()
    }
}
