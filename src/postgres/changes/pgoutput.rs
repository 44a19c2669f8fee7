//! Reads version 1 of Postgres's `pgoutput` messages, as far as keys need.
//!
//! Invariant: an old value is believed only for a column of the replica identity.

use std::collections::{HashMap, HashSet};

use bytes::Buf;

use super::oversized::DROPPED;
use crate::postgres::change::{Cell, RowChange, Watch};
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
    /// For each relation, its columns by name: their positions, and whether they are in its identity.
    columns: HashMap<u32, HashMap<String, (usize, bool)>>,
}

/// None for a TOAST value that is left out of a new row, because it is as it was.
type Tuple<'a> = Vec<Option<Cell<&'a [u8]>>>;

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
            kind @ (b'I' | b'U' | b'D') => {
                let relation = body.try_get_u32()?;
                if watching(relation).next().is_some() {
                    let (mut old, mut new) = (None, None);
                    while let Ok(which) = body.try_get_u8() {
                        *(if which == b'N' { &mut new } else { &mut old }) = Some(tuple(body)?);
                    }
                    let row = Row {
                        columns: self.columns.get(&relation),
                        old,
                        new,
                        has_old: kind != b'I',
                    };
                    watching(relation).for_each(|watch| row.report(watch, changes));
                    return Ok(Event::Touched);
                }
            }
            _ => {}
        }
        Ok(Event::Nothing)
    }

    fn learn_relation(&mut self, body: &mut &[u8]) -> Result<(), Error> {
        let (relation, _schema, _table) = (body.try_get_u32()?, text(body), text(body));
        let full_identity = body.try_get_u8()? == b'f';
        let mut names = HashMap::new();
        for at in 0..body.try_get_u16()? {
            let (in_identity, name) = (body.try_get_u8()? & 1 == 1, text(body));
            skip(body, 8)?;
            names.insert(name, (usize::from(at), in_identity || full_identity));
        }
        self.columns.insert(relation, names);
        Ok(())
    }
}

/// One inserted, updated or deleted row.
struct Row<'a> {
    columns: Option<&'a HashMap<String, (usize, bool)>>,
    /// An update has none if it has left the identity as it was.
    old: Option<Tuple<'a>>,
    new: Option<Tuple<'a>>,
    has_old: bool,
}

impl<'a> Row<'a> {
    fn report(&self, watch: &Watch, changes: &mut HashSet<RowChange>) {
        let has_changed = |name: &str| match (self.old(watch, name), self.cell(&self.new, name)) {
            (_, None) => false,
            (old, Some(new)) => old != new || old == Cell::Unknown,
        };
        if self.has_old && self.new.is_some() && !watch.heeds_update(has_changed) {
            return;
        }
        if self.has_old && watch.needs_old_rows {
            changes.insert(watch.change(false, |name| self.old(watch, name)));
        }
        if self.new.is_some() {
            changes.insert(watch.change(true, |name| {
                self.cell(&self.new, name).unwrap_or_else(|| self.old(watch, name))
            }));
        }
    }

    fn old(&self, watch: &Watch, name: &str) -> Cell<&'a [u8]> {
        let is_logged =
            self.columns.and_then(|it| it.get(name)).is_some_and(|(_, is_logged)| *is_logged)
                && watch.identity.iter().any(|it| it == name);
        let tuple = if self.old.is_some() { &self.old } else { &self.new };
        self.cell(tuple, name).filter(|_| is_logged).unwrap_or(Cell::Unknown)
    }

    fn cell(&self, tuple: &Option<Tuple<'a>>, name: &str) -> Option<Cell<&'a [u8]>> {
        let at = self.columns.and_then(|it| it.get(name)).map(|(at, _)| *at);
        at.and_then(|at| tuple.as_ref()?.get(at).copied()).unwrap_or(Some(Cell::Unknown))
    }
}

fn tuple<'a>(body: &mut &'a [u8]) -> Result<Tuple<'a>, Error> {
    let cell = |body: &mut &'a [u8]| match body.try_get_u8()? {
        b'n' => Ok(Some(Cell::Null)),
        b'u' => Ok(None),
        DROPPED => Ok(Some(Cell::Unknown)),
        _ => {
            let length = body.try_get_u32()? as usize;
            skip(body, length).map(|text| Some(Cell::Text(text)))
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

    const RELATION: &[u8] =
        b"R\0\0\0\x07s\0t\0d\0\x02\x01id\0\0\0\0\0\0\0\0\0\0name\0\0\0\0\0\0\0\0\0";

    /// The value of `column` in each row that is reported, with `?` for one that is unknown.
    fn changes(column: &str, read: Option<&str>, message: &[u8]) -> Result<String, Error> {
        let watches = [Watch {
            relations: [7].into(),
            columns: vec![column.into()],
            identity: vec!["id".into(), "name".into()],
            read: read.map(|it| vec![it.into()]),
            needs_old_rows: true,
            ..Watch::default()
        }];
        let (mut decoder, mut changes) = (Decoder::default(), HashSet::new());
        decoder.decode(RELATION, &watches, &mut changes)?;
        decoder.decode(message, &watches, &mut changes)?;
        let letter = |it: &RowChange| match &it.columns[0] {
            Cell::Text(text) => text.first().map_or(' ', |it| char::from(*it)),
            Cell::Null => '-',
            Cell::Unknown => '?',
        };
        Ok(changes
            .iter()
            .map(letter)
            .collect::<std::collections::BTreeSet<_>>()
            .into_iter()
            .collect())
    }

    #[test]
    fn an_old_value_is_known_only_in_the_identity() {
        let moved = b"U\0\0\0\x07K\0\x02t\0\0\0\x011nN\0\x02t\0\0\0\x012t\0\0\0\x01a";
        assert_eq!(changes("id", None, moved).unwrap(), "12");
        assert_eq!(changes("name", None, moved).unwrap(), "?a");
        assert_eq!(
            changes("name", None, b"I\0\0\0\x07N\0\x02t\0\0\0\x012t\0\0\0\x01a").unwrap(),
            "a"
        );
        assert_eq!(changes("id", None, b"U\0\0\0\x07K\0\x02t\0\0\0\x011nN\0\x02xu").unwrap(), "1?");
        assert_eq!(changes("id", None, b"U\0\0\0\x07N\0\x02un").unwrap(), "?");
    }

    #[test]
    fn an_update_is_passed_over_only_if_what_is_read_is_known_to_be_unchanged() {
        let (kept, toasted) =
            (b"U\0\0\0\x07N\0\x02t\0\0\0\x011n", b"U\0\0\0\x07N\0\x02t\0\0\0\x011u");
        assert_eq!(changes("id", Some("id"), kept).unwrap(), "");
        assert_eq!(changes("id", Some("name"), kept).unwrap(), "1");
        assert_eq!(changes("id", Some("name"), toasted).unwrap(), "");
        assert_eq!(changes("id", Some("generated"), toasted).unwrap(), "1");
    }

    proptest! {
        #![proptest_config(crate::resp::seeded(4096))]
        #[test]
        fn no_message_panics(kind in prop::sample::select(&b"BCRTIUD"[..]), rest in prop::collection::vec(prop::sample::select(&b"\0\0\0\x01\x02\xfftnuKN"[..]), 0..40)) {
            let found = changes("id", None, &[&[kind, 0, 0, 0, 7], &rest[..]].concat());
            prop_assert!(found.is_err() || found.is_ok_and(|found| found.chars().count() <= 2));
        }
    }
}
