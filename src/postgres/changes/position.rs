//! Where Postgres stands in its log. Invariant: no call touches a table.

use serde::{Deserialize, Serialize};

use crate::postgres::connect::connection::Connection;
use crate::postgres::connect::names::Names;
use crate::postgres::error::Error;

pub const WAL_PAGE: u64 = 8192;

/// One database, on a primary or on any standby that may take its place. It is stored.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct DatabaseId {
    pub name: String,
    /// The system identifier of its cluster.
    pub system: String,
}

/// The timeline in a `SourceStart::lineage`.
pub fn timeline_of(lineage: &str) -> Option<u32> {
    let (_, timeline) = lineage.rsplit_once(':')?;
    u32::from_str_radix(timeline, if is_outbox(lineage) { 16 } else { 10 }).ok()
}

pub fn is_outbox(lineage: &str) -> bool {
    lineage.starts_with("outbox")
}

impl Connection {
    /// Every commit that has returned, with `synchronous_commit` on, lies at or before this.
    pub async fn flushed_position(&mut self) -> Result<u64, Error> {
        self.position("select (pg_current_wal_flush_lsn() - '0/0')::int8").await
    }

    /// The same whatever `synchronous_commit` is. The stream gets there only after a flush.
    pub async fn inserted_position(&mut self) -> Result<u64, Error> {
        self.position("select (pg_current_wal_insert_lsn() - '0/0')::int8").await
    }

    /// Whether the server, the database or any role has `synchronous_commit` off by default. A
    /// setting of our own role's hides the server's, which then counts as off.
    pub async fn commits_asynchronously(&mut self) -> Result<bool, Error> {
        let is_off = "(select reset_val = 'off' from pg_settings where name = 'synchronous_commit') or exists (
            select from pg_db_role_setting, unnest(setconfig) setting
            where setdatabase in (0, (select oid from pg_database where datname = current_database()))
              and setting ~* '^synchronous_commit='
              and (setting ~* '=(off|false|no|0)$' or setrole = (select oid from pg_roles where rolname = session_user)))";
        Ok(self.optional_value(is_off).await?.unwrap_or(false))
    }

    async fn position(&mut self, sql: &'static str) -> Result<u64, Error> {
        let query = sqlx::query_scalar(sql);
        let position: i64 =
            self.in_session(async |inner| Ok(query.fetch_one(inner).await?)).await?;
        Ok(position.cast_unsigned())
    }

    /// Nothing if the server does not tell.
    pub async fn database_id(&mut self) -> Result<Option<DatabaseId>, Error> {
        self.optional_value("(select json_build_object('name', current_database(), 'system', system_identifier::text) from pg_control_system())").await
    }

    /// A failover starts a new timeline, whose positions mean nothing on the old one.
    pub async fn timeline(&mut self) -> Result<Option<u32>, Error> {
        self.optional_value("('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::int")
            .await
    }

    /// Differs after a crash, which resets the statistics. A crash also undoes asynchronous commits
    /// and empties unlogged tables, and leaves no word of either in the feed.
    pub async fn last_recovery(&mut self) -> Result<Option<String>, Error> {
        self.optional_value("(select extract(epoch from stats_reset)::text from pg_stat_archiver)")
            .await
    }

    /// Those that a logical feed calls, and the role may not.
    pub async fn forbidden_functions(
        &mut self,
        has_strict_routes: bool,
    ) -> Result<Vec<String>, Error> {
        let forbidden = "array(select oid::regprocedure::text from pg_proc
                           where (proname in ('pg_current_wal_lsn', 'pg_current_wal_flush_lsn', 'pg_current_snapshot')
                                  or proname = 'pg_logical_emit_message' and $1::bool)
                             and not has_function_privilege(oid, 'execute'))";
        self.value(forbidden, &[&has_strict_routes.to_string()]).await
    }

    /// The stream stops short of a flush point that rests inside a record, which it can only at
    /// the end of a page. An empty message moves it on.
    pub async fn move_flush_point(&mut self, position: u64, names: &Names) -> Result<(), Error> {
        if position.is_multiple_of(WAL_PAGE) { self.flush_log(names).await } else { Ok(()) }
    }

    pub async fn flush_log(&mut self, names: &Names) -> Result<(), Error> {
        self.execute(&format!("select pg_logical_emit_message(true, '{}', '')", names.slot)).await
    }
}
