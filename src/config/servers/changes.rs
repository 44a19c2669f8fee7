//! The setting `changes`, which both `[postgres]` and the routes are read against.

use crate::config::section::Section;
use crate::config::value::one_of;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Changes {
    Auto,
    Logical,
    Outbox,
    Off,
}

impl Changes {
    pub(in crate::config) fn read(section: &mut Section<'_>) -> Self {
        let choices = [
            ("auto", Self::Auto),
            ("logical", Self::Logical),
            ("outbox", Self::Outbox),
            ("off", Self::Off),
        ];
        section.get("changes", one_of(&choices)).unwrap_or(Self::Auto)
    }
}
