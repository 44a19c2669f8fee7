//! Judges a route whose SQL Postgres accepts, by what that SQL reads and gives.
//!
//! Invariant: the user's SQL is planned, and never run.

use std::collections::BTreeMap;

use super::findings::{Fault, FaultKind};
use crate::cache::Route;
use crate::config::Source;
use crate::key::Kind;
use crate::postgres::{
    Connection, Error, GenericPlan, Names, Plan, Reads, SqlText, Survey, TableRead,
};

pub struct RouteJudge<'a> {
    pub connection: &'a mut Connection,
    pub names: &'a Names,
    /// None with `changes = "off"`.
    pub survey: Option<&'a Survey>,
    pub route: &'a Route,
    pub plan: &'a Plan,
}

#[derive(Default)]
pub struct Judgement {
    pub faults: Vec<Fault>,
    pub warnings: Vec<String>,
    /// Whether a key can join those that the route lists with no word in the feed.
    pub has_unfollowed_keys: bool,
}

impl RouteJudge<'_> {
    /// Fails only for a reason that may pass, such as a lock.
    pub async fn judge(mut self) -> Result<Judgement, Error> {
        let mut found = Judgement::default();
        match self.try_to_judge(&mut found).await {
            Err(error) if error.is_permanent() => {
                let name = &self.route.name;
                found
                    .warnings
                    .push(format!("route {name:?}: what it depends on was not checked: {error}"));
            }
            outcome => outcome?,
        }
        Ok(found)
    }

    async fn try_to_judge(&mut self, found: &mut Judgement) -> Result<(), Error> {
        let (route, plan) = (self.route, self.plan);
        if let Source::Table { table, value: None, .. } = &route.config.source {
            found.faults.extend(self.secrets_in_row(table).await?);
        }
        let has_own_sql =
            !matches!(route.config.source, Source::Table { value: None, condition: None, .. });
        let mut reads = Reads::default();
        if let Some(sql) = self.sql_of_value() {
            match self.connection.generic_plan(&sql).await {
                Ok(explained) => {
                    if has_own_sql {
                        reads = self.connection.reads(&sql).await?;
                    }
                    found.faults.extend(
                        self.secrets_in_result(&SqlText::new(&sql), &explained, &reads).await?,
                    );
                    found.faults.extend(self.ignored_case(&explained));
                }
                Err(error) if error.is_permission_denied() => {
                    found.faults.push(self.fault(FaultKind::Broken, error.with_privilege_remedy()));
                }
                Err(error) => return Err(error),
            }
        }
        let Some(survey) = self.survey.filter(|_| !route.config.lives_on_ttl) else {
            return Ok(());
        };
        if route.expects_feed && !survey.can_follow(route.id) {
            return Ok(());
        }
        let ignored =
            self.connection.table_oids(&route.config.kind.loading().ignore_tables).await?;
        let is_unwatched = |table: &&TableRead| !survey.watches(route.id, table);
        for lookup in plan.lookups.values().filter(|_| !route.config.kind.is_observed()) {
            let Reads { tables, clock, .. } = self.connection.reads(&lookup.sql).await?;
            reads.tables.extend(tables);
            reads.clock = reads.clock.or(clock);
        }
        let tables =
            reads.tables.iter().filter(is_unwatched).filter(|it| !ignored.contains(&it.oid));
        let unfollowed: BTreeMap<_, _> = tables.map(|it| (it.oid, it)).collect();
        found.faults.extend(unfollowed.into_values().map(|it| self.unfollowed_table(it)));
        found.faults.extend(reads.clock.and_then(|name| self.clock(&name)));
        if let Some(keys) = route
            .config
            .source
            .keys()
            .filter(|_| route.expects_feed && route.config.filter != Some(false))
        {
            let Reads { tables, clock, .. } = self.connection.reads(keys).await?;
            if let Some(name) = clock.or(tables.iter().find(is_unwatched).map(|it| it.name.clone()))
            {
                found.has_unfollowed_keys = true;
                found.warnings.push(format!(
                    "route {:?}: it has no filter, because `keys` reads {name}, which is not followed; list every key that may come to exist, or set filter = false",
                    route.name
                ));
            }
        }
        Ok(())
    }

    /// The user's own part of a load, as a query.
    fn sql_of_value(&self) -> Option<String> {
        match &self.route.config.source {
            Source::Query { query, .. } => Some(query.clone()),
            Source::Table { table, value, condition } => {
                let [value, condition] =
                    [value, condition].map(|it| it.as_deref().unwrap_or("true"));
                Some(format!("select ({value}\n) from {table} where ({condition}\n)"))
            }
            Source::Client(_) => None,
        }
    }

    async fn secrets_in_row(&mut self, table: &str) -> Result<Option<Fault>, Error> {
        let table = self.connection.family(table, self.names).await?.swap_remove(0);
        let placeholders = self.route.config.key.placeholders();
        let is_in_key = |name: &str| {
            placeholders.iter().any(|it| table.column(&it.name).is_ok_and(|it| it.name == name))
        };
        let secrets: Vec<_> =
            table.secret_columns().into_iter().filter(|it| !is_in_key(it)).collect();
        Ok((!secrets.is_empty()).then(|| {
            let text = format!(
                "the whole row holds {}, which whoever can read Redis could read; choose its columns with `value`",
                secrets.join(", ")
            );
            Fault::new(self.route, "table", FaultKind::SecretLeftOut, text)
        }))
    }

    /// A column that the user has selected by name is one that they mean to give, or have taken out.
    async fn secrets_in_result(
        &mut self,
        sql: &SqlText,
        explained: &GenericPlan,
        reads: &Reads,
    ) -> Result<Option<Fault>, Error> {
        // The partitions of one table have the same columns.
        let nodes = explained.nodes.iter().filter_map(|it| Some((it.table.as_ref()?, it))).take(64);
        let planned = nodes.map(|(table, node)| (table, Some(node), sql));
        let in_functions = reads.whole_rows.iter().map(|(table, body)| (table, None, body));
        for (table, node, body) in planned.chain(in_functions) {
            let table = self.connection.family(table, self.names).await?.swap_remove(0);
            let mut secrets = table.secret_columns();
            secrets.retain(|it| {
                !sql.selects(it)
                    && !body.selects(it)
                    && node.is_none_or(|node| explained.may_give(node, it))
            });
            if !secrets.is_empty() {
                let text = format!(
                    "its value takes whole rows of {}, with {}, which whoever can read Redis could read; list the columns that it needs",
                    table.name,
                    secrets.join(", ")
                );
                return Ok(Some(self.fault(FaultKind::SecretExposed, text)));
            }
        }
        Ok(None)
    }

    /// Filters and changes know a key by its columns, as those are spelt.
    fn ignored_case(&self, explained: &GenericPlan) -> Option<Fault> {
        let config = &self.route.config;
        let is_at_fault = |(at, kind): &(usize, Kind)| {
            let rule = &config.rules[*at];
            let mut comparisons = explained.nodes.iter().flat_map(|it| it.comparisons(at + 1));
            matches!(kind, Kind::Text | Kind::Char)
                && !rule.ignores_case
                && rule.values.is_none()
                && config.is_known_by_columns(*at)
                && (self.route.expects_feed || config.filter == Some(true))
                && comparisons.any(|it| it.column.is_none() && it.ignores_case())
        };
        let (at, _) = self.plan.codec.kinds().enumerate().find(is_at_fault)?;
        let placeholder = &config.key.placeholders()[at].name;
        Some(self.fault(FaultKind::Unfollowed, format!(
            "its query ignores the case of {{{placeholder}}}, so the filter could deny a row, and other spellings would outlive a change; set params.{placeholder} = {{ case = \"insensitive\" }}"
        )))
    }

    fn unfollowed_table(&self, table: &TableRead) -> Fault {
        let (name, entry) = (&table.name, toml::Value::from(&*table.name));
        let remedy = match self.route.config.source {
            _ if !table.can_be_followed() => "no feed can see them".into(),
            Source::Table { .. } => {
                "make it a query route, with both tables in `depends_on`".into()
            }
            _ => format!(
                "add {{ table = {entry} }} to `depends_on`, with `columns` if a change should not purge the route"
            ),
        };
        self.fault(FaultKind::Unfollowed, format!(
            "it reads {name}, whose changes are not followed; {remedy}. If a value may be as old as its `ttl`, set ignore_tables = [{entry}], or consistency = \"ttl\""
        ))
    }

    fn clock(&self, name: &str) -> Option<Fault> {
        let config = &self.route.config;
        let remedy = match (config.kind.serving().strict, config.kind.loading().has_own_ttl) {
            (true, _) => "a strict route cannot, so leave that comparison to the application",
            (false, false) => "give the route a `ttl` that it can be wrong for",
            (false, true) => return None,
        };
        let text =
            format!("it uses {name}, whose result changes with no change to a row; {remedy}");
        Some(self.fault(FaultKind::Unfollowed, text))
    }

    /// At the line that has the route's SQL.
    fn fault(&self, kind: FaultKind, text: String) -> Fault {
        Fault::new(self.route, self.route.config.source.setting(), kind, text)
    }
}
