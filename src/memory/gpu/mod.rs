//! GPU runtimes, opened at run time.

/// A number that no other allocation in this process has had, if a runtime that the process has
/// already loaded knows the address.
pub fn allocation_id(_address: u64) -> Option<u64> {
    None
}
