//! Redis's patterns, as `SCAN` and ACLs take them. Invariant: they match bytes, not characters.

use std::collections::BTreeSet;

use regex::bytes::{Regex, RegexBuilder};

/// Longer patterns are left to Redis, since each takes time to compile.
const LONGEST: usize = 256;

/// `text` as a pattern that matches only itself.
pub fn glob_escaped(text: &[u8]) -> Vec<u8> {
    let escape = |byte: &u8| b"*?[]\\".contains(byte).then_some(b'\\');
    text.iter().flat_map(|byte| escape(byte).into_iter().chain([*byte])).collect()
}

/// Matches whatever starts with one of `prefixes`, and more, since a pattern has no "or".
pub fn glob_of_any<P: AsRef<[u8]>>(prefixes: &[P]) -> Vec<u8> {
    let shortest = prefixes.iter().map(|it| it.as_ref().len()).min().unwrap_or(0);
    let position = |at: usize| {
        let bytes: BTreeSet<_> = prefixes.iter().map(|it| it.as_ref()[at]).collect();
        match Vec::from_iter(bytes) {
            only if only.len() == 1 => glob_escaped(&only),
            several => {
                let escaped = several.into_iter().flat_map(|byte| [b'\\', byte]);
                [b'['].into_iter().chain(escaped).chain([b']']).collect()
            }
        }
    };
    (0..shortest).flat_map(position).chain([b'*']).collect()
}

/// Nothing for a pattern that is very long, or whose brackets Redis would have to guess at.
pub fn glob_matcher(pattern: &[u8]) -> Option<Regex> {
    let (mut regex, mut in_class) = (String::from("^"), false);
    let mut bytes = pattern.get(..LONGEST).map_or(Some(pattern), |_| None)?.iter().peekable();
    while let Some(byte) = bytes.next() {
        match (byte, in_class) {
            (b'*', false) => regex.push_str(".*"),
            (b'?', false) => regex.push('.'),
            (b'[', false) => {
                regex.push_str(if bytes.next_if_eq(&&b'^').is_some() { "[^" } else { "[" });
                in_class = true;
            }
            (b']', true) if !regex.ends_with(['[', '^', '-']) => {
                regex.push(']');
                in_class = false;
            }
            (b']', true) => return None,
            (b'-', true) if !regex.ends_with('-') => regex.push('-'),
            (b'\\', _) => regex.push_str(&format!("\\x{:02x}", bytes.next().unwrap_or(byte))),
            _ => regex.push_str(&format!("\\x{byte:02x}")),
        }
    }
    RegexBuilder::new(&(regex + "$")).unicode(false).dot_matches_new_line(true).build().ok()
}
