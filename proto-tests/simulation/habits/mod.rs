//! Caching libraries' habits, each beside plain Redis with a `DEL` after every commit.
//! `docs/testing.md` says how to print the table.

mod cache;
mod library;
mod trial;

use std::time::Duration;

pub use cache::Unlimited;
use library::Habit;
use strum::VariantArray;
use trial::{Mode, Outcome, Trial};

use crate::variable;

#[test]
fn habits_with_a_row_that_seldom_changes() {
    try_habits(|build_timeout| build_timeout * 2, 2);
}

#[test]
fn habits_with_a_row_that_changes_each_second() {
    try_habits(|_| Duration::from_secs(1), 6);
}

#[test]
fn habits_with_a_row_that_changes_twenty_times_a_second() {
    try_habits(|_| Duration::from_millis(50), 40);
}

/// `HABITS_FULL` has it take the default `build_timeout`, and ten times the changes.
fn try_habits(period: fn(Duration) -> Duration, changes: u32) {
    let (seconds, changes) =
        if variable("HABITS_FULL").is_some() { (30, changes * 10) } else { (6, changes) };
    let (build_timeout, seed) =
        (Duration::from_secs(seconds), variable("SIMULATION_SEED").unwrap_or(0));
    let (only, mut broken) = (std::env::var("HABIT").ok(), Vec::new());
    for &habit in Habit::VARIANTS
        .iter()
        .filter(|it| only.as_ref().is_none_or(|name| *name == format!("{it:?}")))
    {
        let trial = Trial { habit, build_timeout, period: period(build_timeout), changes, seed };
        let outcomes = [Mode::Baseline, Mode::Eventual, Mode::Strict].map(|mode| trial.run(mode));
        let row = row(&trial, &outcomes);
        println!("{row}");
        broken.extend(broken_promises(&trial, &outcomes).map(|what| format!("{what}: {row}")));
    }
    assert!(broken.is_empty(), "seed {seed}: {broken:#?}");
}

fn broken_promises(
    trial: &Trial,
    [baseline, eventual, strict]: &[Outcome; 3],
) -> impl Iterator<Item = &'static str> {
    // Nothing tells such a write from a fill, so all that can be done is to name it.
    let is_hopeless = trial.habit == Habit::DatedWriteBack && eventual.has_problem;
    let is_seen_first = matches!(trial.habit, Habit::UnseenFill | Habit::CompanionKey | Habit::Mix);
    // Such a write spares the baseline the build that each change costs here.
    let extra_builds = if trial.habit == Habit::WriteThrough { 3 } else { 2 };
    // A cap is spread over a fifth more, and one early rebuild may fall either way of the count.
    let (longest_stale, most_builds) =
        (trial.build_timeout * 6 / 5, baseline.builds + extra_builds * trial.changes + 1);
    let promises = [
        ("a stale value outlives its cap", eventual.longest_stale < longest_stale || is_hopeless),
        ("too many builds", eventual.builds <= most_builds || is_hopeless),
        // Each of the two sidecars may learn from one.
        ("a stampede is not stopped", eventual.stampedes.iter().filter(|it| **it > 2).count() <= 2),
        ("a read waits for a whole hold", eventual.longest_wait < Duration::from_secs(2)),
        ("a strict read is stale", strict.stale_reads == 0 || is_seen_first && strict.has_problem),
        ("strict hits are lost in silence", strict.hits * 2 > baseline.hits || strict.has_problem),
    ];
    promises.into_iter().filter(|(_, holds)| !holds).map(|(what, _)| what)
}

/// The builds for each change, the longest that a value was stale, and the builds in a stampede: each
/// for the baseline and then an eventual route. Then the longest wait, and a strict route's stale
/// reads and share of hits.
fn row(trial: &Trial, [baseline, eventual, strict]: &[Outcome; 3]) -> String {
    let builds = |it: &Outcome| f64::from(it.builds) / f64::from(trial.changes);
    let named = |it: &Outcome| if it.has_problem { ", named" } else { "" };
    let cells = [
        format!("{:?} | {:?}", trial.habit, trial.period),
        format!("{:.1} / {:.1}", builds(baseline), builds(eventual)),
        format!(
            "{:.1} s / {:.1} s{}",
            baseline.longest_stale.as_secs_f64(),
            eventual.longest_stale.as_secs_f64(),
            named(eventual)
        ),
        format!("{} / {}, {}", baseline.stampedes[0], eventual.stampedes[0], eventual.stampedes[4]),
        format!("{} ms", eventual.longest_wait.as_millis()),
        format!("{}, {}%{}", strict.stale_reads, strict.hits * 100 / strict.reads, named(strict)),
    ];
    format!("| {} |", cells.join(" | "))
}
