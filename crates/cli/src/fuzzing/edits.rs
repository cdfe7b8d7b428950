//! Changes to a JSON file that leave it JSON.

use braid_fuzz::{Step, step};
use serde_json::{Value, json};

/// Text that would be markup or a new label if it were not escaped.
const BAIT: &str = "\"'><zq\\";
const TEXT: u8 = 0;
const LONGEST_LIST: usize = 200;

/// Every value within `value`, by its pointer, with the first `items` of each list.
pub fn places(value: &Value, at: &str, items: usize) -> Vec<String> {
    let parts: Vec<_> = match value {
        Value::Object(fields) => fields.iter().map(|(k, v)| (k.clone(), v)).collect(),
        Value::Array(all) => (0..items).map(|nth| nth.to_string()).zip(all).collect(),
        _ => Vec::new(),
    };
    let within = |(name, part)| places(part, &format!("{at}/{name}"), items);
    let inner = parts.into_iter().flat_map(within);
    inner.chain([at.into()]).collect()
}

/// The first two bytes of each step choose a place in `file`.
pub fn edited(file: &Value, steps: &[Step]) -> Value {
    let (places, mut file) = (places(file, "", 2), file.clone());
    for step in steps {
        let place = usize::from(u16::from_le_bytes([step[0], step[1]])) % places.len();
        if let Some(value) = file.pointer_mut(&places[place]) {
            edit(value, step);
        }
    }
    file
}

fn edit(value: &mut Value, &[_, _, how, length, ref bytes @ ..]: &Step) {
    let number = u64::from_le_bytes(std::array::from_fn(|index| bytes[index]));
    *value = match (how % 8, value.take()) {
        (TEXT, Value::String(_) | Value::Null) => {
            let start = String::from_utf8_lossy(&bytes[..usize::from(length) % bytes.len()]);
            json!(format!("{start}{BAIT}"))
        }
        (1, _) => Value::Null,
        (2, _) => json!(number >> (length % 64)),
        (3, _) => json!(f64::from_bits(number)),
        (4, _) => json!(f64::from(length) * 10f64.powi((bytes[0] as i8).into())),
        (5, _) => json!(length % 2 == 0),
        (_, Value::Array(items)) => {
            // Lists within lists would multiply.
            let is_flat = items.iter().all(|item| item.to_string().len() < 100);
            let most = if is_flat { LONGEST_LIST } else { 4 };
            (items.into_iter().cycle().take(most.min(length.into()))).collect()
        }
        (_, Value::String(text)) => {
            json!(text.repeat(usize::from(length).min(4096 / (1 + text.len()))))
        }
        _ => json!(length),
    };
}

/// A script that begins every text that may be anything with `start`.
pub fn in_every_text(file: &Value, start: &str) -> Vec<u8> {
    let is_free = |place: &String| {
        let is_fixed = ["/format", "/direction", "/state"].map(|name| place.ends_with(name));
        file.pointer(place).is_some_and(Value::is_string) && !is_fixed.contains(&true)
    };
    let how = [TEXT, start.len() as u8];
    let edit =
        |(index, _): (u16, _)| step(&[&index.to_le_bytes(), &how, start.as_bytes()].concat());
    let places = (0..).zip(places(file, "", 2));
    places
        .filter(|(_, at)| is_free(at))
        .flat_map(edit)
        .collect()
}
