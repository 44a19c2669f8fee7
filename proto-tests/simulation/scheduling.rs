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
            let job = || Job {
                waiter: now,
                plan: Some(0),
                largest_batch: 1,
                start_by: now + LOAD_TIMEOUT,
            };
            scheduler.enqueue(flooded, pick([Priority::Normal, Priority::Low]), job(), now);
            if tick % 100 == 50 {
                scheduler.enqueue(quiet, Priority::Normal, job(), now);
            }
            for (slot, _) in running.extract_if(.., |(_, until)| *until <= now) {
                scheduler.finish(slot, QueryOutcome::Done { bytes: 0, was_slow: false }, now);
            }
            while running.len() < settings.database.settings.limits.max_connections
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

#[test]
fn an_applications_misses_share_the_budget_and_need_no_connection() {
    let (settings, began) = (Settings::new(), Instant::now());
    let routes: Vec<_> = RouteId::sequence().take(3).collect();
    // With no query ever finishing, the two routes with SQL soon hold every connection.
    for (queries_finish, expected) in [(true, [280, 140]), (false, [3, 417])] {
        let (mut scheduler, mut started) = (LoadScheduler::new(&settings.config, began), [0, 0]);
        for now in (0..2000).map(|tick| began + Duration::from_millis(tick)) {
            for (route, plan) in routes.iter().zip([Some(0), Some(0), None]) {
                let job = Job { waiter: (), plan, largest_batch: 1, start_by: now + LOAD_TIMEOUT };
                scheduler.enqueue(*route, Priority::Normal, job, now);
            }
            assert!(!scheduler.admit_at_once(Priority::Normal, now));
            match scheduler.next(now) {
                NextQuery::Run(query) if queries_finish => {
                    scheduler.finish(
                        query.slot,
                        QueryOutcome::Done { bytes: 0, was_slow: false },
                        now,
                    );
                    started[0] += 1;
                }
                NextQuery::Run(_) => started[0] += 1,
                NextQuery::Admit(()) => started[1] += 1,
                NextQuery::Wait(_) | NextQuery::Idle => {}
            }
        }
        assert_eq!(started, expected);
    }
}
