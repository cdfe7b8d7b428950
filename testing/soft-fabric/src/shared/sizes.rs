//! How much the shared file has room for.

pub const MAX_PATHS: usize = 256;
pub const MAX_DEVICES: usize = 16;
pub const GID_TABLE_LEN: usize = 32;
/// One bit of a process's `news` each, beside [`PORT_NEWS`].
pub const MAX_PROCESSES: usize = 63;
pub const PORT_NEWS: u64 = 1 << MAX_PROCESSES;
/// Of each kind, in each process.
pub const MAX_OBJECTS: usize = 1 << 16;
pub const INBOX_LEN: usize = 1 << 14;
pub const RECEIVE_WORDS: usize = 1 << 24;
pub const PORT_LOG_LEN: usize = 1 << 10;
