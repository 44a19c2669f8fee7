//! Draws `snowshed top`. Invariant: every rate is between the last two statuses, and no
//! text from the sidecar reaches the terminal unescaped.

use std::time::Instant;

use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};

use super::top_fleet::fleet_lines;
use crate::admin::{RouteStatus, SlowReadStatus, Status};
use crate::cli::terminal::harmless;
use crate::metrics::{Verdict, labelled};

/// Each column's title, and the ways of being served that it adds up.
const COLUMNS: [(&str, &[&str]); 8] = [
    ("redis", &["redis"]),
    ("local", &["local"]),
    ("filter", &["filter", "invalid"]),
    ("negative", &["negative"]),
    ("merged", &["merged"]),
    ("loaded", &["loaded", "client"]),
    ("stale", &["stale", "fallback"]),
    ("shed", &["shed", "failed"]),
];
const BAR: usize = 20;
/// What the figures take up, and the state beside them. A narrower terminal gives a long name or
/// a troubled state a line of its own.
const FIGURES: usize = 70;
const STATE: usize = 16;

pub struct View {
    address: String,
    before: Status,
    now: Status,
    fetched_at: Instant,
    seconds: f64,
    trouble: Option<String>,
}

impl View {
    pub fn new(address: String, now: Status) -> Self {
        Self {
            address,
            before: Status::default(),
            now,
            fetched_at: Instant::now(),
            seconds: f64::INFINITY,
            trouble: None,
        }
    }

    pub fn update(&mut self, fetched: Result<Status, String>) {
        self.trouble = fetched.as_ref().err().cloned();
        if let Ok(status) = fetched {
            self.before = std::mem::replace(&mut self.now, status);
            self.seconds =
                std::mem::replace(&mut self.fetched_at, Instant::now()).elapsed().as_secs_f64();
        }
    }

    fn rate(&self, count: impl Fn(&Status) -> u64) -> f64 {
        count(&self.now).saturating_sub(count(&self.before)) as f64 / self.seconds
    }

    fn route_rate(&self, route: usize, count: impl Fn(&RouteStatus) -> u64) -> f64 {
        self.rate(|status| status.routes.get(route).map_or(0, &count))
    }

    fn summary(&self, width: usize) -> Vec<Line<'static>> {
        let Status { version, clients, redis, feed, max_queries_per_second, .. } = &self.now;
        let title = format!(
            " {version} at {}   {clients} clients   {} commands/s",
            self.address,
            figure(self.rate(|it| it.commands))
        );
        let lag = feed.lag_seconds.map_or_else(String::new, |lag| format!(", lag {lag:.2} s"));
        let mut lines = vec![
            Line::from(vec!["snowshed".bold(), harmless(&title).into()]),
            Line::from(vec![
                "Redis    ".into(),
                judged(if redis.up { "up" } else { "down" }, redis.up),
                "   feed ".into(),
                judged(&feed.state, matches!(&*feed.state, "live" | "off")),
                format!("{lag}{}", if feed.leader { ", leading" } else { "" }).into(),
            ]),
        ];
        if let Some(budget) = max_queries_per_second {
            let queries = self.rate(|status| status.routes.iter().map(|route| route.queries).sum());
            let used = ((queries / f64::from(*budget) * BAR as f64).ceil() as usize).min(BAR);
            lines.push(Line::from(vec![
                "Postgres ".into(),
                judged(&"█".repeat(used), used < BAR * 4 / 5),
                "░".repeat(BAR - used).dim(),
                format!(" {} of {budget} queries/s", figure(queries)).into(),
            ]));
        }
        for replica in &self.now.replicas {
            let lag =
                replica.lag_seconds.map_or("lag unknown".into(), |lag| format!("lag {lag:.2} s"));
            let text = format!(
                "{}  {lag}, {:.0}% of loads since the start",
                replica.address,
                replica.share_of_loads * 100.0
            );
            lines.push(Line::from(vec![
                "Replica  ".into(),
                judged(&text, replica.trouble.is_none()),
            ]));
        }
        let problems = self.now.problems.iter().map(|problem| &problem.message);
        let feed_trouble =
            feed.trouble.iter().filter(|trouble| !problems.clone().any(|it| it == *trouble));
        let troubles = redis.trouble.iter().chain(feed_trouble).chain(problems.clone());
        for text in troubles.map(|it| harmless(it)) {
            lines.extend(
                textwrap::wrap(&text, width.max(1)).iter().map(|it| Line::from(judged(it, false))),
            );
        }
        lines
    }

    fn routes(&self, width: usize) -> Vec<Line<'static>> {
        let titles =
            ["reads/s"].into_iter().chain(COLUMNS.map(|(title, _)| title)).chain(["queries"]);
        let cell = |title: &str, text: &str| format!(" {text:>0$}", title.len().max(5));
        let longest =
            self.now.routes.iter().map(|route| route.key.chars().count()).max().unwrap_or(0).max(5);
        let is_wide = width >= longest + FIGURES + STATE;
        let name_width = longest.min(width.saturating_sub(FIGURES).max(5));
        let header: String = titles.clone().map(|title| cell(title, title)).collect();
        let mut lines = vec![
            Line::from(format!(
                "{:name_width$}{header}{}",
                "route",
                if is_wide { "  state" } else { "" }
            ))
            .reversed(),
        ];
        for (id, route) in self.now.routes.iter().enumerate() {
            let served = COLUMNS.map(|(_, ways)| {
                self.route_rate(id, |it| ways.iter().filter_map(|way| it.served.get(*way)).sum())
            });
            let rates = [served.iter().sum()]
                .into_iter()
                .chain(served)
                .chain([self.route_rate(id, |it| it.queries)]);
            let figures = titles.clone().zip(rates).map(|(title, rate)| {
                if rate == 0.0 {
                    cell(title, "·").dim()
                } else {
                    cell(title, &figure(rate)).into()
                }
            });
            let (state, is_well) = match (&*route.breaker, &*route.coverage, &*route.filter) {
                ("open", ..) => ("breaker open".into(), false),
                (_, "live", filter @ ("building" | "suspect")) => {
                    (format!("filter {filter}"), false)
                }
                (_, coverage, _) => {
                    (coverage.into(), coverage == "live" || self.now.feed.state == "off")
                }
            };
            let (mut name, state) = (harmless(&route.key), judged(&format!("  {state}"), is_well));
            if !is_wide && (!is_well || name.chars().count() > name_width) {
                lines.push(Line::from(vec![std::mem::take(&mut name).into(), state.clone()]));
            }
            lines.push(Line::from_iter(
                [format!("{name:name_width$}").into()]
                    .into_iter()
                    .chain(figures)
                    .chain(is_wide.then_some(state)),
            ));
        }
        lines
    }

    pub fn lines(&self, width: usize) -> Vec<Line<'static>> {
        if let Some(trouble) = &self.trouble {
            return vec![
                Line::from(judged("The sidecar does not answer.", false)),
                Line::from(harmless(trouble)),
            ];
        }
        let parts = [
            self.summary(width),
            self.routes(width),
            self.builds(),
            fleet_lines(&self.now.fleet),
            self.slow_reads(),
            self.hottest(),
        ];
        Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join(&Line::default())
    }

    fn builds(&self) -> Vec<Line<'static>> {
        let line = |route: &RouteStatus| {
            let counts = match (&route.observed, &route.fills) {
                (Some(it), _) => format!(
                    "observed {} stale values, {} duplicate misses, {} misses of absent rows",
                    it.stale_values, it.duplicate_misses, it.absent_misses
                ),
                (_, Some(fills)) => {
                    let count = |(_, name)| format!("{} {name}", fills.get(name).unwrap_or(&0));
                    format!(
                        "fills: {}",
                        labelled::<Verdict>().map(count).collect::<Vec<_>>().join(", ")
                    )
                }
                _ => return None,
            };
            Some(Line::from(format!("{}  {counts}", harmless(&route.key))))
        };
        let lines: Vec<_> = self.now.routes.iter().filter_map(line).collect();
        let title = Line::from("client-loaded routes, since the start").bold();
        (!lines.is_empty()).then_some(title).into_iter().chain(lines).collect()
    }

    fn slow_reads(&self) -> Vec<Line<'static>> {
        let line = |it: &SlowReadStatus| {
            Line::from(format!(
                "{}  {}",
                harmless(it.key.as_ref().unwrap_or(&it.route)),
                it.summary()
            ))
        };
        let lines: Vec<_> = self.now.slow_reads.iter().take(3).map(line).collect();
        let title = Line::from("slow reads").bold();
        (!lines.is_empty()).then_some(title).into_iter().chain(lines).collect()
    }

    fn hottest(&self) -> Vec<Line<'static>> {
        let Some(keys) = &self.now.hottest else {
            return vec![
                Line::from(
                    "Keys are shown only on the sidecar's machine, and with its Redis login.",
                )
                .dim(),
            ];
        };
        let keys = keys.iter().map(|hot| {
            Line::from(format!("{:>7}  {}", figure(hot.hits_per_second), harmless(&hot.key)))
        });
        [Line::from(" hits/s  hottest keys, sampled over 5 s").bold()]
            .into_iter()
            .chain(keys)
            .collect()
    }
}

fn judged(text: &str, is_well: bool) -> Span<'static> {
    harmless(text).fg(if is_well { Color::Green } else { Color::Red })
}

/// At most five characters.
fn figure(rate: f64) -> String {
    match rate {
        ..9_999.5 => format!("{:.0}", rate.ceil()),
        ..999_500.0 => format!("{:.0}k", rate / 1e3),
        _ => format!("{:.1}M", rate / 1e6),
    }
}
