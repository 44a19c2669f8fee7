//! Appends to and reads the Redis Stream through which sidecars hear of changes.
//!
//! Invariant: an entry is appended only after its keys have left Redis, and a leader's only
//! while its term is the latest and its last entry is still there.

use std::time::Duration;

use futures_util::future::try_join_all;

use super::format::{Appended, Author, EntryId, Head, LeaderState, Page, StreamEntry};
use crate::cache::{Cache, RoutedKey};
use crate::redis::{CALLS_AT_ONCE, Client, Failure, Script};
use crate::resp::{self, Request, Value};

const KEYS_PER_ENTRY: usize = 128;
const PAGE: usize = 128;

pub struct ChangeStream {
    redis: Client,
    stream: Vec<u8>,
    state: Vec<u8>,
    append: Script,
    claim: Script,
}

impl ChangeStream {
    pub fn new(cache: &Cache, redis: &Client) -> Self {
        Self {
            stream: cache.keyspace.feed("stream"),
            state: cache.keyspace.feed("state"),
            append: Script::new(include_str!("lua/append.lua")),
            claim: Script::new(include_str!("lua/claim.lua")),
            redis: redis.clone(),
        }
    }

    /// Makes this term the latest, and gives what the last leader left.
    pub async fn claim(&self, term: &str) -> Result<Option<LeaderState>, Failure> {
        let state = self.redis.eval(&self.claim, &[&self.state], &[term.as_bytes()]).await?;
        Ok(ledger(state.field("ledger")))
    }

    /// What the last leader left, if there has been one.
    pub async fn leader_state(&self) -> Result<Option<LeaderState>, Failure> {
        Ok(ledger(&self.redis.call(&[b"HGET", &self.state, b"ledger"]).await?))
    }

    pub async fn latest_term(&self) -> Result<Option<String>, Failure> {
        let latest = self.redis.call(&[b"HGET", &self.state, b"term"]).await?;
        Ok((latest != Value::Nil).then(|| String::from_utf8_lossy(latest.text()).into()))
    }

    /// Appends `keys`, with `head` on the last entry. With no author, it is an announcement.
    pub async fn append(
        &self,
        author: Option<&Author>,
        keys: &[RoutedKey],
        head: &Head,
    ) -> Result<Appended, Failure> {
        let (early, last) =
            keys.split_at(keys.len().saturating_sub(1) / KEYS_PER_ENTRY * KEYS_PER_ENTRY);
        let no_head =
            Head { announced: head.announced, outlived: head.outlived, ..Head::default() };
        let mut author = author.cloned();
        for together in early.chunks(KEYS_PER_ENTRY * CALLS_AT_ONCE) {
            let entries = together
                .chunks(KEYS_PER_ENTRY)
                .map(|keys| self.append_one(author.as_ref(), keys, &no_head));
            for outcome in try_join_all(entries).await? {
                let Appended::Yes(id) = outcome else { return Ok(outcome) };
                author = author.map(|author| Author { last_entry: Some(id), ..author });
            }
        }
        self.append_one(author.as_ref(), last, head).await
    }

    async fn append_one(
        &self,
        author: Option<&Author>,
        keys: &[RoutedKey],
        head: &Head,
    ) -> Result<Appended, Failure> {
        let ledger = head
            .beat
            .as_ref()
            .and_then(|beat| serde_json::to_vec(&beat.state).ok())
            .unwrap_or_default();
        let head = serde_json::to_vec(head).unwrap_or_default();
        let term = author.map_or("", |author| &author.term);
        let last_entry =
            author.and_then(|it| it.last_entry).map(|id| id.to_string()).unwrap_or_default();
        let databases: Vec<_> = keys.iter().map(|it| it.route.config.db.to_string()).collect();
        let fields = databases.iter().zip(keys).flat_map(|(db, it)| [db.as_bytes(), &it.key]);
        let arguments: Vec<&[u8]> =
            [term.as_bytes(), &ledger, last_entry.as_bytes(), b"head", &head]
                .into_iter()
                .chain(fields)
                .collect();
        let names: [&[u8]; 2] = [&self.stream, &self.state];
        let names = &names[..1 + usize::from(author.is_some())];
        let reply = self.redis.eval(&self.append, names, &arguments).await?;
        Ok(match (EntryId::parse(reply.text()), reply.integer()) {
            (Some(id), _) => Appended::Yes(id),
            (_, Some(0)) => Appended::Deposed,
            (_, Some(-2)) => Appended::Undone,
            _ => Appended::Forgotten,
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
        let [count, wait, cursor] =
            [PAGE.to_string(), wait.as_millis().max(1).to_string(), cursor.to_string()];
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

fn entry(value: &Value) -> Option<StreamEntry> {
    let [id, fields] = value.items() else { return None };
    let key = |pair: &[Value]| match pair {
        [db, Value::Text(key)] => Some((db.integer()?.try_into().ok()?, key.clone())),
        _ => None,
    };
    Some(StreamEntry {
        id: EntryId::parse(id.text())?,
        previous: EntryId::parse(fields.field("prev").text()),
        head: serde_json::from_slice(fields.field("head").text()).unwrap_or_default(),
        keys: fields.items().chunks(2).filter_map(key).collect(),
    })
}

/// One that cannot be read covers nothing.
fn ledger(stored: &Value) -> Option<LeaderState> {
    (*stored != Value::Nil).then(|| serde_json::from_slice(stored.text()).unwrap_or_default())
}
