//! libibverbs, opened at run time.

pub mod sys;
