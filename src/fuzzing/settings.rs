//! An environment, as `NAME=value` items that end in a zero byte. It is only read: nothing that it
//! names is opened or resolved.

use std::collections::HashMap;

use braid_fuzz::Target;

use crate::harness::assert_one_line;
use crate::limits::{MAX_LANES, MAX_MEMBERS};
use crate::schedule::{LaneFacts, Scheduler};
use crate::settings::{Declaration, InEffect, Settings, Transport};

pub const SETTINGS: Target = Target {
    name: "settings",
    seeds,
    body,
};

fn seeds() -> Vec<Vec<u8>> {
    let of_setting = |Declaration { names, range, .. }| {
        let values = match range.split_once(" to ") {
            Some((least, most)) => vec![least, most],
            None if range.contains(", ") => range.split(", ").collect(),
            None if range == "address/bits" => vec!["192.0.2.0/24"],
            None => vec!["^=mlx5_0:1:2:3,eth"],
        };
        let item = |value| format!("{}={value}\0", names[0]);
        values.into_iter().map(item).collect::<Vec<_>>()
    };
    let launchers = [
        "NCCL_IB_TC=0x6A WORLD_SIZE=4 RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=node1.invalid",
        "NCCL_BRAID_ROOT=[2001:db8::1]:61000 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=1",
        "NCCL_IB_SL=-1 SLURM_STEP_NUM_TASKS=7 SLURM_PROCID=6 SLURM_NODEID=3 \
         SLURM_STEP_TASKS_PER_NODE=2(x3),1 SLURM_STEP_NODELIST=rack[1-2]-gpu[07-09,12],login",
    ];
    let settings = Settings::declarations().into_iter().flat_map(of_setting);
    let all = settings.chain(launchers.map(|items| items.replace(' ', "\0")));
    all.map(String::into_bytes).collect()
}

fn body(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let items = text.split('\0').filter_map(|item| item.split_once('='));
    let variables: HashMap<_, _> = items.collect();
    let lookup = |name: &str| variables.get(name).map(|&value| value.to_owned());
    let (settings, warnings) = Settings::read(&lookup);
    warnings.iter().for_each(|line| assert_one_line(line));
    let mut is_any_given = false;
    for (each, declared) in settings.in_effect().iter().zip(Settings::declarations()) {
        if let Some((name, text)) = &each.given {
            is_any_given = true;
            check(name, text, each, &declared);
            assert!(each.warning.iter().all(|line| warnings.contains(line)));
        }
    }
    check_derived(&settings);
    crate::launch::fuzzing::check_environment(&lookup, settings.launch_root.as_deref());
    is_any_given
}

fn check(name: &str, text: &str, each: &InEffect, declared: &Declaration) {
    if let Some(warning) = &each.warning {
        assert!(warning.starts_with(&format!("{name}={text:?}: expected {}", declared.range)));
    }
    let is_default = each.value == declared.default;
    let is_left_to_braid = matches!(&*text.to_ascii_lowercase(), "-1" | "-2" | "auto");
    if let Some((least, most)) = declared.range.split_once(" to ") {
        let number = |text: &str| text.parse::<f64>().ok();
        let range = number(least).unwrap()..=number(most).unwrap();
        let value = number(&each.value).filter(|value| range.contains(value));
        assert!(is_default || value.is_some(), "{each:?}");
        // A leading zero means octal or hexadecimal.
        let is_decimal = !text.trim_start_matches(['+', '-']).starts_with('0');
        if each.warning.is_none() && is_decimal && !is_left_to_braid {
            assert!(value.is_some() && value == number(text), "{each:?}");
        }
    } else if declared.range.contains(", ") {
        let is_listed = declared.range.split(", ").any(|word| word == each.value);
        let may_be_default = each.warning.is_some() || is_left_to_braid;
        assert!(is_listed || is_default && may_be_default, "{each:?}");
    }
    if !is_default {
        // What is shown as in effect means the same when it is typed.
        let (again, _) = Settings::with(&[(name, &each.value)]);
        let again = again.in_effect().iter().find(|it| it.names == each.names);
        assert_eq!(again.map(|again| &again.value), Some(&each.value));
    }
}

/// Values in range must also be safe in the sums and products made of them.
fn check_derived(settings: &Settings) {
    for transport in [Transport::Verbs, Transport::Tcp] {
        assert!((1..=u64::MAX / 2).contains(&settings.outage_timeout(transport)));
        let lanes = settings.lanes(transport, MAX_MEMBERS, true);
        assert!((1..=MAX_LANES).contains(&lanes));
        let warnings = settings.inherited_warnings(transport);
        warnings.iter().for_each(|line| assert_one_line(line));
    }
    let facts = LaneFacts::of_streams(vec![100_000; 2], settings.smallest_piece.unwrap_or(0));
    Scheduler::new(settings, &facts);
    for filter in [&settings.hca, &settings.interfaces] {
        for item in &filter.items {
            assert!(!item.name.is_empty());
            assert_ne!(filter.admits(&item.name, None), filter.excludes);
        }
    }
}
