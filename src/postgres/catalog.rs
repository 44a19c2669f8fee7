//! What Postgres says about itself and its tables. Invariant: nothing here changes anything, and
//! users' names reach the server only as parameters.

use serde::Deserialize;

use super::{Connection, Error, Names};

#[derive(Deserialize)]
pub struct Server {
    pub version: u32,
    /// The current role and database, quoted for SQL.
    pub role: String,
    pub database: String,
    pub wal_level: String,
    pub standby: bool,
    pub can_replicate: bool,
    pub can_create: bool,
    pub free_slots: i64,
    pub unlimited_retention: bool,
    pub synchronous_standby_names: String,
    pub publication: Option<Publication>,
    pub has_outbox: bool,
    pub can_use_outbox: bool,
}

#[derive(Deserialize)]
pub struct Publication {
    pub owned: bool,
    /// Whether it carries inserts, updates, deletes and truncations.
    pub complete: bool,
    /// Changes whenever its options do.
    pub revision: String,
}

#[derive(Deserialize)]
pub struct Slot {
    pub name: String,
    pub active: bool,
    pub temporary: bool,
    /// Whether it decodes this database with `pgoutput`.
    pub ours: bool,
    pub lost: bool,
    pub confirmed: Option<u64>,
    pub retained_wal: u64,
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
    /// The first column of each index.
    pub indexed: Vec<String>,
    pub columns: Vec<Column>,
    pub ancestors: Vec<u32>,
    pub published: Option<Published>,
    /// Changes when the table leaves the publication and joins again.
    pub memberships: Vec<u32>,
    /// The outbox trigger's revision, and its arguments in hex.
    pub trigger: Option<(String, String)>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Column {
    pub name: String,
    pub number: i16,
    pub declared: String,
    /// The type under any domains.
    pub base: String,
    pub generated: bool,
    /// Generated as it is read, so neither the log nor a trigger sees it.
    pub is_virtual: bool,
    /// False under a collation by which different texts can be equal.
    pub deterministic: bool,
}

/// Postgres 14 has neither field.
#[derive(Clone, Debug, Deserialize)]
pub struct Published {
    pub attnames: Option<Vec<String>>,
    pub rowfilter: Option<String>,
}

impl Relation {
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

impl Connection {
    pub async fn server(&mut self, names: &Names) -> Result<Server, Error> {
        self.row(include_str!("sql/server.sql"), &[&names.publication, &names.outbox]).await
    }

    pub async fn slots(&mut self, names: &Names) -> Result<Vec<Slot>, Error> {
        let sql = "select slot_name as name, active, temporary, confirmed_flush_lsn - '0/0' as confirmed,
                          coalesce(database = current_database() and plugin = 'pgoutput', false) as ours,
                          coalesce(wal_status = 'lost', false) as lost,
                          case when not pg_is_in_recovery() and restart_lsn is not null
                               then pg_current_wal_lsn() - restart_lsn else 0 end as retained_wal
                   from pg_replication_slots where slot_name in ($1, $2)";
        self.rows(sql, &[&names.slot, &names.trial_slot]).await
    }

    /// The table, then every partition and child below it.
    pub async fn family(&mut self, table: &str, names: &Names) -> Result<Vec<Relation>, Error> {
        let found = self
            .rows(include_str!("sql/family.sql"), &[table, &names.publication, &names.outbox])
            .await;
        match found {
            Ok(family) if !family.is_empty() => Ok(family),
            Err(error) if error.is(&["42501"]) => {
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

    /// The tables that someone might want cached.
    pub async fn table_names(&mut self) -> Result<Vec<String>, Error> {
        let tables = "array(select c.oid::regclass::text from pg_class c join pg_namespace n on n.oid = relnamespace
                      where relkind in ('r', 'p') and not relispartition
                        and nspname !~ '^(pg_|information_schema$)' order by 1 limit 200)";
        self.value(tables, &[]).await
    }
}
