//! Has a C compiler hold our declarations against the vendors' headers.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::{cuda, hip, level_zero};

/// C that compiles only if the header says the same.
#[derive(Default)]
pub struct Declarations(String);

impl Declarations {
    fn require(&mut self, condition: String) {
        self.0 += &format!("_Static_assert({condition}, \"{condition}\");\n");
    }

    pub fn size(&mut self, name: &str, size: usize) {
        self.require(format!("sizeof({name}) == {size}"));
    }

    pub fn field(&mut self, record: &str, field: &str, offset: usize, size: usize) {
        let field = field.trim_start_matches("r#");
        self.require(format!("offsetof({record}, {field}) == {offset}"));
        self.size(&format!("(({record} *)0)->{field}"), size);
    }

    pub fn constant(&mut self, name: &str, value: u64) {
        self.require(format!("{name} == {value}"));
    }

    pub fn function(&mut self, name: &str, arguments: &[&str], result: &str) {
        let arguments: Vec<_> = arguments.iter().map(|argument| c_type(argument)).collect();
        let arguments = if arguments.is_empty() {
            "void".into()
        } else {
            arguments.join(", ")
        };
        self.require(format!(
            "__builtin_types_compatible_p(__typeof__({name}), {} ({arguments}))",
            c_type(result)
        ));
    }
}

fn c_type(rust: &str) -> String {
    match rust.trim().split_once(char::is_whitespace) {
        Some(("*mut", target)) => format!("{} *", c_type(target)),
        Some(("*const", target)) => format!("{} const *", c_type(target)),
        _ => match rust.trim() {
            "usize" => "size_t",
            "u32" => "uint32_t",
            "u64" => "uint64_t",
            "c_uint" => "unsigned",
            "c_ulonglong" => "unsigned long long",
            other => other.trim_start_matches("c_"),
        }
        .into(),
    }
}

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
        let reason = format!("no {header} with {needs} is installed; see docs/verification.md");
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
        &[cuda::declarations(), cuda::export::declarations()],
    );
}

#[test]
fn hip_is_declared_as_in_its_header() {
    check(
        "hip/hip_runtime_api.h",
        "hipPointerGetAttribute",
        &[hip::declarations()],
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
