//! Installed hosts. They are known by their files' names, because loading one would run its code,
//! and needs the GPU's runtime.

use std::env::{split_paths, var_os};
use std::path::{Path, PathBuf};

use braid_host::Nccl;

use super::library;

/// Of NCCL, as `ncclGetVersion` gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Release(pub u32);

impl std::str::FromStr for Release {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match numbers(text.trim().trim_start_matches(['v', 'V']))[..] {
            [2, minor @ ..100, patch @ ..100] => Ok(Self(20_000 + 100 * minor + patch)),
            _ => Err("expected a release of NCCL, such as 2.29.7"),
        }
    }
}

impl std::fmt::Display for Release {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "2.{}.{}", self.0 / 100 % 100, self.0 % 100)
    }
}

/// The first among those that a job started from here may load.
pub fn nccl_release() -> Option<Release> {
    let mut files = directories().into_iter().flat_map(|place| entries(&place));
    files.find_map(|file| release_of(name_of(&file)))
}

/// The library of a wheel whose net_ib can be driven.
pub fn nccl_to_measure() -> Option<PathBuf> {
    let files = directories().into_iter().flat_map(|place| entries(&place));
    files
        .filter(|file| release_of(name_of(file)).is_some_and(|it| Nccl::can_be_driven(it.0)))
        .map(|file| file.with_file_name("nvidia/nccl/lib/libnccl.so.2"))
        .find(|library| library.is_file())
}

/// The file of a host that takes no path in `NCCL_NET_PLUGIN`, among those that a job started from here may load.
pub fn one_that_takes_no_path() -> Option<PathBuf> {
    let mut files = directories().into_iter().flat_map(|place| entries(&place));
    files.find(|file| takes_no_path(name_of(file)))
}

fn directories() -> Vec<PathBuf> {
    let variable = |name| var_os(name).filter(|text| !text.is_empty());
    let list = |name| split_paths(&variable(name).unwrap_or_default()).collect::<Vec<_>>();
    let python = list("PATH")
        .into_iter()
        .find(|bin| bin.join("python3").exists());
    let prefixes = [
        variable("VIRTUAL_ENV").map(PathBuf::from),
        variable("CONDA_PREFIX").map(PathBuf::from),
        python.and_then(|bin| Some(bin.parent()?.into())),
        variable("HOME").map(|home| Path::new(&home).join(".local")),
        Some(variable("ROCM_PATH").unwrap_or("/opt/rocm".into()).into()),
        Some("/usr/local".into()),
    ];

    let mut all = list("LD_LIBRARY_PATH");
    all.extend(list("PYTHONPATH"));
    // The wheel's prefix is a directory of site-packages.
    all.extend(library::prefix().and_then(|own| Some(own.parent()?.into())));
    for lib in prefixes.into_iter().flatten().map(|one| one.join("lib")) {
        for python in entries(&lib).filter(|one| name_of(one).starts_with("python3")) {
            all.extend(["site-packages", "dist-packages"].map(|name| python.join(name)));
        }
        all.push(lib);
    }
    let multiarch = format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
    all.extend([multiarch.into(), "/usr/lib64".into()]);
    all
}

fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = directory.read_dir().into_iter().flatten().flatten();
    entries.map(|entry| entry.path())
}

fn name_of(path: &Path) -> &str {
    let name = path.file_name().and_then(|name| name.to_str());
    name.unwrap_or_default()
}

/// A package's revision, as in `2.29.7-1`, is left out.
fn numbers(text: &str) -> Vec<u32> {
    let parts = text.split('-').next().unwrap_or_default().split('.');
    parts.map_while(|part| part.parse().ok()).collect()
}

fn version_of_wheel<'a>(file: &'a str, project: &str) -> Option<&'a str> {
    let rest = file.strip_prefix(project)?.strip_suffix(".dist-info")?;
    Some(rest.split_once('-')?.1)
}

fn release_of(file: &str) -> Option<Release> {
    let version = file.strip_prefix("libnccl.so.");
    version
        .or(version_of_wheel(file, "nvidia_nccl"))?
        .parse()
        .ok()
}

fn takes_no_path(file: &str) -> bool {
    if let Some(Release(code)) = release_of(file) {
        return matches!(code, ..22_100 | 22_703);
    }
    // RCCL follows NCCL 2.20 up to ROCm 6.2. A name is never wrong, so all of ROCm 6 gets one.
    if let Some(rccl) = file.strip_prefix("librccl.so.") {
        return matches!(numbers(rccl)[..], [1, 0, ..70000]);
    }
    let rocm = version_of_wheel(file, "torch").and_then(|version| version.split_once("+rocm"));
    rocm.is_some_and(|(_, rocm)| matches!(numbers(rocm)[..], [..=6, ..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn releases_are_told_by_the_names_of_their_files() {
        let old = "libnccl.so.2.13.4 libnccl.so.2.20.5 libnccl.so.2.27.3 librccl.so.1.0.60200 \
            nvidia_nccl_cu11-2.14.3.dist-info nvidia_nccl_cu12-2.27.3.dist-info \
            torch-2.4.0+rocm6.1.dist-info torch-2.5.1+rocm6.2.4.dist-info";
        let others = "libnccl.so.2 libnccl.so libnccl.so.2.21.5 libnccl.so.2.27.5 librccl.so.1 \
            librccl.so.1.0 librccl.so.1.0.70000 nvidia_nccl_cu12-2.32.3.dist-info \
            torch-2.4.0.dist-info torch-2.9.0+rocm7.0.dist-info libnccl-net.so.2.1.0";
        for (files, expected) in [(old, true), (others, false)] {
            for file in files.split(' ') {
                assert_eq!(takes_no_path(file), expected, "{file}");
            }
        }
    }
}
