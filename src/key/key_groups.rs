//! Groups keys by their shapes.
//!
//! Invariant: every key is in exactly one group, and a key that is like no other has its own.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use regex::Regex;

use super::shape::{Shape, is_uuid, variable_parts};

/// Fewer keys than this may belong to a larger group.
const SMALL: usize = 3;
/// After one prefix, more different words than this are one placeholder: if each has few keys, or whatever they have.
const MOST_RARE_WORDS: usize = 40;
const MOST_WORDS: usize = 200;
const MOST_HOSTS: usize = 200;

pub struct SeenKey<'a> {
    pub key: &'a str,
    /// Where it holds what a statement was given, or what a row has.
    pub known_parts: Vec<Range<usize>>,
}

pub struct KeyGroup {
    pub shape: Shape,
    /// Each key's position among those given, and the text of its variable parts.
    pub members: Vec<(usize, Vec<String>)>,
}

impl KeyGroup {
    pub fn placeholders(&self) -> usize {
        self.shape.0.len() - 1
    }

    fn texts(&self, at: usize) -> impl Iterator<Item = &str> + Clone {
        self.members.iter().map(move |(_, parts)| &*parts[at])
    }

    pub fn is_number(&self, at: usize) -> bool {
        self.texts(at)
            .all(|it| (1..20).contains(&it.len()) && it.bytes().all(|it| it.is_ascii_digit()))
    }

    /// The width to which a number is padded with zeros.
    pub fn padding(&self, at: usize) -> Option<usize> {
        let padded = self.texts(at).find(|it| it.len() > 1 && it.starts_with('0'));
        padded.map(str::len).filter(|_| self.is_number(at))
    }

    /// A regular expression for one placeholder, which leaves room for values that were not seen.
    pub fn pattern(&self, at: usize) -> String {
        let texts = || self.texts(at);
        let first = texts().next().unwrap_or_default();
        let length = first.chars().count();
        let is_fixed = length >= 16 && texts().all(|it| it.chars().count() == length);
        let is_hex = texts().all(|it| it.bytes().all(|it| b"0123456789abcdef".contains(&it)));
        let any = if texts().any(|it| it.contains(':')) { "." } else { "[^:]" };
        let word = first.split_inclusive(|it: char| !it.is_alphabetic()).next().unwrap_or_default();
        match () {
            () if self.is_number(at) => "[0-9]+".into(),
            () if texts().all(is_uuid) => "[0-9a-fA-F-]{36}".into(),
            () if is_hex && is_fixed => format!("[0-9a-f]{{{length}}}"),
            () if is_hex && length >= 6 => "[0-9a-f]+".into(),
            () if texts().all(|it| it.contains('@')) => format!("{any}*@{any}*"),
            () if !self.shape.has_word()
                && word.len() > 3
                && self.members.len() > 1
                && texts().all(|it| it.starts_with(word)) =>
            {
                format!("{}{any}*", regex::escape(word))
            }
            () if is_fixed
                && self.members.len() >= SMALL
                && !texts().any(|it| it.contains(['.', ':', ' '])) =>
            {
                format!("{any}{{{length}}}")
            }
            () => format!("{any}*"),
        }
    }

    /// It captures the variable parts of any key that would belong here.
    pub fn matcher(&self) -> Option<Regex> {
        let mut source = format!("^{}", regex::escape(&self.shape.0[0]));
        for (at, literal) in self.shape.0[1..].iter().enumerate() {
            source += &format!("({}){}", self.pattern(at), regex::escape(literal));
        }
        Regex::new(&(source + "$")).ok()
    }
}

/// The largest first.
pub fn group_keys(keys: &[SeenKey<'_>]) -> Vec<KeyGroup> {
    let known = parts_that_vary(keys);
    let mut parts: Vec<_> =
        keys.iter().zip(&known).map(|(it, known)| variable_parts(it.key, known)).collect();
    find_varying_words(keys, &mut parts);
    let mut by_shape = BTreeMap::<_, Vec<_>>::new();
    for (at, (SeenKey { key, .. }, parts)) in keys.iter().zip(&parts).enumerate() {
        let texts = parts.iter().map(|it| key[it.clone()].to_owned()).collect();
        by_shape.entry(Shape::of(key, parts)).or_default().push((at, texts));
    }
    let mut groups: Vec<_> =
        by_shape.into_iter().map(|(shape, members)| KeyGroup { shape, members }).collect();
    groups.sort_by_key(|group| std::cmp::Reverse(group.members.len()));
    join_strays(&mut groups, keys, &known);
    let others: Vec<_> = groups.iter_mut().flat_map(split_off_other_kinds).collect();
    groups.extend(others);
    groups.sort_by_key(|group| std::cmp::Reverse(group.members.len()));
    groups
}

/// A word of a key can equal a value by chance. It is a variable part only if other keys have other values there.
fn parts_that_vary(keys: &[SeenKey<'_>]) -> Vec<Vec<Range<usize>>> {
    let place = |key: &str, part: &Range<usize>| {
        let before = &key[..part.start];
        Shape::of(before, &variable_parts(before, &[]))
    };
    let mut texts = BTreeMap::<_, BTreeSet<_>>::new();
    for SeenKey { key, known_parts } in keys {
        for part in known_parts {
            texts.entry(place(key, part)).or_default().insert(&key[part.clone()]);
        }
    }
    let varying = |SeenKey { key, known_parts }: &SeenKey<'_>| {
        let varies = |part: &&Range<usize>| {
            let (place, is_long_tail) =
                (place(key, part), part.len() >= 16 && part.end == key.len());
            (texts[&place].len() > 1
                || is_long_tail && key[part.start..].contains(char::is_numeric))
                && (place.has_word() || is_long_tail)
        };
        known_parts.iter().filter(varies).cloned().collect()
    };
    keys.iter().map(varying).collect()
}

/// Names and slugs look like any word, and show themselves by their number.
fn find_varying_words(keys: &[SeenKey<'_>], parts: &mut [Vec<Range<usize>>]) {
    // Each entry has keys that are alike up to a place, with that place in each.
    let mut open = vec![(0..keys.len()).map(|at| (at, 0)).collect::<Vec<_>>()];
    while let Some(alike) = open.pop() {
        let mut by_word = BTreeMap::<_, Vec<_>>::new();
        for (at, from) in alike.into_iter().filter(|(at, from)| *from < keys[*at].key.len()) {
            let (key, next) = (keys[at].key, parts[at].iter().find(|it| it.end > from));
            let rest = &key[from..next.map_or(key.len(), |it| it.start.max(from))];
            let word = rest.split_inclusive(|it: char| !it.is_alphanumeric()).next();
            let end =
                word.map_or_else(|| next.map_or(key.len(), |it| it.end), |it| from + it.len());
            by_word.entry(word).or_default().push((at, from, end));
        }
        let words = by_word.len();
        let rare = by_word.values().filter(|it| it.len() < SMALL).count();
        let mut varying = Vec::new();
        for (word, members) in by_word {
            if word.is_none()
                || words <= MOST_WORDS && (rare <= MOST_RARE_WORDS || members.len() >= SMALL)
            {
                open.extend(
                    (members.len() > MOST_RARE_WORDS)
                        .then(|| members.iter().map(|(at, _, end)| (*at, *end)).collect()),
                );
                continue;
            }
            for (at, from, _) in members {
                let key = keys[at].key;
                let stops = if key[..from].ends_with('/') { &[':', '/'][..] } else { &[':'] };
                let end = key[from..].find(stops).map_or(key.len(), |it| from + it);
                parts[at].retain(|it| it.end <= from || it.start >= end);
                parts[at].push(from..end);
                parts[at] = variable_parts(key, &parts[at]);
                varying.push((at, end.max(key.ceil_char_boundary(from + 1))));
            }
        }
        open.extend((!varying.is_empty()).then_some(varying));
    }
}

/// A key joins a group that it fits, if its own is small, or if only the other has known parts.
fn join_strays(groups: &mut Vec<KeyGroup>, keys: &[SeenKey<'_>], known: &[Vec<Range<usize>>]) {
    let is_known = |group: &KeyGroup| group.members.iter().any(|(at, _)| !known[*at].is_empty());
    let is_host =
        |it: &KeyGroup| it.placeholders() > 0 && (is_known(it) || it.members.len() >= SMALL);
    let hosts = groups.iter().enumerate().filter(|(_, it)| is_host(it)).take(MOST_HOSTS);
    let mut hosts: Vec<_> =
        hosts.filter_map(|(at, it)| Some((at, is_known(it), it.matcher()?))).collect();
    hosts.sort_by_key(|(at, ..)| std::cmp::Reverse(groups[*at].shape.0.concat().len()));
    for own in 0..groups.len() {
        // A key with no variable part is a name, unless statements have shown that such names vary.
        let is_name = groups[own].placeholders() == 0;
        if is_known(&groups[own]) {
            continue;
        }
        let (size, literal) = (groups[own].members.len(), groups[own].shape.0.concat().len());
        let suits = |(at, is_known, _): &&(usize, bool, Regex)| {
            *at != own
                && if *is_known {
                    size < SMALL || groups[*at].shape.0.concat().len() <= literal
                } else {
                    size < SMALL && !is_name
                }
        };
        let suited: Vec<_> = hosts.iter().filter(suits).collect();
        for member in std::mem::take(&mut groups[own].members) {
            let found = suited.iter().find_map(|(at, _, matcher)| {
                let parts = matcher.captures(keys[member.0].key)?;
                Some((*at, parts.iter().skip(1).flatten().map(|it| it.as_str().into()).collect()))
            });
            let (to, parts) = found.unwrap_or((own, member.1));
            groups[to].members.push((member.0, parts));
        }
    }
    groups.retain(|group| !group.members.is_empty());
}

/// A last placeholder that takes any text also takes `about-us.lock`, and a session's id.
fn split_off_other_kinds(group: &mut KeyGroup) -> Vec<KeyGroup> {
    if group.shape.0.last().is_some_and(|it| !it.is_empty()) || group.placeholders() == 0 {
        return Vec::new();
    }
    let texts: BTreeSet<_> = group.texts(group.placeholders() - 1).map(str::to_owned).collect();
    // A kind is a word after another member's text, or the length of a token.
    let kind = |(_, parts): &(usize, Vec<String>)| {
        let text = parts.last()?;
        let base = text.trim_end_matches(char::is_alphabetic).strip_suffix(['.', '_', '-', '/']);
        let is_token = text.len() >= 20
            && text.contains(char::is_uppercase)
            && text.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_".contains(&it));
        match base.filter(|it| texts.contains(*it)) {
            Some(base) => Some((text[base.len()..].to_owned(), 0)),
            None => is_token.then(|| (String::new(), text.len())),
        }
    };
    let mut kinds = BTreeMap::<_, Vec<_>>::new();
    let size = group.members.len();
    group.members.drain(..).for_each(|it| kinds.entry(kind(&it)).or_default().push(it));
    let has_plain = kinds.get(&None).is_some_and(|it| it.len() >= SMALL.max(size / 10));
    let mut others = Vec::new();
    for (kind, mut members) in kinds {
        let Some((suffix, _)) = kind.filter(|_| has_plain && members.len() >= SMALL) else {
            group.members.append(&mut members);
            continue;
        };
        for text in members.iter_mut().filter_map(|(_, parts)| parts.last_mut()) {
            text.truncate(text.len() - suffix.len());
        }
        let mut shape = group.shape.clone();
        shape.0[group.placeholders()] = suffix;
        others.push(KeyGroup { shape, members });
    }
    others
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::key::places_of;

    fn shapes(keys: impl IntoIterator<Item = String>, known: &[&str]) -> Vec<String> {
        let keys = Vec::from_iter(keys);
        let known_in = |key| known.iter().flat_map(|it| places_of(key, it)).collect();
        let seen: Vec<_> =
            keys.iter().map(|key| SeenKey { key, known_parts: known_in(key) }).collect();
        let groups = group_keys(&seen);
        assert_eq!(groups.iter().map(|it| it.members.len()).sum::<usize>(), keys.len());
        groups.iter().map(|it| it.shape.to_string()).collect()
    }

    fn word(n: usize) -> String {
        [n / 26 % 26, n % 26, 23].map(|it| char::from(b'a' + it as u8)).iter().collect()
    }

    #[test]
    fn many_words_in_one_place_are_a_placeholder() {
        let pages = (0..120).map(|n| format!("page:{}-{}:body", word(n), word(n + 7)));
        let others = (0..9).map(|n| format!("page:list:{n}")).chain([":1:menu".into()]);
        assert_eq!(
            shapes(pages.chain(others), &[]),
            ["page:{...}:body", "page:list:{...}", ":1:menu"]
        );
    }

    #[test]
    fn a_known_part_counts_only_if_it_varies() {
        let keys = ["page:about-us", "page:jobs", "page:top-10", "site:menu"].map(String::from);
        assert_eq!(
            shapes(keys, &["about-us", "jobs", "menu", "page"]),
            ["page:{...}", "site:menu"]
        );
    }

    #[test]
    fn random_text_with_punctuation_stays_in_one_group() {
        let mut chance = fastrand::Rng::with_seed(3);
        let letters: Vec<_> =
            ('a'..='z').chain('A'..='Z').chain('0'..='9').chain(['-', '_']).collect();
        let mut id = || (0..32).filter_map(|_| chance.choice(&letters)).collect::<String>();
        assert_eq!(shapes((0..30).map(|_| format!("sess:{}", id())), &[]), ["sess:{...}"]);
    }
}
