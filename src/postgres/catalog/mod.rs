//! Reading the catalog, and keeping the publication.

pub mod column;
pub mod definitions;
mod description;
pub mod foreign_keys;
pub mod key_types;
pub mod publication;
pub mod reads;
pub mod relations;
pub mod rights;
mod secret_columns;
pub mod slots;

pub mod sql_text;
mod stamp;
