//! The keys that commands write without `COMMAND` saying where.
//!
//! Invariant: options are read as Redis reads them, so an argument never passes for one.

use crate::proxy::verb::{NameBuffer, lowered, option};
use crate::resp::{self, Request};

/// The database and the key of `SORT ... STORE`, `MOVE` or `COPY ... DB`.
pub fn unlisted_destination(db: u32, request: &Request) -> Option<(u32, &[u8])> {
    let database = |word: &[u8]| u32::try_from(resp::integer(word)?).ok();
    match lowered(request.word(0), &mut NameBuffer::default()) {
        b"sort" => Some((db, last_option(request, 2, b"store")?)),
        b"move" => Some((database(request.word(2))?, request.word(1))),
        b"copy" => Some((database(last_option(request, 3, b"db")?)?, request.word(2))),
        _ => None,
    }
}

fn last_option<'a>(request: &'a Request, first: usize, wanted: &[u8]) -> Option<&'a [u8]> {
    let (mut words, mut found) = (request.words().skip(first), None);
    while let Some(word) = words.next() {
        match option(word, &mut NameBuffer::default()) {
            name if name == wanted => found = words.next(),
            b"by" | b"get" => drop(words.next()),
            _ => {}
        }
    }
    found
}
