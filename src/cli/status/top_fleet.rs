//! The fleet in `top`. Invariant: members that are alike share a line, so a large fleet fits.

use std::collections::{BTreeMap, BTreeSet};

use ratatui::style::Stylize;
use ratatui::text::Line;

use crate::cli::terminal::harmless;
use crate::fleet::MemberStatus;

pub fn fleet_lines(members: &[MemberStatus]) -> Vec<Line<'static>> {
    if members.is_empty() {
        return Vec::new();
    }
    let mut title = format!("fleet of {}", members.len());
    if let Some(leader) = members.iter().find(|it| it.leader) {
        title += &format!(", led by {}", leader.name);
    }
    let own = members.iter().find(|it| it.is_this_sidecar);
    if let Some((share, budget)) = own.and_then(|it| it.share.zip(it.fleet_queries_per_second)) {
        title += &format!("; this sidecar has {share:.0} of its {budget} queries/s");
    }
    let mut groups: BTreeMap<_, usize> = BTreeMap::new();
    members.iter().for_each(|it| *groups.entry(description(it, own)).or_default() += 1);
    let lines = groups
        .into_iter()
        .map(|(text, count)| Line::from(harmless(&format!("{count:>4} on {text}"))));
    std::iter::once(Line::from(harmless(&title)).bold()).chain(lines).collect()
}

fn description(member: &MemberStatus, own: Option<&MemberStatus>) -> String {
    let routes = |how: &str, names: &BTreeSet<String>| {
        (!names.is_empty())
            .then(|| format!("{how} {}", Vec::from_iter(names.iter().cloned()).join(" ")))
    };
    let budget = member.fleet_queries_per_second;
    let differences = [
        routes("with", &member.extra_routes),
        routes("without", &member.missing_routes),
        routes("with other SQL for", &member.changed_routes),
        own.filter(|it| it.fleet_queries_per_second != budget).map(|_| {
            budget
                .map_or("with no fleet budget".into(), |it| format!("with a fleet budget of {it}"))
        }),
    ];
    std::iter::once(member.version.clone())
        .chain(differences.into_iter().flatten())
        .collect::<Vec<_>>()
        .join(", ")
}
