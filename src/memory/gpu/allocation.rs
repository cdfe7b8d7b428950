//! Which allocation a GPU address belongs to. It is all that the plugin asks of a runtime.
#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals)]

/// A number that no other allocation in this process has had, if a runtime that the process has
/// already loaded knows the address. Level Zero tells only the context that made an allocation.
pub fn allocation_id(address: u64) -> Option<u64> {
    // Each runtime counts for itself, so the lowest bit says which it was.
    let from_hip = || hip::allocation_id(address).map(|id| id << 1 | 1);
    cuda::allocation_id(address)
        .map(|id| id << 1)
        .or_else(from_hip)
}

pub(super) mod cuda {
    use std::ffi::c_void;

    use crate::memory::gpu::vendor::{CUDA_FILES, Vendor};

    vendor_api! {
        types {
            CUresult = u32;
            CUdeviceptr = u64;
            CUpointer_attribute = u32;
        }
        structs {}
        constants {
            CUDA_SUCCESS: CUresult = 0;
            CU_POINTER_ATTRIBUTE_BUFFER_ID: CUpointer_attribute = 7;
        }
        functions {
            cuPointerGetAttribute(*mut c_void, CUpointer_attribute, CUdeviceptr) -> CUresult;
        }
    }

    pub fn allocation_id(address: u64) -> Option<u64> {
        let api = Api::find(&Vendor::loaded(&CUDA_FILES)?).ok()?;
        let (mut id, attribute) = (0u64, CU_POINTER_ATTRIBUTE_BUFFER_ID);
        // SAFETY: the attribute is 64 bits wide, and the driver checks the address.
        let status =
            unsafe { (api.cuPointerGetAttribute)((&raw mut id).cast(), attribute, address) };
        (status == CUDA_SUCCESS && id != 0).then_some(id)
    }
}

pub(super) mod hip {
    use std::ffi::c_void;

    use crate::memory::gpu::vendor::{HIP_FILES, Vendor};

    vendor_api! {
        types {
            hipError_t = u32;
            hipDeviceptr_t = *mut c_void;
            hipPointer_attribute = u32;
        }
        structs {}
        constants {
            hipSuccess: hipError_t = 0;
            HIP_POINTER_ATTRIBUTE_BUFFER_ID: hipPointer_attribute = 7;
        }
        functions {
            hipPointerGetAttribute(*mut c_void, hipPointer_attribute, hipDeviceptr_t) -> hipError_t;
        }
    }

    pub fn allocation_id(address: u64) -> Option<u64> {
        let api = Api::find(&Vendor::loaded(&HIP_FILES)?).ok()?;
        let (mut id, attribute) = (0u64, HIP_POINTER_ATTRIBUTE_BUFFER_ID);
        // SAFETY: the attribute is at most 64 bits wide, and the runtime checks the address.
        let status =
            unsafe { (api.hipPointerGetAttribute)((&raw mut id).cast(), attribute, address as _) };
        (status == hipSuccess && id != 0).then_some(id)
    }
}
