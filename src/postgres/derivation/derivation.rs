//! Works out everything that one route depends on.
//!
//! Invariant: what the route declares only adds to what is derived. The result rests on the catalog
//! alone, and not on a plan, so it is the same on every sidecar.

use std::collections::{BTreeMap, BTreeSet};

use super::key_listing::{FilterGap, KeyListing};
use super::placeholder_kinds::parameters;
use super::statements::Statement;
use crate::analysis::{Analysed, Comparisons, Dependency, Gap, Listing, Reach, merge};
use crate::config::{Changes, RouteConfig};
use crate::key::Kind;
use crate::postgres::catalog::definitions::{ColumnsRead, Definitions};
use crate::postgres::catalog::reads::Reads;
use crate::postgres::catalog::relations::is_in_identity;
use crate::postgres::connect::connection::Connection;
use crate::postgres::connect::database::Database;
use crate::postgres::connect::names::Names;
use crate::postgres::error::Error;
use crate::postgres::query::lookup::LookupQuery;

#[derive(Default)]
pub struct Derivation {
    pub kinds: Vec<Kind>,
    pub dependencies: Vec<Dependency>,
    /// By the position of their dependencies.
    pub lookups: BTreeMap<usize, LookupQuery>,
    /// It lists the keys, in the place of `keys` or of a view.
    pub derived_keys: Option<String>,
    pub filter_gap: Option<FilterGap>,
    /// What it reads that is no table, such as a materialized view, or that only a lookup of the user's reads.
    pub unfollowed: Vec<String>,
    /// A function or literal whose value changes by itself.
    pub clock: Option<String>,
    /// One for each statement.
    pub results: Vec<StatementResult>,
    /// Why a function's tables may have been missed.
    pub unchecked: Option<Error>,
    pub columns_read: ColumnsRead,
    /// As they were before it began. None if they cannot be read, or no leader needs them.
    pub made_from: Option<Definitions>,
    /// Whether some change can lead to keys that it cannot name.
    pub may_give_partial_keys: bool,
}

/// What one statement may give.
pub struct StatementResult {
    pub sql: String,
    pub reads: Reads,
    /// As in `Analysed`, unless the statement could not be.
    pub shown: Option<Vec<(String, Option<BTreeSet<String>>)>>,
    pub comparisons: Vec<Comparisons>,
}

impl Derivation {
    /// Whether a change to a row can alter its values.
    pub fn reads_tables(&self) -> bool {
        self.dependencies.iter().any(|it| it.shapes_values) || !self.unfollowed.is_empty()
    }

    /// Those whose changes reach every key of a route that has several.
    pub fn whole_tables(&self) -> Vec<String> {
        let wide = self
            .dependencies
            .iter()
            .filter(|it| it.shapes_values && matches!(it.reach, Reach::EveryKey(_)));
        wide.map(|it| it.table.clone()).collect()
    }

    pub fn tables(&self) -> BTreeSet<&str> {
        self.dependencies.iter().map(|it| &*it.table).collect()
    }
}

impl Connection {
    /// `made_from` must be older than all that the connection remembers or has prepared.
    pub async fn derive(
        &mut self,
        route: &RouteConfig,
        database: &Database,
        made_from: Option<Definitions>,
    ) -> Result<Derivation, Error> {
        let (names, is_followed) =
            (&database.names, route.wants_feed() && database.settings.changes != Changes::Off);

        let statements = self.statements(route, names).await?;
        let kinds = self.placeholder_kinds(route, &statements, is_followed, names).await?;
        let mut this = Derivation { kinds, made_from, ..Derivation::default() };
        let (mut found, mut first) = (Vec::new(), None);
        for statement in statements {
            let analysed =
                self.add_statement(route, statement, &mut found, &mut this, names).await?;
            first.get_or_insert(analysed);
        }
        // Its own table comes first, as in the fingerprint of a release that derives nothing.
        let at = usize::from(route.source.table().is_some()).min(found.len());
        found.splice(at..at, self.declared(route, names).await?);
        if route.client().is_some() {
            self.add_policies(&mut found, this.kinds.len(), names).await?;
        }

        let KeyListing { derived_sql, dependencies, gap } = self
            .key_listing(route, &this.kinds, first.flatten().as_ref(), is_followed, names)
            .await?;
        (this.derived_keys, this.filter_gap) = (derived_sql, gap);
        found.extend(dependencies.into_iter().filter(|_| is_followed));
        let found = self.keep_tables(route, found, &mut this, names).await?;
        self.add_lookups(route, merge(found), &mut this, names).await?;
        for dependency in &this.dependencies {
            let Ok(family) = self.family(&dependency.table, names).await else { continue };
            let is_logged =
                |name: &String| family[0].column(name).is_ok_and(|it| is_in_identity(&family, it));
            this.may_give_partial_keys |=
                !dependency.names_keys(&route.rules) || !dependency.columns.iter().all(is_logged);
        }
        this.columns_read = self.columns_read(&this.dependencies, names).await?;
        Ok(this)
    }

    async fn add_statement(
        &mut self,
        route: &RouteConfig,
        statement: Statement,
        found: &mut Vec<Dependency>,
        this: &mut Derivation,
        names: &Names,
    ) -> Result<Option<Analysed>, Error> {
        let analysed = statement.analyse(&parameters(route, &this.kinds));
        let own = analysed.as_ref().map(|it| &it.dependencies[..]);
        let others = self.unaccounted(&statement, own, this.kinds.len(), names).await?;
        found.extend([own.unwrap_or_default(), &others].concat());
        let has_stand_in = statement.has_stand_in();
        let Statement { sql, reads, unchecked, .. } = statement;
        this.clock = this.clock.take().or(reads.clock.clone());
        this.unchecked = this.unchecked.take().or(unchecked);
        let (shown, comparisons) = match &analysed {
            // What stands in for SQL that cannot be parsed reads more than that shows.
            Ok(it) => ((!has_stand_in).then(|| it.shown.clone()), it.comparisons.clone()),
            Err(_) => Default::default(),
        };
        this.results.push(StatementResult { sql, reads, shown, comparisons });
        Ok(analysed.ok())
    }

    /// With their names as the catalog spells them. The survey says what is wrong with the others.
    async fn declared(
        &mut self,
        route: &RouteConfig,
        names: &Names,
    ) -> Result<Vec<Dependency>, Error> {
        let mut declared = route.source.depends_on().to_vec();
        for dependency in &mut declared {
            let table = match self.relation(&dependency.table, names).await {
                Err(error) if error.is_permanent() => continue,
                table => table?,
            };
            for name in &mut dependency.columns {
                table.column(name).map(|it| name.clone_from(&it.name)).ok();
            }
            dependency.table = table.name;
        }
        Ok(declared)
    }

    async fn add_policies(
        &mut self,
        found: &mut Vec<Dependency>,
        placeholders: usize,
        names: &Names,
    ) -> Result<(), Error> {
        let mut seen = BTreeSet::new();
        // A policy's tables can have policies too.
        for at in 0.. {
            let Some(dependency) = found.get_mut(at) else { break };
            let Ok(table) = self.relation(&dependency.table, names).await else { continue };
            dependency.read.take_if(|_| table.has_policies);
            if table.has_policies && seen.insert(table.oid) {
                found.extend(self.policy_dependencies(&table, placeholders, names).await?);
            }
        }
        Ok(())
    }

    /// Leaves out those on what is ignored, or is no table.
    async fn keep_tables(
        &mut self,
        route: &RouteConfig,
        found: Vec<Dependency>,
        this: &mut Derivation,
        names: &Names,
    ) -> Result<Vec<Dependency>, Error> {
        let (ignored, mut kept) = (self.ignored_tables(route).await?, Vec::new());
        let declared = self.declared(route, names).await?;
        for mut dependency in found {
            if declared.contains(&dependency) {
                kept.push(dependency);
                continue;
            }
            let table = self.relation(&dependency.table, names).await?;
            let is_virtual = |name: &String| table.column(name).is_ok_and(|it| it.is_virtual);
            // Neither the log nor a trigger sees such a column change.
            dependency.read.take_if(|read| read.iter().any(is_virtual));
            match (ignored.contains(&table.oid), table.is_table()) {
                (false, true) => kept.push(dependency),
                _ if dependency.listing != Listing::Never => {
                    let why = format!(
                        "its keys are in {}, which is not followed; set filter = false",
                        table.name
                    );
                    this.filter_gap = Some(if route.source.keys().is_some() {
                        FilterGap::Because(why)
                    } else {
                        FilterGap::Unasked
                    });
                }
                (false, false) if !this.unfollowed.contains(&table.short_name) => {
                    this.unfollowed.push(table.short_name)
                }
                _ => {}
            }
        }
        Ok(kept)
    }

    async fn ignored_tables(&mut self, route: &RouteConfig) -> Result<Vec<u32>, Error> {
        match route.ignore_tables.as_slice() {
            [] => Ok(Vec::new()),
            tables => self.table_oids(tables).await,
        }
    }

    async fn add_lookups(
        &mut self,
        route: &RouteConfig,
        mut dependencies: Vec<Dependency>,
        this: &mut Derivation,
        names: &Names,
    ) -> Result<(), Error> {
        for (at, dependency) in dependencies.iter_mut().enumerate() {
            let Reach::Lookup { gives, .. } = &dependency.reach else { continue };
            match self.plan_lookup(route, dependency, names).await {
                Err(error) if error.is_permanent() && gives.is_some() => {
                    let gap = Gap::new(
                        format!("Postgres refuses its lookup: {error}"),
                        "give the joined columns one type and collation",
                    );
                    (dependency.reach, dependency.columns) = (Reach::EveryKey(gap), Vec::new());
                }
                lookup => _ = this.lookups.insert(at, lookup?),
            }
        }
        this.dependencies = dependencies;
        if !this.results.is_empty() && route.source.table().is_none() {
            return Ok(());
        }
        // With no SQL to go by, a row that leaves a lookup's join is found only if its table is declared.
        let written =
            this.lookups.iter().filter(|(at, _)| this.dependencies[**at].given().is_none());
        for sql in written.map(|(_, it)| it.sql.clone()).collect::<Vec<_>>() {
            let reads = self.reads(&sql).await?;
            for read in reads.tables.iter().chain(&reads.in_functions) {
                if !this.tables().contains(&*self.relation(&read.name, names).await?.name) {
                    this.unfollowed.push(read.name.clone());
                }
            }
            this.clock = this.clock.take().or(reads.clock);
        }
        Ok(())
    }

    async fn columns_read(
        &mut self,
        dependencies: &[Dependency],
        names: &Names,
    ) -> Result<ColumnsRead, Error> {
        let mut read = ColumnsRead::new();
        for table in dependencies.iter().map(|it| &it.table).collect::<BTreeSet<_>>() {
            let own = dependencies.iter().filter(|it| it.table == *table);
            let lists = own.map(|it| Some(it.read.as_ref()?.iter().chain(&it.columns).cloned()));
            if let Some(lists) = lists.collect::<Option<Vec<_>>>() {
                read.insert(
                    self.relation(table, names).await?.oid,
                    lists.into_iter().flatten().collect(),
                );
            }
        }
        Ok(read)
    }
}
