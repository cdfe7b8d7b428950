//! Words that several processes read and write.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

/// Defines a word of shared memory. All accesses are sequentially consistent, which the
/// "announce, then check" handshakes between processes rely on.
macro_rules! word {
    ($name:ident, $atomic:ty, $value:ty) => {
        #[repr(transparent)]
        pub struct $name(pub(super) $atomic);

        impl $name {
            #[inline]
            pub fn get(&self) -> $value {
                self.0.load(SeqCst)
            }

            #[inline]
            pub fn set(&self, value: $value) {
                self.0.store(value, SeqCst);
            }

            /// Returns the value before.
            #[inline]
            pub fn add(&self, value: $value) -> $value {
                self.0.fetch_add(value, SeqCst)
            }

            #[inline]
            pub fn swap(&self, value: $value) -> $value {
                self.0.swap(value, SeqCst)
            }

            /// Stores `new` only over `old`, and says whether it did.
            #[inline]
            pub fn replace(&self, old: $value, new: $value) -> bool {
                self.0.compare_exchange(old, new, SeqCst, SeqCst).is_ok()
            }
        }
    };
}
word!(U32, AtomicU32, u32);
word!(U64, AtomicU64, u64);

impl U32 {
    /// Counts down, and says whether there was anything left.
    pub fn take_one(&self) -> bool {
        self.0
            .fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1))
            .is_ok()
    }
}
