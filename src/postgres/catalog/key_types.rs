//! The column types that a key can be made of. Invariant: each has one spelling for each value.

use super::relations::Column;
use crate::key::Kind;
use crate::postgres::connect::connection::identifier;
use crate::postgres::error::Error;

/// The type of a placeholder, if it is one that has a single spelling for each value.
pub fn key_kind(type_name: &str) -> Option<Kind> {
    match type_name.to_lowercase().as_str() {
        "int2" => Some(Kind::Int2),
        "int4" => Some(Kind::Int4),
        "int8" => Some(Kind::Int8),
        "uuid" => Some(Kind::Uuid),
        "text" | "varchar" => Some(Kind::Text),
        _ => None,
    }
}

impl Column {
    pub fn quoted(&self) -> String {
        identifier(&self.name)
    }

    pub fn key_kind(&self) -> Result<Kind, Error> {
        let Self { name, declared, .. } = self;
        key_kind(&self.base).filter(|_| self.deterministic).ok_or_else(|| {
            let collation = if self.deterministic { "" } else { " with a nondeterministic collation" };
            Error::unfit(format!(
                "the column {name:?} is {declared}{collation}, but a placeholder must be an integer, a UUID or text; \
                 key on another column, or use a query route with a cast, and leave `columns` out of its `depends_on`"
            ))
        })
    }
}
