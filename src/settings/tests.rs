use std::fmt::Write;

use super::*;
use crate::clock::SECOND;

#[test]
fn nothing_set_draws_no_warning() {
    let (settings, warnings) = Settings::with(&[]);
    assert_eq!(warnings, [""; 0]);
    assert_eq!(settings.lanes(Transport::Verbs, 1, false), 4);
    assert_eq!(settings.inherited_warnings(Transport::Verbs), [""; 0]);
}

#[test]
fn values_are_read_as_people_type_them() {
    let (settings, warnings) = Settings::with(&[
        ("NCCL_BRAID_TRANSPORT", " TCP\r"),
        ("NCCL_BRAID_POLICY", "Even"),
        ("NCCL_BRAID_FAILOVER", "Off"),
        ("NCCL_BRAID_LANES", ""),
        ("NCCL_IB_TC", "0x6A"),
        ("NCCL_IB_TIMEOUT", "022"),
        ("NCCL_IB_GID_INDEX", "-1"),
        ("NCCL_IB_HCA", "^ =mlx5_0:1 , mlx5_1"),
    ]);
    assert_eq!(warnings, [""; 0]);
    assert_eq!(
        (settings.transport, settings.policy()),
        (Some(Transport::Tcp), Policy::Even)
    );
    assert_eq!((settings.failover, settings.chosen_lanes), (false, None));
    assert_eq!(
        (settings.traffic_class, settings.ack_timeout),
        (Some(106), 18)
    );
    assert_eq!(settings.gid_index, None);
    let admitted = [("mlx5_0", 1), ("mlx5_0", 2), ("mlx5_1", 1), ("mlx5_10", 1)]
        .map(|(name, port)| settings.hca.admits(name, Some(port)));
    assert_eq!(admitted, [false, true, false, true]);
}

#[test]
fn an_unusable_value_names_itself_its_range_and_the_default() {
    let (settings, warnings) = Settings::with(&[("NCCL_IB_QP_SCHED_UPDATE_INTERVAL", "0")]);
    assert_eq!(settings.cast_update_micros, 50);
    assert_eq!(
        warnings,
        ["NCCL_IB_QP_SCHED_UPDATE_INTERVAL=\"0\": expected 1 to 60000000; using the default (50)"]
    );
}

#[test]
fn each_value_in_effect_has_one_spelling() {
    let (settings, _) = Settings::with(&[
        ("NCCL_BRAID_POLICY", "Even"),
        ("NCCL_BRAID_LANES", "500"),
        ("NCCL_BRAID_FAILOVER", "off"),
        ("NCCL_IB_GID_INDEX", "-1"),
        ("NCCL_IB_TC", "0x6A"),
    ]);
    let given = settings
        .in_effect()
        .iter()
        .filter(|each| each.given.is_some());
    let values: Vec<_> = given
        .map(|each| (&*each.value, each.warning.is_some()))
        .collect();
    assert!(matches!(values[1], (default, true) if default.starts_with("NCCL's")));
    assert_eq!(
        [values[0], values[2], values[3], values[4]],
        ["even", "0", "chosen per port", "106"].map(|value| (value, false))
    );
}

#[test]
fn inherited_numbers_keep_nccls_meaning_but_warn() {
    let (settings, warnings) = Settings::with(&[
        ("NCCL_IB_DISABLE", "true"),
        ("NCCL_IB_RETRY_CNT", "5 times"),
        ("NCCL_IB_AR_THRESHOLD", "99999999999999999999"),
    ]);
    assert_eq!((settings.verbs_disabled, settings.retry_count), (false, 5));
    assert_eq!(settings.adaptive_routing_threshold, 8192);
    assert_eq!(warnings.len(), 3, "{warnings:?}");
}

#[test]
fn a_bad_list_item_draws_a_message_that_names_the_setting() {
    for list in [
        &"x".repeat(128),
        "mlx5_0,,mlx5_1",
        "mlx5_0:99999999999999999999999",
        "mlx5_0:1:x",
    ] {
        let (_, warnings) = Settings::with(&[("NCCL_IB_HCA", list)]);
        assert!(
            matches!(&warnings[..], [one] if one.starts_with("NCCL_IB_HCA=")),
            "{list}: {warnings:?}"
        );
    }
}

#[test]
fn the_rccl_prefix_wins_unless_it_is_empty() {
    let weight = |rccl| {
        let pairs = [
            ("RCCL_IB_QP_SCHED_WEIGHT", rccl),
            ("NCCL_IB_QP_SCHED_WEIGHT", "0.5"),
        ];
        Settings::with(&pairs).0.cast_weight
    };
    assert_eq!([weight("0.25"), weight("")], [0.25, 0.5]);
}

#[test]
fn lanes_follow_nccls_counts_unless_chosen() {
    let counts = [
        ("NCCL_IB_QPS_PER_CONNECTION", "1"),
        ("NCCL_SOCKET_NTHREADS", "2"),
        ("NCCL_NSOCKS_PERTHREAD", "8"),
        ("NCCL_BRAID_LANES", "3"),
    ];
    let (inherited, _) = Settings::with(&counts[..3]);
    assert_eq!(inherited.lanes(Transport::Verbs, 2, false), 2);
    assert_eq!(inherited.lanes(Transport::Tcp, 1, false), 16);
    assert!(inherited.inherited_warnings(Transport::Verbs)[0].contains("leaves one lane"));
    let (chosen, _) = Settings::with(&counts);
    assert_eq!(chosen.lanes(Transport::Verbs, 2, false), 3);
    assert_eq!(chosen.inherited_warnings(Transport::Verbs), [""; 0]);
}

#[test]
fn the_outage_timeout_is_never_below_what_the_retry_settings_imply() {
    let (settings, _) = Settings::with(&[("NCCL_BRAID_OUTAGE_TIMEOUT", "2")]);
    assert_eq!(settings.outage_timeout(Transport::Tcp), 2 * SECOND);
    assert_eq!(settings.outage_timeout(Transport::Verbs) / SECOND, 34);
    let (never, _) = Settings::with(&[("NCCL_IB_TIMEOUT", "0")]);
    assert!(never.outage_timeout(Transport::Verbs) > 1_000_000_000 * SECOND);
}

/// `UPDATE_DOCS=1 cargo test settings` rewrites the table.
#[test]
fn the_manual_lists_every_setting_as_declared() {
    const HEAD: &str = "| Setting | Values | Default | Meaning |\n| --- | --- | --- | --- |\n";
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/settings.md");
    let manual = std::fs::read_to_string(path).unwrap();
    let mut expected = manual[..manual.find(HEAD).unwrap() + HEAD.len()].to_owned();
    for Declaration {
        names,
        range,
        default,
        help,
    } in Settings::declarations()
    {
        let names = names.join("`, `");
        writeln!(expected, "| `{names}` | `{range}` | {default} | {help} |").unwrap();
    }
    expected.push_str("\nThese are not used, and draw one line at `NCCL_DEBUG=INFO`:\n\n");
    for (name, why) in UNUSED {
        writeln!(expected, "- `{name}`: {why}.").unwrap();
    }
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, &expected).unwrap();
    } else {
        assert_eq!(manual, expected, "run `UPDATE_DOCS=1 cargo test settings`");
    }
}

#[test]
fn ll128_counts_as_excluded_only_where_nccl_would_read_it_so() {
    for (text, release, is_excluded) in [
        ("", 23_203, false),
        ("^LL128", 21_803, true),
        (" simple,ll\r", 21_803, true),
        ("^LL", 23_203, false),
        ("Simple,ll128", 23_203, false),
        ("^LL, LL128", 21_803, false),
        ("allreduce:^LL128", 23_203, false),
        ("^LL128;allreduce:Simple", 23_203, true),
        ("^LL128;allreduce:Simple", 22_105, false),
        ("^LL128;allreduce:^LL", 23_203, false),
    ] {
        let mut settings = Settings::with(&[("NCCL_PROTO", text)]).0;
        settings.nccl_release = Some(release);
        assert_eq!(
            settings.excludes_ll128(),
            is_excluded,
            "{text} in {release}"
        );
    }
}
