//! Narrows the routes that a key could match, by the text before their first placeholders.
//!
//! Invariant: it gives every route whose prefix the key has, in the order of the config.

use std::collections::HashMap;
use std::sync::Arc;

use foldhash::fast::RandomState;

use super::route::Route;

/// Trying this many in turn is quicker than hashing.
const FEW: usize = 4;

pub struct PrefixIndex {
    by_first_byte: Vec<Vec<Arc<Route>>>,
    /// For each prefix, the routes that have it or a beginning of it.
    by_prefix: HashMap<Box<[u8]>, Vec<Arc<Route>>, RandomState>,
    /// Of those prefixes, longest first.
    lengths: Vec<usize>,
}

impl PrefixIndex {
    pub fn new(routes: &[Arc<Route>]) -> Self {
        let with = |fits: &dyn Fn(&[u8]) -> bool| {
            routes.iter().filter(|it| fits(it.config.key.prefix())).cloned().collect()
        };
        let prefixes = || routes.iter().map(|it| it.config.key.prefix());
        let mut lengths: Vec<_> = prefixes().map(<[u8]>::len).collect();
        lengths.sort_by(|a, b| b.cmp(a));
        lengths.dedup();
        Self {
            by_first_byte: (0..=u8::MAX)
                .map(|byte| with(&|it| it.first().is_none_or(|first| *first == byte)))
                .collect(),
            by_prefix: prefixes()
                .map(|prefix| (prefix.into(), with(&|it| prefix.starts_with(it))))
                .collect(),
            lengths,
        }
    }

    #[inline]
    pub fn candidates(&self, key: &[u8]) -> &[Arc<Route>] {
        let Some(first) = key.first() else { return &[] };
        let alike = &self.by_first_byte[usize::from(*first)];
        if alike.len() <= FEW {
            return alike;
        }
        let longest =
            self.lengths.iter().find_map(|length| self.by_prefix.get(key.get(..*length)?));
        longest.map_or(&[], Vec::as_slice)
    }
}
