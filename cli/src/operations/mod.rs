//! The measurements of `braid bench --op`: puts, gets, atomics and collectives.
