//! A context's links, by number and by peer.

use std::ops::{Index, IndexMut};

use super::link::PeerLink;
use crate::endpoint::PeerContext;
use crate::endpoint::local::LocalContext;
use crate::error::{Error, Result};

#[derive(Default)]
pub struct PeerLinks {
    /// A link that has failed is not made again, as its peer may have missed what was sent.
    all: Vec<Result<Box<PeerLink>>>,
    /// Those that have not, so that the peers of the past cost a poll nothing.
    living: Vec<usize>,
    /// For each peer and each of its contexts, the link.
    routes: Vec<Vec<Option<(PeerContext, usize)>>>,
}

impl PeerLinks {
    pub fn find(&self, peer: PeerContext) -> Option<usize> {
        let (known, index) = (*self.routes.get(peer.peer.index())?.get(peer.context)?)?;
        (known == peer).then_some(index)
    }

    /// Begins to connect if there is no link yet.
    pub fn to(&mut self, peer: PeerContext, local: &LocalContext) -> Result<usize> {
        if let Some(index) = self.find(peer) {
            return Ok(index);
        }
        let index = self.all.len();
        self.all.push(Ok(PeerLink::new(index, peer, local)?));
        self.living.push(index);
        let peers = self.routes.len().max(peer.peer.index() + 1);
        self.routes.resize(peers, Vec::new());
        let routes = &mut self.routes[peer.peer.index()];
        routes.resize(routes.len().max(peer.context + 1), None);
        routes[peer.context] = Some((peer, index));
        Ok(index)
    }

    /// Stops a link's lanes, and keeps why.
    pub fn fail(&mut self, index: usize, why: Error) {
        self.all[index] = Err(why);
        self.living.retain(|&other| other != index);
    }

    /// The number of the link at this place among the living.
    pub fn nth_living(&self, place: usize) -> Option<usize> {
        self.living.get(place).copied()
    }

    pub fn living(&self) -> impl Iterator<Item = &PeerLink> {
        self.living
            .iter()
            .flat_map(|&index| self.all[index].as_deref())
    }

    pub fn sweep(&mut self) {
        for &index in &self.living {
            self.all[index].iter_mut().for_each(|link| link.sweep());
        }
    }
}

impl Index<usize> for PeerLinks {
    type Output = Result<Box<PeerLink>>;

    fn index(&self, index: usize) -> &Self::Output {
        &self.all[index]
    }
}

impl IndexMut<usize> for PeerLinks {
    fn index_mut(&mut self, index: usize) -> &mut Self::Output {
        &mut self.all[index]
    }
}
