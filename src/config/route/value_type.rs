//! What a route with SQL stores, and which commands load it.
//!
//! Invariant: a command loads only a type that Redis lets it read.

use crate::config::section::Section;
use crate::config::value::{names, one_of};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ValueType {
    String,
    /// With a field for each column that is not NULL.
    Hash,
}

/// The commands that load a missing key unless the route leaves them out.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct AlsoLoad {
    pub exists: bool,
    pub getex: bool,
}

impl ValueType {
    pub(in crate::config) fn read(section: &mut Section<'_>) -> Self {
        let choices = [("string", Self::String), ("hash", Self::Hash)];
        section.get("type", one_of(&choices)).unwrap_or(Self::String)
    }

    /// The command that reads a whole value.
    pub fn read_command(self) -> &'static str {
        match self {
            Self::String => "GET",
            Self::Hash => "HGETALL",
        }
    }
}

impl AlsoLoad {
    pub(in crate::config) fn read(section: &mut Section<'_>, value_type: ValueType) -> Self {
        let add = |all: Self, name: &String| match (name.to_uppercase().as_str(), value_type) {
            ("EXISTS", _) => Ok(Self { exists: true, ..all }),
            ("GETEX", ValueType::String) => Ok(Self { getex: true, ..all }),
            ("GETEX", ValueType::Hash) => Err("GETEX cannot read a hash; remove it".to_owned()),
            _ => Err(format!("it takes \"EXISTS\" and \"GETEX\", and not {name:?}")),
        };
        let listed = section.get("also_load", |value| {
            let names =
                names(value).map_err(|_| "expected a list such as [\"EXISTS\"]".to_owned())?;
            names.iter().try_fold(Self::default(), add)
        });
        listed.unwrap_or(Self { exists: true, getex: value_type == ValueType::String })
    }
}
