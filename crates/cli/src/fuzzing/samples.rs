//! The files that are edited.

use std::sync::LazyLock;

use serde_json::Value;

/// A stored file of each kind, with few items in its lists so that edits meet each field often.
pub static SAMPLES: LazyLock<[Value; 2]> = LazyLock::new(|| {
    let results = include_str!("../../tests/bench/version-1.json");
    let counters = include_str!("../../tests/live/counters-1.json");
    let mut samples = [results, counters].map(|text| serde_json::from_str::<Value>(text).unwrap());
    for (list, length) in [("", 1), ("/0/pairs", 3), ("/0/drill/timeline/samples", 4)] {
        let list = samples[0].pointer_mut(&format!("/series{list}"));
        list.and_then(Value::as_array_mut).unwrap().truncate(length);
    }
    samples
});
