//! Which pairs are probed at the same time.
//!
//! In a round, every NIC sends to the one that is a fixed *shift* further on. So each sends to one
//! and receives from one, and the shifts from 1 to N - 1 cover both directions of every pair.

use super::Site;

pub struct Rounds<'a> {
    sites: &'a [Site],
    machines: usize,
}

impl<'a> Rounds<'a> {
    pub fn new(sites: &'a [Site]) -> Self {
        let machines = sites.chunk_by(|a, b| a.machine == b.machine).count();
        Self { sites, machines }
    }

    /// In an order of which any start is a fair sample: near and far machines come early, and
    /// shifts that keep to a rail take turns with those that cross rails.
    pub fn shifts(&self) -> Vec<usize> {
        const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
        let per_machine = (self.sites.len() / self.machines.max(1)).max(1);
        let (along, across): (Vec<_>, Vec<_>) =
            (1..self.sites.len()).partition(|shift| shift % per_machine == 0);
        let mut turns = Vec::new();
        for mut shifts in [along, across] {
            shifts.sort_by_key(|&shift| (shift as u64).wrapping_mul(GOLDEN));
            turns.extend(shifts.into_iter().enumerate());
        }
        turns.sort_by_key(|&(turn, _)| turn);
        turns.into_iter().map(|(_, shift)| shift).collect()
    }

    /// A job's traffic within a machine takes no NIC, so such pairs are probed only if there are
    /// no others.
    pub fn pairs(&self, shift: usize) -> impl Iterator<Item = (usize, usize)> {
        let sites = self.sites;
        let all = (0..sites.len()).map(move |from| (from, (from + shift) % sites.len()));
        all.filter(move |&(from, to)| {
            let (from, to) = (&sites[from], &sites[to]);
            from.nic.medium == to.nic.medium && (from.machine != to.machine || self.machines == 1)
        })
    }
}
