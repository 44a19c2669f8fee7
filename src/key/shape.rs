//! Which parts of one key look variable, when no template says so.
//!
//! Invariant: what stays literal holds no number but Django's version, no e-mail address, nothing
//! that looks random, and nothing that follows a word such as `token:`.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

use super::glob_escaped;

const BEFORE_SECRETS: [&str; 12] = [
    "token", "apikey", "api_key", "pw", "password", "secret", "magic", "session", "sess", "sid",
    "bearer", "invite",
];

/// The literal text before, between and after a key's variable parts.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shape(pub Vec<String>);

impl Shape {
    /// `parts` are in order, and do not touch.
    pub fn of(key: &str, parts: &[Range<usize>]) -> Self {
        let starts = std::iter::once(0).chain(parts.iter().map(|it| it.end));
        let ends = parts.iter().map(|it| it.start).chain([key.len()]);
        Self(starts.zip(ends).map(|(start, end)| key[start..end].to_owned()).collect())
    }

    /// With these names for its placeholders.
    pub fn template(&self, mut names: impl Iterator<Item = String>) -> String {
        let mut literals = self.0.iter().map(|it| it.replace('{', "{{").replace('}', "}}"));
        let first = literals.next().unwrap_or_default();
        literals
            .fold(first, |all, next| format!("{all}{{{}}}{next}", names.next().unwrap_or_default()))
    }

    /// A pattern for `except`.
    pub fn glob(&self) -> String {
        self.joined("*")
    }

    /// A pattern for only its keys of so many bytes, if it has one variable part.
    pub fn glob_of_length(&self, length: usize) -> Option<String> {
        let variable = length.checked_sub(self.0.concat().len()).filter(|_| self.0.len() == 2)?;
        Some(self.joined(&"?".repeat(variable)))
    }

    fn joined(&self, wildcard: &str) -> String {
        let escaped = |it: &String| String::from_utf8_lossy(&glob_escaped(it.as_bytes())).into();
        self.0.iter().map(escaped).collect::<Vec<String>>().join(wildcard)
    }

    /// If not, only a pattern can tell its keys from any others.
    pub fn has_word(&self) -> bool {
        self.0.iter().any(|it| it.contains(char::is_alphabetic))
    }
}

impl std::fmt::Display for Shape {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(&self.template(std::iter::repeat("...".into())))
    }
}

/// Those that look variable, joined with those that are `known` to be.
pub fn variable_parts(key: &str, known: &[Range<usize>]) -> Vec<Range<usize>> {
    static PIECE: LazyLock<Regex> = LazyLock::new(|| {
        let uuid = "[[:xdigit:]]{8}(?:-[[:xdigit:]]{4}){3}-[[:xdigit:]]{12}";
        let variable = format!(r"(?<variable>{uuid}|[\w.+-]+@[\w.-]+)");
        Regex::new(&format!(r"^:[0-9]+:|{variable}|(?<word>[\p{{L}}\p{{N}}]+)"))
            .expect("the pattern is valid")
    });
    let mut parts = Vec::new();
    for piece in PIECE.captures_iter(key) {
        parts.extend(piece.name("variable").map(|it| it.range()));
        parts.extend(piece.name("word").and_then(|it| variable_end(key, it.range())));
    }
    // What a known part cuts through, such as `db` and the id after it, was misjudged.
    parts.retain(|it| known.iter().all(|known| known.end <= it.start || it.end <= known.start));
    parts.extend_from_slice(known);
    parts.sort_by_key(|it| it.start);
    parts.dedup_by(|next, last| {
        let touches = next.start <= last.end;
        last.end = if touches { last.end.max(next.end) } else { last.end };
        touches
    });
    parts
}

/// The variable end of a word, which may run on past it.
fn variable_end(key: &str, word: Range<usize>) -> Option<Range<usize>> {
    let (text, before) = (&key[word.clone()], key[..word.start].to_lowercase());
    let follows_secret = (before.strip_suffix([':', '/', '=', ' ']))
        .is_some_and(|before| BEFORE_SECRETS.iter().any(|it| before.ends_with(it)));
    // A UUID can be glued to a word, which has then taken its first group.
    let glued = word.end.checked_sub(8).filter(|at| *at > word.start);
    if let Some(at) = glued.filter(|at| key.get(*at..at + 36).is_some_and(is_uuid)) {
        return Some(at..at + 36);
    }
    if follows_secret || looks_random(text) {
        let is_base64 = text.contains(char::is_uppercase) && text.contains(char::is_lowercase);
        let goes_on = |it: char| it.is_alphanumeric() || "+/_-=".contains(it);
        let rest = &key[word.end..];
        let more = if is_base64 || follows_secret {
            rest.find(|it| !goes_on(it)).unwrap_or(rest.len())
        } else {
            0
        };
        return Some(word.start..word.end + more);
    }
    let letters = text.trim_end_matches(|it: char| it.is_ascii_digit());
    let is_name = (1..4).contains(&letters.len()) && text.len() - letters.len() < 3;
    (letters.len() < text.len() && !is_name).then_some(word.start + letters.len()..word.end)
}

pub fn is_uuid(text: &str) -> bool {
    text.len() == 36 && uuid::Uuid::try_parse(text).is_ok()
}

/// Words seldom pass from a small letter to a capital, or between letters and digits, and they have vowels.
fn looks_random(word: &str) -> bool {
    let is_turn = |pair: &&[u8]| {
        pair[0].is_ascii_digit() != pair[1].is_ascii_digit()
            || pair[0].is_ascii_lowercase() && pair[1].is_ascii_uppercase()
    };
    let turns = word.as_bytes().windows(2).filter(is_turn).count();
    let is_hex = word.bytes().all(|it| it.is_ascii_hexdigit());
    let digits = word.bytes().filter(u8::is_ascii_digit).count();
    let vowels = word.bytes().filter(|it| b"aeiouy".contains(&it.to_ascii_lowercase())).count();
    let is_letters = word.bytes().all(|it| it.is_ascii_alphabetic());
    match word.len() {
        ..6 => false,
        8.. if is_letters && vowels == 0 => true,
        16.. if is_letters && vowels * 6 < word.len() => true,
        _ if is_hex => digits > 0 || word.len() >= 16,
        6..16 => turns >= 3 && turns * 4 >= word.len(),
        _ => turns * 4 >= word.len() || digits >= 3 && turns >= 2,
    }
}

/// Where `text` stands in the key as a part of its own, or as a long tail. Padding counts as part of it.
pub fn places_of<'a>(key: &'a str, text: &'a str) -> impl Iterator<Item = Range<usize>> + 'a {
    let is_number = text.bytes().all(|it| it.is_ascii_digit());
    let version = key.strip_prefix(':').and_then(|it| it.split_once(':'));
    let version = version.filter(|(it, _)| it.bytes().all(|it| it.is_ascii_digit()));
    let first = version.map_or(0, |(it, _)| it.len() + 2);
    let found = key.rmatch_indices(text).filter(move |(at, _)| !text.is_empty() && *at >= first);
    found.filter_map(move |(at, _)| {
        let before = if is_number { key[..at].trim_end_matches('0') } else { &key[..at] };
        let (end, joins) = (at + text.len(), |it: char| it.is_alphanumeric());
        let is_glued = if is_number {
            let word = before.rsplit(|it| !joins(it)).next().unwrap_or_default();
            word.contains(char::is_numeric) || (1..4).contains(&word.len()) && text.len() < 3
        } else {
            before.ends_with(joins) && !(text.len() >= 16 && end == key.len())
        };
        (!is_glued && !key[end..].starts_with(joins)).then_some(before.len()..end)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_addresses_and_random_text_are_variable() {
        for (key, shape) in [
            (":1:product:42", ":1:product:{...}"),
            ("app:v2:sha1:product42", "app:v2:sha1:product{...}"),
            ("user:ann.b@corp.example:ProductDetailView", "user:{...}:ProductDetailView"),
            ("sess:Xk3jQ9aB-cat_d7:x", "sess:{...}:x"),
            ("cache_session0b0e6c1e-6f1d-4c3e-9a55-0c1f2e3d4a5b", "cache_session{...}"),
            ("sess:abcdefgh-ijklmnop", "sess:{...}"),
            ("auth:Bearer sk_live_abc", "auth:Bearer {...}"),
            ("code:KQZWPXRT:strengths", "code:{...}:strengths"),
            ("fragment.menu.0badcafe", "fragment.menu.{...}"),
            ("apikey:sesame:{café}", "apikey:{...}:{{café}}"),
        ] {
            assert_eq!(Shape::of(key, &variable_parts(key, &[])).to_string(), shape);
        }
    }

    #[test]
    fn a_text_is_found_only_where_it_is_a_whole_part() {
        let found = |key, text| places_of(key, text).map(|it| &key[it]).collect::<Vec<&str>>();
        assert_eq!(found(":1:v1:p:11:0001:a3f1", "1"), ["0001"]);
        assert_eq!(found("page:about-us", "about-us"), ["about-us"]);
        assert_eq!(found("page:about", "bout"), [""; 0]);
        assert_eq!(found("cached_dbq0123456789abcdefg", "q0123456789abcdefg").len(), 1);
    }
}
