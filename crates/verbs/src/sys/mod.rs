//! The types and constants of `<infiniband/verbs.h>`, in their C spelling.
//!
//! Enums and flags are plain `u32` constants, so that a value from a newer library is never
//! undefined behaviour. Every struct's `Default` is all zeroes. `tests/layout.rs` checks each
//! size, offset and value against the real header.

#![allow(non_camel_case_types)]

mod constants;
mod types;

pub use constants::*;
pub use types::*;

/// How Rust lays out one struct, for comparison with the header.
#[doc(hidden)]
pub struct Layout {
    pub name: &'static str,
    pub size: usize,
    pub align: usize,
    /// Each field's name, offset and size.
    pub fields: &'static [(&'static str, usize, usize)],
}
