//! The counters of running jobs, for other processes to read.
