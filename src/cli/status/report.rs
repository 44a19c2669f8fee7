//! `snowshed report`: what a running sidecar has observed, in plain words.
//!
//! Invariant: it says only what was counted, and names each count that could not be made.

use std::time::Duration;

use anyhow::Result;

use super::client::{fetch_read_status, fetch_status};
use crate::admin::{ObservedStatus, ReadStatus, RouteStatus};
use crate::cli::terminal::{say, short_list};
use crate::config::{Config, LOCAL_ADVICE, would_local_pay};

const MOST_LISTED: usize = 10;

pub async fn report(config: &Config) -> Result<()> {
    let (admin, status) = (&config.admin, fetch_status(config).await?);
    let uptime = humantime::format_duration(Duration::from_secs(status.uptime_seconds));
    say(format_args!("The sidecar at {admin} has run for {uptime}."));
    // A sidecar of the last release has no such page.
    fetch_read_status(config).await.iter().for_each(report_reads);
    let routes = status.routes.iter().filter(|it| it.observed.is_some() || it.fills.is_some());
    if routes.clone().next().is_none() {
        say("No route observes. `snowshed learn` proposes some, with observe = true.");
    }
    let (mut routes, idle): (Vec<_>, Vec<_>) = routes.partition(|it| {
        reads(it) + findings(it) + it.rebuilt_with_other_bytes > 0 || it.fills.is_some()
    });
    routes.sort_by_key(|it| std::cmp::Reverse(findings(it)));
    for route in routes {
        let db = if route.db == 0 { String::new() } else { format!(" (db {})", route.db) };
        let reads = counted(reads(route), "read", "reads");
        let misses = route.served.get("client").unwrap_or(&0);
        say("");
        say(format_args!("{}{db}: {reads}, of which {misses} got nil", route.key));
        match &route.observed {
            Some(observed) => report_observed(route, observed, *misses),
            None => report_fills(route),
        }
        report_dependencies(route);
    }
    if !idle.is_empty() {
        let keys: Vec<_> = idle.iter().map(|it| &*it.key).collect();
        say("");
        say(format_args!("Not read yet: {}", short_list(&keys, MOST_LISTED)));
    }
    advise_local(&status.routes);
    if !status.problems.is_empty() {
        say("");
    }
    status.problems.iter().for_each(|it| say(format_args!("Problem: {}", it.message)));
    Ok(())
}

fn report_reads(ReadStatus { routed, unrouted, unrouted_shapes }: &ReadStatus) {
    let all = routed + unrouted;
    if all == 0 {
        return say("It has had no reads; point the application's Redis client at it.");
    }
    say(format_args!(
        "{:.0}% of about {} were under routes.",
        *routed as f64 * 100.0 / all as f64,
        counted(all, "read", "reads")
    ));
    match unrouted_shapes.as_deref() {
        Some([]) => {}
        Some(shapes) => {
            say("The busiest shapes of key outside them, each with its share of all reads:");
            shapes
                .iter()
                .for_each(|it| say(format_args!("  {:5.1}%  {}", it.share * 100.0, it.shape)));
        }
        None => {
            say("The other keys are shown only on the sidecar's machine, and with its Redis login.")
        }
    }
}

fn advise_local(routes: &[RouteStatus]) {
    let pays = |route: &&RouteStatus| {
        let count = |how| route.served.get(how).copied().unwrap_or(0);
        !route.local && would_local_pay(count("redis"), count("client") + count("loaded"))
    };
    let mut routes: Vec<_> = routes.iter().filter(pays).collect();
    routes.sort_by_key(|it| std::cmp::Reverse(reads(it)));
    if !routes.is_empty() {
        say("");
        say(
            "These routes mostly hit, so `local = true` would pay on them. It does nothing while a route observes.",
        );
        say(format_args!("With it, {LOCAL_ADVICE}."));
    }
    routes.iter().take(MOST_LISTED).for_each(|it| say(format_args!("  {}", it.key)));
}

fn report_dependencies(route: &RouteStatus) {
    if !route.whole_tables.is_empty() {
        say(format_args!(
            "  It depends on whole tables. Any change to these ends all of its values: {}",
            route.whole_tables.join(", ")
        ));
    }
    let (same, other) = (route.rebuilt_with_same_bytes, route.rebuilt_with_other_bytes);
    if other > 0 {
        say(format_args!(
            "  {other} of {} sampled rebuilds had other bytes, though nothing that it follows had changed.",
            same + other
        ));
        say(match same {
            0 => {
                "  It may lack a dependency, or its values may always differ, as when they hold the time."
            }
            _ => {
                "  It seems to lack a dependency. Add the SQL to `reads`, or run `snowshed learn` for longer."
            }
        });
    }
}

fn reads(route: &RouteStatus) -> u64 {
    route.served.values().sum()
}

fn findings(route: &RouteStatus) -> u64 {
    route.observed.iter().map(|it| it.stale_values + it.duplicate_misses + it.absent_misses).sum()
}

fn report_observed(route: &RouteStatus, observed: &ObservedStatus, nils: u64) {
    let ObservedStatus { stale_values, duplicate_misses, absent_misses, .. } = *observed;
    let finding = |name: &str, text: String| match observed.examples.get(name).map(Vec::as_slice) {
        Some(keys @ [_, ..]) => say(format_args!("  {text}, such as {}", keys.join(" and "))),
        _ => say(format_args!("  {text}")),
    };
    if route.coverage == "unfollowed" && stale_values == 0 {
        say(
            "  Stale values are not counted, as no table's changes are followed; see `snowshed check`",
        );
    } else {
        let values = counted(
            stale_values,
            "cached value outlived a change of its row",
            "cached values outlived changes of their rows",
        );
        finding("stale_values", values);
    }
    let misses = counted(duplicate_misses, "miss", "misses");
    finding("duplicate_misses", format!("{misses} repeated a build that was already under way"));
    if route.filter == "off" {
        say("  Misses for rows that do not exist are not counted, as the route has no filter");
    } else if observed.fills_rowless_keys {
        let misses = counted(absent_misses, "miss was", "misses were");
        finding(
            "absent_misses",
            format!(
                "{misses} for keys that no row has, yet many were filled (see the problem below)"
            ),
        );
    } else {
        let misses = counted(
            absent_misses,
            "miss was for a row that does not exist",
            "misses were for rows that do not exist",
        );
        finding("absent_misses", misses);
    }
    if findings(route) == 0 {
        return say("  Of what is counted, there has been nothing to cure so far.");
    }
    if nils == 0 {
        say(
            "  No read has missed here, so these keys may not be a cache. Make sure that they are.",
        );
    }
    say("  To cure this, send SIGHUP with the route's line `observe = true` changed to:");
    say("      observe = false");
    if absent_misses > 0 && !observed.has_absent && !observed.fills_rowless_keys {
        say("  For the missing rows, also set `absent` to what the application stores for none.");
    }
    if route.coverage != "unfollowed" {
        say("  That deletes ALL of the route's keys once, for the application to build again.");
    }
}

fn report_fills(route: &RouteStatus) {
    let count = |verdict| route.fills.iter().filter_map(|fills| fills.get(verdict)).sum::<u64>();
    say(format_args!(
        "  It no longer only observes. Of its fills, {} were stored as sent,",
        count("stored")
    ));
    say(format_args!("  {} got a short TTL because their key had just changed,", count("capped")));
    say(format_args!(
        "  and {} did not stay, as they may have been built before a change.",
        count("suspect")
    ));
}

fn counted(count: u64, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}
