//! Draws `snowshed top`. Invariant: every figure is a rate between the last two statuses, and no
//! text from the sidecar reaches the terminal unescaped.

use std::time::Instant;

use ratatui::buffer::Buffer;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Paragraph, Row, Table, Widget};

use super::terminal::harmless;
use crate::admin::{RouteStatus, Status};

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
/// On a narrower terminal, each route's state goes on a line of its own.
const WIDE: u16 = 112;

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

    pub fn height(&self) -> u16 {
        (self.summary().len() + self.now.routes.len() + self.hottest().len() + 3).min(1000) as u16
    }

    fn rate(&self, count: impl Fn(&Status) -> u64) -> f64 {
        count(&self.now).saturating_sub(count(&self.before)) as f64 / self.seconds
    }

    fn route_rate(&self, route: usize, count: impl Fn(&RouteStatus) -> u64) -> f64 {
        self.rate(|status| status.routes.get(route).map_or(0, &count))
    }

    fn summary(&self) -> Vec<Line<'static>> {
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
        lines.extend(
            [&self.trouble, &redis.trouble, &feed.trouble]
                .into_iter()
                .flatten()
                .map(|text| Line::from(judged(text, false))),
        );
        lines
    }

    fn routes(&self, is_wide: bool) -> Table<'static> {
        let right = |text: String| Line::from(text).right_aligned();
        let titles =
            ["reads/s"].into_iter().chain(COLUMNS.map(|(title, _)| title)).chain(["queries"]);
        let mut rows = Vec::new();
        for (id, route) in self.now.routes.iter().enumerate() {
            let served = COLUMNS.map(|(_, ways)| {
                self.route_rate(id, |it| ways.iter().filter_map(|way| it.served.get(*way)).sum())
            });
            let rates = [served.iter().sum()]
                .into_iter()
                .chain(served)
                .chain([self.route_rate(id, |it| it.queries)]);
            let figures =
                rates.map(
                    |rate| if rate == 0.0 { right("·".into()).dim() } else { right(figure(rate)) },
                );
            let state = match (&*route.breaker, &*route.coverage, &*route.filter) {
                ("open", ..) => judged("breaker open", false),
                (_, coverage @ ("uncovered" | "lagging"), _) => judged(coverage, false),
                (.., filter @ ("building" | "suspect")) => {
                    judged(&format!("filter {filter}"), false)
                }
                (_, coverage, _) => judged(coverage, true),
            };
            let is_troubled = state.style.fg == Some(Color::Red);
            rows.push(Row::new(
                [Line::from(harmless(&route.key))]
                    .into_iter()
                    .chain(figures)
                    .chain([Line::from(state.clone())]),
            ));
            rows.extend((is_troubled && !is_wide).then(|| Row::new([state])));
        }
        let widths = titles.clone().map(|title| Constraint::Length(title.len().max(5) as u16));
        let longest = self
            .now
            .routes
            .iter()
            .map(|route| route.key.chars().count())
            .max()
            .unwrap_or(0)
            .clamp(12, 40);
        let widths = [Constraint::Max(longest as u16)]
            .into_iter()
            .chain(widths)
            .chain(is_wide.then_some(Constraint::Length(15)));
        let header = [Line::from("route")]
            .into_iter()
            .chain(titles.map(|title| right(title.into())))
            .chain([Line::from("state")]);
        Table::new(rows, widths).header(Row::new(header).reversed())
    }

    fn hottest(&self) -> Vec<Line<'static>> {
        let Some(keys) = &self.now.hottest else {
            return vec![
                Line::from("The hottest keys are shown only on the sidecar's own machine.").dim(),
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

impl Widget for &View {
    fn render(self, area: Rect, buffer: &mut Buffer) {
        let (summary, is_wide) = (self.summary(), area.width >= WIDE);
        let rows = 1 + self.now.routes.len().min(500) * if is_wide { 1 } else { 2 };
        let heights = [
            Constraint::Length(summary.len() as u16),
            Constraint::Max(rows as u16),
            Constraint::Fill(1),
        ];
        let [top, middle, bottom] = Layout::vertical(heights).spacing(1).areas(area);
        Paragraph::new(summary).render(top, buffer);
        Widget::render(self.routes(is_wide), middle, buffer);
        Paragraph::new(self.hottest()).render(bottom, buffer);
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
