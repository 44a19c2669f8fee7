//! Appends to and reads the Redis Stream through which sidecars hear of changes.
//!
//! Invariant: an entry is appended only after its keys have left Redis, and a leader's only
//! while its term is the latest and its last entry is still there.

use std::cell::Cell;
use std::time::Duration;

use futures_util::future::try_join_all;

use super::abridger::Abridger;
use super::format::{Appended, Author, EntryId, Head, LeaderState, Page, StreamEntry};
use crate::cache::{Cache, RoutedKey};
use crate::redis::{CALLS_AT_ONCE, Client, Failure, Script};
use crate::resp::{self, Request, Value};

const KEYS_PER_ENTRY: usize = 128;
const ENTRY_BYTES: usize = 32 * 1024;
/// Half of what the stream always keeps, so that a follower can keep up.
const BYTES_AT_ONCE: usize = 256 * 1024;
const PAGE: usize = 128;

pub struct ChangeStream {
    redis: Client,
    stream: Vec<u8>,
    state: Vec<u8>,
    append: Script,
    store: Script,
    claim: Script,
    abridger: Abridger,
    /// Whether every member can read an abridged heartbeat.
    pub may_abridge: Cell<bool>,
}

impl ChangeStream {
    pub fn new(cache: &Cache, redis: &Client) -> Self {
        Self {
            stream: cache.keyspace.feed("stream"),
            state: cache.keyspace.feed("state"),
            append: Script::new(concat!(
                include_str!("lua/fence.lua"),
                include_str!("lua/append.lua")
            )),
            store: Script::new(concat!(
                include_str!("lua/fence.lua"),
                include_str!("lua/store.lua")
            )),
            abridger: Abridger::default(),
            may_abridge: Cell::new(false),
            claim: Script::new(include_str!("lua/claim.lua")),
            redis: redis.clone(),
        }
    }

    /// Makes this term the latest, and gives what the last leader left.
    pub async fn claim(&self, term: &str) -> Result<Option<LeaderState>, Failure> {
        let state = self.redis.eval(&self.claim, &[&self.state], &[term.as_bytes()]).await?;
        let mut ledger = ledger(state.field("ledger"));
        let later = serde_json::from_slice::<(String, u64)>(state.field("checkpoint").text());
        if let Some(((term, checkpoint), later)) =
            ledger.as_mut().and_then(|it| it.checkpoint.as_mut()).zip(later.ok())
            && *term == later.0
        {
            *checkpoint = later.1.max(*checkpoint);
        }
        Ok(ledger)
    }

    /// What the last leader left, if there has been one.
    pub async fn leader_state(&self) -> Result<Option<LeaderState>, Failure> {
        Ok(ledger(&self.redis.call(&[b"HGET", &self.state, b"ledger"]).await?))
    }

    /// Lets any database have the namespace. Its first leader purges every route.
    pub async fn release_namespace(&self) -> Result<(), Failure> {
        if self.leader_state().await?.is_some() {
            self.redis
                .call(&[b"HSET", &self.state, b"ledger", b"{}", b"term", b"released"])
                .await?;
        }
        Ok(())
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
        let mut entries = runs(keys, KEYS_PER_ENTRY, ENTRY_BYTES, |it| it.key.len());
        let last = entries.pop().unwrap_or_default();
        let no_head =
            Head { announced: head.announced, outlived: head.outlived, ..Head::default() };
        let mut author = author.cloned();
        let bytes = |entry: &&[RoutedKey]| entry.iter().map(|it| it.key.len()).sum();
        for together in runs(&entries, CALLS_AT_ONCE, BYTES_AT_ONCE, bytes) {
            let entries =
                together.iter().map(|keys| self.append_one(author.as_ref(), keys, &no_head));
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
        let may_abridge =
            self.may_abridge.get() && author.is_some_and(|it| it.last_entry.is_some());
        let (head, field, stored) = self.abridger.write(head, may_abridge);
        let term = author.map_or("", |author| &author.term);
        let last_entry =
            author.and_then(|it| it.last_entry).map(|id| id.to_string()).unwrap_or_default();
        let databases: Vec<_> = keys.iter().map(|it| it.route.config.db.to_string()).collect();
        let fields = databases.iter().zip(keys).flat_map(|(db, it)| [db.as_bytes(), &it.key]);
        let arguments: Vec<&[u8]> =
            [term.as_bytes(), field.as_bytes(), &stored, last_entry.as_bytes(), b"head", &head]
                .into_iter()
                .chain(fields)
                .collect();
        let names: [&[u8]; 2] = [&self.stream, &self.state];
        let names = &names[..1 + usize::from(author.is_some())];
        let reply = match self.redis.eval(&self.append, names, &arguments).await {
            Err(failure) if failure.is_split_slot() => {
                Box::pin(self.append_apart(&arguments)).await
            }
            reply => reply,
        };
        if !matches!(reply, Ok(Value::Text(_))) {
            self.abridger.forget_written();
        }
        let reply = reply?;
        Ok(match (EntryId::parse(reply.text()), reply.integer()) {
            (Some(id), _) => Appended::Yes(id),
            (_, Some(0)) => Appended::Deposed,
            (_, Some(-2)) => Appended::Undone,
            _ => Appended::Forgotten,
        })
    }

    /// While their slot is half moved, no script can name both the state and the stream.
    async fn append_apart(&self, arguments: &[&[u8]]) -> Result<Value, Failure> {
        match self.redis.eval(&self.store, &[&self.state], &arguments[..3]).await? {
            Value::Integer(1) => self.redis.eval(&self.append, &[&self.stream], arguments).await,
            refusal => Ok(refusal),
        }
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
        let mut entries: Vec<_> = listed.iter().filter_map(entry).collect();
        for beat in entries.iter_mut().filter_map(|it| it.head.beat.as_mut()) {
            if !self.abridger.read(beat)
                && let Some(state) = self.leader_state().await?
            {
                self.abridger.note_whole(&state);
                self.abridger.read(beat);
            }
        }
        Ok(Page { entries, is_last: listed.len() < PAGE })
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

/// Splits `items` into runs of at most `most`, which end once they have `bytes`.
fn runs<T>(items: &[T], most: usize, bytes: usize, size: impl Fn(&T) -> usize) -> Vec<&[T]> {
    let (mut count, mut total) = (0, 0);
    let ends_run = |item: &T| {
        (count, total) = (count + 1, total + size(item));
        let is_full = count == most || total >= bytes;
        if is_full {
            (count, total) = (0, 0);
        }
        is_full
    };
    items.split_inclusive(ends_run).collect()
}
