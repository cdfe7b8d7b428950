//! What a fuzz target is, and how it runs as a seeded property test. See `testing/fuzz/README.md`.

use std::panic::{catch_unwind, resume_unwind};

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// Inputs that are scripts have steps of this many bytes, so that a mutation spoils only one.
pub const STEP: usize = 16;

pub type Step = [u8; STEP];

/// The step that begins with these bytes.
pub fn step(start: &[u8]) -> Step {
    std::array::from_fn(|index| start.get(index).copied().unwrap_or(0))
}

#[derive(Clone, Copy)]
pub struct Target {
    pub name: &'static str,
    /// Valid inputs, from which mutation starts.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// Panics if a property does not hold. Returns whether the input got deep: it was decoded, or
    /// moved a message.
    pub body: fn(&[u8]) -> bool,
}

impl Target {
    /// Runs the seeds and so many mutants of them, the same ones each time.
    pub fn exercise(&self, mutants: usize) {
        let seeds = (self.seeds)();
        for seed in &seeds {
            assert!(self.run(seed), "a seed is refused: {}", seed.escape_ascii());
        }
        let mut dice = ChaCha8Rng::seed_from_u64(1);
        let gets_deep = |seed: &&Vec<u8>| {
            let mut input = seed.to_vec();
            for _ in 0..1 << dice.random_range(0..4) {
                mutate(&mut input, &seeds, &mut dice);
            }
            self.run(&input)
        };
        let deep = seeds.iter().cycle().take(mutants).filter(gets_deep).count();
        println!("{}: {deep} of {mutants} mutants got deep", self.name);
        assert!(deep >= mutants / 20, "too few for the test to mean much");
    }

    fn run(&self, input: &[u8]) -> bool {
        catch_unwind(|| (self.body)(input)).unwrap_or_else(|panic| {
            println!("the input was b\"{}\"", input.escape_ascii());
            resume_unwind(panic)
        })
    }
}

fn mutate(input: &mut Vec<u8>, seeds: &[Vec<u8>], dice: &mut ChaCha8Rng) {
    let donor = seeds.choose(dice).expect("a target has seeds");
    if input.is_empty() {
        return input.clone_from(donor);
    }
    let at = dice.random_range(0..input.len());
    match dice.random_range(0..12) {
        0..3 => input[at] = dice.random(),
        3..5 => input[at] = dice.random_range(0..10),
        5 => input[at] ^= 1 << dice.random_range(0..8),
        6 => input[at] = input[at].wrapping_add_signed(dice.random_range(-2..=2)),
        7 => input[at..].iter_mut().take(4).for_each(|byte| *byte = 255),
        8 => input.truncate(at),
        9 => input.insert(at, input[at]),
        _ => {
            let steps: Vec<_> = donor.chunks(STEP).collect();
            let (at, step) = (at - at % STEP, steps.choose(dice).copied());
            input.splice(at..at, step.unwrap_or_default().iter().copied());
        }
    }
}
