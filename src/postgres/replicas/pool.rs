//! Lends connections to replicas, on one thread.
//!
//! Invariant: a lent connection's server has replayed every commit that had ended when it was asked for.
//! A replica that is behind, slow or down costs a caller a moment, and then rests.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use super::log_places::{FOLLOWS_ANOTHER, PrimaryPlace};
use super::primary_probe::PrimaryProbe;
use crate::postgres::connect::connection::Connection;
use crate::postgres::connect::database::Database;
use crate::postgres::connect::idle_connections::IdleConnections;
use crate::postgres::connect::session::Purpose;
use crate::postgres::error::Error;

/// How long a load waits for a new connection, which the primary would need too.
const CONNECT_PATIENCE: Duration = Duration::from_millis(150);
/// How long it then waits for the replica to catch up.
const LOAD_PATIENCE: Duration = Duration::from_millis(25);
const SCAN_PATIENCE: Duration = Duration::from_secs(1);
const SILENCE: Duration = Duration::from_millis(250);
/// Most waits are shorter than the timer's millisecond.
const LOOKS_WITHOUT_PAUSE: u32 = 2;
const FLUSH_AFTER: Duration = Duration::from_millis(3);
const MOST_LAG_MS: u64 = 1000;
/// It doubles while the replica stays behind.
const SHORTEST_REST: Duration = Duration::from_millis(5);
const LONGEST_REST: Duration = Duration::from_secs(2);

pub struct ReplicaPool {
    database: Arc<Database>,
    probe: PrimaryProbe,
    members: Vec<Member>,
    turn: Cell<usize>,
}

#[derive(Default)]
struct Member {
    idle: IdleConnections,
    is_connecting: Cell<bool>,
    rests_until: Cell<Option<Instant>>,
    last_rest: Cell<Duration>,
}

/// Its replica rests unless it is given back.
pub struct Lent {
    pub connection: Connection,
    /// The server that had caught up. Behind a pooler, the next query may reach another.
    server: String,
    in_use: InUse,
}

struct InUse {
    pool: Rc<ReplicaPool>,
    replica: usize,
    rest: Option<Duration>,
}

impl Drop for InUse {
    fn drop(&mut self) {
        if let Some(rest) = self.rest {
            self.pool.members[self.replica].rests_until.set(Some(Instant::now() + rest));
        }
    }
}

impl ReplicaPool {
    pub fn new(database: &Arc<Database>) -> Rc<Self> {
        let members = database.replicas.iter().map(|_| Member::default()).collect();
        Rc::new(Self {
            database: database.clone(),
            probe: PrimaryProbe::default(),
            members,
            turn: Cell::new(0),
        })
    }

    /// Each in its turn, of those that are worth a try.
    fn next_replica(&self) -> Option<usize> {
        let now = Instant::now();
        let is_worth_a_try = |at: &usize| {
            let word = self.database.replicas[*at].leaders_word(now);
            self.members[*at].rests_until.get() < Some(now)
                && word.trouble.is_none()
                && word.lag_ms < Some(MOST_LAG_MS)
        };
        let next = (1..=self.members.len())
            .map(|step| (self.turn.get() + step) % self.members.len())
            .find(is_worth_a_try)?;
        self.turn.set(next);
        Some(next)
    }

    pub async fn lend_for_load(self: &Rc<Self>) -> Option<Lent> {
        let (since, replica) = (Instant::now(), self.next_replica()?);
        self.close_outdated();
        let member = &self.members[replica];
        if member.idle.is_empty() && !member.is_connecting.replace(true) {
            // A slow one is there for later loads.
            timeout(CONNECT_PATIENCE, spawn_local(self.clone().add_connection(replica))).await.ok();
        }
        let mut connection = member.idle.take(&self.database)?;
        let mut in_use = InUse { pool: self.clone(), replica, rest: Some(LONGEST_REST) };
        if self.catch_up(replica, &mut connection, since, LOAD_PATIENCE).await? {
            member.last_rest.take();
            return Some(Lent { server: connection.identity.id.clone(), connection, in_use });
        }
        member.last_rest.update(|it| (it * 2).clamp(SHORTEST_REST, LONGEST_REST));
        in_use.rest = Some(member.last_rest.get());
        member.idle.give_back(connection);
        None
    }

    async fn add_connection(self: Rc<Self>, replica: usize) {
        let (member, connected) = (
            &self.members[replica],
            self.database.connect_to_replica(replica, Purpose::Load).await,
        );
        member.is_connecting.set(false);
        match connected {
            Ok(connection) => member.idle.give_back(connection),
            Err(error) => self.note_failure(replica, &error),
        }
    }

    /// It has yet to catch up.
    pub async fn connect_for_scan(&self) -> Option<(usize, Connection)> {
        let replica = self.next_replica()?;
        let connected = self.database.connect_to_replica(replica, Purpose::Scan).await;
        Some((replica, connected.inspect_err(|error| self.note_failure(replica, error)).ok()?))
    }

    pub async fn has_caught_up_for_scan(
        &self,
        replica: usize,
        connection: &mut Connection,
    ) -> bool {
        self.catch_up(replica, connection, Instant::now(), SCAN_PATIENCE).await == Some(true)
    }

    /// Whether it replays in time every commit that had ended by `since`. None if either server fails.
    async fn catch_up(
        &self,
        replica: usize,
        connection: &mut Connection,
        since: Instant,
        patience: Duration,
    ) -> Option<bool> {
        let (primary, began) = (self.primary_place(since).await?, Instant::now());
        for look in 0.. {
            let replayed = timeout(SILENCE, connection.replayed(&primary))
                .await
                .map_err(Error::from)
                .flatten();
            let replayed = replayed.inspect_err(|error| self.note_failure(replica, error)).ok()?;
            // A standby of a promoted standby does not show its new timeline at once.
            if replayed > primary.end && replayed > self.primary_place(Instant::now()).await?.end {
                self.note_failure(replica, &Error::unfit(FOLLOWS_ANOTHER));
                return None;
            }
            if replayed >= primary.inserted {
                return Some(true);
            }
            if began.elapsed() > patience {
                break;
            }
            if replayed >= primary.flushed && began.elapsed() > FLUSH_AFTER {
                self.probe.flush(&self.database).await;
            }
            if look >= LOOKS_WITHOUT_PAUSE {
                sleep(began.elapsed() / 4).await;
            }
        }
        Some(false)
    }

    async fn primary_place(&self, since: Instant) -> Option<PrimaryPlace> {
        timeout(SILENCE * 2, self.probe.place(&self.database, since)).await.ok()?.ok()
    }

    fn note_failure(&self, replica: usize, error: &Error) {
        self.database.replicas[replica].note_trouble(error, Instant::now());
        self.members[replica].rests_until.set(Some(Instant::now() + LONGEST_REST));
        self.members[replica].idle.abandon();
    }

    pub fn close_outdated(&self) {
        self.members.iter().for_each(|member| member.idle.close_outdated(&self.database));
        self.probe.close_if_idle();
    }
}

impl Lent {
    /// For what it has given, which counts only if it came from the server that had caught up.
    pub fn accept<T>(&mut self, outcome: Result<T, Error>) -> Option<T> {
        let InUse { pool, replica, rest } = &mut self.in_use;
        match outcome.map_err(Error::without_data) {
            // The primary will say the same, if it is the key's fault or the route's.
            Err(error) if error.is_about_data() || error.is_about_schema() => *rest = None,
            Err(error) => pool.note_failure(*replica, &error),
            Ok(found) => {
                *rest = None;
                return (self.connection.identity.id == self.server).then_some(found);
            }
        }
        None
    }

    pub fn give_back(self, loaded_keys: usize) {
        let InUse { pool, replica, .. } = &self.in_use;
        pool.database.replicas[*replica].loads.fetch_add(loaded_keys as u64, Relaxed);
        pool.members[*replica].idle.give_back(self.connection);
    }
}
