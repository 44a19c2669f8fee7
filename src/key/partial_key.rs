//! The keys of a route that have certain values in some placeholders, and anything in the others.
//!
//! Invariant: its numbers are stored, so the same parts give the same ones in every release. Two
//! that share a digest only match too much.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::template::{Captures, Template};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PartialKey {
    /// A bit for each placeholder that has a value. Any after the first 32 is taken to have none.
    pub given: u32,
    digest: u64,
}

impl PartialKey {
    pub const EVERY_KEY: Self = Self { given: 0, digest: 0 };

    /// `parts` are spelt as in a key.
    pub fn new<V: AsRef<[u8]>>(template: &Template, parts: &[Option<V>]) -> Self {
        let bits = parts.iter().zip(0..u32::BITS).map(|(it, at)| u32::from(it.is_some()) << at);
        let parts: Captures<'_> =
            parts.iter().map(|it| it.as_ref().map_or(&[][..], V::as_ref)).collect();
        Self::of_parts(template, bits.sum(), &parts)
    }

    /// Those with these placeholders given that `key` matches. None if it can be split in too many ways to tell.
    pub fn of_key(template: &Template, given: u32, key: &[u8]) -> Option<SmallVec<[Self; 1]>> {
        let splits = template.splits(key, |_, _| true)?;
        Some(splits.iter().map(|parts| Self::of_parts(template, given, parts)).collect())
    }

    pub fn to_bytes(self) -> [u8; 16] {
        (u128::from(self.given) << 64 | u128::from(self.digest)).to_be_bytes()
    }

    fn of_parts(template: &Template, given: u32, parts: &[&[u8]]) -> Self {
        if given == 0 {
            return Self::EVERY_KEY;
        }
        let is_given = |at: u32| given.checked_shr(at).is_some_and(|bits| bits & 1 == 1);
        let mut text = Vec::new();
        template.render(
            parts.iter().zip(0..).map(|(it, at)| if is_given(at) { *it } else { &[] }),
            &mut text,
        );
        let digest = sha1_smol::Sha1::from(text).digest().bytes();
        Self { given, digest: u64::from_be_bytes(std::array::from_fn(|at| digest[at])) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_matches_by_any_of_its_splits() {
        let template = Template::parse("k-{slug}-{page:03}").unwrap();
        let matches = |parts: [Option<&str>; 2], key: &str| {
            let partial = PartialKey::new(&template, &parts);
            PartialKey::of_key(&template, partial.given, key.as_bytes()).unwrap().contains(&partial)
        };
        assert!(
            matches([Some("a-b"), None], "k-a-b-001") && matches([None, Some("1")], "k-a-b-001")
        );
        assert!(matches([None, None], "k-a-001") && !matches([Some("a"), None], "k-ab-001"));
    }

    #[test]
    fn its_stored_form_is_fixed() {
        let partial = PartialKey::new(&Template::parse("k:{a}:{b}").unwrap(), &[Some("7"), None]);
        assert_eq!(
            serde_json::to_string(&partial).unwrap(),
            r#"{"given":1,"digest":9286872943069688597}"#
        );
    }
}
