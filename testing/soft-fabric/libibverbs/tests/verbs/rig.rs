//! All that the tests build on.

pub use braid_soft_fabric::*;
pub use braid_verbs::sys::*;

pub use crate::device::*;
pub use crate::end::*;
pub use crate::library::*;
pub use crate::run::*;
