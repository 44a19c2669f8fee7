//! Validates a key's placeholders by column type and route rule.
//!
//! Invariant: every accepted spelling of a row gives the same canonical key, the only one that
//! is ever stored, because only that one is ever invalidated.

use std::borrow::Cow;

use regex::Regex;
use uuid::Uuid;

use super::Template;

/// The longest placeholder, in characters, where a route sets no `max_length`.
const DEFAULT_MAX_LENGTH: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Int2,
    Int4,
    Int8,
    Uuid,
    Text,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Param {
    Integer(i64),
    Uuid(Uuid),
    Text(String),
}

impl Param {
    /// The value as Postgres prints it.
    pub fn text(&self) -> String {
        match self {
            Self::Integer(number) => number.to_string(),
            Self::Uuid(id) => id.to_string(),
            Self::Text(text) => text.clone(),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Rule {
    pub min: Option<i64>,
    pub max: Option<i64>,
    pub pattern: Option<Regex>,
    pub max_length: Option<usize>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("invalid key: {{{placeholder}}} {reason}")]
pub struct Invalid {
    placeholder: String,
    reason: &'static str,
}

impl Invalid {
    /// For a key whose canonical spelling belongs to another route.
    pub fn foreign() -> Self {
        Self {
            placeholder: String::new(),
            reason: "is another spelling of a different route's key",
        }
    }
}

/// A template whose placeholders have known types.
#[derive(Debug)]
pub struct KeyCodec {
    template: Template,
    columns: Vec<(Kind, Rule)>,
}

impl KeyCodec {
    /// Refuses rules that the types would leave with no effect.
    pub fn new(template: &Template, kinds: &[Kind], rules: &[Rule]) -> Result<Self, String> {
        for ((placeholder, kind), rule) in template.placeholders().iter().zip(kinds).zip(rules) {
            let numeric = placeholder.width > 0 || rule.min.is_some() || rule.max.is_some();
            if numeric && matches!(kind, Kind::Uuid | Kind::Text) {
                let name = &placeholder.name;
                return Err(format!("{{{name}}} is no integer; remove its padding, min and max"));
            }
        }
        let columns = kinds.iter().copied().zip(rules.iter().cloned()).collect();
        Ok(Self { template: template.clone(), columns })
    }

    /// The parameters in `key`, which must match the template.
    pub fn params(&self, key: &[u8]) -> Result<Vec<Param>, Invalid> {
        let unmatched = || Invalid { placeholder: String::new(), reason: "is missing" };
        let captures = self.template.capture(key).ok_or_else(unmatched)?;
        let named = self.template.placeholders().iter().zip(&self.columns).zip(captures);
        named
            .map(|((placeholder, (kind, rule)), text)| {
                parse(*kind, rule, text)
                    .map_err(|reason| Invalid { placeholder: placeholder.name.clone(), reason })
            })
            .collect()
    }

    /// Whether `key` would be valid under some rules, such as those of an earlier release.
    pub fn is_well_typed(&self, key: &[u8]) -> bool {
        if self.is_plainly_canonical(key) {
            return true;
        }
        let lenient = Rule { max_length: Some(usize::MAX), ..Rule::default() };
        let fits = |((kind, _), text): (&(Kind, Rule), &[u8])| parse(*kind, &lenient, text).is_ok();
        self.template
            .capture(key)
            .is_some_and(|captures| self.columns.iter().zip(captures).all(fits))
    }

    /// The one spelling of `key` that is stored. It is borrowed if `key` is that spelling.
    pub fn canonical<'a>(&self, key: &'a [u8]) -> Result<Cow<'a, [u8]>, Invalid> {
        if self.is_plainly_canonical(key) {
            return Ok(Cow::Borrowed(key));
        }
        let mut canonical = Vec::with_capacity(key.len());
        self.template.render(self.params(key)?.iter().map(Param::text), &mut canonical);
        Ok(if canonical == key { Cow::Borrowed(key) } else { Cow::Owned(canonical) })
    }

    /// The usual case, told without allocating: unpadded integers that break no rule.
    fn is_plainly_canonical(&self, key: &[u8]) -> bool {
        let Some(captures) = self.template.capture(key) else { return false };
        let mut parts = self.template.placeholders().iter().zip(&self.columns).zip(captures);
        parts.all(|((placeholder, (kind, rule)), text)| {
            matches!((kind, text), (Kind::Int2 | Kind::Int4 | Kind::Int8, [b'1'..=b'9', ..]))
                && text.len() >= placeholder.width
                && parse(*kind, rule, text).is_ok()
        })
    }
}

fn parse(kind: Kind, rule: &Rule, text: &[u8]) -> Result<Param, &'static str> {
    let text =
        str::from_utf8(text).ok().filter(|text| !text.contains('\0')).ok_or("is not text")?;
    let longest = rule.max_length.unwrap_or(DEFAULT_MAX_LENGTH);
    if text.len() > longest && text.chars().nth(longest).is_some() {
        return Err("is too long");
    }
    let number = match kind {
        Kind::Int2 => text.parse::<i16>().map(i64::from),
        Kind::Int4 => text.parse::<i32>().map(i64::from),
        Kind::Int8 => text.parse::<i64>(),
        Kind::Uuid => {
            return check(rule, Param::Uuid(Uuid::try_parse(text).map_err(|_| "is not a UUID")?));
        }
        Kind::Text => return check(rule, Param::Text(text.to_owned())),
    };
    match number.map_err(|_| "is not an integer that its column can hold")? {
        number if rule.min.is_some_and(|min| number < min) => Err("is below its min"),
        number if rule.max.is_some_and(|max| number > max) => Err("is above its max"),
        number => check(rule, Param::Integer(number)),
    }
}

/// Patterns see the value, not the spelling, so all spellings of a key stand or fall together.
fn check(rule: &Rule, param: Param) -> Result<Param, &'static str> {
    match &rule.pattern {
        Some(pattern) if !pattern.is_match(&param.text()) => Err("does not match its pattern"),
        _ => Ok(param),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn canonical(template: &str, kind: Kind, rule: Rule, key: &[u8]) -> Option<String> {
        let codec = KeyCodec::new(&Template::parse(template).unwrap(), &[kind], &[rule]).unwrap();
        codec.canonical(key).ok().map(|key| String::from_utf8(key.into()).unwrap())
    }

    #[test]
    fn spellings_meet_in_one_key() {
        let of =
            |template, kind, key: &str| canonical(template, kind, Rule::default(), key.as_bytes());
        assert_eq!(of("p:{id}", Kind::Int8, "p:+007").unwrap(), "p:7");
        assert_eq!(of("p:{id}", Kind::Int8, "p:-0").unwrap(), "p:0");
        assert_eq!(of("p:{id:04}", Kind::Int4, "p:7").unwrap(), "p:0007");
        assert_eq!(
            of("u:{id}", Kind::Uuid, "u:123E4567E89B12D3A456426614174000").unwrap(),
            "u:123e4567-e89b-12d3-a456-426614174000"
        );
        assert_eq!(of("t:{id}", Kind::Text, "t:007").unwrap(), "t:007");
    }

    #[test]
    fn what_postgres_would_reject_is_invalid() {
        let any = Rule::default;
        assert_eq!(canonical("p:{id}", Kind::Int2, any(), b"p:32768"), None);
        assert_eq!(canonical("p:{id}", Kind::Text, any(), b"p:a\0"), None);
        assert_eq!(canonical("p:{id}", Kind::Text, any(), b"p:\xff"), None);
        assert_eq!(canonical("p:{id}", Kind::Int8, Rule { max: Some(5), ..any() }, b"p:6"), None);
        let short = || Rule { max_length: Some(2), ..any() };
        assert!(canonical("p:{id}", Kind::Text, short(), "p:éé".as_bytes()).is_some());
        assert_eq!(canonical("p:{id}", Kind::Text, short(), b"p:abc"), None);
    }
}
