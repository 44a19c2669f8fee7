//! Runs a route's query. Invariant: a key comes back absent only from a query that succeeded.

use bytes::Bytes;
use sqlx::{Row as _, ValueRef};

use super::plan::LoadQuery;
use super::value::stored_value;
use crate::key::{Kind, Param};
use crate::postgres::connect::connection::Connection;
use crate::postgres::error::Error;

/// What Postgres has for one key.
#[derive(Clone, Debug, PartialEq)]
pub enum Row {
    Value(Bytes),
    Absent,
    Ambiguous,
}

impl Connection {
    /// One `Row` for each key. A query that does not batch takes a single key.
    pub async fn load(&mut self, load: &LoadQuery, keys: &[&[Param]]) -> Result<Vec<Row>, Error> {
        let rows = match self.query(load, keys).await {
            // A row can raise such an error too, as through `to_tsquery`. Then other keys still
            // load.
            Err(error)
                if error.is_about_schema()
                    && self.query(load, &[&made_up_key(load)]).await.is_ok() =>
            {
                Err(error.blamed_on_data())
            }
            rows => rows,
        };
        self.identity.ensure_primary().and(rows)
    }

    /// Loads a made-up key, because privileges are checked only when a query runs.
    pub async fn try_out(&mut self, load: &LoadQuery) -> Result<(), Error> {
        let rows = self.query(load, &[&made_up_key(load)]).await;
        self.identity.ensure_primary().and(rows).map(drop)
    }

    async fn query(&mut self, load: &LoadQuery, keys: &[&[Param]]) -> Result<Vec<Row>, Error> {
        let mut query = sqlx::query(load.sql.clone());
        for (at, kind) in load.kinds.iter().enumerate() {
            query = match (&keys[0][at], kind) {
                _ if load.batches => {
                    query.bind(keys.iter().map(|key| key[at].text()).collect::<Vec<_>>())
                }
                (Param::Integer(number), Kind::Int2) => query.bind(*number as i16),
                (Param::Integer(number), Kind::Int4) => query.bind(*number as i32),
                (Param::Integer(number), _) => query.bind(*number),
                (Param::Uuid(id), _) => query.bind(*id),
                (Param::Text(text), _) => query.bind(text.as_str()),
            };
        }
        let mut rows = vec![None; keys.len()];
        for row in self.in_session(async |inner| Ok(query.fetch_all(inner).await?)).await? {
            let value = row.try_get_raw(1)?;
            let found = match value.as_bytes() {
                Ok(bytes) if !value.is_null() => Row::Value(stored_value(load.value_type, bytes)?),
                _ => Row::Absent,
            };
            if let Some(slot) = rows.get_mut((row.try_get::<i64, _>(0)? as usize).wrapping_sub(1)) {
                *slot = Some(if slot.is_some() { Row::Ambiguous } else { found });
            }
        }
        Ok(rows.into_iter().map(|row| row.unwrap_or(Row::Absent)).collect())
    }
}

fn made_up_key(load: &LoadQuery) -> Vec<Param> {
    let param = |kind: &Kind| match kind {
        Kind::Int2 | Kind::Int4 | Kind::Int8 => Param::Integer(0),
        Kind::Uuid => Param::Uuid(uuid::Uuid::nil()),
        Kind::Date => Param::Text("2000-01-01".into()),
        Kind::Numeric | Kind::Text | Kind::Char | Kind::Citext => Param::Text("0".into()),
    };
    load.kinds.iter().map(param).collect()
}
