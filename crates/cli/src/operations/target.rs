//! The memory that puts, gets and atomics reach. Its rank makes no call for them.

use anyhow::{Context, Result, bail, ensure};
use braid::endpoint::{Access, Endpoint, Exposed, Key, Region};
use braid_host::Pattern;

use crate::measure::{Operation, SLOT_ALIGN, Work};

/// Room for `count` messages, which are used in turn.
pub(super) struct Slots {
    pub region: Region,
    pub size: usize,
    count: u64,
}

impl Slots {
    pub fn new(size: usize, count: usize) -> Result<Self> {
        let mut region = Region::new(size.next_multiple_of(SLOT_ALIGN) * count)?;
        // Untouched pages would all be one page of zeroes, which is always in the cache.
        (region.get_mut().context("a new region is in use")?).fill(0xee);
        let count = count as u64;
        Ok(Self {
            region,
            size,
            count,
        })
    }

    pub fn offset(&self, message: u64) -> usize {
        offset(self.size, message % self.count)
    }

    pub fn fill(&self, message: u64, pattern: Pattern) -> Result<()> {
        let bytes = pattern.bytes(self.size);
        Ok(self.region.write(self.offset(message), &bytes)?)
    }

    pub fn check(&self, message: u64, pattern: Pattern) -> Result<()> {
        let (due, mut found) = (pattern.bytes(self.size), vec![0; self.size]);
        self.region.read(self.offset(message), &mut found)?;
        if found != due {
            let at = std::iter::zip(&found, &due)
                .take_while(|(a, b)| a == b)
                .count();
            bail!(
                "byte {at} is {:#04x} instead of {:#04x}",
                found[at],
                due[at]
            );
        }
        Ok(())
    }
}

pub(super) fn offset(size: usize, slot: u64) -> usize {
    size.next_multiple_of(SLOT_ALIGN) * slot as usize
}

pub(super) struct Target {
    exposed: Exposed,
    slots: Slots,
    operation: Operation,
    seed: Option<u64>,
}

impl Target {
    pub fn new(
        endpoint: &Endpoint,
        operation: Operation,
        work: &Work,
        seed: Option<u64>,
    ) -> Result<Self> {
        let slots = Slots::new(work.size, work.in_flight)?;
        match (operation, seed) {
            (Operation::Atomic, _) => slots.region.write(0, &0u64.to_ne_bytes())?,
            (Operation::Get, Some(seed)) => {
                (0..slots.count).try_for_each(|slot| slots.fill(slot, Pattern(seed + slot)))?;
            }
            _ => {}
        }
        Ok(Self {
            exposed: endpoint.expose(&slots.region, Access::ReadWrite)?,
            slots,
            operation,
            seed,
        })
    }

    pub fn key(&self) -> Key {
        self.exposed.key()
    }

    /// Looks at what `count` operations have left here, without the help of a get.
    pub fn verify(&self, count: u64) -> Result<()> {
        match (self.operation, self.seed) {
            (Operation::Atomic, Some(_)) => {
                let total = self.slots.region.load::<u64>(0)?;
                ensure!(total == count, "{count} additions of 1 made {total}");
            }
            (Operation::Put, Some(seed)) => {
                for message in count.saturating_sub(self.slots.count)..count {
                    (self.slots.check(message, Pattern(seed + message)))
                        .with_context(|| format!("put {message} arrived damaged"))?;
                }
            }
            _ => {}
        }
        Ok(())
    }
}
