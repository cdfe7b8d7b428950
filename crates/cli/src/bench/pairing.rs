//! Who talks to whom.

use clap::ValueEnum;

use crate::ranks::RankPair;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Pairing {
    /// 0 with 1, 2 with 3, and so on
    #[default]
    #[value(alias = "neighbors")]
    Neighbours,
    /// The first half with the second half
    Halves,
    /// The first rank with the last; the others rest
    FirstLast,
    /// Every rank to every other, in rounds
    All,
}

impl Pairing {
    /// The pairs of a round run at once, and no rank is in two. A rank that `Neighbours` or
    /// `Halves` leaves over talks to itself.
    pub fn rounds(self, ranks: usize, duplex: bool) -> Vec<Vec<RankPair>> {
        let pair = |from, to| RankPair { from, to };
        let (half, last) = (ranks / 2, ranks - 1);
        let left_over = (ranks % 2 == 1).then_some(pair(last, last));
        let in_one_round =
            |nth: &dyn Fn(usize) -> RankPair| vec![(0..half).map(nth).chain(left_over).collect()];
        match self {
            Self::Halves => in_one_round(&|nth| pair(nth, half + nth)),
            Self::FirstLast => vec![vec![pair(0, last)]],
            Self::All if ranks > 1 => {
                let mut rounds = tournament(ranks);
                if !duplex {
                    let reverse = |round: &Vec<RankPair>| {
                        round.iter().map(|one| pair(one.to, one.from)).collect()
                    };
                    rounds.extend(rounds.iter().map(reverse).collect::<Vec<_>>());
                }
                rounds
            }
            Self::Neighbours | Self::All => in_one_round(&|nth| pair(2 * nth, 2 * nth + 1)),
        }
    }
}

/// In round `r`, two ranks on a circle of odd length meet if their numbers add up to `r`. The one
/// that would meet itself takes the rank outside the circle, if there is one.
fn tournament(ranks: usize) -> Vec<Vec<RankPair>> {
    let circle = (ranks - 1) | 1;
    let round = |sum| {
        let meeting = |from| {
            let to = (sum + circle - from) % circle;
            let to = if to == from { circle } else { to };
            (from < to && to < ranks).then_some(RankPair { from, to })
        };
        (0..circle).filter_map(meeting).collect()
    };
    (0..circle).map(round).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn each_pairing_is_what_its_name_says() {
        let pairs = |pairing: Pairing, ranks| -> Vec<_> {
            let [round] = &pairing.rounds(ranks, false)[..] else {
                panic!("more than one round");
            };
            round.iter().map(|pair| (pair.from, pair.to)).collect()
        };
        assert_eq!(pairs(Pairing::Neighbours, 5), [(0, 1), (2, 3), (4, 4)]);
        assert_eq!(pairs(Pairing::Halves, 5), [(0, 2), (1, 3), (4, 4)]);
        assert_eq!(pairs(Pairing::Halves, 6), [(0, 3), (1, 4), (2, 5)]);
        assert_eq!(pairs(Pairing::FirstLast, 5), [(0, 4)]);
        for &pairing in Pairing::value_variants() {
            assert_eq!(pairs(pairing, 1), [(0, 0)]);
        }
    }

    #[test]
    fn every_pair_meets_once_each_way_in_the_fewest_rounds() {
        for ranks in (2..20).chain([511, 512]) {
            let rounds = Pairing::All.rounds(ranks, false);
            assert_eq!(rounds.len(), 2 * (ranks - 1 + ranks % 2));
            assert_eq!(Pairing::All.rounds(ranks, true).len(), rounds.len() / 2);
            let mut met = HashSet::new();
            for round in rounds {
                let mut busy = HashSet::new();
                for pair in round {
                    assert!(pair.from.max(pair.to) < ranks && met.insert(pair));
                    assert!(busy.insert(pair.from) && busy.insert(pair.to));
                }
            }
            assert_eq!(met.len(), ranks * (ranks - 1));
        }
    }
}
