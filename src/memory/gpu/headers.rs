//! Has a C compiler hold our declarations against the vendors' headers.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::declarations::Declarations;
use super::{allocation, cuda, hip, level_zero};

/// Checks against each copy of `header` that has the word `needs`: those that
/// `ci/install-gpu-headers` unpacks, the system's, and any in `BRAID_TEST_GPU_HEADERS`.
fn check(header: &str, needs: &str, declarations: &[Declarations]) {
    let mut places = vec![Path::new(env!("CARGO_MANIFEST_DIR")).join("build/gpu-headers")];
    places.extend(
        [
            "/usr/include",
            "/usr/local/cuda/include",
            "/opt/rocm/include",
        ]
        .map(PathBuf::from),
    );
    places.extend(
        std::env::var_os("BRAID_TEST_GPU_HEADERS")
            .iter()
            .flat_map(std::env::split_paths),
    );
    places.retain(|place| {
        std::fs::read_to_string(place.join(header)).is_ok_and(|text| text.contains(needs))
    });
    if places.is_empty() {
        let reason = format!("no {header} with {needs} is installed; see docs/testing.md");
        // `ci/install-gpu-headers` has no source for ROCm's own.
        return match header.starts_with("hsa/") {
            true => braid_skip::inapplicable(reason),
            false => braid_skip::lacking(reason),
        };
    }
    let mut source = format!("#include <stddef.h>\n#include <stdint.h>\n#include <{header}>\n");
    source.extend(declarations.iter().map(|part| part.0.as_str()));
    for place in places {
        let mut compiler = Command::new("cc")
            .args(["-fsyntax-only", "-D__HIP_PLATFORM_AMD__", "-xc", "-", "-I"])
            .arg(&place)
            .stdin(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .expect("starting cc");
        compiler
            .stdin
            .take()
            .unwrap()
            .write_all(source.as_bytes())
            .unwrap();
        let output = compiler.wait_with_output().unwrap();
        assert!(
            output.status.success(),
            "{}: {}",
            place.display(),
            String::from_utf8_lossy(&output.stderr)
        );
    }
}

#[test]
fn cuda_is_declared_as_in_its_header() {
    check(
        "cuda.h",
        "cuMemGetHandleForAddressRange",
        &[
            cuda::declarations(),
            cuda::export::declarations(),
            allocation::cuda::declarations(),
        ],
    );
}

#[test]
fn hip_is_declared_as_in_its_header() {
    check(
        "hip/hip_runtime_api.h",
        "hipPointerGetAttribute",
        &[hip::declarations(), allocation::hip::declarations()],
    );
}

#[test]
fn hsa_is_declared_as_in_its_header() {
    check(
        "hsa/hsa_ext_amd.h",
        "hsa_amd_portable_export_dmabuf",
        &[hip::export::declarations()],
    );
}

#[test]
fn level_zero_is_declared_as_in_its_header() {
    check(
        "level_zero/ze_api.h",
        "zeInit",
        &[level_zero::declarations()],
    );
}
