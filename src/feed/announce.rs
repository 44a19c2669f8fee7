//! Tells the other sidecars of clients' writes, and deletes a second time where a route asks.
//!
//! Invariant: a second delete is owed in Redis before the first is sent, and is struck off only
//! once done, so any sidecar can finish it. Each is stored as `db:key`, in format 1.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;

use super::Journal;
use super::journal::Head;
use crate::cache::{Coverage, Reader, RoutedKey};
use crate::redis::{Client, Failure, Script};
use crate::resp::{self, Value};

const POLL: Duration = Duration::from_millis(100);
const MEMBERS_PER_CALL: usize = 512;

pub struct Announcer {
    reader: Rc<Reader>,
    redis: Client,
    journal: Journal,
    owed: Vec<u8>,
    script: Script,
}

impl Announcer {
    pub fn new(reader: &Rc<Reader>, redis: &Client) -> Self {
        Self {
            journal: Journal::new(&reader.cache, redis),
            owed: reader.cache.keyspace.feed("again"),
            script: Script::new(include_str!("lua/again.lua")),
            reader: reader.clone(),
            redis: redis.clone(),
        }
    }

    /// Announces those of `keys` that other sidecars would not otherwise hear of.
    pub async fn written(&self, keys: &[RoutedKey]) -> Result<(), Failure> {
        let is_news = |it: &&RoutedKey| {
            let route = &self.reader.cache.routes[it.route];
            let remembers_more_than_rows =
                route.config.filter_first || route.config.stale_for.is_some();
            route.config.has_sql()
                && (route.coverage() != Coverage::Live || remembers_more_than_rows)
        };
        self.announce(&keys.iter().filter(is_news).cloned().collect::<Vec<_>>()).await
    }

    pub async fn announce(&self, keys: &[RoutedKey]) -> Result<(), Failure> {
        if keys.is_empty() {
            Ok(())
        } else {
            self.journal.append(None, keys, &Head::default()).await.map(drop)
        }
    }

    pub async fn deleted(&self, keys: &[RoutedKey]) -> Result<(), Failure> {
        let debt = |it: &RoutedKey| {
            let route = &self.reader.cache.routes[it.route].config;
            let delay = route.delete_again_after?.as_millis().to_string().into_bytes();
            Some([delay, [format!("{}:", route.db).as_bytes(), &it.key].concat()])
        };
        for debts in keys.iter().filter_map(debt).collect::<Vec<_>>().chunks(MEMBERS_PER_CALL) {
            self.call("owe", debts.iter().flatten().map(Vec::as_slice)).await?;
        }
        Ok(())
    }

    pub(super) async fn keep_deleting_again(self) {
        while self.reader.cache.routes.iter().any(|route| route.config.delete_again_after.is_some())
        {
            if !matches!(self.delete_again().await, Ok(true)) {
                tokio::time::sleep(POLL).await;
            }
        }
    }

    /// Whether any delete was due.
    async fn delete_again(&self) -> Result<bool, Failure> {
        let taken = self.call("take", []).await?;
        let [Value::Integer(score), Value::List(members)] = taken.items() else { return Ok(false) };
        if members.is_empty() {
            return Ok(false);
        }
        let routed = |member: &Value| {
            let (db, key) = member.text().split_at(memchr::memchr(b':', member.text())?);
            let route =
                self.reader.cache.router.find(resp::integer(db)?.try_into().ok()?, &key[1..])?;
            Some(RoutedKey { route, key: Bytes::copy_from_slice(&key[1..]) })
        };
        let keys: Vec<_> = members.iter().filter_map(routed).collect();
        self.reader.invalidate(&keys).await?;
        self.announce(&keys).await?;
        let score = score.to_string();
        self.call("done", std::iter::once(score.as_bytes()).chain(members.iter().map(Value::text)))
            .await?;
        Ok(true)
    }

    async fn call<'a>(
        &self,
        verb: &'a str,
        arguments: impl IntoIterator<Item = &'a [u8]>,
    ) -> Result<Value, Failure> {
        let arguments: Vec<_> = std::iter::once(verb.as_bytes()).chain(arguments).collect();
        self.redis.eval(&self.script, &[&self.owed], &arguments).await
    }
}
