//! Connects to the database, and names what snowshed keeps there.
//!
//! Invariant: a connection has its session's settings, either by the server's own word or by
//! bringing them to each transaction.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use serde::Deserialize;

use super::bridge::Bridge;
use super::identity::{IDENTITY, Identity, Sighting, Whereabouts};
use super::login::log_in;
use super::session::Session;
use super::target::{Host, Target};
use super::{Connection, Error, Purpose};
use crate::config::{self, Changes};

/// Time for the server's own timeout to arrive before the connection counts as silent.
const GRACE: Duration = Duration::from_millis(500);

/// The namespace allows only characters that need no escaping in any of these.
#[derive(Clone)]
pub struct Names {
    pub publication: String,
    pub slot: String,
    pub trial_slot: String,
    pub outbox: String,
}

pub struct Database {
    pub settings: config::Postgres,
    pub names: Names,
    pub whereabouts: Whereabouts,
    pub session: Session,
    pub(super) direct: Target,
    /// Where loads go, if that is not `direct`.
    pooler: Option<Target>,
    /// For `direct` and `pooler`, the host that last had the primary.
    last_hosts: [AtomicUsize; 2],
}

#[derive(Deserialize)]
struct Greeting {
    identity: Identity,
    has_options: bool,
    is_read_only: bool,
    version: u32,
    encoding: String,
}

impl Database {
    pub fn new(settings: &config::Postgres, namespace: &str) -> Result<Self, Error> {
        let direct = Target::new(settings.direct_url.as_ref().unwrap_or(&settings.url))?;
        let pooler =
            settings.direct_url.as_ref().map(|_| Target::new(&settings.url)).transpose()?;
        Ok(Self {
            session: Session::new(settings),
            direct,
            pooler,
            last_hosts: Default::default(),
            whereabouts: Whereabouts::default(),
            settings: settings.clone(),
            names: Names {
                publication: namespace.to_owned(),
                slot: namespace.to_owned(),
                trial_slot: format!("{namespace}_trial"),
                outbox: format!("{namespace}_outbox"),
            },
        })
    }

    /// Of several hosts, it takes the first that accepts writes, or else a primary that does not.
    pub async fn connect(&self, purpose: Purpose) -> Result<Connection, Error> {
        let pooler = self.pooler.as_ref().filter(|_| purpose == Purpose::Load);
        let (target, last) =
            (pooler.unwrap_or(&self.direct), &self.last_hosts[usize::from(pooler.is_some())]);
        let (at, count, first) = (Instant::now(), target.hosts.len(), last.load(Relaxed));
        let limit =
            target.connect_timeout().unwrap_or(self.session.connect_timeout(purpose) + GRACE);
        let (mut found, mut failures) = (None, Vec::new());
        for index in (0..count).map(|step| (first + step) % count) {
            let host = &target.hosts[index];
            let opening = self.open(target, host, purpose, pooler.is_some());
            match tokio::time::timeout(limit, opening).await.map_err(Error::from).flatten() {
                Err(Error::Unreachable(why)) => failures.push(format!("{}: {why}", host.address)),
                Err(error) => return Err(error),
                Ok(fenced)
                    if fenced.is_read_only && !fenced.identity.standby && target.needs_writes() =>
                {
                    failures.push(format!(
                        "{}: it is read-only, and the URL has target_session_attrs=read-write",
                        host.address
                    ));
                    fenced.close().await;
                }
                Ok(standby) if standby.identity.standby && found.is_some() => standby.close().await,
                Ok(connection) => {
                    last.store(index, Relaxed);
                    if !found.insert(connection).is_read_only {
                        break;
                    }
                }
            }
        }
        let found = found.filter(|it| !it.identity.standby || failures.is_empty());
        let mut connection = found.ok_or_else(|| Error::Unreachable(failures.join("; ").into()))?;
        if pooler.is_none() {
            self.whereabouts.record(Sighting { identity: connection.identity.clone(), at });
        }
        connection.generation = self.whereabouts.generation();
        if matches!(purpose, Purpose::Load | Purpose::Scan) {
            connection.identity.ensure_primary()?;
        }
        Ok(connection)
    }

    /// The host on which `connect` last found the primary.
    pub(super) fn direct_host(&self) -> &Host {
        &self.direct.hosts[self.last_hosts[0].load(Relaxed)]
    }

    /// Fails if `direct` leads to a pooler that moves a connection between sessions.
    pub async fn ensure_sessions_last(&self, first: &mut Connection) -> Result<(), Error> {
        if !first.is_pooled() {
            return Ok(());
        }
        let (mut second, mut seen) = (self.connect(Purpose::Control).await?, Vec::new());
        for is_first in [true, true, false, false, true, false, true] {
            let process: u32 = if is_first { &mut *first } else { &mut second }
                .value("pg_backend_pid()", &[])
                .await?;
            seen.push((is_first, process));
        }
        second.close().await;
        if seen.iter().all(|(is_first, process)| *is_first == (*process == seen[0].1)) {
            return Ok(());
        }
        Err(Error::unfit(
            "the URL leads to a transaction pooler, which cannot hold the outbox's lock; set `direct_url` in [postgres] to the server itself",
        ))
    }

    pub fn has_pooler(&self) -> bool {
        self.pooler.is_some()
    }

    async fn open(
        &self,
        target: &Target,
        host: &Host,
        purpose: Purpose,
        is_pooler: bool,
    ) -> Result<Connection, Error> {
        let theirs = target.url.get("options").unwrap_or_default();
        if !is_pooler {
            let options = format!("{theirs} {}", self.session.options(purpose));
            match self.start(target, host, purpose, &options, false).await {
                Ok((mut connection, greeting)) if greeting.has_options => {
                    self.adjust(&mut connection, purpose, &greeting).await?;
                    return Ok(connection);
                }
                Ok((connection, _)) => connection.close().await,
                Err(error) if !error.to_string().contains("unsupported startup parameter") => {
                    return Err(error);
                }
                Err(_) if self.settings.changes == Changes::Off => {}
                Err(_) => {
                    return Err(Error::unfit(
                        "the URL leads to a connection pooler; set `direct_url` in [postgres] to the server itself",
                    ));
                }
            }
        }
        Ok(self.start(target, host, purpose, theirs, true).await?.0)
    }

    async fn start(
        &self,
        target: &Target,
        host: &Host,
        purpose: Purpose,
        options: &str,
        is_pooled: bool,
    ) -> Result<(Connection, Greeting), Error> {
        let mut startup = self.session.parameters();
        startup.extend((!options.is_empty()).then_some(("options", options)));
        let (inner, bridge) =
            Bridge::open(log_in(target, host, &startup).await?, !is_pooled).await?;
        let mut connection = Connection {
            inner,
            bridge,
            patience: self.session.timeout(purpose) + GRACE,
            begin: is_pooled.then(|| self.session.begin(purpose)),
            identity: Identity::default(),
            version: 0,
            generation: 0,
            is_read_only: false,
        };
        let greeting = format!(
            "select json_build_object('identity', {IDENTITY}, 'encoding', getdatabaseencoding(), \
             'version', current_setting('server_version_num')::int, \
             'is_read_only', current_setting('transaction_read_only')::bool, \
             'has_options', (select source = 'client' from pg_settings where name = 'row_security'))"
        );
        let greeting: Greeting = connection.simple_value(&greeting).await?;
        (connection.identity, connection.version) = (greeting.identity.clone(), greeting.version);
        connection.is_read_only = greeting.is_read_only;
        Ok((connection, greeting))
    }

    async fn adjust(
        &self,
        connection: &mut Connection,
        purpose: Purpose,
        greeting: &Greeting,
    ) -> Result<(), Error> {
        connection.execute(&self.session.statements(purpose)).await?;
        // Such a database may hold any bytes, and one bad key must not end a scan.
        if purpose == Purpose::Scan && greeting.encoding == "SQL_ASCII" {
            connection.execute("set client_encoding = SQL_ASCII").await?;
        }
        // Ends a long wait when we go, as on Ctrl-C. A server on Windows refuses it.
        if matches!(purpose, Purpose::Scan | Purpose::Setup) {
            connection.execute("set client_connection_check_interval = 100").await.ok();
        }
        Ok(())
    }
}
