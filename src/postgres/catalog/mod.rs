//! Reading the catalog, and keeping the publication.

pub mod column;
pub mod definitions;
pub mod foreign_keys;
pub mod key_types;
pub mod publication;
pub mod reads;
pub mod relations;
mod secret_columns;
pub mod slots;
mod spelling_conflict;
pub mod sql_text;
pub mod survey;
