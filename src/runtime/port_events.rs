//! Reads an RDMA device's asynchronous events while it has connections.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, Weak};

use braid_verbs::Context;
use braid_verbs::sys::*;

use super::monitor::{Subscription, Watched};
use crate::clock::{self, Nanos};
use crate::device::Port;
use crate::error::{Doing, Result};
use crate::fork::Withheld;
use crate::locks::{PerProcess, lock};
use crate::telemetry::bulletin;

static WATCHERS: PerProcess<Vec<Weak<PortEvents>>> = PerProcess::new();

/// While a child holds it, the NIC would go on acknowledging for a process that has died.
struct CommandFd(Arc<Context>);

impl AsFd for CommandFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.command_fd().unwrap_or_else(|| self.0.event_fd())
    }
}

pub struct PortEvents {
    context: Arc<Context>,
    /// A device's ports share its events.
    ports: Mutex<Vec<Arc<Port>>>,
    /// A descriptor of our own, so that a successor can be watched before this is dropped.
    events: std::os::fd::OwnedFd,
    _command: Option<Withheld<CommandFd>>,
    subscription: Subscription,
}

impl PortEvents {
    pub fn of(port: &Arc<Port>) -> Result<Arc<Self>> {
        let context = port.domain.context();
        let mut watchers = WATCHERS.lock();
        watchers.retain(|watcher| watcher.strong_count() > 0);
        let found = watchers
            .iter()
            .filter_map(Weak::upgrade)
            .find(|watcher| Arc::ptr_eq(&watcher.context, context));
        let watcher = match found {
            Some(watcher) => watcher,
            None => {
                // What happened while nobody listened is no news.
                while context.next_event().is_some() {}
                let subscription = Subscription::new()?;
                let events = context.event_fd().try_clone_to_owned();
                let events = events
                    .and_then(|events| subscription.watch(&events).map(|()| events))
                    .doing(format_args!("watch the events of {port}"))?;
                let watcher = Arc::new(Self {
                    context: context.clone(),
                    ports: Mutex::default(),
                    events,
                    _command: context
                        .command_fd()
                        .map(|_| Withheld::new(CommandFd(context.clone()))),
                    subscription,
                });
                watcher.subscription.start(Arc::<Self>::downgrade(&watcher));
                watchers.push(Arc::downgrade(&watcher));
                watcher
            }
        };
        let mut ports = lock(&watcher.ports);
        if !ports.iter().any(|known| Arc::ptr_eq(known, port)) {
            // Under the lock, so that no newer event is overwritten.
            port.look_again();
            ports.push(port.clone());
        }
        drop(ports);
        Ok(watcher)
    }
}

impl Watched for PortEvents {
    fn attend(&self, _: bool) -> Option<Nanos> {
        while let Some(event) = self.context.next_event() {
            // A queue pair's troubles also show in its completions, and are handled there.
            if event.port.is_none() && event.kind != IBV_EVENT_DEVICE_FATAL {
                continue;
            }
            let is_concerned = |port: &&Arc<Port>| event.port.is_none_or(|it| it == port.number);
            for port in lock(&self.ports).iter().filter(is_concerned) {
                on_event(port, event.kind);
            }
            self.subscription.wake_all();
        }
        None
    }
}

/// The connections that it matters to give the warning, since they know what comes of it.
fn on_event(port: &Port, kind: u32) {
    let name = &port.properties.name;
    match kind {
        IBV_EVENT_DEVICE_FATAL => {
            log::warn!("{name} has had a fatal error; see the kernel's log");
            port.has_died.store(true, Ordering::Relaxed);
            port.is_down.store(true, Ordering::Relaxed);
        }
        IBV_EVENT_PORT_ERR => port.is_down.store(true, Ordering::Relaxed),
        IBV_EVENT_PORT_ACTIVE => {
            let has_died = port.has_died.load(Ordering::Relaxed);
            port.is_down.store(has_died, Ordering::Relaxed)
        }
        // A flap takes a RoCE port's addresses with it.
        _ if bulletin::is_newly_broken(name, clock::now()) => {
            log::info!("{name} has changed its addresses")
        }
        _ => {}
    }
    port.changes.fetch_add(1, Ordering::Relaxed);
}

impl Drop for PortEvents {
    fn drop(&mut self) {
        // Closing a duplicate does not end its watch.
        self.subscription.forget(&self.events);
    }
}
