//! Calls into NCCL and the CUDA runtime, which are opened at run time.

use std::ffi::{c_char, c_int};
use std::path::Path;

use anyhow::{Context, Result};
use libloading::os::unix::{RTLD_LOCAL, RTLD_NOW};

use crate::Failure;

/// A communicator, stream, registration or device address.
pub type Handle = usize;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

/// It is never closed.
#[derive(Clone, Copy)]
pub struct Library(&'static libloading::os::unix::Library);

impl Library {
    pub fn open(path: &Path) -> Result<Self> {
        // SAFETY: the job has named it as NCCL, CUDA or braid.
        let library =
            unsafe { libloading::os::unix::Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) };
        let library = library.with_context(|| format!("opening {}", path.display()))?;
        Ok(Self(Box::leak(Box::new(library))))
    }

    /// # Safety
    /// `T` must be the symbol's type, or for a variable a pointer to it.
    pub unsafe fn get<T: Copy>(self, name: &str) -> Result<T> {
        // SAFETY: the caller's promise.
        let symbol = unsafe { self.0.get::<T>(name) };
        Ok(*symbol.with_context(|| format!("looking up {name}"))?)
    }
}

/// Each becomes a method that is as unsafe as the C function, and makes its status a result.
macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl Library {$(
            pub unsafe fn $name(self, $($argument: $type),*) -> Result<()> {
                let name = stringify!($name);
                // SAFETY: the types are the header's, and the caller vouches for the values.
                match unsafe { self.get::<unsafe extern "C" fn($($type),*) -> c_int>(name)?($($argument),*) } {
                    0 => Ok(()),
                    code => Err(Failure::Code(name.into(), code).into()),
                }
            }
        )*}
    };
}

functions! {
    stand_in_attach(nccl: *const c_char);
    stand_in_describe_kernels();

    cudaMalloc(out: &mut Handle, bytes: usize);
    cudaFree(address: Handle);
    cudaMemcpy(to: Handle, from: Handle, bytes: usize, direction: c_int);
    cudaDeviceSynchronize();
    cudaStreamCreateWithFlags(out: &mut Handle, flags: c_int);
    cudaLaunchHostFunc(stream: Handle, function: extern "C" fn(usize), data: usize);
    cudaStreamQuery(stream: Handle);
    cudaStreamSynchronize(stream: Handle);

    ncclGetUniqueId(out: &mut UniqueId);
    ncclCommInitRank(out: &mut Handle, ranks: c_int, id: UniqueId, rank: c_int);
    ncclCommSplit(comm: Handle, colour: c_int, key: c_int, out: &mut Handle, config: Handle);
    ncclCommUserRank(comm: Handle, out: &mut c_int);
    ncclCommCount(comm: Handle, out: &mut c_int);
    ncclCommGetAsyncError(comm: Handle, out: &mut c_int);
    ncclCommRegister(comm: Handle, address: Handle, bytes: usize, out: &mut Handle);
    ncclCommDeregister(comm: Handle, registration: Handle);
    ncclCommDestroy(comm: Handle);
    ncclCommAbort(comm: Handle);
    ncclGroupStart();
    ncclGroupEnd();
    ncclAllReduce(from: Handle, to: Handle, count: usize, kind: c_int, op: c_int, comm: Handle, stream: Handle);
    ncclReduceScatter(from: Handle, to: Handle, count: usize, kind: c_int, op: c_int, comm: Handle, stream: Handle);
    ncclAllGather(from: Handle, to: Handle, count: usize, kind: c_int, comm: Handle, stream: Handle);
    ncclBroadcast(from: Handle, to: Handle, count: usize, kind: c_int, root: c_int, comm: Handle, stream: Handle);
    ncclSend(from: Handle, count: usize, kind: c_int, peer: c_int, comm: Handle, stream: Handle);
    ncclRecv(to: Handle, count: usize, kind: c_int, peer: c_int, comm: Handle, stream: Handle);
}
