//! A strict user-space libibverbs over the soft fabric. See `testing/soft-fabric/README.md`.
//!
//! `exports` is the C surface, `nic` the model behind it, and `driver` the one instance of
//! that model in a process, with the thread that keeps it moving. `firmware` makes control calls
//! wait.

mod driver;
mod exports;
mod firmware;
mod nic;
