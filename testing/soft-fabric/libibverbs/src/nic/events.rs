//! Device contexts and completion channels: the two things that deliver events.

use std::os::fd::{AsRawFd, RawFd};

use braid_soft_fabric::shared::{PORT_LOG_LEN, PortEvent};
use braid_verbs::sys::*;

use super::objects::{About, Channel, Context, EventQueue};
use super::site::Result;
use super::state::Nic;

impl Nic {
    pub fn open_device(&mut self, device: usize) -> Result<(u32, RawFd)> {
        let events = EventQueue::new()?;
        let descriptor = events.descriptor.as_raw_fd();
        Ok((
            self.contexts.insert(|_| Context {
                device,
                events,
                users: 0,
            }),
            descriptor,
        ))
    }

    pub fn close_device(&mut self, context: u32) -> Result<()> {
        self.check_unused("ibv_close_device", self.contexts[context].users)?;
        self.contexts.remove(context);
        Ok(())
    }

    pub fn create_channel(&mut self, context: u32) -> Result<(u32, RawFd)> {
        let events = EventQueue::new()?;
        let descriptor = events.descriptor.as_raw_fd();
        self.contexts[context].users += 1;
        Ok((
            self.channels.insert(|_| Channel {
                context,
                events,
                users: 0,
            }),
            descriptor,
        ))
    }

    pub fn destroy_channel(&mut self, channel: u32) -> Result<()> {
        self.check_unused("ibv_destroy_comp_channel", self.channels[channel].users)?;
        self.contexts[self.channels.remove(channel).context].users -= 1;
        Ok(())
    }

    pub(super) fn check_unused(&self, call: &str, users: u32) -> Result<()> {
        match users {
            0 => Ok(()),
            _ => self.site.refuse(
                libc::EBUSY,
                format_args!("{call}: {users} objects still use it"),
            ),
        }
    }

    /// libibverbs would wait for the acknowledgements, for ever if they are the caller's to give.
    pub(super) fn check_acknowledged(&self, call: &str, events: u32) -> Result<()> {
        match events {
            0 => Ok(()),
            _ => self.site.refuse(
                libc::EBUSY,
                format_args!("{call} would block: {events} events are not acknowledged"),
            ),
        }
    }

    /// The next event's type, subject and the address of the application's object.
    pub fn take_async_event(&mut self, context: u32) -> Option<(u32, About, usize)> {
        let (kind, about) = self.contexts.get_mut(context)?.events.pop()?;
        let (unacknowledged, object) = match about {
            About::Port => return Some((kind, about, 0)),
            About::Qp(qp) => {
                let qp = &mut self.qps[qp];
                (&mut qp.unacknowledged, qp.object)
            }
            About::Cq(cq) => {
                let cq = &mut self.cqs[cq];
                (&mut cq.unacknowledged, cq.object)
            }
        };
        *unacknowledged += 1;
        Some((kind, about, object))
    }

    /// The address of the completion queue that the next event is about.
    pub fn take_cq_event(&mut self, channel: u32) -> Option<usize> {
        let cq = &mut self.cqs[self.channels.get_mut(channel)?.events.pop()?];
        cq.unacknowledged += 1;
        Some(cq.object)
    }

    pub fn acknowledge(&mut self, about: About, count: u32) {
        let unacknowledged = match about {
            About::Port => return,
            About::Qp(qp) => &mut self.qps[qp].unacknowledged,
            About::Cq(cq) => &mut self.cqs[cq].unacknowledged,
        };
        if count > *unacknowledged {
            self.site.violation(format_args!(
                "{count} events acknowledged, but only {unacknowledged} were taken"
            ));
        }
        *unacknowledged = unacknowledged.saturating_sub(count);
    }

    pub(super) fn read_port_log(&mut self) {
        const DOWN: u8 = PortEvent::Down as u8;
        const UP: u8 = PortEvent::Up as u8;
        const FATAL: u8 = PortEvent::Fatal as u8;
        let shared = self.site.shared;
        let end = shared.port_log_end.get();
        // A process that was stopped for long loses the oldest events.
        self.port_log_read = self
            .port_log_read
            .max(end.saturating_sub(PORT_LOG_LEN as u64 / 4));
        while self.port_log_read < end {
            let entry = shared.port_log[self.port_log_read as usize % PORT_LOG_LEN].get();
            let kind = match entry as u8 {
                0 => return,
                DOWN => IBV_EVENT_PORT_ERR,
                FATAL => IBV_EVENT_DEVICE_FATAL,
                UP => IBV_EVENT_PORT_ACTIVE,
                _ => IBV_EVENT_GID_CHANGE,
            };
            for context in self
                .contexts
                .handles(|context| context.device == entry as usize >> 8)
            {
                self.contexts[context].events.push((kind, About::Port));
            }
            self.port_log_read += 1;
        }
    }
}
