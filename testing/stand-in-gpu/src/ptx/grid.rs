//! A running kernel: its blocks, and the barriers at which their warps meet.

use anyhow::{Context, Result};

use super::frame::{DYNAMIC_SHARED, STATIC_SHARED, Surroundings, WARP_SIZE};
use super::library::Library;
use super::linker::Linker;
use super::warp::{Tally, Warp};

pub struct Launch {
    pub kernel: &'static str,
    pub blocks: u32,
    /// In each block.
    pub threads: u32,
    pub arguments: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// For the host, or for another kernel.
    Waiting,
    Moved,
    Finished,
}

pub struct Grid {
    /// Its threads hold the address of its arguments.
    launch: Launch,
    blocks: Vec<Block>,
}

struct Block {
    warps: Vec<Warp>,
    shared: Vec<u128>,
}

pub struct Processor {
    linker: Linker,
    /// Of kernels that have finished. Fresh memory would cost more than a small kernel's work.
    spare_blocks: Vec<Block>,
}

impl Processor {
    pub fn new(library: &'static Library) -> Self {
        Self {
            linker: Linker::new(library),
            spare_blocks: Vec::new(),
        }
    }

    pub fn launch(&mut self, launch: Launch) -> Result<Grid> {
        let kernel = self.linker.kernel(launch.kernel)?;
        let mut blocks = Vec::new();
        for number in 0..launch.blocks {
            let mut block = self.spare_blocks.pop().unwrap_or_else(|| Block {
                warps: Vec::new(),
                shared: vec![0; (STATIC_SHARED + DYNAMIC_SHARED) / 16],
            });
            let first_threads = (0..launch.threads).step_by(WARP_SIZE);
            let warps = first_threads.len().max(block.warps.len());
            block.warps.resize_with(warps, Warp::default);
            for (warp, first_thread) in block.warps.iter_mut().zip(first_threads) {
                let surroundings = Surroundings {
                    first_thread,
                    block_size: launch.threads,
                    block: number,
                    grid_size: launch.blocks,
                    arguments: launch.arguments.as_ptr().expose_provenance(),
                    shared: block.shared.as_mut_ptr().expose_provenance(),
                };
                warp.start(kernel, surroundings)?;
            }
            blocks.push(block);
        }
        Ok(Grid { launch, blocks })
    }

    /// Where its threads are.
    pub fn describe(&mut self, grid: &Grid) -> Result<String> {
        let warps = grid.blocks.iter().flat_map(|block| &block.warps);
        let lines: Result<String> = warps.map(|warp| warp.describe(&mut self.linker)).collect();
        Ok(format!("{}\n{}", grid.launch.kernel, lines?))
    }

    /// Gives each warp one turn.
    pub fn step(&mut self, grid: &mut Grid) -> Result<Progress> {
        let mut has_moved = false;
        for block in &mut grid.blocks {
            has_moved |= block.step(&mut self.linker).context(grid.launch.kernel)?;
        }
        let mut warps = grid.blocks.iter().flat_map(|block| &block.warps);
        Ok(if warps.all(Warp::is_finished) {
            self.spare_blocks.extend(grid.blocks.drain(..).rev());
            Progress::Finished
        } else if has_moved {
            Progress::Moved
        } else {
            Progress::Waiting
        })
    }
}

impl Block {
    fn step(&mut self, linker: &mut Linker) -> Result<bool> {
        let mut has_moved = false;
        for warp in &mut self.warps {
            has_moved |= warp.run(linker)?;
        }
        for index in 0..self.warps.len() {
            has_moved |= self.open_barrier_of(index);
        }
        Ok(has_moved)
    }

    /// A barrier counts whole warps, and never waits for one that has ended.
    fn open_barrier_of(&mut self, warp: usize) -> bool {
        let Some(barrier) = self.warps[warp].barrier() else {
            return false;
        };
        let has_arrived = |warp: &Warp| warp.barrier() == Some(barrier);
        let arrived = self.warps.iter().filter(|warp| has_arrived(warp));
        let wanted = match barrier.count {
            Some(threads) => (threads as usize).div_ceil(WARP_SIZE),
            None => self.warps.iter().filter(|warp| !warp.is_finished()).count(),
        };
        if arrived.clone().count() < wanted {
            return false;
        }
        let tally = arrived.fold(Tally::default(), |tally, warp| warp.vote(barrier, tally));
        for warp in self.warps.iter_mut().filter(|warp| has_arrived(warp)) {
            warp.pass(barrier, tally);
        }
        true
    }
}
