//! Runs the real scripts of `src/cache/client_loaded/lua/` against the model of Redis, in the
//! version of Lua that Redis has.
//!
//! Invariant: a command that a script sends, and that is not modelled here, is a panic.

use std::time::{Duration, Instant};

use bytes::Bytes;
use mlua::{Function, Lua, LuaSerdeExt, MultiValue, Value as LuaValue, Variadic};
use snowshed::cache::{RecordCall, RecordScript, Route};
use snowshed::resp::Value;
use strum::VariantArray;

use crate::redis_model::{RedisModel, Strings};

/// Redis's clock at the start of a run, in ms.
const EPOCH: u64 = 1_800_000_000_000;
const NO_TTL: Duration = Duration::from_hours(24);

pub struct Scripts {
    lua: Lua,
    /// One for each of `RecordScript::VARIANTS`.
    compiled: Vec<Function>,
}

/// What a script that is running can see.
struct Server {
    redis: RedisModel,
    began: Instant,
    now: Instant,
    /// No two readings of the clock are the same.
    last_microsecond: u64,
}

impl Scripts {
    pub fn new(began: Instant) -> Self {
        let lua = Lua::new();
        lua.set_app_data(Server {
            redis: RedisModel::default(),
            began,
            now: began,
            last_microsecond: 0,
        });
        add_libraries(&lua).unwrap();
        let compile = |it: &RecordScript| {
            lua.load(it.source().replace("#!lua", "--"))
                .set_name(format!("{it:?}"))
                .into_function()
                .unwrap()
        };
        Self { compiled: RecordScript::VARIANTS.iter().map(compile).collect(), lua }
    }

    pub fn run(
        &self,
        redis: &mut RedisModel,
        now: Instant,
        route: &Route,
        key: &[u8],
        call: &RecordCall<'_>,
    ) -> Value {
        let (lua, opening) = (&self.lua, RecordCall::opening(&route.config));
        let swap = |redis: &mut RedisModel| {
            let mut server = lua.app_data_mut::<Server>().unwrap();
            server.now = now;
            std::mem::swap(&mut server.redis, redis);
        };
        let list = |words: Vec<&[u8]>| {
            lua.create_sequence_from(words.iter().map(|it| lua.create_string(it).unwrap())).unwrap()
        };
        lua.globals()
            .set("KEYS", list(vec![key, &[b"lease:", key].concat(), &[b"record:", key].concat()]))
            .unwrap();
        lua.globals()
            .set("ARGV", list(opening.iter().map(|it| &it[..]).chain(call.arguments()).collect()))
            .unwrap();
        swap(redis);
        let answers = self.compiled[call.script as usize].call(()).unwrap();
        swap(redis);
        reply(answers).items().first().cloned().unwrap_or(Value::Nil)
    }
}

fn add_libraries(lua: &Lua) -> mlua::Result<()> {
    let call = lua.create_function(|lua, words: Variadic<mlua::BString>| {
        let words: Vec<&[u8]> = words.iter().map(|it| &it[..]).collect();
        let value = lua.app_data_mut::<Server>().unwrap().run(&words);
        to_lua(lua, value)
    })?;
    let sha1 =
        lua.create_function(|_, text: mlua::BString| Ok(sha1_smol::Sha1::from(text).hexdigest()))?;
    let allows = lua.create_function(|_, _: MultiValue| Ok(true))?;
    let redis =
        [("call", call.clone()), ("pcall", call), ("sha1hex", sha1), ("acl_check_cmd", allows)];
    lua.globals().set("redis", lua.create_table_from(redis)?)?;

    let encode =
        lua.create_function(|_, value: LuaValue| Ok(serde_json::to_string(&value).unwrap()))?;
    let decode = lua.create_function(|lua, text: String| {
        lua.to_value(&serde_json::from_str::<serde_json::Value>(&text).unwrap())
    })?;
    lua.globals().set("cjson", lua.create_table_from([("encode", encode), ("decode", decode)])?)?;

    let unpack = lua.create_function(
        |lua, (format, packed, from): (String, mlua::BString, Option<usize>)| {
            let (mut at, mut values) = (from.unwrap_or(1) - 1, MultiValue::new());
            for letter in format.chars().skip(1) {
                let (value, length) = if letter == 'd' {
                    (
                        LuaValue::Number(f64::from_le_bytes(
                            packed[at..at + 8].try_into().unwrap(),
                        )),
                        8,
                    )
                } else {
                    let text = packed[at..].split(|byte| *byte == 0).next().unwrap();
                    (LuaValue::String(lua.create_string(text)?), text.len() + 1)
                };
                values.push_back(value);
                at += length;
            }
            values.push_back(LuaValue::Number(at as f64 + 1.0));
            Ok(values)
        },
    )?;
    lua.globals().set("struct", lua.create_table_from([("unpack", unpack)])?)
}

impl Server {
    fn run(&mut self, words: &[&[u8]]) -> Value {
        let number = |word: &[u8]| str::from_utf8(word).unwrap().parse().unwrap();
        let (began, now) = (self.began, self.now);
        let (after, at) = (
            |word| now + Duration::from_millis(number(word)),
            |word| began + Duration::from_millis(number(word) - EPOCH),
        );
        let text = |value: Option<&Bytes>| value.cloned().map_or(Value::Nil, Value::Text);
        if let [b"TIME"] = words {
            self.last_microsecond =
                (self.last_microsecond + 1).max(EPOCH * 1000 + (now - began).as_micros() as u64);
            let parts = [self.last_microsecond / 1_000_000, self.last_microsecond % 1_000_000];
            return Value::List(parts.map(|it| Value::Text(it.to_string().into())).into());
        }
        let (strings, key) = self.find(words[1]);
        strings
            .0
            .extract_if(
                Bytes::copy_from_slice(key)..=Bytes::copy_from_slice(key),
                |_, (_, until)| *until <= now,
            )
            .count();
        let until = strings.0.get_mut(key).map(|(_, until)| until);
        match (words[0], &words[2..]) {
            (b"GET", []) => text(strings.get(key, now)),
            (b"MGET", []) => Value::List(vec![text(strings.get(key, now))]),
            (b"EXISTS", []) => Value::Integer(until.is_some().into()),
            (b"DEL" | b"UNLINK", []) => Value::Integer(strings.0.remove(key).is_some().into()),
            (b"PTTL" | b"pttl", []) => {
                Value::Integer(until.map_or(-2, |until| (*until - now).as_millis() as i64))
            }
            (b"PEXPIRE", [time]) => {
                Value::Integer(until.map(|until| *until = after(time)).is_some().into())
            }
            (b"PEXPIREAT", [time]) => {
                Value::Integer(until.map(|until| *until = at(time)).is_some().into())
            }
            (b"SET", [_, b"NX", ..]) if until.is_some() => Value::Nil,
            (b"SET", [value, b"NX", options @ ..] | [value, options @ ..]) => {
                let until = match options {
                    [b"PX", time, ..] => after(time),
                    [b"PXAT", time] => at(time),
                    [b"KEEPTTL"] => until.map_or(now + NO_TTL, |until| *until),
                    _ => panic!("{words:?}"),
                };
                strings
                    .0
                    .insert(Bytes::copy_from_slice(key), (Bytes::copy_from_slice(value), until));
                Value::Text("OK".into())
            }
            _ => panic!("{words:?}"),
        }
    }

    fn find<'a>(&mut self, name: &'a [u8]) -> (&mut Strings, &'a [u8]) {
        match (name.strip_prefix(b"lease:"), name.strip_prefix(b"record:")) {
            (Some(key), _) => (&mut self.redis.leases, key),
            (_, Some(key)) => (&mut self.redis.records, key),
            _ => (&mut self.redis.values, name),
        }
    }
}

fn to_lua(lua: &Lua, value: Value) -> mlua::Result<LuaValue> {
    Ok(match value {
        Value::Integer(number) => LuaValue::Number(number as f64),
        Value::Text(text) => LuaValue::String(lua.create_string(text)?),
        Value::List(items) => LuaValue::Table(
            lua.create_sequence_from(items.into_iter().map(|it| to_lua(lua, it).unwrap()))?,
        ),
        Value::Nil | Value::Error(_) => LuaValue::Boolean(false),
    })
}

fn reply(value: LuaValue) -> Value {
    match value {
        LuaValue::Integer(number) => Value::Integer(number),
        LuaValue::String(text) => Value::Text(Bytes::copy_from_slice(&text.as_bytes())),
        LuaValue::Table(items) => {
            Value::List(items.sequence_values().map(|it| reply(it.unwrap())).collect())
        }
        _ => Value::Nil,
    }
}
