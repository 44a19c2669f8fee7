//! What Postgres says about itself and its tables. Invariant: nothing here changes anything, and
//! users' names reach the server only as parameters.

use serde::Deserialize;
use std::collections::HashMap;
use std::sync::Arc;

use super::column::{Column, LOOKS_SECRET};
use crate::config::RouteConfig;
use crate::postgres::connect::connection::{Connection, identifier};
use crate::postgres::connect::names::Names;
use crate::postgres::error::Error;

/// Marks a publication that the last sidecar removes as it stops. It is stored.
pub const TRIAL_COMMENT: &str = "snowshed trial, format 1";

/// From this version, a published table cannot be updated if its replica identity has a generated
/// column that the publication leaves out.
pub const GUARDS_GENERATED_IDENTITY: u32 = 180_000;

#[derive(Deserialize)]
pub struct ServerFacts {
    pub version: u32,
    /// The current role and database, quoted for SQL.
    pub role: String,
    pub database: String,
    pub wal_level: String,
    pub can_replicate: bool,
    /// Whether it is Amazon's, where a role stands in for the `REPLICATION` attribute.
    pub is_rds: bool,
    pub can_create: bool,
    pub free_slots: i64,
    pub max_wal_senders: u32,
    pub unlimited_retention: bool,
    pub synchronous_standby_names: String,
    pub publication: Option<Publication>,
    pub has_outbox: bool,
    pub can_use_outbox: bool,
}

impl ServerFacts {
    /// Whether the server offers this role logical replication at all.
    pub fn can_stream(&self) -> bool {
        self.wal_level == "logical" && self.can_replicate && self.max_wal_senders > 0
    }
}

#[derive(Deserialize)]
pub struct Publication {
    pub owned: bool,
    /// Whether it carries inserts, updates, deletes and truncations.
    pub complete: bool,
    /// Changes whenever its options do.
    pub revision: String,
    /// Whether a sidecar made it, and `setup` has not run since.
    pub is_for_trial: bool,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Relation {
    pub oid: u32,
    /// Schema-qualified and quoted.
    pub name: String,
    /// As the search path needs it, and no more.
    pub short_name: String,
    pub kind: char,
    pub partition: bool,
    pub logged: bool,
    pub file: u32,
    pub owned: bool,
    pub readable: bool,
    pub row_security: bool,
    pub full_identity: bool,
    pub identity: Vec<String>,
    pub primary_key: Vec<String>,
    /// The columns of each unique index.
    pub unique: Vec<Vec<String>>,
    /// Whether row-level security is on for anyone, and the columns that its policies read.
    pub has_policies: bool,
    pub policy_columns: Vec<String>,
    /// The first column of each index.
    pub indexed: Vec<String>,
    /// Each column whose `lower()` an index starts with.
    pub indexed_in_lower_case: Vec<String>,
    pub columns: Vec<Column>,
    pub ancestors: Vec<u32>,
    /// They change when it leaves its family and joins again.
    pub attachments: Vec<String>,
    /// Whether the publication names this very table. Only then can it not be made unlogged.
    pub is_listed: bool,
    pub published: Option<Published>,
    /// Changes when the table leaves the publication and joins again.
    pub memberships: Vec<u32>,
    /// The outbox trigger's revision, and its arguments in hex.
    pub trigger: Option<(String, String)>,
    /// Whether that trigger fires under `session_replication_role = replica` too.
    pub trigger_always_fires: bool,
}

#[derive(Deserialize)]
pub struct NamedTable {
    pub short_name: String,
    pub schema: String,
    pub is_on_path: bool,
}

/// Each table with those below it, by its name in a dependency.
pub type Families = HashMap<String, Result<Arc<Vec<Relation>>, Error>>;

#[derive(Clone, Debug, Deserialize)]
pub struct Published {
    pub columns: Vec<String>,
    pub has_row_filter: bool,
}

impl Relation {
    pub fn is_table(&self) -> bool {
        matches!(self.kind, 'r' | 'p')
    }

    /// Whether logical replication could tell of its changes.
    pub fn can_be_followed(&self) -> bool {
        self.logged
            && (self.full_identity || !self.identity.is_empty() || !self.primary_key.is_empty())
    }

    /// `compared` is as `Column::compared` gives it.
    pub fn has_index_on(&self, compared: &str) -> bool {
        let lowered =
            self.indexed_in_lower_case.iter().map(|it| format!("lower({})", identifier(it)));
        self.indexed.iter().map(|it| identifier(it)).chain(lowered).any(|it| it == compared)
    }

    /// Those that are named as the route's placeholders are.
    pub fn key_columns(&self, route: &RouteConfig) -> Result<Vec<&Column>, Error> {
        let placeholders = route.key.placeholders();
        if placeholders.is_empty() {
            let remedy = if route.client().is_some() { "`reads`" } else { "a query route" };
            return Err(Error::unfit(format!(
                "a table route's key needs a placeholder, such as {{id}}; or use {remedy}"
            )));
        }
        placeholders.iter().map(|it| self.column(&it.name)).collect()
    }

    /// A column by its exact name, or as SQL would fold that name.
    pub fn column(&self, name: &str) -> Result<&Column, Error> {
        let named = |name: &str| self.columns.iter().find(|column| column.name == name);
        named(name)
            .or_else(|| named(name.trim_matches('"')))
            .or_else(|| named(&name.to_lowercase()))
            .ok_or_else(|| {
                let names: Vec<_> =
                    self.columns.iter().map(|column| column.name.as_str()).collect();
                Error::unfit(format!(
                    "{} has no column {name:?}; it has {}",
                    self.name,
                    names.join(", ")
                ))
            })
    }
}

/// Whether the log has the column's old value, for a row anywhere in the family.
pub fn is_in_identity(family: &[Relation], column: &Column) -> bool {
    let mut stored = family.iter().filter(|it| it.kind != 'p');
    !column.generated && stored.all(|it| it.full_identity || it.identity.contains(&column.name))
}

impl Connection {
    pub async fn server(&mut self, names: &Names) -> Result<ServerFacts, Error> {
        self.row(
            include_str!("sql/server.sql"),
            &[&names.publication, &names.outbox, TRIAL_COMMENT],
        )
        .await
    }

    /// The table, then every partition and child below it.
    pub async fn family(
        &mut self,
        table: &str,
        names: &Names,
    ) -> Result<Arc<Vec<Relation>>, Error> {
        self.remembering("family", table, async |this| this.read_family(table, names).await).await
    }

    /// The table alone.
    pub async fn relation(&mut self, table: &str, names: &Names) -> Result<Relation, Error> {
        Ok(self.family(table, names).await?[0].clone())
    }

    /// Reads many families at once, so that `family` need not ask for each.
    pub async fn read_families(&mut self, tables: &[&str], names: &Names) -> Result<(), Error> {
        let unread: Vec<_> = tables
            .iter()
            .filter(|it| !self.remembered.contains_key(&("family", (**it).into())))
            .collect();
        let (sql, subjects) = (
            self.family_sql().replace("$1", "(subject #>> '{}')"),
            Vec::from_iter(unread.iter().map(|it| (**it).into())),
        );
        let found = self
            .rows_for_each::<Relation>(&sql, &subjects, &[&names.publication, &names.outbox])
            .await?;
        for (table, family) in unread.into_iter().zip(found) {
            if let Some(family) = family.ok().filter(|it| !it.is_empty()) {
                self.remembering("family", table, async |_| Ok(family)).await?;
            }
        }
        Ok(())
    }

    fn family_sql(&self) -> String {
        // Postgres 14 cannot publish a schema.
        let schemas = if self.version < 150_000 {
            "null::oid"
        } else {
            "pnnspid from pg_publication_namespace where pnpubid = p.oid"
        };
        include_str!("sql/family.sql")
            .replace("SCHEMAS", schemas)
            .replace("LOOKS_SECRET", LOOKS_SECRET)
    }

    async fn read_family(&mut self, table: &str, names: &Names) -> Result<Vec<Relation>, Error> {
        let found =
            self.rows(&self.family_sql(), &[table, &names.publication, &names.outbox]).await;
        match found {
            Ok(family) if !family.is_empty() => Ok(family),
            Err(error) if error.is_permission_denied() => {
                let (schema, role) = (
                    table.rsplit_once('.').map_or(table, |(schema, _)| schema),
                    self.server(names).await?.role,
                );
                Err(Error::unfit(format!("{error}; run GRANT USAGE ON SCHEMA {schema} TO {role}")))
            }
            Err(error) if !error.is(&["42602", "42601"]) => Err(error),
            _ => Err(Error::unfit(format!(
                "there is no table {table:?}; write it as in SQL, such as 'shop.\"Orders\"' for a schema or capitals"
            ))),
        }
    }

    /// Whether none of them has ever had a row, as far as their files show.
    pub async fn are_untouched(&mut self, tables: &[&str]) -> Result<bool, Error> {
        let untouched = "(select bool_and(coalesce(pg_relation_size(to_regclass(name)) = 0, false)) from json_array_elements_text($1::json) name)";
        self.value(untouched, &[&serde_json::json!(tables).to_string()]).await
    }

    /// In any schema. The one on the search path comes first.
    pub async fn tables_named(&mut self, name: &str) -> Result<Arc<Vec<NamedTable>>, Error> {
        let sql = "select c.oid::regclass::text as short_name, nspname as schema, pg_table_is_visible(c.oid) as is_on_path
                   from pg_class c join pg_namespace n on n.oid = relnamespace
                   where relname = $1 and relkind in ('r', 'p', 'v', 'm') and nspname !~ '^(pg_|information_schema$)'
                   order by 3 desc, 1 limit 1000";
        self.remembering("tables named", name, async |this| this.rows(sql, &[name]).await).await
    }

    /// The tables that someone might want cached.
    pub async fn table_names(&mut self, most: u32) -> Result<Vec<String>, Error> {
        let tables = "array(select c.oid::regclass::text from pg_class c join pg_namespace n on n.oid = relnamespace
                      where relkind in ('r', 'p') and not relispartition
                        and nspname !~ '^(pg_|information_schema$)' order by 1 limit $1::text::int)";
        self.value(tables, &[&most.to_string()]).await
    }
}
