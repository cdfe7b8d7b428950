//! NVIDIA's GPUs, through the driver API.
#![allow(non_camel_case_types, non_snake_case)]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr::{null, null_mut};

use super::choice::{Placement, Runtime};
use super::driver::{DmaBuf, Driver, check_index, failure, name_in, open_library, own};
use super::vendor::CUDA_FILES;
use crate::error::Result;

vendor_api! {
    types {
        CUresult = u32;
        CUdevice = c_int;
        CUcontext = *mut c_void;
        CUdeviceptr = u64;
    }
    structs {}
    constants {
        CUDA_SUCCESS: CUresult = 0;
        CU_MEM_ATTACH_GLOBAL: c_uint = 1;
    }
    functions {
        cuInit(c_uint) -> CUresult;
        cuGetErrorName(CUresult, *mut *const c_char) -> CUresult;
        cuDeviceGetCount(*mut c_int) -> CUresult;
        cuDeviceGet(*mut CUdevice, c_int) -> CUresult;
        cuDeviceGetName(*mut c_char, c_int, CUdevice) -> CUresult;
        cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice) -> CUresult;
        cuDevicePrimaryCtxRelease_v2(CUdevice) -> CUresult;
        cuCtxPushCurrent_v2(CUcontext) -> CUresult;
        cuCtxPopCurrent_v2(*mut CUcontext) -> CUresult;
        cuCtxSynchronize() -> CUresult;
        cuMemAlloc_v2(*mut CUdeviceptr, usize) -> CUresult;
        cuMemAllocHost_v2(*mut *mut c_void, usize) -> CUresult;
        cuMemAllocManaged(*mut CUdeviceptr, usize, c_uint) -> CUresult;
        cuMemFree_v2(CUdeviceptr) -> CUresult;
        cuMemFreeHost(*mut c_void) -> CUresult;
        cuMemcpy(CUdeviceptr, CUdeviceptr, usize) -> CUresult;
    }
}

/// From CUDA 11.7.
pub mod export {
    use std::ffi::c_ulonglong;

    use super::*;

    vendor_api! {
        types {
            CUmemRangeHandleType = u32;
        }
        structs {}
        constants {
            CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD: CUmemRangeHandleType = 1;
        }
        functions {
            cuMemGetHandleForAddressRange(*mut c_void, CUdeviceptr, usize, CUmemRangeHandleType, c_ulonglong) -> CUresult;
        }
    }
}

impl Api {
    fn check(&self, function: &str, status: CUresult) -> Result<()> {
        if status == CUDA_SUCCESS {
            return Ok(());
        }
        let mut name = null();
        // SAFETY: the driver leaves null or a constant string.
        unsafe {
            (self.cuGetErrorName)(status, &mut name);
            Err(failure(function, name, status))
        }
    }
}

pub struct Cuda {
    api: Api,
    export: Result<export::Api>,
    device: CUdevice,
    /// The device's primary context, which frameworks use too.
    context: CUcontext,
}

// SAFETY: a context can be current on any number of threads.
unsafe impl Send for Cuda {}
// SAFETY: as above.
unsafe impl Sync for Cuda {}

impl Cuda {
    pub fn open(index: u32) -> Result<Self> {
        let library = open_library(Runtime::Cuda, &CUDA_FILES)?;
        let api = Api::find(&library)?;
        let (mut count, mut device, mut context) = (0, 0, null_mut());
        // SAFETY: the outputs are valid.
        unsafe {
            call!(api, cuInit(0))?;
            call!(api, cuDeviceGetCount(&mut count))?;
            check_index(Runtime::Cuda, index, count as usize)?;
            call!(api, cuDeviceGet(&mut device, index as c_int))?;
            call!(api, cuDevicePrimaryCtxRetain(&mut context, device))?;
        }
        Ok(Self {
            api,
            export: export::Api::find(&library),
            device,
            context,
        })
    }

    /// Leaves the thread's own context as it was.
    fn in_context(&self, work: impl FnOnce(&Api) -> Result<()>) -> Result<()> {
        // SAFETY: the context is retained.
        unsafe { call!(self.api, cuCtxPushCurrent_v2(self.context)) }?;
        let result = work(&self.api);
        // SAFETY: the output is valid.
        result.and(unsafe { call!(self.api, cuCtxPopCurrent_v2(&mut null_mut())) })
    }
}

impl Driver for Cuda {
    fn name(&self) -> Result<String> {
        let mut name = [0; 256];
        // SAFETY: the length is the array's.
        unsafe {
            call!(
                self.api,
                cuDeviceGetName(name.as_mut_ptr(), name.len() as c_int, self.device)
            )
        }?;
        Ok(name_in(&name))
    }

    fn allocate(&self, placement: Placement, len: usize) -> Result<u64> {
        let mut address = 0;
        let out = &raw mut address;
        // SAFETY: the output is valid, and as wide as a pointer.
        self.in_context(|api| unsafe {
            match placement {
                Placement::Device => call!(api, cuMemAlloc_v2(out, len)),
                Placement::Shared => call!(api, cuMemAllocManaged(out, len, CU_MEM_ATTACH_GLOBAL)),
                Placement::Pinned | Placement::Plain => {
                    call!(api, cuMemAllocHost_v2(out.cast(), len))
                }
            }
        })?;
        Ok(address)
    }

    unsafe fn free(&self, placement: Placement, address: u64) -> Result<()> {
        // SAFETY: the caller gives the allocation up.
        self.in_context(|api| unsafe {
            match placement {
                Placement::Device | Placement::Shared => call!(api, cuMemFree_v2(address)),
                Placement::Pinned | Placement::Plain => call!(api, cuMemFreeHost(address as _)),
            }
        })
    }

    unsafe fn copy(&self, to: u64, from: u64, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for the ranges.
        self.in_context(|api| unsafe {
            call!(api, cuMemcpy(to, from, len))?;
            // A copy to the device may return before it has landed, and a NIC would not wait.
            call!(api, cuCtxSynchronize())
        })
    }

    fn export(&self, address: u64, len: usize) -> Result<DmaBuf> {
        let export = self
            .export
            .as_ref()
            .map_err(Clone::clone)?
            .cuMemGetHandleForAddressRange;
        let (mut fd, kind) = (-1, export::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD);
        // SAFETY: a handle of this kind is an int, and a new descriptor.
        unsafe {
            self.in_context(|api| {
                api.check(
                    "cuMemGetHandleForAddressRange",
                    export((&raw mut fd).cast(), address, len, kind, 0),
                )
            })?;
            Ok(DmaBuf {
                fd: own(fd)?,
                base: address,
                offset: 0,
            })
        }
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        // SAFETY: it was retained, and its buffers are gone.
        unsafe { (self.api.cuDevicePrimaryCtxRelease_v2)(self.device) };
    }
}
