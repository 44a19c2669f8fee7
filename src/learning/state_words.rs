//! The words by which a key says that it is no cache.
//!
//! Invariant: deleting what is not a cache loses data, so such a word is enough to keep a route out.

use crate::key::Shape;

const NEVER_CACHES: [&str; 12] = [
    "session",
    "sess",
    "sid",
    "lock",
    "mutex",
    "semaphore",
    "queue",
    "throttle",
    "ratelimit",
    "nonce",
    "otp",
    "idempotency",
];
/// A table of jobs or of carts can be cached like any other.
const SELDOM_CACHES: [&str; 10] = [
    "token",
    "reset",
    "draft",
    "cart",
    "limit",
    "rate",
    "job",
    "pending",
    "verification",
    "counter",
];

/// Why they may be the only copy. A key that is `backed_by_a_row` is doubted for fewer words.
pub fn doubt_by_name(shape: &Shape, is_backed_by_a_row: bool) -> Option<String> {
    let says_state = |word: &String| {
        let singular = word.strip_suffix('s').unwrap_or(word);
        [word, singular].iter().any(|it| NEVER_CACHES.contains(it))
            || singular.ends_with("session")
            || !is_backed_by_a_row && SELDOM_CACHES.contains(&singular)
    };
    let word = words(&shape.0.join(" ")).into_iter().find(says_state)?;
    Some(format!("\"{word}\" suggests that they cannot be rebuilt"))
}

/// In lower case.
pub fn words(text: &str) -> Vec<String> {
    let words = text.split(|it: char| !it.is_alphabetic()).filter(|word| !word.is_empty());
    words.map(str::to_lowercase).collect()
}
