//! NCCL's operations: what each rank puts in, and what it must get out.

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

/// What a result holds before NCCL writes it. No input, and no sum of inputs, is negative.
pub const UNWRITTEN: f32 = -1.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
#[value(rename_all = "lower")]
pub enum Operation {
    Allreduce,
    ReduceScatter,
    Allgather,
    Broadcast,
    /// Each rank sends to the next, and receives from the one before.
    SendRecv,
    AllToAll,
}

impl Operation {
    pub const ALL: [Self; 6] = [
        Self::Allreduce,
        Self::ReduceScatter,
        Self::Allgather,
        Self::Broadcast,
        Self::SendRecv,
        Self::AllToAll,
    ];

    /// Where a buffer has a part for each rank, `bytes` is the size of one part.
    pub const fn of(self, bytes: usize) -> Work {
        Work {
            operation: self,
            bytes,
            times: 1,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Work {
    pub operation: Operation,
    pub bytes: usize,
    /// Launches that follow each other without a wait. Each has data and a result of its own.
    pub times: usize,
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.operation.to_possible_value().ok_or(fmt::Error)?;
        let size = indicatif::BinaryBytes(self.bytes as u64).to_string();
        f.pad(&format!(
            "{} of {}",
            name.get_name(),
            size.replace(".00", "")
        ))
    }
}

/// One rank's share of some work, in 32-bit floats.
#[derive(Clone, Copy)]
pub struct Share {
    pub work: Work,
    /// Makes the data differ from that of the job's other operations.
    pub round: usize,
    pub rank: usize,
    pub ranks: usize,
}

impl Share {
    /// The elements in a part.
    pub fn count(&self) -> usize {
        self.work.bytes / size_of::<f32>()
    }

    pub fn root(&self) -> usize {
        self.round % self.ranks
    }

    pub fn previous(&self) -> usize {
        (self.rank + self.ranks - 1) % self.ranks
    }

    /// The elements from one launch's result to the next. A gap follows each, to show an overrun.
    pub fn stride(&self) -> usize {
        (self.result_len() + 1).next_multiple_of(32)
    }

    fn result_len(&self) -> usize {
        match self.work.operation {
            Operation::Allgather | Operation::AllToAll => self.count() * self.ranks,
            _ => self.count(),
        }
    }

    pub fn input(&self) -> Vec<f32> {
        let parts = match self.work.operation {
            Operation::ReduceScatter | Operation::AllToAll => self.ranks,
            _ => 1,
        };
        let length = parts * self.count() + self.shift(self.work.times - 1);
        self.values(self.rank, 0, length).collect()
    }

    /// The element at which a launch's input starts. Were all alike, a stale one would pass.
    pub fn shift(&self, launch: usize) -> usize {
        launch * 32
    }

    /// Whole numbers of 16 bits, so that a sum over 256 ranks is exact in any order.
    fn values(&self, rank: usize, start: usize, length: usize) -> impl Iterator<Item = f32> {
        let first = start + self.round * 7919 + rank * 104_729;
        let scatter = |index: usize| (index as u32).wrapping_mul(2_654_435_761) >> 16;
        (first..first + length).map(move |index| scatter(index) as f32)
    }

    fn expected(&self, launch: usize) -> Vec<f32> {
        let (count, shift) = (self.count(), self.shift(launch));
        let part = |rank, part: usize| self.values(rank, shift + part * count, count);
        let gather = |index| (0..self.ranks).flat_map(move |rank| part(rank, index));
        let sum = |index| {
            let mut sums = vec![0.0; self.count()];
            for rank in 0..self.ranks {
                (sums.iter_mut().zip(part(rank, index))).for_each(|(sum, value)| *sum += value);
            }
            sums
        };
        let mut expected = match self.work.operation {
            Operation::Allreduce => sum(0),
            Operation::ReduceScatter => sum(self.rank),
            Operation::Allgather => gather(0).collect(),
            Operation::AllToAll => gather(self.rank).collect(),
            Operation::Broadcast => part(self.root(), 0).collect(),
            Operation::SendRecv => part(self.previous(), 0).collect(),
        };
        expected.resize(self.stride(), UNWRITTEN);
        expected
    }

    /// Describes the first element of all launches' results whose bits are wrong.
    pub fn find_error(&self, results: &[f32]) -> Option<String> {
        let mut launches = results.chunks(self.stride()).enumerate();
        launches.find_map(|(launch, result)| {
            let expected = self.expected(launch);
            let is_wrong = |&at: &usize| result[at].to_bits() != expected[at].to_bits();
            let mut wrong = (0..result.len()).filter(is_wrong);
            let (at, work, more) = (wrong.next()?, self.work, wrong.count());
            let (got, wanted) = (result[at], expected[at]);
            Some(format!(
                "element {at} of launch {launch} of {work} is {got}, not {wanted}; {more} more are wrong"
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_wrong_bit_anywhere_is_found_and_so_is_an_earlier_result() {
        for operation in Operation::ALL {
            let share = Share {
                work: operation.of(40),
                round: 5,
                rank: 1,
                ranks: 3,
            };
            let right = [share.expected(0), share.expected(1)].concat();
            assert_eq!(share.find_error(&right), None);
            for at in 0..right.len() {
                let mut wrong = right.clone();
                wrong[at] = f32::from_bits(wrong[at].to_bits() ^ 1);
                let (launch, element) = (at / share.stride(), at % share.stride());
                let error = share.find_error(&wrong).unwrap();
                assert!(error.starts_with(&format!("element {element} of launch {launch} ")));
            }
            let stale = Share { round: 2, ..share }.expected(0);
            assert!(share.find_error(&stale).is_some());
            assert!(share.find_error(&share.expected(0).repeat(2)).is_some());
        }
    }
}
