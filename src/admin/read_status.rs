//! `/reads`: how many reads routes cover. Invariant: shapes of keys go only to those who may see keys.

use serde::{Deserialize, Serialize};

use crate::cache::{Cache, ReadShares};

const SHOWN: usize = 10;

#[derive(Serialize, Deserialize)]
pub struct ReadStatus {
    /// Estimates, since the start.
    pub routed: u64,
    pub unrouted: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unrouted_shapes: Option<Vec<ShapeStatus>>,
}

#[derive(Serialize, Deserialize)]
pub struct ShapeStatus {
    pub shape: String,
    /// Of all reads.
    pub share: f64,
}

impl ReadStatus {
    pub fn of(cache: &Cache, shows_keys: bool) -> Self {
        let ReadShares { routed, unrouted, shapes } = cache.read_sample.shares();
        let shapes =
            shapes.into_iter().take(SHOWN).map(|(shape, share)| ShapeStatus { shape, share });
        Self { routed, unrouted, unrouted_shapes: shows_keys.then(|| shapes.collect()) }
    }
}
