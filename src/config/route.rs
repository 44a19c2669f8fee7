//! The settings of one route. Invariant: a `RouteConfig` holds only settings that apply to its
//! source.

use std::time::Duration;

use bytes::Bytes;

use super::Changes;
use super::dependency::{Dependency, Reach};
use super::params::read_rules;
use super::section::{Places, Section};
use super::source::{ClientLoader, Source};
use super::value::{
    boolean, bytes, duration, integer, names, nonzero_duration, one_of, parsed, rate,
};
use super::value_type::{AlsoLoad, ValueType};
use crate::key::{Except, Kind, Rule, Template};

#[derive(Clone, Debug, PartialEq)]
pub struct RouteConfig {
    pub key: Template,
    pub db: u32,
    pub source: Source,
    /// One for each placeholder.
    pub rules: Vec<Rule>,
    pub except: Except,
    pub value_type: ValueType,
    pub also_load: AlsoLoad,
    pub expiry: Expiry,
    pub negative_ttl: Duration,
    /// Unset means on wherever the feed keeps it current.
    pub filter: Option<bool>,
    pub false_positive_rate: f64,
    pub rebuild_every: Duration,
    pub filter_first: bool,
    pub on_invalid: OnInvalid,
    pub absent: Option<Bytes>,
    pub strict: bool,
    /// The user has said that its TTL is enough, and wants no feed for it.
    pub lives_on_ttl: bool,
    /// Whether the user chose its TTL, and so how long the clock may make it wrong.
    pub has_own_ttl: bool,
    /// Its SQL reads these, and their changes are deliberately not followed.
    pub ignore_tables: Vec<String>,
    pub delete_again_after: Option<Duration>,
    pub refresh_ahead: bool,
    pub local: bool,
    pub stale_for: Option<Duration>,
    pub fallback: Option<Bytes>,
    pub jitter_writes: Option<Jitter>,
    /// It changes nothing, and counts what it would have cured.
    pub observe: bool,
}

/// What a miss gets if its key breaks a type or a rule.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OnInvalid {
    Absent,
    Error,
    /// Nil, so that the application builds it.
    Build,
}

/// The most that is added to a TTL which a client sets.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Jitter {
    Fixed(Duration),
    FifthOfTtl,
}

impl Jitter {
    pub fn draw(self, ttl: Duration) -> Duration {
        let most = if let Self::Fixed(most) = self { most } else { ttl / 5 };
        most.mul_f64(fastrand::f64())
    }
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
    /// Whether snowshed makes its values, and not the application.
    #[inline]
    pub fn is_loaded_by_sql(&self) -> bool {
        self.client().is_none()
    }

    #[inline]
    pub fn client(&self) -> Option<&ClientLoader> {
        if let Source::Client(client) = &self.source { Some(client) } else { None }
    }

    /// Whether it names tables, whose changes can be followed.
    #[inline]
    pub fn has_tables(&self) -> bool {
        self.source.table().is_some() || !self.source.depends_on().is_empty()
    }

    pub fn wants_feed(&self) -> bool {
        self.has_tables() && !self.lives_on_ttl
    }

    /// Whether the application builds its values, and snowshed decides which may stay.
    #[inline]
    pub fn guards_fills(&self) -> bool {
        !self.is_loaded_by_sql() && self.has_tables() && !self.observe
    }

    /// What its keys hold in Redis. None if they may hold anything.
    pub fn redis_type(&self) -> Option<ValueType> {
        self.client().map_or(Some(self.value_type), |client| client.value_type)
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

    pub fn needs_postgres(&self) -> bool {
        self.is_loaded_by_sql() || self.has_tables()
    }

    pub fn dependencies(&self) -> Vec<Dependency> {
        let own = self.source.table().map(|table| Dependency::on_own_table(table, &self.key));
        own.into_iter().chain(self.source.depends_on().iter().cloned()).collect()
    }

    pub fn lookups(&self) -> impl Iterator<Item = &str> {
        self.source.depends_on().iter().filter_map(Dependency::lookup)
    }

    /// Whether any write to one of its tables removes all its keys.
    pub fn is_purged_by_writes(&self) -> bool {
        !self.observe
            && self.wants_feed()
            && self.source.depends_on().iter().any(|it| it.reach == Reach::EveryKey)
    }

    /// Whether a change may reach some keys only through the values that `params` allow.
    pub fn may_enumerate(&self) -> bool {
        self.source.depends_on().iter().any(|it| it.enumerates(&self.key))
            || self.lookups().next().is_some() && self.rules.iter().any(Rule::is_enumerable)
    }

    /// Whether Postgres can list the route's keys.
    pub fn can_list_keys(&self) -> bool {
        self.source.table().is_some() || self.source.keys().is_some()
    }

    /// Whether the filter or a change knows this placeholder only as some column spells it.
    pub fn is_known_by_columns(&self, at: usize) -> bool {
        self.can_list_keys() && self.filter != Some(false)
            || self
                .dependencies()
                .iter()
                .any(|it| it.column_for(at).is_some() || it.lookup().is_some())
    }

    /// What the fleet calls this route, whatever its position in each sidecar's file.
    pub fn name(&self) -> String {
        match self.db {
            0 => self.key.to_string(),
            db => format!("{} (db {db})", self.key),
        }
    }

    /// With every setting at its default for an application that builds the values.
    pub fn plain(key: Template, db: u32, source: Source, rules: Vec<Rule>) -> Self {
        Self {
            rules,
            key,
            db,
            source,
            except: Except::default(),
            value_type: ValueType::String,
            also_load: AlsoLoad::default(),
            expiry: Expiry::Never,
            negative_ttl: Duration::from_secs(60),
            filter: Some(false),
            false_positive_rate: 0.001,
            rebuild_every: Duration::from_secs(600),
            filter_first: false,
            on_invalid: OnInvalid::Absent,
            absent: None,
            strict: false,
            lives_on_ttl: false,
            has_own_ttl: false,
            ignore_tables: Vec::new(),
            delete_again_after: None,
            refresh_ahead: false,
            local: false,
            stale_for: None,
            fallback: None,
            jitter_writes: None,
            observe: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Expiry {
    Never,
    After { ttl: Duration, jitter: Duration },
}

impl Expiry {
    /// A TTL with fresh jitter.
    pub fn draw(self) -> Option<Duration> {
        match self {
            Self::Never => None,
            Self::After { ttl, jitter } => Some(ttl + jitter.mul_f64(fastrand::f64())),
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
    let source = Source::read(section, &key, &rules)?;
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
    let mut route = RouteConfig::plain(key, db, source, rules);
    route.except = section
        .get("except", |value| {
            Except::new(names(value).map_err(|_| "expected a list such as [\"session:*\"]")?)
        })
        .unwrap_or_default();
    route.local = section.get("local", boolean).unwrap_or(false);
    route.delete_again_after = section.get("delete_again_after", nonzero_duration);
    let jitter = section.get("jitter", duration);
    if section.get("jitter_writes", boolean) == Some(true) {
        route.jitter_writes = Some(jitter.map_or(Jitter::FifthOfTtl, Jitter::Fixed));
    }
    if route.is_loaded_by_sql() {
        route.expiry = expiry(section, jitter);
        read_loading(section, &mut route);
        if section.has("observe") {
            section.get("observe", |_| {
                Err::<(), _>(
                    "it is for an application that builds its own values; add loader = \"client\""
                        .into(),
                )
            });
        }
    } else {
        read_building(section, &mut route);
    }
    if route.needs_postgres() {
        read_following(section, &mut route, setting);
    }
    let unused = route.expiry == Expiry::Never && route.jitter_writes.is_none();
    if unused && jitter.is_some_and(|jitter| !jitter.is_zero()) {
        section
            .fault("jitter", "`jitter` does nothing without a `ttl` or `jitter_writes`; remove it");
    }
    if route.observe {
        // Each of these would change a reply or a key.
        (route.local, route.strict, route.refresh_ahead) = (false, false, false);
        (route.delete_again_after, route.jitter_writes) = (None, None);
    }
    Some(route)
}

/// The settings that only a route with SQL has.
fn read_loading(section: &mut Section<'_>, route: &mut RouteConfig) {
    if let Expiry::After { ttl, .. } = route.expiry {
        route.has_own_ttl = section.has("ttl");
        route.negative_ttl = route.negative_ttl.min(ttl);
    }
    route.negative_ttl = section.get("negative_ttl", duration).unwrap_or(route.negative_ttl);
    route.ignore_tables = section.get("ignore_tables", names).unwrap_or_default();
    route.filter_first = section.get("filter_first", boolean).unwrap_or(false);
    let choices = [("nil", OnInvalid::Absent), ("error", OnInvalid::Error)];
    route.on_invalid = section.get("invalid", one_of(&choices)).unwrap_or(OnInvalid::Absent);
    route.stale_for = section.get("stale_for", nonzero_duration);
    route.value_type = ValueType::read(section);
    route.also_load = AlsoLoad::read(section, route.value_type);
}

/// Those that only a client-loaded route has.
fn read_building(section: &mut Section<'_>, route: &mut RouteConfig) {
    route.observe = section.get("observe", boolean).unwrap_or(false);
    route.on_invalid = OnInvalid::Build;
    if route.has_tables() {
        let choices =
            [("nil", OnInvalid::Build), ("absent", OnInvalid::Absent), ("error", OnInvalid::Error)];
        route.on_invalid = section.get("invalid", one_of(&choices)).unwrap_or(OnInvalid::Build);
    } else if route.rules.iter().any(|rule| rule.ignores_case) {
        section.fault("params", "only Postgres can say how letters are lowered; give the route a `table`, or remove `case`");
    }
}

/// Those of any route that Postgres stands behind.
fn read_following(section: &mut Section<'_>, route: &mut RouteConfig, setting: Setting<'_>) {
    route.filter = section.get("filter", boolean).or((!route.can_list_keys()).then_some(false));
    route.false_positive_rate =
        section.get("false_positive_rate", rate).unwrap_or(route.false_positive_rate);
    route.rebuild_every =
        section.get("rebuild_every", nonzero_duration).unwrap_or(route.rebuild_every);
    route.absent = section.get("absent", bytes);
    let consistencies =
        [("eventual", (false, false)), ("strict", (true, false)), ("ttl", (false, true))];
    (route.strict, route.lives_on_ttl) =
        section.get("consistency", one_of(&consistencies)).unwrap_or_default();
    route.refresh_ahead = section.get("refresh_ahead", boolean).unwrap_or(route.is_loaded_by_sql());
    route.fallback = section.get("fallback", bytes);

    if !route.is_loaded_by_sql() && route.on_invalid == OnInvalid::Absent && route.absent.is_none()
    {
        section.fault(
            "invalid",
            "invalid = \"absent\" needs `absent`: what the application stores for none",
        );
    }
    for name in ["absent", "fallback"] {
        if route.value_type == ValueType::Hash && section.has(name) {
            section.fault(
                name,
                format_args!("`{name}` is a string, and this route holds hashes; remove it"),
            );
        }
    }
    if route.filter == Some(true) && !route.can_list_keys() {
        section.fault("filter", "a filter needs `keys`: a query that lists every key's columns");
    }
    if route.strict && matches!(setting.changes, Changes::Outbox | Changes::Off) {
        section.fault(
            "consistency",
            "\"strict\" needs a logical feed; set changes = \"logical\" in [postgres]",
        );
    }
    if route.strict && !route.has_tables() {
        section
            .fault("consistency", "\"strict\" needs `depends_on`: the tables that the query reads");
    }
    if route.strict && route.stale_for.is_some() {
        section.fault("stale_for", "a strict route never serves an old value; remove `stale_for`");
    }
}

fn expiry(section: &mut Section<'_>, jitter: Option<Duration>) -> Expiry {
    let ttl = section.get("ttl", |value| match one_of(&[("never", ())])(value) {
        Ok(()) => Ok(None),
        Err(_) => nonzero_duration(value).map(Some).map_err(|why| why + ", or \"never\""),
    });
    match ttl.unwrap_or(Some(Duration::from_secs(600))) {
        Some(ttl) => Expiry::After { ttl, jitter: jitter.unwrap_or(ttl / 5) },
        None => Expiry::Never,
    }
}
