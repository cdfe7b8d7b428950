//! Groups of ranks: barrier and allreduce.
