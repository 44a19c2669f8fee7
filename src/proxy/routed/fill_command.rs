//! The commands with which applications fill keys, taken apart key by key.
//!
//! Invariant: the parts, run in order, do what the whole would, and their replies make its reply.

use std::time::Duration;

use bytes::Bytes;

use super::jitter::ttl_position;
use crate::cache::{Effect, Write};
use crate::proxy::verb::{NameBuffer, lowered, option};
use crate::resp::{self, Protocol, Request, Value};

/// More words than any valid form has, `MSET` and `DEL` aside.
const MOST_WORDS: usize = 12;

/// What a request does to each key that it writes, and how it answers.
#[derive(Clone, Copy, PartialEq)]
pub struct FillCommand {
    pub effect: Effect,
    form: Form,
    gives_value: bool,
    /// Whether Redis is known to take its options, so that it can be answered without Redis.
    is_plain: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Set,
    Setex,
    Setnx,
    Mset,
    Expire,
    Del,
}

impl FillCommand {
    pub fn of(request: &Request) -> Option<Self> {
        let mut buffer = NameBuffer::default();
        let (name, count) = (lowered(request.word(0), &mut buffer), request.word_count());
        let (effect, form) = match (name, count) {
            (b"set", 3..=MOST_WORDS) => return Some(Self::of_set(request)),
            (b"setex" | b"psetex", 4) => (Effect::Set, Form::Setex),
            (b"setnx", 3) => (Effect::Add, Form::Setnx),
            (b"mset", 3..) if count % 2 == 1 => (Effect::Set, Form::Mset),
            (b"expire" | b"pexpire" | b"expireat" | b"pexpireat", 3..=MOST_WORDS)
            | (b"persist", 2)
            | (b"getex", 2..=MOST_WORDS) => (Effect::Expire, Form::Expire),
            (b"del" | b"unlink", 2..) => (Effect::Delete, Form::Del),
            _ => return None,
        };
        let gives_value = name == b"getex";
        let is_plain = form != Form::Expire || !gives_value && count <= 3;
        Some(Self { effect, form, gives_value, is_plain })
    }

    fn of_set(request: &Request) -> Self {
        let mut set =
            Self { effect: Effect::Set, form: Form::Set, gives_value: false, is_plain: true };
        let mut words = request.words().skip(3);
        while let Some(word) = words.next() {
            match option(word, &mut NameBuffer::default()) {
                b"nx" => set.effect = Effect::Add,
                b"get" => (set.gives_value, set.is_plain) = (true, false),
                b"keepttl" => {}
                b"ex" | b"px" | b"exat" | b"pxat" => {
                    set.is_plain &= words.next().and_then(resp::integer) > Some(0)
                }
                other => {
                    // `IFEQ` and its like take a value, which could be any word.
                    if other != b"xx" {
                        words.next();
                    }
                    (set.effect, set.is_plain) = (Effect::SetIf, false);
                }
            }
        }
        set
    }

    pub fn keys(self, request: &Request) -> impl Iterator<Item = &[u8]> {
        let (step, most) = match self.form {
            Form::Mset => (2, usize::MAX),
            Form::Del => (1, usize::MAX),
            _ => (1, 1),
        };
        request.words().skip(1).step_by(step).take(most)
    }

    /// One for each key, which is its second word.
    pub fn writes(self, request: &Request) -> impl Iterator<Item = Write> {
        let width = match self.form {
            Form::Mset => 2,
            Form::Del => 1,
            _ => request.word_count() - 1,
        };
        let mut words = request.words();
        let name = words.next();
        (0..(request.word_count() - 1) / width).map(move |_| {
            let part = name.into_iter().chain(words.by_ref().take(width));
            let words = part.map(|word| request.frame().slice_ref(word)).collect();
            Write { effect: self.effect, words }
        })
    }

    fn value_position(self) -> Option<usize> {
        match self.form {
            Form::Set | Form::Setnx | Form::Mset => Some(2),
            Form::Setex => Some(3),
            Form::Expire | Form::Del => None,
        }
    }

    /// A request that needs the same permissions as one of its writes, and carries no value.
    pub fn without_value(self, write: &Write) -> Request {
        let words = write.words.iter().enumerate();
        let kept =
            words.map(|(at, word)| if Some(at) == self.value_position() { &[][..] } else { word });
        Request::new(&kept.collect::<Vec<_>>())
    }

    /// Whether it can be answered while Redis is down.
    pub fn needs_no_redis(self, request: &Request) -> bool {
        let has_time = |at: usize| resp::integer(request.word(at)) > Some(0);
        self.is_plain
            && match self.form {
                Form::Setex => has_time(2),
                Form::Expire => request.word_count() == 2 || has_time(2),
                _ => true,
            }
    }

    /// The value that one of its writes stores, and for how long if it gives a span.
    pub fn value(self, write: &Write) -> Option<(Bytes, Option<Duration>)> {
        let value = write.words.get(self.value_position()?)?.clone();
        let request = self.without_value(write);
        let ttl = ttl_position(&request).and_then(|(at, unit)| {
            let ttl = u64::try_from(resp::integer(request.word(at))?).ok()?;
            Some(Duration::from_millis(ttl.saturating_mul(unit)))
        });
        Some((value, ttl))
    }

    /// What Redis would say to one of its writes.
    pub fn reply_without_redis(self, had_value: bool) -> Value {
        match self.form {
            Form::Set if self.effect == Effect::Add && had_value => Value::Nil,
            Form::Set | Form::Setex | Form::Mset => Value::Text("OK".into()),
            Form::Setnx => Value::Integer(i64::from(!had_value)),
            Form::Expire | Form::Del => Value::Integer(i64::from(had_value)),
        }
    }

    /// The reply to the whole, from those to its writes.
    pub fn reply(self, parts: &[Value], protocol: Protocol) -> Bytes {
        match parts.iter().find(|part| matches!(part, Value::Error(_))).or(parts.first()) {
            Some(Value::Error(said)) => format!("-{said}\r\n").into(),
            Some(Value::Integer(_)) => {
                format!(":{}\r\n", parts.iter().filter_map(Value::integer).sum::<i64>()).into()
            }
            Some(Value::Text(value)) if self.gives_value => resp::bulk(value),
            Some(Value::Text(_)) => Bytes::from_static(b"+OK\r\n"),
            _ => protocol.nil(),
        }
    }
}
