//! Which of the hosts' memory a lane may touch. Every read and write of it is checked here first.

use std::collections::BTreeMap;

use crate::memory::Span;

/// Each buffer that belongs to an unfinished request: its start, then its end and its serial.
#[derive(Default)]
pub struct Loans {
    open: BTreeMap<u64, (u64, u32)>,
    last_serial: u32,
}

impl Loans {
    /// The serial serves as the buffer's memory key, and tells this use of it from the next.
    pub fn lend(&mut self, span: Span) -> u32 {
        self.last_serial += 1;
        let end = span.address() + u64::from(span.len());
        self.open.insert(span.address(), (end, self.last_serial));
        self.last_serial
    }

    pub fn recall(&mut self, address: u64) {
        self.open.remove(&address);
    }

    pub fn start_of(&self, address: u64) -> Option<u64> {
        Some(*self.open.range(..=address).next_back()?.0)
    }

    pub fn serial(&self, address: u64, length: u32) -> Option<u32> {
        let (_, &(end, serial)) = self.open.range(..=address).next_back()?;
        (address + u64::from(length) <= end).then_some(serial)
    }

    /// Panics unless the range is still on the loan that `serial` names.
    pub fn claim(&self, address: u64, length: u32, serial: u32, deed: &str) -> Span {
        assert!(
            length == 0 || self.serial(address, length) == Some(serial),
            "a lane {deed} {length} bytes of a buffer that its host had taken back"
        );
        // SAFETY: a host keeps a buffer allocated, and holds no reference to it, while it is lent.
        unsafe { Span::new(address, length) }
    }
}
