//! What only the TCP transport does.

mod holdback;
mod workers;
