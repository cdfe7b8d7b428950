//! What carries the messages of a measurement.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Carrier {
    /// The name in the plugin's table.
    pub plugin: String,
    pub device: String,
    /// Known only for braid.
    pub transport: Option<String>,
    pub lanes: Option<i32>,
}
