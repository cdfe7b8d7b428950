//! The guard that keeps a region exposed.

use std::sync::Weak;

use super::exposure::Key;
use super::shared::Shared;

/// Keeps a region open to the holders of its key. Once it has been dropped no access begins,
/// though a large transfer that had begun goes on.
#[derive(Debug)]
#[must_use = "dropping it revokes the key"]
pub struct Exposed {
    pub(super) key: Key,
    pub(super) shared: Weak<Shared>,
}

impl Exposed {
    /// What peers need, along with the endpoint's address.
    pub fn key(&self) -> Key {
        self.key
    }
}

impl Drop for Exposed {
    fn drop(&mut self) {
        if let Some(shared) = self
            .shared
            .upgrade()
            .filter(|shared| !shared.is_inherited())
        {
            shared.each_engine(|engine| engine.exposures().remove(self.key.secret));
        }
    }
}
