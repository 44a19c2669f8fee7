//! What the role may do with the tables and views that a route names.
//!
//! Invariant: it needs no right on them, or on their schemas.

use serde::Deserialize;

use super::sql_text::SqlText;
use crate::config::RouteConfig;
use crate::postgres::connect::connection::Connection;
use crate::postgres::error::Error;

/// Its names are quoted.
#[derive(Deserialize)]
pub struct Rights {
    pub schema: String,
    pub name: String,
    pub may_use_schema: bool,
    pub may_select: bool,
    pub has_primary_key: bool,
}

impl Connection {
    pub async fn rights(&mut self, route: &RouteConfig) -> Result<Vec<Rights>, Error> {
        let declared = route.declared().into_iter().map(|it| format!("table {}; ", it.table));
        let sql = String::from_iter(declared) + &route.source.own_sql();
        let [_, named] = SqlText::new(&sql).names();
        let query = "select quote_ident(nspname) as schema, format('%I.%I', nspname, relname) as name,
                            has_schema_privilege(n.oid, 'usage') as may_use_schema, has_any_column_privilege(c.oid, 'select') as may_select,
                            exists (select from pg_index where indrelid = c.oid and indisprimary) as has_primary_key
                     from pg_class c join pg_namespace n on n.oid = relnamespace
                     where relname in (select json_array_elements_text($1::json)) and relkind in ('r', 'p', 'v', 'm', 'f')
                       and (pg_table_is_visible(c.oid) or strpos(lower(replace($2, '\"', '')), lower(nspname || '.' || relname)) > 0)
                     order by 2";
        self.rows(query, &[&serde_json::json!(named).to_string(), &sql]).await
    }
}
