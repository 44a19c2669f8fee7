//! Changes from a table that triggers fill, in format 2, which only adds a member to format 1.
//!
//! Invariant: a row leaves the outbox only after Redis has confirmed its invalidation.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use serde::Deserialize;

use super::outbox_cursor::Cursor;
use crate::postgres::catalog::publication::briefly_locking;
use crate::postgres::change::{BATCH, Batch, Cell, Health, RowChange, SourceStart, Watch};
use crate::postgres::connect::connection::{Connection, identifier, literal};
use crate::postgres::connect::database::Database;
use crate::postgres::connect::names::Names;
use crate::postgres::error::Error;
use crate::postgres::survey::survey::Survey;

/// Polled, because `NOTIFY` would make the application's commits queue for one lock.
const POLL: Duration = Duration::from_millis(20);

/// A row with more than this in its keys counts as a change to every key.
const LONGEST_KEYS: usize = 8 * 1024;

/// No column has this name. For an update it lists, as JSON, the compared columns that have changed.
const CHANGED: &str = "";

pub struct Outbox {
    table: String,
    position: u64,
    unconfirmed: Vec<i64>,
    emptied_at: Instant,
    was_full: bool,
    cursor: Cursor,
}

#[derive(Deserialize)]
struct Entry {
    id: i64,
    relation: u32,
    /// None for a truncation, and for keys that cannot be read.
    key_columns: Option<HashMap<String, Option<String>>>,
}

/// The statements that make the outbox, in `schema`, and every route's triggers.
pub fn install_outbox(names: &Names, schema: &str, survey: &Survey) -> Vec<String> {
    let name = &names.outbox;
    let outbox = format!("{}.{name}", identifier(schema));
    let mut tables: BTreeMap<&str, BTreeSet<String>> = BTreeMap::new();
    for route_survey in survey.routes.values() {
        for (family, watch) in route_survey.families.iter().zip(&route_survey.watches) {
            let read = route_survey.derivation.dependencies[watch.dependency].read.iter().flatten();
            let compared: Vec<_> = read.map(|column| format!("={column}")).collect();
            // Partitions inherit their parent's row trigger.
            for table in
                family.iter().filter(|table| !table.partition || table.oid == family[0].oid)
            {
                tables
                    .entry(&table.name)
                    .or_default()
                    .extend(watch.columns.iter().chain(&compared).map(|column| literal(column)));
            }
        }
    }
    let triggers = tables.into_iter().map(|(table, columns)| {
        let columns = Vec::from_iter(columns).join(", ");
        briefly_locking(&[table], &format!(
            "\ncreate or replace trigger {name} after insert or update or delete on {table} for each row execute function {outbox}({columns});\n\
             create or replace trigger {name}_truncate after truncate on {table} execute function {outbox}();\n\
             alter table {table} enable always trigger {name}, enable always trigger {name}_truncate;\n"
        ))
    });
    let objects = include_str!("sql/outbox.sql").replace("OUTBOX", &outbox);
    let role = &survey.server.role;
    let grants = format!(
        "grant select, delete on {outbox} to {role};\ngrant select, update on sequence {outbox}_position to {role};\n"
    );
    let objects =
        format!("begin; set local search_path = pg_catalog, pg_temp;\n{objects}{grants}commit;");
    std::iter::once(objects).chain(triggers).collect()
}

/// `ENABLE TRIGGER ALL` leaves a trigger firing only for sessions that are not replicas.
pub fn rearm_trigger(names: &Names, table: &str) -> String {
    briefly_locking(
        &[table],
        &format!("alter table {table} enable always trigger {};", names.outbox),
    )
}

pub fn remove_outbox(names: &Names) -> String {
    let name = &names.outbox;
    briefly_locking(
        &[],
        &format!(
            "drop function if exists {name}() cascade; drop table if exists {name}; drop sequence if exists {name}_position;"
        ),
    )
}

impl Connection {
    /// Does to no row what the leader does to each.
    pub async fn try_outbox(&mut self, names: &Names) -> Result<(), Error> {
        let table = &names.outbox;
        self.execute(&format!(
            "delete from {table} where id < 0; select last_value from {table}_position"
        ))
        .await
    }

    /// Waits until the leader has taken every row that has committed, and gives its position then.
    pub async fn outbox_position(
        &mut self,
        names: &Names,
        patience: Duration,
    ) -> Result<u64, Error> {
        let (table, began, mut newest) = (&names.outbox, Instant::now(), i64::MAX);
        let look = format!(
            "(select json_build_array((select max(id) from {table} where id <= $1::int8), last_value) from {table}_position)"
        );
        while began.elapsed() < patience {
            match self.value(&look, &[&newest.to_string()]).await? {
                (None, position) => return Ok(position),
                (Some(id), _) => newest = id,
            }
            tokio::time::sleep(POLL / 5).await;
        }
        Err(Error::TimedOut)
    }

    /// The schema that holds the outbox, or that would.
    pub async fn outbox_schema(&mut self, names: &Names) -> Result<String, Error> {
        let schema =
            "coalesce((select nspname from pg_class c join pg_namespace n on n.oid = relnamespace
                                where c.oid = to_regclass($1)), current_schema(), 'public')";
        self.value(schema, &[&names.outbox]).await
    }
}

impl Outbox {
    /// Skips the first batch if it still begins with the id `stuck_at`.
    pub async fn claim(
        database: &Database,
        control: &mut Connection,
        stuck_at: Option<u64>,
    ) -> Result<Option<(Self, SourceStart)>, Error> {
        let table = database.names.outbox.clone();
        database.ensure_sessions_last(control).await?;
        if !control.try_lock(&table).await? {
            return Ok(None);
        }
        // This takes the lock from a leader that has frozen.
        control.execute("set idle_session_timeout = '5s'").await?;
        // The table looks tiny to the planner, however many dead rows it has.
        control.execute("set enable_seqscan = off; set enable_bitmapscan = off").await?;
        let timeline = control.timeline().await?;
        let timeline =
            timeline.map_or_else(|| control.identity.id.clone(), |it| format!("{it:08X}"));
        if let Some(id) = stuck_at {
            skip_batch(control, &table, id).await?;
        }
        let facts = format!(
            "(select json_build_array(to_regclass($1)::oid::int8, last_value) from {table}_position)"
        );
        let (oid, start): (u32, u64) = control.value(&facts, &[&table]).await?;
        // The last leader may have told the fleet of the next position, for other rows than ours.
        control.execute(&format!("select setval('{table}_position', {})", start + 1)).await?;
        let lineage = format!("outbox:{oid}:{timeline}");
        let outbox = Self {
            table,
            position: start + 1,
            unconfirmed: Vec::new(),
            emptied_at: Instant::now(),
            was_full: false,
            cursor: Cursor::new(),
        };
        Ok(Some((outbox, SourceStart { lineage, confirmed: start, end: start + 1, durable: true })))
    }

    pub async fn next(
        &mut self,
        control: &mut Connection,
        watches: &[Watch],
        deadline: Instant,
    ) -> Result<Batch<RowChange>, Error> {
        if !self.was_full {
            tokio::time::sleep_until(deadline.min(self.cursor.polled_at + POLL).into()).await;
        }
        if self.cursor.wants_writers() {
            match control.writers(&[&self.table]).await {
                // Without pg_locks, nothing is settled, and polls cost more beside a long
                // transaction.
                Err(Error::Said { .. }) => self.cursor.skip_writers(),
                writers => self.cursor.note_writers(writers?),
            }
        }
        let (poll, table) = (self.cursor.begin(), &self.table);
        let after = poll.after.to_string();
        let mut select = async |keys: &str| {
            let sql = format!(
                "select id, relation::int8, {keys} as key_columns from {table} where id > $1::int8 order by id limit {BATCH}"
            );
            control.rows::<Entry>(&sql, &[&after]).await
        };
        let entries = match select(&format!(
            "case when octet_length(key_columns::text) <= {LONGEST_KEYS} then key_columns end"
        ))
        .await
        {
            // Some key cannot be sent, so the rows' routes are purged.
            Err(error) if error.is_about_data() => select("null").await?,
            entries => entries?,
        };
        self.was_full = entries.len() == BATCH;
        if poll.is_complete() && !self.was_full {
            self.emptied_at = self.cursor.polled_at;
        }
        self.cursor.finish(
            poll,
            entries.first().zip(entries.last()).map(|(first, last)| first.id..=last.id),
            self.was_full,
        );
        self.position += u64::from(!entries.is_empty());
        let mut batch = Batch { position: self.position, ..Batch::default() };
        for entry in &entries {
            let cell =
                |name: &str| match entry.key_columns.as_ref().and_then(|columns| columns.get(name))
                {
                    Some(Some(text)) => Cell::Text(text.as_bytes()),
                    Some(None) => Cell::Null,
                    None => Cell::Unknown,
                };
            let watching = watches.iter().filter(|watch| watch.relations.contains(&entry.relation));
            let changed = entry.key_columns.as_ref().and_then(|it| it.get(CHANGED)?.as_deref());
            let changed: Option<Vec<String>> = changed.and_then(|it| serde_json::from_str(it).ok());
            let heeds = |watch: &&Watch| {
                changed
                    .as_ref()
                    .is_none_or(|all| watch.heeds_update(|name| all.iter().any(|it| it == name)))
            };
            batch.changes.extend(watching.filter(heeds).map(|watch| watch.change(true, cell)));
        }
        self.unconfirmed = entries.iter().map(|entry| entry.id).collect();
        Ok(batch)
    }

    /// The id that the batch in hand begins with.
    pub fn first_unconfirmed(&self) -> Option<u64> {
        self.unconfirmed.first().map(|id| id.cast_unsigned())
    }

    pub fn awaits_confirmation(&self) -> bool {
        !self.unconfirmed.is_empty()
    }

    pub async fn confirm(&mut self, control: &mut Connection) -> Result<(), Error> {
        if self.unconfirmed.is_empty() {
            return Ok(());
        }
        let Self { table, position, .. } = self;
        let ids = self.unconfirmed.iter().map(|id| id.to_string()).collect::<Vec<_>>().join(",");
        control.execute(&format!("delete from {table} where id = any ('{{{ids}}}'); select setval('{table}_position', {position})")).await?;
        self.unconfirmed.clear();
        Ok(())
    }

    pub fn health(&self) -> Health {
        Health { lag: Some(self.emptied_at.elapsed()), retained_wal: 0 }
    }
}

/// A position past any that Redis can have tells the leader to purge.
async fn skip_batch(control: &mut Connection, table: &str, first: u64) -> Result<(), Error> {
    if control.value::<Option<u64>>(&format!("(select min(id) from {table})"), &[]).await?
        == Some(first)
    {
        tracing::warn!(
            "dropping a batch of the outbox that no leader gets past; the routes will be purged"
        );
        control.execute(&format!("select setval('{table}_position', last_value + 2) from {table}_position; delete from {table} where id in (select id from {table} order by id limit {BATCH})")).await?;
    }
    Ok(())
}
