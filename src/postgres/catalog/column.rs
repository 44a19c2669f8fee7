//! One column of a table, and how a key compares with it.

use super::key_types::{BaseType, KEY_TYPES};
use crate::analysis::Type;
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
    /// It changes when the column is altered in any way.
    pub version: String,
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
    /// Whether that trigger says when an update has left it as it was.
    pub is_compared_by_trigger: bool,
    pub looks_secret: bool,
    pub is_readable: bool,
    pub is_never_null: bool,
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
                 key on another column, or use a query route with a cast"
            ))
        })?;
        if ignores_case && self.has_own_collation && kind != Kind::Citext {
            return Err(Error::unfit(format!(
                "the column {name:?} has a collation of its own, which may lower letters otherwise than the database does; remove case = \"insensitive\", or make it citext"
            )));
        }
        Ok(kind)
    }

    /// Nothing unless its `=` is one that a lookup or a key can stand for.
    pub fn compared_as(&self) -> Option<Type> {
        const JOINABLE: [&str; 10] = [
            "bool",
            "bytea",
            "cidr",
            "inet",
            "jsonb",
            "macaddr",
            "oid",
            "time",
            "timestamp",
            "timestamptz",
        ];
        let name = self.base.name.clone();
        match self.base.kind() {
            _ if !self.deterministic || self.is_virtual => None,
            _ if self.base.is_enum => Some(Type::Enum(name)),
            Some(Kind::Text) if self.has_own_collation => Some(Type::CollatedText),
            Some(kind) => Some(Type::Key(kind)),
            None => JOINABLE.contains(&&*name).then_some(Type::Other(name)),
        }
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
