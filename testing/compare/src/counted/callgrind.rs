//! Running this program under callgrind, and reading its profiles.

use std::ffi::OsString;
use std::hint::black_box;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, bail, ensure};

use super::clock;

const SECTION: &str = "compare_section";

/// Whether [`instrument`] works. Set-up is several times quicker without instrumentation.
const STARTS_LATE: bool = cfg!(target_arch = "x86_64");

/// Runs `program`, with a profile in `directory` for each [`section`].
pub fn command(program: &Path, directory: &Path) -> Command {
    let mut output = OsString::from("--callgrind-out-file=");
    output.push(directory.join("out"));
    let mut valgrind = Command::new("valgrind");
    valgrind
        .args(["--quiet", "--tool=callgrind", "--separate-threads=yes"])
        .args(["--fair-sched=yes", "--compress-strings=no", "--vgdb=no"])
        .args(STARTS_LATE.then_some("--instr-atstart=no"))
        .arg("--toggle-collect=soft_fabric_op_*")
        .arg("--toggle-collect=compare_advance_clock")
        // After the toggles, which would otherwise turn collection off at the start.
        .arg("--collect-atstart=yes")
        .arg(format!("--zero-before={SECTION}"))
        .arg(format!("--dump-after={SECTION}"))
        .arg(output)
        .arg(program)
        // valgrind would carry out the fabric's `rep movsb` a byte at a time.
        .env(
            "GLIBC_TUNABLES",
            "glibc.cpu.x86_rep_movsb_threshold=0x7fffffff",
        );
    valgrind
}

/// Of the main thread, in the section with this index.
pub fn profile_path(directory: &Path, section: usize) -> PathBuf {
    directory.join(format!("out.{}-01", section + 1))
}

/// Counts what `work` does.
pub fn section(mut work: impl FnMut() -> Result<()>) -> Result<()> {
    #[inline(never)]
    #[unsafe(no_mangle)]
    fn compare_section(work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        // Not a tail call, so that callgrind sees it return.
        black_box(black_box(work)())
    }
    instrument();
    compare_section(&mut work)
}

/// valgrind's client request to start instrumenting. It does nothing on a real processor.
fn instrument() {
    #[cfg(target_arch = "x86_64")]
    {
        let request: [u64; 6] = [u32::from_be_bytes(*b"CT\0\x04").into(), 0, 0, 0, 0, 0];
        // SAFETY: the rotations add up to two whole turns. valgrind reads the request and sets rdx.
        unsafe {
            std::arch::asm!(
                "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
                in("rax") request.as_ptr(),
                inout("rdx") 0u64 => _,
            );
        }
    }
}

/// The instructions in a profile, with the plugin's reads of the clock at their real cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cost {
    /// Within the host's calls to the plugin, whatever other libraries those use.
    pub plugin: u64,
    /// With the host's own.
    pub total: u64,
}

impl Cost {
    pub fn read(profile: &str, host: &Path, plugin: &Path) -> Result<Self> {
        let (mut within, mut reads, mut within_reads) = (0, 0, 0);
        let (mut object, mut called_object, mut called) = (Path::new(""), None, "");
        let mut lines = profile.lines();
        while let Some(line) = lines.next() {
            if let Some(name) = line.strip_prefix("ob=") {
                object = Path::new(name);
            } else if let Some(name) = line.strip_prefix("cob=") {
                called_object = Some(Path::new(name));
            } else if let Some(name) = line.strip_prefix("cfn=") {
                called = name;
            } else if let Some(calls) = line.strip_prefix("calls=") {
                // The next line has a position, and the calls' cost with all below them.
                let cost = number(lines.next().unwrap_or(""), 1)?;
                match (object, called_object.take()) {
                    pair if pair == (host, Some(plugin)) => within += cost,
                    pair if pair == (plugin, Some(host)) && called == clock::READ => {
                        reads += number(calls, 0)?;
                        within_reads += cost;
                    }
                    _ => {}
                }
            } else if let Some(total) = line.strip_prefix("totals: ") {
                let total = number(total, 0)?;
                ensure!(
                    within_reads < within && within <= total,
                    "callgrind's profile does not add up"
                );
                let real = |cost| cost - within_reads + reads * clock::READ_INSTRUCTIONS;
                return Ok(Self {
                    plugin: real(within),
                    total: real(total),
                });
            }
        }
        bail!("callgrind's profile is cut short")
    }
}

fn number(line: &str, word: usize) -> Result<u64> {
    Ok(line.split(' ').nth(word).unwrap_or("0").parse()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROFILE: &str = "\
ob=/bin/host
fn=loop
12 30
cob=/lib/plugin.so
cfn=isend
calls=2 40
+1 120
cfn=own
calls=1 7
* 3
cob=/lib/libc.so
cfn=memcpy
calls=1 7
* 5
ob=/lib/plugin.so
fn=isend
40 100
cob=/bin/host
cfn=clock_gettime
calls=2 9
-2 20
totals: 158
";

    #[test]
    fn the_plugin_is_charged_its_calls_and_a_real_clock() {
        let read = |profile: &str, plugin| Cost::read(profile, "/bin/host".as_ref(), plugin);
        let plugin = Path::new("/lib/plugin.so");
        let cost = read(PROFILE, plugin).unwrap();
        assert_eq!(cost.plugin, 100 + 2 * clock::READ_INSTRUCTIONS);
        assert_eq!(cost.total, cost.plugin + 38);
        assert!(read(PROFILE, Path::new("/lib/other.so")).is_err());
        assert!(read(&PROFILE.replace("158", "119"), plugin).is_err());
        assert!(read(&PROFILE.replace("totals: 158\n", ""), plugin).is_err());
    }
}
