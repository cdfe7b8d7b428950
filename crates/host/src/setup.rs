//! Listening, connecting and accepting.

use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::time::Duration;

use braid_abi::HANDLE_BYTES;

use crate::error::{check, written};
use crate::ffi::STALE;
use crate::table::on_table;
use crate::{Error, Plugin, RecvComm, Result, SendComm, Table, retry};

/// What the receiver hands to the sender. `connect` keeps its progress here between attempts.
#[derive(Clone, Debug, PartialEq, Eq)]
#[repr(C, align(8))]
pub struct Handle(pub [u8; HANDLE_BYTES]);

/// Closed when dropped.
pub struct Listener {
    plugin: Plugin,
    raw: *mut c_void,
}

// SAFETY: a listener is not tied to the thread that made it.
unsafe impl Send for Listener {}

impl Plugin {
    pub fn listen(&self, device: c_int) -> Result<(Listener, Handle)> {
        let mut handle = Handle([0xa5; HANDLE_BYTES]);
        let bytes = handle.0.as_mut_ptr().cast();
        let mut raw = STALE;
        // SAFETY: both outputs are valid.
        let status = unsafe {
            match self.table {
                Table::V8(table) => (table.listen)(device, bytes, &mut raw),
                Table::V12(table) => (table.listen)(self.context, device, bytes, &mut raw),
            }
        };
        check("listen", status)?;
        let (call, output) = ("listen", "the listener");
        let raw = written(call, output, raw)?.ok_or(Error::Contract { call, output })?;
        Ok((Listener { plugin: *self, raw }, handle))
    }

    /// One attempt; after `None`, call again with the same handle.
    pub fn connect(&self, device: c_int, handle: &mut Handle) -> Result<Option<SendComm>> {
        let bytes = handle.0.as_mut_ptr().cast();
        let (mut raw, mut offload) = (STALE, null_mut());
        // SAFETY: the handle and both outputs are valid.
        let status = unsafe {
            match self.table {
                Table::V8(table) => (table.connect)(device, bytes, &mut raw, &mut offload),
                Table::V12(table) => {
                    (table.connect)(self.context, device, bytes, &mut raw, &mut offload)
                }
            }
        };
        check("connect", status)?;
        Ok(written("connect", "the comm", raw)?.map(|raw| SendComm::new(*self, raw)))
    }

    pub fn connect_within(
        &self,
        device: c_int,
        mut handle: Handle,
        timeout: Duration,
    ) -> Result<SendComm> {
        retry("connect", timeout, || self.connect(device, &mut handle))
    }

    /// Makes both halves of a connection on this thread, as NCCL's loopback callers do.
    pub fn pair(&self, device: c_int, timeout: Duration) -> Result<(SendComm, RecvComm)> {
        let (listener, mut handle) = self.listen(device)?;
        let (mut sender, mut receiver) = (None, None);
        let pair = retry("connecting", timeout, || {
            if sender.is_none() {
                sender = self.connect(device, &mut handle)?;
            }
            if receiver.is_none() {
                receiver = listener.accept()?;
            }
            let ready = sender.is_some() && receiver.is_some();
            Ok(ready.then(|| sender.take().zip(receiver.take())).flatten())
        })?;
        listener.close()?;
        Ok(pair)
    }
}

impl Listener {
    pub fn raw(&self) -> *mut c_void {
        self.raw
    }

    /// Gives up ownership: the listener is no longer closed.
    pub fn into_raw(self) -> *mut c_void {
        ManuallyDrop::new(self).raw
    }

    /// One attempt; after `None`, call again.
    pub fn accept(&self) -> Result<Option<RecvComm>> {
        let (mut raw, mut offload) = (STALE, null_mut());
        // SAFETY: the listener is open and both outputs are valid.
        let status = unsafe {
            on_table!(self.plugin.table, table => (table.accept)(self.raw, &mut raw, &mut offload))
        };
        check("accept", status)?;
        Ok(written("accept", "the comm", raw)?.map(|raw| RecvComm::new(self.plugin, raw)))
    }

    /// Waits for the connection, then closes the listener.
    pub fn accept_within(self, timeout: Duration) -> Result<RecvComm> {
        let receiver = retry("accept", timeout, || self.accept())?;
        self.close()?;
        Ok(receiver)
    }

    pub fn close(self) -> Result<()> {
        ManuallyDrop::new(self).release()
    }

    fn release(&mut self) -> Result<()> {
        // SAFETY: the listener is open, and this is its last use.
        let status =
            unsafe { on_table!(self.plugin.table, table => (table.close_listen)(self.raw)) };
        check("closeListen", status)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = self.release();
    }
}
