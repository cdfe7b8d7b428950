//! The built files: what the library needs and exports, how it loads, and its C header.

use std::fs;
use std::mem::offset_of;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use braid_host::abi::inspect::{LaneStats, SchedState};
use braid_host::abi::{Status, v8};
use braid_host::{Inspect, Plugin, Table, log};
use braid_tests_mpi::{Ground::*, *};
use libloading::Library;
use rstest::rstest;

use crate::conformance::connections::loop_back;

#[track_caller]
fn output_of(command: &mut Command) -> String {
    let output = command
        .output()
        .unwrap_or_else(|cause| panic!("{command:?}: {cause}"));
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(
        output.status.success(),
        "{command:?}: {}\n{stdout}{stderr}",
        output.status
    );
    stdout
}

fn scratch(name: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(name)
}

fn c_compiler() -> Command {
    let mut command = Command::new("cc");
    command.args(["-std=c11", "-Wall", "-Wextra", "-Werror", "-I"]);
    command.arg(built("include/braid_inspect.h").parent().unwrap());
    command
}

#[test]
fn it_needs_only_the_c_runtime() {
    let section = output_of(Command::new("readelf").arg("-d").arg(library()));
    let needed: Vec<_> = section
        .lines()
        .filter(|line| line.contains("(NEEDED)"))
        .collect();
    assert!(!needed.is_empty(), "{section}");
    let runtime = [
        "[libc.",
        "[libm.",
        "[libdl.",
        "[libpthread.",
        "[librt.",
        "[libgcc_s.",
        "[ld-linux",
    ];
    for line in needed {
        assert!(runtime.iter().any(|name| line.contains(name)), "{line}");
    }
}

#[test]
fn it_exports_only_its_abi() {
    let symbols = output_of(
        Command::new("nm")
            .args(["-D", "--defined-only"])
            .arg(library()),
    );
    let names: Vec<_> = symbols
        .lines()
        .filter_map(|line| line.split(' ').next_back())
        .collect();
    assert!(names.contains(&"ncclNetPlugin_v8"), "{names:?}");
    for name in names {
        let prefixes = ["ncclNetPlugin_v", "ncclIbCast", "braid"];
        assert!(
            prefixes.iter().any(|prefix| name.starts_with(prefix)),
            "{name}"
        );
    }
}

fn without_libibverbs(transport: &str) -> Env {
    // The loader stops at the first file with the name, even one that it cannot use.
    let directory = scratch("no-libibverbs");
    fs::create_dir_all(&directory).unwrap();
    for name in ["libibverbs.so.1", "libibverbs.so"] {
        fs::write(directory.join(name), "").unwrap();
    }
    Env::default()
        .set("LD_LIBRARY_PATH", directory.display())
        .set("NCCL_BRAID_TRANSPORT", transport)
}

#[test]
fn it_runs_over_tcp_where_libibverbs_is_absent() {
    on_ranks(2, Tcp, without_libibverbs("auto"), |rank| {
        let link = rank.link();
        link.one(&link.register(MIB), MIB);
        assert!(
            !fs::read_to_string("/proc/self/maps")
                .unwrap()
                .contains("libibverbs")
        );
        if fs::read_dir("/sys/class/infiniband").is_ok_and(|mut devices| devices.next().is_some()) {
            rank.expect_warning(&["libibverbs"]);
        }
    });
}

/// Some hosts crash after an `init` that fails.
#[test]
fn it_offers_no_device_if_verbs_is_demanded_and_absent() {
    on_ranks(1, Tcp, without_libibverbs("verbs"), |rank| {
        assert_eq!(rank.plugin().devices(), Ok(0));
        rank.expect_warning(&["verbs"]);
    });
}

#[rstest]
fn init_may_be_repeated_under_a_live_connection(#[values(Verbs, Tcp)] ground: Ground) {
    on_ranks(2, ground, Env::default(), |rank| {
        let (plugin, link) = (rank.plugin(), rank.link());
        let devices = || (plugin.devices().unwrap(), plugin.properties(0).unwrap());
        let before = devices();
        let region = link.register(MIB);
        let transfer = link.start(&region, 0..MIB);
        // SAFETY: it is the plugin under test.
        let again = unsafe { Plugin::load(library()) }.unwrap();
        link.finish(transfer);
        assert_eq!(devices(), before);
        loop_back(again);
    });
}

#[rstest]
fn it_survives_being_closed_and_opened_again(#[values(Verbs, Tcp)] ground: Ground) {
    on_ranks(1, ground, Env::default(), |_| {
        for _ in 0..3 {
            // SAFETY: the symbol is a v8 table, and is not used after the library is closed.
            unsafe {
                let library = Library::new(library()).unwrap();
                let table = *library.get::<&v8::Table>("ncclNetPlugin_v8").unwrap();
                assert_eq!((table.init)(None), Status::SUCCESS);
                assert_eq!((table.init)(Some(log::logger())), Status::SUCCESS);
                loop_back(Plugin::new(Table::V8(table), Inspect::default()).unwrap());
                library.close().unwrap();
            }
            // A thread of the plugin's would crash now if its code were gone.
            std::thread::sleep(Duration::from_millis(150));
        }
    });
}

#[rstest]
fn a_c_program_reads_and_sets_tokens(#[values(SoftInfiniBand, Tcp)] ground: Ground) {
    on_ranks(
        1,
        ground,
        Env::default().lanes(2).policy(Policy::Cast),
        |_| {
            let program = scratch(&format!("tokens-{ground:?}"));
            let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/suite/tokens.c");
            let directory = format!("-Wl,-rpath,{}", library().parent().unwrap().display());
            output_of(
                c_compiler()
                    .arg(source)
                    .arg(library())
                    .arg(directory)
                    .arg("-o")
                    .arg(&program),
            );
            assert_eq!(
                output_of(&mut Command::new(program)),
                "set: init 3,1 active 3,1 cursor 0\nsent: init 3,1 active 2,1 cursor 1\n"
            );
        },
    );
}

#[test]
fn the_header_has_the_layouts_of_the_rust_types() {
    fn size_of_field<S, F>(_: fn(&S) -> &F) -> usize {
        size_of::<F>()
    }
    let mut source = String::from("#include <stddef.h>\n#include <braid_inspect.h>\n");
    let mut expect = |expression: String, value: usize| {
        source += &format!("_Static_assert({expression} == {value}, \"{expression}\");\n");
    };
    macro_rules! layout {
        ($rust:ident = $c:ident { $($field:ident = $member:ident),+ }) => {
            let name = stringify!($c);
            // A field that is missing from the list does not compile.
            let _ = |$rust { $($field: _),+ }: $rust| ();
            expect(format!("sizeof(struct {name})"), size_of::<$rust>());
            $(
                let member = stringify!($member);
                expect(format!("offsetof(struct {name}, {member})"), offset_of!($rust, $field));
                expect(format!("sizeof(((struct {name} *)0)->{member})"), size_of_field(|all: &$rust| &all.$field));
            )+
        };
    }
    layout!(SchedState = ncclIbCastSchedState {
        nqps = nqps,
        qp_index = qpIndex,
        init_tot_tokens = initTotTokens,
        init_qp_tokens = initQpTokens,
        active_tot_tokens = activeTotTokens,
        active_qp_tokens = activeQpTokens,
        split_data_min = splitDataMin,
        sched_init = schedInit,
        sched_enable = schedEnable,
        do_wrr = doWrr,
        split_data = splitData
    });
    layout!(LaneStats = braidLaneStats { bytes = bytes, pieces = pieces, rtt_ns = rttNs, resent_bytes = resentBytes, fences = fences, up = up, spare = spare });
    let file = scratch("layouts.c");
    fs::write(&file, source).unwrap();
    output_of(c_compiler().arg("-fsyntax-only").arg(file));
}
