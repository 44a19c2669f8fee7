//! One column of a table, and how a key compares with it.

use super::key_types::{BaseType, KEY_TYPES};
use crate::key::Kind;
use crate::postgres::connect::connection::identifier;
use crate::postgres::error::Error;
use serde::Deserialize;

/// SQL that judges a row of `pg_attribute`. A flag or a time is no secret, whatever it is about,
/// and nor is a count of tokens.
pub const LOOKS_SECRET: &str = "(translate(attname, '_- ', '') ~* \
    'passw(or)?d|pwd|passphrase|passcode|secret(?!ar)|credential|cardnumber|encrypted|(salt|ssn|cvv|cvc|tokens?)$\
    |(pw|pass|pin|key|token|reset|remember|activation)(hash|digest)|(api|private|access|auth|session|signing|encryption)key\
    |otp(seed|key)|(recovery|backup)code' \
    and not (attname ~* 'tokens?$' and atttypid = any ('{int2,int4,int8,numeric}'::regtype[])) \
    and atttypid <> all ('{bool,date,timestamp,timestamptz}'::regtype[]) \
    and not exists (select from pg_index where indrelid = attrelid and indisprimary and attnum = any (indkey)))";

#[derive(Clone, Debug, Deserialize)]
pub struct Column {
    pub name: String,
    pub number: i16,
    pub declared: String,
    /// The type under any domains.
    pub base: BaseType,
    pub generated: bool,
    /// Generated as it is read, so neither the log nor a trigger sees it.
    pub is_virtual: bool,
    /// Whether its collation is not the database's.
    pub has_own_collation: bool,
    /// False under a collation by which different texts can be equal.
    pub deterministic: bool,
    /// Whether the outbox trigger records it.
    pub in_trigger: bool,
    pub looks_secret: bool,
}

impl Column {
    pub fn quoted(&self) -> String {
        identifier(&self.name)
    }

    /// Its kind as a placeholder, which may be one that ignores case.
    pub fn key_kind(&self, ignores_case: bool) -> Result<Kind, Error> {
        let Self { name, declared, .. } = self;
        let kind = self.base.kind().filter(|_| self.deterministic).ok_or_else(|| {
            let collation = if self.deterministic { "" } else { " with a nondeterministic collation" };
            Error::unfit(format!(
                "the column {name:?} is {declared}{collation}, but a placeholder must be {KEY_TYPES}; \
                 key on another column, or use a query route with a cast, and leave `columns` out of its `depends_on`"
            ))
        })?;
        if ignores_case && self.has_own_collation && kind != Kind::Citext {
            return Err(Error::unfit(format!(
                "the column {name:?} has a collation of its own, which may lower letters otherwise than the database does; remove case = \"insensitive\", or make it citext"
            )));
        }
        Ok(kind)
    }

    /// What a placeholder is compared with, and so what an index must start with.
    pub fn compared(&self, ignores_case: bool) -> String {
        match ignores_case && self.base.kind() != Some(Kind::Citext) {
            true => format!("lower({})", self.quoted()),
            false => self.quoted(),
        }
    }

    /// The condition that it holds `text`, a placeholder's value.
    pub fn equals(&self, text: &str, ignores_case: bool) -> String {
        let (column, value) = (self.compared(ignores_case), self.base.cast(text));
        match self.base.kind() {
            // Off the search path, `=` would be that of text.
            Some(Kind::Citext) => {
                format!("{column} operator({}.=) {value}", identifier(&self.base.schema))
            }
            _ if ignores_case => format!("{column} = lower({text})"),
            _ => format!("{column} = {value}"),
        }
    }
}
