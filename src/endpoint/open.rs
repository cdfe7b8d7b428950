//! The endpoint, from its opening until the last of its contexts has gone.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use super::address::Table;
use super::door::Door;
use super::engine::Engine;
use super::hub::{Hub, Post, Site, Station};
use super::rest::Bell;
use super::{Access, Address, Context, Exposed, Key, MAX_CONTEXTS, Peer, Region, lock, progress};
use crate::error::{Doing, Error, Result, error};
use crate::setup::Network;
use crate::{fork, threads};

/// Shared by the endpoint and its contexts. The last of them closes it.
pub(super) struct Open {
    pub hub: Arc<Hub>,
    thread: Option<JoinHandle<()>>,
}

impl Drop for Open {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.hub.is_inherited() {
            std::mem::forget(thread);
        } else {
            self.hub.bell.announce();
            let _ = thread.map(JoinHandle::join);
        }
    }
}

/// One address on one device, with its contexts, its address table and its exposed regions.
///
/// It closes when it and all its contexts have been dropped. That waits up to 5 s for what has
/// been sent or put to leave, and abandons all else.
pub struct Endpoint(Arc<Open>);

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
        let (network, knocker) = (network.into(), Bell::new()?);
        let (listener, handle) = network.listen_asleep(device, knocker.clone().into())?;
        let site = Arc::new(Site {
            network,
            device,
            address: Address::new(handle, contexts),
            table: Mutex::new(Table::new()),
        });
        let station = |context| {
            let post = Arc::new(Post {
                site: site.clone(),
                context,
                bell: Bell::new()?,
                arrivals: Mutex::default(),
            });
            Ok(Station {
                engine: Mutex::new(Engine::new(post.clone())),
                post,
                unattended: AtomicBool::new(true),
                is_held: AtomicBool::new(false),
            })
        };
        let hub = Arc::new(Hub {
            stations: (0..contexts).map(station).collect::<Result<_>>()?,
            site,
            bell: Bell::new()?,
            generation: fork::generation(),
        });
        let (own, door) = (hub.clone(), Door::new(listener, knocker));
        let thread = threads::spawn("braid progress", move || progress::run(&own, door))
            .doing("start the progress thread")?;
        Ok(Self(Arc::new(Open {
            hub,
            thread: Some(thread),
        })))
    }

    /// What peers insert in their tables.
    pub fn address(&self) -> Address {
        self.0.hub.site.address
    }

    /// Enters a peer in the address table, without connecting to it. The same address always gives
    /// the same peer, even one that was entered because it connected to us. Our own address serves.
    pub fn insert(&self, address: &Address) -> Peer {
        self.0.hub.assert_process();
        lock(&self.0.hub.site.table).insert(address)
    }

    /// Enters the bytes of many addresses. A bad one fails alone, and its error has its index.
    pub fn insert_all(&self, addresses: impl IntoIterator<Item: AsRef<[u8]>>) -> Vec<Result<Peer>> {
        let insert = |(index, bytes): (usize, _)| match Address::from_bytes(AsRef::as_ref(&bytes)) {
            Ok(address) => self.0.hub.check_process().map(|()| self.insert(&address)),
            Err(why) => Err(Error::new(
                why.kind(),
                format_args!("address {index}: {why}"),
            )),
        };
        addresses.into_iter().enumerate().map(insert).collect()
    }

    /// Takes a context, which has one holder at a time. Peers may address it before it is taken.
    pub fn context(&self, index: usize) -> Result<Context> {
        self.0.hub.check_process()?;
        let stations = &self.0.hub.stations;
        match stations.get(index) {
            None => Err(error!(
                InvalidArgument,
                "there is no context {index}, only {}",
                stations.len()
            )),
            Some(station) if station.is_held.swap(true, Ordering::Acquire) => {
                Err(error!(InvalidUsage, "context {index} is in use"))
            }
            Some(_) => Ok(Context::new(self.0.clone(), index)),
        }
    }

    /// Opens a region to the peers that are given its key, through any context. GPU memory needs
    /// verbs, and takes no atomics.
    pub fn expose(&self, region: &Region, access: Access) -> Result<Exposed> {
        let hub = &self.0.hub;
        hub.check_process()?;
        let key = Key {
            secret: u64::from_ne_bytes(crate::random::bytes()?),
            on_gpu: region.is_on_gpu(),
        };
        hub.site.check_gpu(key.on_gpu)?;
        hub.each_engine(|engine| {
            engine
                .exposures()
                .insert(key.secret, region.clone(), access)
        });
        Ok(Exposed {
            key,
            hub: Arc::downgrade(hub),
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
