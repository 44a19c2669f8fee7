//! The logic that keeps snowshed's promises, run against models of Redis and Postgres in virtual
//! time. `docs/testing.md` says how to use it.
//!
//! Invariant: a run depends on its seed alone.

mod building;
mod clock;
mod faults;
mod following;
mod habits;
mod interleavings;
mod leading;
mod loading;
mod postgres_model;
mod reading;
mod redis_model;
mod replica_model;
mod run;
mod scheduling;
mod scripts;
mod sidecar;
mod takeovers;
mod world;

use std::time::{Duration, Instant};

use run::run;
use world::{Counts, Settings};

fn variable(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().expect(name))
}

#[test]
fn three_sidecars_keep_the_promises() {
    let (settings, began, mut total) = (Settings::new(), Instant::now(), Counts::default());
    let (seconds, reads) = (variable("SIMULATION_SECONDS"), variable("SIMULATION_READS"));
    let only = variable("SIMULATION_SEED");
    let seeds = match (only, seconds.or(reads)) {
        (Some(seed), None) => seed..seed + 1,
        (first, Some(_)) => first.unwrap_or(0)..u64::MAX,
        (None, None) => 0..variable("SIMULATION_RUNS").unwrap_or(8),
    };
    for seed in seeds {
        match run(&settings, seed) {
            Ok(counts) => total.add(&counts),
            Err(broken) => panic!(
                "seed {seed}: {broken}\nreplay it with SIMULATION_SEED={seed} cargo test --test simulation"
            ),
        }
        let is_late = seconds.is_some_and(|most| began.elapsed() > Duration::from_secs(most));
        if is_late || reads.is_some_and(|enough| total.strict_reads >= enough) {
            break;
        }
    }
    println!("{total:#?} in {:.0?}", began.elapsed());
    // A fleet that only ever asked Postgres would be right, and useless.
    assert!(only.is_some() || total.strict_hits > total.strict_reads / 4 && total.purges > 0);
    assert!(only.is_some() || total.barriers_for_absence > 0);
    assert!(only.is_some() || total.strict_built_hits > 0 && !total.fills.contains(&0));
}

#[test]
fn a_lagging_replica_breaks_no_promise() {
    let (settings, mut total) = (Settings::with_replica(), Counts::default());
    let first = variable("SIMULATION_SEED").unwrap_or(0);
    for seed in first..first + variable("SIMULATION_RUNS").unwrap_or(6) {
        total.add(&run(&settings, seed).unwrap_or_else(|broken| panic!("seed {seed}: {broken}")));
    }
    assert!(total.replica_loads > 0 && total.repeats > 0, "{total:#?}");
}

#[test]
fn a_seed_replays_exactly() {
    let settings = Settings::new();
    assert_eq!(run(&settings, 7), run(&settings, 7));
    assert_ne!(run(&settings, 7), run(&settings, 8));
}

#[test]
fn the_listed_guards_are_in_the_source() {
    for line in include_str!("guards.tsv").lines() {
        let [name, file, guard, _, _] = line.split('\t').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        assert!(std::fs::read_to_string(file).unwrap().contains(guard), "{name}");
    }
}
