use anyhow::Result;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use rstest::rstest;

use super::fatbin::{self, Module};
use super::{Launch, Library, Processor, Progress};

const THREADS: usize = 96;

/// Each thread runs `body` with its number in `%r0`, and then stores `%rd1`.
fn kernel(body: &str) -> String {
    format!(
        "//\n.version 8.4\n.target sm_90\n
.visible .shared .align 16 .b8 cells[64];
.visible .global .align 8 .u64 table[2] = {{first, second}};
.visible .func first()\n{{ st.shared.u32 [cells+8], 11; ret; }}
.func second()\n{{ st.shared.u32 [cells+12], 22; ret; }}
.visible .entry main(.param .u32 main_param_0, .param .u64 main_param_1)
.maxntid 640, 1, 1
{{
.reg .b32 %r<9>;
.local .align 8 .b8 __local_depot0[16];
mov.u32 %r0, %tid.x;
{body}
ld.param.u64 %rd7, [main_param_1];
mad.wide.u32 %rd7, %r0, 8, %rd7;
st.global.u64 [%rd7], %rd1;
ret;
}}"
    )
}

fn library(text: &str) -> Result<&'static Library> {
    Ok(Box::leak(Box::new(Library::new(vec![Module::pack(text)])?)))
}

fn run(body: &str) -> Result<[u64; THREADS]> {
    let mut results = [0u64; THREADS];
    let mut processor = Processor::new(library(&kernel(body))?);
    let address = results.as_mut_ptr().expose_provenance();
    let mut grid = processor.launch(Launch {
        kernel: "main",
        blocks: 1,
        threads: THREADS as u32,
        arguments: [[0; 8], address.to_le_bytes()].concat(),
    })?;
    for _ in 0..1000 {
        if processor.step(&mut grid)? == Progress::Finished {
            return Ok(results);
        }
    }
    anyhow::bail!("stuck: {}", processor.describe(&grid)?)
}

/// The values follow from NVIDIA's description of each instruction.
#[rstest]
#[case("shr.s32 %r1, 0x80000000, 40;", 0xffff_ffff)]
#[case("shr.u32 %r1, -1, 28;", 15)]
#[case("shl.b32 %r1, 1, 32;", 0)]
#[case("div.s32 %r1, -7, 2;", -3i32 as u32)]
#[case("rem.s32 %r1, -7, 2;", -1i32 as u32)]
#[case("div.u32 %r1, -1, 16;", 0x0fff_ffff)]
#[case("min.s32 %r1, -1, 1;", 0xffff_ffff)]
#[case("min.u32 %r1, -1, 1;", 1)]
#[case("mul.hi.s32 %r1, -2, 3;", 0xffff_ffff)]
#[case("mul.hi.u32 %r1, -2, 3;", 2)]
#[case("mul.wide.u16 %r1, -1, 2;", 0x1_fffe)]
#[case("cvt.s32.s16 %r1, 0x18000;", 0xffff_8000)]
#[case("clz.b32 %r1, 0x100000010;", 27)]
#[case("brev.b32 %r1, 3;", 0xc000_0000)]
#[case("bfind.shiftamt.u32 %r1, 0;", 0xffff_ffff)]
#[case("bfe.u32 %r1, 0xabcd, 4, 8;", 0xbc)]
#[case("bfi.b32 %r1, 0x112, 0xabcd, 4, 8;", 0xa12d)]
#[case("prmt.b32 %r1, 0x03820100, 0x07060504, 0x7a41;", 0x07ff_0401)]
#[case("shf.r.wrap.b32 %r1, 0x10, 0x1, 36;", 0x1000_0001)]
#[case("add.f32 %r1, 0f3F800000, 0f40000000;", 3f32.to_bits())]
#[case("mov.b64 {%r2, %r1}, 0x500000007;", 5)]
#[case("mov.b32 %r1, {0x10002, 3};", 0x3_0002)]
#[case("setp.lt.s32 %p1, -1, 0; selp.u32 %r1, 4, 5, %p1;", 4)]
#[case("setp.lt.u32 %p1, -1, 0; selp.u32 %r1, 4, 5, %p1;", 5)]
#[case("st.local.u8 [__local_depot0+9], 0x80; ld.local.s8 %r1, [__local_depot0+9];", !127)]
fn instructions_compute_what_ptx_says(#[case] body: &str, #[case] expected: u32) {
    let results = run(&format!("{body} cvt.u64.u32 %rd1, %r1;")).unwrap();
    assert_eq!(results, [expected.into(); THREADS]);
}

#[test]
fn threads_that_part_keep_their_own_values_and_meet_to_vote() {
    let results = run("
        mov.u64 %rd2, 0; and.b32 %r1, %r0, 3;
        $again: add.s64 %rd2, %rd2, 100; sub.s32 %r1, %r1, 1; setp.ge.s32 %p1, %r1, 0;
        @%p1 bra $again;
        setp.eq.s64 %p2, %rd2, 400;
        vote.sync.ballot.b32 %r2, %p2, -1;
        { .reg .pred p; not.pred p, %p2; bar.red.popc.u32 %r3, 2, p; }
        add.s64 %rd2, %rd2, %r3;
        mov.b64 %rd1, {%rd2, %r2};");
    let expected = |thread| 0x8888_8888 << 32 | (100 * (thread as u64 % 4 + 1) + 72);
    assert_eq!(results.unwrap(), std::array::from_fn(expected));
}

/// The last thread of the last warp is the last to run.
#[rstest]
fn a_loop_that_waits_gives_way(#[values("", "st.shared.u32 [cells+4], 1;")] also: &str) {
    let results = run(&format!(
        "setp.eq.s32 %p1, %r0, 95; @%p1 bra $give;
         $wait: {also} ld.volatile.shared.u32 %rd1, [cells];
         setp.eq.s32 %p2, %rd1, 0; @%p2 bra $wait;
         $give: @%p1 st.shared.u32 [cells], 7; @%p1 mov.u64 %rd1, 7;"
    ));
    assert_eq!(results.unwrap(), [7; THREADS]);
}

#[test]
fn a_barrier_waits_only_for_its_count_and_for_threads_that_live() {
    let results = run("
        setp.ge.s32 %p1, %r0, 64; @%p1 bra $late;
        atom.shared.add.u32 _, [cells], 1;
        barrier.sync.aligned 3, 64;
        ld.shared.u32 %rd1, [cells];
        setp.ge.s32 %p2, %r0, 32; @%p2 ret;
        $late: bar.sync 0;
        @%p1 mov.u64 %rd1, 1;");
    assert_eq!(results.unwrap()[..], [[64; 32], [0; 32], [1; 32]].concat());
}

#[test]
fn each_thread_calls_its_own_function_through_a_table() {
    let results = run("
        and.b32 %r1, %r0, 1; mov.u64 %rd2, table; mad.wide.u32 %rd2, %r1, 8, %rd2;
        ld.global.u64 %rd3, [%rd2];
        { // A comment
        prototype_0 : .callprototype ()_ ();
        call \n%rd3, \n(\n)\n, prototype_0; }
        bar.sync 0; ld.shared.v2.u32 {%r2, %r3}, [cells+8]; mov.b64 %rd1, {%r2, %r3};");
    assert_eq!(results.unwrap(), [22 << 32 | 11; THREADS]);
}

#[rstest]
#[case("add.cc.u32 %r1, 1, 2", "lacks")]
#[case("mul.f32 %r1, 1, 2", "lacks")]
#[case("mov.u32 %r1, %laneid", "%laneid is not defined")]
#[case("shfl.sync.up.b32 %r1|%p1, 1, 1, 0, -1", "parsed")]
fn what_is_missing_is_named_but_only_once_reached(#[case] text: &str, #[case] why: &str) {
    run(&format!("bra $past; {text}; $past:")).unwrap();
    let error = format!("{:#}", run(&format!("{text};")).unwrap_err());
    assert!(error.contains(text) && error.contains(why), "{error}");
}

#[test]
fn a_stuck_kernel_says_where() {
    let error = run("setp.eq.s32 %p1, %r0, 1; @%p1 bar.sync 1; bar.sync 2; not.b32 %r1, 0;");
    let error = error.unwrap_err().to_string();
    assert!(error.contains("threads 0+0x00000002: Waiting"), "{error}");
    assert!(error.contains("before `not.b32 %r1, 0`"), "{error}");
}

const SAMPLE: &str = "
    $top: @!%p1 ld.shared.v2.u32 {%r1, %r2}, [cells+-8]; mov.u64 %rd2, table;
    { .reg .pred p; bar.red.or.pred p, 1, 32, !p; } mov.b64 {%r1, %r2}, 0d01; call first, (); bra $top;";

/// One group with one entry, which packs \"ptx\".
fn sample_fatbin() -> Vec<u8> {
    let mut bytes = vec![0; 88];
    bytes[..9].copy_from_slice(&[0x50, 0xed, 0x55, 0xba, 1, 0, 16, 0, 72]);
    for (at, value) in [(0, 1), (4, 64), (8, 8), (16, 4), (41, 0x20), (56, 3)] {
        bytes[16 + at] = value;
    }
    bytes[80..84].copy_from_slice(b"\x30ptx");
    bytes
}

#[test]
fn a_fatbin_gives_its_ptx() {
    let modules = fatbin::modules(sample_fatbin().leak()).unwrap();
    assert_eq!(modules[0].text(&mut Vec::new()).unwrap(), "ptx");
}

/// Replaces some bytes by others from `alphabet`, and some by nothing.
fn damaged(original: Vec<u8>, alphabet: Vec<u8>) -> impl Strategy<Value = Vec<u8>> {
    let insertion = prop::collection::vec(prop::sample::select(alphabet), 0..3);
    let edit = (any::<prop::sample::Index>(), insertion);
    prop::collection::vec(edit, 1..5).prop_map(move |edits| {
        let mut bytes = original.clone();
        for (place, insertion) in edits {
            let at = place.index(bytes.len());
            bytes.splice(at..=at, insertion);
        }
        bytes
    })
}

// `PROPTEST_CASES` makes a longer search of these.
proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn damaged_text_never_panics_the_compiler(
        text in damaged(kernel(SAMPLE).into(), b"{}[]();,.:%@!-+= \n0189a".into())
    ) {
        let library = library(std::str::from_utf8(&text).unwrap()).unwrap();
        let mut linker = super::linker::Linker::new(library);
        let _ = linker.kernel("main").and_then(|kernel| linker.code(kernel));
    }

    #[test]
    fn a_damaged_fatbin_never_panics_the_reader(bytes in damaged(sample_fatbin(), vec![0, 1, 8, 0x7f, 0xff])) {
        let _ = fatbin::modules(bytes.leak()).and_then(Library::new);
    }
}
