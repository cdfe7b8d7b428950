//! What an instruction works on: one warp's registers, in one call of a function.

use zerocopy::FromZeros;

pub const WARP_SIZE: usize = 32;
/// Registers in a frame. Only those that are used take memory.
pub const SLOTS: usize = 1 << 14;
/// Each thread's local memory in a frame.
pub const LOCAL: usize = 1024;
/// A block's shared memory: the declared variables, then the part that a launch sizes.
pub const STATIC_SHARED: usize = 128 << 10;
pub const DYNAMIC_SHARED: usize = 227 << 10;

/// Some of a warp's threads, a bit for each.
pub type Threads = u32;

/// Each thread's value. Above the width of its type the bits are arbitrary, so whatever depends on
/// them cuts them off first.
pub type Register = [u64; WARP_SIZE];

/// A register's place in a frame.
pub type Slot = usize;

/// The first slots of every frame, which a launch fills.
#[derive(Clone, Copy)]
pub enum Special {
    Thread,
    BlockSize,
    Block,
    GridSize,
    /// The address of the thread's local memory.
    Local,
    /// The address of the kernel's arguments.
    Arguments,
    /// As a predicate, it holds for every thread. As a register, it takes unwanted results.
    Spare,
}

pub const FIRST_FREE_SLOT: Slot = Special::Spare as Slot + 1;

pub enum Source {
    Register(Slot),
    Constant(&'static Register),
}

#[derive(Clone, Copy)]
pub struct Predicate {
    pub slot: Slot,
    pub is_negated: bool,
}

impl Predicate {
    pub const fn constant(value: bool) -> Self {
        Self {
            slot: Special::Spare as Slot,
            is_negated: !value,
        }
    }
}

#[derive(FromZeros)]
pub struct Frame {
    registers: [Register; SLOTS],
    predicates: [Threads; SLOTS],
    local: [[u128; LOCAL / 16]; WARP_SIZE],
    /// The address of the block's shared memory.
    pub shared: usize,
    /// Whether a load has watched memory that others may change, and whether a store has changed
    /// memory that others may watch. A loop that does only the first is waiting.
    pub has_polled: bool,
    pub has_stored: bool,
}

/// What every frame of a warp starts with.
#[derive(Clone, Copy, Default)]
pub struct Surroundings {
    pub first_thread: u32,
    pub block_size: u32,
    pub block: u32,
    pub grid_size: u32,
    pub arguments: usize,
    pub shared: usize,
}

impl Frame {
    pub fn prepare(&mut self, around: &Surroundings) {
        let local = self.local.as_mut_ptr().expose_provenance();
        let mut fill = |special: Special, first: u64, step: usize| {
            self.registers[special as Slot] = std::array::from_fn(|at| first + (at * step) as u64);
        };
        fill(Special::Thread, around.first_thread.into(), 1);
        fill(Special::BlockSize, around.block_size.into(), 0);
        fill(Special::Block, around.block.into(), 0);
        fill(Special::GridSize, around.grid_size.into(), 0);
        fill(Special::Local, local as u64, LOCAL);
        fill(Special::Arguments, around.arguments as u64, 0);
        self.predicates[Special::Spare as Slot] = Threads::MAX;
        self.shared = around.shared;
    }

    pub fn read<'a>(&'a self, source: &'a Source) -> &'a Register {
        match source {
            Source::Register(slot) => &self.registers[*slot],
            Source::Constant(values) => values,
        }
    }

    pub fn write(&mut self, slot: Slot, threads: Threads, values: &Register) {
        let register = &mut self.registers[slot];
        if threads == Threads::MAX {
            *register = *values;
        } else {
            upward(threads, |thread| register[thread] = values[thread]);
        }
    }

    pub fn register(&mut self, slot: Slot) -> &mut Register {
        &mut self.registers[slot]
    }

    /// The threads for which it holds.
    pub fn test(&self, predicate: Predicate) -> Threads {
        self.predicates[predicate.slot] ^ all_if(predicate.is_negated)
    }

    pub fn set(&mut self, slot: Slot, threads: Threads, holds: Threads) {
        self.predicates[slot] = self.predicates[slot] & !threads | holds & threads;
    }
}

pub fn all_if(condition: bool) -> Threads {
    Threads::from(condition).wrapping_neg()
}

pub fn upward(mut threads: Threads, mut visit: impl FnMut(usize)) {
    if threads == Threads::MAX {
        return (0..WARP_SIZE).for_each(visit);
    }
    while threads != 0 {
        visit(threads.trailing_zeros() as usize);
        threads &= threads - 1;
    }
}

pub fn downward(threads: Threads, mut visit: impl FnMut(usize)) {
    upward(threads.reverse_bits(), |at| visit(WARP_SIZE - 1 - at));
}
