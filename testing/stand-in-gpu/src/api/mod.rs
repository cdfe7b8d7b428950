//! The functions of the CUDA runtime, the driver and NVML that NCCL, braid and the job call.
//!
//! One Rust function serves all that agree in the arguments that it reads. Callers are trusted to
//! pass what CUDA's documentation asks for, so a pointer is declared as a reference where it can be.

mod device;
mod memory;
mod work;

use std::ffi::{CStr, CString, c_char, c_int};

use memmap2::MmapMut;

/// The runtime and the driver agree on these codes.
#[derive(Clone, Copy)]
#[repr(i32)]
enum Status {
    Success = 0,
    InvalidValue = 1,
    OutOfMemory = 2,
    NotReady = 600,
    NotSupported = 801,
}

/// Exports each function under its names, and lists them in `CALLS`.
macro_rules! calls {
    ($($function:path => $($name:ident)+,)*) => {
        $($(
            #[unsafe(naked)]
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name() {
                std::arch::naked_asm!("jmp {}", sym $function)
            }
        )+)*
        const CALLS: &[(&str, unsafe extern "C" fn())] = &[$($((stringify!($name), $name),)+)*];
    };
}

calls! {
    succeed => cudaSetDevice cudaGetLastError cudaPeekAtLastError cudaFuncSetAttribute
        cudaDeviceSetLimit cudaHostRegister cudaHostUnregister cudaMemPoolSetAttribute
        cudaMemPoolDestroy cudaStreamDestroy cuInit cuCtxSetCurrent cuCtxDestroy
        cuPointerSetAttribute cuDevicePrimaryCtxRelease_v2 nvmlInit nvmlInit_v2 nvmlShutdown,
    answer::<0> => cudaGetDevice cudaThreadExchangeStreamCaptureMode cudaDeviceCanAccessPeer
        cudaDeviceGetByPCIBusId cuDeviceGet cuCtxGetDevice,
    answer::<1> => cudaGetDeviceCount cuDeviceGetCount,
    answer::<4> => nvmlDeviceGetCount nvmlDeviceGetCount_v2,
    answer::<12090> => cudaDriverGetVersion cudaRuntimeGetVersion cuDriverGetVersion,
    sole_handle => cudaMemPoolCreate cuCtxGetCurrent cuCtxCreate cuDevicePrimaryCtxRetain,
    same_address => cudaGetFuncBySymbol cudaHostGetDevicePointer cudaIpcGetMemHandle,
    error_text => cudaGetErrorString cudaGetErrorName nvmlErrorString,
    driver_error_text => cuGetErrorString cuGetErrorName,
    find_driver_call => cuGetProcAddress,
    find_driver_call_with_status => cudaGetDriverEntryPoint,
    find_driver_call_by_version => cudaGetDriverEntryPointByVersion cuGetProcAddress_v2,
    // braid asks for allocation ids only of a driver that also has these.
    not_supported => cuCtxPushCurrent_v2 cuCtxPopCurrent_v2 cuDeviceGetName cuMemAllocManaged,

    device::attribute => cudaDeviceGetAttribute cuDeviceGetAttribute,
    device::properties => cudaGetDeviceProperties,
    device::bus_id => cudaDeviceGetPCIBusId,
    device::uuid => cuDeviceGetUuid,
    device::function_attributes => cudaFuncGetAttributes,
    device::nvml_handle => nvmlDeviceGetHandleByIndex,
    device::nvml_handle_at => nvmlDeviceGetHandleByPciBusId,
    device::nvml_index => nvmlDeviceGetIndex,
    device::nvml_name => nvmlDeviceGetName,
    device::nvml_driver_version => nvmlSystemGetDriverVersion,
    device::nvml_capability => nvmlDeviceGetCudaComputeCapability,
    device::nvml_peer_status => nvmlDeviceGetP2PStatus,
    device::nvml_not_supported => nvmlDeviceGetNvLinkState nvmlDeviceGetNvLinkRemotePciInfo
        nvmlDeviceGetNvLinkCapability nvmlDeviceGetNvLinkRemoteDeviceType nvmlDeviceGetFieldValues
        nvmlDeviceGetGpuFabricInfoV nvmlDeviceGetPlatformInfo,

    memory::allocate_on_device => cudaMalloc cudaMallocAsync cudaMallocFromPoolAsync cuMemAlloc_v2,
    memory::allocate_pinned => cudaHostAlloc cudaMallocHost cuMemAllocHost_v2,
    memory::free => cudaFree cudaFreeHost cuMemFree_v2 cuMemFreeHost,
    memory::free_in_turn => cudaFreeAsync,
    memory::copy => cudaMemcpy cuMemcpy,
    memory::copy_in_turn => cudaMemcpyAsync,
    memory::fill => cudaMemset,
    memory::fill_in_turn => cudaMemsetAsync,
    memory::attributes => cudaPointerGetAttributes,
    memory::attribute => cuPointerGetAttribute,
    memory::range => cuMemGetAddressRange,
    memory::dma_buf => cuMemGetHandleForAddressRange,
    memory::no_handle => cuMemRetainAllocationHandle,

    work::new_handle => cudaStreamCreate cudaStreamCreateWithFlags cudaStreamCreateWithPriority
        cudaEventCreate cudaEventCreateWithFlags,
    work::query_stream => cudaStreamQuery,
    work::await_stream => cudaStreamSynchronize,
    work::await_device => cudaDeviceSynchronize cuCtxSynchronize,
    work::capture_status => cudaStreamIsCapturing cudaStreamGetCaptureInfo,
    work::stream_id => cudaStreamGetId,
    work::record_event => cudaEventRecord,
    work::query_event => cudaEventQuery,
    work::await_event => cudaEventSynchronize,
    work::follow_event => cudaStreamWaitEvent,
    work::destroy_event => cudaEventDestroy,
    work::call_host => cudaLaunchHostFunc,
    work::describe_kernels => stand_in_describe_kernels,
    work::launch => cudaLaunchKernel,
    work::launch_by_config => cudaLaunchKernelExC,
    work::launch_by_driver => cuLaunchKernelEx,
}

/// A name without its own entry gets that of another version, as in `cudaStreamGetCaptureInfo_v2`.
fn find(name: &str) -> Option<usize> {
    fn stem(name: &str) -> &str {
        name.split_once("_v").map_or(name, |(stem, _)| stem)
    }
    let exact = CALLS.iter().find(|(known, _)| *known == name);
    let call = exact.or_else(|| CALLS.iter().find(|(known, _)| stem(known) == stem(name)));
    call.map(|&(_, function)| function as usize)
}

/// Machine code that goes on to our function of this name, or to one that says that there is none.
pub fn jump_to(name: &str) -> Vec<u8> {
    const MOVE_TO_RDI: &[u8] = &[0x48, 0xbf];
    const MOVE_TO_RAX: &[u8] = &[0x48, 0xb8];
    const JUMP_TO_RAX: &[u8] = &[0xff, 0xe0];
    let jump = |target: usize| [MOVE_TO_RAX, &target.to_le_bytes(), JUMP_TO_RAX].concat();
    find(name).map(jump).unwrap_or_else(|| {
        let name = CString::new(name).unwrap_or_default().into_raw();
        let name = name.expose_provenance().to_le_bytes();
        [MOVE_TO_RDI, &name, &jump(missing as *const () as usize)].concat()
    })
}

unsafe extern "C" fn missing(name: *const c_char) -> Status {
    // SAFETY: `jump_to` made the string.
    let name = unsafe { CStr::from_ptr(name) };
    eprintln!("stand-in GPU: {} is not supported", name.to_string_lossy());
    Status::NotSupported
}

/// NCCL looks up many calls that it never makes, and gives up on the driver if one is absent.
unsafe extern "C" fn find_driver_call(name: *const c_char, function: &mut usize) -> Status {
    // SAFETY: the caller's string.
    let jump = jump_to(&unsafe { CStr::from_ptr(name) }.to_string_lossy());
    let code = MmapMut::map_anon(jump.len()).and_then(|mut page| {
        page.copy_from_slice(&jump);
        page.make_exec()
    });
    code.map_or(Status::OutOfMemory, |code| {
        *function = Box::leak(Box::new(code)).as_ptr().expose_provenance();
        Status::Success
    })
}

unsafe extern "C" fn find_driver_call_with_status(
    name: *const c_char,
    function: &mut usize,
    _flags: u64,
    status: Option<&mut Status>,
) -> Status {
    if let Some(status) = status {
        *status = Status::Success;
    }
    // SAFETY: the caller's string.
    unsafe { find_driver_call(name, function) }
}

unsafe extern "C" fn find_driver_call_by_version(
    name: *const c_char,
    function: &mut usize,
    _version: c_int,
    flags: u64,
    status: Option<&mut Status>,
) -> Status {
    // SAFETY: the caller's string.
    unsafe { find_driver_call_with_status(name, function, flags, status) }
}

extern "C" fn succeed() -> Status {
    Status::Success
}

extern "C" fn not_supported() -> Status {
    Status::NotSupported
}

/// Stores a call's result.
fn give<T>(out: &mut T, value: T) -> Status {
    *out = value;
    Status::Success
}

extern "C" fn answer<const VALUE: c_int>(out: &mut c_int) -> Status {
    give(out, VALUE)
}

extern "C" fn sole_handle(out: &mut usize) -> Status {
    give(out, 1)
}

extern "C" fn same_address(out: &mut usize, address: usize) -> Status {
    give(out, address)
}

extern "C" fn error_text() -> *const c_char {
    c"an error of the stand-in GPU".as_ptr()
}

extern "C" fn driver_error_text(_status: c_int, out: &mut *const c_char) -> Status {
    give(out, error_text())
}
