//! Chooses a connection's standbys among its device's neighbours.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::wire::Introduction;
use crate::device::{Distance, same_subnet};
use crate::limits::{MAX_LANES, MAX_MEMBERS};
use crate::proto::Wiring;
use crate::runtime::{Device, Member};

fn leaves_room(own_places: usize) -> bool {
    own_places + Wiring::STANDBY_PLACES <= MAX_LANES
}

impl Device {
    /// A credit has room for so many more keys.
    fn room_for_standbys(&self) -> usize {
        MAX_MEMBERS - self.members().len()
    }

    /// Those on its PCI switch first. Connections take the others in turn, to spread a dead NIC's load.
    fn next_standbys(&self) -> Vec<&Member> {
        let turn = self.turn.fetch_add(1, Ordering::Relaxed);
        let near = (self.neighbours).partition_point(|(_, it)| *it == Distance::Switch);
        let mut chosen = Vec::new();
        for tier in [0..near, near..self.neighbours.len()] {
            let count = tier.len().min(self.room_for_standbys() - chosen.len());
            // Where all fit, they still take turns at being the first.
            let step = if count < tier.len() { count } else { 1 };
            chosen.extend((0..count).map(|nth| tier.start + (turn * step + nth) % tier.len()));
        }
        chosen.sort_by_key(|&it| self.neighbours[it].1);
        chosen
            .into_iter()
            .map(|it| &self.neighbours[it].0)
            .collect()
    }

    /// For a connection with so many places of its own.
    pub fn for_sending(self: &Arc<Self>, places: usize) -> Arc<Self> {
        match self.process.settings.failover && leaves_room(places) {
            true => self.with_standbys(self.next_standbys()),
            false => self.clone(),
        }
    }

    /// With the nearest neighbour, at whose interface a sender may call too.
    pub fn for_listening(self: &Arc<Self>) -> Arc<Self> {
        let nearest = self.neighbours.iter().take(self.room_for_standbys().min(1));
        self.with_standbys(nearest.map(|(member, _)| member).collect())
    }

    /// The nth is on the rail of the sender's nth: on its subnet, or else at its place in the machine.
    pub fn for_receiving(self: &Arc<Self>, hello: &Introduction) -> Arc<Self> {
        if hello.failover == 0 || !leaves_room(hello.all_lanes()) {
            return self.clone();
        }
        let (bits, room) = (self.process.settings.subnet_bits, self.room_for_standbys());
        let mut chosen: Vec<&Member> = Vec::new();
        let is_new =
            |chosen: &[&Member], it: &Member| chosen.iter().all(|c| c.index() != it.index());
        for (address, index) in hello.standbys().take(room) {
            let free = self
                .neighbours
                .iter()
                .map(|(it, _)| it)
                .filter(|it| is_new(&chosen, it));
            let misfit = |it: &&Member| {
                (
                    !same_subnet(it.address(), address, bits),
                    it.index() != index,
                )
            };
            chosen.extend(free.min_by_key(misfit));
        }
        let usual = self.next_standbys();
        // The nearest may be the only one that can write to the GPU.
        if usual.first().is_some_and(|it| self.lets_write_to_gpu(it))
            && !chosen.iter().any(|it| self.lets_write_to_gpu(it))
        {
            chosen.truncate(room - 1);
        }
        for member in usual {
            if chosen.len() < room && is_new(&chosen, member) {
                chosen.push(member);
            }
        }
        self.with_standbys(chosen)
    }

    /// For when it has none, or none that is up.
    pub fn why_no_standby(&self, failover: bool) -> &'static str {
        match () {
            _ if !self.standbys().is_empty() => "its neighbours are down too",
            _ if failover && !self.neighbours.is_empty() => {
                "four ports, or over 110 lanes, leave no room for one"
            }
            _ => self.process.settings.why_no_standby(failover),
        }
    }
}
