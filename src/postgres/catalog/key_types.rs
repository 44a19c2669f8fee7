//! The types that a key can be made of, and how SQL gets from text to each and back.
//!
//! Invariant: no valid key makes Postgres raise an error by its spelling.

use serde::Deserialize;

use crate::key::{CaseFold, Kind};
use crate::postgres::connect::connection::{Connection, identifier};
use crate::postgres::error::Error;

pub const KEY_TYPES: &str = "a number, a UUID, a date, an enum or text";

/// A type that is no domain.
#[derive(Clone, Debug, Deserialize)]
pub struct BaseType {
    pub name: String,
    pub schema: String,
    pub is_enum: bool,
}

impl BaseType {
    /// Nothing if its values have spellings that snowshed cannot tell apart.
    pub fn kind(&self) -> Option<Kind> {
        Some(match self.name.as_str() {
            _ if self.is_enum => Kind::Text,
            "int2" => Kind::Int2,
            "int4" => Kind::Int4,
            "int8" => Kind::Int8,
            "numeric" => Kind::Numeric,
            "uuid" => Kind::Uuid,
            "date" => Kind::Date,
            "text" | "varchar" => Kind::Text,
            "bpchar" => Kind::Char,
            "citext" => Kind::Citext,
            _ => return None,
        })
    }

    /// Whether the driver can send a value of it. Any other is sent as text.
    pub fn is_sent_as_itself(&self) -> bool {
        !self.is_enum && self.kind().is_some_and(Kind::is_printed_as_stored)
    }

    /// An expression of this type, from one of text.
    pub fn cast(&self, text: &str) -> String {
        let name = match self.schema.as_str() {
            "pg_catalog" => self.name.clone(),
            schema => format!("{}.{}", identifier(schema), identifier(&self.name)),
        };
        match self.is_enum {
            // A cast would fail for a label that does not exist.
            true => format!(
                "(select snowshed_label from unnest(enum_range(null::{name})) snowshed_label where snowshed_label::text = {text})"
            ),
            false => format!("{text}::{name}"),
        }
    }

    /// An expression of text, from one of this type, that no `DateStyle` changes.
    pub fn print(&self, value: &str) -> String {
        match self.kind() {
            Some(Kind::Date) => format!("to_json({value}) #>> '{{}}'"),
            _ => format!("{value}::text"),
        }
    }
}

impl Connection {
    /// The type under each of these, and under any domains between.
    pub async fn base_types(&mut self, oids: &[u32]) -> Result<Vec<BaseType>, Error> {
        let bases = "with recursive under (position, oid) as (
                         select position, oid::oid from json_array_elements_text($1::json) with ordinality as given (oid, position)
                         union all
                         select position, typbasetype from under join pg_type using (oid) where typtype = 'd')
                     select typname as name, nspname as schema, typtype = 'e' as is_enum
                     from under join pg_type using (oid) join pg_namespace n on n.oid = typnamespace
                     where typtype <> 'd' order by position";
        self.rows(bases, &[&serde_json::json!(oids).to_string()]).await
    }

    /// Asks the database how it lowers each letter.
    pub async fn case_fold(&mut self) -> Result<CaseFold, Error> {
        let remedy = "so keys cannot ignore case; key on a column of text in lower case instead";
        let encoding: String = self.value("getdatabaseencoding()", &[]).await?;
        if encoding != "UTF8" {
            return Err(Error::unfit(format!("the database's encoding is {encoding}, {remedy}")));
        }
        let probes = CaseFold::probes();
        let lowered = "array(select lower(probe) from json_array_elements_text($1::json) with ordinality as probes (probe, position) order by position)";
        let answers: Vec<_> =
            self.value(lowered, &[&serde_json::json!(probes).to_string()]).await?;
        CaseFold::learn(&probes, &answers).ok_or_else(|| {
            Error::unfit(format!(
                "the database's locale lowers a letter by its neighbours, as Turkish and Lithuanian do, {remedy}"
            ))
        })
    }
}
