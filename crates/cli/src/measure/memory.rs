//! Where a rank keeps its messages, and how the plugin reaches them.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use braid::gpu::{self, Gpu, Placement};
use braid_host::abi::memory::{DMA_BUF, GPU};
use braid_host::{Buffer, Comm, Mismatch, Pattern, Region, Registration};
use serde::{Deserialize, Serialize};

/// Untouched memory would all be the kernel's one zero page, which is always in cache.
const FILLER: u8 = 0xb5;

/// In the description of memory that the NIC does not reach.
pub(crate) const STAGED: &str = "staged through host memory";

/// A rank's choice of GPU memory, in the words of the flags.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GpuChoice {
    pub runtime: String,
    pub placement: String,
    pub index: u32,
}

#[derive(Clone, Debug, PartialEq)]
enum Route {
    AsHostMemory,
    DmaBuf,
    PeerMemory,
    /// Copied to or from pinned memory, for this reason.
    Staged(String),
}

impl Route {
    /// `offered` is the device's `ptrSupport`.
    fn choose(
        placement: Placement,
        offered: i32,
        export: impl FnOnce() -> braid::Result<()>,
    ) -> Self {
        match placement {
            Placement::Plain | Placement::Pinned => Self::AsHostMemory,
            Placement::Device => match (offered & DMA_BUF != 0).then(export) {
                Some(Ok(())) => Self::DmaBuf,
                _ if offered & GPU != 0 => Self::PeerMemory,
                Some(Err(cause)) => {
                    Self::Staged(format!("there is no peer-memory module, and {cause}"))
                }
                None => Self::Staged("the network device takes host memory only".into()),
            },
            _ => Self::Staged("a NIC cannot register memory that migrates".into()),
        }
    }
}

/// An open GPU, and what was found to work between it and the network device.
pub struct GpuMemory {
    gpu: Gpu,
    placement: Placement,
    route: Route,
}

impl GpuMemory {
    pub fn open(choice: &GpuChoice, ptr_support: i32) -> Result<Self> {
        let gpu = Gpu::open(choice.runtime.parse()?, choice.index)?;
        let placement = choice.placement.parse()?;
        let sample = gpu.allocate(placement, 1)?;
        let route = Route::choose(placement, ptr_support, || sample.dma_buf().map(drop));
        Ok(Self {
            gpu,
            placement,
            route,
        })
    }

    pub fn describe(&self) -> String {
        let route = match &self.route {
            Route::AsHostMemory => "registered as host memory".into(),
            Route::DmaBuf => "registered as a dma-buf".into(),
            Route::PeerMemory => "registered through the peer-memory module".into(),
            Route::Staged(why) => format!("{STAGED} because {why}"),
        };
        format!("{} memory on {}, {route}", self.placement, self.gpu)
    }
}

/// Memory for the plugin, with whatever copies lie between it and the messages' home.
pub(super) struct Store {
    exposed: Buffer,
    on_gpu: Option<OnGpu>,
}

struct OnGpu {
    home: Arc<gpu::Buffer>,
    staging: Option<Arc<gpu::Buffer>>,
    route: Route,
}

impl Store {
    pub fn new(memory: Option<&GpuMemory>, len: usize) -> Result<Self> {
        let Some(GpuMemory {
            gpu,
            placement,
            route,
        }) = memory
        else {
            let exposed = Buffer::new(len);
            exposed.set(.., FILLER);
            return Ok(Self {
                exposed,
                on_gpu: None,
            });
        };
        let home = Arc::new(gpu.allocate(*placement, len)?);
        home.fill(FILLER)?;
        let staging = match route {
            Route::Staged(_) => Some(Arc::new(gpu.allocate(Placement::Pinned, len)?)),
            _ => None,
        };
        let exposed = staging.as_ref().unwrap_or(&home).clone();
        Ok(Self {
            // SAFETY: the owner is the allocation itself.
            exposed: unsafe { Buffer::foreign(exposed.address() as *mut u8, len, exposed) },
            on_gpu: Some(OnGpu {
                home,
                staging,
                route: route.clone(),
            }),
        })
    }

    pub fn register(&self, comm: &Comm, range: Range<usize>) -> Result<Region> {
        let how = match self.on_gpu.as_ref().map(|gpu| (&gpu.route, &gpu.home)) {
            Some((Route::PeerMemory, _)) => Registration::Gpu,
            Some((Route::DmaBuf, home)) => {
                let gpu::DmaBuf { fd, offset, .. } = home.dma_buf()?;
                Registration::DmaBuf { fd, offset }
            }
            _ => Registration::Host,
        };
        let len = range.len();
        comm.registrar()
            .register_as(&self.exposed, range, how)
            .with_context(|| format!("registering {len} bytes"))
    }

    /// Whether the NIC writes straight into a GPU, so that each receive must be flushed.
    pub fn needs_flush(&self) -> bool {
        matches!(&self.on_gpu, Some(OnGpu { home, staging: None, .. }) if home.placement() == Placement::Device)
    }

    /// Readies bytes for sending, giving them a pattern first if there is one.
    pub fn prepare(&self, at: usize, len: usize, pattern: Option<Pattern>) -> Result<()> {
        match (&self.on_gpu, pattern) {
            (None, Some(pattern)) => self.exposed.fill(at..at + len, pattern),
            (Some(OnGpu { home, .. }), Some(pattern)) => home.write(at, &pattern.bytes(len))?,
            (_, None) => {}
        }
        if let Some(OnGpu {
            home,
            staging: Some(staging),
            ..
        }) = &self.on_gpu
        {
            staging.copy_from(at, home, at, len)?;
        }
        Ok(())
    }

    /// Brings received bytes home.
    pub fn deliver(&self, at: usize, len: usize) -> Result<()> {
        if let Some(OnGpu {
            home,
            staging: Some(staging),
            ..
        }) = &self.on_gpu
        {
            home.copy_from(at, staging, at, len)?;
        }
        Ok(())
    }

    /// Looks at the bytes in their home.
    pub fn find_damage(&self, at: usize, len: usize, pattern: Pattern) -> Result<Option<Mismatch>> {
        let Some(OnGpu { home, .. }) = &self.on_gpu else {
            return Ok(self.exposed.check(at..at + len, pattern).err());
        };
        let mut bytes = vec![0; len];
        home.read(at, &mut bytes)?;
        let copy = Buffer::new(len);
        copy.write(0, &bytes);
        Ok(copy.check(.., pattern).err())
    }
}

#[cfg(test)]
mod tests {
    use braid::{Error, ErrorKind};
    use braid_host::abi::memory::HOST;

    use super::*;

    #[test]
    fn a_peer_memory_module_serves_where_dma_buf_is_missing() {
        let choose = |offered, export| Route::choose(Placement::Device, HOST | offered, || export);
        let refused = Err(Error::new(ErrorKind::System, "refused"));
        assert_eq!(choose(GPU | DMA_BUF, Ok(())), Route::DmaBuf);
        assert_eq!(choose(GPU | DMA_BUF, refused), Route::PeerMemory);
        assert_eq!(choose(GPU, Ok(())), Route::PeerMemory);
    }
}
