//! Which members each place of a connection joins, and which places are left when some are unfit.
//!
//! An end's members are those of its device, then its *standbys*: other NICs, which the host does not
//! know the connection to use. Places that have a standby at either end come after the device's *own*.

use crate::lane_set::LaneSet;
use crate::limits::{MAX_LANES, MAX_MEMBERS};

pub const SENDER: usize = 0;
pub const RECEIVER: usize = 1;

/// A bit for each of an end's members.
pub type Members = u8;

/// One end's NICs.
#[derive(Clone, Debug, Default)]
pub struct Nics {
    pub host: String,
    pub device: String,
    /// How many members the device has.
    pub own: usize,
    pub standbys: Vec<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Wiring {
    pub ends: [Nics; 2],
    /// The sender's and the receiver's member, for each place.
    pub places: Vec<[usize; 2]>,
    own_places: usize,
}

impl Wiring {
    /// The most places that standbys take.
    pub const STANDBY_PLACES: usize = 2 * 3 * (MAX_MEMBERS - 1);

    /// The own places take `pairs` in turn. The two ends' nth standbys are on one rail, if there are rails.
    pub fn new(ends: [Nics; 2], pairs: &[[usize; 2]], own_places: usize) -> Self {
        let mut places = Vec::from_iter(pairs.iter().copied().cycle().take(own_places));
        for nth in 0..ends[SENDER]
            .standbys
            .len()
            .max(ends[RECEIVER].standbys.len())
        {
            let standby = |end: &Nics| (nth < end.standbys.len()).then_some(end.own + nth);
            let ([near, far], [from, to]) =
                (ends.each_ref().map(standby), pairs[nth % pairs.len()]);
            // The best first: only the broken end moves. With no route between rails, both have to.
            let ways = [near.zip(Some(to)), Some(from).zip(far), near.zip(far)];
            // A NIC shares its link by queue pairs, and its own connections have four each.
            let twice = |(near, far)| [[near, far]; 2];
            places.extend(ways.into_iter().flatten().flat_map(twice));
        }
        // Only a peer that breaks the rules asks for more.
        places.truncate(MAX_LANES);
        Self {
            ends,
            places,
            own_places,
        }
    }

    /// Between two single NICs, each with so many standbys.
    #[cfg(any(test, feature = "fuzzing"))]
    pub fn plain(own_places: usize, standbys: [usize; 2]) -> Self {
        let end = |side: usize| Nics {
            host: ["near", "far"][side].into(),
            device: "nic0".into(),
            own: 1,
            standbys: (1..=standbys[side]).map(|it| format!("nic{it}")).collect(),
        };
        Self::new([SENDER, RECEIVER].map(end), &[[0, 0]], own_places)
    }

    pub fn own_places(&self) -> usize {
        self.own_places
    }

    /// Each place's member of one end.
    pub fn members(&self, side: usize) -> Vec<usize> {
        self.places.iter().map(|pair| pair[side]).collect()
    }

    pub fn has_moved(&self, place: usize, side: usize) -> bool {
        self.places[place][side] >= self.ends[side].own
    }

    /// Whether a standby's place is the second of its two members.
    pub fn is_twin(&self, place: usize) -> bool {
        (place - self.own_places) % 2 == 1
    }

    /// The places of each end's nth standby.
    pub fn rail(&self, nth: usize) -> LaneSet {
        let is_on = |&place: &usize| {
            (self.ends.iter().zip(self.places[place])).any(|(end, member)| member == end.own + nth)
        };
        (self.own_places..self.places.len()).filter(is_on).collect()
    }

    pub fn rails(&self) -> impl Iterator<Item = LaneSet> {
        (0..)
            .map(|nth| self.rail(nth))
            .take_while(|it| !it.is_empty())
    }

    /// The places that need no member which is `unfit`. With none, lanes had better wait for their
    /// ports, so it is then the own ones.
    pub fn fit(&self, unfit: [Members; 2]) -> LaneSet {
        let is_fit = |&place: &usize| {
            (unfit.iter().zip(self.places[place])).all(|(unfit, member)| unfit >> member & 1 == 0)
        };
        let fit: LaneSet = (0..self.places.len()).filter(is_fit).collect();
        match fit.is_empty() {
            true => LaneSet::all(self.own_places),
            false => fit,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn either_end_can_move_alone_or_both_together() {
        let wiring = Wiring::plain(2, [2, 1]);
        let ways = [[0, 0], [1, 0], [0, 1], [1, 1], [2, 0]];
        assert_eq!(wiring.places, ways.map(|way| [way; 2]).concat());
        let rails = Vec::from_iter(wiring.rails().map(|it| Vec::from_iter(it.iter())));
        assert_eq!(rails, [vec![2, 3, 4, 5, 6, 7], vec![8, 9]]);
    }

    #[test]
    fn with_nowhere_to_go_lanes_stay() {
        let wiring = Wiring::plain(2, [1, 1]);
        let fit = |unfit| Vec::from_iter(wiring.fit(unfit).iter());
        assert_eq!(fit([0b01, 0]), [2, 3, 6, 7]);
        assert_eq!(fit([0b01, 0b01]), [6, 7]);
        assert_eq!(fit([0b10, 0b01]), [4, 5]);
        assert_eq!(fit([0b11, 0]), [0, 1]);
    }

    #[test]
    fn standbys_take_only_the_places_that_are_left() {
        let wiring = Wiring::plain(MAX_LANES - 1, [3, 3]);
        assert_eq!(
            (wiring.places.len(), wiring.rails().count()),
            (MAX_LANES, 1)
        );
    }
}
