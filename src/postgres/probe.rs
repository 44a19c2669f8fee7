//! What a strict read asks of Postgres. Invariant: no call touches a table.

use super::{Connection, Error, Names};

impl Connection {
    /// Every commit that has returned, with `synchronous_commit` on, lies at or before this.
    pub async fn flushed_position(&mut self) -> Result<u64, Error> {
        let query = sqlx::query_scalar("select (pg_current_wal_flush_lsn() - '0/0')::int8");
        let position: i64 =
            tokio::time::timeout(self.patience, query.fetch_one(&mut self.inner)).await??;
        Ok(position.cast_unsigned())
    }

    /// A failover starts a new timeline, whose positions mean nothing on the old one.
    pub async fn timeline(&mut self) -> Result<u32, Error> {
        self.value("('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::int", &[])
            .await
    }

    /// Commits an empty message, which moves a flush point that rests inside a record.
    pub async fn nudge(&mut self, names: &Names) -> Result<(), Error> {
        self.execute(&format!("select pg_logical_emit_message(true, '{}', '')", names.slot)).await
    }
}
