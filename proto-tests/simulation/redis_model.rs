//! Redis, as snowshed's scripts use it. Invariant: `proto-tests/scripts_and_model.rs` holds each
//! call here to what the real script does.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use snowshed::cache::{Claim, Lease, Settled, Settlement};
use snowshed::feed::{
    Appended, Author, EntryId, Head, LeaderState, Mark, Page, StoredMark, StreamEntry,
};

const ABSENT: Bytes = Bytes::from_static(b"absent");
const REFRESH_WINDOW: Duration = Duration::from_secs(5);
const ABSENT_LIFE: Duration = Duration::from_millis(200);
const PAGE: usize = 128;

/// Strings, each with the time at which it expires.
#[derive(Clone, Default)]
pub struct Strings(pub BTreeMap<Bytes, (Bytes, Instant)>);

impl Strings {
    pub fn get(&self, key: &[u8], now: Instant) -> Option<&Bytes> {
        self.0.get(key).filter(|(_, until)| now < *until).map(|(value, _)| value)
    }
}

#[derive(Clone, Default)]
pub struct RedisModel {
    pub values: Strings,
    /// By the key that each is for.
    pub leases: Strings,
    #[allow(dead_code, reason = "only the simulation has them")]
    pub records: Strings,
    pub term: Option<String>,
    pub state: Option<LeaderState>,
    /// Empty if there is none.
    pub mark: Bytes,
    pub stream: VecDeque<Rc<StreamEntry>>,
}

impl RedisModel {
    pub fn acquire(&mut self, key: &Bytes, token: Bytes, life: Duration, now: Instant) -> Claim {
        match (self.values.get(key, now), self.leases.get(key, now)) {
            (Some(value), _) => Claim::Value(value.clone()),
            (None, Some(holder)) if *holder == ABSENT => Claim::Absent,
            (None, Some(_)) => Claim::HeldElsewhere,
            (None, None) => {
                self.leases.0.insert(key.clone(), (token.clone(), now + life));
                Claim::Granted(Lease { token, digest: Bytes::new() })
            }
        }
    }

    pub fn acquire_for_refresh(
        &mut self,
        key: &Bytes,
        token: Bytes,
        life: Duration,
        window: Duration,
        now: Instant,
    ) -> Option<Lease> {
        let (value, until) = self.values.0.get(key)?;
        let is_granted =
            (now..=now + window).contains(until) && self.leases.get(key, now).is_none();
        let lease = is_granted.then(|| Lease { token: token.clone(), digest: digest(value) })?;
        self.leases.0.insert(key.clone(), (token, now + life));
        Some(lease)
    }

    pub fn settle(
        &mut self,
        key: &Bytes,
        lease: Lease,
        settlement: Settlement,
        now: Instant,
    ) -> Settled {
        if self.leases.get(key, now) != Some(&lease.token) {
            return Settled::Refused;
        }
        self.leases.0.remove(key);
        match settlement {
            _ if self.values.get(key, now).map(digest).unwrap_or_default() != lease.digest => {
                return Settled::Refused;
            }
            _ if self.values.0.get(key).is_some_and(|(_, until)| *until > now + REFRESH_WINDOW) => {
                return Settled::Refused;
            }
            Settlement::Release => return Settled::Refused,
            Settlement::Absent => {
                self.values.0.remove(key);
                self.leases.0.insert(key.clone(), (ABSENT, now + ABSENT_LIFE));
            }
            Settlement::Value(value, life) => {
                self.values
                    .0
                    .insert(key.clone(), (value, now + life.unwrap_or(Duration::from_hours(1))));
            }
        }
        Settled::Stored
    }

    pub fn claim(&mut self, term: &str) -> Option<LeaderState> {
        self.term = Some(term.into());
        self.state.clone()
    }

    pub fn append(
        &mut self,
        author: Option<&Author>,
        keys: Vec<(u32, Bytes)>,
        head: Head,
        id: EntryId,
    ) -> Appended {
        if let Some(Author { term, last_entry }) = author {
            match &self.term {
                None => return Appended::Forgotten,
                Some(latest) if latest != term => return Appended::Deposed,
                _ if last_entry
                    .is_some_and(|id| !self.stream.iter().rev().any(|entry| entry.id == id)) =>
                {
                    return Appended::Undone;
                }
                _ => {
                    self.state =
                        head.beat.as_ref().map(|beat| beat.state.clone()).or(self.state.take())
                }
            }
        }
        self.stream.push_back(Rc::new(StreamEntry { id, previous: Some(self.tail()), head, keys }));
        Appended::Yes(id)
    }

    pub fn replace_mark(&mut self, old: &StoredMark, new: &Mark) -> bool {
        let is_as_read = self.mark == old.text;
        if is_as_read {
            self.mark = serde_json::to_vec(new).unwrap().into();
        }
        is_as_read
    }

    pub fn read_mark(&self) -> StoredMark {
        StoredMark { slot: 0, text: self.mark.clone() }
    }

    pub fn tail(&self) -> EntryId {
        self.stream.back().map(|entry| entry.id).unwrap_or_default()
    }

    pub fn read(&self, cursor: EntryId) -> Page {
        let later = self.stream.range(self.stream.partition_point(|entry| entry.id <= cursor)..);
        let entries: Vec<_> = later.take(PAGE).map(|entry| StreamEntry::clone(entry)).collect();
        Page { is_last: entries.len() < PAGE, entries }
    }
}

fn digest(value: &Bytes) -> Bytes {
    sha1_smol::Sha1::from(value).hexdigest().into()
}
