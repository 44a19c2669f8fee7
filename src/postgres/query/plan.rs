//! Turns a route into SQL, with the catalog's help.
//!
//! Invariant: nothing from a key is ever part of the SQL's text, and each query gives up to two
//! rows for a key, so that an ambiguous key is an error and not a coin toss.

use std::sync::Arc;

use sqlx::{AssertSqlSafe, SqlSafeStr, SqlStr};

use super::key_rows::KeyColumns;

use super::parameters::replace_parameters;

use super::separated_values::TextColumn;
use super::value::select_value;
use crate::config::{RouteConfig, Source, ValueType};
use crate::key::{KeyCodec, Kind};
use crate::postgres::catalog::key_types::BaseType;
use crate::postgres::connect::connection::Connection;
use crate::postgres::connect::names::Names;
use crate::postgres::derivation::derivation::Derivation;
use crate::postgres::error::{Error, OWN_ROLE};

pub struct Plan {
    pub codec: KeyCodec,
    /// A client-loaded route has none.
    pub load: Option<Arc<LoadQuery>>,
    /// It may have this instead, which finds a key's row and gives nothing of it.
    pub row_check: Option<Arc<LoadQuery>>,
    pub keys: Option<KeysQuery>,
    pub derivation: Arc<Derivation>,
    pub text_columns: Vec<TextColumn>,
}

/// Lists every key.
pub struct KeysQuery {
    pub sql: String,
    pub(super) columns: KeyColumns,
}

pub struct LoadQuery {
    /// Gives rows of a key's position, from 1, and its value.
    pub sql: SqlStr,
    pub kinds: Vec<Kind>,
    /// Whether it takes arrays, and so many keys at once.
    pub batches: bool,
    pub value_type: ValueType,
}

impl Plan {
    pub fn sql(&self) -> Option<&str> {
        self.load.as_ref().map(|load| load.sql.as_str())
    }

    pub fn batches(&self) -> bool {
        self.load.as_ref().is_some_and(|load| load.batches)
    }
}

impl LoadQuery {
    fn new(route: &RouteConfig, sql: String, kinds: &[Kind], batches: bool) -> Arc<Self> {
        // Statements are kept by their text, which must therefore change with their parameters'
        // types.
        let sql = if batches || kinds.is_empty() { sql } else { format!("{sql} -- {kinds:?}") };
        let sql = AssertSqlSafe(Arc::<str>::from(sql)).into_sql_str();
        Arc::new(Self {
            sql,
            kinds: kinds.to_vec(),
            batches,
            value_type: route.kind.loading().value_type,
        })
    }
}

impl Connection {
    /// Needs a new connection, since an old one remembers statements from before a schema change.
    pub async fn plan(
        &mut self,
        route: &RouteConfig,
        derivation: Arc<Derivation>,
        names: &Names,
    ) -> Result<Plan, Error> {
        let (kinds, mut row_check) = (&derivation.kinds, None);
        let (load, keys) = match &route.source {
            Source::Table { table, value, condition } => {
                let (load, keys) = self
                    .plan_table(route, table, value.as_deref(), condition.as_deref(), names)
                    .await?;
                (Some(load), Some(keys))
            }
            Source::Query { query, keys, .. } => {
                (Some(self.plan_query(route, query, kinds).await?), keys.clone())
            }
            Source::Client(client) => match (&client.keys, &client.table) {
                (None, Some(table)) if route.filter != Some(false) => {
                    let (check, keys) =
                        self.plan_table(route, table, Some("1"), None, names).await?;
                    row_check = Some(check);
                    (None, Some(keys))
                }
                (keys, _) => (None, keys.clone()),
            },
        };
        let keys = match derivation.derived_keys.as_ref().or(keys.as_ref()) {
            Some(keys) => Some(self.plan_keys(route, keys).await?),
            None => None,
        };
        let fold = match KeyCodec::needs_fold(kinds, &route.rules) {
            true => Some(self.case_fold().await?),
            false => None,
        };
        let codec =
            KeyCodec::folding(&route.key, kinds, &route.rules, fold).map_err(Error::unfit)?;
        let dependencies = [&route.declared(), &derivation.dependencies[..]].concat();
        let text_columns = match self.text_columns(&dependencies, &codec, names).await {
            // The survey says what is wrong with a dependency.
            Err(error) if error.is_permanent() => Vec::new(),
            columns => columns?,
        };
        Ok(Plan {
            row_check: row_check.filter(|it| it.kinds == *kinds),
            codec,
            load,
            keys,
            derivation,
            text_columns,
        })
    }

    /// The load, and a query that lists the keys.
    async fn plan_table(
        &mut self,
        route: &RouteConfig,
        table: &str,
        value: Option<&str>,
        condition: Option<&str>,
        names: &Names,
    ) -> Result<(Arc<LoadQuery>, String), Error> {
        let relation = self.relation(table, names).await?;
        if !relation.readable || relation.row_security {
            let (table, role) = (&relation.name, self.server(names).await?.role);
            let faults = [
                (
                    !relation.readable,
                    format!("the role cannot read {table}; run GRANT SELECT ON {table} TO {role}"),
                ),
                (
                    relation.row_security,
                    format!(
                        "row-level security could hide rows of {table}, which would pass for absent; {OWN_ROLE}"
                    ),
                ),
            ];
            let faults: Vec<_> =
                faults.into_iter().filter_map(|(stands, text)| stands.then_some(text)).collect();
            return Err(Error::unfit(faults.join("; also, ")));
        }
        let columns = relation.key_columns(route)?;
        let kinds =
            columns.iter().zip(&route.rules).map(|(it, rule)| it.key_kind(rule.ignores_case));
        let kinds = kinds.collect::<Result<Vec<_>, _>>()?;
        let table = &relation.name;
        let key: Vec<_> = columns.iter().map(|it| it.number).collect();
        // Users' SQL ends with a line end, in case it ends with a comment.
        let value = value
            .map_or_else(|| relation.row_without_secrets(&key), |value| format!("({value}\n)"));
        let condition =
            condition.map_or_else(|| "true".into(), |condition| format!("({condition}\n)"));
        let trial =
            self.describe(&format!("select {value} from {table} where {condition}")).await?;

        let list = |item: &dyn Fn(usize) -> String, between: &str| {
            (1..=columns.len()).map(item).collect::<Vec<_>>().join(between)
        };
        let arrays = list(&|n| format!("${n}::text[]"), ", ");
        let aliases = list(&|n| format!("key_{n}"), ", ");
        let equals = |n: usize| {
            columns[n - 1].equals(&format!("snowshed.key_{n}"), route.rules[n - 1].ignores_case)
        };
        let matches = list(&equals, " and ");
        let row = format!("select {value} from {table} where {matches} and {condition} limit 2");
        let value = select_value(route.kind.loading().value_type, &row, &trial)?;
        let load = format!(
            "select snowshed.key_number, found.value\n\
             from unnest({arrays}) with ordinality as snowshed ({aliases}, key_number)\n\
             cross join lateral ({value}) found"
        );
        let listed = list(&|n| columns[n - 1].quoted(), ", ");
        // A row that comes to pass the condition with no change of its own must be among the keys.
        let condition =
            if self.depends_on_row_alone(&condition).await? { &condition } else { "true" };
        Ok((
            LoadQuery::new(route, load, &kinds, true),
            format!("select {listed} from {table} where {condition}"),
        ))
    }

    async fn plan_query(
        &mut self,
        route: &RouteConfig,
        query: &str,
        kinds: &[Kind],
    ) -> Result<Arc<LoadQuery>, Error> {
        let found = self.describe(query).await?;
        let query = replace_parameters(query, |at| {
            let is_as_sent =
                |it: &BaseType| it.is_sent_as_itself() && it.kind() == kinds.get(at).copied();
            let parameter = found.parameters.get(at).filter(|it| !is_as_sent(it))?;
            Some(parameter.cast(&format!("${}::text", at + 1)))
        });
        let value = select_value(route.kind.loading().value_type, &query, &found)?;
        let load = format!("select 1::int8, value from ({value}) as loaded limit 2");
        self.describe(&load).await?;
        Ok(LoadQuery::new(route, load, kinds, false))
    }

    async fn plan_keys(&mut self, route: &RouteConfig, keys: &str) -> Result<KeysQuery, Error> {
        let found = self.describe(keys).await?;
        if !found.parameters.is_empty() {
            return Err(Error::unfit("`keys` must take no parameters; have it list every key"));
        }
        let columns = KeyColumns::new(route, "keys", &found.columns)?;
        let sql = format!("select {}", columns.selection("", keys));
        Ok(KeysQuery { sql, columns })
    }
}
