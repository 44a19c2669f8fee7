//! Puts the stored spelling of a key in place of the client's.
//!
//! Invariant: nothing is written under a spelling that a change would not delete.

use crate::cache::RouteTable;
use crate::resp::Request;

/// The request with the stored spelling for each of `keys`, which are some of its own words.
/// Nothing if they all have that spelling.
pub fn respelt<'a>(
    routes: &RouteTable,
    db: u32,
    request: &'a Request,
    keys: impl IntoIterator<Item = &'a [u8]>,
) -> Option<Request> {
    let stored =
        |key: &[u8]| Some((key.as_ptr(), routes.canonical_spelling(routes.find(db, key)?, key)?));
    let stored: std::collections::HashMap<_, _> = keys.into_iter().filter_map(stored).collect();
    let word = |word: &'a [u8]| stored.get(&word.as_ptr()).map_or(word, Vec::as_slice);
    (!stored.is_empty()).then(|| Request::new(&request.words().map(word).collect::<Vec<_>>()))
}
