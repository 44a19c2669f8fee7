//! A `SET` that needs no lease removed first, and so costs no more round trips than any command.
//!
//! Invariant: it leaves a value that outlasts every lease taken before it, and no fill or refresh
//! replaces such a value. Should Redis lose it, the feed still removes the lease of a row that changed.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use crate::cache::{Coverage, Route, RouteTable, RoutedKey};
use crate::config::ValueType;
use crate::feed::Announcer;
use crate::proxy::client::connection::ClientConnection;
use crate::proxy::client::in_flight_keys::InFlightKeys;
use crate::proxy::client::replies::Replies;
use crate::proxy::verb::{NameBuffer, lowered};
use crate::proxy::worker::Worker;
use crate::redis::{Recipient, Reply};
use crate::resp::{self, Request};

/// Takes the replies to one client's plain `SET`s on one route.
pub struct PlainSet {
    worker: Rc<Worker>,
    replies: Rc<Replies>,
    in_flight: Rc<InFlightKeys>,
    pub route: Arc<Route>,
}

impl PlainSet {
    pub fn new(worker: &Rc<Worker>, client: &ClientConnection, route: &Arc<Route>) -> Rc<Self> {
        let (replies, in_flight) = (client.replies.clone(), client.in_flight.clone());
        Rc::new(Self { worker: worker.clone(), replies, in_flight, route: route.clone() })
    }

    /// The route of the request's key, if it is such a `SET`.
    #[inline]
    pub fn route_of<'a>(
        routes: &'a RouteTable,
        db: u32,
        request: &Request,
        least_life: Duration,
    ) -> Option<&'a Arc<Route>> {
        let (key, life) = key_and_life(request)?;
        let route = routes.find(db, key)?;
        let config = &route.config;
        let is_plain = life > least_life
            && config.is_loaded_by_sql()
            && config.value_type == ValueType::String
            && config.jitter_writes.is_none()
            && route.coverage() == Coverage::Live
            && routes.canonical_spelling(route, key).is_none();
        is_plain.then_some(route)
    }
}

#[inline]
fn key_and_life(request: &Request) -> Option<(&[u8], Duration)> {
    let (mut words, mut buffer) = (request.words(), NameBuffer::default());
    let count = |word: &[u8]| u64::try_from(resp::integer(word)?).ok();
    let (name, key) = (words.next()?, words.next()?);
    let life = match (lowered(name, &mut buffer), request.word_count()) {
        (b"set", 3) => Duration::MAX,
        (b"setex", 4) => Duration::from_secs(count(words.next()?)?),
        (b"psetex", 4) => Duration::from_millis(count(words.next()?)?),
        (b"set", 5) => match lowered(words.nth(1)?, &mut buffer) {
            b"ex" => Duration::from_secs(count(words.next()?)?),
            b"px" => Duration::from_millis(count(words.next()?)?),
            _ => return None,
        },
        _ => return None,
    };
    Some((key, life))
}

impl Recipient for PlainSet {
    fn deliver(self: Rc<Self>, tag: u64, request: Request, reply: Reply) {
        if !reply.as_ref().is_ok_and(|frame| resp::is_error(frame)) {
            let (worker, key) = (&self.worker, request.word(1));
            worker.cache.forget_written(&self.route, key);
            if Announcer::is_news(&self.route) {
                let key = bytes::Bytes::copy_from_slice(key);
                worker.announcer.tell(&[RoutedKey { route: self.route.clone(), key }], &[]);
            }
        }
        self.in_flight.writes.update(|count| count - 1);
        self.replies.settle(tag, reply);
    }

    fn flush(&self) {
        self.replies.flush();
    }
}
