//! What some commands do to routed keys, and so what must come before them and after.
//!
//! Invariant: it depends only on the commands and the routes, and names each key as it is stored.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use smallvec::SmallVec;

use super::respelling::respelt;
use crate::cache::{Effect, Route, RouteTable, RoutedKey};
use crate::config::ValueType;
use crate::proxy::command::Command;
use crate::proxy::transaction::Queued;
use crate::redis::{Key, Spec};
use crate::resp::{self, Request};

#[derive(Default)]
pub struct WritePlan {
    pub written: Vec<RoutedKey>,
    /// The client's own spellings of some of those, under which Redis may still have a value.
    pub aliases: Vec<RoutedKey>,
    pub deleted: Vec<RoutedKey>,
    /// Hashes that they may make from a few fields, and which are therefore removed.
    pub partial: Vec<RoutedKey>,
    /// Those whose values the application builds, each with its command's place.
    pub built: Vec<(RoutedKey, Effect, usize)>,
    /// Those whose loads must end first.
    pub leased: Vec<RoutedKey>,
    pub flushes: bool,
    /// The routes' databases that they swap for others.
    pub swapped: BTreeSet<u32>,
}

/// Every word of an unknown command may be a key that it writes.
pub fn keys<'a>(spec: Option<&Spec>, request: &'a Request) -> SmallVec<[Key<'a>; 4]> {
    spec.map_or_else(
        || request.words().skip(1).map(|name| Key { name, written: true }).collect(),
        |spec| spec.keys(request),
    )
}

pub fn touches_routes(
    routes: &RouteTable,
    db: u32,
    command: Command,
    spec: Option<&Spec>,
    request: &Request,
) -> bool {
    let destination = || command.write(request)?.unlisted_destination(db, request);
    matches!(command, Command::Flush { .. })
        || keys(spec, request).iter().any(|key| routes.find(db, key.name).is_some())
        || destination().is_some_and(|(db, key)| routes.find(db, key).is_some())
}

pub fn stored_key(routes: &RouteTable, route: &Arc<Route>, name: &[u8]) -> RoutedKey {
    RoutedKey {
        route: route.clone(),
        key: routes.canonical_spelling(route, name).unwrap_or_else(|| name.to_vec()).into(),
    }
}

/// The key as a read of it is sent. It may still differ from the stored one in padding and the like.
pub fn normalized<'a>(routes: &RouteTable, db: u32, key: &'a [u8]) -> Cow<'a, [u8]> {
    let route = routes.needs_normalizing().then(|| routes.find(db, key)).flatten();
    route.and_then(|it| routes.canonical_spelling(it, key)).map_or(key.into(), Cow::Owned)
}

/// The request with each key that has a route spelt as it is stored.
pub fn as_stored(routes: &RouteTable, db: u32, spec: Option<&Spec>, request: &Request) -> Request {
    spec.and_then(|spec| {
        respelt(routes, db, request, spec.keys(request).into_iter().map(|key| key.name))
    })
    .unwrap_or_else(|| request.clone())
}

impl WritePlan {
    pub fn of(routes: &RouteTable, queued: &Queued, spec: Option<&Spec>) -> Self {
        let Queued { command, db, request, is_scripted, .. } = queued;
        let (mut plan, op) = (Self::default(), command.write(request));
        if let Command::Flush { swaps } = *command {
            let databases = request.words().skip(1).take(if swaps { 2 } else { 0 });
            plan.swapped.extend(databases.filter_map(|db| u32::try_from(resp::integer(db)?).ok()));
            plan.swapped.retain(|db| routes.iter().any(|route| route.config.db == *db));
            plan.flushes = true;
        }
        for key in keys(spec, request).iter().filter(|key| key.written) {
            let Some(route) = routes.find(*db, key.name) else { continue };
            let routed = |key| RoutedKey { route: route.clone(), key };
            let (stored, alias) =
                (routes.canonical_spelling(route, key.name), Bytes::copy_from_slice(key.name));
            // Under a free spelling it is never read.
            if stored.is_some() && !route.needs_normalizing() {
                plan.aliases.push(routed(alias.clone()));
            }
            plan.written.push(routed(stored.map_or(alias, Bytes::from)));
        }
        // It lands as it is sent: respelt for the source database, if at all.
        if let Some(op) = op.filter(|op| op.unlisted_destination(*db, request).is_some())
            && let Some((db, key)) =
                op.unlisted_destination(*db, &as_stored(routes, *db, spec, request))
            && let Some(route) = routes.find(db, key)
        {
            plan.written.push(RoutedKey { route: route.clone(), key: key.to_vec().into() });
        }
        let (effect, written) =
            (op.map_or(Effect::Other, |op| op.effect), || plan.written.iter().cloned());
        if !is_scripted
            && (*command == Command::Script || op.is_some_and(|op| op.field_write().is_some()))
        {
            plan.partial = written().filter(is_row).collect();
        }
        // A script lands on a stored row, so it ends no load: writers would undo each other's. A
        // client-loaded key keeps its lease until it has a value, or a second client would build it.
        plan.leased =
            written().filter(|it| it.route.config.kind.is_sql() && !is_scripted).collect();
        plan.deleted = written().filter(|_| effect == Effect::Delete).collect();
        let is_built =
            |it: &RoutedKey| !it.route.config.kind.is_sql() && it.route.owns_stored(&it.key);
        plan.built = written().filter(is_built).map(|it| (it, effect, queued.place)).collect();
        plan
    }

    pub fn absorb(&mut self, other: Self) {
        self.written.extend(other.written);
        self.aliases.extend(other.aliases);
        self.deleted.extend(other.deleted);
        self.partial.extend(other.partial);
        self.built.extend(other.built);
        self.leased.extend(other.leased);
        self.flushes |= other.flushes;
        self.swapped.extend(other.swapped);
    }
}

/// Whether it holds a row as a hash.
pub fn is_row(RoutedKey { route, key }: &RoutedKey) -> bool {
    route.config.kind.loading().value_type == ValueType::Hash && route.owns_stored(key)
}
