//! Writes that have left a device and have not reached their GPU.

use super::{U32, U64};

const WORDS: usize = 1 << 20;

/// Each write is its process slot, its address, its length and its bytes.
#[repr(C)]
pub struct HeldWrites {
    is_locked: U32,
    used: U64,
    words: [U64; WORDS],
}

impl HeldWrites {
    fn locked<T>(&self, work: impl FnOnce() -> T) -> T {
        while !self.is_locked.replace(0, 1) {
            std::thread::yield_now();
        }
        let outcome = work();
        self.is_locked.set(0);
        outcome
    }

    /// `false` if there is no room.
    pub fn add(&self, process: usize, address: u64, bytes: &[u8]) -> bool {
        let word = |chunk: &[u8]| {
            u64::from_ne_bytes(std::array::from_fn(|at| {
                chunk.get(at).copied().unwrap_or(0)
            }))
        };
        let words = [process as u64, address, bytes.len() as u64].into_iter();
        let (words, count) = (
            words.chain(bytes.chunks(8).map(word)),
            3 + bytes.len().div_ceil(8),
        );
        self.locked(|| {
            let room = self.words[self.used.get() as usize..].get(..count);
            room.inspect(|room| {
                room.iter().zip(words).for_each(|(to, word)| to.set(word));
                self.used.add(count as u64);
            })
            .is_some()
        })
    }

    /// Gives `land` each, oldest first.
    pub fn release(&self, mut land: impl FnMut(usize, u64, &[u8])) {
        if self.used.get() == 0 {
            return;
        }
        self.locked(|| {
            let mut rest = &self.words[..self.used.get() as usize];
            while let [process, address, length, after @ ..] = rest {
                let length = length.get() as usize;
                let words;
                (words, rest) = after.split_at(length.div_ceil(8));
                let bytes = Vec::from_iter(words.iter().flat_map(|word| word.get().to_ne_bytes()));
                land(process.get() as usize, address.get(), &bytes[..length]);
            }
            self.used.set(0);
        })
    }
}
