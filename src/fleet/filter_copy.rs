//! A filter on its way from one sidecar to others, through Redis, in format 1: a JSON header, and
//! its bits in parts.
//!
//! Invariant: a copy is used only if it is whole, was hashed as this build hashes, and the stream
//! still has every entry since it was taken, all in its epoch.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use sha1_smol::Sha1;

use crate::cache::{Bloom, BloomShape, Route};
use crate::context::Context;
use crate::feed::{ChangeStream, EntryId};
use crate::redis::{Client, Failure};
use crate::resp::Request;

const FORMAT: u32 = 1;
const WORDS_PER_PART: usize = 32 * 1024;
/// 2 GiB, for about a thousand million keys.
const MOST_WORDS: usize = 1 << 28;
/// What a copy may take where Redis does not say how much it has free.
const ROOM_UNASKED: usize = 1 << 20;
/// In milliseconds. The stream lasts longer, unless it is very busy.
const LIFE: &[u8] = b"60000";

#[derive(Serialize, Deserialize)]
pub struct Header {
    format: u32,
    /// Names its parts.
    pub id: u64,
    keys_epoch: u32,
    /// It has every key that the stream had listed up to this entry.
    as_of: String,
    shape: BloomShape,
    sha1: String,
}

#[derive(Debug, thiserror::Error)]
pub enum Unusable {
    #[error(transparent)]
    Redis(#[from] Failure),
    #[error("{0}")]
    Because(&'static str),
}

pub struct FilterCopy<'a> {
    pub context: &'a Context,
    pub redis: &'a Client,
    pub stream: &'a ChangeStream,
    pub route: &'a Route,
    /// The same on the sidecars whose filters of the route have the same keys.
    pub name: String,
}

impl FilterCopy<'_> {
    pub fn key(&self, suffix: &str) -> Vec<u8> {
        self.context.cache.keyspace.feed(&format!("filter:{}:{suffix}", self.name))
    }

    /// The epoch that the route's filter is judged in, and the last entry that it has heard.
    fn place(&self) -> Option<(u32, EntryId)> {
        let view = self.context.feed.view.lock();
        let keys_epoch = view.beat.as_ref()?.state.keys_epoch(self.route);
        keys_epoch.zip(view.cursor).filter(|_| !self.route.coverage().is_doubtful())
    }

    pub fn can_be_stored(&self) -> bool {
        self.place().is_some() && self.route.filter.sound_bloom().is_some()
    }

    pub async fn store(&self) -> Result<(), Failure> {
        let Some(((keys_epoch, as_of), bloom)) = self.place().zip(self.route.filter.sound_bloom())
        else {
            return Ok(());
        };
        self.remove_earlier().await?;
        self.ensure_room(bloom.shape().words * 8).await?;
        let (id, shape, mut digest, mut words) =
            (fastrand::u64(..), bloom.shape(), Sha1::new(), bloom.words());
        for number in 0..shape.words.div_ceil(WORDS_PER_PART) {
            let part: Vec<_> =
                words.by_ref().take(WORDS_PER_PART).flat_map(u64::to_le_bytes).collect();
            digest.update(&part);
            self.set(&format!("{id:x}:{number}"), &part).await?;
        }
        let sha1 = checksum(digest, &shape);
        let header =
            Header { format: FORMAT, id, keys_epoch, as_of: as_of.to_string(), shape, sha1 };
        self.set("header", &serde_json::to_vec(&header).unwrap_or_default()).await
    }

    /// Redis holds one copy of a filter at most.
    async fn remove_earlier(&self) -> Result<(), Failure> {
        let stored = self.redis.call(&[b"GET", &self.key("header")]).await?;
        let Ok(Header { id, shape, .. }) = serde_json::from_slice(stored.text()) else {
            return Ok(());
        };
        self.redis.call(&[b"UNLINK", &self.key("header")]).await?;
        for number in 0..shape.words.min(MOST_WORDS).div_ceil(WORDS_PER_PART) {
            self.redis.call(&[b"UNLINK", &self.key(&format!("{id:x}:{number}"))]).await?;
        }
        Ok(())
    }

    /// A copy must not push the application's keys out.
    async fn ensure_room(&self, bytes: usize) -> Result<(), Failure> {
        let info =
            self.redis.raw(Some(&self.key("header")), Request::new(&["INFO", "memory"])).await?;
        let info = String::from_utf8_lossy(&info);
        let field = |name: &str| {
            info.lines().find_map(|line| line.strip_prefix(name)?.parse::<usize>().ok())
        };
        let room = match field("maxmemory:").zip(field("used_memory:")) {
            Some((0, _)) => usize::MAX,
            Some((most, used)) => most.saturating_sub(used) / 2,
            None => ROOM_UNASKED,
        };
        if bytes > room {
            return Err(Failure::Error("it has too little memory free, or refuses INFO".into()));
        }
        Ok(())
    }

    async fn set(&self, suffix: &str, value: &[u8]) -> Result<(), Failure> {
        self.redis.call(&[b"SET", &self.key(suffix), value, b"PX", LIFE]).await.map(drop)
    }

    /// Of a copy that may be of use.
    pub async fn header(&self) -> Result<Option<Header>, Failure> {
        let stored = self.redis.call(&[b"GET", &self.key("header")]).await?;
        let header = serde_json::from_slice::<Header>(stored.text()).ok();
        Ok(header.filter(|it| it.format == FORMAT && self.is_in_epoch(it)))
    }

    fn is_in_epoch(&self, header: &Header) -> bool {
        self.place().is_some_and(|(keys_epoch, _)| keys_epoch == header.keys_epoch)
    }

    /// Makes it the route's filter.
    pub async fn adopt(&self, header: &Header) -> Result<(), Unusable> {
        let Header { shape, id, .. } = header;
        if !shape.is_readable() || shape.words > MOST_WORDS {
            return Err(Unusable::Because("another build made it, or it is damaged"));
        }
        let (mut words, mut digest) = (Vec::new(), Sha1::new());
        for number in 0..shape.words.div_ceil(WORDS_PER_PART) {
            let part = self.redis.call(&[b"GET", &self.key(&format!("{id:x}:{number}"))]).await?;
            if part.text().len() != 8 * WORDS_PER_PART.min(shape.words - words.len()) {
                return Err(Unusable::Because("a part of it is missing"));
            }
            digest.update(part.text());
            words.extend(part.text().as_chunks().0.iter().copied().map(u64::from_le_bytes));
        }
        if checksum(digest, shape) != header.sha1 {
            return Err(Unusable::Because("it is damaged"));
        }
        if !self.is_in_epoch(header) {
            return Err(Unusable::Because("the route has been purged since"));
        }
        words.shrink_to_fit();
        let bloom = self.route.filter.begin_copy(shape, words);
        let outcome = match bloom.shape() {
            BloomShape { added, capacity, .. } if added > capacity => {
                Err(Unusable::Because("it is full"))
            }
            _ => self.catch_up(&bloom, header).await,
        };
        self.route.filter.finish(outcome.is_ok());
        outcome
    }

    /// The follower adds whatever comes after the stream's present end.
    async fn catch_up(&self, bloom: &Bloom, header: &Header) -> Result<(), Unusable> {
        const TOO_OLD: Unusable = Unusable::Because("the stream does not go on from it");
        let mut cursor = EntryId::parse(header.as_of.as_bytes()).ok_or(TOO_OLD)?;
        let (tail, route, table) =
            (self.stream.tail().await?, self.route, self.context.cache.routes());
        while cursor != tail {
            let entries = self.stream.read(cursor, Duration::ZERO).await?.entries;
            if cursor > tail || entries.first().is_none_or(|it| it.id > tail) {
                return Err(TOO_OLD);
            }
            for entry in entries.into_iter().take_while(|it| it.id <= tail) {
                let keeps_epoch = entry
                    .head
                    .beat
                    .is_none_or(|it| it.state.keys_epoch(route) == Some(header.keys_epoch));
                if entry.previous != Some(cursor) || !keeps_epoch {
                    return Err(TOO_OLD);
                }
                let keys = entry.keys.iter().filter(|_| !entry.head.announced);
                keys.filter(|(db, key)| *db == route.config.db && table.leads_to(route, key))
                    .for_each(|(_, key)| bloom.add(key));
                cursor = entry.id;
            }
        }
        Ok(())
    }
}

fn checksum(mut bits: Sha1, shape: &BloomShape) -> String {
    bits.update(&shape.hashes.to_le_bytes());
    bits.hexdigest()
}
