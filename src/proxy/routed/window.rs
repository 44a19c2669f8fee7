//! The requests that have arrived together, so that one round trip can prepare for them all.
//!
//! Invariant: it holds only requests that have arrived whole, and a transaction only with its
//! `EXEC`. So whatever is done for it follows every commit made before they were sent.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;

use bytes::Bytes;

use super::batched_read::{BatchedRead, Earlier, ReadKey};
use super::preloads::Preloads;
use super::write_plan::{WritePlan, is_row, keys};
use crate::cache::{Effect, ReadReply, Route, RouteTable, RoutedKey};
use crate::config::RouteId;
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
    pub to_preload: Vec<RoutedKey>,
    /// The routes among them that need the barrier.
    pub strict: Vec<Arc<Route>>,
    pub has_writes: bool,
}

#[derive(Default)]
pub struct Prepared {
    /// Its own, or for `EXEC` its transaction's, each with its place there.
    pub reads: Vec<(usize, BatchedRead)>,
    /// The rows whose fields it writes, unless an earlier command deletes them.
    pub rows: Vec<RoutedKey>,
}

/// A request's commands: itself, a whole transaction for `EXEC`, and none for the rest of that.
struct Group {
    commands: Vec<Queued>,
    is_transaction: bool,
}

impl Prepared {
    /// Why one of its keys could not be loaded.
    pub fn failure(&self, preloads: &Preloads) -> Option<String> {
        self.keys().find_map(|key| match &preloads.get(key)?.reply {
            ReadReply::TryAgain(refusal) => Some(refusal.to_string()),
            _ => None,
        })
    }

    fn keys(&self) -> impl Iterator<Item = &RoutedKey> {
        self.reads.iter().flat_map(|(_, read)| &read.keys).map(|it| &it.routed).chain(&self.rows)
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
        let overtaken = overtaken_reads(specs, &groups);
        let (mut window, mut earlier, mut wanted) =
            (Self::default(), HashMap::new(), HashSet::new());
        let name = |it: &RoutedKey| (it.route.id, it.key.clone());
        for (Group { commands, is_transaction }, is_overtaken) in groups.iter().zip(overtaken) {
            let mut turn = Prepared::default();
            for queued in commands {
                let mut preload = |it: &RoutedKey| {
                    window.to_preload.extend(wanted.insert(name(it)).then(|| it.clone()));
                };
                if let Some(read) = batched_read(routes, queued, *is_transaction, &earlier)
                    .filter(|_| is_overtaken || *is_transaction)
                {
                    // A count is not put right key by key, so it needs the deleted keys too.
                    let is_needed = |it: &&ReadKey| {
                        it.earlier == Earlier::Nothing
                            || it.earlier == Earlier::Delete && read.op == ReadOp::Exists
                    };
                    read.keys.iter().filter(is_needed).for_each(|it| preload(&it.routed));

                    turn.reads.push((queued.place, read));
                }
                let plan = WritePlan::of(routes, queued, specs.find(&queued.request));
                let op = queued.command.write(&queued.request);
                let writes_field = op.is_some_and(|op| op.field_write().is_some());
                for routed in &plan.written {
                    let before = earlier.entry(name(routed)).or_default();
                    if writes_field && is_row(routed) && *before != Earlier::Delete {
                        preload(routed);
                        turn.rows.push(routed.clone());
                    }
                    *before = match op.map_or(Effect::Other, |op| op.effect) {
                        Effect::Expire => *before,
                        Effect::Delete => Earlier::Delete,
                        _ => Earlier::Write,
                    };
                }
                window.has_writes |= !plan.written.is_empty();
                window
                    .leased
                    .extend(plan.leased.into_iter().filter(|it| !writes_field || !is_row(it)));
            }
            window.strict.extend(
                turn.keys().map(|it| it.route.clone()).filter(|it| it.config.kind.serving().strict),
            );
            window.turns.push_back(turn);
        }
        window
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
fn overtaken_reads(specs: &Commands, groups: &[Group]) -> Vec<bool> {
    let (mut touched, mut sees_everything) = (HashSet::new(), false);
    // Blind to case and padding, so that a key's spellings count as one.
    let blurred = |key: &[u8]| -> Vec<u8> {
        key.iter().filter(|byte| !b"0+-{} ".contains(byte)).map(u8::to_ascii_lowercase).collect()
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

fn batched_read(
    routes: &RouteTable,
    Queued { command, db, request, .. }: &Queued,
    is_in_transaction: bool,
    earlier: &HashMap<(RouteId, Bytes), Earlier>,
) -> Option<BatchedRead> {
    let Command::Read(op) = *command else { return None };
    let key = |(place, name): (usize, &[u8])| {
        let route = routes.find(*db, name).filter(|it| !it.config.kind.is_observed())?;
        let loads = match route.config.kind.is_sql() {
            true => op.loads(&route.config),
            // Otherwise it is taken for a fill, whose script counts its miss.
            false if op == ReadOp::Getex => {
                (is_in_transaction || route.config.kind.serving().strict) && route.owns(name)
            }
            false => matches!(op, ReadOp::Get | ReadOp::Mget) && route.owns(name),
        };
        let key = routes
            .canonical_spelling(route, name)
            .map_or_else(|| Bytes::copy_from_slice(name), Bytes::from);
        let earlier = earlier.get(&(route.id, key.clone())).copied().unwrap_or_default();
        loads.then(|| ReadKey { place, routed: RoutedKey { route: route.clone(), key }, earlier })
    };
    let keys: Vec<_> = op.keys(request).enumerate().filter_map(key).collect();
    (!keys.is_empty() && op.is_answerable(request)).then(|| BatchedRead {
        op,
        request: request.clone(),
        keys,
    })
}
