//! What a write does to its keys, and where its TTL is.
//!
//! Invariant: options are read as Redis reads them, so an argument never passes for one.

use std::time::Duration;

use super::words::{NameBuffer, option};
use crate::cache::Effect;
use crate::config::Jitter;
use crate::resp::{self, Request};

/// Longer than this is as good as forever, and adding to it might overflow.
const LONGEST_JITTERED: i64 = 1 << 40;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WriteOp {
    pub effect: Effect,
    pub(super) form: Form,
    ttl: Ttl,
    pub(super) gives_value: bool,
    /// Whether Redis is known to take its options.
    pub(super) is_plain: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Form {
    Set,
    Setex,
    Setnx,
    Mset,
    Msetex { keys: u32 },
    Expire,
    Delete,
    Field(FieldWrite),
    To(Destination),
}

/// A command that changes some fields of a hash.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FieldWrite {
    Plain,
    /// It gives a 64-bit integer.
    Sum,
    /// It may give a field a TTL.
    Expiring,
}

/// Where a command writes without `COMMAND` saying so.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Destination {
    Store,
    Moved,
    Copied,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ttl {
    None,
    /// The word at this position, in units of so many milliseconds.
    Span {
        at: u32,
        unit: u16,
    },
    /// A moment, or the TTL that the key has.
    Other,
}

impl WriteOp {
    pub(super) const SETNX: Self = Self::new(Effect::Add, Form::Setnx);
    pub(super) const MSET: Self = Self::new(Effect::Set, Form::Mset);
    pub(super) const HSET: Self =
        Self { is_plain: false, ..Self::new(Effect::SetIf, Form::Field(FieldWrite::Plain)) };
    pub(super) const DELETE: Self = Self::new(Effect::Delete, Form::Delete);

    pub(super) const GETDEL: Self = Self { gives_value: true, ..Self::DELETE };

    const fn new(effect: Effect, form: Form) -> Self {
        Self { effect, form, ttl: Ttl::None, gives_value: false, is_plain: true }
    }

    #[inline]
    pub(super) fn set(request: &Request) -> Self {
        Self::new(Effect::Set, Form::Set).with_options(request, 3)
    }

    pub(super) fn setex(unit: u16) -> Self {
        Self { ttl: Ttl::Span { at: 2, unit }, ..Self::new(Effect::Set, Form::Setex) }
    }

    pub(super) fn msetex(request: &Request) -> Option<Self> {
        let keys = u32::try_from(resp::integer(request.word(1))?).ok()?;
        let first_option = 2 + 2 * keys as usize;
        (keys > 0 && first_option <= request.word_count()).then(|| {
            Self::new(Effect::Set, Form::Msetex { keys }).with_options(request, first_option)
        })
    }

    pub(super) fn expire(request: &Request, unit: Option<u16>) -> Self {
        let ttl = unit.map_or(Ttl::Other, |unit| Ttl::Span { at: 2, unit });
        Self { ttl, is_plain: request.word_count() <= 3, ..Self::new(Effect::Expire, Form::Expire) }
    }

    pub(super) fn getex(request: &Request) -> Self {
        let Self { ttl, .. } = Self::MSET.with_options(request, 2);
        Self { ttl, gives_value: true, is_plain: false, ..Self::new(Effect::Expire, Form::Expire) }
    }

    pub(super) fn field(kind: FieldWrite) -> Self {
        Self::new(Effect::Other, Form::Field(kind))
    }

    pub(super) fn to(destination: Destination) -> Self {
        Self::new(Effect::Other, Form::To(destination))
    }

    /// Those of `SET`, from the word at `first`.
    #[inline]
    fn with_options(mut self, request: &Request, first: usize) -> Self {
        if request.word_count() == first {
            return self;
        }
        let mut words = (0..).zip(request.words()).skip(first);
        while let Some((at, word)) = words.next() {
            let ttl = match option(word, &mut NameBuffer::default()) {
                b"ex" => Ttl::Span { at: at + 1, unit: 1000 },
                b"px" => Ttl::Span { at: at + 1, unit: 1 },
                b"exat" | b"pxat" => Ttl::Other,
                other => {
                    match other {
                        b"nx" => self.effect = Effect::Add,
                        b"get" => (self.gives_value, self.is_plain) = (true, false),
                        b"keepttl" => self.set_ttl(Ttl::Other),
                        _ => (self.effect, self.is_plain) = (Effect::SetIf, false),
                    }
                    // `IFEQ` and its like take a value, which could be any word.
                    if other.starts_with(b"if") {
                        words.next();
                    }
                    continue;
                }
            };
            self.set_ttl(ttl);
            self.is_plain &= words.next().and_then(|(_, word)| resp::integer(word)) > Some(0);
        }
        self
    }

    fn set_ttl(&mut self, ttl: Ttl) {
        self.is_plain &= std::mem::replace(&mut self.ttl, ttl) == Ttl::None;
    }

    /// Whether it is sure to leave no key.
    pub fn deletes(self, request: &Request) -> bool {
        let has_no_time = || resp::integer(request.word(2)).is_some_and(|it| it <= 0);
        self.effect == Effect::Delete || self.form == Form::Expire && has_no_time()
    }

    pub fn field_write(self) -> Option<FieldWrite> {
        if let Form::Field(kind) = self.form { Some(kind) } else { None }
    }

    /// The TTL that it gives, if that is a span.
    #[inline]
    pub fn span(self, request: &Request) -> Option<Duration> {
        let Ttl::Span { at, unit } = self.ttl else { return None };
        let count = u64::try_from(resp::integer(request.word(at as usize))?).ok()?;
        Some(Duration::from_millis(count.saturating_mul(unit.into())))
    }

    /// How long its value lasts, if it stores one under one key whatever was there.
    #[inline]
    pub fn life_of_plain_set(self, request: &Request) -> Option<Duration> {
        let is_plain_set = matches!(self.form, Form::Set | Form::Setex)
            && self.effect == Effect::Set
            && self.is_plain;
        match self.ttl {
            _ if !is_plain_set => None,
            Ttl::None => Some(Duration::MAX),
            _ => self.span(request),
        }
    }

    /// A TTL only grows. One that Redis would refuse, or that is a moment, is left as it is.
    pub fn add_jitter(self, request: &mut Request, jitter: Jitter) {
        let Ttl::Span { at, unit } = self.ttl else { return };
        let ttl = resp::integer(request.word(at as usize))
            .filter(|ttl| (1..LONGEST_JITTERED).contains(ttl));
        let (Some(ttl), unit) = (ttl.map(i64::cast_unsigned), u64::from(unit)) else { return };
        let extra = jitter.draw(Duration::from_millis(ttl * unit)).as_millis() as u64;
        let (spread, mut words) =
            ((ttl + (extra + unit / 2) / unit).to_string(), Vec::from_iter(request.words()));
        words[at as usize] = spread.as_bytes();
        *request = Request::new(&words);
    }

    /// The database and the key of `SORT ... STORE`, `MOVE` or `COPY ... DB`.
    pub fn unlisted_destination(self, db: u32, request: &Request) -> Option<(u32, &[u8])> {
        let database = |word: &[u8]| u32::try_from(resp::integer(word)?).ok();
        match self.form {
            Form::To(Destination::Store) => Some((db, last_option(request, 2, b"store")?)),
            Form::To(Destination::Moved) => Some((database(request.word(2))?, request.word(1))),
            Form::To(Destination::Copied) => {
                Some((database(last_option(request, 3, b"db")?)?, request.word(2)))
            }
            _ => None,
        }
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proxy::command::Command;

    fn parsed(text: &str) -> (WriteOp, Request) {
        let request = Request::new(&text.split(' ').collect::<Vec<_>>());
        (Command::parse(&request).write(&request).unwrap(), request)
    }

    #[test]
    fn only_a_relative_ttl_is_spread() {
        let spread = |text: &str| {
            let (op, mut request) = parsed(text);
            op.add_jitter(&mut request, Jitter::Fixed(Duration::from_secs(1 << 30)));
            request != parsed(text).1
        };
        assert_eq!(
            [
                "SET k v nx ex 5",
                "PSETEX k 5 v",
                "EXPIRE k 5",
                "GETEX k PX 5",
                "MSETEX 1 k v EX\0 5"
            ]
            .map(spread),
            [true; 5]
        );
        assert_eq!(
            ["SET k EX 5", "SET k v EXAT 5", "EXPIRE k 0", "SET k v EX", "SET k v IFEQ ex 5"]
                .map(spread),
            [false; 5]
        );
    }

    #[test]
    fn a_set_is_plain_only_if_its_value_and_its_life_are_certain() {
        let life = |text: &str| {
            let (op, request) = parsed(text);
            op.life_of_plain_set(&request).map(|it| it.as_secs())
        };
        assert_eq!(
            ["SET k v", "SET k v px 9000", "SETEX k 7 v"].map(life),
            [u64::MAX, 9, 7].map(Some)
        );
        assert_eq!(
            ["SET k v NX", "SET k v KEEPTTL", "SET k v EX 1 EX 9", "SETEX k -1 v", "MSET k v"]
                .map(life),
            [None; 5]
        );
    }
}
