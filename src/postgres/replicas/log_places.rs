//! Where the primary and a replica stand in the log, and whether that is the same log.
//!
//! Invariant: positions are compared only within one database, one timeline and one set of settings.

use std::sync::Arc;

use serde::Deserialize;

use crate::postgres::changes::position::WAL_PAGE;
use crate::postgres::connect::connection::Connection;
use crate::postgres::connect::session::VALUE_SETTINGS;
use crate::postgres::error::Error;

const PAGE_HEADER: u64 = 24;

/// What a replica must share with the primary, and what never changes during a connection.
#[derive(Deserialize)]
pub struct Origin {
    system: String,
    database: String,
    /// Those that shape a value, and that a server's own files can set.
    settings: Vec<(String, String)>,
}

#[derive(Clone)]
pub struct PrimaryPlace {
    pub origin: Arc<Origin>,
    timeline: u32,
    pub flushed: u64,
    /// A replica that has come this far has every commit that had ended, asynchronous ones too.
    pub inserted: u64,
    /// A replica that had come further by then follows another primary.
    pub end: u64,
    /// It grows whenever a transaction ends.
    pub ended: u64,
}

/// A standby of the primary's database.
#[derive(Clone)]
pub struct Replay {
    pub position: u64,
    /// Why snowshed may not load from it, though an application may.
    pub obstacle: Option<Error>,
}

pub const FOLLOWS_ANOTHER: &str = "it has been ahead of `url`, so it follows another primary";

impl Connection {
    async fn origin(&mut self) -> Result<Arc<Origin>, Error> {
        let sql = format!(
            "select system_identifier::text as system, current_database() as database,
                    array(select array[name, current_setting(name)] from unnest({VALUE_SETTINGS}) name) as settings
             from pg_control_system()"
        );
        self.remembering("origin", "", async |this| this.row(&sql, &[]).await).await
    }

    pub async fn primary_place(&mut self) -> Result<PrimaryPlace, Error> {
        // The snapshot is the statement's, and so older than the positions.
        let sql = "(select json_build_array(('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::int,
                        pg_current_wal_flush_lsn() - '0/0', pg_current_wal_insert_lsn() - '0/0',
                        pg_snapshot_xmax(seen)::text::numeric - (select count(*) from pg_snapshot_xip(seen)))
                    from pg_current_snapshot() seen)";
        let (origin, (timeline, flushed, inserted, ended)) =
            (self.origin().await?, self.value::<(_, _, u64, _)>(sql, &[]).await?);
        let end = inserted;
        // The last record may end at the start of a page, before its header.
        let inserted =
            if inserted % WAL_PAGE == PAGE_HEADER { inserted - PAGE_HEADER } else { inserted };
        Ok(PrimaryPlace { origin, timeline, flushed, inserted, end, ended })
    }

    /// How far this server has replayed the primary's log, if it may be loaded from.
    pub async fn replayed(&mut self, primary: &PrimaryPlace) -> Result<u64, Error> {
        let Replay { position, obstacle } = self.replay(primary).await?;
        obstacle.map_or(Ok(position), Err)
    }

    /// It is `Unfit` if this server does not replay the primary's log.
    pub async fn replay(&mut self, primary: &PrimaryPlace) -> Result<Replay, Error> {
        let sql = "json_build_array(pg_is_in_recovery(), pg_last_wal_replay_lsn() - '0/0', greatest(
                       (select timeline_id from pg_control_checkpoint()), (select min_recovery_end_timeline from pg_control_recovery()),
                       (select received_tli from pg_stat_wal_receiver)))";
        let (ours, theirs) = (self.origin().await?, &primary.origin);
        let (is_standby, replayed, timeline): (bool, Option<u64>, u32) =
            self.value(sql, &[]).await?;
        let other_setting = ours.settings.iter().zip(&theirs.settings).find(|(a, b)| a != b);
        // Without `pg_read_all_stats`, a new timeline shows only at the standby's next restartpoint.
        let old_timeline = (timeline < primary.timeline).then(|| {
            Error::said(
                "55000",
                &format!("it has yet to show that it follows timeline {}", primary.timeline),
            )
        });
        let obstacle = old_timeline.or(other_setting.map(|((name, _), (_, wanted))| {
            Error::unfit(format!(
                "it would make other values; set its {name} to '{wanted}', as on the primary"
            ))
        }));
        Err(Error::unfit(match replayed.filter(|_| is_standby) {
            _ if ours.system != theirs.system => "it belongs to another cluster than `url`".into(),
            _ if ours.database != theirs.database => format!(
                "it leads to the database {}, and `url` to {}",
                ours.database, theirs.database
            ),
            None => "it is not a standby, or has been promoted".into(),
            Some(_) if timeline > primary.timeline => format!(
                "it is on timeline {timeline}, and `url` leads to a server on {}",
                primary.timeline
            ),
            Some(position) => return Ok(Replay { position, obstacle }),
        }))
    }
}
