//! The buffer interface. Each case runs in a process of its own for each runtime.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::Command;

use braid::gpu::{Gpu, Placement, Runtime, allocation_id};
use braid_host::Pattern;

use crate::{RUNTIMES, STAND_INS, assert_says};

const PLACEMENTS: [Placement; 4] = [
    Placement::Plain,
    Placement::Pinned,
    Placement::Device,
    Placement::Shared,
];
const RUNTIME: &str = "STAND_IN_RUNTIME";

/// Runs `body` in a new process, where the function called `failing` fails. Nothing may leak.
fn in_child(runtime: &str, failing: &str, body: impl FnOnce(Runtime)) {
    if let Ok(runtime) = std::env::var(RUNTIME) {
        body(runtime.parse().unwrap());
        println!("the body ran");
        std::process::exit(0);
    }
    let output = Command::new(std::env::current_exe().unwrap())
        .args([
            "--exact",
            std::thread::current().name().unwrap(),
            "--nocapture",
        ])
        .envs([(RUNTIME, runtime), ("STAND_IN_FAIL", failing)])
        .env("LD_LIBRARY_PATH", &*STAND_INS)
        .output()
        .unwrap();
    assert!(
        output.status.success() && output.stderr.is_empty(),
        "{runtime} {failing}: {output:?}"
    );
    assert_says(&String::from_utf8_lossy(&output.stdout), "the body ran");
}

fn on_each_runtime(body: fn(Runtime)) {
    for (runtime, _) in RUNTIMES {
        in_child(runtime, "", body);
    }
}

#[test]
fn every_placement_is_aligned_filled_copied_and_described() {
    on_each_runtime(|runtime| {
        let gpu = Gpu::open(runtime, 2).unwrap();
        let (len, bytes) = ((4 << 20) + 5, Pattern(1).bytes(5000));
        let source = gpu.allocate(Placement::Device, 5001).unwrap();
        source.write(1, &bytes).unwrap();
        for placement in PLACEMENTS {
            let buffer = gpu.allocate(placement, len).unwrap();
            assert_eq!(buffer.address() % 4096, 0);
            assert_eq!(
                buffer.to_string(),
                format!("{len} bytes of {placement} memory on {runtime} GPU 2 (Stand-in 2)")
            );
            buffer.fill(7).unwrap();
            buffer.copy_from(3, &source, 1, 5000).unwrap();
            let (mut found, mut expected) = (vec![0; len], vec![7; len]);
            expected[3..5003].copy_from_slice(&bytes);
            buffer.read(0, &mut found).unwrap();
            assert!(found == expected, "{buffer}");
            assert_eq!(buffer.dma_buf().is_ok(), placement == Placement::Device);
        }
    });
}

#[test]
fn a_dma_buf_holds_the_buffer_at_its_offset_and_can_be_closed() {
    on_each_runtime(|runtime| {
        let buffer = Gpu::open(runtime, 0)
            .unwrap()
            .allocate(Placement::Device, 100)
            .unwrap();
        for bytes in [b"first", b"again"] {
            buffer.write(9, bytes).unwrap();
            let (export, mut found) = (buffer.dma_buf().unwrap(), [0; 5]);
            assert_eq!(export.base + export.offset, buffer.address());
            File::from(export.fd)
                .read_exact_at(&mut found, export.offset + 9)
                .unwrap();
            assert_eq!(&found, bytes);
        }
    });
}

#[test]
fn an_address_allocated_again_has_another_id() {
    on_each_runtime(|runtime| {
        assert_eq!(allocation_id(4096), None);
        let loaded = std::fs::read_to_string("/proc/self/maps").unwrap();
        assert!(!loaded.contains("stand-in-NEW"), "asking loaded a runtime");
        let gpu = Gpu::open(runtime, 0).unwrap();
        let [first, second] = [(); 2].map(|()| {
            let buffer = gpu.allocate(Placement::Device, 8192).unwrap();
            let id = allocation_id(buffer.address());
            assert_eq!(allocation_id(buffer.address() + 8191), id);
            assert_eq!(id.is_some(), runtime != Runtime::LevelZero);
            id
        });
        assert!(first.is_none() || first != second);
        assert_eq!(allocation_id(&raw const gpu as u64), None);
    });
}

#[test]
fn bad_requests_are_refused_by_name() {
    on_each_runtime(|runtime| {
        let refusal = |result: braid::Result<()>| result.unwrap_err().to_string();
        assert_says(
            &refusal(Gpu::open(runtime, 3).map(drop)),
            "there is no GPU 3",
        );
        let gpu = Gpu::open(runtime, 1).unwrap();
        let allocate = |len| refusal(gpu.allocate(Placement::Device, len).map(drop));
        assert_says(&allocate(0), "cannot allocate 0 bytes");
        assert_says(&allocate(usize::MAX), "cannot allocate");
        assert_says(
            &allocate(1 << 40).to_lowercase().replace(['_', ' '], ""),
            "outofmemory",
        );
        let buffer = gpu.allocate(Placement::Device, 8).unwrap();
        assert_says(
            &refusal(buffer.write(7, &[0; 2])),
            "2 bytes at offset 7 lie outside",
        );
        assert_says(&refusal(buffer.read(usize::MAX, &mut [0])), "lie outside");
        assert_says(&refusal(buffer.copy_from(0, &buffer, 3, 4)), "overlapping");
        let other = Gpu::open(runtime, 0)
            .unwrap()
            .allocate(Placement::Device, 8)
            .unwrap();
        assert_says(
            &refusal(buffer.copy_from(0, &other, 0, 8)),
            "opened separately",
        );
    });
}

#[test]
fn each_failing_call_is_named_and_leaks_nothing() {
    let functions = [
        "cuInit cuDeviceGetCount cuDeviceGet cuDeviceGetName cuDevicePrimaryCtxRetain \
         cuCtxPushCurrent_v2 cuCtxSynchronize cuMemAlloc_v2 cuMemAllocHost_v2 cuMemAllocManaged \
         cuMemcpy cuMemGetHandleForAddressRange",
        "hipInit hipGetDeviceCount hipDeviceGet hipDeviceGetName hipGetDevice hipSetDevice \
         hipDeviceSynchronize hipMalloc hipHostMalloc hipMallocManaged hipMemcpy \
         hsa_amd_portable_export_dmabuf",
        "zeInit zeDriverGet zeDeviceGet zeDeviceGetProperties zeContextCreate \
         zeCommandListCreateImmediate zeCommandListAppendMemoryCopy zeMemAllocDevice \
         zeMemAllocHost zeMemAllocShared zeMemGetAddressRange zeMemGetAllocProperties",
    ];
    let use_everything = |runtime| {
        let gpu = Gpu::open(runtime, 1)?;
        for placement in PLACEMENTS {
            gpu.allocate(placement, 64)?.fill(1)?;
        }
        gpu.allocate(Placement::Device, 64)?.dma_buf()
    };
    for ((runtime, _), functions) in RUNTIMES.into_iter().zip(functions) {
        for function in functions.split_whitespace() {
            in_child(runtime, function, |runtime| {
                let failing = std::env::var("STAND_IN_FAIL").unwrap();
                assert_says(
                    &use_everything(runtime).unwrap_err().to_string(),
                    &format!("{failing} failed with"),
                );
            });
        }
    }
}
