//! The columns whose names suggest that they hold secrets.
//!
//! Invariant: a row that the user has not shaped leaves them out, even those that were added after
//! its query was planned.

use super::column::LOOKS_SECRET;
use super::relations::Relation;

impl Relation {
    /// Its primary key is never among them.
    pub fn secret_columns(&self) -> Vec<&str> {
        self.columns.iter().filter(|it| it.looks_secret).map(|it| &*it.name).collect()
    }

    /// Whether its name says that each row is a secret, so that even its primary key may be one.
    pub fn holds_credentials(&self) -> bool {
        let name = self.short_name.to_lowercase().replace(['_', '-', ' '], "");
        [
            "token",
            "apikey",
            "accesskey",
            "secret",
            "credential",
            "password",
            "session",
            "oauth",
            "recoverycode",
        ]
        .iter()
        .any(|it| name.contains(it))
    }

    /// SQL for a row as `to_json` prints it, less the secret columns that are not in `key`.
    pub fn row_without_secrets(&self, key: &[i16]) -> String {
        let Self { name, oid, .. } = self;
        // Columns that have been seen to be no secret need no second look.
        let known = self.columns.iter().take_while(|it| !it.looks_secret).last();
        let secrets = format!(
            "select attname from pg_attribute where attrelid = {oid} and attnum > {} and attnum <> all (array{key:?}) and {LOOKS_SECRET}",
            known.map_or(0, |it| it.number)
        );
        format!(
            "case when not exists ({secrets}) then to_json({name}.*) else (\
             select concat('{{', string_agg(to_json(snowshed_name)::text || ':' || snowshed_value, ','), '}}')::json \
             from json_each(to_json({name}.*)) as snowshed_field (snowshed_name, snowshed_value) \
             where snowshed_name not in ({secrets})) end"
        )
    }
}
