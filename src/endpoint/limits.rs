//! What endpoints take at most.

/// Contexts of one endpoint.
pub const MAX_CONTEXTS: usize = 256;

/// Bytes of an injected send or put. Any transfer of host memory up to this size is copied, and
/// needs no answer before it leaves.
pub const MAX_INJECT: usize = 8192;

/// Slices in the list of one operation.
pub const MAX_PARTS: usize = 16;

/// Operations of one context that are unfinished, or finished and not yet waited for.
pub const MAX_PENDING: usize = 4096;

/// Bytes of the values of one atomic operation.
pub const MAX_ATOMIC_BYTES: usize = 4096;

/// What a context holds for each sending context, of messages that have no receive yet and of
/// puts' completion data that has not been taken. Each costs 64 bytes beyond what it carries.
/// Further ones wait at the sender.
pub const EARLY_BYTES: usize = 256 << 10;
