//! `LoadScheduler` alone, under a flood. Invariant: a quiet route's loads are never shed, and
//! start as soon as the budget allows.

use std::time::{Duration, Instant};

use snowshed::cache::{Job, LoadScheduler, NextQuery, Priority, QueryOutcome};
use snowshed::config::RouteId;

use crate::clock::milliseconds;
use crate::world::{LOAD_TIMEOUT, QUERIES_PER_SECOND, Settings, pick};

#[test]
fn a_flooded_or_slow_route_does_not_starve_another() {
    let settings = Settings::new();
    for seed in 0..40 {
        fastrand::seed(seed);
        let mut routes: Vec<_> = RouteId::sequence().take(2).collect();
        fastrand::shuffle(&mut routes);
        let (flooded, quiet, began, slowest) =
            (routes[0], routes[1], Instant::now(), pick([2, 30, 900]));
        let mut scheduler = LoadScheduler::new(&settings.config, began);
        let (mut running, mut served) = (Vec::new(), 0);
        for tick in 0..2000 {
            let now = began + Duration::from_millis(tick);
            let job =
                || Job { waiter: now, plan: 0, largest_batch: 1, start_by: now + LOAD_TIMEOUT };
            scheduler.enqueue(flooded, pick([Priority::Normal, Priority::Low]), job(), now);
            if tick % 100 == 50 {
                scheduler.enqueue(quiet, Priority::Normal, job(), now);
            }
            for (slot, _) in running.extract_if(.., |(_, until)| *until <= now) {
                scheduler.finish(slot, QueryOutcome::Done { was_heavy: false }, now);
            }
            while running.len() < settings.database.settings.max_connections
                && let NextQuery::Run(query) = scheduler.next(now)
            {
                let is_quiet = query.slot.route == quiet;
                let is_prompt =
                    now - query.jobs[0].waiter <= Duration::from_secs(3) / QUERIES_PER_SECOND;
                served += usize::from(is_quiet && is_prompt);
                running
                    .push((query.slot, now + milliseconds(1..if is_quiet { 2 } else { slowest })));
            }
        }
        assert_eq!(served, 20, "seed {seed}");
    }
}
