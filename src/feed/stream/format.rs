//! What the feed stores in Redis, in format 1: the stream's entries, the leader's state and the
//! marks.
//!
//! An entry has `prev`, the id of the entry before it; `since` and `bytes`, by which the stream is
//! trimmed; `head`, a JSON `Head`; and one field for each changed key, named by the key's database.
//!
//! Invariant: a stored name never changes, and readers skip what they do not know.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::cache::{Route, RouteTable};
use crate::key::PartialKey;
use crate::postgres::{DatabaseId, ReplicaHealth, timeline_of};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Head {
    /// Every change up to here has been invalidated and listed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub position: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub beat: Option<Heartbeat>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub resigned: bool,
    /// By route: any key with these parts may have changed, besides those that are listed. A leader
    /// sends them only if every member reads them.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub partial_keys: BTreeMap<String, BTreeSet<PartialKey>>,
    /// Its keys are ones that clients wrote, and need not have rows.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub announced: bool,
    /// Its keys are on observing routes, and their values have outlived a change of their rows.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub outlived: bool,
    /// A client emptied or swapped some database.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub flushed: bool,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub swapped: BTreeSet<u32>,
    /// `snowshed purge` has emptied these routes in Redis.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub purged: BTreeSet<String>,
    /// A sidecar that could follow these routes, with these fingerprints, asks for the lead.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wants_lead: Option<BTreeMap<String, String>>,
    /// A sidecar asks for a copy of the filter with this name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wants_filter: Option<String>,
}

impl Head {
    pub fn partial_keys_of<'a>(
        &'a self,
        routes: &'a RouteTable,
    ) -> impl Iterator<Item = (&'a Route, PartialKey)> {
        let known =
            self.partial_keys.iter().filter_map(|(name, all)| Some((routes.named(name)?, all)));
        known.flat_map(|(route, all)| all.iter().map(move |it| (&**route, *it)))
    }
}

/// The leader's heartbeat, sent after it has checked that Redis has not gone back in time.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Heartbeat {
    #[serde(rename = "ledger")]
    pub state: LeaderState,
    /// Of its state, only the checkpoint and the digest were stored with it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub abridged: bool,
    pub lag_ms: Option<u64>,
    pub retained_wal: u64,
    pub durable: bool,
    /// The id of the Postgres server that it follows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub server: Option<String>,
    /// The leader's routes that are not covered, each with the reason.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uncovered: Option<BTreeMap<String, String>>,
    /// Those of them whose only reason is that a changed row could not name its keys.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub purged_for_rows: BTreeSet<String>,
    /// By address.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub replicas: BTreeMap<String, ReplicaHealth>,
    /// Why it gives no lag.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trouble: Option<String>,
}

/// What one leader leaves for the next.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct LeaderState {
    pub lineage: String,
    /// The routes, by name, that are followed and owe no purge.
    #[serde(rename = "covers")]
    pub epochs: BTreeMap<String, RouteEpoch>,
    /// For the routes that have been purged for their values alone. An older leader leaves it out.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub keys_epochs: BTreeMap<String, KeysEpoch>,
    /// The routes whose fills some member stores unjudged. Each is purged once none does.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub unguarded: BTreeSet<String>,
    /// The replicas that have long lacked some change, which must be made again once they have it.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub overdue_replicas: BTreeSet<String>,
    /// The slots that hold marks.
    pub marks: Vec<u16>,
    /// When Postgres last recovered from a crash.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recovery: Option<String>,
    /// The database that the namespace belongs to. An older leader leaves it out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub database: Option<DatabaseId>,
    /// The term and checkpoint of those marks. An older leader leaves it out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<(String, u64)>,
    /// Of all the rest, if that is long.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
}

impl LeaderState {
    /// The route's epoch, if the leader has the same settings for it.
    pub fn epoch(&self, route: &Route) -> Option<&RouteEpoch> {
        self.epochs.get(&route.name).filter(|it| it.covers(route))
    }

    /// Changes whenever a key of the route may have appeared without being listed.
    pub fn keys_epoch(&self, route: &Route) -> Option<u32> {
        self.earlier_keys_epoch(route).or(self.epoch(route).map(|it| it.epoch))
    }

    /// The leader has judged by its own `keys`, which says nothing of any other.
    pub fn earlier_keys_epoch(&self, route: &Route) -> Option<u32> {
        let listed = self.keys_epochs.get(&route.name);
        listed.filter(|it| it.keys == route.keys_fingerprint).map(|it| it.epoch)
    }

    pub fn timeline(&self) -> Option<u32> {
        timeline_of(&self.lineage)
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct RouteEpoch {
    /// The fingerprint of the route's settings.
    #[serde(rename = "route")]
    pub fingerprint: String,
    /// The leader's earlier routes that may take some of its keys. An older leader leaves it out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shadowed_by: Vec<String>,
    /// The fingerprint of the settings that decide which keys its purges remove. Without one, they
    /// remove every key that fits the types.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ownership: Option<String>,
    #[serde(flatten)]
    pub basis: Basis,
    /// Changes with each purge.
    pub epoch: u32,
}

impl RouteEpoch {
    /// The leader deletes no key that an earlier route of its own takes.
    pub fn covers(&self, route: &Route) -> bool {
        self.fingerprint == route.fingerprint()
            && self.ownership.as_ref().is_none_or(|it| *it == route.ownership_fingerprint)
            && self.shadowed_by.iter().all(|it| route.shadowed_by.contains(it))
    }
}

/// An earlier epoch of a route. A filter that was sound then still is.
#[derive(Clone, Serialize, Deserialize)]
pub struct KeysEpoch {
    /// The fingerprint of what the leader would build the filter from.
    pub keys: String,
    pub epoch: u32,
}

/// What a route's values rest on besides rows.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Basis {
    #[serde(flatten)]
    pub whole: Schema,
    /// The same with only the columns that it reads. An older leader leaves it out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub read: Option<Schema>,
    /// The fingerprint of the `keys` whose changes are followed, or empty for none. An older leader leaves it out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub listing: Option<String>,
}

/// Fingerprints of a route's tables, and of whatever else its SQL uses.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Schema {
    pub catalog: String,
    /// A leader may not know it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub definitions: Option<String>,
}

impl Basis {
    pub fn differs_from(&self, other: &Self) -> bool {
        let (ours, theirs) = self.comparable(other);
        let both = ours.definitions.as_ref().zip(theirs.definitions.as_ref());
        self.has_other_tables(other) || both.is_some_and(|(ours, theirs)| ours != theirs)
    }

    pub fn has_other_tables(&self, other: &Self) -> bool {
        let (ours, theirs) = self.comparable(other);
        ours.catalog != theirs.catalog
    }

    /// For a later one that does not differ. Definitions that it could not read stay as they were.
    pub fn update(&mut self, later: &Self) {
        if later.whole.definitions.is_some() || self.whole.definitions.is_none() {
            self.clone_from(later);
        }
        self.listing.clone_from(&later.listing);
    }

    fn comparable<'a>(&'a self, other: &'a Self) -> (&'a Schema, &'a Schema) {
        self.read.as_ref().zip(other.read.as_ref()).unwrap_or((&self.whole, &other.whole))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub struct EntryId(pub u64, pub u64);

impl EntryId {
    pub fn parse(text: &[u8]) -> Option<Self> {
        let (time, sequence) = str::from_utf8(text).ok()?.split_once('-')?;
        Some(Self(time.parse().ok()?, sequence.parse().ok()?))
    }
}

impl std::fmt::Display for EntryId {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{}-{}", self.0, self.1)
    }
}

/// The leader that appends an entry. Redis refuses it unless both of these still stand.
#[derive(Clone)]
pub struct Author {
    pub term: String,
    pub last_entry: Option<EntryId>,
}

#[derive(Clone)]
pub struct StreamEntry {
    pub id: EntryId,
    pub previous: Option<EntryId>,
    pub head: Head,
    pub keys: Vec<(u32, Bytes)>,
}

pub struct Page {
    pub entries: Vec<StreamEntry>,
    pub is_last: bool,
}

impl Page {
    /// Whether it ends the stream, and only strict reads have any use for it.
    pub fn has_only_positions(&self) -> bool {
        let is_bare = |it: &StreamEntry| {
            it.head.position.is_some()
                && it.head.beat.is_none()
                && it.head.partial_keys.is_empty()
                && it.keys.is_empty()
        };
        self.is_last && !self.entries.is_empty() && self.entries.iter().all(is_bare)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Appended {
    Yes(EntryId),
    Deposed,
    /// The state is gone: Redis was flushed, or evicted it.
    Forgotten,
    /// The leader's last entry is gone: Redis went back in time.
    Undone,
}

/// How far the feed had come when this was stored on one Redis primary.
#[derive(Clone, Serialize, Deserialize)]
pub struct Mark {
    pub position: u64,
    pub term: String,
    pub checkpoint: u64,
}

impl Mark {
    /// A position that no later leader can go on from.
    pub const NO_POSITION: u64 = u64::MAX;
}

/// What one slot held when it was read.
#[derive(Clone, PartialEq)]
pub struct StoredMark {
    pub slot: u16,
    /// Empty if it held nothing.
    pub text: Bytes,
}

impl StoredMark {
    pub fn parse(&self) -> Option<Mark> {
        serde_json::from_slice(&self.text).ok()
    }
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
