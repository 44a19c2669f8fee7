//! What a sidecar needs to stand for the lead, and to hold it.
//!
//! Invariant: a place in the source where terms keep failing is skipped in the end.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::watch;

use crate::cache::{Invalidator, RouteTable};
use crate::feed::feed::Feed;
use crate::feed::leader::marks::Marks;
use crate::feed::leader::route_derivations::RouteDerivations;
use crate::feed::stream::announcer::Announcer;
use crate::feed::stream::change_stream::ChangeStream;
use crate::postgres::{ChangeSource, Connection, Database, Error, Method, Stoppage, Survey};
use crate::redis::Client;

/// After this many failed terms at one place, what comes next is taken to be the cause.
const BREAKS_TO_SKIP: u32 = 3;

pub struct Candidate {
    pub feed: Arc<Feed>,
    pub database: Arc<Database>,
    pub stream: ChangeStream,
    pub marks: Marks,
    pub invalidator: Invalidator,
    pub announcer: Rc<Announcer>,
    pub stop: watch::Receiver<bool>,
    /// Where a term last failed, and how many in a row have there.
    breaks: Cell<(u64, u32)>,
}

/// What winning the election gives.
pub struct Leadership {
    pub source: ChangeSource,
    pub control: Connection,
    /// The routes that it leads for, until it resigns.
    pub routes: Arc<RouteTable>,
    pub derivations: RouteDerivations,
    pub survey: Survey,
}

impl Candidate {
    pub fn new(
        feed: &Arc<Feed>,
        database: Arc<Database>,
        redis: &Client,
        stop: watch::Receiver<bool>,
    ) -> Self {
        Self {
            feed: feed.clone(),
            database,
            stream: ChangeStream::new(&feed.cache, redis),
            marks: Marks::new(&feed.cache, redis),
            invalidator: Invalidator::new(&feed.cache, redis),
            announcer: Announcer::new(&feed.cache, redis),
            stop,
            breaks: Cell::default(),
        }
    }

    /// Nothing, if another sidecar holds it.
    pub async fn claim_source(
        &self,
        method: Method,
        control: &mut Connection,
    ) -> Result<Option<ChangeSource>, Error> {
        let (position, count) = self.breaks.get();
        let stuck_at = (count >= BREAKS_TO_SKIP).then_some(position);
        let source = ChangeSource::claim(&self.database, method, control, stuck_at).await?;
        if source.is_some() && stuck_at.is_some() {
            self.breaks.take();
        }
        Ok(source)
    }

    /// For a term that has failed. A commit can crash its sender, or be too much for Redis.
    pub fn note_failure(&self, source: &ChangeSource) {
        let (last, count) = self.breaks.get();
        self.breaks.set(match source.stoppage() {
            Some(Stoppage { position, is_certain: true }) => (position, BREAKS_TO_SKIP),
            Some(Stoppage { position, .. }) => {
                (position, if position == last { count + 1 } else { 1 })
            }
            None => (0, 0),
        });
    }
}
