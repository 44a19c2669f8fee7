//! Takes apart, key by key, the commands with which applications fill keys.
//!
//! Invariant: the parts, run in order, do what the whole would, and their replies make its reply.

use bytes::Bytes;

use super::write_op::{Form, WriteOp};
use crate::cache::{Effect, Write};
use crate::resp::{self, Protocol, Request, Value};

/// More words than any valid command has for one key.
const MOST_WORDS: usize = 12;
/// Lua passes only some thousands of arguments.
const MOST_HASH_WORDS: usize = 2002;

impl WriteOp {
    /// Whether it is such a command. The methods below are only for those.
    pub fn is_fill(self, request: &Request) -> bool {
        match self.form {
            Form::Set | Form::Setex | Form::Setnx | Form::Expire => {
                request.word_count() <= MOST_WORDS
            }
            Form::Mset => true,
            // With a condition, it stores all of its keys or none.
            Form::Msetex { .. } => self.is_plain && self.effect == Effect::Set,
            Form::Field(_) => {
                self.effect.is_fill() && (4..=MOST_HASH_WORDS).contains(&request.word_count())
            }
            Form::Delete | Form::To(_) => false,
        }
    }

    /// Whether Redis 7.0 lacks it.
    pub fn is_new(self) -> bool {
        matches!(self.form, Form::Msetex { .. })
    }

    pub fn is_write_only(self) -> bool {
        !self.gives_value
    }

    pub fn keys(self, request: &Request) -> impl Iterator<Item = &[u8]> {
        let (first, step, most) = match self.form {
            Form::Mset => (1, 2, usize::MAX),
            Form::Msetex { keys } => (2, 2, keys as usize),
            _ => (1, 1, 1),
        };
        request.words().skip(first).step_by(step).take(most)
    }

    /// The value for each of its keys, where it stores strings.
    pub fn values(self, request: &Request) -> impl Iterator<Item = &[u8]> {
        request
            .words()
            .skip(if matches!(self.form, Form::Setex | Form::Msetex { .. }) { 3 } else { 2 })
            .step_by(2)
    }

    /// One for each key, which is its second word.
    pub fn writes(self, request: &Request) -> Vec<Write> {
        let words: Vec<_> = request.words().map(|word| request.frame().slice_ref(word)).collect();
        let (name, pairs, options) = match self.form {
            Form::Mset => (words[0].clone(), &words[1..], &[][..]),
            Form::Msetex { keys } => {
                let (pairs, options) = words[2..].split_at(2 * keys as usize);
                (Bytes::from_static(b"SET"), pairs, options)
            }
            _ => return vec![Write { effect: self.effect, words }],
        };
        let write = |pair| Write {
            effect: self.effect,
            words: [std::slice::from_ref(&name), pair, options].concat(),
        };
        pairs.chunks(2).map(write).collect()
    }

    fn value_position(self) -> Option<usize> {
        match self.form {
            Form::Expire => None,
            Form::Setex | Form::Field(_) => Some(3),
            _ => Some(2),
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
        let has_time = matches!(self.form, Form::Setex | Form::Expire) && request.word_count() > 2;
        self.is_plain && (!has_time || resp::integer(request.word(2)) > Some(0))
    }

    /// The value that one of its writes stores.
    pub fn value(self, write: &Write) -> Option<&Bytes> {
        write.words.get(self.value_position()?)
    }

    /// What Redis would say to one of its writes.
    pub fn reply_without_redis(self, had_value: bool) -> Value {
        match self.form {
            Form::Set if self.effect == Effect::Add && had_value => Value::Nil,
            Form::Setnx => Value::Integer(i64::from(!had_value)),
            Form::Expire => Value::Integer(i64::from(had_value)),
            _ => Value::Text("OK".into()),
        }
    }

    /// The reply to the whole, from those to its writes.
    pub fn reply(self, parts: &[Value], protocol: Protocol) -> Bytes {
        match parts.iter().find(|part| matches!(part, Value::Error(_))).or(parts.first()) {
            Some(Value::Error(said)) => format!("-{said}\r\n").into(),
            Some(Value::Integer(number)) => resp::number(*number),
            Some(Value::Text(_)) if matches!(self.form, Form::Msetex { .. }) => resp::number(1),
            Some(Value::Text(value)) if self.gives_value => resp::bulk(value),
            Some(Value::Text(_)) => Bytes::from_static(b"+OK\r\n"),
            _ => protocol.nil(),
        }
    }
}
