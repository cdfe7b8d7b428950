//! The two halves of a connection, and the data path.

use std::array;
use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use braid_abi::Status;

use crate::error::{check, written, written_int};
use crate::ffi::{STALE, STALE_INT};
use crate::owner::{Close, Owner};
use crate::table::on_table;
use crate::{Buffer, MAX_GROUP, Plugin, Region, Registrar, Request, Result, Span, Table, retry};

/// What both halves can do. One thread drives it at a time; see [`Comm::registrar`] for others.
pub struct Comm {
    table: Table,
    raw: *mut c_void,
    id: u64,
    pub(crate) owner: Arc<Owner>,
}

// SAFETY: a comm is not tied to the thread that made it.
unsafe impl Send for Comm {}

impl Comm {
    fn new(plugin: Plugin, raw: *mut c_void, close: Close) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Self {
            table: plugin.table,
            raw,
            id,
            owner: Arc::new(Owner {
                plugin,
                raw,
                id,
                close,
            }),
        }
    }

    pub fn raw(&self) -> *mut c_void {
        self.raw
    }

    /// Registers a whole buffer.
    pub fn register(&self, buffer: &Buffer) -> Result<Region> {
        self.registrar().register(buffer, ..)
    }

    /// For registering part of a buffer, or from another thread.
    pub fn registrar(&self) -> Registrar {
        Registrar(self.owner.clone())
    }

    /// Whether the request has finished. The plugin is not asked again once it has.
    #[inline]
    pub fn test(&self, request: &mut Request) -> Result<bool> {
        assert!(request.comm == self.id, "the request is another comm's");
        if request.done {
            return Ok(true);
        }
        let mut done = STALE_INT;
        let sizes = match request.count {
            0 => null_mut(),
            _ => request.sizes.as_mut_ptr(),
        };
        // SAFETY: the request is unfinished, its comm is open, and there is a size for each buffer.
        let status =
            unsafe { on_table!(self.table, table => (table.test)(request.raw, &mut done, sizes)) };
        check("test", status)?;
        request.done = written_int("test", "done", done)? != 0;
        Ok(request.done)
    }

    /// Tests until the request finishes. Nothing drives the other half meanwhile.
    pub fn wait(&self, request: &mut Request, timeout: Duration) -> Result<()> {
        retry("a request", timeout, || {
            Ok(self.test(request)?.then_some(()))
        })
    }

    #[inline]
    fn own(&self, span: &Span) {
        assert!(span.comm == self.id, "the region is another comm's");
    }

    #[inline]
    fn posted(
        &self,
        call: &'static str,
        status: Status,
        raw: *mut c_void,
        count: usize,
    ) -> Result<Option<Request>> {
        check(call, status)?;
        Ok(written(call, "the request", raw)?.map(|raw| Request::new(raw, self.id, count)))
    }

    fn into_owner(self) -> ManuallyDrop<Owner> {
        let owner = Arc::into_inner(self.owner);
        ManuallyDrop::new(owner.expect("a comm's regions and registrars go before it does"))
    }
}

macro_rules! half {
    ($(#[$doc:meta])* $name:ident, $close:ident) => {
        $(#[$doc])*
        pub struct $name(Comm);

        impl $name {
            pub(crate) fn new(plugin: Plugin, raw: *mut c_void) -> Self {
                Self(Comm::new(plugin, raw, on_table!(plugin.table, table => table.$close)))
            }

            /// Closes now, abandoning unfinished requests. Panics if a region is still alive.
            pub fn close(self) -> Result<()> {
                self.0.into_owner().release()
            }

            /// Gives up ownership: the comm is no longer closed. Panics if a region is still alive.
            pub fn into_raw(self) -> *mut c_void {
                self.0.into_owner().raw
            }
        }

        impl Deref for $name {
            type Target = Comm;

            #[inline]
            fn deref(&self) -> &Comm {
                &self.0
            }
        }
    };
}

half! {
    /// The send half. Closed once it and its regions have been dropped.
    SendComm, close_send
}
half! {
    /// The receive half. Closed once it and its regions have been dropped.
    RecvComm, close_recv
}

impl SendComm {
    /// `None` means try again.
    #[inline]
    pub fn isend(&self, span: Span, tag: c_int) -> Result<Option<Request>> {
        self.own(&span);
        let Span {
            data, len, mhandle, ..
        } = span;
        let mut raw = STALE;
        // SAFETY: the span lies in a region of this comm, which is deregistered before it is freed.
        let status = unsafe {
            match self.table {
                Table::V8(table) => (table.isend)(self.raw, data, len, tag, mhandle, &mut raw),
                Table::V12(table) => {
                    let len = len as usize;
                    (table.isend)(self.raw, data, len, tag, mhandle, null_mut(), &mut raw)
                }
            }
        };
        self.posted("isend", status, raw, 1)
    }
}

impl RecvComm {
    /// `None` means try again.
    #[inline]
    pub fn irecv(&self, span: Span, tag: c_int) -> Result<Option<Request>> {
        self.post([(span, tag)], 1)
    }

    /// Posts 1 to [`MAX_GROUP`] tagged buffers as one request. `None` means try again.
    pub fn irecv_group(&self, group: &[(Span, c_int)]) -> Result<Option<Request>> {
        self.post(padded(group), group.len())
    }

    #[inline]
    fn post<const N: usize>(
        &self,
        group: [(Span, c_int); N],
        count: usize,
    ) -> Result<Option<Request>> {
        group.iter().for_each(|(span, _)| self.own(span));
        let mut data = group.map(|(span, _)| span.data);
        let mut tags = group.map(|(_, tag)| tag);
        let mut mhandles = group.map(|(span, _)| span.mhandle);
        let mut raw = STALE;
        // SAFETY: each array has `count` entries, and the spans lie in regions of this comm.
        let status = unsafe {
            match self.table {
                Table::V8(table) => (table.irecv)(
                    self.raw,
                    count as c_int,
                    data.as_mut_ptr(),
                    group.map(|(span, _)| span.len).as_mut_ptr(),
                    tags.as_mut_ptr(),
                    mhandles.as_mut_ptr(),
                    &mut raw,
                ),
                Table::V12(table) => (table.irecv)(
                    self.raw,
                    count as c_int,
                    data.as_mut_ptr(),
                    group.map(|(span, _)| span.len as usize).as_mut_ptr(),
                    tags.as_mut_ptr(),
                    mhandles.as_mut_ptr(),
                    [null_mut(); N].as_mut_ptr(),
                    &mut raw,
                ),
            }
        };
        self.posted("irecv", status, raw, count)
    }

    /// Flushes 1 to [`MAX_GROUP`] received buffers. `None` means that it has already finished.
    pub fn iflush(&self, spans: &[Span]) -> Result<Option<Request>> {
        spans.iter().for_each(|span| self.own(span));
        let group = padded(spans);
        let mut raw = STALE;
        // SAFETY: each array has enough entries, and the spans lie in regions of this comm.
        let status = unsafe {
            on_table!(self.table, table => (table.iflush)(
                self.raw,
                spans.len() as c_int,
                group.map(|span| span.data).as_mut_ptr(),
                group.map(|span| span.len).as_mut_ptr(),
                group.map(|span| span.mhandle).as_mut_ptr(),
                &mut raw,
            ))
        };
        self.posted("iflush", status, raw, 0)
    }
}

fn padded<T: Copy>(group: &[T]) -> [T; MAX_GROUP] {
    assert!(
        (1..=MAX_GROUP).contains(&group.len()),
        "a group has 1 to {MAX_GROUP} buffers"
    );
    array::from_fn(|index| group[index.min(group.len() - 1)])
}
