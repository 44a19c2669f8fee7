//! The Redis Stream through which sidecars hear of changes, in format 1.
//!
//! An entry has `prev`, the id of the entry before it; `head`, a JSON `Head`; and one field for
//! each changed key, named by the key's database. Readers skip what they do not know.
//!
//! Invariant: an entry is appended only after its keys have left Redis, and a leader's only
//! while its term is the latest and its last entry is still there.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};

use crate::cache::{Cache, RoutedKey};
use crate::redis::{CALLS_AT_ONCE, Client, Failure, Script};
use crate::resp::{self, Request, Value};

const KEYS_PER_ENTRY: usize = 128;
const PAGE: usize = 128;
const UNFOLLOWED: &str = "unfollowed:";

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Head {
    /// Every change up to here has been invalidated and listed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub position: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub beat: Option<Beat>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub resigned: bool,
    /// Its keys are ones that clients wrote, and need not have rows.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub announced: bool,
    /// A client emptied or swapped some database.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub flushed: bool,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub swapped: BTreeSet<u32>,
}

/// The leader's heartbeat, sent after it has checked that Redis has not gone back in time.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Beat {
    pub ledger: Ledger,
    pub lag_ms: Option<u64>,
    pub retained_wal: u64,
    pub durable: bool,
    /// The id of the Postgres server that it follows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub server: Option<String>,
    /// Why each of the leader's routes that has no cover has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uncovered: Option<BTreeMap<String, String>>,
    /// Why it gives no lag.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trouble: Option<String>,
}

/// What one leader leaves for the next.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Ledger {
    pub lineage: String,
    /// The routes, by name, that are followed and owe no purge.
    pub covers: BTreeMap<String, Cover>,
    /// The slots that hold marks.
    pub marks: Vec<u16>,
    /// When Postgres last recovered from a crash.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recovery: Option<String>,
}

impl Ledger {
    pub fn timeline(&self) -> Option<u32> {
        let (source, timeline) = self.lineage.rsplit_once(':')?;
        u32::from_str_radix(timeline, if source.starts_with("outbox") { 16 } else { 10 }).ok()
    }
}

/// What a new leader finds in Redis. With no ledger, it is the very first.
pub struct Inheritance {
    pub ledger: Option<Ledger>,
    /// The routes that have been served with no feed.
    pub unfollowed: Vec<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Cover {
    /// The fingerprint of the route's settings.
    pub route: String,
    #[serde(flatten)]
    pub basis: Basis,
    /// Changes with each purge.
    pub epoch: u32,
}

/// Fingerprints of a route's tables, and of whatever else its SQL uses.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Basis {
    pub catalog: String,
    /// A leader may not know it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub definitions: Option<String>,
}

impl Basis {
    pub fn differs_from(&self, other: &Self) -> bool {
        let both = self.definitions.as_ref().zip(other.definitions.as_ref());
        self.catalog != other.catalog || both.is_some_and(|(ours, theirs)| ours != theirs)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub struct EntryId(u64, u64);

impl EntryId {
    fn parse(text: &[u8]) -> Option<Self> {
        let (time, sequence) = str::from_utf8(text).ok()?.split_once('-')?;
        Some(Self(time.parse().ok()?, sequence.parse().ok()?))
    }
}

pub struct Entry {
    pub id: EntryId,
    pub previous: Option<EntryId>,
    pub head: Head,
    pub keys: Vec<(u32, Bytes)>,
}

pub struct Page {
    pub entries: Vec<Entry>,
    pub is_last: bool,
}

#[derive(PartialEq)]
pub enum Appended {
    Yes,
    Deposed,
    /// The state is gone: Redis was flushed, or evicted it.
    Forgotten,
    /// The leader's last entry is gone: Redis went back in time.
    Undone,
}

pub struct Journal {
    cache: Arc<Cache>,
    redis: Client,
    stream: Vec<u8>,
    state: Vec<u8>,
    append: Script,
    claim: Script,
    /// The id of the last entry appended from here, or nothing.
    own_tail: RefCell<Bytes>,
}

impl Journal {
    pub fn new(cache: &Arc<Cache>, redis: &Client) -> Self {
        Self {
            stream: cache.keyspace.feed("stream"),
            state: cache.keyspace.feed("state"),
            append: Script::new(include_str!("lua/append.lua")),
            claim: Script::new(include_str!("lua/claim.lua")),
            own_tail: RefCell::default(),
            cache: cache.clone(),
            redis: redis.clone(),
        }
    }

    pub async fn claim(&self, term: &str) -> Result<Inheritance, Failure> {
        let state = self.redis.eval(&self.claim, &[&self.state], &[term.as_bytes()]).await?;
        let unfollowed = state
            .items()
            .iter()
            .step_by(2)
            .filter_map(|field| field.text().strip_prefix(UNFOLLOWED.as_bytes()));
        let ledger = Some(state.field("ledger")).filter(|ledger| **ledger != Value::Nil);
        Ok(Inheritance {
            // One that cannot be read covers nothing, but still shows an earlier run.
            ledger: ledger.map(|ledger| serde_json::from_slice(ledger.text()).unwrap_or_default()),
            unfollowed: unfollowed.map(|name| String::from_utf8_lossy(name).into_owned()).collect(),
        })
    }

    /// For a leader that has made good whatever its earlier entries stood for.
    pub fn start_afresh(&self) {
        self.own_tail.take();
    }

    /// What the last leader left, if there has been one.
    pub async fn ledger(&self) -> Result<Option<Ledger>, Failure> {
        let stored = self.redis.call(&[b"HGET", &self.state, b"ledger"]).await?;
        Ok((stored != Value::Nil)
            .then(|| serde_json::from_slice(stored.text()).unwrap_or_default()))
    }

    pub async fn is_deposed(&self, term: &str) -> Result<bool, Failure> {
        let latest = self.redis.call(&[b"HGET", &self.state, b"term"]).await?;
        Ok(latest != Value::Nil && latest.text() != term.as_bytes())
    }

    /// Records that a route is being filled with no feed, so that the first feed purges it.
    pub async fn note_unfollowed(&self, name: &str) -> Result<(), Failure> {
        self.redis
            .call(&[b"HSET", &self.state, format!("{UNFOLLOWED}{name}").as_bytes(), b""])
            .await
            .map(drop)
    }

    /// Appends `keys`, with `head` on the last entry. Without a term, it is an announcement.
    pub async fn append(
        &self,
        term: Option<&str>,
        keys: &[RoutedKey],
        head: &Head,
    ) -> Result<Appended, Failure> {
        let (early, last) =
            keys.split_at(keys.len().saturating_sub(1) / KEYS_PER_ENTRY * KEYS_PER_ENTRY);
        let no_head = Head { announced: head.announced, ..Head::default() };
        for together in early.chunks(KEYS_PER_ENTRY * CALLS_AT_ONCE) {
            let entries =
                together.chunks(KEYS_PER_ENTRY).map(|keys| self.append_one(term, keys, &no_head));
            if let Some(refusal) =
                try_join_all(entries).await?.into_iter().find(|outcome| *outcome != Appended::Yes)
            {
                return Ok(refusal);
            }
        }
        self.append_one(term, last, head).await
    }

    async fn append_one(
        &self,
        term: Option<&str>,
        keys: &[RoutedKey],
        head: &Head,
    ) -> Result<Appended, Failure> {
        let ledger = head
            .beat
            .as_ref()
            .and_then(|beat| serde_json::to_vec(&beat.ledger).ok())
            .unwrap_or_default();
        let head = serde_json::to_vec(head).unwrap_or_default();
        let (own_tail, author) = (self.own_tail.borrow().clone(), term.unwrap_or_default());
        let databases: Vec<_> =
            keys.iter().map(|it| self.cache.routes[it.route].config.db.to_string()).collect();
        let fields = databases.iter().zip(keys).flat_map(|(db, it)| [db.as_bytes(), &it.key]);
        let arguments: Vec<&[u8]> = [author.as_bytes(), &ledger, &own_tail, b"head", &head]
            .into_iter()
            .chain(fields)
            .collect();
        let names: [&[u8]; 2] = [&self.stream, &self.state];
        let names = &names[..1 + usize::from(term.is_some())];
        Ok(match self.redis.eval(&self.append, names, &arguments).await? {
            Value::Text(id) => {
                self.own_tail.replace(Bytes::copy_from_slice(&id));
                Appended::Yes
            }
            refusal => match refusal.integer() {
                Some(0) => Appended::Deposed,
                Some(-2) => Appended::Undone,
                _ => Appended::Forgotten,
            },
        })
    }

    /// The id of the newest entry.
    pub async fn tail(&self) -> Result<EntryId, Failure> {
        let newest =
            self.redis.call(&[b"XREVRANGE", &self.stream, b"+", b"-", b"COUNT", b"1"]).await?;
        Ok(newest.items().first().and_then(entry).map(|entry| entry.id).unwrap_or_default())
    }

    /// The entries after `cursor`. It blocks its connection for up to `wait` if there are none.
    pub async fn read(&self, cursor: EntryId, wait: Duration) -> Result<Page, Failure> {
        let [count, wait, cursor] = [
            PAGE.to_string(),
            wait.as_millis().max(1).to_string(),
            format!("{}-{}", cursor.0, cursor.1),
        ];
        let words = [
            b"XREAD",
            &b"COUNT"[..],
            count.as_bytes(),
            b"BLOCK",
            wait.as_bytes(),
            b"STREAMS",
            &self.stream,
            cursor.as_bytes(),
        ];
        let reply = self.redis.raw(Some(&self.stream), Request::new(&words)).await?;
        if resp::is_error(&reply) {
            return Err(Failure::Error(resp::error_text(&reply).into()));
        }
        let streams = Value::decode(&reply);
        let listed = streams
            .items()
            .first()
            .and_then(|stream| stream.items().get(1))
            .map_or(&[][..], Value::items);
        Ok(Page {
            entries: listed.iter().filter_map(entry).collect(),
            is_last: listed.len() < PAGE,
        })
    }
}

fn entry(value: &Value) -> Option<Entry> {
    let [id, fields] = value.items() else { return None };
    let key = |pair: &[Value]| match pair {
        [db, Value::Text(key)] => Some((db.integer()?.try_into().ok()?, key.clone())),
        _ => None,
    };
    Some(Entry {
        id: EntryId::parse(id.text())?,
        previous: EntryId::parse(fields.field("prev").text()),
        head: serde_json::from_slice(fields.field("head").text()).unwrap_or_default(),
        keys: fields.items().chunks(2).filter_map(key).collect(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_one_is_fixed_and_tolerates_additions() {
        let stored = r#"{"position":7,"beat":{"ledger":{"lineage":"1:1","covers":{"p:{id}":{"route":"a","catalog":"b","epoch":3}},"marks":[0]},"lag_ms":2,"retained_wal":9,"durable":true}}"#;
        let newer = stored.replace(r#""durable""#, r#""later":[],"durable""#);
        let head: Head = serde_json::from_str(&newer).unwrap();
        assert_eq!(serde_json::to_string(&head).unwrap(), stored);
    }
}
