//! Connects to the database.
//!
//! Invariant: a connection has its session's settings, either by the server's own word or by
//! bringing them to each transaction.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use serde::Deserialize;

use super::bridge::Bridge;
use super::connection::{Connection, SessionMode};
use super::login::log_in;
use super::names::Names;
use super::replica::Replica;
use super::server_identity::{CurrentServer, IDENTITY, ServerIdentity, ServerSeen};
use super::session::{HAS_TRANSACTION_TIMEOUT, IS_IN_UTC, Purpose, SessionSettings};
use super::target::{Host, Target};
use crate::config::{self, Changes};
use crate::postgres::error::Error;

/// Time for the server's own timeout to arrive before the connection counts as silent.
const GRACE: Duration = Duration::from_millis(500);

pub const LEADS_TO_POOLER: &str =
    "the URL leads to a connection pooler; set `direct_url` in [postgres] to the server itself";

pub struct Database {
    pub settings: config::Postgres,
    pub names: Names,
    pub current_server: CurrentServer,
    pub session: SessionSettings,
    pub direct: Target,
    /// Where loads go, if that is not `direct`.
    pooler: Option<Target>,
    pub replicas: Vec<Replica>,
    /// How many keys the primary has loaded for this process.
    pub primary_loads: AtomicU64,
    /// For `direct` and `pooler`, the host that last had the primary.
    last_hosts: [AtomicUsize; 2],
}

/// What a URL leads to.
#[derive(Clone, Copy, PartialEq)]
enum Way {
    Primary,
    Pooler,
    /// Or to a pooler before one.
    Replica,
}

#[derive(Deserialize)]
struct SessionFacts {
    identity: ServerIdentity,
    has_options: bool,
    is_read_only: bool,
    is_in_utc: bool,
    version: u32,
    encoding: String,
}

impl Database {
    pub fn new(settings: &config::Postgres, namespace: &str) -> Result<Self, Error> {
        let direct = Target::new(settings.direct_url.as_ref().unwrap_or(&settings.url))?;
        let pooler =
            settings.direct_url.as_ref().map(|_| Target::new(&settings.url)).transpose()?;
        Ok(Self {
            session: SessionSettings::new(settings),
            direct,
            pooler,
            replicas: settings.replicas.iter().map(Replica::new).collect::<Result<_, _>>()?,
            primary_loads: AtomicU64::new(0),
            last_hosts: Default::default(),
            current_server: CurrentServer::default(),
            settings: settings.clone(),
            names: Names::new(namespace),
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
            let opening = self.open(
                target,
                host,
                purpose,
                if pooler.is_some() { Way::Pooler } else { Way::Primary },
            );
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
            self.current_server.record(ServerSeen { identity: connection.identity.clone(), at });
        }
        connection.generation = self.current_server.generation();
        if matches!(purpose, Purpose::Load | Purpose::Lookup | Purpose::Scan) {
            connection.identity.ensure_primary()?;
        }
        Ok(connection)
    }

    /// `Connection::replayed` says whether it is one.
    pub async fn connect_to_replica(
        &self,
        replica: usize,
        purpose: Purpose,
    ) -> Result<Connection, Error> {
        let (target, generation) =
            (&self.replicas[replica].target, self.current_server.generation());
        let limit =
            target.connect_timeout().unwrap_or(self.session.connect_timeout(purpose) + GRACE);
        let connection =
            tokio::time::timeout(limit, self.open(target, &target.hosts[0], purpose, Way::Replica))
                .await??;
        Ok(Connection { generation, may_be_standby: true, ..connection })
    }

    /// The host on which `connect` last found the primary.
    pub fn direct_host(&self) -> &Host {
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
        way: Way,
    ) -> Result<Connection, Error> {
        let theirs = target.url.get("options").unwrap_or_default();
        let mut is_refused = false;
        if way != Way::Pooler {
            let options = format!("{theirs} {}", self.session.options(purpose));
            match self.start(target, host, purpose, &options, SessionMode::Direct).await {
                Ok((mut connection, facts)) if facts.has_options => {
                    self.adjust(&mut connection, purpose, &facts).await?;
                    return Ok(connection);
                }
                Ok((connection, _)) => connection.close().await,
                Err(Error::OptionsRefused(_)) => is_refused = true,
                Err(error) => return Err(error),
            }
        }
        let mode = SessionMode::Pooled { begin: self.session.begin(purpose) };
        let (mut connection, facts) =
            self.start(target, host, purpose, theirs, mode).await.map_err(Error::cause)?;
        if is_refused && way == Way::Primary && self.settings.changes != Changes::Off {
            connection.close().await;
            return Err(Error::unfit(LEADS_TO_POOLER));
        }
        if let Err(error) = connection.execute("begin").await {
            return Err(Error::unfit(format!(
                "the pooler refuses a transaction, as in statement mode ({error}); set its pool_mode to transaction or session"
            )));
        }
        connection.execute("rollback").await?;
        if let SessionMode::Pooled { begin } = &mut connection.mode
            && facts.version >= HAS_TRANSACTION_TIMEOUT
        {
            *begin += "set local transaction_timeout = 0;";
        }
        Ok(connection)
    }

    async fn start(
        &self,
        target: &Target,
        host: &Host,
        purpose: Purpose,
        options: &str,
        mode: SessionMode,
    ) -> Result<(Connection, SessionFacts), Error> {
        let mut startup = self.session.parameters();
        startup.extend((!options.is_empty()).then_some(("options", options)));
        let (inner, bridge) = Bridge::open(
            log_in(target, host, &startup).await?,
            matches!(mode, SessionMode::Direct),
        )
        .await?;
        let mut connection = Connection {
            inner,
            bridge,
            timeout_limit: self.session.timeout(purpose) + GRACE,
            mode,
            identity: ServerIdentity::default(),
            version: 0,
            generation: 0,
            is_read_only: false,
            may_be_standby: false,
            is_in_utc: true,
            remembered: Default::default(),
        };
        let facts = format!(
            "select json_build_object('identity', {IDENTITY}, 'encoding', getdatabaseencoding(), \
             'version', current_setting('server_version_num')::int, 'is_in_utc', {IS_IN_UTC}, \
             'is_read_only', current_setting('transaction_read_only')::bool, \
             'has_options', (select source = 'client' from pg_settings where name = 'row_security'))"
        );
        let facts: SessionFacts = connection.simple_value(&facts).await?;
        (connection.identity, connection.version) = (facts.identity.clone(), facts.version);
        (connection.is_read_only, connection.is_in_utc) = (facts.is_read_only, facts.is_in_utc);
        Ok((connection, facts))
    }

    async fn adjust(
        &self,
        connection: &mut Connection,
        purpose: Purpose,
        facts: &SessionFacts,
    ) -> Result<(), Error> {
        connection.execute(&self.session.statements(purpose, facts.version)).await?;
        // Such a database may hold any bytes, and one bad key must not end a scan.
        if purpose == Purpose::Scan && facts.encoding == "SQL_ASCII" {
            connection.execute("set client_encoding = SQL_ASCII").await?;
        }
        // Ends a long wait when we go, as on Ctrl-C. A server on Windows refuses it.
        if matches!(purpose, Purpose::Scan | Purpose::Setup) {
            connection.execute("set client_connection_check_interval = 100").await.ok();
        }
        Ok(())
    }

    /// The server that a new connection reached within `age`, making one if need be.
    pub async fn confirm_server(&self, age: Duration) -> Result<ServerIdentity, Error> {
        let asked_at = Instant::now();
        let recent = || self.current_server.latest().filter(|it| it.at + age >= asked_at);
        if let Some(seen) = recent() {
            return Ok(seen.identity);
        }
        let _looking = self.current_server.looking.lock().await;
        if let Some(seen) = recent() {
            return Ok(seen.identity);
        }
        let connection = self.connect(Purpose::Control).await?;
        let identity = connection.identity.clone();
        tokio::task::spawn_local(connection.close());
        Ok(identity)
    }

    /// Fails unless `direct_url` leads to the server with this id, as the pooler just has.
    pub async fn ensure_server_is(&self, id: &str) -> Result<(), Error> {
        let is_known = self.current_server.latest().is_some_and(|it| it.identity.id == id);
        if is_known || self.confirm_server(Duration::from_millis(200)).await?.id == id {
            return Ok(());
        }
        Err(Error::unfit(
            "`url` and `direct_url` lead to different servers or databases; point both at the primary",
        ))
    }
}
