//! NCCL's built-in transports as plugins.

use std::path::Path;

use anyhow::{Result, bail};
use braid_host::abi::{v8, v12};
use braid_host::{Inspect, Plugin, Table};
use braid_nccl_internals::{Nccl, SOCKET_TABLE, Symbol};

/// Initialises the table named `symbol`, such as `ncclNetIb`.
///
/// # Safety
/// `path` must be a `libnccl.so` whose own tables are v8 or v12, and not yet in use.
pub unsafe fn load(path: &Path, symbol: &str) -> Result<Plugin> {
    // SAFETY: the caller vouches for the library, and a table's size tells its version.
    unsafe {
        let nccl = Nccl::load(path)?;
        if symbol == SOCKET_TABLE {
            nccl.pretend_to_have_a_gpu()?;
        }
        let Symbol { address, size } = nccl.symbol(symbol)?;
        let table = match size {
            _ if size == size_of::<v8::Table>() => Table::V8(&*address.cast()),
            _ if size == size_of::<v12::Table>() => Table::V12(&*address.cast()),
            _ => bail!("{symbol} has {size} bytes, so it is neither a v8 nor a v12 table"),
        };
        Ok(Plugin::new(table, Inspect::default())?)
    }
}
