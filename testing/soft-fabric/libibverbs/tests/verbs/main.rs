//! Tests the built library through its C surface. Each test runs in a process and on a fabric
//! of its own. Times are only ever checked from below, so load cannot fail a test.

mod device;
mod devices;
mod end;
mod events;
mod faults;
mod firmware;
mod library;
mod paths;
mod peer;
mod processes;
mod rig;
mod run;
mod strictness;
mod transfers;
