//! Why keys that match a table may still not be a cache of it. It does no I/O.
//!
//! Invariant: deleting what is not a cache loses data, so any doubt keeps a route out of the file.

use super::key_groups::KeyGroup;
use super::table_match::{TableMatch, words};
use crate::cli::encoding::Encoding;

const NOT_CACHES: [&str; 17] = [
    "lock",
    "mutex",
    "semaphore",
    "session",
    "token",
    "otp",
    "reset",
    "idempotency",
    "draft",
    "cart",
    "throttle",
    "limit",
    "nonce",
    "queue",
    "job",
    "pending",
    "verification",
];

pub fn doubt(
    group: &KeyGroup,
    found: &TableMatch,
    encoding: Encoding,
    expires: bool,
) -> Option<String> {
    let literals = group.literals();
    let is_state = |word: &String| NOT_CACHES.contains(&word.strip_suffix('s').unwrap_or(word));
    if !expires {
        return Some("they have no TTL, so they may be the only copy".into());
    }
    if let Some(word) = words(&literals).into_iter().find(is_state) {
        return Some(format!("\"{word}\" suggests that they cannot be rebuilt"));
    }
    if encoding == Encoding::Other {
        return Some("plain text may be a lock or a flag".into());
    }
    if !words(literals.rsplit(' ').next().unwrap_or_default()).is_empty() {
        return Some("the words after the id suggest other tables, or no row at all".into());
    }
    found.rival.as_ref().map(|rival| format!("{rival} fits them as well"))
}
