//! The leader's watch on each listed replica: how far it has come, and which changes it is owed.
//!
//! Invariant: a replica holds up the feed for a few milliseconds at most, and has one connection from the whole fleet.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashSet, VecDeque};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::repeats::Repeats;
use crate::cache::RouteTable;
use crate::config::RouteId;
use crate::feed::stream::format::Heartbeat;
use crate::postgres::{
    Change, Connection, Database, Error, FOLLOWS_ANOTHER, PrimaryPlace, Purpose, Replay,
    ReplicaHealth, WAL_PAGE,
};

const LOOK_EVERY: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_secs(1);
/// A delete waits this long for the replicas, which spares it being repeated.
const PATIENCE: Duration = Duration::from_millis(3);
const MOST_SAMPLES: usize = 4096;

pub struct ReplicaWatch<'a> {
    database: &'a Database,
    routes: &'a RouteTable,
    primary: RefCell<Option<PrimaryPlace>>,
    members: Vec<Member>,
    /// The position that a delete is waiting for.
    awaited: Cell<u64>,
    is_awaited: Notify,
    has_looked: Notify,
}

#[derive(Default)]
struct Member {
    /// What the last look found, and when.
    seen: RefCell<Option<(Result<Replay, Error>, Instant)>>,
    /// Where the primary was, and when, for as long as the replica has not come there.
    samples: RefCell<VecDeque<(u64, Instant)>>,
    is_ahead: Cell<bool>,
    /// Whether it had a position at the last batch.
    was_replaying: Cell<bool>,
    repeats: RefCell<Repeats>,
}

impl Member {
    fn replayed(&self) -> Option<u64> {
        self.seen
            .borrow()
            .as_ref()?
            .0
            .as_ref()
            .ok()
            .map(|it| it.position)
            .filter(|_| !self.is_ahead.get())
    }

    fn health(&self) -> ReplicaHealth {
        match &*self.seen.borrow() {
            None => ReplicaHealth::default(),
            Some((Err(error) | Ok(Replay { obstacle: Some(error), .. }), _)) => {
                ReplicaHealth { lag_ms: None, trouble: Some(error.to_string()) }
            }
            Some(_) if self.is_ahead.get() => {
                ReplicaHealth { lag_ms: None, trouble: Some(FOLLOWS_ANOTHER.into()) }
            }
            Some((Ok(Replay { position: replayed, .. }), seen_at)) => {
                let mut samples = self.samples.borrow_mut();
                samples.retain(|(position, _)| position > replayed);
                let lag = samples.front().map_or(Duration::ZERO, |(_, at)| *seen_at - *at);
                ReplicaHealth { lag_ms: Some(lag.as_millis() as u64), trouble: None }
            }
        }
    }
}

impl<'a> ReplicaWatch<'a> {
    pub fn new(database: &'a Database, routes: &'a RouteTable) -> Self {
        let (primary, awaited, is_awaited, has_looked) = Default::default();
        Self {
            database,
            routes,
            primary,
            members: database.replicas.iter().map(|_| Member::default()).collect(),
            awaited,
            is_awaited,
            has_looked,
        }
    }

    pub async fn keep_looking(&self) -> std::convert::Infallible {
        join_all((0..self.members.len()).map(|at| self.keep_looking_at(at))).await;
        std::future::pending().await
    }

    async fn keep_looking_at(&self, replica: usize) {
        let (member, mut kept) = (&self.members[replica], None::<Connection>);
        loop {
            let primary = self.primary.borrow().clone();
            if let Some(primary) = primary {
                let looking = async {
                    let mut connection = match kept.take() {
                        Some(connection) => connection,
                        None => self.database.connect_to_replica(replica, Purpose::Lookup).await?,
                    };
                    let replayed = connection.replay(&primary).await?;
                    kept = Some(connection);
                    Ok(replayed)
                };
                let outcome = looking.await;
                member.is_ahead.update(|it| it && outcome.is_ok());
                member.seen.replace(Some((outcome, Instant::now())));
                self.has_looked.notify_waiters();
                if kept.is_none() {
                    tokio::time::sleep(RETRY).await;
                }
            }
            if member.replayed().is_none_or(|it| it >= self.awaited.get()) {
                timeout(LOOK_EVERY, self.is_awaited.notified()).await.ok();
            }
        }
    }

    /// For each checkpoint. Gives how far a replica must come to have every commit so far.
    pub async fn sample_primary(&self, control: &mut Connection) -> Result<Option<u64>, Error> {
        if self.members.is_empty() {
            return Ok(None);
        }
        let before: Vec<_> = self.members.iter().map(Member::replayed).collect();
        let place = match control.primary_place().await {
            Err(error) if !matches!(error, Error::Unreachable(_)) => {
                self.members
                    .iter()
                    .for_each(|it| _ = it.seen.replace(Some((Err(error.clone()), Instant::now()))));
                return Ok(None);
            }
            place => place?,
        };
        for (member, replayed) in self.members.iter().zip(before) {
            member.is_ahead.update(|it| it || replayed > Some(place.end));
            let mut samples = member.samples.borrow_mut();
            // At the end of a page, the flush point can rest inside a record that no replica can finish.
            if samples.len() < MOST_SAMPLES
                && !place.flushed.is_multiple_of(WAL_PAGE)
                && samples.back().is_none_or(|(last, _)| *last < place.flushed)
            {
                samples.push_back((place.flushed, Instant::now()));
            }
        }
        let inserted = place.inserted;
        self.primary.replace(Some(place));
        Ok(Some(inserted))
    }

    /// These routes' values are all being deleted, for a reason that the feed did not give. `overdue` names the
    /// replicas that the last leader still owed something.
    pub async fn note_purges(
        &self,
        routes: &[RouteId],
        overdue: &BTreeSet<String>,
        control: &mut Connection,
    ) -> Result<(), Error> {
        let changes =
            || routes.iter().copied().map(Change::EveryValue).filter(|it| self.is_built(it));
        if changes().next().is_some()
            && let Some(position) = self.sample_primary(control).await?
        {
            for (member, replica) in self.members.iter().zip(&self.database.replicas) {
                member.repeats.borrow_mut().owe(
                    changes(),
                    position,
                    !overdue.contains(&replica.name),
                    Instant::now(),
                );
            }
        }
        Ok(())
    }

    /// Notes a batch's changes before they are made, and adds those that are due again. `position` is None for the outbox.
    pub async fn exchange(
        &self,
        changes: &mut HashSet<Change>,
        position: Option<u64>,
        control: &mut Connection,
    ) -> Result<(), Error> {
        let built: Vec<_> = changes
            .iter()
            .filter(|it| !self.members.is_empty() && self.is_built(it))
            .cloned()
            .collect();
        let position = match position {
            _ if built.is_empty() => None,
            None => self.sample_primary(control).await?,
            known => known,
        };
        if let Some(position) = position {
            self.wait_for(position).await;
            for member in self.members.iter().filter(|it| it.replayed() < Some(position)) {
                member.repeats.borrow_mut().owe(
                    built.iter().cloned(),
                    position,
                    false,
                    Instant::now(),
                );
            }
        }
        for member in &self.members {
            let (replayed, mut repeats) = (member.replayed(), member.repeats.borrow_mut());
            match (member.was_replaying.replace(replayed.is_some()), replayed) {
                (_, Some(replayed)) => changes.extend(repeats.take_due(replayed, Instant::now())),
                // It may never come back, and what was built from it must not stay.
                (true, None) => changes.extend(repeats.owed().cloned()),
                (false, None) => {}
            }
        }
        Ok(())
    }

    async fn wait_for(&self, position: u64) {
        let is_awaited = |it: &Member| {
            it.replayed() < Some(position)
                && it.health().lag_ms.is_some_and(|it| it < LOOK_EVERY.as_millis() as u64)
        };
        self.awaited.set(position);
        self.is_awaited.notify_waiters();
        let waiting = async {
            while self.members.iter().any(is_awaited) {
                self.has_looked.notified().await;
            }
        };
        timeout(PATIENCE, waiting).await.ok();
        self.awaited.set(0);
    }

    fn is_built(&self, change: &Change) -> bool {
        self.routes.get(change.route()).is_some_and(|it| it.config.kind.is_guarded())
    }

    pub fn add_to(&self, beat: &mut Heartbeat) {
        for (member, replica) in self.members.iter().zip(&self.database.replicas) {
            beat.replicas.insert(replica.name.clone(), member.health());
            beat.state.overdue_replicas.extend(
                member.repeats.borrow().is_overdue(Instant::now()).then(|| replica.name.clone()),
            );
        }
    }
}
