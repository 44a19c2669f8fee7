//! Tells from its first bytes how an application encoded a value.
//!
//! Invariant: nothing of a value is kept but the name of its encoding.

use std::collections::BTreeMap;

use futures_util::future::try_join_all;
use serde::de::IgnoredAny;

use crate::redis::{Client, Failure};

const KEYV_START: &[u8] = b"{\"value\":";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Encoding {
    /// With its protocol.
    Pickle(u8),
    /// The same after a `!`, as Flask-Caching stores it.
    Cachelib(u8),
    Marshal,
    Php,
    Igbinary,
    Keyv,
    Java,
    Compressed,
    Json,
    Number,
    /// Text, or bytes of no known kind.
    Other,
    NotAString,
}

impl Encoding {
    pub fn of(start: &[u8]) -> Self {
        match start {
            [0x80, protocol @ 2..=5, ..] => Self::Pickle(*protocol),
            [b'!', 0x80, protocol @ 2..=5, ..] => Self::Cachelib(*protocol),
            [4, 8, ..] | [0, 4, 8, ..] | [0, 0x11, ..] => Self::Marshal,
            [b'a' | b'O' | b's' | b'i' | b'd' | b'b' | b'C', b':', b'0'..=b'9' | b'-', ..]
            | b"N;" => Self::Php,
            [0, 0, 0, 2, ..] => Self::Igbinary,
            [0xac, 0xed, 0, 5, ..] => Self::Java,
            [0x1f, 0x8b, ..]
            | [0x78, 0x9c | 0xda | 1, ..]
            | [0x28, 0xb5, 0x2f, 0xfd, ..]
            | [1, 0x78, 0x9c, ..] => Self::Compressed,
            _ if is_keyv_envelope(start) => Self::Keyv,
            [b'{' | b'[' | b'"', ..] => Self::Json,
            _ if str::from_utf8(start).is_ok_and(|text| text.parse::<f64>().is_ok()) => {
                Self::Number
            }
            _ => Self::Other,
        }
    }

    /// The commonest among these keys, of those that still exist.
    pub async fn commonest(
        redis: &Client,
        keys: &[impl AsRef<[u8]>],
    ) -> Result<Option<Self>, Failure> {
        let of_key = async |key: &[u8]| {
            let mut value = redis.call(&[b"GETRANGE", key, b"0", b"31"]).await;
            let needs_all = match &value {
                Ok(start) => start.text().starts_with(KEYV_START),
                Err(failure) => failure.has_code("NOPERM"),
            };
            if needs_all {
                value = redis.call(&[b"GET", key]).await;
            }
            match value {
                Err(failure) if failure.has_code("WRONGTYPE") => Ok(Some(Self::NotAString)),
                value => value.map(|value| Self::of_any(value.text())),
            }
        };
        let found = try_join_all(keys.iter().map(|key| of_key(key.as_ref()))).await?;
        let mut found: Vec<_> = found.into_iter().flatten().collect();
        found.sort();
        Ok(found.chunk_by(|a, b| a == b).max_by_key(|run| run.len()).map(|run| run[0]))
    }

    fn of_any(start: &[u8]) -> Option<Self> {
        (!start.is_empty()).then(|| Self::of(start))
    }

    /// Whether an application that stores it would fail on any other.
    pub fn is_a_frameworks(self) -> bool {
        self < Self::Json
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Pickle(_) => "Python pickles",
            Self::Cachelib(_) => "cachelib's pickles",
            Self::Marshal => "Ruby's Marshal",
            Self::Php => "PHP's serialize",
            Self::Igbinary => "PHP's igbinary",
            Self::Keyv => "keyv's JSON envelopes",
            Self::Java => "serialized Java objects",
            Self::Compressed => "compressed values",
            Self::Json => "JSON",
            Self::Number => "numbers",
            Self::Other => "text or bytes",
            Self::NotAString => "hashes, lists or other types than strings",
        }
    }

    /// The setting `absent` for its null, where that is the same in every application.
    pub fn null(self) -> Option<String> {
        match self {
            Self::Pickle(protocol) => Some(format!("{{ hex = \"80{protocol:02x}4e2e\" }}")),
            Self::Cachelib(protocol) => Some(format!("{{ hex = \"2180{protocol:02x}4e2e\" }}")),
            Self::Keyv => Some("'{\"value\":null}'".into()),
            _ => None,
        }
    }
}

/// A row's first column may be called `value` too, but a row has others.
fn is_keyv_envelope(value: &[u8]) -> bool {
    let fields = || serde_json::from_slice::<BTreeMap<String, IgnoredAny>>(value);
    value.starts_with(KEYV_START)
        && fields().is_ok_and(|it| it.keys().all(|name| name == "value" || name == "expires"))
}
