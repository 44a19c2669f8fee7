//! What Postgres says of our replication slots. Invariant: nothing here changes one.

use serde::Deserialize;

use crate::postgres::connect::connection::Connection;
use crate::postgres::connect::names::Names;
use crate::postgres::error::Error;

#[derive(Deserialize)]
pub struct Slot {
    pub name: String,
    /// The process that holds it.
    pub holder: Option<u32>,
    pub temporary: bool,
    /// Whether it decodes this database with `pgoutput`.
    pub ours: bool,
    pub lost: bool,
    /// None until it has been made.
    pub confirmed: Option<u64>,
    pub retained_wal: u64,
    /// While it is being made, the processes whose transactions it waits for.
    pub blockers: Vec<u32>,
}

impl Connection {
    pub async fn slots(&mut self, names: &Names) -> Result<Vec<Slot>, Error> {
        let sql = "select slot_name as name, active_pid as holder, temporary, confirmed_flush_lsn - '0/0' as confirmed,
                          coalesce(database = current_database() and plugin = 'pgoutput', false) as ours,
                          coalesce(wal_status = 'lost' or to_jsonb(slot) ->> 'invalidation_reason' is not null, false) as lost,
                          case when not pg_is_in_recovery() and restart_lsn is not null
                               then pg_current_wal_lsn() - restart_lsn else 0 end as retained_wal,
                          coalesce(case when confirmed_flush_lsn is null then pg_blocking_pids(active_pid) end, '{}') as blockers
                   from pg_replication_slots slot where slot_name in ($1, $2)";
        self.rows(sql, &[&names.slot, &names.trial_slot]).await
    }
}
