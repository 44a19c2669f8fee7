//! A route's `except`: patterns, as Redis's `KEYS` takes them, for keys that are never the route's.
//!
//! Invariant: they match bytes, not characters, and a whole key.

use regex::bytes::Regex;

use super::glob_matcher;

#[derive(Clone, Debug, Default)]
pub struct Except {
    globs: Vec<String>,
    matchers: Vec<Regex>,
}

impl Except {
    pub fn new(globs: Vec<String>) -> Result<Self, String> {
        let matcher = |glob: &String| {
            glob_matcher(glob.as_bytes()).ok_or_else(|| format!("{glob:?} is too long, or its brackets do not pair; write one such as \"session:*\""))
        };
        Ok(Self { matchers: globs.iter().map(matcher).collect::<Result<_, _>>()?, globs })
    }

    pub fn globs(&self) -> &[String] {
        &self.globs
    }

    #[inline]
    pub fn takes(&self, key: &[u8]) -> bool {
        self.matchers.iter().any(|it| it.is_match(key))
    }
}

impl PartialEq for Except {
    fn eq(&self, other: &Self) -> bool {
        self.globs == other.globs
    }
}
