//! Numbered children, whose messages arrive in one queue.

use std::collections::BTreeMap;
use std::io;
use std::process::Command;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use serde::de::DeserializeOwned;

use crate::Child;

#[derive(Debug, PartialEq, Eq)]
pub enum Event<M> {
    Message(M),
    /// Its channel has closed. This comes last, also from a child that has been removed.
    Gone,
}

/// They are killed when this is dropped.
pub struct Children<M> {
    children: BTreeMap<usize, Child>,
    reporter: Sender<(usize, Event<M>)>,
    events: Receiver<(usize, Event<M>)>,
    /// Those whose [`Event::Gone`] is still to come.
    connected: usize,
}

impl<M> Default for Children<M> {
    fn default() -> Self {
        let (reporter, events) = mpsc::channel();
        Self {
            children: BTreeMap::new(),
            reporter,
            events,
            connected: 0,
        }
    }
}

impl<M: DeserializeOwned + Send + 'static> Children<M> {
    /// A number may be used again once its child has gone.
    pub fn spawn(&mut self, number: usize, command: Command) -> io::Result<()> {
        let child = Child::spawn(command)?;
        let (channel, reporter) = (child.channel().clone(), self.reporter.clone());
        thread::Builder::new().spawn(move || {
            let mut events = channel.messages().map(Event::Message).chain([Event::Gone]);
            events.try_for_each(|event| reporter.send((number, event)))
        })?;
        self.children.insert(number, child);
        self.connected += 1;
        Ok(())
    }

    /// Only for sending and signalling, since its messages go to the queue.
    pub fn get(&self, number: usize) -> Option<&Child> {
        self.children.get(&number)
    }

    /// To be reaped, or dropped and so killed.
    pub fn remove(&mut self, number: usize) -> Option<Child> {
        self.children.remove(&number)
    }

    /// The lowest number that has not been removed.
    pub fn first(&self) -> Option<usize> {
        self.children.keys().next().copied()
    }

    /// The next event, with its child's number. `None` after `timeout`, or once all have gone.
    pub fn receive(&mut self, timeout: Duration) -> Option<(usize, Event<M>)> {
        if self.connected == 0 {
            return None;
        }
        let (number, event) = self.events.recv_timeout(timeout).ok()?;
        self.connected -= usize::from(matches!(event, Event::Gone));
        Some((number, event))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATIENCE: Duration = Duration::from_secs(30);

    fn shell(script: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        command
    }

    #[test]
    fn a_child_is_heard_out_before_it_is_gone_and_keeps_its_status() {
        let mut children = Children::<u8>::default();
        children
            .spawn(5, shell("read n; echo $((n + 1)) >&0; exit 3"))
            .unwrap();
        children.get(5).unwrap().channel().send(&1).unwrap();
        assert_eq!(children.receive(PATIENCE), Some((5, Event::Message(2))));
        assert_eq!(children.receive(PATIENCE), Some((5, Event::Gone)));
        assert_eq!(children.receive(Duration::MAX), None);
        assert_eq!(children.remove(5).unwrap().reap().unwrap().code(), Some(3));
    }

    #[test]
    fn a_child_that_is_removed_is_killed_and_reported_gone() {
        let mut children = Children::<u8>::default();
        children.spawn(0, shell("read never")).unwrap();
        assert_eq!(children.receive(Duration::ZERO), None);
        children.remove(0);
        assert_eq!(children.receive(PATIENCE), Some((0, Event::Gone)));
    }
}
