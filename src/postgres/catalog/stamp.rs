//! One cheap query that tells whether the catalog is worth reading again.
//!
//! Invariant: it takes no lock on a table, and its cost does not grow with the tables that no route uses.

use std::collections::BTreeSet;

use serde::Deserialize;

use crate::postgres::connect::connection::Connection;
use crate::postgres::connect::names::Names;
use crate::postgres::error::Error;

#[derive(Deserialize, PartialEq)]
pub struct CatalogStamp {
    catalog: String,
    /// The versions of `ALTER ROLE ... SET` and `ALTER DATABASE ... SET`, which reach only new sessions.
    pub session_defaults: Vec<u32>,
}

impl Connection {
    pub async fn catalog_stamp(
        &mut self,
        relations: &BTreeSet<u32>,
        names: &Names,
    ) -> Result<CatalogStamp, Error> {
        // Postgres 14 cannot publish a schema.
        let schemas = if self.version < 150_000 {
            "select null where false"
        } else {
            "select xmin from pg_publication_namespace where oid > 0"
        };
        let (sql, relations) = (
            include_str!("sql/stamp.sql").replace("SCHEMAS", schemas),
            serde_json::json!(relations).to_string(),
        );
        self.row(
            &sql,
            &[&relations, &names.publication, &names.outbox, &names.slot, &names.trial_slot],
        )
        .await
    }
}
