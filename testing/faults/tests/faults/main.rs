//! The built plugin against faults. Every case checks every byte, and none asserts a speed.

mod endings;
mod failover;
mod field;
mod inspect;
mod recovery;
mod scene;
mod setup_socket;
mod soak;
mod tcp;
