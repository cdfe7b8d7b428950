//! What runs a half: the host's calls, the monitor thread, and the hand-over between the two.

mod connection;
mod desk;
mod device;
mod driver;
mod handover;
mod inspect;
mod monitor;
mod observe;
mod port_events;
mod register;
mod shared;

/// What the hand-over is built on.
mod primitives {
    pub use std::sync::Mutex;
    pub use std::sync::atomic::{AtomicBool, AtomicU64};
    pub use std::thread::yield_now;

    pub use atomic_refcell::{AtomicRefCell, AtomicRefMut};

    pub use crate::clock::{MILLISECOND, Nanos, now};
    pub use crate::locks::{lock, try_lock};
}

pub use connection::{Connection, Kind, Transfer};
pub use desk::{Desk, Line, Seat};
pub use device::{Device, Member, Process, neighbours, ports_of};
#[cfg(test)]
pub use driver::{Driver, State};
pub use handover::ControlPlane;
#[cfg(test)]
pub use handover::Wake;
pub use monitor::{Subscription, Watched};
pub use port_events::PortEvents;
pub use shared::{Facts, Shared, SharedHalf, Status};
