//! A key template such as `cart:{user_id}`: parsing it, matching keys and writing them.
//!
//! Invariant: matching is linear in the key and does not depend on column types, so it gives the
//! same answer while Postgres is down. Any part may be empty.

use std::collections::BTreeSet;
use std::fmt;

use smallvec::SmallVec;

/// How many parts are tried in the search for a key's splits.
const MOST_TRIES: usize = 256;
const MAX_WIDTH: usize = 32;

pub type Captures<'a> = SmallVec<[&'a [u8]; 4]>;

#[derive(Clone, Debug, PartialEq)]
pub struct Template {
    source: String,
    prefix: String,
    placeholders: Vec<Placeholder>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Placeholder {
    pub name: String,
    /// Integers are padded with zeros to this many characters.
    pub width: usize,
    /// The literal text that follows.
    pub(super) suffix: String,
}

impl Template {
    pub fn parse(source: &str) -> Result<Self, String> {
        let mut template =
            Self { source: source.to_owned(), prefix: String::new(), placeholders: Vec::new() };
        let mut rest = source;
        while let Some(first) = rest.chars().next() {
            let escaped = rest.starts_with("{{") || rest.starts_with("}}");
            if escaped || !matches!(first, '{' | '}') {
                let last = template.placeholders.last_mut();
                last.map_or(&mut template.prefix, |last| &mut last.suffix).push(first);
                rest = &rest[first.len_utf8() + usize::from(escaped)..];
                continue;
            }
            let (inside, tail) = (rest.strip_prefix('{').and_then(|rest| rest.split_once('}')))
                .ok_or("a brace has no partner; write {{ or }} for a literal one")?;
            template.push(Placeholder::parse(inside)?)?;
            rest = tail;
        }
        if source.is_empty() {
            return Err("it is empty; write one such as \"product:{id}\"".into());
        }
        Ok(template)
    }

    fn push(&mut self, next: Placeholder) -> Result<(), String> {
        let name = &next.name;
        if self.placeholders.iter().any(|earlier| earlier.name == *name) {
            return Err(format!("{{{name}}} appears twice; use each column once"));
        }
        if self.placeholders.last().is_some_and(|last| last.suffix.is_empty()) {
            return Err(format!("{{{name}}} touches another placeholder; put a separator between"));
        }
        self.placeholders.push(next);
        Ok(())
    }

    /// The literal text before the first placeholder.
    pub fn prefix(&self) -> &[u8] {
        self.prefix.as_bytes()
    }

    pub fn placeholders(&self) -> &[Placeholder] {
        &self.placeholders
    }

    pub fn matches(&self, key: &[u8]) -> bool {
        self.walk(key, |_| ()).is_some()
    }

    /// The split in which each placeholder ends as early as it can.
    pub fn capture<'a>(&self, key: &'a [u8]) -> Option<Captures<'a>> {
        let mut captures = Captures::new();
        self.walk(key, |text| captures.push(text)).map(|()| captures)
    }

    #[inline]
    fn walk<'a>(&self, key: &'a [u8], mut found: impl FnMut(&'a [u8])) -> Option<()> {
        // Comparing with an empty string is slow, as glibc's AVX-512 memcmp stalls on its pointer.
        let mut rest = if self.prefix.is_empty() { key } else { key.strip_prefix(self.prefix())? };
        let Some((last, inner)) = self.placeholders.split_last() else {
            return rest.is_empty().then_some(());
        };
        for placeholder in inner {
            let end = memchr::memmem::find(rest, placeholder.suffix.as_bytes())?;
            found(&rest[..end]);
            rest = &rest[end + placeholder.suffix.len()..];
        }
        if !last.suffix.is_empty() {
            rest = rest.strip_suffix(last.suffix.as_bytes())?;
        }
        found(rest);
        Some(())
    }

    /// Every split of `key` whose parts `fit`, since a value can hold the text that follows it.
    /// Nothing if there are too many to try.
    pub fn splits<'a>(
        &self,
        key: &'a [u8],
        mut fits: impl FnMut(usize, &[u8]) -> bool,
    ) -> Option<Vec<Captures<'a>>> {
        let mut open =
            Vec::from_iter(key.strip_prefix(self.prefix()).map(|rest| (Captures::new(), rest)));
        let mut tries = 0;
        for (at, Placeholder { suffix, .. }) in self.placeholders.iter().enumerate() {
            let is_last = at + 1 == self.placeholders.len();
            for (parts, rest) in std::mem::take(&mut open) {
                let first = if is_last { rest.len().saturating_sub(suffix.len()) } else { 0 };
                for end in
                    (first..=rest.len()).filter(|end| rest[*end..].starts_with(suffix.as_bytes()))
                {
                    tries += 1;
                    if tries > MOST_TRIES {
                        return None;
                    }
                    if fits(at, &rest[..end]) {
                        let parts = parts.iter().copied().chain([&rest[..end]]).collect();
                        open.push((parts, &rest[end + suffix.len()..]));
                    }
                }
            }
        }
        Some(open.into_iter().filter(|(_, rest)| rest.is_empty()).map(|(parts, _)| parts).collect())
    }

    /// The punctuation that stands before its placeholders, and always `:`.
    pub fn separators(&self) -> Vec<char> {
        let literals =
            std::iter::once(&self.prefix).chain(self.placeholders.iter().map(|it| &it.suffix));
        let before = literals.take(self.placeholders.len()).filter_map(|text| text.chars().last());

        let all: BTreeSet<_> = before.filter(char::is_ascii_punctuation).chain([':']).collect();
        all.into_iter().collect()
    }

    /// Appends the key for these column values, given as Postgres prints them.
    pub fn render<V: AsRef<[u8]>>(&self, values: impl IntoIterator<Item = V>, key: &mut Vec<u8>) {
        key.extend_from_slice(self.prefix());
        for (placeholder, value) in self.placeholders.iter().zip(values) {
            let value = value.as_ref();
            let (sign, digits) = value.split_at(usize::from(value.starts_with(b"-")));
            key.extend_from_slice(sign);
            key.resize(key.len() + placeholder.width.saturating_sub(value.len()), b'0');
            key.extend_from_slice(digits);
            key.extend_from_slice(placeholder.suffix.as_bytes());
        }
    }

    /// A key of `other`'s, with no colon in any part, that this template takes too, if one is easily found.
    pub fn overlap(&self, other: &Self) -> Option<Vec<u8>> {
        let [ours, theirs] = [self, other].map(|template| template.sample("1"));
        let prefix =
            if self.prefix.len() > other.prefix.len() { self.prefix() } else { other.prefix() };
        let [our_tail, their_tail] = [&ours[self.prefix.len()..], &theirs[other.prefix.len()..]];
        let blends =
            [[prefix, our_tail, their_tail].concat(), [prefix, their_tail, our_tail].concat()];
        [ours.clone(), theirs.clone()].into_iter().chain(blends).find(|key| {
            self.matches(key) && other.capture(key).is_some_and(|it| !it.concat().contains(&b':'))
        })
    }

    /// The key with `filler` in every placeholder.
    pub fn sample(&self, filler: &str) -> Vec<u8> {
        let parts = self.placeholders.iter().flat_map(|each| [filler, &each.suffix]);
        std::iter::once(&*self.prefix).chain(parts).collect::<String>().into_bytes()
    }
}

impl Placeholder {
    fn parse(inside: &str) -> Result<Self, String> {
        let (name, width) = match inside.split_once(':') {
            None => (inside, 0),
            Some((name, format)) => {
                let width = format.trim().strip_prefix('0').and_then(|width| width.parse().ok());
                let width =
                    width.filter(|width| (1..=MAX_WIDTH).contains(width)).ok_or(format!(
                        "{{{inside}}} has an unknown format; {{{name}:08}} pads to 8 digits, \
                     and {MAX_WIDTH} is the most"
                    ))?;
                (name, width)
            }
        };
        match name.trim() {
            "" => Err("a placeholder has no name; write one such as {id}".into()),
            name => Ok(Self { name: name.to_owned(), width, suffix: String::new() }),
        }
    }
}

impl fmt::Display for Template {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.source)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn captures(template: &str, key: &str) -> Option<Vec<String>> {
        let found = Template::parse(template).unwrap().capture(key.as_bytes())?;
        Some(found.iter().map(|text| String::from_utf8_lossy(text).into()).collect())
    }

    #[test]
    fn matching() {
        assert_eq!(captures("t-{a}-{b}-{c}", "t-1--big").unwrap(), ["1", "", "big"]);
        assert_eq!(captures("{{u:{id}}}:x", "{u:7}:x").unwrap(), ["7"]);
        assert_eq!(captures("p:{slug}:v1", "p:a:v1:v1").unwrap(), ["a:v1"]);
        assert_eq!(captures("total", "total").unwrap(), [""; 0]);
        assert_eq!(captures("total", "totals"), None);
        assert_eq!(captures("p:{id}", "p:").unwrap(), [""]);
    }

    #[test]
    fn faulty_templates_are_refused() {
        for source in ["", "a{", "a}", "{}", "{a}{b}", "{a}:{a}", "{a:5}", "{a:0999}"] {
            assert!(Template::parse(source).is_err(), "{source:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::resp::seeded(2000))]

        #[test]
        fn captures_rebuild_their_key(source in "[ab:{}é]{1,9}", key in "[ab:{}é]{0,9}") {
            if let Ok(template) = Template::parse(&source)
                && let Some(captures) = template.capture(key.as_bytes())
            {
                let mut rebuilt = Vec::new();
                template.render(captures, &mut rebuilt);
                prop_assert_eq!(rebuilt, key.as_bytes());
            }
        }

        #[test]
        fn padded_integers_come_back(a: i64, b: i16) {
            let (template, mut key) = (Template::parse("k:{a}-{b:06}").unwrap(), Vec::new());
            template.render([a.to_string(), b.to_string()], &mut key);
            prop_assert_eq!(&key, &format!("k:{a}-{b:06}").into_bytes());
            let expected = [a.to_string().into_bytes(), format!("{b:06}").into_bytes()];
            let splits = template.splits(&key, |_, text| str::from_utf8(text).unwrap().parse::<i64>().is_ok()).unwrap();
            prop_assert_eq!(splits.iter().map(|it| it.to_vec()).collect::<Vec<_>>(), [expected]);
        }
    }
}
