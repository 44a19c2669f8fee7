//! The words by which a key says that it is no cache.
//!
//! Invariant: deleting what is not a cache loses data, so such a word is enough to keep a route out.

use crate::key::Shape;

const NEVER_CACHES: [&str; 15] = [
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
    "totp",
    "2fa",
    "mfa",
    "idempotency",
];
/// A table of jobs or of carts can be cached like any other.
const SELDOM_CACHES: [&str; 13] = [
    "token",
    "reset",
    "draft",
    "cart",
    "basket",
    "attempt",
    "failure",
    "limit",
    "rate",
    "job",
    "pending",
    "verification",
    "counter",
];

/// Why they may be the only copy. Some words are excused if they are in the `sql` of the keys' own rows.
pub fn doubt_by_name(shape: &Shape, sql: &str) -> Option<String> {
    let singular = |word: &str| word.strip_suffix('s').unwrap_or(word).to_owned();
    let excused: Vec<_> = words(sql).iter().map(|it| singular(it)).collect();
    let says_state = |word: &String| {
        let singular = singular(word);
        [word, &singular].iter().any(|it| NEVER_CACHES.contains(&it.as_str()))
            || singular.ends_with("session")
            || SELDOM_CACHES.contains(&singular.as_str()) && !excused.contains(&singular)
    };
    let text = shape.0.join(" ");
    let with_digits = text.split(|it: char| !it.is_alphanumeric()).map(str::to_lowercase);
    let word = words(&text).into_iter().chain(with_digits).find(says_state)?;
    Some(format!("\"{word}\" suggests that they cannot be rebuilt"))
}

/// In lower case. A capital after a small letter begins a new one.
pub fn words(text: &str) -> Vec<String> {
    let letters = Vec::from_iter(text.chars());
    let is_one_word = |a: &char, b: &char| {
        a.is_alphabetic() && b.is_alphabetic() && !(a.is_lowercase() && b.is_uppercase())
    };
    let words = letters.chunk_by(is_one_word).filter(|it| it[0].is_alphabetic());
    words.map(|it| String::from_iter(it).to_lowercase()).collect()
}
