use crate::{assert_fails_saying, bench};

#[test]
fn bad_and_contradictory_flags_are_named_before_anything_is_measured() {
    for (flags, words) in [
        (
            "--min-size 1m --max-size 64K",
            "--min-size (1 MiB) is above --max-size (64 KiB)",
        ),
        (
            "--iterations 5 --duration 1s",
            "cannot be used with '--duration",
        ),
        ("--max-size 1G --in-flight 9", "take more than 8 GiB"),
        ("--max-size 2G", "from 1 B to 1 GiB"),
        ("--min-size 0", "from 1 B to 1 GiB"),
        ("--min-size big", "such as 4096, 64K"),
        ("--duration soon", "such as 250ms"),
        ("--timeout 10ms", "at least 1s"),
        ("--iterations 0", "'--iterations"),
        ("--in-flight 257", "1..=256"),
        ("--lanes 129", "1..=128"),
        (
            "--policy even,fast",
            "no policy 'fast'; choose from adaptive, cast, even",
        ),
        ("--policy ,", "at least one of adaptive, cast, even"),
        ("--device 1", "no device 1; braid has 0 (lo)"),
        ("--plugin /missing/net.so", "/missing/net.so: cannot open"),
        (
            "--plugin libm.so.6",
            "libm.so.6 exports neither ncclNetPlugin_v8",
        ),
    ] {
        let output = bench(flags).output().unwrap();
        assert_fails_saying(&output, words);
        assert_eq!(output.stdout, b"", "{flags}");
    }
}

#[test]
fn a_plugin_without_devices_is_an_error() {
    let output = bench("").env("NCCL_SOCKET_IFNAME", "=no-such-nic").output();
    assert_fails_saying(&output.unwrap(), "braid found no device");
}
