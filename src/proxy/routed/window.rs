//! The requests that have arrived together, so that one round trip can prepare for them all.
//!
//! Invariant: it holds only requests that have arrived whole, and a transaction only with its
//! `EXEC`. So whatever is done for it follows every commit made before they were sent.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;

use bytes::Bytes;

use super::batched_read::{BatchedRead, Earlier, ReadKey};
use super::field_writes::RowWrite;
use super::preloads::{Preloads, Wanted};
use super::write_plan::{WritePlan, is_row, keys, normalized, stored_key};
use crate::cache::{Effect, ReadReply, Route, RouteTable, RoutedKey};
use crate::config::RouteId;
use crate::config::ValueType;
use crate::proxy::command::{Command, ReadOp};
use crate::proxy::transaction::Queued;
use crate::redis::Commands;
use crate::resp::Request;

#[derive(Default)]
pub struct Window {
    /// One for each request, the current one first.
    pub turns: VecDeque<Prepared>,
    /// Whose loads must end before the writes are sent.
    pub leased: Vec<RoutedKey>,
    pub to_preload: HashMap<(RouteId, Bytes), Wanted>,
    /// The routes among them that need the barrier.
    pub strict: Vec<Arc<Route>>,
    pub has_writes: bool,
}

#[derive(Default)]
pub struct Prepared {
    /// Its own, or for `EXEC` its transaction's, each with its place there.
    pub reads: Vec<(usize, BatchedRead)>,
    /// The keys that must be in Redis for it, unless an earlier command deletes them.
    pub stored: Vec<RoutedKey>,
}

/// A request's commands: itself, a whole transaction for `EXEC`, and none for the rest of that.
struct Group {
    commands: Vec<Queued>,
    is_transaction: bool,
}

/// What the commands so far do to their keys.
#[derive(Default)]
struct History {
    keys: HashMap<(RouteId, Bytes), Earlier>,
    has_flush: bool,
}

impl History {
    fn of(&self, RoutedKey { route, key }: &RoutedKey) -> Earlier {
        let otherwise = if self.has_flush { Earlier::Delete } else { Earlier::Nothing };
        self.keys.get(&(route.id, key.clone())).copied().unwrap_or(otherwise)
    }

    fn note(
        &mut self,
        Queued { command, request, .. }: &Queued,
        plan: &WritePlan,
        is_in_transaction: bool,
    ) {
        if plan.flushes {
            *self = Self { keys: HashMap::new(), has_flush: true };
        }
        for routed in &plan.written {
            let after = match (command.write(request), self.of(routed)) {
                (Some(op), _) if op.deletes(request) => Earlier::Delete,
                (Some(op), before) if op.effect == Effect::Expire => before,
                // There is no row for it to land on, so it leaves nothing.
                (Some(op), Earlier::Delete) if op.field_write().is_some() && is_in_transaction => {
                    Earlier::Delete
                }
                _ => Earlier::Write,
            };
            self.keys.insert((routed.route.id, routed.key.clone()), after);
        }
    }
}

impl Prepared {
    /// Why one of its keys could not be loaded.
    pub fn failure(&self, preloads: &Preloads) -> Option<String> {
        self.keys().find_map(|key| match preloads.get(key)?.reply.as_ref()? {
            ReadReply::TryAgain(refusal) => Some(refusal.to_string()),
            _ => None,
        })
    }

    fn keys(&self) -> impl Iterator<Item = &RoutedKey> {
        self.reads.iter().flat_map(|(_, read)| &read.keys).map(|it| &it.routed).chain(&self.stored)
    }
}

impl Window {
    /// `current` are the commands that the current request runs, in database `db`.
    pub fn plan<'a>(
        routes: &RouteTable,
        specs: &Commands,
        current: &[Queued],
        is_exec: bool,
        db: u32,
        behind: impl Iterator<Item = &'a Request>,
    ) -> Self {
        let mut groups = vec![Group { commands: current.to_vec(), is_transaction: is_exec }];
        groups.extend(groups_behind(routes, specs, db, behind));
        let (mut window, mut history) = (Self::default(), History::default());
        for (Group { commands, is_transaction }, is_overtaken) in
            groups.iter().zip(overtaken_reads(routes, specs, db, &groups))
        {
            let mut turn = Prepared::default();
            for queued in commands {
                let read = batched_read(routes, queued, &history);
                if let Some(read) = read.filter(|_| is_overtaken || *is_transaction) {
                    let needed = read.keys.iter().filter(|it| read.needs_preload(it));
                    needed.for_each(|it| window.want(&it.routed, false));
                    turn.reads.push((queued.place, read));
                }
                let stored = must_be_stored(routes, queued);
                if let Some(routed) = stored.as_ref().filter(|it| history.of(it) != Earlier::Delete)
                {
                    window.want(routed, true);
                    turn.stored.push(routed.clone());
                }
                let plan = WritePlan::of(routes, queued, specs.find(&queued.request));
                history.note(queued, &plan, *is_transaction);
                window.has_writes |= !plan.written.is_empty();
                window.leased.extend(
                    plan.leased.into_iter().filter(|_| !stored.as_ref().is_some_and(is_row)),
                );
            }
            window.strict.extend(
                turn.keys().map(|it| it.route.clone()).filter(|it| it.config.kind.serving().strict),
            );
            window.turns.push_back(turn);
        }
        window
    }

    fn want(&mut self, routed: &RoutedKey, must_be_stored: bool) {
        let wanted = self.to_preload.entry((routed.route.id, routed.key.clone()));
        wanted
            .or_insert_with(|| Wanted { routed: routed.clone(), must_be_stored })
            .must_be_stored |= must_be_stored;
    }
}

fn groups_behind<'a>(
    routes: &RouteTable,
    specs: &Commands,
    db: u32,
    behind: impl Iterator<Item = &'a Request>,
) -> Vec<Group> {
    let (mut groups, mut open) = (Vec::new(), None::<Vec<Queued>>);
    for request in behind {
        let queued = Queued::new(Command::parse(request), db, request.clone());
        // Preparing for another spelling deletes a key, which must wait its turn.
        let has_alias = |key: &[u8]| {
            routes.find(db, key).is_some_and(|it| {
                !it.needs_normalizing() && routes.canonical_spelling(it, key).is_some()
            })
        };
        match (queued.command, &mut open) {
            _ if keys(specs.find(request), request)
                .iter()
                .any(|key| key.written && has_alias(key.name)) =>
            {
                break;
            }
            (Command::Multi, None) => open = Some(Vec::new()),
            (Command::Exec, Some(_)) => {
                let commands = open.take().unwrap_or_default();
                groups.extend(
                    (0..=commands.len())
                        .map(|_| Group { commands: Vec::new(), is_transaction: true }),
                );
                groups.push(Group { commands, is_transaction: true });
            }
            (command, _) if !command.is_stateless() => break,
            (_, Some(commands)) => commands.push(Queued { place: commands.len(), ..queued }),
            (_, None) => groups.push(Group { commands: vec![queued], is_transaction: false }),
        }
    }
    groups
}

/// For each group, whether a later command would otherwise have to wait for its reads.
fn overtaken_reads(routes: &RouteTable, specs: &Commands, db: u32, groups: &[Group]) -> Vec<bool> {
    let (mut touched, mut sees_everything) = (HashSet::new(), false);
    // Blind to case and padding, so that a key's spellings count as one.
    let blurred = |key: &[u8]| -> Vec<u8> {
        normalized(routes, db, key)
            .iter()
            .filter(|byte| !b"0+-{} ".contains(byte))
            .map(u8::to_ascii_lowercase)
            .collect()
    };
    let mut is_overtaken = |Group { commands, is_transaction }: &Group| {
        sees_everything |= *is_transaction;
        let mut is_overtaken = false;
        for Queued { command, request, .. } in
            commands.iter().filter(|it| it.command != Command::Ping)
        {
            let keys = keys(specs.find(request), request);
            if matches!(command, Command::Read(op) if *op != ReadOp::Getex) {
                is_overtaken =
                    sees_everything || keys.iter().any(|key| touched.contains(&blurred(key.name)));
                continue;
            }
            let destination =
                command.write(request).and_then(|op| op.unlisted_destination(0, request));
            sees_everything |= keys.is_empty() || destination.is_some();
            touched.extend(keys.iter().map(|key| blurred(key.name)));
            is_overtaken = true;
        }
        is_overtaken
    };
    let mut overtaken: Vec<_> = groups.iter().rev().map(&mut is_overtaken).collect();
    overtaken.reverse();
    overtaken
}

/// The key that only Redis can answer the command from, if snowshed can put it there.
fn must_be_stored(
    routes: &RouteTable,
    queued @ Queued { command, db, request, .. }: &Queued,
) -> Option<RoutedKey> {
    if !command.needs_stored_string() {
        return RowWrite::of(routes, queued).map(|it| it.row);
    }
    let route = routes.find(*db, request.word(1)).filter(|it| {
        it.config.kind.is_sql() && it.config.kind.loading().value_type == ValueType::String
    })?;
    Some(stored_key(routes, route, request.word(1))).filter(|it| route.owns(&it.key))
}

fn batched_read(
    routes: &RouteTable,
    Queued { command, db, request, .. }: &Queued,
    history: &History,
) -> Option<BatchedRead> {
    let Command::Read(op) = *command else { return None };
    let key = |(place, name): (usize, &[u8])| {
        let route = routes.find(*db, name).filter(|it| !it.config.kind.is_observed())?;
        let loads = op.loads(&route.config) && (route.config.kind.is_sql() || route.owns(name));
        let routed = stored_key(routes, route, name);
        loads.then(|| ReadKey { place, earlier: history.of(&routed), routed })
    };
    let keys: Vec<_> = op.keys(request).enumerate().filter_map(key).collect();
    (!keys.is_empty() && op.is_answerable(request)).then(|| BatchedRead {
        op,
        request: request.clone(),
        keys,
    })
}
