use crate::{assert_fails_saying, bench, spy};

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

#[test]
fn flags_that_contradict_a_mode_are_named() {
    #[rustfmt::skip]
    let cases = [
        ("--completion blocking --in-flight 4", "one message in flight, not --in-flight 4"),
        ("--only ping-pong --duplex", "--duplex cannot be used with --only ping-pong"),
        ("--op put --drill", "--drill cannot be used with --op put"),
        ("--op get --plugin other.so", "--plugin cannot be used with --op get"),
        ("--op atomic --max-size 1M", "--max-size cannot be used with --op atomic"),
        ("--op barrier --pairing all", "--pairing cannot be used with --op barrier"),
        ("--op allreduce --min-size 12", "12 is not a multiple"),
        ("--op put --device 1", "no device 1"),
        ("--check --buffers 2", "raise --buffers to 8"),
        ("--buffers 65536", "65536 buffers of 2 MiB take more than 8 GiB"),
        ("--ranks 1 --duplex", "--duplex needs at least two ranks"),
        ("--ranks 257", "1..=256"),
        ("--ranks 2 --root localhost", "cannot be used with '--root"),
        ("--root localhost", "--root needs a launcher"),
        ("--max-step 1", "more than 4096 sizes"),
        ("--json --csv", "--json and --csv cannot both be printed"),
    ];
    for (flags, words) in cases {
        let output = bench(flags).output().unwrap();
        assert_fails_saying(&output, words);
        assert_eq!(output.stdout, b"", "{flags}");
    }
}

#[test]
fn braids_own_features_are_refused_for_another_plugin() {
    for (flags, words) in [
        ("--policy even", "braid's settings, and this plugin is spy"),
        ("--drill", "needs a plugin that exports braidKillLane"),
    ] {
        let output = bench(flags).arg("--plugin").arg(spy()).output();
        assert_fails_saying(&output.unwrap(), words);
    }
}
