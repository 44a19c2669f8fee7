//! Tries for the lead when heartbeats stop.
//!
//! Invariant: Postgres decides the election, by letting one sidecar hold the source of changes.
//! A sidecar that cannot write to Redis does not stand. Of two servers, the later timeline wins.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use super::curator::curate;
use super::journal::Head;
use super::leader::{Leader, Setback};
use super::shared::SILENCE;
use super::{Feed, Journal};
use crate::cache::Reader;
use crate::postgres::{ChangeSource, Connection, Database, Error, Method, Purpose, Survey};
use crate::redis::{Client, Outage};

/// A stream that breaks off this often at one place is taken to be broken by what comes next.
const BREAKS_TO_SKIP: u32 = 3;
const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_millis(1600);

pub struct Candidate {
    pub feed: Arc<Feed>,
    pub database: Arc<Database>,
    pub method: Method,
    pub reader: Rc<Reader>,
    pub redis: Client,
    pub stop: watch::Receiver<bool>,
    /// Where the stream last broke off, and how often it has there.
    pub breaks: Cell<(u64, u32)>,
}

pub struct Victory {
    pub source: ChangeSource,
    pub control: Connection,
    pub survey: Survey,
}

impl Feed {
    pub(super) fn clear_trouble(&self) {
        let mut view = self.view.lock();
        if view.leader {
            view.trouble = None;
        }
    }

    fn set_leader(&self, leads: bool) {
        let mut view = self.view.lock();
        (view.leader, view.trouble) = (leads, None);
    }

    pub(super) fn report_trouble(&self, trouble: String) {
        let mut view = self.view.lock();
        if view.trouble.as_ref() != Some(&trouble) {
            tracing::warn!("the feed: {trouble}");
            view.trouble = Some(trouble);
        }
    }
}

impl Candidate {
    pub async fn stand(self) {
        let mut stop = self.stop.clone();
        while !*stop.borrow() {
            let victory = tokio::select! {
                victory = self.win() => victory,
                _ = stop.changed() => return,
            };
            tracing::info!("this sidecar now leads the feed");
            if !victory.source.durable {
                tracing::warn!(
                    "the replication slot is temporary, so each change of leader purges the routes; run `snowshed setup` for a durable one"
                );
            }
            self.feed.set_leader(true);
            let outcome = Leader::lead(&self, victory).await;
            self.feed.set_leader(false);
            if let Err(setback) = outcome {
                self.feed.report_trouble(format!("gave up the lead, because {setback}"));
                tokio::time::sleep(SHORTEST_PAUSE).await;
            }
        }
    }

    async fn win(&self) -> Victory {
        let (mut pause, mut is_vacant) = (SHORTEST_PAUSE, false);
        loop {
            let (is_wanted, is_silent) = {
                let view = self.feed.view.lock();
                (view.followable.contains(&true), !view.is_beating())
            };
            if is_wanted && (is_silent || is_vacant) {
                match self.campaign().await {
                    Ok(Some(victory)) => return victory,
                    Ok(None) => {}
                    Err(Setback::Redis(failure)) if failure.is_outage() => {}
                    Err(setback) => self.feed.report_trouble(setback.to_string()),
                }
                pause = (pause * 2).min(LONGEST_PAUSE);
            } else {
                pause = SHORTEST_PAUSE;
            }
            let jittered = pause.mul_f64(0.5 + fastrand::f64() / 2.0);
            is_vacant = tokio::time::timeout(jittered, self.feed.vacancy.notified()).await.is_ok();
        }
    }

    async fn campaign(&self) -> Result<Option<Victory>, Setback> {
        let (database, method) = (&self.database, self.method);
        if Outage::now(&self.feed.topology).may_be_ours_alone() {
            // One who can reach every shard goes first.
            tokio::time::sleep(LONGEST_PAUSE).await;
        }
        let journal = Journal::new(&self.feed.cache, &self.redis);
        journal.append(None, &[], &Head::default()).await?;
        let mut control = database.connect(Purpose::Control).await?;
        let slots = if method == Method::Logical {
            control.slots(&database.names).await?
        } else {
            Vec::new()
        };
        match slots.iter().find(|slot| slot.holder.is_some()) {
    Some(slot) if slot.confirmed.is_none() => {
        control.close().await;
        return self.stand_in().await.map(|()| None);
    }
    Some(_) => self.feed.view.lock().trouble = Some("another process holds the replication slot, and no heartbeat of its has reached this Redis; if it serves another Redis, give one of them another `namespace`".into()),
    None if self.is_outranked(&journal, &mut control).await? => {}
None => {
                let follows_any = |survey: &Survey| (0..survey.routes.len()).any(|route| survey.is_following(route));
let mut survey = curate(&self.feed, database, method, &mut control, false).await?;
if !follows_any(&survey) {
    survey = curate(&self.feed, database, method, &mut control, true).await?;
}
if !follows_any(&survey) {
self.feed.cache.replan.notify_one();
        } else if let Some(source) = self.claim(&mut control).await? {
            return Ok(Some(Victory { source, control, survey }));
} else if method == Method::Outbox {
self.feed.view.lock().trouble = Some("another session holds the outbox's advisory lock, and no heartbeat of its has reached this Redis; find it in pg_locks".into());
}
    }
}
        control.close().await;
        Ok(None)
    }

    /// Whether someone leads on a server that a failover has put in the place of ours.
    async fn is_outranked(
        &self,
        journal: &Journal,
        control: &mut Connection,
    ) -> Result<bool, Setback> {
        let (ours, theirs) =
            (control.timeline().await?, journal.ledger().await?.and_then(|it| it.timeline()));
        if ours.is_none() || ours >= theirs {
            return Ok(false);
        }
        tokio::time::sleep(SILENCE).await;
        Ok(self.feed.view.lock().is_beating())
    }

    async fn claim(&self, control: &mut Connection) -> Result<Option<ChangeSource>, Error> {
        let (position, count) = self.breaks.get();
        let stuck_at = (count >= BREAKS_TO_SKIP).then_some(position);
        let standing_in = async {
            loop {
                self.stand_in().await.ok();
            }
        };
        let source = tokio::select! {
            source = ChangeSource::claim(&self.database, self.method, control, stuck_at) => source?,
            never = standing_in => never,
        };
        if source.is_some() && stuck_at.is_some() {
            self.breaks.take();
        }
        Ok(source)
    }

    /// What Postgres refuses to send it will refuse again, and a commit can also crash its sender.
    pub(super) fn note_breakage(&self, source: &ChangeSource) {
        let (last, count) = self.breaks.get();
        match source.breakage() {
            Some((position, Error::Said { .. })) => self.breaks.set((position, BREAKS_TO_SKIP)),
            Some((position, _)) if position < source.end => {
                self.breaks.set((position, if position == last { count + 1 } else { 1 }))
            }
            _ => {}
        }
    }
}
