//! The commands that read a hash, answered from a whole row.
//!
//! Invariant: a request counts as one only if Redis would take its arguments, and the answer is
//! one that Redis could give if it held the row.

use std::collections::HashMap;

use bytes::Bytes;

use super::words::{NameBuffer, lowered};
use crate::cache::hash_fields;
use crate::key::glob_matcher;
use crate::resp::{self, Protocol, Request};

/// A negative count repeats fields, and so could make a reply of any size.
const MOST_REPEATS: i64 = 1024;
/// How much larger than its row a reply may grow by repeating fields.
const MOST_REPEATED_BYTES: usize = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum HashRead {
    All,
    Get,
    Mget,
    Exists,
    Strlen,
    Keys,
    Values,
    Len,
    Random,
    /// From cursor 0.
    Scan,
}

type Field<'a> = (&'a [u8], &'a [u8]);

impl HashRead {
    pub fn of(name: &[u8], request: &Request) -> Option<Self> {
        let has_count =
            || resp::integer(request.word(2)).is_some_and(|count| count >= -MOST_REPEATS);
        Some(match (name, request.word_count()) {
            (b"hgetall", 2) => Self::All,
            (b"hget", 3) => Self::Get,
            (b"hmget", 3..) => Self::Mget,
            (b"hexists", 3) => Self::Exists,
            (b"hstrlen", 3) => Self::Strlen,
            (b"hkeys", 2) => Self::Keys,
            (b"hvals", 2) => Self::Values,
            (b"hlen", 2) => Self::Len,
            (b"hrandfield", 2) => Self::Random,
            (b"hrandfield", 3) if has_count() => Self::Random,
            (b"hrandfield", 4)
                if has_count() && request.word(3).eq_ignore_ascii_case(b"withvalues") =>
            {
                Self::Random
            }
            (b"hscan", 3..) if request.word(2) == b"0" && ScanOptions::of(request).is_some() => {
                Self::Scan
            }
            _ => return None,
        })
    }

    pub fn has_known_pattern(scan: &Request) -> bool {
        ScanOptions::of(scan).and_then(|it| it.pattern).is_none_or(|it| glob_matcher(it).is_some())
    }

    /// Whether Redis's reply shows that the key is there. If not, a field may be all that it lacks.
    pub fn is_hit(self, frame: &[u8]) -> bool {
        match self {
            Self::Mget => resp::elements(frame).is_some_and(|mut all| !all.all(resp::is_nil)),
            Self::Scan => frame != b"*2\r\n$1\r\n0\r\n*0\r\n",
            _ => !resp::is_nil(frame) && !matches!(frame, b":0\r\n" | b"*0\r\n" | b"%0\r\n"),
        }
    }

    /// `row` is empty for a key that does not exist.
    pub fn answer(self, request: &Request, row: &[u8], protocol: Protocol) -> Bytes {
        let fields = hash_fields(row);
        let content = |name: &[u8]| fields.iter().find(|(it, _)| *it == name).map(|(_, it)| *it);
        let or_nil = |text: Option<&[u8]>| text.map_or_else(|| protocol.nil(), resp::bulk);
        let number = |count: usize| resp::number(count as i64);
        match self {
            Self::All => protocol.map(&fields),
            Self::Get => or_nil(content(request.word(2))),
            Self::Mget => {
                let by_name: HashMap<_, _> = fields.iter().copied().collect();
                let asked = || request.words().skip(2).map(|name| by_name.get(name).copied());
                refusal(asked().flatten(), row)
                    .unwrap_or_else(|| resp::array(&asked().map(or_nil).collect::<Vec<_>>()))
            }
            Self::Exists => number(content(request.word(2)).iter().count()),
            Self::Strlen => number(content(request.word(2)).map_or(0, <[u8]>::len)),
            Self::Keys => names(&fields),
            Self::Values => resp::command(&fields.iter().map(|(_, it)| it).collect::<Vec<_>>()),
            Self::Len => number(fields.len()),
            Self::Random => match resp::integer(request.word(2)) {
                None => or_nil(fastrand::choice(&fields).map(|(name, _)| *name)),
                Some(count) => random_fields(row, count, request.word_count() == 4, protocol),
            },
            Self::Scan => ScanOptions::of(request).unwrap_or_default().only_page(fields),
        }
    }
}

fn refusal<'a>(parts: impl Iterator<Item = &'a [u8]>, row: &[u8]) -> Option<Bytes> {
    let is_too_large = parts.map(<[u8]>::len).sum::<usize>() > row.len() + MOST_REPEATED_BYTES;
    is_too_large.then(|| {
        resp::error("ERR", "the reply would repeat over 16 MiB of fields; ask for each once")
    })
}

fn names(fields: &[Field<'_>]) -> Bytes {
    resp::command(&fields.iter().map(|(name, _)| name).collect::<Vec<_>>())
}

fn random_fields(row: &[u8], count: i64, with_values: bool, protocol: Protocol) -> Bytes {
    let mut fields = hash_fields(row);
    fastrand::shuffle(&mut fields);
    let chosen: Vec<_> = match usize::try_from(count) {
        Ok(count) => fields.into_iter().take(count).collect(),
        Err(_) => (count..0).filter_map(|_| fastrand::choice(&fields).copied()).collect(),
    };
    let contents = chosen.iter().filter(|_| with_values).map(|(_, content)| *content);
    if let Some(refusal) = refusal(contents.chain(chosen.iter().map(|(name, _)| *name)), row) {
        return refusal;
    }
    match protocol {
        _ if !with_values => names(&chosen),
        Protocol::Resp2 => protocol.map(&chosen),
        Protocol::Resp3 => resp::array(
            &chosen.iter().map(|(name, it)| resp::command(&[name, it])).collect::<Vec<_>>(),
        ),
    }
}

#[derive(Default)]
struct ScanOptions<'a> {
    pattern: Option<&'a [u8]>,
    has_no_values: bool,
}

impl<'a> ScanOptions<'a> {
    fn of(request: &'a Request) -> Option<Self> {
        let (mut options, mut words) = (Self::default(), request.words().skip(3));
        while let Some(word) = words.next() {
            match lowered(word, &mut NameBuffer::default()) {
                b"match" => options.pattern = Some(words.next()?),
                b"count" => drop(resp::integer(words.next()?).filter(|count| *count > 0)?),
                b"novalues" => options.has_no_values = true,
                _ => return None,
            }
        }
        Some(options)
    }

    fn only_page(&self, mut fields: Vec<Field<'_>>) -> Bytes {
        if let Some(pattern) = self.pattern.and_then(glob_matcher) {
            fields.retain(|(name, _)| pattern.is_match(name));
        }
        let page = if self.has_no_values { names(&fields) } else { Protocol::Resp2.map(&fields) };
        resp::array(&[resp::bulk(b"0"), page])
    }
}
