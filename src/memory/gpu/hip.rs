//! AMD's GPUs, through HIP.
#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals)]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr::null_mut;

use super::choice::{Placement, Runtime};
use super::driver::{DmaBuf, Driver, check_index, failure, name_in, open_library, own};
use super::vendor::HIP_FILES;
use crate::error::{Result, error};

vendor_api! {
    types {
        hipError_t = u32;
        hipDevice_t = c_int;
        hipMemcpyKind = u32;
    }
    structs {}
    constants {
        hipSuccess: hipError_t = 0;
        hipHostMallocDefault: c_uint = 0;
        hipMemAttachGlobal: c_uint = 1;
        hipMemcpyDefault: hipMemcpyKind = 4;
    }
    functions {
        hipInit(c_uint) -> hipError_t;
        hipGetErrorName(hipError_t) -> *const c_char;
        hipGetDeviceCount(*mut c_int) -> hipError_t;
        hipDeviceGet(*mut hipDevice_t, c_int) -> hipError_t;
        hipDeviceGetName(*mut c_char, c_int, hipDevice_t) -> hipError_t;
        hipGetDevice(*mut c_int) -> hipError_t;
        hipSetDevice(c_int) -> hipError_t;
        hipDeviceSynchronize() -> hipError_t;
        hipMalloc(*mut *mut c_void, usize) -> hipError_t;
        hipHostMalloc(*mut *mut c_void, usize, c_uint) -> hipError_t;
        hipMallocManaged(*mut *mut c_void, usize, c_uint) -> hipError_t;
        hipFree(*mut c_void) -> hipError_t;
        hipHostFree(*mut c_void) -> hipError_t;
        hipMemcpy(*mut c_void, *const c_void, usize, hipMemcpyKind) -> hipError_t;
    }
}

/// In the HSA runtime that HIP is linked to, except in old releases.
pub mod export {
    use super::*;

    vendor_api! {
        types {
            hsa_status_t = u32;
        }
        structs {}
        constants {
            HSA_STATUS_SUCCESS: hsa_status_t = 0;
        }
        functions {
            hsa_amd_portable_export_dmabuf(*const c_void, usize, *mut c_int, *mut u64) -> hsa_status_t;
        }
    }
}

impl Api {
    fn check(&self, function: &str, status: hipError_t) -> Result<()> {
        match status {
            hipSuccess => Ok(()),
            // SAFETY: the runtime returns a constant string.
            _ => Err(unsafe { failure(function, (self.hipGetErrorName)(status), status) }),
        }
    }
}

pub struct Hip {
    api: Api,
    export: Result<export::Api>,
    index: c_int,
}

impl Hip {
    pub fn open(index: u32) -> Result<Self> {
        let library = open_library(Runtime::Hip, &HIP_FILES)?;
        let api = Api::find(&library)?;
        let mut count = 0;
        // SAFETY: the output is valid.
        unsafe {
            call!(api, hipInit(0))?;
            call!(api, hipGetDeviceCount(&mut count))?;
        }
        check_index(Runtime::Hip, index, count as usize)?;
        Ok(Self {
            api,
            export: export::Api::find(&library),
            index: index as c_int,
        })
    }

    /// Leaves the thread's own device as it was.
    fn on_device(&self, work: impl FnOnce(&Api) -> Result<()>) -> Result<()> {
        let mut before = 0;
        // SAFETY: the output is valid, and the rest are integers.
        unsafe {
            call!(self.api, hipGetDevice(&mut before))?;
            call!(self.api, hipSetDevice(self.index))?;
            work(&self.api).and(call!(self.api, hipSetDevice(before)))
        }
    }
}

impl Driver for Hip {
    fn name(&self) -> Result<String> {
        let (mut device, mut name) = (0, [0; 256]);
        // SAFETY: the outputs are valid, and the length is the array's.
        unsafe {
            call!(self.api, hipDeviceGet(&mut device, self.index))?;
            call!(
                self.api,
                hipDeviceGetName(name.as_mut_ptr(), name.len() as c_int, device)
            )?;
        }
        Ok(name_in(&name))
    }

    fn allocate(&self, placement: Placement, len: usize) -> Result<u64> {
        let mut address = null_mut();
        let out = &raw mut address;
        // SAFETY: the output is valid.
        self.on_device(|api| unsafe {
            match placement {
                Placement::Device => call!(api, hipMalloc(out, len)),
                Placement::Shared => call!(api, hipMallocManaged(out, len, hipMemAttachGlobal)),
                Placement::Pinned | Placement::Plain => {
                    call!(api, hipHostMalloc(out, len, hipHostMallocDefault))
                }
            }
        })?;
        Ok(address as u64)
    }

    unsafe fn free(&self, placement: Placement, address: u64) -> Result<()> {
        // SAFETY: the caller gives the allocation up.
        self.on_device(|api| unsafe {
            match placement {
                Placement::Device | Placement::Shared => call!(api, hipFree(address as _)),
                Placement::Pinned | Placement::Plain => call!(api, hipHostFree(address as _)),
            }
        })
    }

    unsafe fn copy(&self, to: u64, from: u64, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for the ranges.
        self.on_device(|api| unsafe {
            call!(api, hipMemcpy(to as _, from as _, len, hipMemcpyDefault))?;
            // A copy to the device may return before it has landed, and a NIC would not wait.
            call!(api, hipDeviceSynchronize())
        })
    }

    fn export(&self, address: u64, len: usize) -> Result<DmaBuf> {
        let export = self
            .export
            .as_ref()
            .map_err(Clone::clone)?
            .hsa_amd_portable_export_dmabuf;
        let (mut fd, mut offset) = (-1, 0);
        // SAFETY: the outputs are valid, and the descriptor is a new one.
        unsafe {
            match export(address as _, len, &mut fd, &mut offset) {
                export::HSA_STATUS_SUCCESS => Ok(DmaBuf {
                    fd: own(fd)?,
                    base: address - offset,
                    offset,
                }),
                status => Err(error!(
                    System,
                    "hsa_amd_portable_export_dmabuf failed with {status:#x}"
                )),
            }
        }
    }
}
