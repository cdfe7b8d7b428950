//! Endpoints as a program uses them, on TCP over loopback and on the soft fabric.

mod atomics;
mod endings;
mod faults;
mod gpu;
mod ground;
mod messages;
mod pair;
mod refusals;
mod sweep;
mod wire;
