use std::fmt::Debug;
use std::time::Duration;

use braid::group::{Group, Job, Number, Progress, Reduction};
use braid_tests_mpi::Ground::{Tcp, Verbs};
use braid_tests_mpi::{Env, Ground, Rank, on_ranks, until};
use fastrand::Rng;
use mpi::collective::SystemOperation;
use mpi::topology::{Color, SimpleCommunicator};
use mpi::traits::*;
use rstest::rstest;

use super::{LONG, NO_TIME, committed, create, done, join, says};

/// Either side of the change from doubling to halving, for 4 and 8 bytes.
const LENGTHS: [usize; 7] = [0, 1, 3, 1024, 1025, 2048, 2049];
/// Of 8 bytes each: a ring where the ranks are no power of two, and a second, short segment.
fn long(members: usize) -> usize {
    members.max(2) * (64 << 10) + 1031
}

#[rstest]
fn collectives_agree_with_mpi(
    #[values(1, 2, 3, 4, 5, 6, 7)] ranks: usize,
    #[values(Verbs, Tcp)] ground: Ground,
) {
    on_ranks(ranks, ground, Env::default(), |rank| {
        let job = &mut join(rank);
        assert_eq!(job.members(Group::ALL).unwrap(), Vec::from_iter(0..ranks));
        let mut pair = Pair::new(job, Group::ALL, rank.world());
        pair.every_reduction();
        pair.inexact_sums_have_the_same_bits();
        pair.operands_keep_their_order();
        overlapping_groups(rank, job);
        for late in 0..ranks {
            a_late_rank(rank, job, late);
        }
        done(job.barrier(Group::ALL, None));
    });
}

/// A group, and a communicator of the same ranks.
struct Pair<'a> {
    job: &'a mut Job,
    group: Group,
    mpi: SimpleCommunicator,
    dice: Rng,
}

impl<'a> Pair<'a> {
    fn new(job: &'a mut Job, group: Group, mpi: SimpleCommunicator) -> Self {
        let dice = Rng::with_seed(job.rank() as u64);
        Self {
            job,
            group,
            mpi,
            dice,
        }
    }

    fn every_reduction(&mut self) {
        for length in LENGTHS {
            // Open MPI 4 sums 32 and 64 bits with wrapping, but orders the top half of u64 as signed.
            self.compare(length, |dice| dice.i32(..));
            self.compare(length, |dice| dice.u32(..));
            self.compare(length, |dice| dice.i64(..));
            self.compare(length, |dice| dice.u64(..1 << 63));
            // Sums of these are exact, in whatever order MPI adds.
            self.compare(length, |dice| f32::from(dice.i16(..)) / 8.0);
            self.compare(length, |dice| f64::from(dice.i32(..)) / 8.0);
        }
        let length = long(self.mpi.size() as usize);
        self.compare_one(Reduction::Sum, length, |dice| dice.i64(..));
    }

    fn compare<T>(&mut self, length: usize, draw: fn(&mut Rng) -> T)
    where
        T: Number + Equivalence + PartialEq + Debug,
    {
        for reduction in [Reduction::Min, Reduction::Max, Reduction::Sum] {
            self.compare_one(reduction, length, draw);
        }
    }

    fn compare_one<T>(&mut self, reduction: Reduction, length: usize, draw: fn(&mut Rng) -> T)
    where
        T: Number + Equivalence + PartialEq + Debug,
    {
        let mut ours: Vec<_> = (0..length).map(|_| draw(&mut self.dice)).collect();
        let theirs = by_mpi(&self.mpi, reduction, &ours);
        done(self.job.allreduce(self.group, reduction, &mut ours, LONG));
        let name = std::any::type_name::<T>();
        assert!(ours == theirs, "{reduction:?} of {length} × {name}");
    }

    fn inexact_sums_have_the_same_bits(&mut self) {
        for length in [100, 5000, 40_000] {
            let draw = |_| (self.dice.f64() - 0.5) * 10f64.powi(self.dice.i32(-6..6));
            let mut ours: Vec<_> = (0..length).map(draw).collect();
            ours[0] = f64::from_bits(f64::NAN.to_bits() + self.job.rank() as u64);
            let theirs = by_mpi(&self.mpi, Reduction::Sum, &ours);
            done((self.job).allreduce(self.group, Reduction::Sum, &mut ours, LONG));
            assert!(ours[0].is_nan());
            assert!((1..length).all(|at| (ours[at] - theirs[at]).abs() < 1e-9));
            let bits: Vec<_> = ours.iter().map(|value| value.to_bits()).collect();
            let mut first = bits.clone();
            self.mpi.process_at_rank(0).broadcast_into(&mut first[..]);
            assert!(bits == first, "{length} sums differ from rank 0's");
        }
    }

    /// Composes maps x → ax + b. The third number makes a size that divides no power of two.
    fn operands_keep_their_order(&mut self) {
        fn compose(left: &mut [u64; 3], right: &[u64; 3]) {
            let shift = left[1].wrapping_mul(right[0]).wrapping_add(right[1]);
            *left = [left[0].wrapping_mul(right[0]), shift, left[2] ^ right[2]];
        }
        let members = self.mpi.size() as usize;
        for length in [1, 400, long(members.min(3)) / 3] {
            let draw = |_| [(); 3].map(|_| self.dice.u64(..) | 1);
            let mut ours: Vec<_> = (0..length).map(draw).collect();
            let mut all = vec![[0; 3]; length * members];
            (self.mpi).all_gather_into(ours.as_flattened(), all.as_flattened_mut());
            let (due, rest) = all.split_at_mut(length);
            for (at, operand) in rest.iter().enumerate() {
                compose(&mut due[at % length], operand);
            }
            done((self.job).allreduce_with(self.group, compose, &mut ours, LONG));
            assert!(ours == due, "{length} maps");
        }
    }
}

fn by_mpi<T: Equivalence + Copy>(mpi: &SimpleCommunicator, how: Reduction, mine: &[T]) -> Vec<T> {
    let operation = match how {
        Reduction::Min => SystemOperation::min(),
        Reduction::Max => SystemOperation::max(),
        _ => SystemOperation::sum(),
    };
    let mut result = mine.to_vec();
    if !mine.is_empty() {
        mpi.all_reduce_into(mine, &mut result[..], operation);
    }
    result
}

fn overlapping_groups(rank: &Rank, job: &mut Job) {
    type Has = fn(usize) -> bool;
    // The first two make a pair of disjoint groups with one number.
    let rules: [(u32, Has); 4] = [
        (0, |rank| rank % 2 == 0),
        (0, |rank| rank % 2 == 1),
        (1, |rank| rank < 5),
        (u32::MAX, |rank| rank > 0),
    ];
    let mut mine = Vec::new();
    for (number, has) in rules {
        let color = has(rank.index).then(|| Color::with_value(0));
        let split = (rank.world()).split_by_color(color.unwrap_or(Color::undefined()));
        let Some(mpi) = split else { continue };
        let members: Vec<_> = (0..rank.count).filter(|&rank| has(rank)).collect();
        let group = committed(job, number, &members);
        assert_eq!(job.members(group).unwrap(), members);
        let mut pair = Pair::new(job, group, mpi);
        pair.compare(5, |dice| dice.i32(..));
        let values: Vec<_> = (0..20_000).map(|_| pair.dice.i64(..)).collect();
        mine.push((group, by_mpi(&pair.mpi, Reduction::Sum, &values), values));
    }
    // All at once, and begun in different orders.
    let turn = rank.index % mine.len();
    mine.rotate_left(turn);
    until("the overlapping allreduces", || {
        mine.retain_mut(|(group, due, values)| {
            let progress = job.allreduce(*group, Reduction::Sum, values, NO_TIME);
            let is_done = progress.unwrap().is_done();
            if is_done {
                assert!(values == due, "{group}");
                job.delete(*group).unwrap();
            }
            !is_done
        });
        mine.is_empty()
    });
}

/// The late rank begins only after MPI's barrier, which the others enter after their timeouts.
fn a_late_rank(rank: &Rank, job: &mut Job, late: usize) {
    let all = Vec::from_iter(0..rank.count);
    let group = create(job, 100 + late as u32, &all);
    let is_late = rank.index == late;
    let resume = |job: &mut Job, call: &mut dyn FnMut(&mut Job, _) -> _| {
        if !is_late {
            for timeout in [NO_TIME, Some(Duration::from_millis(2)), NO_TIME] {
                let progress: braid::Result<Progress> = call(job, timeout);
                assert_eq!(progress.unwrap(), Progress::TimedOut);
            }
            let other = job.allreduce(group, Reduction::Min, &mut [0u32], LONG);
            says(other, "timed out and has to be called again");
        }
        rank.barrier();
        done(call(job, LONG.filter(|_| late % 2 == 1)));
    };
    resume(job, &mut |job, timeout| job.commit(group, timeout));
    resume(job, &mut |job, timeout| job.barrier(group, timeout));
    for length in [2, 30_000] {
        let mut values: Vec<_> = (0..length).map(|at| at << rank.index).collect();
        let due = by_mpi::<i64>(&rank.world(), Reduction::Sum, &values);
        resume(job, &mut |job, timeout| {
            job.allreduce(group, Reduction::Sum, &mut values, timeout)
        });
        assert!(values == due);
    }
    job.delete(group).unwrap();
}
