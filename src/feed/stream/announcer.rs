//! Tells the other sidecars of clients' writes, and deletes a second time where a route asks.
//!
//! Invariant: a second delete is owed in Redis before the first is acknowledged, and struck off
//! only once done, so any sidecar can finish it. Each is stored as `db:key`, in format 1.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::SetOnce;

use super::change_stream::ChangeStream;
use super::format::Head;
use crate::cache::{Cache, Coverage, Invalidator, Route, RoutedKey};
use crate::redis::{Client, Failure, Script};
use crate::resp::{self, Value};

const POLL: Duration = Duration::from_millis(100);
const MEMBERS_PER_CALL: usize = 512;
const LONGEST_UNCHECKED: usize = 1024;

pub struct Announcer {
    cache: Arc<Cache>,
    invalidator: Invalidator,
    redis: Client,
    stream: ChangeStream,
    owed: Vec<u8>,
    script: Script,
    next_round: RefCell<Option<Round>>,
}

/// The writes of one wake-up, which are told together.
#[derive(Default)]
struct Round {
    news: Vec<RoutedKey>,
    second_deletes: Vec<RoutedKey>,
    flushed: bool,
    swapped: BTreeSet<u32>,
    told: Rc<SetOnce<()>>,
}

impl Announcer {
    pub fn new(cache: &Arc<Cache>, redis: &Client) -> Rc<Self> {
        Rc::new(Self {
            stream: ChangeStream::new(cache, redis),
            owed: cache.keyspace.feed("again"),
            script: Script::new(include_str!("lua/again.lua")),
            cache: cache.clone(),
            invalidator: Invalidator::new(cache, redis),
            redis: redis.clone(),
            next_round: RefCell::default(),
        })
    }

    /// Whether other sidecars must hear of a write to one of the route's keys.
    pub fn must_announce_writes(route: &Route) -> bool {
        let remembers_more_than_rows = route.config.kind.loading().filter_first
            || route.config.kind.loading().stale_for.is_some();
        match route.coverage() {
            coverage if route.config.kind.is_sql() => {
                coverage != Coverage::Live || remembers_more_than_rows
            }
            Coverage::Unfollowed => route.config.kind.is_guarded() && route.wants_filter(),
            _ => false,
        }
    }

    /// Passes on what the fleet would not otherwise hear of. Gives what to wait on, if anything.
    pub fn tell(
        self: &Rc<Self>,
        written: &[RoutedKey],
        deleted: &[RoutedKey],
    ) -> Option<Rc<SetOnce<()>>> {
        let is_news = |it: &&RoutedKey| Self::must_announce_writes(&it.route);
        let is_deleted_again = |it: &&RoutedKey| {
            it.route.config.kind.serving().delete_again_after.is_some() && it.route.owns(&it.key)
        };
        // The stream may pass Redis's memory limit, so keys that nobody could hold stay out of it.
        let could_be_held = |it: &&RoutedKey| match it.route.plan() {
            Ok(_) => self.cache.routes().is_loadable(&it.route, &it.key),
            Err(_) => it.key.len() <= LONGEST_UNCHECKED,
        };
        let mut news = written.iter().filter(is_news).filter(could_be_held).cloned().peekable();
        let mut second_deletes =
            deleted.iter().filter(is_deleted_again).filter(could_be_held).cloned().peekable();
        news.peek().or(second_deletes.peek())?;
        Some(self.join_round(|round| {
            round.news.extend(news);
            round.second_deletes.extend(second_deletes);
        }))
    }

    /// The same for a command that empties or swaps whole databases.
    pub fn tell_of_flush(self: &Rc<Self>, swapped: &BTreeSet<u32>) -> Option<Rc<SetOnce<()>>> {
        self.cache.routes().iter().find(|route| {
            route.config.kind.is_sql()
                || route.config.kind.is_guarded()
                || route.config.kind.serving().local && !swapped.is_empty()
        })?;
        Some(self.join_round(|round| {
            round.flushed = true;
            round.swapped.extend(swapped);
        }))
    }

    fn join_round(self: &Rc<Self>, add: impl FnOnce(&mut Round)) -> Rc<SetOnce<()>> {
        let mut next_round = self.next_round.borrow_mut();
        let round = next_round.get_or_insert_with(|| {
            tokio::task::spawn_local(self.clone().send_round());
            Round::default()
        });
        add(round);
        round.told.clone()
    }

    async fn send_round(self: Rc<Self>) {
        let Some(Round { news, second_deletes, flushed, swapped, told }) = self.next_round.take()
        else {
            return;
        };
        let head = Head { announced: true, flushed, swapped, ..Head::default() };
        let (announced, owed) =
            tokio::join!(self.append(&news, &head), self.schedule_second_deletes(&second_deletes));
        if let Err(failure) = announced.and(owed) {
            self.cache.report_refusal(&failure);
        }
        told.set(()).ok();
    }

    pub async fn announce(&self, keys: &[RoutedKey]) -> Result<(), Failure> {
        self.append(keys, &Head { announced: true, ..Head::default() }).await
    }

    async fn append(&self, keys: &[RoutedKey], head: &Head) -> Result<(), Failure> {
        if keys.is_empty() && !head.flushed {
            return Ok(());
        }
        self.stream.append(None, keys, head).await.map(drop)
    }

    /// Has these keys deleted a second time, where their routes ask for that.
    pub async fn schedule_second_deletes(&self, keys: &[RoutedKey]) -> Result<(), Failure> {
        let member = |it: &RoutedKey| {
            let route = &it.route.config;
            let delay =
                route.kind.serving().delete_again_after?.as_millis().to_string().into_bytes();
            Some([delay, [format!("{}:", route.db).as_bytes(), &it.key].concat()])
        };
        for second_deletes in
            keys.iter().filter_map(member).collect::<Vec<_>>().chunks(MEMBERS_PER_CALL)
        {
            self.call("owe", second_deletes.iter().flatten().map(Vec::as_slice)).await?;
        }
        Ok(())
    }

    pub async fn keep_deleting_again(self: Rc<Self>) {
        loop {
            self.cache
                .wait_for_route(|route| route.config.kind.serving().delete_again_after.is_some())
                .await;
            if !matches!(self.delete_again().await, Ok(true)) {
                tokio::time::sleep(POLL).await;
            }
        }
    }

    /// Tells the fleet of observed values that have outlived their rows' changes.
    pub async fn keep_announcing_stale_values(self: Rc<Self>) {
        let head = Head { announced: true, outlived: true, ..Head::default() };
        loop {
            self.cache.wait_for_route(|route| route.config.kind.is_observed()).await;
            tokio::time::sleep(POLL).await;
            self.append(&self.invalidator.observer.take_outlived().await, &head).await.ok();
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
                self.cache.routes().find(resp::integer(db)?.try_into().ok()?, &key[1..])?.clone();
            Some(RoutedKey { route, key: Bytes::copy_from_slice(&key[1..]) })
        };
        let keys: Vec<_> = members.iter().filter_map(routed).collect();
        self.invalidator.invalidate(&keys).await?;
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
