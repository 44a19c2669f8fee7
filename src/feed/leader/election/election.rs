//! Tries for the lead when heartbeats stop.
//!
//! Invariant: Postgres decides the election, by letting one sidecar hold the source of changes.
//! A sidecar that cannot write to Redis does not stand. Of two servers, the later timeline wins.

use std::time::{Duration, Instant};

use futures_util::future::{join_all, try_join_all};

use super::bid::{Bidder, is_outbid};
use super::candidate::{Candidate, Leadership};
use super::slot_wait::wait_for_slot;
use crate::config::Changes;
use crate::feed::leader::catalog_poller::poll_catalog;
use crate::feed::leader::error::LeaderError;
use crate::feed::leader::term::serve_term;
use crate::feed::namespace::ensure_same_database;
use crate::feed::stream::format::Head;
use crate::feed::view::SILENCE;
use crate::postgres::{ChangeSource, Connection, Error, Method, Purpose};
use crate::redis::Outage;

const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_millis(1600);
const SLOT_HELD: &str = "another process holds the replication slot, and no heartbeat of its has reached this Redis; \
                         if it serves another Redis, give one of them another `namespace`";
const OUTBOX_HELD: &str = "another session holds the outbox's advisory lock, and no heartbeat of its has reached this Redis; \
                           find it in pg_locks";

pub async fn stand_for_election(candidate: Candidate) {
    let (feed, mut stop) = (&candidate.feed, candidate.stop.clone());
    let (mut bidder, mut rest) = (Bidder::default(), SHORTEST_PAUSE);
    while !*stop.borrow() {
        let leadership = tokio::select! {
            leadership = win(&candidate, &mut bidder) => leadership,
            _ = stop.changed() => return,
        };
        tracing::info!("this sidecar now leads the feed");
        if !leadership.source.start.durable {
            tracing::warn!(
                "the replication slot is temporary, so each change of leader purges the routes; run `snowshed setup` for a durable one"
            );
        }
        feed.set_leader(true);
        let began = Instant::now();
        let outcome = serve_term(&candidate, leadership).await;
        feed.set_leader(false);
        if let Err(error) = outcome {
            feed.report_trouble(format!("gave up the lead, because {error}"));
            // One whose terms keep failing leaves the others time to stand.
            rest = if began.elapsed() < LONGEST_PAUSE * 2 { rest } else { SHORTEST_PAUSE };
            tokio::time::timeout(rest, stop.changed()).await.ok();
            rest = (rest * 2).min(LONGEST_PAUSE);
        }
    }
}

async fn win(candidate: &Candidate, bidder: &mut Bidder) -> Leadership {
    let (feed, mut pause, mut is_vacant) = (&candidate.feed, SHORTEST_PAUSE, false);
    loop {
        let (routes, now) = (feed.cache.routes(), Instant::now());
        let (is_wanted, is_silent, bid) = {
            let view = feed.view.lock();
            let can_lead = routes.iter().any(|route| route.is_followable());
            (
                can_lead && !is_outbid(&view, &routes, now),
                !view.is_beating(now),
                bidder.bid(&view, &routes, now),
            )
        };
        if bid.is_some() && has_connections_to_lead(candidate).await {
            tracing::info!(
                "asking for the lead, because the leader lacks one of this sidecar's routes"
            );
            candidate
                .stream
                .append(None, &[], &Head { wants_lead: bid, ..Head::default() })
                .await
                .ok();
        }
        if is_wanted && (is_silent || is_vacant) {
            match campaign(candidate).await {
                Ok(Some(leadership)) => return leadership,
                Ok(None) => {}
                Err(LeaderError::Redis(failure)) if failure.is_outage() => {}
                Err(error) => feed.report_trouble(error.to_string()),
            }
            pause = (pause * 2).min(LONGEST_PAUSE);
        } else {
            pause = SHORTEST_PAUSE;
        }
        let jittered = pause.mul_f64(0.5 + fastrand::f64() / 2.0);
        is_vacant = tokio::time::timeout(jittered, feed.vacancy.notified()).await.is_ok();
    }
}

/// A leader must not step down for one who cannot take its place.
async fn has_connections_to_lead(Candidate { feed, database, .. }: &Candidate) -> bool {
    match try_join_all([(); 3].map(|()| database.connect(Purpose::Control))).await {
        Ok(connections) => {
            join_all(connections.into_iter().map(Connection::close)).await;
            true
        }
        Err(error) => {
            feed.report_trouble(format!("cannot take the lead for a new route: {error}"));
            false
        }
    }
}

async fn campaign(candidate: &Candidate) -> Result<Option<Leadership>, LeaderError> {
    let Candidate { feed, database, stream, .. } = candidate;
    if Outage::now(&feed.topology).may_be_ours_alone() {
        // One who can reach every shard goes first.
        tokio::time::sleep(LONGEST_PAUSE).await;
    }
    stream.append(None, &[], &Head::default()).await?;
    let mut control = database.connect(Purpose::Control).await?;
    let inherited = stream.leader_state().await?;
    ensure_same_database(inherited.as_ref(), &mut control, database).await?;
    let slots = match database.settings.changes {
        Changes::Outbox => Vec::new(),
        _ => control.slots(&database.names).await?,
    };
    match slots.iter().find(|slot| slot.holder.is_some()) {
        Some(slot) if slot.confirmed.is_none() => {
            control.close().await;
            return wait_for_slot(candidate).await.map(|()| None);
        }
        Some(_) => feed.view.lock().trouble = Some(SLOT_HELD.into()),
        None if is_outranked(candidate, &mut control).await? => {}
        None => {
            let (routes, mut derivations) = (feed.cache.routes(), Default::default());
            let mut survey =
                poll_catalog(feed, &routes, database, &mut derivations, &mut control, false)
                    .await?;
            if !survey.is_following_any() {
                survey =
                    poll_catalog(feed, &routes, database, &mut derivations, &mut control, true)
                        .await?;
            }
            if !survey.is_following_any() {
                feed.cache.replan.notify_one();
            } else if let Some(source) = claim(candidate, survey.method, &mut control).await? {
                return Ok(Some(Leadership { source, control, routes, derivations, survey }));
            } else if survey.method == Method::Outbox {
                feed.view.lock().trouble = Some(OUTBOX_HELD.into());
            }
        }
    }
    control.close().await;
    Ok(None)
}

/// Whether someone leads on a server that a failover has put in the place of ours.
async fn is_outranked(
    candidate: &Candidate,
    control: &mut Connection,
) -> Result<bool, LeaderError> {
    let ours = control.timeline().await?;
    let theirs = candidate.stream.leader_state().await?.and_then(|it| it.timeline());
    if ours.is_none() || ours >= theirs {
        return Ok(false);
    }
    tokio::time::sleep(SILENCE).await;
    Ok(candidate.feed.view.lock().is_beating(Instant::now()))
}

/// Claiming may make a slot, which can take hours.
async fn claim(
    candidate: &Candidate,
    method: Method,
    control: &mut Connection,
) -> Result<Option<ChangeSource>, Error> {
    let waiting = async {
        loop {
            wait_for_slot(candidate).await.ok();
        }
    };
    tokio::select! {
        source = candidate.claim_source(method, control) => source,
        never = waiting => never,
    }
}
