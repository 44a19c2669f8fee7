//! `/metrics`. Invariant: every label's value comes from the configuration or a fixed list.

use std::fmt::{Display, Write};
use std::sync::atomic::Ordering::Relaxed;

use super::status::ReplicaStatus;
use crate::cache::{Coverage, Route, RouteTable};
use crate::context::Context;
use crate::feed::FeedState;
use crate::fleet::Membership;
use crate::metrics::{Counter, Finding, Histogram, RouteMetrics, Served, Verdict, labelled};
use crate::problems::Problem;

#[derive(Default)]
struct Page {
    text: String,
    family: &'static str,
}

impl Page {
    fn family(&mut self, name: &'static str, help: &str) -> &mut Self {
        let kind = match name {
            name if name.ends_with("_total") => "counter",
            name if name.ends_with("_duration_seconds") => "histogram",
            _ => "gauge",
        };
        self.family = name;
        writeln!(self.text, "# HELP snowshed_{name} {help}\n# TYPE snowshed_{name} {kind}").ok();
        self
    }

    fn sample(&mut self, suffix: &str, labels: &[(&str, &str)], value: impl Display) {
        let escaped =
            |text: &str| text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
        let labels: Vec<_> =
            labels.iter().map(|(name, text)| format!("{name}=\"{}\"", escaped(text))).collect();
        let labels =
            if labels.is_empty() { String::new() } else { format!("{{{}}}", labels.join(",")) };
        writeln!(self.text, "snowshed_{}{suffix}{labels} {value}", self.family).ok();
    }

    fn only(&mut self, value: impl Display) {
        self.sample("", &[], value);
    }

    fn histograms(&mut self, routes: &RouteTable, of: fn(&RouteMetrics) -> &Histogram) {
        for route in routes.iter() {
            let (name, histogram) = (&*route.name, of(&route.metrics));
            let (bounds, mut count) =
                (Histogram::BOUNDS.iter().map(f64::to_string).chain(["+Inf".into()]), 0);
            for (bound, bucket) in bounds.zip(&histogram.buckets) {
                count += bucket.get();
                self.sample("_bucket", &[("route", name), ("le", &bound)], count);
            }
            self.sample("_sum", &[("route", name)], histogram.microseconds.get() as f64 / 1e6);
            self.sample("_count", &[("route", name)], count);
        }
    }

    fn by_route<V: Display>(&mut self, routes: &RouteTable, value: impl Fn(&Route) -> V) {
        routes.iter().for_each(|route| self.sample("", &[("route", &route.name)], value(route)));
    }
}

pub fn render_metrics(
    context: &Context,
    membership: &Membership,
    dropped_log_lines: u64,
) -> String {
    let mut page = Page::default();
    sidecar(&mut page, context);
    page.family("log_lines_dropped_total", "Log lines lost because nobody was reading them.")
        .only(dropped_log_lines);
    fleet(&mut page, context, membership);
    changes(&mut page, context);
    replicas(&mut page, context);
    routes(&mut page, context);
    page.text
}

fn sidecar(page: &mut Page, context: &Context) {
    let metrics = &context.cache.metrics;
    page.family("build_info", "The running version.").sample(
        "",
        &[("version", env!("CARGO_PKG_VERSION"))],
        1,
    );
    page.family("clients", "Connected clients.").only(metrics.clients.get());
    page.family("clients_refused_total", "Clients turned away at max_clients.")
        .only(metrics.clients_refused.get());
    page.family(
        "clients_dropped_total",
        "Clients closed at max_output_buffer or max_buffer_memory.",
    )
    .only(metrics.clients_dropped.get());
    page.family("buffer_bytes", "What counts against max_buffer_memory.")
        .only(metrics.buffer_bytes.get());
    page.family("tls_failures_total", "Clients whose TLS handshake failed.")
        .only(metrics.tls_failures.get());
    page.family("reloads_total", "Reloads that took effect.").only(metrics.reloads.get());
    page.family("protocol_errors_total", "Clients closed for malformed input.")
        .only(metrics.protocol_errors.get());
    page.family("commands_total", "Requests from clients.").only(metrics.commands.get());
    page.family("redis_up", "Whether every Redis primary answers.")
        .only(u8::from(context.topology.check().is_ok()));
    page.family("redis_connections", "Open connections to Redis.")
        .only(metrics.redis_connections.get());
    page.family("memory_bytes", "Negative entries and local values.")
        .only(context.cache.local.bytes());
    let problems = metrics.problems.list();
    page.family("problems", "Reasons why a promise is not being kept; /status lists them.");
    for (kind, name) in labelled::<Problem>() {
        page.sample(
            "",
            &[("kind", name)],
            problems.iter().filter(|(each, _)| *each == kind).count(),
        );
    }
    let budget = context
        .database
        .as_ref()
        .map_or(0, |_| context.cache.loads.limits().max_queries_per_second);
    page.family("query_budget", "The setting max_queries_per_second.").only(budget);
}

fn fleet(page: &mut Page, context: &Context, membership: &Membership) {
    let metrics = &context.cache.metrics;
    page.family("fleet_members", "Members of the fleet, as last known.")
        .only(membership.size.get());
    page.family("fleet_share", "This sidecar's part of fleet_queries_per_second.")
        .only(membership.granted.get().unwrap_or(f64::NAN));
    page.family("filter_scans_total", "Scans of a table for a filter.")
        .only(metrics.filter_scans.get());
    page.family("filter_copies_total", "Filters copied from a peer.")
        .only(metrics.filter_copies.get());
}

fn changes(page: &mut Page, context: &Context) {
    let (metrics, status) = (&context.cache.metrics, context.feed.status());
    page.family("feed_state", "1 for the state that the feed is in.");
    labelled::<FeedState>().for_each(|(state, name)| {
        page.sample("", &[("state", name)], u8::from(state == status.state))
    });
    page.family("feed_leader", "Whether this sidecar leads the feed.")
        .only(u8::from(status.is_leader));
    let lag = status.lag.map_or(f64::NAN, |lag| lag.as_secs_f64());
    page.family("feed_lag_seconds", "The leader's lag plus the age of its last heartbeat.")
        .only(lag);
    page.family("feed_retained_wal_bytes", "WAL that the slot holds back.")
        .only(status.retained_wal.unwrap_or(0));
    page.family("feed_gaps_total", "Times that this sidecar lost its place in the stream.")
        .only(metrics.feed_gaps.get());
    page.family("strict_probes_total", "Queries for the log's position, for strict reads.")
        .only(metrics.strict_probes.get());
    page.family("strict_bypasses_total", "Strict reads that could not rely on Redis.")
        .only(metrics.strict_bypasses.get());
}

fn replicas(page: &mut Page, context: &Context) {
    let replicas = context.database.as_deref().map(ReplicaStatus::all).unwrap_or_default();
    page.family("server_loads_total", "Keys loaded, by the server that was asked.");
    page.sample(
        "",
        &[("server", "primary")],
        context.database.as_ref().map_or(0, |it| it.primary_loads.load(Relaxed)),
    );
    replicas.iter().for_each(|it| page.sample("", &[("server", &it.address)], it.loads));
    page.family("replica_lag_seconds", "How far each replica is behind, as the leader sees it.");
    replicas.iter().for_each(|it| {
        page.sample("", &[("server", &it.address)], it.lag_seconds.unwrap_or(f64::NAN))
    });
}

fn routes(page: &mut Page, context: &Context) {
    let (cache, routes) = (&context.cache, &context.cache.routes());
    page.family("reads_total", "Routed reads, by how they were served.");
    for route in routes.iter() {
        labelled::<Served>().for_each(|(how, served)| {
            page.sample(
                "",
                &[("route", &route.name), ("served", served)],
                route.metrics.served(how).get(),
            )
        });
    }
    page.family(
        "client_fills_total",
        "Applications' fills of guarded keys, by what became of them.",
    );
    for route in routes.guarded() {
        for (verdict, name) in labelled::<Verdict>() {
            let labels = [("route", &*route.name), ("verdict", name)];
            page.sample("", &labels, route.metrics.fills(verdict).get());
        }
    }
    page.family("observed_total", "What an observing route would have cured.");
    for route in routes.iter().filter(|route| !route.config.kind.is_sql()) {
        for (finding, name) in labelled::<Finding>() {
            let labels = [("route", &*route.name), ("finding", name)];
            page.sample("", &labels, route.metrics.observed(finding).count.get());
        }
    }
    let mut count = |name, help, counter: fn(&RouteMetrics) -> &Counter| {
        page.family(name, help).by_route(routes, |route| counter(&route.metrics).get())
    };
    count("queries_total", "Queries made for loads, or left to the application.", |it| &it.queries);
    count("query_errors_total", "Queries for loads that failed.", |it| &it.query_errors);
    count("loads_shed_total", "Loads that the budget, the queue or the breaker refused.", |it| {
        &it.loads_shed
    });
    count(
        "fills_refused_total",
        "Loaded values not stored, because the key changed meanwhile.",
        |it| &it.fills_refused,
    );
    count("refreshes_total", "Hot keys reloaded before they expired.", |it| &it.refreshes);
    count("invalidations_total", "Keys that this sidecar removed as leader.", |it| {
        &it.invalidations
    });
    count("purges_total", "Times that this sidecar purged the route.", |it| &it.purges);
    page.family("queued_loads", "Loads waiting for Postgres.")
        .by_route(routes, |route| cache.loads.queued(route));
    page.family("breaker_open", "Whether the circuit breaker is open.")
        .by_route(routes, |route| u8::from(cache.loads.is_breaker_open(route)));
    page.family("route_followed", "Whether the feed vouches for the route.")
        .by_route(routes, |route| u8::from(route.coverage() == Coverage::Live));
    page.family("filter_ready", "Whether the filter is built and trusted.")
        .by_route(routes, |route| u8::from(route.filter_state() == "ready"));
    page.family("filter_bytes", "The size of the filter.")
        .by_route(routes, |route| route.filter.bytes());
    page.family("query_duration_seconds", "How long queries for loads took.")
        .histograms(routes, |it| &it.query_time);
    page.family("read_duration_seconds", "How long the reads took that were not hits.")
        .histograms(routes, |it| &it.read_time);
}
