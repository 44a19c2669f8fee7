//! The foreign keys between tables. Invariant: a partition's copies of its parent's are left out.

use serde::Deserialize;

use crate::postgres::connect::connection::Connection;
use crate::postgres::error::Error;

#[derive(Clone, Deserialize, PartialEq)]
pub struct ForeignKey {
    pub table: String,
    pub columns: Vec<String>,
    pub referenced_table: String,
    pub referenced_columns: Vec<String>,
}

impl Connection {
    /// Those from or to a table. Tables have their short names.
    pub async fn foreign_keys(&mut self, table: &str) -> Result<Vec<ForeignKey>, Error> {
        let names = |relation: &str, numbers: &str| {
            format!(
                "array(select attname from unnest({numbers}) with ordinality as k (number, position)
                       join pg_attribute on attrelid = {relation} and attnum = number order by position)"
            )
        };
        let sql = format!(
            "select conrelid::regclass::text as table, {} as columns,
                    confrelid::regclass::text as referenced_table, {} as referenced_columns
             from pg_constraint
             where contype = 'f' and conparentid = 0 and to_regclass($1) in (conrelid, confrelid)
             order by 1, conname",
            names("conrelid", "conkey"),
            names("confrelid", "confkey")
        );
        self.rows(&sql, &[table]).await
    }
}
