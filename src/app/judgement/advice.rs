//! What makes a route's changes delete more keys than they must, and what would make them exact.

use std::collections::BTreeSet;

use crate::analysis::Reach;
use crate::config::RouteConfig;
use crate::key::{Kind, Placeholder};
use crate::postgres::{Derivation, Plan, RouteSurvey};

pub fn on_reach(survey: &RouteSurvey) -> Vec<String> {
    let dependencies = &survey.derivation.dependencies;
    let wide = dependencies.iter().filter_map(|it| match &it.reach {
        Reach::EveryKey(gap) => Some(format!(
            "a change to {} deletes every key, because {}; to make it exact, {}",
            it.table, gap.cause, gap.remedy
        )),
        _ => None,
    });
    let blind = survey.blind_spots.iter().map(|it| {
        format!(
            "an UPDATE or DELETE of {} deletes keys of any {:?}, because its old value is not in the table's replica identity; to make it exact, {}",
            it.table, it.column, it.remedy
        )
    });
    wide.chain(blind).collect()
}

/// Only a column's own values can show that a part with a separator in it is the route's.
pub fn on_separators(route: &RouteConfig, plan: &Plan) -> Vec<String> {
    let in_doubt = route.key.placeholders().iter().enumerate().filter(|(at, _)| {
        !plan.codec.unsettled_separators(*at).is_empty()
            && plan.text_columns.iter().all(|it| it.placeholder != *at)
    });
    let advise = |(at, placeholder): (usize, &Placeholder)| {
        let (name, separators) = (&placeholder.name, plan.codec.unsettled_separators(at));
        format!(
            "no column holds {{{name}}}, so a key with any of {separators:?} in that part may be the application's own, and no change deletes it; if the route has such keys, allow them with `pattern` in params.{name}"
        )
    };
    in_doubt.map(advise).collect()
}

pub fn on_case(route: &RouteConfig, derivation: &Derivation) -> Vec<String> {
    let seen = derivation.results.iter().flat_map(|it| it.comparisons.iter().enumerate());
    let exact = seen.filter(|(at, it)| {
        route.kind.is_sql()
            && route.rules[*at].ignores_case
            && it.is_compared_as_text
            && !it.casts.contains(&Kind::Citext)
    });
    let advise = |(at, _): (usize, _)| {
        let (name, n) = (&route.key.placeholders()[at].name, at + 1);
        format!(
            "its query gets {{{name}}} in lower case and compares it exactly, so it finds no row with a capital; compare lower(column) = ${n}"
        )
    };
    exact.map(advise).collect()
}

/// A value is made once and served to whoever asks for its key, so no policy can keep tenants apart.
pub fn on_policies(survey: &RouteSurvey) -> Option<String> {
    let tables =
        survey.watches.iter().zip(&survey.families).map(|(watch, family)| (watch, &family[0]));
    let guarded: Vec<_> = tables.filter(|(_, table)| !table.policy_columns.is_empty()).collect();
    let holds_tenant = guarded.iter().any(|(watch, table)| {
        let dependency = &survey.derivation.dependencies[watch.dependency];
        dependency.lookup().is_none()
            && table.policy_columns.iter().any(|it| dependency.columns.contains(it))
    });
    let (_, table) = guarded.first().filter(|_| !holds_tenant)?;
    let columns = Vec::from_iter(BTreeSet::from_iter(
        table.policy_columns.iter().map(|it| format!("{it:?}")),
    ));
    Some(format!(
        "a row security policy of {} hides rows by {}, and the key does not hold that, so any tenant who asks for a key gets its value; add a placeholder for the tenant, and compare it in the SQL",
        table.name,
        columns.join(" and ")
    ))
}
