//! A strict user-space libibverbs over the soft fabric. See `docs/soft-fabric.md`.
//!
//! `exports` is the C surface, `nic` the model behind it, and `station` the one instance of
//! that model in a process, with the thread that keeps it moving.

mod exports;
mod nic;
mod station;
