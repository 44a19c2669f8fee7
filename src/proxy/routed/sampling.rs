//! Looks at a few of a worker's reads and fills, for `snowshed report`.
//!
//! Invariant: a request that is not picked costs a counter, and no lock or allocation.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::cache::{Cache, Coverage, Effect, ReadPicker, RouteTable};
use crate::proxy::command::{Command, ReadOp, WriteOp};
use crate::resp::Request;

const FILLS_PER_PERIOD: u32 = 200;
const PERIOD: Duration = Duration::from_secs(1);
/// Of one read. Each stands for its share of the rest.
const MOST_KEYS: usize = 4;
const LARGEST_FILL: usize = 256 << 10;

#[derive(Default)]
pub struct Sampling {
    reads: ReadPicker,
    /// How many fills have been looked at in the period that ends then.
    fills: Cell<(u32, Option<Instant>)>,
}

impl Sampling {
    #[inline]
    pub fn note(
        &self,
        cache: &Cache,
        routes: &RouteTable,
        db: u32,
        command: Command,
        request: &Request,
        now: Instant,
    ) {
        match command {
            Command::Read(op) if let Some(weight) = self.reads.pick() => {
                note_read(cache, routes, db, op, request, weight)
            }
            Command::Write(op) if op.effect.is_fill() && self.picks_fill(now) => {
                note_fill(routes, db, op, request, now)
            }
            _ => {}
        }
    }

    #[inline]
    fn picks_fill(&self, now: Instant) -> bool {
        let (count, until) = Some(self.fills.get())
            .filter(|(_, until)| Some(now) < *until)
            .unwrap_or((0, Some(now + PERIOD)));
        self.fills.set((count.saturating_add(1), until));
        count < FILLS_PER_PERIOD
    }
}

#[cold]
fn note_read(
    cache: &Cache,
    routes: &RouteTable,
    db: u32,
    op: ReadOp,
    request: &Request,
    weight: u32,
) {
    let stride = op.keys(request).count().div_ceil(MOST_KEYS).max(1);
    for key in op.keys(request).skip(fastrand::usize(..stride)).step_by(stride) {
        let is_routed = routes.find(db, key).is_some_and(|route| route.owns(key));
        cache.read_sample.record(key, is_routed, weight.saturating_mul(stride as u32));
    }
}

#[cold]
fn note_fill(routes: &RouteTable, db: u32, op: WriteOp, request: &Request, now: Instant) {
    if op.effect == Effect::SetIf || !op.is_fill(request) || request.frame().len() > LARGEST_FILL {
        return;
    }
    for (key, value) in op.keys(request).zip(op.values(request)).take(MOST_KEYS) {
        let route = routes
            .find(db, key)
            .filter(|it| it.config.client().is_some() && it.coverage() == Coverage::Live);
        route.filter(|it| it.owns(key)).inspect(|it| it.builds.rebuilds.note_fill(key, value, now));
    }
}
