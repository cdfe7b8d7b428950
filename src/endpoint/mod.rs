//! Endpoints: messages, puts, gets and atomics between any two processes.
