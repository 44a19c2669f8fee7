//! Tries for the lead when heartbeats stop.
//!
//! Invariant: Postgres decides the election, by letting one sidecar hold the source of changes.
//! A sidecar that cannot write to Redis does not stand.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use super::curator::curate;
use super::journal::Head;
use super::leader::{Leader, Setback};
use super::{Feed, Journal};
use crate::cache::Reader;
use crate::postgres::{ChangeSource, Connection, Database, Method, Purpose, Survey};
use crate::redis::Client;

const SILENCE: Duration = Duration::from_secs(1);
const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_millis(1600);

pub struct Candidate {
    pub feed: Arc<Feed>,
    pub database: Arc<Database>,
    pub method: Method,
    pub reader: Rc<Reader>,
    pub redis: Client,
    pub stop: watch::Receiver<bool>,
}

pub struct Victory {
    pub source: ChangeSource,
    pub control: Connection,
    pub survey: Survey,
}

impl Feed {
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
            self.feed.view.lock().leader = true;
            let outcome = Leader::lead(&self, victory).await;
            self.feed.view.lock().leader = false;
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
                (
                    view.followable.contains(&true),
                    view.beat_at.is_none_or(|at| at.elapsed() > SILENCE),
                )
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
        self.feed.topology.check()?;
        Journal::new(&self.feed.cache, &self.redis).append(None, &[], &Head::default()).await?;
        let mut control = database.connect(Purpose::Control).await?;
        if method == Method::Outbox
            || !control.slots(&database.names).await?.iter().any(|slot| slot.active)
        {
            let survey = curate(&self.feed, database, method, &mut control).await?;
            if !(0..survey.routes.len()).any(|route| survey.is_following(route)) {
                self.feed.replan.notify_one();
            } else if let Some(source) = ChangeSource::claim(database, method, &mut control).await?
            {
                return Ok(Some(Victory { source, control, survey }));
            }
        } else {
            self.feed.view.lock().trouble = Some("another process holds the replication slot, and no heartbeat of its has reached this Redis".into());
        }
        control.close().await;
        Ok(None)
    }
}
