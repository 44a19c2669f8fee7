//! A read of guarded keys that goes to Redis as it is, such as a `GET` inside `MULTI`.
//!
//! Invariant: a key has missed only if its own part of the reply is nil.

use std::collections::HashMap;

use crate::cache::{RouteTable, RoutedKey};
use crate::proxy::read_op::ReadOp;
use crate::proxy::verb::Verb;
use crate::resp::{self, Request};

#[derive(Clone)]
pub struct ForwardedRead {
    op: ReadOp,
    /// Its place among the commands of its transaction, if it is in one.
    place: Option<usize>,
    /// Each with its place among the command's keys.
    pub keys: Vec<(usize, RoutedKey)>,
}

impl ForwardedRead {
    pub fn of(
        routes: &RouteTable,
        db: u32,
        verb: Verb,
        request: &Request,
        place: Option<usize>,
    ) -> Option<Self> {
        let op = match verb {
            _ if !routes.has_guarded_routes() => return None,
            Verb::Read(op) => op,
            _ => ReadOp::beyond_get(request).filter(|op| *op == ReadOp::Getex)?,
        };
        let guarded = |(at, key): (usize, &[u8])| {
            let route = routes.find(db, key)?;
            (route.config.guards_fills() && route.owns(key))
                .then(|| (at, RoutedKey { route: route.clone(), key: key.to_vec().into() }))
        };
        let keys: Vec<_> = op.keys(request).enumerate().filter_map(guarded).collect();
        (!keys.is_empty()).then_some(Self { op, place, keys })
    }

    /// Those that got nil, less those that the transaction then stored, as no build follows that.
    /// `reply` answers the one read, or the `EXEC` of them all.
    pub fn unfilled_keys(
        reads: &[Self],
        fills: &[(usize, RoutedKey)],
        reply: &[u8],
    ) -> Vec<RoutedKey> {
        let is_transaction = reads.iter().any(|read| read.place.is_some());
        let replies: Vec<_> = match is_transaction {
            true => resp::elements(reply).into_iter().flatten().collect(),
            false => vec![reply],
        };
        let has_stored =
            |place: usize| matches!(replies.get(place), Some(&(b"+OK\r\n" | b":1\r\n")));
        let last_stored: HashMap<_, _> = (fills.iter().filter(|(place, _)| has_stored(*place)))
            .map(|(place, it)| ((it.route.id, &it.key[..]), *place))
            .collect();
        let mut missed = Vec::new();
        for Self { op, place, keys } in reads {
            let place = place.unwrap_or(0);
            let own = replies.get(place).and_then(|it| op.split(it));
            let parts: Vec<_> = own.into_iter().flatten().collect();
            let is_open = |(at, it): &&(usize, RoutedKey)| {
                parts.get(*at).is_some_and(|part| resp::is_nil(part))
                    && last_stored.get(&(it.route.id, &it.key[..])).is_none_or(|last| *last < place)
            };
            missed.extend(keys.iter().filter(is_open).map(|(_, key)| key.clone()));
        }
        missed
    }
}
