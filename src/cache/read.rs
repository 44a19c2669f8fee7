//! The path of a miss, from Redis's nil to the client's reply.
//!
//! Invariant: a reader gets only an answer that was still true at some moment after it asked.
//! One who joined a flight too late for that goes round again.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::flight::{Answer, Destination, Landing};
use super::gate::{Lane, Refusal};
use super::heat::Heat;
use super::lease::{Claim, Lease, Leases, Settled, Settlement};
use super::memory::{Entry, Fact, Reservation};
use super::route::BRIEFLY;
use super::screen::Screened;
use super::{Cache, Coverage, Holds, Permit};
use crate::config::Source;
use crate::metrics::Served;
use crate::problems::Problem;
use crate::redis::{self, Client, Failure};
use crate::resp::{self, Request};
use crate::route::RouteId;

/// A lease outlives its load's deadline by this much, to cover the fill.
const LEASE_MARGIN: Duration = Duration::from_millis(500);

/// One thread's way into the cache.
pub struct Reader {
    pub cache: Arc<Cache>,
    /// On snowshed's identity, in each route's database.
    pub(super) redis: Vec<Client>,
    pub(super) leases: Leases,
    pub(super) heat: RefCell<Heat>,
}

/// The client on whose behalf a key is read.
pub struct Asker {
    /// On the client's own identity.
    pub redis: Client,
    pub permit: Arc<Permit>,
    pub holds: Rc<Holds>,
}

/// What a miss may do.
#[derive(Clone, Copy, PartialEq)]
pub enum Miss {
    Fill,
    /// The client watches the key, so a fill would abort its transaction.
    LeaveUnfilled,
    /// Only Postgres is believed.
    Bypass,
}

/// What was true before a load began.
#[derive(Clone, Copy)]
pub(super) struct Departure {
    reservation: Reservation,
    coverage: Coverage,
    pub deadline: Instant,
}

impl Reader {
    pub fn new(cache: Arc<Cache>, own: &Client) -> Rc<Self> {
        let redis = cache.routes.iter().map(|route| own.in_db(route.config.db)).collect();
        Rc::new(Self {
            leases: Leases::new(cache.routes.len()),
            cache,
            redis,
            heat: RefCell::default(),
        })
    }

    /// The reply for a key that Redis could not give.
    pub async fn read_through(
        self: &Rc<Self>,
        asker: &Asker,
        route: RouteId,
        key: Bytes,
        miss: Miss,
    ) -> Bytes {
        let (cache, asked_at) = (&self.cache, Instant::now());
        let bypass = miss == Miss::Bypass;
        let mut destination = Destination {
            route,
            key,
            bypass: miss != Miss::Fill && cache.routes[route].config.has_sql(),
        };
        let (answer, served) = loop {
            let key = &destination.key;
            if let Source::Client { hold } = cache.routes[route].config.source {
                break Box::pin(self.hold(&asker.holds, &destination, hold)).await;
            }
            let screened = if bypass {
                cache.validate(route, key).unwrap_or(Screened::Load(Lane::Normal))
            } else {
                cache.screen(route, key, Instant::now())
            };
            let lane = match screened {
                Screened::Settled(answer, served) => break (answer, served),
                Screened::Load(lane) => lane,
                Screened::Alias(canonical) => {
                    destination.key = canonical.into();
                    match Box::pin(ask_again(asker, &destination, bypass)).await {
                        Some(frame) => break (Answer::Value(frame), Served::Redis),
                        None => continue,
                    }
                }
            };
            let reader = self.clone();
            let flight =
                cache.board(&destination, move |destination| reader.fly(destination, lane));
            let landing = flight.wait().await;
            if landing.as_of >= asked_at {
                break (
                    landing.answer.clone(),
                    if landing.take_credit() { Served::Loaded } else { Served::Merged },
                );
            }
        };
        cache.reply(route, &destination.key, answer, served, asker.redis.profile().protocol)
    }

    async fn fly(
        self: Rc<Self>,
        Destination { route, key, bypass }: Destination,
        lane: Lane,
    ) -> Landing {
        let mut departure = self.depart(route, &key);
        let mut pause = Pause::default();
        let lease = loop {
            if bypass {
                break None;
            }
            let found = |answer| Landing::new(answer, departure.reservation.made_at, false);
            match self.acquire(route, &key, self.lease_life()).await {
                Ok(Claim::Granted(lease)) => break Some(lease),
                Ok(Claim::Value(value)) => return found(Answer::Value(resp::bulk(&value))),
                Ok(Claim::Occupied) => return found(Answer::Absent),
                Ok(Claim::Absent) => {
                    self.remember(
                        route,
                        &key,
                        departure,
                        Fact::Absent,
                        self.cache.routes[route].config.negative_ttl,
                    );
                    return found(Answer::Absent);
                }
                Ok(Claim::HeldElsewhere) if Instant::now() < departure.deadline => {
                    pause.wait().await;
                    departure =
                        Departure { deadline: departure.deadline, ..self.depart(route, &key) };
                }
                Ok(Claim::HeldElsewhere) => {
                    return Landing::failed(Refusal::Failed(
                        "another sidecar's load is taking too long".into(),
                    ));
                }
                Err(failure) => {
                    self.complain(&failure);
                    departure = self.depart(route, &key);
                    break None;
                }
            }
        };
        self.load_and_fill(route, &key, lease, departure, lane).await
    }

    pub(super) async fn load_and_fill(
        &self,
        route: RouteId,
        key: &Bytes,
        lease: Option<Lease>,
        departure: Departure,
        lane: Lane,
    ) -> Landing {
        let state = &self.cache.routes[route];
        let began = Instant::now();
        let found = self.cache.load(route, key, lane, departure.deadline).await;
        if let (Ok(found), Some(lease)) = (&found, &lease)
            && lease.would_replace(found.as_deref())
        {
            Box::pin(self.outlast(route, key)).await;
        }
        let uncovered = [departure.coverage, state.coverage()].contains(&Coverage::Uncovered);
        let life = state.config.expiry.draw();
        let life =
            if uncovered { Some(life.map_or(BRIEFLY, |life| life.min(BRIEFLY))) } else { life };
        let settlement = match &found {
            Ok(Some(value)) => Settlement::Value(value.clone(), life),
            Ok(None) => Settlement::Absent,
            Err(_) => Settlement::Release,
        };
        let settling_at = Instant::now();
        let settled = match lease {
            Some(lease) => self
                .settle(route, key, lease, settlement)
                .await
                .inspect_err(|it| self.complain(it))
                .ok(),
            None => None,
        };
        let frame = match found {
            Ok(value) => value.as_deref().map(resp::bulk),
            Err(refusal) => return Landing::failed(refusal),
        };
        let departure = Departure {
            coverage: if uncovered { Coverage::Uncovered } else { departure.coverage },
            ..departure
        };
        let (negative_ttl, keeps_values) =
            (state.config.negative_ttl, state.config.stale_for.is_some());
        match (frame.clone(), &settled) {
            (_, Some(Settled::Refused)) => self.cache.metrics.routes[route].fills_refused.add(1),
            (None, Some(Settled::Stored)) => {
                self.remember(route, key, departure, Fact::Absent, negative_ttl)
            }
            (Some(frame), Some(Settled::Stored)) if keeps_values => {
                self.remember(
                    route,
                    key,
                    departure,
                    Fact::LastKnown(frame[..].into()),
                    life.unwrap_or_default(),
                );
            }
            (Some(_), Some(Settled::Stored)) => {}
            // With no word from Redis, an invalidation might not reach us either.
            _ if state.config.strict => {}
            (None, _) => {
                self.remember(route, key, departure, Fact::Absent, negative_ttl.min(BRIEFLY))
            }
            (Some(frame), _) => {
                self.remember(route, key, departure, Fact::Unfilled(frame[..].into()), BRIEFLY)
            }
        }
        let lease_stood = matches!(settled, Some(Settled::Stored | Settled::NotStored));
        Landing::new(
            frame.map_or(Answer::Absent, Answer::Value),
            if lease_stood { settling_at } else { began },
            true,
        )
    }

    pub(super) fn depart(&self, route: RouteId, key: &[u8]) -> Departure {
        let reservation = self.cache.memory.reserve(route, key);
        Departure {
            reservation,
            coverage: self.cache.routes[route].coverage(),
            deadline: reservation.made_at + self.cache.gate.timeout,
        }
    }

    pub(super) fn lease_life(&self) -> Duration {
        self.cache.gate.timeout + LEASE_MARGIN
    }

    pub(super) fn remember(
        &self,
        route: RouteId,
        key: &[u8],
        departure: Departure,
        fact: Fact,
        life: Duration,
    ) {
        let Departure { reservation, coverage, .. } = departure;
        let life = if coverage == Coverage::Uncovered { life.min(BRIEFLY) } else { life };
        // A copy is timed from before Redis was asked, so that it cannot outlive the original.
        let asked_at =
            if matches!(fact, Fact::Local { .. }) { reservation.made_at } else { Instant::now() };
        let usable_until =
            asked_at + life + self.cache.routes[route].config.stale_for.unwrap_or_default();
        self.cache.memory.store(
            route,
            key,
            reservation,
            Entry { fact, asked_at, fresh_until: asked_at + life, usable_until },
        );
    }

    /// An outage is reported where it is noticed; a refusal would otherwise go unreported.
    pub fn complain(&self, failure: &Failure) {
        let text = match failure {
            _ if failure.is_outage() || redis::is_unavailable(&failure.reply()) => return,
            Failure::Error(said) if said.starts_with("OOM") => {
                "Redis is full, so loaded keys are not stored; raise its maxmemory, or let it evict"
                    .into()
            }
            _ => format!(
                "one of snowshed's own commands failed, so keys may go unfilled: {failure}; run `snowshed check`"
            ),
        };
        self.cache.metrics.problems.raise_briefly(Problem::Redis, "commands", text);
    }
}

/// Asks for an alias's canonical key as the client. Gives the reply, unless a load must follow.
async fn ask_again(
    asker: &Asker,
    Destination { route, key, .. }: &Destination,
    bypass: bool,
) -> Option<Bytes> {
    let reply = asker.redis.raw(Some(key), Request::new(&[b"GET", &key[..]])).await;
    let is_outage =
        reply.as_ref().map_or_else(Failure::is_outage, |frame| redis::is_unavailable(frame));
    let frame = reply.unwrap_or_else(|failure| failure.reply());
    let must_load = if is_outage {
        asker.permit.stood(*route)
    } else {
        resp::is_nil(&frame) || bypass && !resp::is_error(&frame)
    };
    (!must_load).then_some(frame)
}

/// The wait between looks at someone else's lease: short at first, as most loads are.
pub(super) struct Pause(Duration);

impl Default for Pause {
    fn default() -> Self {
        Self(Duration::from_millis(1))
    }
}

impl Pause {
    pub async fn wait(&mut self) {
        tokio::time::sleep(self.0).await;
        self.0 = (self.0 * 2).min(Duration::from_millis(25));
    }
}
