//! Reads version 1 of Postgres's `pgoutput` messages, as far as keys need.
//!
//! Invariant: when a row's key cannot be told, the whole route counts as changed.

use std::collections::{HashMap, HashSet};

use bytes::Buf;

use super::oversized::DROPPED;
use crate::postgres::change::{ColumnValue, RowChange, Watch};
use crate::postgres::connect::wire::text;
use crate::postgres::error::Error;

#[derive(Debug, PartialEq)]
pub enum Event {
    Begin {
        xid: u32,
    },
    Commit {
        end: u64,
    },
    /// Something that a route depends on changed.
    Touched,
    Nothing,
}

#[derive(Default)]
pub struct Decoder {
    /// Each relation's column names.
    columns: HashMap<u32, Vec<String>>,
}

impl Decoder {
    pub fn decode(
        &mut self,
        mut body: &[u8],
        watches: &[Watch],
        changes: &mut HashSet<RowChange>,
    ) -> Result<Event, Error> {
        let body = &mut body;
        let watching =
            |relation: u32| watches.iter().filter(move |watch| watch.relations.contains(&relation));
        match body.try_get_u8()? {
            b'B' => {
                skip(body, 16)?;
                return Ok(Event::Begin { xid: body.try_get_u32()? });
            }
            b'C' => {
                skip(body, 9)?;
                return Ok(Event::Commit { end: body.try_get_u64()? });
            }
            b'R' => self.learn_relation(body)?,
            b'T' => {
                let count = body.try_get_u32()?;
                skip(body, 1)?;
                for _ in 0..count {
                    changes.extend(watching(body.try_get_u32()?).map(Watch::truncation));
                }
                return Ok(Event::Touched);
            }
            b'I' | b'U' | b'D' => {
                let relation = body.try_get_u32()?;
                let names = self.columns.get(&relation).map_or(&[][..], Vec::as_slice);
                let mut earlier: Vec<ColumnValue<'_>> = Vec::new();
                while watching(relation).next().is_some() && body.try_get_u8().is_ok() {
                    let mut cells = tuple(body)?;
                    // An unchanged TOAST value is left out of the new row, but a key's is in the
                    // old.
                    for (cell, old) in cells
                        .iter_mut()
                        .zip(&earlier)
                        .filter(|(cell, _)| **cell == ColumnValue::Unchanged)
                    {
                        *cell = if *old == ColumnValue::Null { ColumnValue::Unknown } else { *old };
                    }
                    let cell = |name: &str| {
                        let at = names.iter().position(|each| each == name);
                        at.and_then(|at| cells.get(at)).copied().unwrap_or(ColumnValue::Unknown)
                    };
                    changes.extend(watching(relation).map(|watch| watch.change(cell)));
                    earlier = cells;
                }
                return Ok(if earlier.is_empty() { Event::Nothing } else { Event::Touched });
            }
            _ => {}
        }
        Ok(Event::Nothing)
    }

    fn learn_relation(&mut self, body: &mut &[u8]) -> Result<(), Error> {
        let (relation, _schema, _table) = (body.try_get_u32()?, text(body), text(body));
        let full_identity = body.try_get_u8()? == b'f';
        let mut names = Vec::new();
        for _ in 0..body.try_get_u16()? {
            let (in_identity, name) = (body.try_get_u8()? & 1 == 1, text(body));
            skip(body, 8)?;
            // A column outside the identity has no old value here, so it cannot name a key.
            names.push(if in_identity || full_identity { name } else { String::new() });
        }
        self.columns.insert(relation, names);
        Ok(())
    }
}

fn tuple<'a>(body: &mut &'a [u8]) -> Result<Vec<ColumnValue<'a>>, Error> {
    let cell = |body: &mut &'a [u8]| match body.try_get_u8()? {
        b'n' => Ok(ColumnValue::Null),
        b'u' => Ok(ColumnValue::Unchanged),
        DROPPED => Ok(ColumnValue::Unknown),
        _ => {
            let length = body.try_get_u32()? as usize;
            skip(body, length).map(ColumnValue::Text)
        }
    };
    (0..body.try_get_u16()?).map(|_| cell(body)).collect()
}

fn skip<'a>(body: &mut &'a [u8], requested: usize) -> Result<&'a [u8], Error> {
    let available = body.len();
    Ok(body.split_off(..requested).ok_or(bytes::TryGetError { requested, available })?)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::config::RouteId;

    const RELATION: &[u8] =
        b"R\0\0\0\x07s\0t\0d\0\x02\x01id\0\0\0\0\0\0\0\0\0\0name\0\0\0\0\0\0\0\0\0";

    fn route() -> RouteId {
        RouteId::sequence().next().unwrap()
    }

    fn row(id: Option<&str>) -> RowChange {
        RowChange { route: route(), dependency: 0, columns: id.map(|id| vec![Some(id.into())]) }
    }

    fn changes(column: &str, message: &[u8]) -> Result<HashSet<RowChange>, Error> {
        let watches = [Watch {
            padded: Vec::new(),
            route: route(),
            relations: [7].into(),
            columns: vec![column.into()],
            dependency: 0,
            spells_key: true,
        }];
        let (mut decoder, mut changes) = (Decoder::default(), HashSet::new());
        decoder.decode(RELATION, &watches, &mut changes)?;
        decoder.decode(message, &watches, &mut changes).map(|_| changes)
    }

    #[test]
    fn a_key_that_cannot_be_told_changes_the_whole_route() {
        let moved = b"U\0\0\0\x07K\0\x02t\0\0\0\x011nN\0\x02t\0\0\0\x012u";
        assert_eq!(changes("id", moved).unwrap(), ["1", "2"].map(|id| row(Some(id))).into());
        let dropped = b"U\0\0\0\x07K\0\x02t\0\0\0\x011nN\0\x02xu";
        assert!(changes("id", dropped).unwrap().contains(&row(None)));
        assert_eq!(changes("name", moved).unwrap(), [row(None)].into());
        assert_eq!(changes("id", b"U\0\0\0\x07N\0\x02un").unwrap(), [row(None)].into());
    }

    proptest! {
        #![proptest_config(crate::resp::seeded(4096))]
        #[test]
        fn no_message_panics(kind in prop::sample::select(&b"BCRTIUD"[..]), rest in prop::collection::vec(prop::sample::select(&b"\0\0\0\x01\x02\xfftnuKN"[..]), 0..40)) {
            let found = changes("id", &[&[kind, 0, 0, 0, 7], &rest[..]].concat());
            prop_assert!(found.is_err() || found.is_ok_and(|found| found.len() <= rest.len()));
        }
    }
}
