//! Turns a route into SQL, with the catalog's help.
//!
//! Invariant: nothing from a key is ever part of the SQL's text, and each query gives up to two
//! rows for a key, so that an ambiguous key is an error and not a coin toss.

use std::sync::Arc;

use sqlx::postgres::{PgStatement, PgTypeInfo, PgTypeKind};
use sqlx::{AssertSqlSafe, Column as _, Executor, SqlSafeStr, SqlStr, Statement, TypeInfo};

use crate::config::{RouteConfig, Source};
use crate::key::{KeyCodec, Kind};
use crate::postgres::catalog::key_types::key_kind;
use crate::postgres::connect::connection::{Connection, identifier};
use crate::postgres::connect::names::Names;
use crate::postgres::error::{Error, OWN_ROLE};

pub struct Plan {
    pub codec: KeyCodec,
    /// A client-loaded route has none.
    pub load: Option<Arc<LoadQuery>>,
    /// Gives every key's columns as text.
    pub keys: Option<String>,
}

pub struct LoadQuery {
    /// Gives rows of a key's position, from 1, and its value.
    pub sql: SqlStr,
    pub kinds: Vec<Kind>,
    /// Whether it takes arrays, and so many keys at once.
    pub batches: bool,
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
    fn new(sql: String, kinds: &[Kind], batches: bool) -> Arc<Self> {
        // Statements are kept by their text, which must therefore change with their parameters'
        // types.
        let sql = if batches || kinds.is_empty() { sql } else { format!("{sql} -- {kinds:?}") };
        let sql = AssertSqlSafe(Arc::<str>::from(sql)).into_sql_str();
        Arc::new(Self { sql, kinds: kinds.to_vec(), batches })
    }
}

fn base_name(type_info: &PgTypeInfo) -> &str {
    if let PgTypeKind::Domain(base) = type_info.kind() { base_name(base) } else { type_info.name() }
}

impl Connection {
    /// Needs a new connection, since an old one remembers statements from before a schema change.
    pub async fn plan(&mut self, route: &RouteConfig, names: &Names) -> Result<Plan, Error> {
        let (kinds, load, keys) = match &route.source {
            Source::Table { table, value, condition } => {
                let (kinds, load, keys) = self
                    .plan_table(route, table, value.as_deref(), condition.as_deref(), names)
                    .await?;
                let load = LoadQuery::new(load, &kinds, true);
                (kinds, Some(load), Some(keys))
            }
            Source::Query { query, keys, .. } => {
                let (kinds, load) = self.plan_query(route, query).await?;
                let load = LoadQuery::new(load, &kinds, false);
                (kinds, Some(load), keys.clone())
            }
            Source::Client(client) => {
                let keys = match (&client.keys, &client.table) {
                    (None, Some(table)) if route.filter != Some(false) => {
                        Some(self.plan_table(route, table, Some("1"), None, names).await?.2)
                    }
                    (keys, _) => keys.clone(),
                };
                (self.kinds_without_query(route, names).await?, None, keys)
            }
        };
        let codec = KeyCodec::new(&route.key, &kinds, &route.rules).map_err(Error::unfit)?;
        let keys = match keys {
            Some(keys) => Some(self.plan_keys(&keys, kinds.len()).await?),
            None => None,
        };
        Ok(Plan { codec, load, keys })
    }

    /// The placeholders' types: those of the first columns that are named for them, or else text.
    async fn kinds_without_query(
        &mut self,
        route: &RouteConfig,
        names: &Names,
    ) -> Result<Vec<Kind>, Error> {
        if let Some(first) = route.dependencies().iter().find(|it| !it.columns.is_empty()) {
            let relation = self.family(&first.table, names).await?.swap_remove(0);
            return first.columns.iter().map(|name| relation.column(name)?.key_kind()).collect();
        }
        let mut kinds = vec![Kind::Text; route.key.placeholders().len()];
        if let Some(keys) = route.source.keys() {
            for (kind, column) in kinds.iter_mut().zip(self.describe(keys).await?.columns()) {
                *kind = key_kind(base_name(column.type_info())).unwrap_or(Kind::Text);
            }
        }
        Ok(kinds)
    }

    async fn plan_table(
        &mut self,
        route: &RouteConfig,
        table: &str,
        value: Option<&str>,
        condition: Option<&str>,
        names: &Names,
    ) -> Result<(Vec<Kind>, String, String), Error> {
        let relation = self.family(table, names).await?.swap_remove(0);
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
        let columns =
            route.key.placeholders().iter().map(|placeholder| relation.column(&placeholder.name));
        let columns = columns.collect::<Result<Vec<_>, _>>()?;
        if columns.is_empty() {
            return Err(Error::unfit(
                "a table route's key needs a placeholder, such as {id}; or use a query route",
            ));
        }
        let kinds =
            columns.iter().map(|column| column.key_kind()).collect::<Result<Vec<_>, _>>()?;
        let table = &relation.name;
        // Users' SQL ends with a line end, in case it ends with a comment.
        let value =
            value.map_or_else(|| format!("to_json({table}.*)"), |value| format!("({value}\n)"));
        let condition =
            condition.map_or_else(|| "true".into(), |condition| format!("({condition}\n)"));
        let trial =
            self.describe(&format!("select {value} from {table} where {condition}")).await?;
        let cast = value_cast(&trial)?;

        let list = |item: &dyn Fn(usize, String) -> String, between: &str| {
            let items = columns
                .iter()
                .enumerate()
                .map(|(at, column)| item(at + 1, identifier(&column.name)));
            items.collect::<Vec<_>>().join(between)
        };
        let arrays = list(&|n, _| format!("${n}::text[]"), ", ");
        let aliases = list(&|n, _| format!("key_{n}"), ", ");
        let matches =
            list(&|n, name| format!("{name} = snowshed.key_{n}::{}", columns[n - 1].base), " and ");
        let load = format!(
            "select snowshed.key_number, found.value\n\
             from unnest({arrays}) with ordinality as snowshed ({aliases}, key_number)\n\
             cross join lateral (select {value}{cast} as value from {table} where {matches} and {condition} limit 2) found"
        );
        Ok((
            kinds,
            load,
            format!("select {} from {table} where {condition}", list(&|_, name| name, ", ")),
        ))
    }

    async fn plan_query(
        &mut self,
        route: &RouteConfig,
        query: &str,
    ) -> Result<(Vec<Kind>, String), Error> {
        let statement = self.describe(query).await?;
        let types = statement.parameters().and_then(|either| either.left()).unwrap_or_default();
        let placeholders = route.key.placeholders();
        if types.len() != placeholders.len() {
            let (used, wanted) = (types.len(), placeholders.len());
            return Err(Error::unfit(format!(
                "the key has {wanted} placeholders but the query has {used} parameters; use $1, $2 for them, in order"
            )));
        }
        let kinds = types.iter().zip(1..).map(|(type_info, n)| {
            let name = base_name(type_info).to_lowercase();
            key_kind(&name).ok_or_else(|| {
                Error::unfit(format!("${n} is {name}, but a placeholder must be an integer, a UUID or text; write ${n}::text::{name}"))
            })
        });
        let kinds = kinds.collect::<Result<_, _>>()?;
        let load = format!(
            "select 1::int8, value{} from (\n{query}\n) as found (value) limit 2",
            value_cast(&statement)?
        );
        self.describe(&load).await?;
        Ok((kinds, load))
    }

    async fn plan_keys(&mut self, keys: &str, wanted: usize) -> Result<String, Error> {
        let statement = self.describe(keys).await?;
        let has_parameters = statement
            .parameters()
            .and_then(|either| either.left())
            .is_some_and(|all| !all.is_empty());
        if statement.columns().len() != wanted || has_parameters {
            return Err(Error::unfit(format!(
                "`keys` must take no parameters and give {wanted} columns, one for each placeholder"
            )));
        }
        let list = |suffix: &str| {
            (1..=wanted).map(|n| format!("key_{n}{suffix}")).collect::<Vec<_>>().join(", ")
        };
        Ok(format!("select {} from (\n{keys}\n) as listed ({})", list("::text"), list("")))
    }

    async fn describe(&mut self, sql: &str) -> Result<PgStatement, Error> {
        let sql = AssertSqlSafe(sql).into_sql_str();
        match self.in_session(async |inner| Ok(inner.prepare(sql).await?)).await {
            Err(error) if error.is_permission_denied() => {
                Err(Error::unfit(error.with_privilege_remedy()))
            }
            Err(error) if error.is_permanent() => {
                Err(Error::unfit(format!("{error}; correct the route's SQL, and try it in psql")))
            }
            outcome => outcome,
        }
    }
}

/// Everything but `bytea` is served as its text.
fn value_cast(statement: &PgStatement) -> Result<&'static str, Error> {
    match statement.columns() {
        [column] if base_name(column.type_info()) == "BYTEA" => Ok(""),
        [_] => Ok("::text"),
        columns => Err(Error::unfit(format!(
            "the value must be one column, not {}; wrap them, as in json_build_object('name', name)",
            columns.len()
        ))),
    }
}
