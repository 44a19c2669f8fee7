//! Turns a batch of changed rows into the keys that they touch.
//!
//! Invariant: it never fails. A placeholder that a row does not lead to may have any value.

use std::collections::{BTreeMap, HashSet};

use bytes::Bytes;

use super::lookups::Lookups;
use crate::analysis::{Dependency, Listing, Reach};
use crate::cache::{Route, RouteTable};
use crate::key::{PartialKey, Rule};
use crate::postgres::{Batch, Cell, Change, MOST_KEYS_PER_BATCH, Plan, RowChange, Survey};

pub struct Found {
    pub batch: Batch,
    pub has_looked_up: bool,
}

/// The changes of one dependency, as they are found.
struct Touched<'a> {
    route: &'a Route,
    plan: &'a Plan,
    listing: Listing,
    changes: HashSet<Change>,
}

pub async fn changed_keys(
    rows: Batch<RowChange>,
    routes: &RouteTable,
    survey: &Survey,
    lookups: &mut Lookups<'_>,
) -> Found {
    lookups.begin_batch().await;
    let mut tables: BTreeMap<_, Vec<RowChange>> = BTreeMap::new();
    rows.changes
        .into_iter()
        .for_each(|row| tables.entry((row.route, row.dependency)).or_default().push(row));
    let (mut changes, mut has_looked_up) = (HashSet::new(), false);
    for ((id, at), mut rows) in tables {
        let Some((route, found)) = routes.get(id).zip(survey.routes.get(&id)) else { continue };
        // The rows may have been read by an earlier derivation, and the route is then purged anyway.
        let fits = |it: &&Dependency| rows.iter().all(|row| row.columns.len() == it.columns.len());
        let (Some(dependency), Ok(plan)) =
            (found.derivation.dependencies.get(at).filter(fits), route.plan())
        else {
            changes.insert(Change::Everything(id));
            continue;
        };
        let listing = if found.follows_listing() { dependency.listing } else { Listing::Never };
        let mut touched = Touched { route, plan: &plan, listing, changes: HashSet::new() };
        if let Reach::Lookup { .. } = dependency.reach {
            rows.extract_if(.., |it| it.columns.contains(&Cell::Unknown))
                .for_each(|it| touched.add_every_key(it.may_be_new));
            if touched.changes.is_empty() || listing != Listing::Never && !rows.is_empty() {
                has_looked_up = true;
                match lookups.run(route, &found.derivation, at, &rows).await {
                    Some(all) => all.iter().for_each(|it| {
                        touched.add(
                            &it.iter().map(|it| Some(it.as_ref()?.as_bytes())).collect::<Vec<_>>(),
                            true,
                        )
                    }),
                    None => touched.add_every_key(true),
                }
            }
        } else {
            rows.iter()
                .for_each(|row| touched.add_row(dependency.given().unwrap_or_default(), row));
        }
        changes.extend(touched.into_changes());
    }
    Found { batch: Batch { changes, position: rows.position }, has_looked_up }
}

impl Touched<'_> {
    /// Its columns hold the placeholders at the positions `held`.
    fn add_row(&mut self, held: &[usize], row: &RowChange) {
        let mut parts = vec![None; self.route.config.rules.len()];
        for (at, cell) in held.iter().zip(&row.columns) {
            match cell {
                Cell::Text(text) => parts[*at] = Some(&text[..]),
                // It equals no placeholder.
                Cell::Null => return,
                Cell::Unknown => {}
            }
        }
        self.add(&parts, row.may_be_new);
    }

    fn add(&mut self, parts: &[Option<&[u8]>], may_be_new: bool) {
        let (id, codec) = (self.route.id, &self.plan.codec);
        if self.changes.len() > MOST_KEYS_PER_BATCH {
            return;
        }
        let given: Vec<_> = (0..parts.len()).filter(|at| parts[*at].is_some()).collect();
        let outcome = if Rule::can_list_others(&self.route.config.rules, &given) {
            codec.keys_of(parts, |key| {
                _ = self.changes.insert(Change::Key(id, Bytes::copy_from_slice(key)))
            })
        } else {
            self.note_separated_values(parts);
            codec.partial_key(parts).map(|partial| self.add_partial(partial, may_be_new))
        };
        if outcome.is_err() {
            self.add_every_key(may_be_new);
        }
    }

    /// A row shows that the keys which have its value are the route's, separators and all.
    fn note_separated_values(&self, parts: &[Option<&[u8]>]) {
        for at in self.plan.text_columns.iter().map(|it| it.placeholder) {
            let value = parts[at].and_then(|it| str::from_utf8(it).ok());
            let value = value.filter(|it| it.contains(self.plan.codec.unsettled_separators(at)));
            self.route.evidence.note_values(
                &self.plan.codec,
                at,
                &Vec::from_iter(value.map(From::from)),
            );
        }
    }

    fn add_every_key(&mut self, may_be_new: bool) {
        self.add_partial(PartialKey::EVERY_KEY, may_be_new);
    }

    /// A filter cannot learn a key from some of its parts.
    fn add_partial(&mut self, partial: PartialKey, may_be_new: bool) {
        let may_add_keys =
            self.listing == Listing::AnyRows || self.listing == Listing::NewRows && may_be_new;
        let id = self.route.id;
        self.changes.insert(if may_add_keys {
            Change::Everything(id)
        } else {
            Change::Partial(id, partial)
        });
    }

    fn into_changes(mut self) -> HashSet<Change> {
        if self.changes.len() > MOST_KEYS_PER_BATCH {
            self.changes.clear();
            self.add_every_key(true);
        }
        self.changes
    }
}
