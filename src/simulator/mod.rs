//! A deterministic simulator: the real halves and policies over modelled lanes, on a virtual
//! clock. `testing/README.md` says how to run it.

// The model.
mod calls;
mod control;
mod dice;
mod firmware;
mod loans;
mod model;
mod network;
mod process;
mod socket;
mod tcp;
mod trace;
mod verbs;
mod world;

// Fault schedules.
mod faults;
mod hosts;
mod plan;

// Policies.
mod flood;
mod scenarios;
