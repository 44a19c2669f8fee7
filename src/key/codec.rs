//! Turns a key into its parameters and a row into its keys, by type and rule.
//!
//! Invariant: every accepted spelling of a row gives the same canonical key, the only one that
//! is ever stored, because only that one is ever invalidated.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::{CaseFold, Kind, Param, PartialKey, Rule, Template};

/// The longest placeholder, in bytes, where a route sets no `max_length`. An index holds a third of this.
const LONGEST_PART: usize = 8 * 1024;
const TOO_LONG_TO_TRY: &str = "is over 8 KiB; to load such keys, set its `max_length`";
const TOO_MANY_SPLITS: &str = "can be split in too many ways; give its placeholders a `pattern`";
/// Each way to split a key costs a load.
const MOST_READINGS: usize = 16;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("invalid key: {part} {reason}")]
pub struct Invalid {
    /// A placeholder in braces, or "it".
    part: String,
    reason: &'static str,
}

impl Invalid {
    /// For a key whose canonical spelling belongs to another route.
    pub fn foreign() -> Self {
        Self::of_key("is another spelling of a different route's key")
    }

    /// If not, the key is past a limit of snowshed's, and may well have a row.
    pub fn has_no_row(&self) -> bool {
        ![TOO_LONG_TO_TRY, TOO_MANY_SPLITS].contains(&self.reason)
    }

    fn of_key(reason: &'static str) -> Self {
        Self { part: "it".into(), reason }
    }
}

/// A row whose keys cannot be told, such as one with a date in another style.
#[derive(Debug, PartialEq)]
pub struct Unreadable;

/// A template whose placeholders have known types.
#[derive(Debug)]
pub struct KeyCodec {
    template: Template,
    parts: Vec<Part>,
    fold: Option<CaseFold>,
    separators: Vec<char>,
}

/// One placeholder.
#[derive(Debug)]
struct Part {
    kind: Kind,
    rule: Rule,
    /// Every value that it can have, sorted, if the rule lists them or allows only a few.
    choices: Vec<String>,
}

impl KeyCodec {
    /// For placeholders that all heed case.
    pub fn new(template: &Template, kinds: &[Kind], rules: &[Rule]) -> Result<Self, String> {
        Self::folding(template, kinds, rules, None)
    }

    pub fn needs_fold(kinds: &[Kind], rules: &[Rule]) -> bool {
        kinds.contains(&Kind::Citext) || rules.iter().any(|rule| rule.ignores_case)
    }

    /// Refuses rules that the types would leave with no effect.
    pub fn folding(
        template: &Template,
        kinds: &[Kind],
        rules: &[Rule],
        fold: Option<CaseFold>,
    ) -> Result<Self, String> {
        let mut codec = Self {
            template: template.clone(),
            parts: Vec::new(),
            fold,
            separators: template.separators(),
        };
        for (at, (&kind, rule)) in kinds.iter().zip(rules).enumerate() {
            let placeholder = &template.placeholders()[at];
            let name = &placeholder.name;
            let is_number = kind.is_integer() || kind == Kind::Numeric;
            if (placeholder.width > 0 || rule.is_numeric()) && !is_number {
                return Err(format!("{{{name}}} is no integer; remove its padding, min and max"));
            }
            if rule.encoding.is_some() && !kind.is_text() {
                return Err(format!("{{{name}}} is not text; remove its `encoding`"));
            }
            if rule.ignores_case && !kind.is_text() {
                return Err(format!("{{{name}}} is not text; remove its `case`"));
            }
            let mut part = Part { kind, rule: rule.clone(), choices: Vec::new() };
            part.choices = match (&rule.values, rule.min.zip(rule.max)) {
                (Some(values), _) => (values.iter())
                    .map(|value| match codec.value(&part, value.as_bytes()) {
                        Ok(param) => Ok(param.text()),
                        Err(why) => Err(format!("{value:?} {why}; correct `values` of {{{name}}}")),
                    })
                    .collect::<Result<_, _>>()?,
                (None, Some((min, max))) if rule.is_enumerable() => {
                    (min..=max).map(|number| number.to_string()).collect()
                }
                (None, _) => Vec::new(),
            };
            part.choices.sort_unstable();
            part.choices.dedup();
            codec.parts.push(part);
        }
        Ok(codec)
    }

    pub fn kinds(&self) -> impl Iterator<Item = Kind> {
        self.parts.iter().map(|part| part.kind)
    }

    /// Whether spellings of a key differ in more than zeros, signs, dashes and hex digits.
    pub fn needs_normalizing(&self) -> bool {
        self.fold.is_some()
            || self.parts.iter().any(|it| {
                it.rule.encoding.is_some() || matches!(it.kind, Kind::Char | Kind::Numeric)
            })
    }

    /// The parameters of the first of its `readings`.
    pub fn params(&self, key: &[u8]) -> Result<Vec<Param>, Invalid> {
        Ok(self.readings(key)?.swap_remove(0))
    }

    /// The parameters of each row that `key` can name. There is at least one, and there are more
    /// only if a part holds the text that follows it.
    pub fn readings(&self, key: &[u8]) -> Result<Vec<Vec<Param>>, Invalid> {
        let captures = self.template.capture(key).ok_or_else(|| Invalid::of_key("is missing"))?;
        if self.parts.len() < 2 {
            return Ok(vec![self.values(&captures)?]);
        }
        if key.len() > self.parts.len() * LONGEST_PART * 32 {
            return Err(Invalid::of_key(TOO_LONG_TO_TRY));
        }
        let fits = |at: usize, text: &[u8]| {
            self.valid_value(&self.parts[at], &self.parts[at].rule.decoded(text)).is_ok()
        };
        match self.template.splits(key, fits).filter(|it| it.len() <= MOST_READINGS) {
            None => Err(Invalid::of_key(TOO_MANY_SPLITS)),
            Some(splits) if splits.is_empty() => Ok(vec![self.values(&captures)?]),
            Some(splits) => splits.iter().map(|it| self.values(it)).collect(),
        }
    }

    fn values(&self, texts: &[&[u8]]) -> Result<Vec<Param>, Invalid> {
        let named = self.template.placeholders().iter().zip(&self.parts).zip(texts);
        named
            .map(|((placeholder, part), text)| {
                self.valid_value(part, &part.rule.decoded(text))
                    .map_err(|reason| Invalid { part: format!("{{{}}}", placeholder.name), reason })
            })
            .collect()
    }

    /// The separators that, in this placeholder, could as well begin a longer key of the
    /// application's: `user:ann:visits` fits `user:{name}`. A `pattern` or `values` settles that.
    pub fn unsettled_separators(&self, placeholder: usize) -> &[char] {
        let Part { kind, rule, .. } = &self.parts[placeholder];
        if kind.is_text() && rule.pattern.is_none() && rule.values.is_none() {
            &self.separators
        } else {
            &[]
        }
    }

    /// A column's value as a parameter of this placeholder, if it is a valid one.
    pub fn param(&self, placeholder: usize, value: &[u8]) -> Option<Param> {
        self.valid_value(&self.parts[placeholder], value).ok()
    }

    /// The one spelling of `key` that is stored. It is borrowed if `key` is that spelling.
    pub fn canonical<'a>(&self, key: &'a [u8]) -> Result<Cow<'a, [u8]>, Invalid> {
        if self.is_plainly_canonical(key) {
            return Ok(Cow::Borrowed(key));
        }
        let (params, mut canonical) = (self.params(key)?, Vec::with_capacity(key.len()));
        let texts: SmallVec<[_; 4]> = params.iter().map(Param::text).collect();
        self.render(texts.iter().map(String::as_bytes), &mut canonical);
        if canonical == key {
            return Ok(Cow::Borrowed(key));
        }
        // A lowered letter can be the one that ends its placeholder.
        let is_same_row = self.params(&canonical).is_ok_and(|again| again == params);
        is_same_row.then_some(Cow::Owned(canonical)).ok_or_else(|| Invalid::of_key("is ambiguous"))
    }

    /// Hands `visit` the keys of a row, valid or not. `row` has each placeholder as Postgres
    /// prints it, or nothing where it takes every value that its rule allows.
    pub fn keys_of(
        &self,
        row: &[Option<&[u8]>],
        mut visit: impl FnMut(&[u8]),
    ) -> Result<(), Unreadable> {
        let (mut given, mut count) = (SmallVec::<[_; 4]>::new(), 1);
        for (part, text) in self.parts.iter().zip(row) {
            count *= if text.is_some() { 1 } else { part.choices.len() };
            given.push(text.map(|text| self.stored_spelling(part, text)).transpose()?);
        }
        let mut key = Vec::with_capacity(64);
        for mut rest in 0..count {
            let values = self.parts.iter().zip(&given).map(|(part, text)| {
                text.as_deref().unwrap_or_else(|| {
                    let choice = &part.choices[rest % part.choices.len()];
                    rest /= part.choices.len();
                    choice.as_bytes()
                })
            });
            key.clear();
            self.render(values, &mut key);
            visit(&key);
        }
        if count == 0 { Err(Unreadable) } else { Ok(()) }
    }

    /// The keys of such a row, where the placeholders that it lacks may be anything.
    pub fn partial_key(&self, row: &[Option<&[u8]>]) -> Result<PartialKey, Unreadable> {
        let spelt = |(part, text): (&Part, &Option<&[u8]>)| {
            let stored = text.map(|text| self.stored_spelling(part, text)).transpose()?;
            Ok(stored.map(|it| part.rule.encoded(&it).into_owned()))
        };
        let parts = self.parts.iter().zip(row).map(spelt).collect::<Result<Vec<_>, _>>()?;
        Ok(PartialKey::new(&self.template, &parts))
    }

    fn render<'a>(&self, values: impl Iterator<Item = &'a [u8]>, key: &mut Vec<u8>) {
        self.template.render(
            self.parts.iter().zip(values).map(|(part, value)| part.rule.encoded(value)),
            key,
        );
    }

    fn stored_spelling<'a>(
        &self,
        part: &Part,
        text: &'a [u8],
    ) -> Result<Cow<'a, [u8]>, Unreadable> {
        let is_plain_number = !text.starts_with(b"0") && text.iter().all(u8::is_ascii_digit);
        let value = match part.kind {
            Kind::Text if !part.rule.ignores_case => return Ok(Cow::Borrowed(text)),
            kind if kind.is_integer() && is_plain_number => return Ok(Cow::Borrowed(text)),
            // The column may be a wider type than the query's parameter.
            kind if kind.is_integer() => as_text(text).and_then(|text| Kind::Numeric.parse(text)),
            _ => self.value(part, text),
        };
        match value {
            Ok(value) => Ok(Cow::Owned(value.text().into_bytes())),
            Err(_) if part.kind == Kind::Date => Err(Unreadable),
            Err(_) => Ok(Cow::Borrowed(text)),
        }
    }

    /// The usual case, told without allocating: integers padded as the template says, that break no rule.
    pub fn is_plainly_canonical(&self, key: &[u8]) -> bool {
        let Some(captures) = self.template.capture(key) else { return false };
        let mut parts = self.template.placeholders().iter().zip(&self.parts).zip(captures);
        parts.all(|((placeholder, part), text)| {
            part.kind.is_integer()
                && match text {
                    [b'1'..=b'9', ..] => text.len() >= placeholder.width,
                    [b'0', ..] => text.len() == placeholder.width,
                    _ => false,
                }
                && self.valid_value(part, text).is_ok()
        })
    }

    fn value(&self, part: &Part, text: &[u8]) -> Result<Param, &'static str> {
        let ignores_case = part.rule.ignores_case || part.kind == Kind::Citext;
        Ok(match (part.kind.parse(as_text(text)?)?, &self.fold) {
            (Param::Text(text), Some(fold)) if ignores_case => Param::Text(fold.lower(&text)),
            (param, _) => param,
        })
    }

    fn valid_value(&self, part: &Part, text: &[u8]) -> Result<Param, &'static str> {
        let rule = &part.rule;
        match rule.max_length {
            Some(longest)
                if text.len() > longest && as_text(text)?.chars().nth(longest).is_some() =>
            {
                return Err("is too long");
            }
            None if text.len() > LONGEST_PART && part.kind.is_text() => {
                return Err(TOO_LONG_TO_TRY);
            }
            None if text.len() > LONGEST_PART => return Err("is too long"),
            _ => {}
        }
        let param = self.value(part, text)?;
        if rule.is_numeric() {
            let number = match &param {
                Param::Integer(number) => *number,
                other => {
                    other.text().parse().map_err(|_| "is no integer from its min to its max")?
                }
            };
            if rule.min.is_some_and(|min| number < min) {
                return Err("is below its min");
            }
            if rule.max.is_some_and(|max| number > max) {
                return Err("is above its max");
            }
        }
        if rule.pattern.as_ref().is_some_and(|pattern| !pattern.0.is_match(&param.text())) {
            return Err("does not match its pattern");
        }
        if rule.values.is_some() && part.choices.binary_search(&param.text()).is_err() {
            return Err("is not one of its values");
        }
        Ok(param)
    }
}

fn as_text(bytes: &[u8]) -> Result<&str, &'static str> {
    str::from_utf8(bytes).ok().filter(|text| !text.contains('\0')).ok_or("is not text")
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
        assert_eq!(of("d:{day}", Kind::Date, "d:2031-4-5").unwrap(), "d:2031-04-05");
        assert_eq!(of("d:{day}", Kind::Date, "d:20310405").unwrap(), "d:2031-04-05");
        assert_eq!(of("t:{id}", Kind::Text, "t:007").unwrap(), "t:007");
        assert_eq!(of("t:{id}", Kind::Char, "t: EU  ").unwrap(), "t: EU");
        for (spelling, stored) in [("+047.00", "47"), ("-0.0", "0"), ("-00.50", "-0.5")] {
            assert_eq!(of("{n}", Kind::Numeric, spelling).unwrap(), stored);
        }
    }

    #[test]
    fn what_postgres_would_reject_is_invalid() {
        let any = Rule::default;
        assert_eq!(canonical("p:{id}", Kind::Int2, any(), b"p:32768"), None);
        assert_eq!(canonical("p:{id}", Kind::Text, any(), b"p:a\0"), None);
        assert_eq!(canonical("p:{id}", Kind::Text, any(), b"p:\xff"), None);
        assert_eq!(canonical("p:{id}", Kind::Int8, Rule { max: Some(5), ..any() }, b"p:6"), None);
        for date in ["2031-02-29", "1900-02-29", "0000-01-01", "2031-004-05", "2031-04-31", "now"] {
            assert_eq!(canonical("{day}", Kind::Date, any(), date.as_bytes()), None, "{date}");
        }
        assert!(canonical("{day}", Kind::Date, any(), b"2000-02-29").is_some());
        for number in ["1e5", "NaN", ".5", "1.", "--1"] {
            assert_eq!(canonical("{n}", Kind::Numeric, any(), number.as_bytes()), None, "{number}");
        }
        let short = || Rule { max_length: Some(2), ..any() };
        assert!(canonical("p:{id}", Kind::Text, short(), "p:éé".as_bytes()).is_some());
        assert_eq!(canonical("p:{id}", Kind::Text, short(), b"p:abc"), None);
    }

    #[test]
    fn a_row_has_a_key_for_every_value_that_no_column_holds() {
        let locales = Rule { values: Some(vec!["en".into(), "de".into()]), ..Rule::default() };
        let pages = Rule { min: Some(9), max: Some(10), ..Rule::default() };
        let (template, kinds) = ("{l}:{day}:{p:02}", [Kind::Text, Kind::Date, Kind::Int4]);
        let rules = [locales, Rule::default(), pages];
        let codec = KeyCodec::new(&Template::parse(template).unwrap(), &kinds, &rules).unwrap();
        let mut keys = Vec::new();
        let visit = |key: &[u8]| keys.push(String::from_utf8(key.to_vec()).unwrap());
        codec.keys_of(&[None, Some(b"2031-04-05"), None], visit).unwrap();
        keys.sort();
        let expected =
            ["de:2031-04-05:09", "de:2031-04-05:10", "en:2031-04-05:09", "en:2031-04-05:10"];
        assert_eq!(keys, expected);
        assert_eq!(codec.keys_of(&[None, Some(b"05.04.2031"), None], |_| ()), Err(Unreadable));
    }

    #[test]
    fn a_part_may_hold_the_text_that_follows_it() {
        let readings = |kinds: [Kind; 2], key: &str| {
            let codec = KeyCodec::new(
                &Template::parse("k-{a}-{b}").unwrap(),
                &kinds,
                &[Rule::default(), Rule::default()],
            )
            .unwrap();
            let joined = |params: &Vec<Param>| format!("{} {}", params[0].text(), params[1].text());
            codec.readings(key.as_bytes()).map(|all| all.iter().map(joined).collect::<Vec<_>>())
        };
        assert_eq!(readings([Kind::Int4; 2], "k--2--4").unwrap(), ["-2 -4"]);
        assert_eq!(readings([Kind::Text, Kind::Int4], "k-x-y-1").unwrap(), ["x-y 1"]);
        assert_eq!(readings([Kind::Date, Kind::Text], "k-2031-04-05-x").unwrap(), ["2031-04-05 x"]);
        assert_eq!(readings([Kind::Text; 2], "k-x-y-z").unwrap(), ["x y-z", "x-y z"]);
        assert!(readings([Kind::Int4; 2], "k-x-1").unwrap_err().has_no_row());
        assert!(!readings([Kind::Text; 2], &"k-".repeat(40)).unwrap_err().has_no_row());
    }

    #[test]
    fn every_url_encoders_spelling_meets_in_one_key() {
        let rule = || Rule {
            encoding: Some(crate::key::Encoding::Form),
            max_length: Some(7),
            ..Rule::default()
        };
        for spelling in ["a%20b%2B%28%C3%A9~%2F", "a+b%2B%28%C3%A9%7E%2F", "a%20b%2b(%c3%a9~/"] {
            assert_eq!(canonical("{x}", Kind::Text, rule(), spelling.as_bytes()), None);
            let rule = Rule { max_length: Some(8), ..rule() };
            assert_eq!(
                canonical("{x}", Kind::Text, rule, spelling.as_bytes()).unwrap(),
                "a%20b%2B%28%C3%A9~%2F"
            );
        }
        let url = Rule { encoding: Some(crate::key::Encoding::Url), ..Rule::default() };
        assert_eq!(canonical("{x}", Kind::Text, url, b"a+b@x").unwrap(), "a%2Bb%40x");
        let codec =
            KeyCodec::new(&Template::parse("{x}").unwrap(), &[Kind::Text], &[rule()]).unwrap();
        let mut keys = Vec::new();
        codec.keys_of(&[Some(b"k@x 1%")], |key| keys.push(key.to_vec())).unwrap();
        assert_eq!(keys, [b"k%40x%201%25"]);
    }
}
