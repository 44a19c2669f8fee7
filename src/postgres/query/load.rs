//! Runs a route's query. Invariant: a key comes back absent only from a query that succeeded.

use bytes::Bytes;
use futures_util::TryStreamExt;
use futures_util::stream::BoxStream;
use sqlx::postgres::PgRow;
use sqlx::{Row as _, ValueRef};

use super::plan::LoadQuery;
use super::value::stored_value;
use crate::key::{Kind, Param};
use crate::postgres::connect::connection::Connection;
use crate::postgres::error::Error;

/// For the rows of several keys.
const MOST_BYTES: usize = 8 << 20;
const UNTRANSLATABLE: &str = "22P05";
const PROGRAM_LIMIT_EXCEEDED: &str = "54000";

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
            Err(error) if error.is_about_schema() => {
                match self.query(load, &[&made_up_key(load)]).await {
                    Ok(_) => Err(error.blamed_on_data()),
                    Err(other) if other.is_about_schema() && !error.is_outdated_statement() => {
                        Err(other)
                    }
                    Err(_) => Err(error),
                }
            }
            Err(error)
                if error.is(&[UNTRANSLATABLE])
                    && let [key] = keys
                    && !self.can_spell(key).await =>
            {
                Ok(vec![Row::Absent])
            }
            rows => rows,
        };
        self.ensure_meant_server().and(rows)
    }

    /// No row can have a key with a letter that the database's encoding lacks.
    async fn can_spell(&mut self, key: &[Param]) -> bool {
        let text: String = key.iter().map(Param::text).collect();
        !self
            .value::<bool>("$1::text is null", &[&text])
            .await
            .is_err_and(|error| error.is(&[UNTRANSLATABLE]))
    }

    /// Loads a made-up key, because privileges are checked only when a query runs.
    pub async fn try_out(&mut self, load: &LoadQuery) -> Result<(), Error> {
        let rows = self.query(load, &[&made_up_key(load)]).await;
        match self.ensure_meant_server().and(rows)?[..] {
            [Row::Ambiguous] if load.kinds.is_empty() => Err(Error::unfit(
                "it gives several rows for the route's one key; aggregate them, as with json_agg",
            )),
            _ => Ok(()),
        }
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
        let most_bytes = if keys.len() > 1 { MOST_BYTES } else { usize::MAX };
        for row in
            self.in_session(async |inner| collect(query.fetch(inner), most_bytes).await).await?
        {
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

/// Rows that are too large together fail as a fault in the data would, so the batch is split.
async fn collect(
    mut rows: BoxStream<'_, sqlx::Result<PgRow>>,
    most_bytes: usize,
) -> Result<Vec<PgRow>, Error> {
    let (mut kept, mut bytes) = (Vec::new(), 0);
    while let Some(row) = rows.try_next().await? {
        bytes += row.try_get_raw(1)?.as_bytes().map_or(0, <[u8]>::len);
        if bytes <= most_bytes { kept.push(row) } else { kept.clear() }
    }
    if bytes > most_bytes {
        return Err(Error::said(PROGRAM_LIMIT_EXCEEDED, "the rows are too large for one query"));
    }
    Ok(kept)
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
