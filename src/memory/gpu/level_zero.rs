//! Intel's GPUs, through Level Zero.
#![allow(non_camel_case_types, non_snake_case)]

use std::ffi::{c_char, c_int, c_void};
use std::os::fd::BorrowedFd;
use std::ptr::{null, null_mut};
use std::sync::{Mutex, PoisonError};

use super::choice::{Placement, Runtime};
use super::driver::{DmaBuf, Driver, check_index, name_in, open_library};
use crate::error::{Doing, Result, error};
use crate::locks::lock;

const FILES: [&str; 1] = ["libze_loader.so.1"];

vendor_api! {
    types {
        ze_result_t = u32;
        ze_init_flags_t = u32;
        ze_driver_handle_t = *mut c_void;
        ze_device_handle_t = *mut c_void;
        ze_context_handle_t = *mut c_void;
        ze_command_list_handle_t = *mut c_void;
        ze_event_handle_t = *mut c_void;
    }
    structs {
        ze_context_desc_t { stype: u32, pNext: *const c_void, flags: u32, }
        ze_command_queue_desc_t {
            stype: u32, pNext: *const c_void, ordinal: u32, index: u32, flags: u32, mode: u32,
            priority: u32,
        }
        ze_device_mem_alloc_desc_t { stype: u32, pNext: *const c_void, flags: u32, ordinal: u32, }
        ze_host_mem_alloc_desc_t { stype: u32, pNext: *const c_void, flags: u32, }
        ze_external_memory_export_desc_t { stype: u32, pNext: *const c_void, flags: u32, }
        ze_external_memory_export_fd_t { stype: u32, pNext: *const c_void, flags: u32, fd: c_int, }
        ze_memory_allocation_properties_t {
            stype: u32, pNext: *mut c_void, r#type: u32, id: u64, pageSize: u64,
        }
        ze_device_properties_t {
            stype: u32, pNext: *mut c_void, r#type: u32, vendorId: u32, deviceId: u32, flags: u32,
            subdeviceId: u32, coreClockRate: u32, maxMemAllocSize: u64, maxHardwareContexts: u32,
            maxCommandQueuePriority: u32, numThreadsPerEU: u32, physicalEUSimdWidth: u32,
            numEUsPerSubslice: u32, numSubslicesPerSlice: u32, numSlices: u32,
            timerResolution: u64, timestampValidBits: u32, kernelTimestampValidBits: u32,
            uuid: [u8; 16], name: [c_char; 256],
        }
    }
    constants {
        ZE_RESULT_SUCCESS: ze_result_t = 0;
        ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY: ze_result_t = 0x7000_0002;
        ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY: ze_result_t = 0x7000_0003;
        ZE_RESULT_ERROR_UNINITIALIZED: ze_result_t = 0x7800_0001;
        ZE_RESULT_ERROR_UNSUPPORTED_SIZE: ze_result_t = 0x7800_0009;
        ZE_INIT_FLAG_GPU_ONLY: ze_init_flags_t = 1;
        ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS: u32 = 1;
        ZE_EXTERNAL_MEMORY_TYPE_FLAG_DMA_BUF: u32 = 2;
        ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES: u32 = 0x3;
        ZE_STRUCTURE_TYPE_CONTEXT_DESC: u32 = 0xd;
        ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC: u32 = 0xe;
        ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC: u32 = 0x15;
        ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC: u32 = 0x16;
        ZE_STRUCTURE_TYPE_MEMORY_ALLOCATION_PROPERTIES: u32 = 0x17;
        ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_DESC: u32 = 0x18;
        ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_FD: u32 = 0x1a;
    }
    functions {
        zeInit(ze_init_flags_t) -> ze_result_t;
        zeDriverGet(*mut u32, *mut ze_driver_handle_t) -> ze_result_t;
        zeDeviceGet(ze_driver_handle_t, *mut u32, *mut ze_device_handle_t) -> ze_result_t;
        zeDeviceGetProperties(ze_device_handle_t, *mut ze_device_properties_t) -> ze_result_t;
        zeContextCreate(
            ze_driver_handle_t, *const ze_context_desc_t, *mut ze_context_handle_t
        ) -> ze_result_t;
        zeContextDestroy(ze_context_handle_t) -> ze_result_t;
        zeCommandListCreateImmediate(
            ze_context_handle_t, ze_device_handle_t, *const ze_command_queue_desc_t,
            *mut ze_command_list_handle_t
        ) -> ze_result_t;
        zeCommandListDestroy(ze_command_list_handle_t) -> ze_result_t;
        zeCommandListAppendMemoryCopy(
            ze_command_list_handle_t, *mut c_void, *const c_void, usize, ze_event_handle_t, u32,
            *mut ze_event_handle_t
        ) -> ze_result_t;
        zeMemAllocDevice(
            ze_context_handle_t, *const ze_device_mem_alloc_desc_t, usize, usize,
            ze_device_handle_t, *mut *mut c_void
        ) -> ze_result_t;
        zeMemAllocHost(
            ze_context_handle_t, *const ze_host_mem_alloc_desc_t, usize, usize, *mut *mut c_void
        ) -> ze_result_t;
        zeMemAllocShared(
            ze_context_handle_t, *const ze_device_mem_alloc_desc_t,
            *const ze_host_mem_alloc_desc_t, usize, usize, ze_device_handle_t, *mut *mut c_void
        ) -> ze_result_t;
        zeMemFree(ze_context_handle_t, *mut c_void) -> ze_result_t;
        zeMemGetAddressRange(
            ze_context_handle_t, *const c_void, *mut *mut c_void, *mut usize
        ) -> ze_result_t;
        zeMemGetAllocProperties(
            ze_context_handle_t, *const c_void, *mut ze_memory_allocation_properties_t,
            *mut ze_device_handle_t
        ) -> ze_result_t;
    }
}

/// A struct of the given `stype`, with the other fields zero unless they are listed.
macro_rules! tagged {
    ($record:ident, $stype:ident $(, $field:ident: $value:expr)*) => {
        $record { stype: $stype, $($field: $value,)* ..std::mem::zeroed() }
    };
}

impl Api {
    fn check(&self, function: &str, status: ze_result_t) -> Result<()> {
        let meaning = match status {
            ZE_RESULT_SUCCESS => return Ok(()),
            ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY | ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY => {
                " (out of memory)"
            }
            ZE_RESULT_ERROR_UNINITIALIZED => " (no GPU, or no driver for it)",
            ZE_RESULT_ERROR_UNSUPPORTED_SIZE => " (above the GPU's largest allocation)",
            _ => "",
        };
        Err(error!(
            System,
            "{function} failed with {status:#x}{meaning}"
        ))
    }
}

/// Asks first for the count and then for the handles.
fn list(ask: impl Fn(&mut u32, *mut *mut c_void) -> Result<()>) -> Result<Vec<*mut c_void>> {
    let mut count = 0;
    ask(&mut count, null_mut())?;
    let mut handles = vec![null_mut(); count as usize];
    if count != 0 {
        ask(&mut count, handles.as_mut_ptr())?;
    }
    handles.truncate(count as usize);
    Ok(handles)
}

pub struct LevelZero {
    api: Api,
    device: ze_device_handle_t,
    context: ze_context_handle_t,
    /// Runs each command to its end as it is appended. Null until it has been made.
    commands: Mutex<ze_command_list_handle_t>,
}

// SAFETY: only a command list is limited to one thread at a time, and it is locked.
unsafe impl Send for LevelZero {}
// SAFETY: as above.
unsafe impl Sync for LevelZero {}

impl LevelZero {
    pub fn open(index: u32) -> Result<Self> {
        let api = Api::find(&open_library(Runtime::LevelZero, &FILES)?)?;
        // SAFETY: the outputs are valid, the handles are the loader's own, and zeroes are valid
        // in every field.
        unsafe {
            call!(api, zeInit(ZE_INIT_FLAG_GPU_ONLY))?;
            let mut gpus = Vec::new();
            for driver in list(|count, out| call!(api, zeDriverGet(count, out)))? {
                let devices = list(|count, out| call!(api, zeDeviceGet(driver, count, out)))?;
                gpus.extend(devices.into_iter().map(|device| (driver, device)));
            }
            check_index(Runtime::LevelZero, index, gpus.len())?;
            let (driver, device) = gpus[index as usize];

            let (mut context, mut commands) = (null_mut(), null_mut());
            let wanted = tagged!(ze_context_desc_t, ZE_STRUCTURE_TYPE_CONTEXT_DESC);
            call!(api, zeContextCreate(driver, &wanted, &mut context))?;
            let mut gpu = Self {
                api,
                device,
                context,
                commands: Mutex::default(),
            };
            let queue = tagged!(ze_command_queue_desc_t, ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC, mode: ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS);
            call!(
                gpu.api,
                zeCommandListCreateImmediate(context, device, &queue, &mut commands)
            )?;
            gpu.commands = Mutex::new(commands);
            Ok(gpu)
        }
    }
}

impl Driver for LevelZero {
    fn name(&self) -> Result<String> {
        // SAFETY: zeroes are valid in every field, and the output is valid.
        unsafe {
            let mut found = tagged!(ze_device_properties_t, ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES);
            call!(self.api, zeDeviceGetProperties(self.device, &mut found))?;
            Ok(name_in(&found.name))
        }
    }

    fn allocate(&self, placement: Placement, len: usize) -> Result<u64> {
        let (api, context, gpu) = (&self.api, self.context, self.device);
        let mut address = null_mut();
        let out = &raw mut address;
        // SAFETY: zeroes are valid in every field, and all that is pointed to outlives the call.
        unsafe {
            let host = tagged!(
                ze_host_mem_alloc_desc_t,
                ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC
            );
            let export = tagged!(
                ze_external_memory_export_desc_t,
                ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_DESC,
                flags: ZE_EXTERNAL_MEMORY_TYPE_FLAG_DMA_BUF
            );
            let device = tagged!(
                ze_device_mem_alloc_desc_t,
                ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC,
                pNext: if placement == Placement::Device { (&raw const export).cast() } else { null() }
            );
            match placement {
                Placement::Device => {
                    call!(api, zeMemAllocDevice(context, &device, len, 0, gpu, out))
                }
                Placement::Shared => call!(
                    api,
                    zeMemAllocShared(context, &device, &host, len, 0, gpu, out)
                ),
                Placement::Pinned | Placement::Plain => {
                    call!(api, zeMemAllocHost(context, &host, len, 0, out))
                }
            }
        }?;
        Ok(address as u64)
    }

    unsafe fn free(&self, _: Placement, address: u64) -> Result<()> {
        // SAFETY: the caller gives the allocation up.
        unsafe { call!(self.api, zeMemFree(self.context, address as _)) }
    }

    unsafe fn copy(&self, to: u64, from: u64, len: usize) -> Result<()> {
        let commands = lock(&self.commands);
        // SAFETY: the caller vouches for the ranges.
        unsafe {
            call!(
                self.api,
                zeCommandListAppendMemoryCopy(
                    *commands,
                    to as _,
                    from as _,
                    len,
                    null_mut(),
                    0,
                    null_mut()
                )
            )
        }
    }

    fn export(&self, address: u64, _: usize) -> Result<DmaBuf> {
        let (api, context, mut base) = (&self.api, self.context, null_mut());
        // SAFETY: zeroes are valid in every field, the outputs are valid, and the descriptor is
        // open while the memory is allocated.
        let fd = unsafe {
            let mut export = tagged!(
                ze_external_memory_export_fd_t,
                ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_FD,
                flags: ZE_EXTERNAL_MEMORY_TYPE_FLAG_DMA_BUF,
                fd: -1
            );
            let mut found = tagged!(
                ze_memory_allocation_properties_t,
                ZE_STRUCTURE_TYPE_MEMORY_ALLOCATION_PROPERTIES,
                pNext: (&raw mut export).cast()
            );
            call!(
                api,
                zeMemGetAddressRange(context, address as _, &mut base, &mut 0)
            )?;
            call!(
                api,
                zeMemGetAllocProperties(context, base, &mut found, null_mut())
            )?;
            if export.fd < 0 {
                return Err(error!(System, "the GPU's driver exported no dma-buf"));
            }
            // Intel's driver keeps its descriptor, and closes it with the memory.
            BorrowedFd::borrow_raw(export.fd).try_clone_to_owned()
        };
        Ok(DmaBuf {
            fd: fd.doing("duplicate a dma-buf")?,
            base: base as u64,
            offset: address - base as u64,
        })
    }
}

impl Drop for LevelZero {
    fn drop(&mut self) {
        let commands = *self
            .commands
            .get_mut()
            .unwrap_or_else(PoisonError::into_inner);
        // SAFETY: both are ours, and the buffers are gone.
        unsafe {
            if !commands.is_null() {
                (self.api.zeCommandListDestroy)(commands);
            }
            (self.api.zeContextDestroy)(self.context);
        }
    }
}
