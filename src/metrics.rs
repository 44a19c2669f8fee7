//! Counters and histograms for `/metrics`. Invariant: counting is one relaxed atomic add, and every label comes from the
//! configuration or a fixed list, never from traffic.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use strum::VariantArray;

use crate::problems::Problems;

const EXAMPLES: usize = 3;
const LONGEST_EXAMPLE: usize = 120;

#[derive(Debug, Default)]
pub struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub fn add(&self, amount: usize) {
        self.0.fetch_add(amount as u64, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

#[derive(Debug, Default)]
pub struct Gauge(AtomicU64);

impl Gauge {
    pub fn raise(&self) {
        self.0.fetch_add(1, Relaxed);
    }

    pub fn set(&self, amount: usize) {
        self.0.store(amount as u64, Relaxed);
    }

    pub fn lower(&self) {
        self.0.fetch_sub(1, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

#[derive(Debug, Default)]
pub struct Histogram {
    /// Observations at or under each of `BOUNDS` and over the one before; the last has no bound.
    pub buckets: [Counter; Self::BOUNDS.len() + 1],
    pub microseconds: Counter,
}

impl Histogram {
    pub const BOUNDS: [f64; 11] =
        [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0];

    pub fn observe(&self, elapsed: Duration) {
        self.buckets[Self::BOUNDS.partition_point(|bound| *bound < elapsed.as_secs_f64())].add(1);
        self.microseconds.add(elapsed.as_micros() as usize);
    }
}

/// How one routed read was answered.
#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Served {
    Redis,
    Local,
    Invalid,
    Filter,
    Negative,
    /// By a load that another request or sidecar had started.
    Merged,
    Loaded,
    /// With nil, to the client that is to build the value.
    Client,
    Stale,
    Fallback,
    /// With an error, because the budget or the breaker allowed no query.
    Shed,
    Failed,
}

/// What became of a client's fill.
#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Verdict {
    Stored,
    /// With a short TTL, because its key had just changed.
    Capped,
    /// Dropped, or kept for a second, because it may have been built before a change.
    Suspect,
}

/// Something that an observing route would have cured.
#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Finding {
    StaleValues,
    DuplicateMisses,
    AbsentMisses,
}

/// Each variant of an enum, with its label.
pub fn labelled<T: VariantArray + Copy + Into<&'static str>>()
-> impl Iterator<Item = (T, &'static str)> {
    T::VARIANTS.iter().map(|it| (*it, (*it).into()))
}

#[derive(Debug, Default)]
pub struct Observed {
    pub count: Counter,
    /// The latest few keys.
    pub examples: Mutex<VecDeque<String>>,
}

#[derive(Debug, Default)]
pub struct RouteMetrics {
    served: [Counter; Served::VARIANTS.len()],
    fills: [Counter; Verdict::VARIANTS.len()],
    observed: [Observed; Finding::VARIANTS.len()],
    pub queries: Counter,
    pub query_errors: Counter,
    pub query_time: Histogram,
    /// Of the reads that were not hits.
    pub read_time: Histogram,
    pub loads_shed: Counter,
    pub fills_refused: Counter,
    pub refreshes: Counter,
    pub invalidations: Counter,
    pub purges: Counter,
}

impl RouteMetrics {
    #[inline]
    pub fn served(&self, how: Served) -> &Counter {
        &self.served[how as usize]
    }

    pub fn fills(&self, verdict: Verdict) -> &Counter {
        &self.fills[verdict as usize]
    }

    pub fn observed(&self, finding: Finding) -> &Observed {
        &self.observed[finding as usize]
    }

    pub fn observe(&self, finding: Finding, key: &[u8], times: u32) {
        let Observed { count, examples } = self.observed(finding);
        count.add(times as usize);
        if times > 0 {
            let key = key[..key.len().min(LONGEST_EXAMPLE)].escape_ascii().to_string();
            let mut examples = examples.lock();
            examples.retain(|known| *known != key);
            examples.push_front(key);
            examples.truncate(EXAMPLES);
        }
    }
}

#[derive(Debug, Default)]
pub struct Metrics {
    pub clients: Gauge,
    pub clients_refused: Counter,
    pub clients_dropped: Counter,
    pub buffer_bytes: Gauge,
    pub tls_failures: Counter,
    pub protocol_errors: Counter,
    pub commands: Counter,
    pub redis_connections: Gauge,
    pub feed_gaps: Counter,
    pub strict_probes: Counter,
    pub strict_bypasses: Counter,
    pub reloads: Counter,
    pub filter_scans: Counter,
    pub filter_copies: Counter,
    pub problems: Problems,
}
