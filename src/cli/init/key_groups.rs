//! Groups a sample of keys into templates. It does no I/O.
//!
//! Invariant: a template's literal text is shared by several keys, and holds no e-mail address,
//! nothing long and random, and nothing that follows a word such as `token`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use regex::Regex;

/// Fewer keys than this make no group.
pub const SMALLEST_GROUP: usize = 3;
/// A segment with more different texts than this is a placeholder, and not many routes.
const MOST_LITERALS: usize = 24;
const LONGEST_KEY: usize = 1024;
const BEFORE_SECRETS: [&str; 7] = ["token", "key", "pw", "password", "secret", "magic", "auth"];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Literal(String),
    Integer,
    Uuid,
    Text,
}

pub struct KeyGroup {
    pub parts: Vec<Part>,
    /// Each key's text for each part.
    members: Vec<Vec<String>>,
}

impl KeyGroup {
    pub fn len(&self) -> usize {
        self.members.len()
    }

    pub fn keys(&self) -> impl Iterator<Item = String> {
        self.members.iter().map(|texts| texts.concat())
    }

    /// Each key's text for each placeholder.
    pub fn captures(&self) -> impl Iterator<Item = Vec<&str>> {
        self.members.iter().map(|texts| {
            let all = texts.iter().zip(&self.parts);
            all.filter(|(_, part)| part.is_placeholder()).map(|(text, _)| &**text).collect()
        })
    }

    pub fn placeholders(&self) -> Vec<&Part> {
        self.parts.iter().filter(|part| part.is_placeholder()).collect()
    }

    /// The literal text, with a space for each placeholder.
    pub fn literals(&self) -> String {
        self.parts
            .iter()
            .map(|part| if let Part::Literal(text) = part { text } else { " " })
            .collect()
    }

    /// With these names for its placeholders.
    pub fn template(&self, mut names: impl Iterator<Item = String>) -> String {
        let spelled = |(at, part): (usize, &Part)| match part {
            Part::Literal(text) => text.replace('{', "{{").replace('}', "}}"),
            _ => format!("{{{}{}}}", names.next().unwrap_or("id".into()), self.padding(at)),
        };
        self.parts.iter().enumerate().map(spelled).collect()
    }

    fn padding(&self, at: usize) -> String {
        let is_padded = |text: &&String| text.len() > 1 && text.starts_with('0');
        let padded = self.members.iter().map(|texts| &texts[at]).find(is_padded);
        let width = padded.map(String::len).filter(|_| self.parts[at] == Part::Integer);
        width.map(|width| format!(":0{width}")).unwrap_or_default()
    }

    /// A number that every key has, such as Django's version, is literal text after all.
    fn without_constants(mut self) -> Self {
        for (at, part) in self.parts.iter_mut().enumerate() {
            if *part == Part::Integer && self.members.iter().all(|it| it[at] == self.members[0][at])
            {
                *part = Part::Literal(self.members[0][at].clone());
            }
        }
        self
    }
}

impl Part {
    fn is_placeholder(&self) -> bool {
        !matches!(self, Self::Literal(_))
    }

    fn of(text: &str) -> Self {
        let digits = text.bytes().filter(u8::is_ascii_digit).count();
        match text.len() {
            length if length == digits && length <= 19 => Self::Integer,
            36 if uuid::Uuid::try_parse(text).is_ok() => Self::Uuid,
            16.. if digits >= 3 || text.matches(char::is_uppercase).count() > 4 => Self::Text,
            2.. if text.contains('@') => Self::Text,
            _ => Self::Literal(text.into()),
        }
    }
}

/// The largest first.
pub fn group_keys<'a>(keys: impl Iterator<Item = &'a [u8]>) -> Vec<KeyGroup> {
    let texts =
        keys.filter(|key| key.len() <= LONGEST_KEY).filter_map(|key| str::from_utf8(key).ok());
    let distinct: BTreeSet<_> = texts.filter(|key| !key.contains(char::is_control)).collect();
    let (mut groups, mut rest) = (Vec::new(), Vec::from_iter(distinct.into_iter().map(pieces)));
    // What fits no group by its numbers is tried with one of its words as a placeholder.
    for with_a_word in [false, true] {
        let mut by_shape = BTreeMap::<_, Vec<_>>::new();
        for texts in rest.drain(..) {
            let texts = if with_a_word { with_last_segment_whole(texts) } else { texts };
            let mut parts: Vec<_> = texts.iter().map(|text| Part::of(text)).collect();
            for at in (2..parts.len()).filter(|at| names_a_secret(&texts[at - 2])) {
                if matches!(parts[at], Part::Literal(_)) {
                    parts[at] = Part::Text;
                }
            }
            if let (true, [_, .., last]) = (with_a_word, &mut parts[..]) {
                *last = Part::Text;
            }
            by_shape.entry(parts).or_default().push(texts);
        }
        for (parts, members) in by_shape {
            match members.len() {
                SMALLEST_GROUP.. => groups.push(KeyGroup { parts, members }),
                _ => rest.extend(members),
            }
        }
    }
    let mut groups: Vec<_> =
        merge_words(groups).into_iter().map(KeyGroup::without_constants).collect();
    groups.sort_by_key(|group| std::cmp::Reverse(group.len()));
    groups
}

fn names_a_secret(word: &str) -> bool {
    BEFORE_SECRETS.iter().any(|it| word.to_lowercase().ends_with(it))
}

/// Django's version, and a key's UUIDs, e-mail addresses, words and single separators.
fn pieces(key: &str) -> Vec<String> {
    static PIECE: LazyLock<Regex> = LazyLock::new(|| {
        let uuid = "[[:xdigit:]]{8}(?:-[[:xdigit:]]{4}){3}-[[:xdigit:]]{12}";
        Regex::new(&format!("^:[0-9]+:|{uuid}|[^:/@]+@[^:/]+|[\\p{{L}}\\p{{N}}]+|(?s:.)"))
            .expect("the pattern is valid")
    });
    PIECE.find_iter(key).map(|piece| piece.as_str().to_owned()).collect()
}

fn with_last_segment_whole(mut texts: Vec<String>) -> Vec<String> {
    if let Some(at) = texts.iter().rposition(|text| text == ":" || text == "/") {
        let last = texts.split_off(at + 1).concat();
        texts.extend((!last.is_empty()).then_some(last));
        return texts;
    }
    vec![texts.concat()]
}

/// Many groups that differ in one word are one group, with a placeholder there.
fn merge_words(mut groups: Vec<KeyGroup>) -> Vec<KeyGroup> {
    let longest = groups.iter().map(|group| group.parts.len()).max().unwrap_or(0);
    for at in (1..longest).rev() {
        let mut alike = BTreeMap::<_, Vec<_>>::new();
        for group in groups.drain(..) {
            let mut parts = group.parts.clone();
            if let Some(part @ Part::Literal(_)) = parts.get_mut(at) {
                *part = Part::Text;
            }
            alike.entry(parts).or_default().push(group);
        }
        for (parts, family) in alike {
            if family.len() > MOST_LITERALS {
                let members = family.into_iter().flat_map(|group| group.members).collect();
                groups.push(KeyGroup { parts, members });
            } else {
                groups.extend(family);
            }
        }
    }
    groups
}

#[cfg(test)]
mod tests {
    use super::*;

    fn templates(key: impl Fn(u128) -> String) -> Vec<String> {
        let keys: Vec<_> = (1..=120).map(key).collect();
        let groups = group_keys(keys.iter().map(|key| key.as_bytes()));
        groups.iter().map(|group| group.template(('a'..).map(String::from))).collect()
    }

    #[test]
    fn keys_as_frameworks_spell_them() {
        let uuid = |n: u128| uuid::Uuid::from_u128(n << 100 | n);
        assert_eq!(templates(|n| format!(":1:product:{n}")), [":1:product:{a}"]);
        let versions = templates(|n| format!(":{}:product:{n}", 1 + n / 120));
        assert_eq!(versions, [":1:product:{a}"]);
        assert_eq!(templates(|n| format!("shop_cache_product_{n}")), ["shop_cache_product_{a}"]);
        assert_eq!(
            templates(|n| format!("v2:{{cart:{}}}:{n:05}", uuid(n))),
            ["v2:{{cart:{a}}}:{b:05}"]
        );
        assert_eq!(templates(|n| format!("session:{:032x}", n * 0xabc)), ["session:{a}"]);
        assert_eq!(templates(|n| format!("user:ann{n}@example{n}.org")), ["user:{a}"]);
        assert_eq!(templates(|n| format!("user:ann{}:{n}", n % 30)), ["user:{a}:{b}"]);
        assert_eq!(
            templates(|n| format!("{}:{n}", ["p", "q"][n as usize % 2])),
            ["p:{a}", "q:{a}"]
        );
    }

    #[test]
    fn a_key_that_is_like_no_other_is_in_no_template() {
        assert_eq!(templates(|n| format!("secret{n}")), [""; 0]);
    }

    #[test]
    fn what_looks_secret_is_a_placeholder_however_many_keys_share_it() {
        for shared in ["to:ann.b@corp.example", "to:AbCdEfGhQwErTyUiOpZx", "apikey:sesame"] {
            let expected = format!("{}:{{a}}:{{b}}", shared.split(':').next().unwrap());
            assert_eq!(templates(|n| format!("{shared}:{n}")), [expected]);
        }
    }
}
