//! Posted receives, where a peer's NIC can take them.

use braid_soft_fabric::shared::{Process, RECEIVE_WORDS, U64};
use braid_verbs::sys::*;

use super::request::MAX_SGE;
use super::site::Result;

pub struct Receive {
    pub wr_id: u64,
    /// Unused entries have no length.
    pub buffers: [ibv_sge; MAX_SGE],
}

/// A queue's words in the shared file: the header below, then the entries.
#[derive(Clone, Copy)]
pub struct Ring(&'static [U64]);

const TAKEN: usize = 0;
const POSTED: usize = 1;
const CAPACITY: usize = 2;
const SGES: usize = 3;
const PD: usize = 4;
const HEADER: usize = 5;

impl Ring {
    pub fn at(process: &'static Process, start: u32) -> Self {
        Self(&process.receives[start as usize..])
    }

    pub fn words(capacity: u32, max_sge: u32) -> usize {
        HEADER + capacity as usize * Self::entry_words(max_sge as usize)
    }

    pub fn initialise(self, pd: u32, capacity: u32, max_sge: u32) {
        for (word, value) in [
            (TAKEN, 0),
            (POSTED, 0),
            (CAPACITY, capacity),
            (SGES, max_sge),
            (PD, pd),
        ] {
            self.0[word].set(value.into());
        }
    }

    fn entry_words(sges: usize) -> usize {
        1 + 2 * sges
    }

    fn entry(self, position: u64) -> &'static [U64] {
        let words = Self::entry_words(self.0[SGES].get() as usize);
        &self.0[HEADER + (position % self.0[CAPACITY].get()) as usize * words..][..words]
    }

    pub fn pd(self) -> u32 {
        self.0[PD].get() as u32
    }

    pub fn push(self, wr_id: u64, buffers: &[ibv_sge]) {
        let position = self.0[POSTED].get();
        let entry = self.entry(position);
        entry[0].set(wr_id);
        for (index, words) in entry[1..].chunks(2).enumerate() {
            let buffer = buffers.get(index).copied().unwrap_or_default();
            words[0].set(buffer.addr);
            words[1].set(u64::from(buffer.lkey) << 32 | u64::from(buffer.length));
        }
        self.0[POSTED].set(position + 1);
    }

    pub fn take(self) -> Option<Receive> {
        loop {
            let position = self.0[TAKEN].get();
            if position == self.0[POSTED].get() {
                return None;
            }
            // Read first: once the entry is taken, its owner may post over it.
            let entry = self.entry(position);
            let mut receive = Receive {
                wr_id: entry[0].get(),
                buffers: Default::default(),
            };
            for (buffer, words) in receive.buffers.iter_mut().zip(entry[1..].chunks(2)) {
                let packed = words[1].get();
                *buffer = ibv_sge {
                    addr: words[0].get(),
                    length: packed as u32,
                    lkey: (packed >> 32) as u32,
                };
            }
            if self.0[TAKEN].replace(position, position + 1) {
                return Some(receive);
            }
        }
    }
}

/// Hands out this process's part of the shared file, reusing blocks by size.
#[derive(Default)]
pub struct Space {
    used: usize,
    free: std::collections::BTreeMap<usize, Vec<u32>>,
}

impl Space {
    pub fn release(&mut self, start: u32, words: usize) {
        self.free.entry(words).or_default().push(start);
    }

    pub fn allocate(&mut self, words: usize) -> Result<u32> {
        if let Some(start) = self.free.get_mut(&words).and_then(Vec::pop) {
            return Ok(start);
        }
        if self.used + words > RECEIVE_WORDS {
            return Err(libc::ENOMEM);
        }
        self.used += words;
        Ok((self.used - words) as u32)
    }
}
