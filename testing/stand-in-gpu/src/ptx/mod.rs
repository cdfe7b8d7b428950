//! An interpreter for PTX, the portable form in which NCCL's wheels also carry their kernels.
//!
//! [`fatbin`] unpacks the text and [`library`] finds what it defines. When a function is first
//! called, [`syntax`] parses it and [`linker`] makes a closure of each of its [`instructions`]. A
//! [`grid`] runs its [`warp`]s in turn, each until it waits.

pub mod fatbin;
mod frame;
mod grid;
mod instructions;
mod library;
mod linker;
mod scope;
mod syntax;
#[cfg(test)]
mod tests;
mod warp;

pub use frame::DYNAMIC_SHARED;
pub use grid::{Grid, Launch, Processor, Progress};
pub use library::Library;
