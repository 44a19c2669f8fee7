//! The settings of one route. Invariant: a `RouteConfig` holds only settings that apply to its
//! source.

use std::time::Duration;

use bytes::Bytes;

use super::dependency::on_own_table;
use super::kind::{Expiry, Jitter, Loading, RouteKind, Serving};
use super::params::read_rules;
use super::source::{ClientLoader, Source};
use super::value_type::ValueType;
use crate::analysis::{Dependency, Reach};
use crate::config::Changes;
use crate::config::section::{Places, Section};
use crate::config::value::{
    boolean, bytes, duration, integer, names, nonzero_duration, one_of, parsed, rate,
};
use crate::key::{Except, Kind, Rule, Template};

#[derive(Clone, Debug, PartialEq)]
pub struct RouteConfig {
    pub key: Template,
    pub db: u32,
    pub source: Source,
    /// One for each placeholder.
    pub rules: Vec<Rule>,
    pub except: Except,
    pub kind: RouteKind,
    /// Unset means on wherever the feed keeps it current.
    pub filter: Option<bool>,
    pub false_positive_rate: f64,
    pub rebuild_every: Duration,

    pub on_invalid: OnInvalid,
    pub absent: Option<Bytes>,

    /// The user has said that its TTL is enough, and wants no feed for it.
    pub lives_on_ttl: bool,
    /// Its SQL reads these, and their changes are deliberately not followed.
    pub ignore_tables: Vec<String>,

    pub fallback: Option<Bytes>,
}

/// What a miss gets if its key breaks a type or a rule.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OnInvalid {
    Absent,
    Error,
    /// Nil, so that the application builds it.
    Build,
}

/// What the rest of the file says, as far as it limits a route.
#[derive(Clone, Copy)]
pub struct Setting<'a> {
    pub namespace: &'a str,
    /// Of a route that names none.
    pub db: u32,
    pub changes: Changes,
    pub cluster: bool,
}

impl RouteConfig {
    #[inline]
    pub fn client(&self) -> Option<&ClientLoader> {
        if let Source::Client(client) = &self.source { Some(client) } else { None }
    }

    /// Whether it has SQL or names tables, so that there may be changes to follow.
    #[inline]
    pub fn has_tables(&self) -> bool {
        self.client().is_none_or(ClientLoader::has_tables)
    }

    pub fn wants_feed(&self) -> bool {
        self.has_tables() && !self.lives_on_ttl
    }

    /// What its keys hold in Redis. None if they may hold anything.
    pub fn redis_type(&self) -> Option<ValueType> {
        self.client().map_or(Some(self.kind.loading().value_type), |client| client.value_type)
    }

    /// The type whose reads are read through.
    #[inline]
    pub fn value_type(&self) -> ValueType {
        self.redis_type().unwrap_or(ValueType::String)
    }

    /// The same, as the scripts name it.
    pub fn redis_type_name(&self) -> &'static str {
        match self.redis_type() {
            Some(ValueType::String) => "string",
            Some(ValueType::Hash) => "hash",
            None => "any",
        }
    }

    #[inline]
    pub fn matches(&self, key: &[u8]) -> bool {
        self.key.matches(key) && !self.except.takes(key)
    }

    /// The type of a placeholder that no column or query gives one.
    pub fn implied_kind(&self, at: usize) -> Kind {
        let is_number = self.rules[at].is_numeric() || self.key.placeholders()[at].width > 0;
        if is_number { Kind::Int8 } else { Kind::Text }
    }

    /// Those that its settings name. Others are derived from its SQL.
    pub fn declared(&self) -> Vec<Dependency> {
        let own = self.source.table().map(|table| on_own_table(table, &self.key));
        own.into_iter().chain(self.source.depends_on().iter().cloned()).collect()
    }

    /// Whether its settings say that any write to some table removes all its keys.
    pub fn is_purged_by_writes(&self) -> bool {
        !self.kind.is_observed()
            && self.wants_feed()
            && self.source.depends_on().iter().any(|it| matches!(it.reach, Reach::EveryKey(_)))
    }

    /// Whether Postgres can list the route's keys.
    pub fn can_list_keys(&self) -> bool {
        self.source.table().is_some() || self.source.keys().is_some()
    }

    /// Whether its keys may be listed from a table that its query reads. A release that derives
    /// nothing follows no such route, and so never vouches for its filter.
    pub fn may_derive_keys(&self) -> bool {
        matches!(&self.source, Source::Query { keys: None, depends_on, .. } if depends_on.is_empty())
    }

    /// What the fleet calls this route, whatever its position in each sidecar's file.
    pub fn name(&self) -> String {
        match self.db {
            0 => self.key.to_string(),
            db => format!("{} (db {db})", self.key),
        }
    }

    /// With no filter, and every other setting at its default.
    pub fn plain(
        key: Template,
        db: u32,
        source: Source,
        rules: Vec<Rule>,
        kind: RouteKind,
    ) -> Self {
        Self {
            rules,
            key,
            db,
            source,
            except: Except::default(),
            kind,
            filter: Some(false),
            false_positive_rate: 0.001,
            rebuild_every: Duration::from_secs(600),

            on_invalid: OnInvalid::Absent,
            absent: None,

            lives_on_ttl: false,
            ignore_tables: Vec::new(),

            fallback: None,
        }
    }
}

pub fn read_all(
    sections: Vec<Section<'_>>,
    setting: Setting<'_>,
) -> (Vec<RouteConfig>, Vec<Places>) {
    let (mut routes, mut places) = (Vec::new(), Vec::new());
    for mut section in sections {
        match read(&mut section, &routes, setting) {
            Some(route) => {
                routes.push(route);
                places.push(section.places());
            }
            None => section.abandon(&["key", "table", "query", "loader"]),
        }
    }
    (routes, places)
}

fn read(
    section: &mut Section<'_>,
    earlier: &[RouteConfig],
    setting: Setting<'_>,
) -> Option<RouteConfig> {
    if !section.has("key") {
        section.fault("key", "this route has no `key`; add one such as key = \"product:{id}\"");
    }
    let key = section.get("key", parsed(Template::parse))?;
    let rules = read_rules(section, &key);
    let source = Source::read(section, &key)?;
    let db = section.get("db", integer(0..=i32::MAX.into())).unwrap_or(setting.db);
    if db != 0 && setting.cluster {
        section.fault("db", "Redis Cluster has only database 0; remove `db`");
    }
    let reserved = format!("{}:", setting.namespace);
    if key.prefix().starts_with(reserved.as_bytes()) {
        let remedy = "set `namespace` to a name that the application's keys do not use";
        section.fault(
            "key",
            format_args!("keys that start with {reserved:?} are snowshed's own; {remedy}"),
        );
    }
    // No literal holds a NUL, so a route that matches this sample matches every key of ours.
    let sample = key.sample("\0");
    if let Some(other) = earlier.iter().find(|other| {
        other.db == db && other.key.matches(&sample) && other.except.globs().is_empty()
    }) {
        let other = other.key.to_string();
        section.fault(
            "key",
            format_args!("the route {other:?} takes all these keys; move this one above it"),
        );
    }
    let mut route = RouteConfig::plain(key, db, source, rules, RouteKind::Observed);
    route.except = section
        .get("except", |value| {
            Except::new(names(value).map_err(|_| "expected a list such as [\"session:*\"]")?)
        })
        .unwrap_or_default();
    let (is_sql, jitter) = (route.client().is_none(), section.get("jitter", duration));
    let mut serving = Serving {
        local: section.get("local", boolean).unwrap_or(false),
        delete_again_after: section.get("delete_again_after", nonzero_duration),
        jitter_writes: (section.get("jitter_writes", boolean) == Some(true))
            .then(|| jitter.map_or(Jitter::FifthOfTtl, Jitter::Fixed)),
        ..Serving::NONE
    };
    let loading = if is_sql { Loading::read(section, jitter) } else { Loading::NONE };
    route.on_invalid = read_on_invalid(section, &route);
    if route.has_tables() {
        read_following(section, &mut route, &loading, &mut serving, setting);
    }
    if loading.expiry == Expiry::Never
        && serving.jitter_writes.is_none()
        && jitter.is_some_and(|it| !it.is_zero())
    {
        section
            .fault("jitter", "`jitter` does nothing without a `ttl` or `jitter_writes`; remove it");
    }
    let observes = |value: &_| match is_sql {
        true => {
            Err("it is for an application that builds its own values; add loader = \"client\""
                .into())
        }
        false => boolean(value),
    };
    let observes =
        (!is_sql || section.has("observe")).then(|| section.get("observe", observes)).flatten();
    route.kind = match observes {
        _ if is_sql => RouteKind::Sql(loading, serving),
        Some(true) => RouteKind::Observed,
        _ if route.has_tables() => RouteKind::Guarded(serving),
        _ => RouteKind::HoldOnly(serving),
    };
    Some(route)
}

fn read_on_invalid(section: &mut Section<'_>, route: &RouteConfig) -> OnInvalid {
    let choices: &[_] = match route.client() {
        None => &[("nil", OnInvalid::Absent), ("error", OnInvalid::Error)],
        Some(_) if route.has_tables() => {
            &[("nil", OnInvalid::Build), ("absent", OnInvalid::Absent), ("error", OnInvalid::Error)]
        }
        Some(_) => {
            if route.rules.iter().any(|rule| rule.ignores_case) {
                section.fault("params", "only Postgres can say how letters are lowered; give the route a `table`, or remove `case`");
            }
            return OnInvalid::Build;
        }
    };
    section.get("invalid", one_of(choices)).unwrap_or(choices[0].1)
}

/// Those of any route that Postgres stands behind.
fn read_following(
    section: &mut Section<'_>,
    route: &mut RouteConfig,
    loading: &Loading,
    serving: &mut Serving,
    setting: Setting<'_>,
) {
    let may_list_keys = route.can_list_keys() || route.may_derive_keys();
    route.filter = section.get("filter", boolean).or((!may_list_keys).then_some(false));
    route.false_positive_rate =
        section.get("false_positive_rate", rate).unwrap_or(route.false_positive_rate);
    route.rebuild_every =
        section.get("rebuild_every", nonzero_duration).unwrap_or(route.rebuild_every);
    route.absent = section.get("absent", bytes);
    route.ignore_tables = section.get("ignore_tables", names).unwrap_or_default();
    let consistencies =
        [("eventual", (false, false)), ("strict", (true, false)), ("ttl", (false, true))];
    (serving.strict, route.lives_on_ttl) =
        section.get("consistency", one_of(&consistencies)).unwrap_or_default();
    serving.refresh_ahead =
        section.get("refresh_ahead", boolean).unwrap_or(route.client().is_none());
    route.fallback = section.get("fallback", bytes);

    if route.client().is_some() && route.on_invalid == OnInvalid::Absent && route.absent.is_none() {
        section.fault(
            "invalid",
            "invalid = \"absent\" needs `absent`: what the application stores for none",
        );
    }
    for name in ["absent", "fallback"] {
        if (loading.value_type == ValueType::Hash || route.value_type() == ValueType::Hash)
            && section.has(name)
        {
            section.fault(
                name,
                format_args!("`{name}` is a string, and this route holds hashes; remove it"),
            );
        }
    }
    if route.filter == Some(true) && !may_list_keys {
        section.fault("filter", "a filter needs `keys`: a query that lists every key's columns");
    }
    if serving.strict && matches!(setting.changes, Changes::Outbox | Changes::Off) {
        section.fault(
            "consistency",
            "\"strict\" needs a logical feed; set changes = \"logical\" in [postgres]",
        );
    }

    if serving.strict && loading.stale_for.is_some() {
        section.fault("stale_for", "a strict route never serves an old value; remove `stale_for`");
    }
}
