//! The fleet's list of members in Redis, in format 1: a hash with a JSON `Member` for each, their
//! totals, and each set of routes once.
//!
//! Invariant: an announcement costs the same however large the fleet is, and shares are granted
//! in one step, so they never come to more than the budget and the floors.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::share::{ShareClaim, Totals};
use crate::redis::{Client, Failure, Keyspace, Script};
use crate::resp::Value;

/// Fingerprints, by the routes' names.
pub type Routes = BTreeMap<String, String>;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Member {
    pub name: String,
    pub version: String,
    pub leader: bool,
    /// It is `warm` or `audit`, and has no clients.
    pub command: bool,
    pub reads_abridged: bool,
    pub reads_partial_keys: bool,
    /// A digest of its `Routes`.
    pub routes: String,
    /// Its `fleet_queries_per_second`, or 0.
    pub budget: u32,
    /// What it adds to the fleet's.
    #[serde(flatten)]
    pub totals: Totals,
}

pub struct Grant {
    pub share: f64,
    pub others: Totals,
    /// If not, Redis may have lost its routes too.
    pub was_listed: bool,
}

pub struct Members {
    redis: Client,
    list: Vec<u8>,
    round: Vec<u8>,
    announce: Script,
}

impl Members {
    pub fn new(keyspace: &Keyspace, redis: &Client) -> Self {
        Self {
            redis: redis.clone(),
            list: keyspace.feed("members"),
            round: keyspace.feed("round"),
            announce: Script::new(include_str!("announce.lua")),
        }
    }

    pub async fn announce(
        &self,
        id: &str,
        member: &Member,
        claim: &ShareClaim,
        routes: Option<&Routes>,
    ) -> Result<Grant, Failure> {
        let record = serde_json::to_string(member).unwrap_or_default();
        let routes = routes.and_then(|it| serde_json::to_string(it).ok()).unwrap_or_default();
        let [floor, room] = [claim.floor, claim.room].map(|it| it.to_string());
        let arguments = [id, &record, &floor, &room, &routes].map(str::as_bytes);
        let reply = self.redis.eval(&self.announce, &[&self.list, &self.round], &arguments).await?;
        let grant = match reply.items() {
            [share, others, was_listed] => {
                parse(share).zip(parse(others)).map(|(share, others)| Grant {
                    share,
                    others,
                    was_listed: was_listed.integer() == Some(1),
                })
            }
            _ => None,
        };
        grant.ok_or_else(|| Failure::Error("the list of members cannot be read".into()))
    }

    /// Each with its id, and its routes if they are known.
    pub async fn list(&self) -> Result<Vec<(String, Member, Option<Routes>)>, Failure> {
        let reply = self.redis.call(&[b"HGETALL", &self.list]).await?;
        let fields: BTreeMap<_, _> =
            reply.items().as_chunks().0.iter().map(|[name, it]| (name.text(), it)).collect();
        let member = |(field, stored): (&&[u8], &&Value)| {
            let id = String::from_utf8_lossy(field.strip_prefix(b"member:")?).into_owned();
            let member = parse::<Member>(stored).filter(|it| it.totals.count > 0.0)?;
            let routes =
                fields.get(format!("routes:{}", member.routes).as_bytes()).and_then(|it| parse(it));
            Some((id, member, routes))
        };
        Ok(fields.iter().filter_map(member).collect())
    }
}

fn parse<T: serde::de::DeserializeOwned>(stored: &Value) -> Option<T> {
    serde_json::from_slice(stored.text()).ok()
}
